"""What `serve` and the commands keep on disk. Its address and its key are also how they find it."""

import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path

from platformdirs import user_config_path, user_state_path

_NAME = "gpu-scaler"


def settings_file() -> Path:
    return user_config_path(_NAME, appauthor=False) / "serve.toml"


def _state_folder() -> Path:
    return user_state_path(_NAME, appauthor=False)


def state_file(ollama_key: str) -> Path:
    """Each Ollama has a `serve`, and a file, of its own."""
    return _state_folder() / f"{re.sub(r'[^a-z0-9.]+', '-', ollama_key.partition('://')[2])}.sqlite3"


def log_file() -> Path:
    _state_folder().mkdir(parents=True, exist_ok=True)
    return _state_folder() / "serve.log"


def own_key() -> str:
    """It is made on first use, and only its owner may read it."""
    file = settings_file().with_name("key")
    file.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(file, os.O_RDWR | os.O_CREAT, 0o600), "r+") as opened:
        if not (key := opened.read().strip()):
            opened.write(key := secrets.token_urlsafe(32))
    return key


def leave_address(url: str) -> None:
    _state_folder().mkdir(parents=True, exist_ok=True)
    (_state_folder() / "address").write_text(url)


def last_address() -> str:
    """Where this user's `serve` last listened, which is plain HTTP on loopback. It may have ended since."""
    with suppress(OSError):
        url = (_state_folder() / "address").read_text(errors="replace").strip()
        return url if url.startswith("http://127.0.0.1:") else ""
    return ""


def keep_failure(command: str, text: str) -> None:
    """Of a command whose output nobody may see, as under Steam or at login. No text forgets the last."""
    file = _state_folder() / f"{command}.failure"
    with suppress(OSError):
        file.unlink(missing_ok=True)
        if text:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"On {time.strftime('%Y-%m-%d at %H:%M')}, gpu-scaler {command} said: {text}", "utf-8")


def kept_failures(command: str = "*") -> list[str]:
    with suppress(OSError):
        return [file.read_text("utf-8", "replace") for file in sorted(_state_folder().glob(f"{command}.failure"))]
    return []
