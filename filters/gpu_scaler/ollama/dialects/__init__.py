"""The protocols that Ollama speaks under /v1, as far as ending a stream that broke off takes."""
