"""Calls into Open WebUI."""

import asyncio

import pytest

from gpu_scaler.openwebui.host import call_host


async def test_stop_ends_the_wait_for_a_query_but_not_the_query():
    begun, may_end, ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def query():
        begun.set()
        await may_end.wait()
        ended.set()

    caller = asyncio.create_task(call_host(query))
    await begun.wait()
    caller.cancel()
    with pytest.raises(asyncio.CancelledError):
        await caller
    may_end.set()
    await asyncio.wait([asyncio.create_task(ended.wait())], timeout=5)
    assert ended.is_set()
