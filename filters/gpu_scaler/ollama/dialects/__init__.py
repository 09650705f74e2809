"""The protocols that Ollama speaks under /v1, in terms of its own routes, which alone take a context."""
