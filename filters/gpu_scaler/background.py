"""Work that outlives the request that started it, or that would hold up all the others."""

import asyncio
import contextvars
import gc
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import TypeVar

ResultT = TypeVar("ResultT")
_SWITCH_SECONDS = 0.0002
_one_at_a_time = threading.Lock()


def in_the_background(work: Coroutine[None, None, ResultT]) -> asyncio.Task[ResultT]:
    """The task does not keep the request's context alive."""
    return asyncio.create_task(work, context=contextvars.Context())


async def giving_way(work: Callable[[], ResultT]) -> ResultT:
    """In a thread, for a fraction of a second of pure Python that makes many objects and drops them again.

    A plain thread would hold up the event loop for 5 ms at each of its system calls. Its objects would also bring on a
    full collection, which stops all of Open WebUI for a third of a second.
    """

    def run() -> ResultT:
        with _one_at_a_time:
            collects, usual_seconds = gc.isenabled(), sys.getswitchinterval()
            gc.disable()
            sys.setswitchinterval(_SWITCH_SECONDS)
            try:
                return work()
            finally:
                sys.setswitchinterval(usual_seconds)
                if collects:
                    gc.enable()

    return await asyncio.to_thread(run)
