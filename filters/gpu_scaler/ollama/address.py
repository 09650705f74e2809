"""Where the commands look for Ollama."""

import os
import re

from gpu_scaler.core.settings.names import web_address

# On Windows, "localhost" tries IPv6 first, which costs 250 ms.
LOOPBACK = "127.0.0.1"
# OLLAMA_HOST is also the address that Ollama listens on, and Windows cannot connect to "everywhere".
_EVERYWHERE = re.compile(r"^(https?://)?(?:0\.0\.0\.0|\[::\]|::$|(?=:\d))(?=[:/]|$)")


def ollama_address(given: str | None) -> str:
    """Like Ollama's own client, an address with no scheme and no port means port 11434."""
    text = (given or os.environ.get("OLLAMA_HOST") or LOOPBACK).strip().strip("\"'").rstrip("/")
    text = _EVERYWHERE.sub(rf"\g<1>{LOOPBACK}", text)
    return web_address(text if ":" in text.rpartition("]")[2] else f"{text}:11434")
