"""Starting `serve` at login, as a systemd user unit."""

import getpass
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from platformdirs import user_config_path

from gpu_scaler.serve.app import PARTING_SECONDS
from gpu_scaler.serve.settings import PREFIX, in_the_environment
from vram_estimator.units import InputError

_UNIT = "gpu-scaler.service"
_TEMPLATE = """[Unit]
Description=GPU Scaler, in front of Ollama
StartLimitIntervalSec=0

[Service]
ExecStart={command}
{environment}Restart=on-failure
RestartSec=5
TimeoutStopSec={parting_seconds}

[Install]
WantedBy=default.target
"""


def unit_file() -> Path:
    return user_config_path("systemd") / "user" / _UNIT


def _quoted(word: str) -> str:
    """systemd has its own escapes, and fills in whatever follows a percent sign."""
    escaped = "".join(c if c.isprintable() and c not in '"\\' else f"\\x{ord(c):02x}" for c in word)
    return f'"{escaped.replace("%", "%%")}"'


def _systemctl(*words: str) -> None:
    try:
        ended = subprocess.run(["systemctl", "--user", *words], capture_output=True, text=True, check=False)
    except OSError:
        raise InputError("this needs systemd. Have your desktop run 'gpu-scaler serve' at login instead") from None
    if ended.returncode:
        raise InputError(f"systemctl --user {' '.join(words)} failed: {ended.stderr.strip()[:300]}")


def _loginctl(*words: str) -> str | None:
    """None if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["loginctl", "--no-ask-password", *words]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    return None


def _outlast_the_logout() -> None:
    """systemd ends a user's units with their last session, unless the user lingers. Over SSH, that is this one."""
    has_a_desktop = {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys() and "SSH_CONNECTION" not in os.environ
    user = getpass.getuser()
    if has_a_desktop or _loginctl("show-user", "--property=Linger", "--value", user) == "yes":
        return
    if _loginctl("enable-linger", user) is None:
        print(f"Note: it will stop when you log out, until you run: sudo loginctl enable-linger {user}")
    else:
        print("So that it outlasts your logout, lingering is now on. To undo that, run: loginctl disable-linger")


def start_at_login(flags: Sequence[str]) -> None:
    """And now. The settings in the environment go with it."""
    command = (_quoted(word).replace("$", "$$") for word in (sys.executable, "-m", "gpu_scaler", "serve", *flags))
    settings = (_quoted(f"{PREFIX}{name.upper()}={value}") for name, value in in_the_environment().items())
    environment = "".join(f"Environment={setting}\n" for setting in settings)
    _systemctl("daemon-reload")
    (file := unit_file()).parent.mkdir(parents=True, exist_ok=True)
    # An address may hold a password.
    file.touch(0o600)
    text = _TEMPLATE.format(command=" ".join(command), environment=environment, parting_seconds=PARTING_SECONDS + 10)
    file.write_text(text, encoding="utf-8")
    for words in (["daemon-reload"], ["enable", _UNIT], ["restart", _UNIT]):
        _systemctl(*words)
    _outlast_the_logout()


def stop_starting_at_login() -> bool:
    """Whether it was set to."""
    if not unit_file().exists():
        return False
    _systemctl("disable", "--now", _UNIT)
    unit_file().unlink()
    _systemctl("daemon-reload")
    return True
