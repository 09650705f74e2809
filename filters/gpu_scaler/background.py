"""Work that outlives the request that started it."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import TypeVar

ResultT = TypeVar("ResultT")


def in_the_background(work: Coroutine[None, None, ResultT]) -> asyncio.Task[ResultT]:
    """The task does not keep the request's context alive."""
    return asyncio.create_task(work, context=contextvars.Context())
