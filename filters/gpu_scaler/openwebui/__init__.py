"""The two ways in from Open WebUI. Nothing outside this folder knows it."""
