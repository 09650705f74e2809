"""Noticing that a stream has paused, without breaking it off."""

import asyncio
from collections.abc import AsyncGenerator, Callable

STALL_SECONDS = 0.4


async def with_stalls(
    lines: AsyncGenerator[bytes, None], is_waiting: Callable[[], bool]
) -> AsyncGenerator[bytes | None, None]:
    """The lines, and a None wherever the next one is late while `is_waiting`."""
    coming: asyncio.Future[bytes | None] | None = None
    try:
        while True:
            if is_waiting():
                coming = asyncio.ensure_future(anext(lines, None))
                await asyncio.wait([coming], timeout=STALL_SECONDS)
                if not coming.done():
                    yield None
            line, coming = await (coming or anext(lines, None)), None
            if line is None:
                return
            yield line
    finally:
        if coming:
            # The stream cannot be closed while a task is inside it.
            coming.cancel()
            await asyncio.gather(coming, return_exceptions=True)
