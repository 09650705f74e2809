"""One suite for every backend."""

import asyncio
import json
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import redis.asyncio

from gpu_scaler.core.state.ledger import ConversationState, Ledger
from gpu_scaler.core.state.migration import ServerDocument
from gpu_scaler.store import RedisBackend, SqliteBackend, Store
from rig.redis import Redis


def count_up(document):
    document.context += 1
    return document.context


async def test_updates_from_many_workers_are_atomic(connect):
    workers = [connect() for _ in range(4)]
    counts = await asyncio.gather(*(store.update("k", ConversationState, count_up) for store in workers * 25))
    assert sorted(counts) == list(range(1, 101))


async def test_reading_stores_nothing(connect):
    store = connect()
    assert await store.read("k", Ledger) == Ledger()
    assert await store.backend.get("k") == ""


async def test_a_change_that_raises_changes_nothing(connect):
    with pytest.raises(ZeroDivisionError):
        await connect().update("k", ConversationState, lambda document: count_up(document) / 0)
    assert (await connect().read("k", ConversationState)).context == 0


async def test_format_1_opens_whole_and_fields_of_a_later_release_survive(connect):
    store = connect()
    for key, stored in json.loads((Path(__file__).parents[1] / "data/state-1.json").read_text()).items():
        later = stored | {"added_later": 1}
        await store.backend.swap(key, "", json.dumps(later))
        document = await store.read(key, ServerDocument if key.startswith("server") else ConversationState)
        assert document.model_dump(mode="json", exclude_unset=True) == later
        assert document.model_extra["added_later"] == 1


@pytest.mark.parametrize("text", ["not JSON", '{"format": 2}', '{"context": "long"}'])
async def test_one_unreadable_document_is_left_as_it_is_and_the_others_stay_shared(connect, text):
    store, other_worker = connect(), connect()
    await store.backend.swap("bad", "", text)
    assert [await store.update("bad", ConversationState, count_up) for _ in range(2)] == [1, 2]
    await store.update("good", ConversationState, count_up)
    assert (await other_worker.read("good", ConversationState)).context == 1
    assert await store.backend.get("bad") == text


async def test_a_document_that_is_not_text_is_only_one_unreadable_document(tmp_path):
    store = Store(SqliteBackend(tmp_path / "state.sqlite3"))
    await store.update("bad", ConversationState, count_up)
    with closing(sqlite3.connect(tmp_path / "state.sqlite3", isolation_level=None)) as database:
        database.execute("UPDATE documents SET text = CAST(x'ff' AS TEXT)")
    for key in ("bad", "good"):
        await store.update(key, ConversationState, count_up)
    assert '"context":1' in await store.backend.get("good")


async def test_a_worker_goes_on_from_its_own_copy_when_redis_dies(real_stack, tmp_path, caplog):
    with Redis(tmp_path) as server:
        async with redis.asyncio.from_url(server.address, decode_responses=True) as client:
            store = Store(RedisBackend(client, "test:"))
            await store.update("k", ConversationState, count_up)
            assert server.client.ttl("test:k") > 0
            server.stop()
            assert [await store.update("k", ConversationState, count_up) for _ in range(2)] == [2, 3]
    assert len(caplog.records) == 1


async def test_sqlite_keeps_only_the_newest_documents(tmp_path):
    backend = SqliteBackend(tmp_path / "state.sqlite3", limit=50)
    for number in range(401):
        await backend.swap(f"k{number}", "", "{}")
    assert [await backend.get(f"k{number}") for number in (349, 350, 400)] == ["", "{}", "{}"]


WRITER = """
import asyncio, pathlib, sys
from gpu_scaler.core.state.ledger import ConversationState
from gpu_scaler.store import SqliteBackend, Store
async def write():
    store = Store(SqliteBackend(pathlib.Path(sys.argv[1])))
    def change(document):
        document.context += 1
        document.padding = str(document.context) * 20000
    while True:
        await store.update("k", ConversationState, change)
        print(flush=True)
asyncio.run(write())
"""


def test_a_worker_killed_in_mid_write_leaves_the_state_readable(tmp_path):
    path, seen = tmp_path / "state.sqlite3", 0
    for attempt in range(5):
        with subprocess.Popen([sys.executable, "-c", WRITER, path], stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            time.sleep(0.013 * attempt)
            writer.kill()
        document = asyncio.run(Store(SqliteBackend(path)).read("k", ConversationState))
        assert document.context > seen and document.padding == str(document.context) * 20000
        seen = document.context
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchone() == ("ok",)
