"""Calls to an Ollama server, and its answers as typed values."""
