"""How much `serve` takes on at once. A request beyond that waits, and meanwhile costs only its own connection."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from vram_estimator.units import MIB

MOST_BODY_BYTES, MOST_ITEMS = 64 * MIB, 1_000_000
# For all bodies together, and all that is made of them. Large ones leave a quarter of it to the others.
MEMORY_BYTES = 512 * MIB
_SMALL_BODY_BYTES = MIB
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
        self.requests, self.places = requests, asyncio.Semaphore(requests)
        self._taken_bytes, self._has_shrunk = 0, asyncio.Event()

    async def _take(self, body_bytes: int) -> int:
        limit_bytes = MEMORY_BYTES if body_bytes <= _SMALL_BODY_BYTES else MEMORY_BYTES * 3 // 4
        while self._taken_bytes + (cost_bytes := _cost_bytes(body_bytes)) > limit_bytes:
            self._has_shrunk.clear()
            await self._has_shrunk.wait()
        self._taken_bytes += cost_bytes
        return cost_bytes

    def _give_back(self, size_bytes: int) -> None:
        self._taken_bytes -= size_bytes
        self._has_shrunk.set()

    @asynccontextmanager
    async def body_of(self, request: web.BaseRequest) -> AsyncIterator[bytes]:
        """Raises HTTPRequestEntityTooLarge, or HTTPRequestTimeout for an upload that would keep its share for ever."""
        if (stated_bytes := request.content_length or 0) > MOST_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MOST_BODY_BYTES, stated_bytes)
        # A body of unknown length is taken to be small until it turns out not to be.
        expected_bytes, taken_bytes = stated_bytes or _SMALL_BODY_BYTES, 0
        try:
            taken_bytes, pieces, size_bytes = await self._take(expected_bytes), [], 0
            while piece := await _next_piece(request):
                pieces.append(piece)
                if (size_bytes := size_bytes + len(piece)) > MOST_BODY_BYTES:
                    raise web.HTTPRequestEntityTooLarge(MOST_BODY_BYTES, size_bytes)
                if size_bytes > expected_bytes:
                    # Nothing is kept during the wait, or two uploads could wait for each other.
                    self._give_back(taken_bytes)
                    expected_bytes, taken_bytes = MOST_BODY_BYTES, 0
                    taken_bytes = await self._take(expected_bytes)
            body = b"".join(pieces)
            pieces.clear()
            self._give_back(taken_bytes - _cost_bytes(size_bytes))
            taken_bytes = _cost_bytes(size_bytes)
            yield body
        finally:
            self._give_back(taken_bytes)


async def _next_piece(request: web.BaseRequest) -> bytes:
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            return await request.content.readany()
    except TimeoutError:
        raise web.HTTPRequestTimeout from None
