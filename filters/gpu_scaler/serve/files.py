"""What `serve` and the commands keep on disk. Its address and its key are also how they find it."""

import re
import secrets
import time
from contextlib import suppress
from pathlib import Path

from platformdirs import user_config_path, user_state_path

from gpu_scaler.state_file import for_its_owner_alone

_NAME, _PORT = "gpu-scaler", "port-"


def settings_file() -> Path:
    return user_config_path(_NAME, appauthor=False) / "serve.toml"


def _state_folder() -> Path:
    return user_state_path(_NAME, appauthor=False)


def state_file(ollama_key: str) -> Path:
    """Each Ollama has a `serve`, and a file, of its own."""
    return _state_folder() / f"{re.sub(r'[^a-z0-9.]+', '-', ollama_key.partition('://')[2])}.sqlite3"


def _file_to_write(name: str) -> Path:
    for_its_owner_alone(file := _state_folder() / name)
    return file


def log_file() -> Path:
    return _file_to_write("serve.log")


def own_key() -> str:
    """It is made on first use, and only its owner may read it."""
    file = settings_file().with_name("key")
    if file.exists() and (key := file.read_text().strip()):
        return key
    for_its_owner_alone(file)
    file.write_text(key := secrets.token_urlsafe(32))
    return key


def leave_address(port: int) -> None:
    """In a file's name, which a full disk still takes. A user may run a `serve` for each of several Ollamas."""
    _file_to_write(f"{_PORT}{port}")


def take_address_back(port: int) -> None:
    with suppress(OSError):
        (_state_folder() / f"{_PORT}{port}").unlink()


def addresses() -> list[str]:
    """Where this user's `serve`s listen, the first to start first. One that was killed has left its address behind."""
    with suppress(OSError):
        files = sorted(_state_folder().glob(f"{_PORT}[0-9]*"), key=lambda file: file.stat().st_mtime)
        return [f"http://127.0.0.1:{file.name.removeprefix(_PORT)}" for file in files]
    return []


def keep_failure(command: str, text: str) -> None:
    """Of a command whose output nobody may see, as under Steam or at login. No text forgets the last."""
    file = _state_folder() / f"{command}.failure"
    with suppress(OSError):
        file.unlink(missing_ok=True)
        if text:
            for_its_owner_alone(file)
            file.write_text(f"On {time.strftime('%Y-%m-%d at %H:%M')}, gpu-scaler {command} said: {text}", "utf-8")


def kept_failures(command: str = "*") -> list[str]:
    with suppress(OSError):
        return [file.read_text("utf-8", "replace") for file in sorted(_state_folder().glob(f"{command}.failure"))]
    return []
