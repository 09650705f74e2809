"""gpu-scaler presets: launch settings for llama-server, for every model in a folder."""
