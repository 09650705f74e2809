"""The state of `serve`. Nothing else writes its file, so a request can go by memory, and the file follows."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from gpu_scaler.background import in_the_background
from gpu_scaler.faults import failing_open
from gpu_scaler.store import Backend, MemoryBackend, SqliteBackend

_WRITE_SECONDS = 5
_MOST_KEPT = 64
_CANNOT_WRITE = "the state cannot be written, so it would be lost with a restart"


class WrittenBehind(Backend):
    name = "SQLite"

    def __init__(self, path: Path) -> None:
        self._file, self._recent = SqliteBackend(path), MemoryBackend(_MOST_KEPT)
        self._unwritten: dict[str, str] = {}
        # The file could not be read when these were asked for. What it has under them must not be written over.
        self._unread: set[str] = set()
        self._writing: asyncio.Task[None] | None = None
        self._one_at_a_time = asyncio.Lock()

    def _in_memory(self, key: str) -> str | None:
        return self._unwritten.get(key, self._recent.texts.get(key))

    async def get(self, key: str) -> str:
        if (text := self._in_memory(key)) is None:
            stored = await self._read(key)
            # An update may have come meanwhile.
            text = self._in_memory(key) or stored
        self._recent.keep(key, text)
        return text

    async def _read(self, key: str) -> str:
        """With no file, memory is all that there is, and an order holds in that as well."""
        with failing_open("the state cannot be read, so it starts afresh", remedy=self._file.remedy):
            text = await self._file.get(key)
            self._unread.discard(key)
            return text
        self._unread.add(key)
        return ""

    async def get_many(self, keys: Sequence[str]) -> list[str]:
        """A scan takes no turn among the updates, so what it reads is not kept."""
        known = {key: self._in_memory(key) for key in keys}
        stored = await self._file.get_many(keys)
        return [known[key] or text for key, text in zip(keys, stored, strict=True)]

    async def swap(self, key: str, old: str, new: str) -> bool:
        """The store lets one update of a document run at a time, so `old` is always the latest."""
        self._unwritten[key] = new
        self._recent.keep(key, new)
        if not self._writing or self._writing.done():
            self._writing = in_the_background(self._write_soon())
        return True

    async def _write_soon(self) -> None:
        while self._unwritten:
            await asyncio.sleep(_WRITE_SECONDS)
            await self.write()

    async def write(self) -> bool:
        """Whether all is on disk now."""
        async with self._one_at_a_time:
            with failing_open(_CANNOT_WRITE, remedy=self._file.remedy):
                for key, text in list(self._unwritten.items()):
                    old = "" if key in self._unread else await self._file.get(key)
                    if await self._file.swap(key, old, text):
                        self._unread.discard(key)
                        if self._unwritten[key] is text:
                            del self._unwritten[key]
                return self._unread.isdisjoint(self._unwritten)
        return False

    async def rest(self) -> None:
        await self.write()
        await self._file.rest()
