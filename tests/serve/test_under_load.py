"""What is set aside stays set aside, and nothing is lost, whatever clients send and whatever the disk does."""

import asyncio
import json
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import aiohttp
import pytest
import zstandard

from gpu_scaler.core.state.ledger import ConversationState
from gpu_scaler.ollama.reading import has_more_items, read_request
from gpu_scaler.serve.intake import MEMORY_BYTES
from gpu_scaler.serve.storing import WrittenBehind
from gpu_scaler.store import SqliteBackend, Store
from rig.card import MIB
from rig.process import wait_for
from rig.scripted import LATER, MODEL, ScriptedOllama
from rig.serve import STEAM, Serve, playing

HI = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "stream": False}


@pytest.fixture
def kind_of_serve():
    return Serve


def stored(serve):
    (file,) = serve.state_folder.glob("*.sqlite3")
    with closing(sqlite3.connect(file)) as database:
        return {key: json.loads(text) for key, text in database.execute("SELECT key, text FROM documents")}


def stop_in_good_order(serve):
    serve.terminate()
    assert serve.process.wait(20) == 0


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (r'"\ud83d"', "\ufffd"),
        (r'"\uDE00\ud83d\ude00\ud83d\u0041"', "\ufffd\U0001f600\ufffdA"),
        (r'"\\ud83d\\\ud83d"', "\\ud83d\\\ufffd"),
    ],
)
def test_half_a_character_is_replaced_as_ollama_does(body, text):
    assert read_request(f' {{"Prompt": {body}}}') == {"prompt": text}


def test_what_a_text_holds_counts_as_one_item():
    assert not has_more_items(json.dumps({"prompt": '{"a": [1, 2]}, \\' * 1000}).encode(), 10)
    assert has_more_items(b"[" + b"{}," * 10 + b"{}]", 10)


@pytest.mark.parametrize("path", ["/api/chat", "/v1/completions"])
def test_a_slow_list_of_models_lets_none_onto_a_released_card(serve, scripted, path):
    serve.http.post("/api/chat", json=HI)
    scripted.listing_seconds = 3
    assert serve.run("release").returncode == 0 and not scripted.runners
    assert serve.http.post(path, json=HI | {"prompt": "Hi"}).is_success
    assert scripted.loads == [-1, 0]


async def test_600_requests_at_once_with_1024_files(scripted, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
    scripted.token_seconds = 0.1
    with Serve(tmp_path / "home", scripted.url, scripted.card).after(limit) as serve:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def status():
                async with session.post(f"{serve.url}/api/chat", json=HI) as response:
                    return response.status

            assert set(await asyncio.gather(*(status() for _ in range(600)))) == {200}
        assert "open files" not in serve.log and scripted.loads == [-1]


def test_made_up_names_push_no_real_model_out_of_the_state(card, tmp_path):
    scripted = ScriptedOllama(card, version=LATER)
    with Serve(tmp_path / "home", scripted.url, card) as serve:
        with scripted:
            serve.http.post("/api/chat", json=HI)
        for name in (*(f"made-up-{n}" for n in range(100)), *(f"{n}" * MIB for n in range(9))):
            assert serve.http.post("/api/chat", json=HI | {"model": name}).status_code == 502
        stop_in_good_order(serve)
        ledger = stored(serve)["ledger local"]
    (server,) = ledger["servers"].values()
    assert server["models"][MODEL]["calibration"] and len(json.dumps(ledger)) < 50_000


def test_all_bodies_together_keep_to_their_bound(serve, scripted):
    def post(body):
        return serve.http.post("/api/chat", content=body)

    serve.http.post("/api/chat", json=HI)
    before, scripted.token_seconds, scripted.keeps_chats = serve.memory_mib, 0.2, False
    refused = post(b'{"model": "m", "messages": [' + b"{}," * (20 * MIB) + b"{}]}")
    assert refused.status_code == 413 and "1,000,000 items" in refused.text
    long = json.dumps(HI | {"messages": [{"role": "user", "content": "a word, " * (20 * MIB // 8)}]}).encode()
    dense = json.dumps(HI | {"more": [{}] * 450_000}, separators=",:").encode()
    with ThreadPoolExecutor(30) as pool:
        assert {answer.status_code for answer in pool.map(post, [long] * 10 + [dense] * 20)} == {200}
    assert serve.most_memory_mib - before < MEMORY_BYTES // MIB


def test_uploads_that_stall_hold_up_no_small_request(serve):
    def stalling():
        yield b'{"model":'
        wait_for(lambda: answers, 30)
        yield b'"none"}'

    answers = []
    with ThreadPoolExecutor(4) as pool:
        for _ in range(4):
            pool.submit(serve.http.post, "/api/chat", content=stalling())
        time.sleep(0.5)
        answers.append(serve.http.post("/api/chat", json=HI, timeout=20).status_code)
    assert answers == [200]


def test_an_upload_of_unknown_length_does_not_wait_for_a_long_chat(serve, scripted):
    def saying(text):
        return json.dumps(HI | {"messages": [{"role": "user", "content": text}], "more": "a" * 2 * MIB}).encode()

    scripted.token_seconds = 0.1
    with serve.http.stream("POST", "/api/chat", content=saying("count 1 200").replace(b"false", b"true")) as running:
        next(lines := running.iter_lines())
        assert serve.http.post("/api/chat", content=iter([saying("count 1 2")]), timeout=10).is_success
        assert not json.loads(next(lines))["done"]


@pytest.mark.parametrize(("size", "status"), [(None, 400), (1024 * MIB, 413)])
def test_a_body_that_does_not_unpack_within_the_limit_is_refused(serve, size, status):
    packer = zstandard.ZstdCompressor().compressobj()
    body = b"".join([*(packer.compress(bytes(MIB)) for _ in range(size // MIB)), packer.flush()]) if size else b"{}"
    answer = serve.http.post("/v1/chat/completions", content=body, headers={"Content-Encoding": "zstd"})
    assert answer.status_code == status and serve.most_memory_mib < 300


def test_a_serve_that_ends_its_last_reply_leaves_its_successors_address(serve, scripted, tmp_path):
    (successor := Serve(tmp_path / "second", scripted.url, scripted.card)).env["HOME"] = serve.folder
    successor.command = serve.command
    scripted.token_seconds = 0.1
    counting = {"model": MODEL, "messages": [{"role": "user", "content": "count 1 500"}]}
    with ExitStack() as stack:
        with serve.http.stream("POST", "/api/chat", json=counting):
            serve.terminate()
            wait_for(lambda: "stops once" in serve.log)
            stack.enter_context(successor)
        assert serve.process.wait(20) == 0
        assert serve.run("resume").stdout == "Models may use the GPU again.\n"


@pytest.mark.parametrize("fault", ["full", "no folder"])
def test_it_runs_and_keeps_a_release_with_nowhere_to_write(scripted, tmp_path, fault):
    serve = Serve(tmp_path / "home", scripted.url, scripted.card)
    if fault == "full":
        # The log is written by a process that has no such limit.
        serve.after("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))")
        serve.command = ["bash", "-c", '"$@" 2>&1 | cat', "bash", *serve.command]
    else:
        for name in (".local", ".config"):
            (serve.folder / name).touch()
    with serve:
        order = serve.http.post("/gpu-scaler/v1/orders", json={"releases": True}).json()["answer"]
        assert "a restart of serve would undo this" in order
        assert serve.http.post("/api/chat", json=HI).is_success and scripted.loads == [0]
        remedies = " ".join(problem["remedy"] for problem in serve.report(0)["weaknesses"])
        assert "Free some space" in remedies and "Redis" not in remedies
        assert "may use the GPU again" in serve.http.post("/gpu-scaler/v1/orders", json={"releases": False}).text


@pytest.mark.parametrize("start", [0, 4096], ids=["its header", "its pages"])
def test_a_damaged_state_file_is_set_aside_and_replaced(serve, scripted, start):
    serve.run("release")
    stop_in_good_order(serve)
    (file,) = serve.state_folder.glob("*.sqlite3")
    file.write_bytes(damaged := file.read_bytes()[:start].ljust(file.stat().st_size, b"\xff"))
    serve.restart()
    assert "undo" not in serve.run("release").stdout
    serve.restart()
    assert serve.http.post("/api/chat", json=HI).is_success and scripted.loads == [0]
    assert file.with_name(f"{file.name}.damaged").read_bytes() == damaged


def test_the_state_is_its_owners_alone(serve):
    serve.run("release")
    for path in (serve.state_folder, *serve.state_folder.iterdir()):
        path.chmod(0o755)
    serve.restart()
    serve.run("run", "--", "/missing")
    paths = [serve.state_folder, *serve.state_folder.iterdir()]
    assert len(paths) > 4 and [path.name for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_the_commands_reach_every_serve_of_their_user(serve, scripted, tmp_path):
    with ScriptedOllama(scripted.card, version=LATER) as other:
        second = Serve(tmp_path / "second", other.url, scripted.card)
        second.env["HOME"] = serve.folder
        with second:
            for each in (serve, second):
                each.http.post("/api/chat", json=HI)
            assert serve.run("release").returncode == 0 and not (scripted.runners or other.runners)
            assert len(json.loads(serve.run("status", "--json").stdout)["servers"]) == 2
    assert serve.run("resume").stdout == "Models may use the GPU again.\n"


@pytest.mark.parametrize("how", ["get", "get_many"])
async def test_a_read_that_overlaps_an_update_does_not_undo_it(tmp_path, monkeypatch, how):
    backend, has_read, may_end = WrittenBehind(tmp_path / "state.sqlite3"), asyncio.Event(), asyncio.Event()
    read = getattr(SqliteBackend, how)

    async def slowly(*arguments):
        found = await read(*arguments)
        monkeypatch.undo()
        has_read.set()
        await may_end.wait()
        return found

    monkeypatch.setattr(SqliteBackend, how, slowly)
    reading = asyncio.create_task(backend.get("k") if how == "get" else backend.get_many(["k"]))
    await has_read.wait()
    await Store(backend).update("k", ConversationState, lambda document: setattr(document, "context", 1))
    await backend.write()
    may_end.set()
    await reading
    assert (await Store(backend).read("k", ConversationState)).context == 1


def with_only_the_fields_of(earlier, later):
    """A later release may add fields."""
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return {name: with_only_the_fields_of(earlier[name], value) for name, value in later.items() if name in earlier}


def test_what_serve_stored_at_5a72d95_opens_whole(scripted, tmp_path):
    written = (Path(__file__).parents[1] / "data/serve-5a72d95.json").read_text()
    documents = json.loads(written.replace("localhost:11434", f"localhost:{scripted.port}"))
    documents["ledger local"]["holds"]["release"]["until"] = time.time() + 3600
    serve = Serve(tmp_path / "home", scripted.url, scripted.card)
    backend = SqliteBackend(serve.state_folder / f"localhost-{scripted.port}.sqlite3")
    for key, document in documents.items():
        asyncio.run(backend.swap(key, "", json.dumps(document)))
    with serve:
        assert serve.promises == ["GPU memory is set aside for an admin (1.0 GiB)"]
        serve.run("resume")
        with playing(serve.folder / STEAM / "Fox Hunt/game", scripted.card):
            wait_for(lambda: serve.promises == ["GPU memory is set aside for Fox Hunt (2.2 GiB)"], 10)
            stop_in_good_order(serve)
        assert "cannot" not in serve.log and "unusable" not in serve.log
        now = stored(serve)
    for key in ("games", "valves of Open WebUI"):
        assert documents[key].items() <= now[key].items()
    (was,), (server,) = (each["ledger local"]["servers"].values() for each in (documents, now))
    assert was["models"][MODEL]["calibration"]
    assert with_only_the_fields_of(was["models"], server["models"]) == was["models"]
