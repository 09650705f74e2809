"""Where the state lives. Every backend does two things: read a text, and replace it if it is unchanged."""

import asyncio
import math
import random
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from pydantic import ValidationError

from gpu_scaler.background import giving_way
from gpu_scaler.core.state.ledger import Backoff, Stored
from gpu_scaler.faults import described, failing_open, note_mended, report_fault
from gpu_scaler.state_file import BUSY_SECONDS, SCHEMA, for_its_owner_alone, is_damage, move_state, set_aside_if_damaged

KEEP_SECONDS = 30 * 86400
MAX_DOCUMENTS = 20_000
_PRUNE_EVERY = 200
_TIMEOUT_SECONDS = 2.0
_FIRST_REST_SECONDS = 4.0
_MAX_CONFLICTS = 50
_IF_DAMAGED = "What was learned is learned again. Send a release again if one was in force."
_IF_UNREADABLE = "A later release may have written that, so update GPU Scaler. Until then it is left as it is."
_MOST_COPIED_CHARACTERS, _SCANNED_AT_ONCE = 16_000_000, 42

DocumentT = TypeVar("DocumentT", bound=Stored)
ResultT = TypeVar("ResultT")


class Backend(Protocol):
    name: str
    # For when it cannot be used.
    remedy: str = ""

    async def get(self, key: str) -> str:
        """The text, or "" if there is none."""

    async def get_many(self, keys: Sequence[str]) -> list[str]:
        return await asyncio.gather(*map(self.get, keys))

    async def swap(self, key: str, old: str, new: str) -> bool: ...

    async def rest(self) -> None:
        """Gives back what it holds open. The next call opens that again."""
        return


class MemoryBackend(Backend):
    name = "memory"

    def __init__(self, limit: int = 2000, most_characters: float = math.inf) -> None:
        self.texts: dict[str, str] = {}
        self._limit, self._spare_characters = limit, most_characters

    async def get(self, key: str) -> str:
        return self.texts.get(key, "")

    async def swap(self, key: str, old: str, new: str) -> bool:
        if self.texts.get(key, "") != old:
            return False
        self.keep(key, new)
        return True

    def keep(self, key: str, text: str) -> None:
        self._spare_characters += len(self.texts.pop(key, "")) - len(text)
        self.texts[key] = text
        while len(self.texts) > self._limit or self._spare_characters < 0:
            self._spare_characters += len(self.texts.pop(next(iter(self.texts))))


class SqliteBackend(Backend):
    name = "SQLite"

    def __init__(self, path: Path, limit: int = MAX_DOCUMENTS, former: Path | None = None) -> None:
        """What is at `former` is moved to `path` first."""
        self._path, self._limit, self._former = path, limit, former
        self._thread = ThreadPoolExecutor(1, "gpu-scaler-store")
        self._connection: sqlite3.Connection | None = None
        self._inserts = 0
        self.remedy = f"Free some space on the disk that holds {path.parent}, or mend that folder's permissions."

    def _open(self) -> sqlite3.Connection:
        if self._former:
            with failing_open("cannot move the state out of Open WebUI's cache"):
                move_state(self._former, self._path)
        for_its_owner_alone(self._path)
        connection = sqlite3.connect(self._path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        # SQLite's own decoding fails with the error of a broken database.
        connection.text_factory = bytes.decode
        # Two workers that switch a new file to WAL at once get "locked" without the usual wait.
        for attempts_left in range(10, -1, -1):
            try:
                connection.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {SCHEMA}")
                break
            except sqlite3.Error as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not attempts_left:
                    connection.close()
                    raise
                time.sleep(0.02)
        return connection

    def _do(self, work: Callable[[sqlite3.Connection], ResultT]) -> ResultT:
        self._connection = self._connection or self._open()
        try:
            return work(self._connection)
        except sqlite3.Error:
            # An admin may mend or delete the file.
            self._connection.close()
            self._connection = None
            raise

    async def _run(self, work: Callable[[sqlite3.Connection], ResultT]) -> ResultT:
        def in_thread() -> ResultT:
            try:
                return self._do(work)
            except sqlite3.Error as error:
                if not is_damage(error):
                    raise
            if aside := set_aside_if_damaged(self._path):
                report_fault("the state file was damaged, so a new one is used", f"it is kept as {aside}", _IF_DAMAGED)
            return self._do(work)

        return await asyncio.get_running_loop().run_in_executor(self._thread, in_thread)

    async def get(self, key: str) -> str:
        row = await self._run(lambda db: db.execute("SELECT text FROM documents WHERE key = ?", (key,)).fetchone())
        return row[0] if row else ""

    async def get_many(self, keys: Sequence[str]) -> list[str]:
        query = f"SELECT key, text FROM documents WHERE key IN ({', '.join('?' * len(keys))})"
        found = await self._run(lambda db: dict(db.execute(query, keys)))
        return [found.get(key, "") for key in keys]

    async def swap(self, key: str, old: str, new: str) -> bool:
        def work(db: sqlite3.Connection) -> bool:
            now = time.time()
            if old:
                update = "UPDATE documents SET text = ?, at = ? WHERE key = ? AND text = ?"
                return db.execute(update, (new, now, key, old)).rowcount == 1
            if self._inserts % _PRUNE_EVERY == 0:
                oldest_kept = "SELECT at FROM documents ORDER BY at DESC LIMIT 1 OFFSET ?"
                prune = f"DELETE FROM documents WHERE at <= max(?, coalesce(({oldest_kept}), 0))"
                db.execute(prune, (now - KEEP_SECONDS, self._limit))
            self._inserts += 1
            return db.execute("INSERT OR IGNORE INTO documents VALUES (?, ?, ?)", (key, new, now)).rowcount == 1

        return await self._run(work)

    async def rest(self) -> None:
        def close() -> None:
            connection, self._connection = self._connection, None
            if connection:
                connection.close()

        await asyncio.get_running_loop().run_in_executor(self._thread, close)
        self._thread.shutdown(wait=False)
        self._thread = ThreadPoolExecutor(1, "gpu-scaler-store")


class RedisBackend(Backend):
    name, remedy = "Redis", "Start Redis."
    _SWAP = """if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
        redis.call('SET', KEYS[1], ARGV[2], 'EX', ARGV[3]) return 1"""

    def __init__(self, client: Any, prefix: str) -> None:
        self._client, self._prefix = client, prefix

    async def get(self, key: str) -> str:
        return await self._client.get(self._prefix + key) or ""

    async def swap(self, key: str, old: str, new: str) -> bool:
        return bool(await self._client.eval(self._SWAP, 1, self._prefix + key, old, new, KEEP_SECONDS))


class Store:
    """Typed documents with atomic updates. While the backend fails, this worker goes on from its own copy."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._copy = MemoryBackend(most_characters=_MOST_COPIED_CHARACTERS)
        self._one_scan_at_a_time = asyncio.Lock()
        self._backoff = Backoff()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @property
    def is_out(self) -> bool:
        """Whether updates go to this worker's copy, which is dropped when the backend is back."""
        return self._backoff.holds_back(time.monotonic())

    def try_again(self) -> None:
        if self._backoff.strikes:
            self._backoff = Backoff()

    async def read(self, key: str, kind: type[DocumentT]) -> DocumentT:
        return await self._through_a_backend(key, partial(self._read, key=key, kind=kind))

    async def scan(self, keys: Sequence[str], kind: type[DocumentT], take: Callable[[DocumentT], None]) -> bool:
        """For many large documents, which `take` gets one by one in a thread. Returns whether all could be read."""

        def take_one(name: str, text: str) -> bool:
            try:
                take(kind.model_validate_json(text or "{}"))
            except ValidationError:
                take(kind.model_validate_json(self._copy.texts.get(name, "{}")))
                return False
            return True

        is_whole = is_answering = not self.is_out
        async with self._one_scan_at_a_time:
            for start in range(0, len(keys), _SCANNED_AT_ONCE):
                names = keys[start : start + _SCANNED_AT_ONCE]
                try:
                    async with _backend_call():
                        texts = await (self.backend if is_answering else self._copy).get_many(names)
                except (_BackendError, _UnreadableError):
                    is_whole = is_answering = False
                    texts = await self._copy.get_many(names)
                for name, text in zip(names, texts, strict=True):
                    is_whole &= await giving_way(partial(take_one, name, text))
        return is_whole

    async def update(self, key: str, kind: type[DocumentT], change: Callable[[DocumentT], ResultT]) -> ResultT:
        """`change` edits the document in place. It runs again if another worker wrote first."""
        return await self._through_a_backend(key, partial(self._update, key=key, kind=kind, change=change))

    async def _through_a_backend(self, key: str, work: Callable[[Backend], Awaitable[ResultT]]) -> ResultT:
        async with self._locks.setdefault(key, asyncio.Lock()):
            if not self.is_out:
                unusable = f"the state in {self.backend.name} is unusable, so memory is used"
                try:
                    result = await work(self.backend)
                except _UnreadableError as error:
                    # It may be in the format of a later release, so it stays as it is.
                    subject = f"some of the state in {self.backend.name} is unusable, so memory is used for that"
                    report_fault(subject, f"{key!r} cannot be read ({type(error.__cause__).__name__})", _IF_UNREADABLE)
                except _BackendError as error:
                    self._backoff.strike(time.monotonic(), _FIRST_REST_SECONDS)
                    report_fault(unusable, described(error.__cause__), self.backend.remedy)
                else:
                    self.try_again()
                    note_mended(unusable)
                    return result
            return await work(self._copy)

    async def _read(self, backend: Backend, key: str, kind: type[DocumentT]) -> DocumentT:
        text, document = await _stored(backend, key, kind)
        if text:
            self._copy.keep(key, text)
        return document

    async def _update(
        self, backend: Backend, key: str, kind: type[DocumentT], change: Callable[[DocumentT], ResultT]
    ) -> ResultT:
        for conflicts in range(_MAX_CONFLICTS):
            old, document = await _stored(backend, key, kind)
            before = old or document.model_dump_json()
            result = change(document)
            new = document.model_dump_json()
            if new == before or await _has_swapped(backend, key, old, new):
                if old or new != before:
                    self._copy.keep(key, new)
                return result
            await asyncio.sleep(random.uniform(0, 0.002 * conflicts))
        raise _BackendError from TimeoutError("other workers kept writing first")


async def _stored(backend: Backend, key: str, kind: type[DocumentT]) -> tuple[str, DocumentT]:
    async with _backend_call():
        return (text := await backend.get(key)), kind.model_validate_json(text or "{}")


async def _has_swapped(backend: Backend, key: str, old: str, new: str) -> bool:
    async with _backend_call():
        return await backend.swap(key, old, new)


class _BackendError(Exception):
    """As opposed to a fault in the caller's `change`."""


class _UnreadableError(Exception):
    """One document is at fault, and the backend is not."""


@asynccontextmanager
async def _backend_call() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            yield
    except (ValidationError, UnicodeDecodeError) as error:
        raise _UnreadableError from error
    except Exception as error:
        raise _BackendError from error
