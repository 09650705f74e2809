"""The state's move out of Open WebUI's cache. The earlier release is played by a backend on the former file."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from gpu_scaler.state_file import move_state
from gpu_scaler.store import SqliteBackend

DOCUMENTS = {f"key {number}": f"marked text {number}" for number in range(300)}


@pytest.fixture
def former(tmp_path):
    return tmp_path / "cache/functions/gpu_scaler/state.sqlite3"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gpu_scaler/state.sqlite3"


@pytest.fixture
def older(former):
    """It stays open, so that its documents are still in the write-ahead log."""
    backend = SqliteBackend(former)
    for key, text in DOCUMENTS.items():
        asyncio.run(backend.swap(key, "", text))
    assert former.with_name("state.sqlite3-wal").stat().st_size
    return backend


def refuse(monkeypatch, method, error):
    def refused(*_, **__):
        raise error

    monkeypatch.setattr(Path, method, refused)


def documents_in(path):
    with closing(sqlite3.connect(path)) as database:
        return dict(database.execute("SELECT key, text FROM documents"))


def served(former):
    return [file.read_bytes() for file in former.parents[2].rglob("*") if file.is_file()]


async def test_the_state_is_moved_before_it_is_first_read(older, former, path):
    assert await SqliteBackend(path, former=former).get("key 0") == DOCUMENTS["key 0"]
    assert documents_in(path) == DOCUMENTS and served(former) == []


async def test_a_cache_on_another_volume(older, former, path, monkeypatch):
    refuse(monkeypatch, "rename", OSError(18, "Invalid cross-device link"))
    move_state(former, path)
    assert documents_in(path) == DOCUMENTS and served(former) == []


async def test_a_former_file_that_cannot_be_moved_does_not_stop_the_new_one(older, former, path, monkeypatch):
    await SqliteBackend(path).swap("new", "", "text")
    refuse(monkeypatch, "unlink", OSError("Input/output error"))
    assert await SqliteBackend(path, former=former).get("new") == "text"


def test_a_write_ahead_log_that_was_left_alone_is_removed(older, former, path):
    asyncio.run(SqliteBackend(path).swap("new", "", "text"))
    former.unlink()
    move_state(former, path)
    assert documents_in(path) == {"new": "text"} and served(former) == []


def test_a_damaged_file_is_not_left_behind(former, path):
    for folder in (former.parent, path.parent):
        folder.mkdir(parents=True)
    former.write_bytes(b"junk" * 2000)
    path.touch()
    move_state(former, path)
    assert documents_in(path) == {} and served(former) == []


WORKER = """
import asyncio, pathlib, sys
from gpu_scaler.store import SqliteBackend
former, path, name = sys.argv[1:]
backend = SqliteBackend(pathlib.Path(path), former=pathlib.Path(former))
print(flush=True)
sys.stdin.readline()
assert asyncio.run(backend.get("key 299")) and asyncio.run(backend.swap(name, "", name))
"""


@pytest.mark.parametrize("has_its_folder", [False, True], ids=["renamed", "merged"])
def test_workers_that_start_together_lose_nothing(older, former, path, has_its_folder):
    if has_its_folder:
        asyncio.run(SqliteBackend(path).get("any"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = {name: subprocess.Popen([sys.executable, "-c", WORKER, former, path, name], **pipes) for name in "abcd"}
    for worker in workers.values():
        worker.stdout.readline()
    for worker in workers.values():
        worker.stdin.close()
    assert [worker.wait(30) for worker in workers.values()] == [0] * 4
    assert documents_in(path) == DOCUMENTS | {name: name for name in workers} and served(former) == []


async def test_the_moved_state_is_its_owners_alone(older, former, path):
    for each in (former.parent, *former.parent.iterdir()):
        each.chmod(0o755)
    await SqliteBackend(path, former=former).get("key 0")
    assert {each.stat().st_mode & 0o077 for each in (path.parent, *path.parent.iterdir())} == {0}
