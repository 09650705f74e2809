"""How much `serve` takes on at once. A request beyond that waits, and meanwhile costs only its own connection."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from aiohttp import web
from zstandard import ZstdDecompressor

from vram_estimator.units import MIB

MOST_BODY_BYTES, MOST_ITEMS = 64 * MIB, 1_000_000
# For all bodies together, and all that is made of them.
MEMORY_BYTES = 512 * MIB
# One body may be read before its size is known. Of the rest, large bodies leave a part to the small ones.
_SHARED_BYTES = MEMORY_BYTES - MOST_BODY_BYTES
_FOR_LARGE_BYTES, _SMALL_BODY_BYTES = MEMORY_BYTES * 3 // 4, MIB
# As in Ollama.
_MOST_WINDOW_BYTES = 8 * MIB
# A body is held as it came, as text, parsed, and written out again. As empty objects, it is 25 times as large.
_COPIES, _DENSE_FACTOR, _MOST_DENSE_BYTES = 5, 25, 3 * MOST_ITEMS // 2
_UPLOAD_SECONDS = 60
# A request has a connection to Ollama and may have two for side calls. Half of all files are left to those that wait.
_FILES_FOR_A_REQUEST, _MOST_REQUESTS = 8, 1024


def most_requests() -> int:
    """It raises this process's limit of open files as far as that may be raised."""
    if sys.platform == "win32":
        return _MOST_REQUESTS
    import resource

    wanted, (soft, hard) = _FILES_FOR_A_REQUEST * _MOST_REQUESTS, resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted if hard < 0 else min(wanted, hard)), hard))
    return max(1, min(_MOST_REQUESTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _FILES_FOR_A_REQUEST))


def _cost_bytes(body_bytes: int) -> int:
    return _COPIES * body_bytes + _DENSE_FACTOR * min(body_bytes, _MOST_DENSE_BYTES)


class Intake:
    def __init__(self, requests: int) -> None:
        self.requests, self._places = requests, asyncio.Semaphore(requests)
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._taken_bytes, self._has_shrunk = 0, asyncio.Event()
        self._sizing = asyncio.Lock()

    @asynccontextmanager
    async def place_for(self, client: str) -> AsyncIterator[None]:
        """One client gets at most three quarters of them, so that another can still reach the queue."""
        share = self._shares.setdefault(client, asyncio.Semaphore(max(1, self.requests * 3 // 4)))
        async with share, self._places:
            yield

    async def _take(self, body_bytes: int) -> int:
        limit_bytes = _SHARED_BYTES if body_bytes <= _SMALL_BODY_BYTES else _FOR_LARGE_BYTES
        while self._taken_bytes + (cost_bytes := _cost_bytes(body_bytes)) > limit_bytes:
            self._has_shrunk.clear()
            await self._has_shrunk.wait()
        self._taken_bytes += cost_bytes
        return cost_bytes

    def _give_back(self, size_bytes: int) -> None:
        self._taken_bytes -= size_bytes
        self._has_shrunk.set()

    @asynccontextmanager
    async def body_of(self, request: web.BaseRequest, is_packed: bool) -> AsyncIterator[bytes]:
        """Raises HTTPRequestEntityTooLarge, ZstdError, or HTTPRequestTimeout for an upload that has stalled."""
        _refuse_if_too_large(stated_bytes := request.content_length or 0)
        # A body of unknown length is taken to be small until it turns out not to be.
        expected_bytes, taken_bytes = stated_bytes if stated_bytes and not is_packed else _SMALL_BODY_BYTES, 0
        try:
            taken_bytes = await self._take(expected_bytes)
            body = await _read_past(request, expected_bytes)
            if is_packed or len(body) > expected_bytes:
                # No share is kept during the wait, or two uploads could wait for each other.
                self._give_back(taken_bytes)
                taken_bytes = 0
                async with self._sizing:
                    _refuse_if_too_large(len(body := await _read_past(request, MOST_BODY_BYTES, body)))
                    if is_packed:
                        _refuse_if_too_large(len(body := await asyncio.to_thread(_unpacked, body)))
                    taken_bytes = await self._take(len(body))
            self._give_back(taken_bytes - _cost_bytes(len(body)))
            taken_bytes = _cost_bytes(len(body))
            yield body
        finally:
            self._give_back(taken_bytes)


def _refuse_if_too_large(size_bytes: int) -> None:
    if size_bytes > MOST_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MOST_BODY_BYTES, size_bytes)


def _unpacked(body: bytes) -> bytes:
    with ZstdDecompressor(max_window_size=_MOST_WINDOW_BYTES).stream_reader(body, read_across_frames=True) as reader:
        return reader.read(MOST_BODY_BYTES + 1)


async def _read_past(request: web.BaseRequest, most_bytes: int, start: bytes = b"") -> bytes:
    """The whole body, or as much of it as is over `most_bytes`."""
    pieces, size_bytes = [start], len(start)
    while size_bytes <= most_bytes and not request.content.at_eof():
        pieces.append(piece := await _next_piece(request))
        size_bytes += len(piece)
    return b"".join(pieces)


async def _next_piece(request: web.BaseRequest) -> bytes:
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            return await request.content.readany()
    except TimeoutError:
        raise web.HTTPRequestTimeout from None
