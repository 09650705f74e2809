"""Moving the state that version 0.1.0 left in Open WebUI's cache, from where any signed-in user can download it."""

import sqlite3
from contextlib import closing
from pathlib import Path

SCHEMA = """CREATE TABLE IF NOT EXISTS documents (key TEXT PRIMARY KEY, text TEXT NOT NULL, at REAL NOT NULL);
    CREATE INDEX IF NOT EXISTS documents_by_age ON documents (at);"""
BUSY_SECONDS = 1.5
# The errors of a file that has no table yet, or is damaged.
_NOTHING_TO_TAKE = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT)


def move_state(former: Path, path: Path) -> None:
    """Both files have the same name, and a folder to themselves. Any number of workers may do this at once."""
    files = [former.with_name(former.name + suffix) for suffix in ("", "-wal", "-shm")]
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
