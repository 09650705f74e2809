"""Finding the games that are running. No system tells an ordinary user of a new process, so the list is polled."""

import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from gpu_scaler.faults import failing_open
from gpu_scaler.serve.libraries import Libraries, programs_run

# A wrapper may turn into the game without a new process, so a young process is looked at again.
_YOUNG_SECONDS = 10
# On Windows a command line and a working folder are read out of the process's memory, which anti-cheat software
# watches for. Its program's path is not.
_GOES_BY_THE_PATH = sys.platform == "win32"
_LONGEST_NAME = 100
_SCAN_SECONDS, _LISTS_SECONDS = 0.5, 60


@dataclass
class _Process:
    seen_at: float
    parent: int = 0
    command: tuple[str, ...] | None = None
    # The game that it belongs to, if any.
    game: str = ""
    # Its program's name, if that would be a game's whoever had started it.
    own_program: str = ""


@dataclass(frozen=True)
class Family:
    """The processes of one game."""

    pids: frozenset[int] = frozenset()
    # The names of those of its programs that are a game's by their own path.
    own_programs: frozenset[str] = frozenset()


def ram_bytes_of(family: Family) -> int:
    size_bytes = 0
    for pid in family.pids:
        with suppress(psutil.Error, OSError):
            size_bytes += psutil.Process(pid).memory_info().rss
    return size_bytes


def _or_nothing(process: psutil.Process, question: str) -> str:
    """Another user's process keeps some things to itself."""
    with suppress(psutil.AccessDenied, OSError):
        return str(getattr(process, question)())
    return ""


def _command_of(process: psutil.Process) -> tuple[str, ...]:
    with suppress(psutil.AccessDenied):
        if not _GOES_BY_THE_PATH:
            return tuple(process.cmdline())
    return (process.exe(),)


class Processes:
    def __init__(self, libraries: Libraries) -> None:
        self._libraries = self._next_libraries = libraries
        self._known: dict[int, _Process] = {}
        self._lists_read_at = -float(_LISTS_SECONDS)
        self._games: dict[str, Family] | None = None
        self._is_stopped = threading.Event()

    def next_games(self) -> dict[str, Family]:
        """Those that are running: at once the first time, and after that when they change. It blocks."""
        while not self._is_stopped.wait(0 if self._games is None else _SCAN_SECONDS):
            earlier, self._games = self._games, self._games or {}
            with failing_open("cannot look for games"):
                self._games = self.running_games()
            if self._games != earlier:
                break
        return self._games or {}

    def go_by(self, libraries: Libraries) -> None:
        """From the next scan on, which looks at every process again."""
        self._next_libraries = libraries

    def stop(self) -> None:
        self._is_stopped.set()

    def running_games(self) -> dict[str, Family]:
        """It blocks. What a game starts counts as part of it, wherever that lies."""
        if self._libraries is not self._next_libraries:
            self._libraries, self._known, self._lists_read_at = self._next_libraries, {}, -float(_LISTS_SECONDS)
        now, known = time.monotonic(), self._known
        self._known = {pid: known.get(pid) or _Process(now if known else -_YOUNG_SECONDS) for pid in psutil.pids()}
        for pid, process in self._known.items():
            if process.command is None or process.game or now - process.seen_at < _YOUNG_SECONDS:
                try:
                    self._look_at(psutil.Process(pid), process, known)
                except (psutil.Error, OSError):
                    process.command, process.game = process.command or (), ""
        games: dict[str, Family] = {}
        for pid, process in self._known.items():
            if process.game:
                family = games.get(process.game, Family())
                games[process.game] = Family(family.pids | {pid}, (family.own_programs | {process.own_program}) - {""})
        return games

    def _look_at(self, running: psutil.Process, process: _Process, earlier: dict[int, _Process]) -> None:
        if (command := _command_of(running)) == process.command:
            return
        if time.monotonic() - self._lists_read_at > _LISTS_SECONDS:
            self._lists_read_at = time.monotonic()
            self._libraries.read_the_lists()
        process.command, process.parent = command, process.parent or running.ppid()
        folder = "" if _GOES_BY_THE_PATH else _or_nothing(running, "cwd")
        paths = programs_run(_or_nothing(running, "exe"), command, folder)
        parent = self._known.get(process.parent) or earlier.get(process.parent)
        inherited = process.game or (parent.game if parent else "")
        # A process that has ended, and that its parent has not asked after, has no command.
        is_part_of_it = bool(command) and not self._libraries.is_no_game(paths)
        own = self._libraries.game_of(paths)[:_LONGEST_NAME] if command else ""
        # A path may hold bytes that are no text.
        own = own.encode(errors="replace").decode()
        process.game = (inherited if is_part_of_it else "") or own
        process.own_program = paths[-1].rpartition("/")[2] if own else ""
