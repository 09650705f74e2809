from contextlib import AsyncExitStack

import pytest
import redis.asyncio

from gpu_scaler.store import MemoryBackend, RedisBackend, SqliteBackend, Store
from rig.card import GIB, MIB, Card
from rig.redis import Redis
from rig.scripted import LATER, Exporter, ScriptedOllama
from rig.service import DESKTOP, service_for


@pytest.fixture
async def start(tmp_path):
    """Starts a scripted Ollama on a card with a desktop, and the filter's service for it."""
    async with AsyncExitStack() as stack:

        async def started(shape="llama-1b", total=8 * GIB, sensor="nvidia", version=LATER, **valves):
            card = Card(tmp_path, total)
            card.set(runtime=300 * MIB, other=DESKTOP, scratch=32 * MIB)
            ollama = stack.enter_context(ScriptedOllama(card, shape, version))
            exporter = stack.enter_context(Exporter(card, amd=sensor == "amd")) if sensor else None
            return ollama, await stack.enter_async_context(service_for(ollama.url, exporter, **valves))

        yield started


@pytest.fixture(params=["memory", "SQLite", "Redis"])
async def connect(request, tmp_path):
    """Each call gives another worker's view of the same state."""
    if request.param != "Redis":
        memory = MemoryBackend()
        yield lambda: Store(memory if request.param == "memory" else SqliteBackend(tmp_path / "new/state.sqlite3"))
        return
    request.getfixturevalue("real_stack")
    with Redis(tmp_path) as server:
        async with redis.asyncio.from_url(server.address, decode_responses=True) as client:
            yield lambda: Store(RedisBackend(client, "test:"))
