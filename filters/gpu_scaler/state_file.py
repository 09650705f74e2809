"""The file that holds the state: who may read it, and what becomes of one that is damaged or misplaced."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

SCHEMA = """CREATE TABLE IF NOT EXISTS documents (key TEXT PRIMARY KEY, text TEXT NOT NULL, at REAL NOT NULL);
    CREATE INDEX IF NOT EXISTS documents_by_age ON documents (at);"""
BUSY_SECONDS = 1.5
_DAMAGE = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT)
# The errors of a file that has no table yet, or is damaged.
_NOTHING_TO_TAKE = (sqlite3.SQLITE_ERROR, *_DAMAGE)


def _with_its_logs(path: Path) -> list[Path]:
    return [path.with_name(path.name + suffix) for suffix in ("", "-wal", "-shm")]


def for_its_owner_alone(path: Path) -> None:
    """It makes the file and its folder if they are missing. SQLite gives new logs the mode of their file."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    # Closing a file drops every lock that this process has on it, SQLite's too.
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    for each, mode in ((path.parent, 0o700), *((file, 0o600) for file in _with_its_logs(path))):
        # Some volumes have no modes, and the logs may not be there.
        with suppress(OSError):
            each.chmod(each.stat().st_mode & mode)


def is_damage(error: sqlite3.Error) -> bool:
    """The low byte is the primary code. An error of Python's own module has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE


def _is_sound(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(path, timeout=BUSY_SECONDS)) as database:
            return bool(database.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",))
    except sqlite3.Error as error:
        return not is_damage(error)


def set_aside_if_damaged(path: Path) -> Path | None:
    """Where it lies now. None if it is sound, as it is once another worker has replaced it."""
    if _is_sound(path):
        return None
    aside = path.with_name(f"{path.name}.damaged")
    for file, place in zip(_with_its_logs(path), _with_its_logs(aside), strict=True):
        with suppress(FileNotFoundError):
            file.replace(place)
    return aside


def move_state(former: Path, path: Path) -> None:
    """Version 0.1.0 left it in Open WebUI's cache, from where any signed-in user can download it.

    Both files have the same name, and a folder to themselves. Any number of workers may do this at once.
    """
    files = _with_its_logs(former)
    if not any(file.exists() for file in files):
        return
    try:
        # The file and its write-ahead log go in one step.
        former.parent.rename(path.parent)
    except OSError:
        # The cache is on another volume, or the new folder is there already.
        path.parent.mkdir(parents=True, exist_ok=True)
        _copy_documents(former, path)
        for file in files:
            file.unlink(missing_ok=True)


def _copy_documents(former: Path, path: Path) -> None:
    with closing(sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, uri=True)) as database:
        database.executescript(SCHEMA)
        try:
            database.execute("ATTACH ? AS former", (f"{former.absolute().as_uri()}?mode=rw",))
            database.execute("INSERT OR IGNORE INTO documents SELECT key, text, at FROM former.documents")
        except sqlite3.DatabaseError as error:
            # Another worker may have moved it meanwhile.
            if former.exists() and error.sqlite_errorcode not in _NOTHING_TO_TAKE:
                raise
