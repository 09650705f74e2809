"""Running a program until the last of its processes has ended. A game's launcher starts the game and exits at once."""

import ctypes
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil

from gpu_scaler.cli.login import KEY_VARIABLE, PASSWORD_VARIABLE

_MARK_VARIABLE, _LOOK_SECONDS, _KILLED_BY = "GPU_SCALER_RUN", 0.25, 128


class _Family:
    """All that a program has started, at any remove.

    An orphan is known by a variable that it has inherited. On Windows that would take reading its memory, which
    anti-cheat software watches for. There it is known by its parent, whose id Windows keeps.
    """

    def __init__(self) -> None:
        self.mark, self._seen = uuid.uuid4().hex, set(psutil.pids())
        # The ids of its members, ended ones too.
        self._ids: set[int] = set()
        self._running: list[psutil.Process] = []

    def add(self, pid: int) -> None:
        """The program itself, which may have ended already."""
        self._seen.add(pid)
        self._ids.add(pid)

    def _belongs(self, process: psutil.Process) -> bool:
        if process.ppid() in self._ids:
            return True
        return sys.platform != "win32" and process.environ().get(_MARK_VARIABLE) == self.mark

    def has_a_running_member(self) -> bool:
        earlier, self._seen = self._seen, set(psutil.pids())
        for pid in sorted(self._seen - earlier):
            # An id that is given out again no longer stands for a member.
            self._ids.discard(pid)
            with suppress(psutil.Error, OSError):
                if self._belongs(process := psutil.Process(pid)):
                    self._ids.add(pid)
                    self._running.append(process)
        # A member may have started another just before it ended, which the next look finds.
        was_running, self._running = self._running, list(filter(_is_running, self._running))
        return bool(was_running)


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error, OSError):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def run_to_its_end(command: list[str]) -> int:
    """The program's exit status. After a signal it waits for the program alone. Raises OSError if that cannot start."""
    family, signals = _Family(), []
    variables = {name: value for name, value in os.environ.items() if name not in (KEY_VARIABLE, PASSWORD_VARIABLE)}
    program = subprocess.Popen(command, close_fds=False, env=variables | {_MARK_VARIABLE: family.mark})
    family.add(program.pid)

    def pass_on(number: int, _: object) -> None:
        signals.append(number)
        # Windows gives Ctrl+C to every program of the console by itself.
        if sys.platform != "win32":
            program.send_signal(number)

    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), pass_on)
    while True:
        status, has_members = program.poll(), family.has_a_running_member()
        if status is not None and (signals or not has_members):
            # Python cannot exit with the unsigned form of a status such as 0xC0000005.
            return ctypes.c_int32(status).value if status >= 0 else _KILLED_BY - status
        time.sleep(_LOOK_SECONDS)
