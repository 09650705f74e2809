"""Starting `serve` at login on Windows: from the user's Run key, under the Python that opens no console window."""

import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from gpu_scaler.serve.app import PARTING_SECONDS
from gpu_scaler.serve.control import STOP_PATH
from gpu_scaler.serve.files import addresses, own_key, settings_file
from gpu_scaler.serve.settings import PREFIX, in_the_environment
from vram_estimator.units import InputError

assert sys.platform == "win32"
import winreg  # noqa: E402

_RUN_KEY, _ENTRY = r"Software\Microsoft\Windows\CurrentVersion\Run", "GPU Scaler"
# Windows passes over a longer command there, and says nothing.
_LONGEST_COMMAND = 260


def _stop() -> None:
    """Windows has no signal for a program without a console, so it is asked to. Running replies end first."""
    for url in addresses():
        _stop_the_one_at(url)


def _stop_the_one_at(url: str) -> None:
    with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
        answer = httpx.post(url + STOP_PATH, json={}, headers={"Authorization": f"Bearer {own_key()}"}, trust_env=False)
        pid, deadline = int(answer.json()["pid"]), time.monotonic() + PARTING_SECONDS + 10
        print("Waiting for the running GPU Scaler to end its replies.", flush=True)
        while psutil.pid_exists(pid) and time.monotonic() < deadline:
            time.sleep(0.1)


def start_at_login(flags: Sequence[str]) -> None:
    """And now."""
    command = [str(Path(sys.executable).with_name("pythonw.exe")), "-m", "gpu_scaler", "serve", *flags]
    if len(line := subprocess.list2cmdline(command)) > _LONGEST_COMMAND:
        raise InputError(f"these flags are too long for a start at login. Put them into {settings_file()}")
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, _RUN_KEY) as key:
        winreg.SetValueEx(key, _ENTRY, 0, winreg.REG_SZ, line)
    for name in in_the_environment():
        print(f"{PREFIX}{name.upper()} holds after the next login only if it is among your user's variables.")
    _stop()
    nowhere, detached = subprocess.DEVNULL, subprocess.DETACHED_PROCESS | subprocess.CREATE_NEW_PROCESS_GROUP
    # Its working folder could not be deleted for as long as it runs.
    subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere, cwd=Path.home(), creationflags=detached)


def stop_starting_at_login() -> bool:
    """Whether it was set to."""
    try:
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, _RUN_KEY) as key:
            winreg.DeleteValue(key, _ENTRY)
    except FileNotFoundError:
        return False
    _stop()
    return True
