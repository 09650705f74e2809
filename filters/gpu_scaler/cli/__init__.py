"""The gpu-scaler command. It is not part of the function."""
