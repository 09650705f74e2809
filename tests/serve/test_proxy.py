"""What passes through unchanged, what is mended, and what happens when either side goes away."""

import gzip
import hashlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from aiohttp import web

from rig.card import MIB
from rig.process import free_port, wait_for
from rig.scripted import MODEL, OUT_OF_MEMORY, Fault, ScriptedOllama, ThreadedServer, counted
from rig.serve import Serve


def chat(first=1, last=30, **more):
    return {"model": MODEL, "messages": [{"role": "user", "content": f"count {first} {last}"}]} | more


def text_of(lines):
    return "".join(line.get("response") or line.get("message", {}).get("content", "") for line in lines)


def lines_of(response):
    return [json.loads(line) for line in response.text.splitlines()]


class Mirror(ThreadedServer):
    """It says what it was sent. Under /big it sends a lot, and under /cut it breaks off."""

    def __init__(self):
        super().__init__(web.Application())
        self.app.router.add_route("*", "/{path:.*}", self._answer)

    async def _answer(self, request):
        if request.path in ("/big", "/cut"):
            await (response := web.StreamResponse()).prepare(request)
            for _ in range(300 if request.path == "/big" else 1):
                await response.write(bytes(MIB))
            if request.path == "/cut":
                request.transport.close()
            return response
        digest = hashlib.sha256()
        async for chunk in request.content.iter_any():
            digest.update(chunk)
        seen = {"method": request.method, "target": request.raw_path, "body": digest.hexdigest()}
        seen["headers"] = {name.lower(): value for name, value in request.headers.items()}
        headers = [
            ("Set-Cookie", "a=1"),
            ("Set-Cookie", "b=2"),
            ("Location", "/elsewhere"),
            ("Content-Encoding", "gzip"),
        ]
        return web.Response(body=gzip.compress(json.dumps(seen).encode()), status=307, headers=headers)


@pytest.fixture(scope="module")
def mirrored(kind_of_serve, tmp_path_factory):
    with Mirror() as mirror, kind_of_serve(tmp_path_factory.mktemp("home"), mirror.url) as serve:
        yield mirror, serve


@pytest.mark.parametrize(
    ("method", "target", "body"),
    [
        ("GET", "/", b""),
        ("DELETE", "/api/delete", b'{"model": "m"}'),
        ("POST", "/api/blobs/sha256%3Aab?x=%2F&y", b"\x00\xff"),
        ("PATCH", "//later/route/", b"1"),
        ("POST", "/api/chat", b"not JSON"),
    ],
)
def test_other_requests_and_their_answers_pass_unchanged(mirrored, method, target, body):
    mirror, serve = mirrored
    headers = {"Host": "ollama.local:1", "Origin": "app://x", "Authorization": "Bearer theirs", "X-Own": "1"}
    direct, passed = (
        httpx.request(method, each.url + target, content=body, headers=headers, trust_env=False)
        for each in (mirror, serve)
    )
    seen = passed.json()
    assert seen["headers"].pop("via") == "1.1 gpu-scaler"
    expected = direct.json()
    for each in (seen, expected):
        each["headers"].pop("connection", None)
    assert (passed.status_code, seen) == (307, expected)
    assert passed.headers.get_list("Set-Cookie") == ["a=1", "b=2"] and "X-GPU-Scaler" not in passed.headers


def test_its_own_key_goes_no_further(mirrored):
    _, serve = mirrored
    seen = serve.http.get("/api/tags", headers={"Authorization": f"Bearer {serve.key}"}).json()
    assert "authorization" not in seen["headers"] and serve.key not in serve.log


def test_large_bodies_stream_both_ways_in_little_memory(mirrored):
    _, serve = mirrored
    if type(serve) is not Serve:
        pytest.skip("its memory is read off a Linux process")
    before, digest = serve.memory_mib, hashlib.sha256(bytes(300 * MIB)).hexdigest()
    assert serve.http.post("/api/blobs/x", content=(bytes(MIB) for _ in range(300))).json()["body"] == digest
    with serve.http.stream("GET", "/big") as response:
        time.sleep(1)
        assert sum(map(len, response.iter_raw())) == 300 * MIB
    assert serve.most_memory_mib < before + 50


def test_sigterm_lets_an_upload_end(kind_of_serve, tmp_path):
    def pieces():
        yield b"1"
        time.sleep(0.3)
        serve.terminate()
        wait_for(lambda: "stops once" in serve.log)
        yield b"2"

    with Mirror() as mirror, kind_of_serve(tmp_path, mirror.url) as serve:
        seen = serve.http.post("/api/blobs/x", content=pieces(), timeout=10).json()
        assert seen["body"] == hashlib.sha256(b"12").hexdigest() and serve.process.wait(10) == 0


def test_an_answer_that_breaks_off_does_not_look_whole(mirrored):
    with pytest.raises(httpx.RemoteProtocolError):
        mirrored[1].http.get("/cut")


def test_replies_are_retried_continued_and_otherwise_left_as_they_are(serve, scripted):
    direct = httpx.post(f"{scripted.url}/api/chat", json=chat(), trust_env=False)
    assert serve.http.post("/api/chat", json=chat()).content == direct.content and scripted.chats[-1] == chat()
    for faults in ([Fault()], [Fault(tokens=9)], [Fault("", tokens=9)], [Fault(tokens=5), Fault(tokens=5)]):
        scripted.faults = list(faults)
        lines = lines_of(serve.http.post("/api/chat", json=chat()))
        assert (text_of(lines), lines[-1]["done"], scripted.faults) == (counted(1, 30), True, [])
    scripted.faults = [Fault(tokens=5)]
    assert text_of([serve.http.post("/api/chat", json=chat(stream=False)).json()]) == counted(1, 30)
    assert "count 1" not in serve.log and "cannot" not in serve.log


def test_ollamas_own_errors_reach_the_client_as_they_are(serve, scripted):
    for body in (chat() | {"model": "missing"}, chat()):
        scripted.faults = [Fault("invalid options", status=400)] * 2
        direct, passed = (httpx.post(f"{each.url}/api/chat", json=body, trust_env=False) for each in (scripted, serve))
        assert (passed.status_code, passed.content) == (direct.status_code, direct.content) and direct.is_client_error
    scripted.faults = [Fault(tokens=3)] * 4
    assert lines_of(serve.http.post("/api/chat", json=chat()))[-1] == {"error": OUT_OF_MEMORY}


def test_a_request_that_cannot_be_read_goes_through(serve, scripted):
    body = chat(gpu_scaler="what a later release might send")
    assert text_of(lines_of(serve.http.post("/api/chat", json=body))) == counted(1, 30) and scripted.chats == [body]


def test_a_body_past_the_limit_is_refused_before_it_is_sent(serve):
    with socket.create_connection(("127.0.0.1", serve.port), 10) as connection:
        connection.sendall(b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999\r\n\r\n")
        with connection.makefile("rb") as answer:
            assert b" 413 " in answer.readline()
    endless = serve.http.post("/api/chat", content=(bytes(MIB) for _ in range(65)))
    assert endless.status_code == 413 and "64 MiB" in endless.json()["error"]


def test_a_client_that_hangs_up_frees_its_slot(serve, scripted):
    scripted.token_seconds = 0.05
    with serve.http.stream("POST", "/api/chat", json=chat(1, 9999)) as response:
        next(response.iter_lines())
    wait_for(lambda: not scripted.open_streams, 5)
    with pytest.raises(httpx.ReadTimeout):
        serve.http.post("/api/chat", json=chat(1, 9999, stream=False), timeout=1)
    wait_for(lambda: not scripted.open_streams, 5)
    assert len(scripted.chats) == 2
    wait_for(lambda: not serve.http.post("/gpu-scaler/v1/forecast", json={}).json()["summary"]["requests"], 5)


def test_while_ollama_is_down_each_protocol_has_its_own_error_and_then_it_carries_on(kind_of_serve, tmp_path):
    scripted = ScriptedOllama()
    with kind_of_serve(tmp_path, scripted.url) as serve:
        paths = ("/api/chat", "/v1/chat/completions", "/v1/messages", "/api/pull")
        for _ in range(2):
            own, openai, anthropic, other = answers = [serve.http.post(path, json=chat()) for path in paths]
            assert {answer.status_code for answer in answers} == {502}
            assert own.json() == other.json() and "does not answer. Start it" in own.json()["error"]
            assert openai.json()["error"]["message"] == anthropic.json()["error"]["message"] == own.json()["error"]
            assert anthropic.json()["type"] == "error" and openai.json()["error"]["type"] == "api_error"
            again = ScriptedOllama()
            again.port = scripted.port
            with again:
                assert text_of(lines_of(serve.http.post("/api/chat", json=chat()))) == counted(1, 30)


def test_it_refuses_to_be_its_own_upstream(serve):
    port = free_port()
    for ollama, listen in ((f"localhost:{port}/", f":{port}"), (serve.url, str(port))):
        ended = serve.run("serve", "--ollama", ollama, "--listen", listen)
        assert ended.returncode == 1 and "--ollama" in ended.stderr and "Traceback" not in ended.stderr
    assert serve.http.get("/api/tags", headers={"Via": "1.1 gpu-scaler"}).status_code == 508
    taken = serve.run("serve", "--ollama", f":{port}", "--listen", str(serve.port))
    assert taken.returncode == 1 and "already in use" in taken.stderr


def test_sigterm_lets_a_reply_end_and_the_state_survives(serve, scripted):
    assert serve.run("release", "--for", "1h", "--vram", "1GB").returncode == 0
    scripted.token_seconds = 0.03
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(serve.http.post, "/api/chat", json=chat(1, 60))
        wait_for(lambda: scripted.open_streams)
        serve.terminate()
        assert text_of(lines_of(asking.result())) == counted(1, 60)
    assert serve.process.wait(10) == 0
    serve.restart()
    assert any(entry["text"].startswith("Loaded") for entry in serve.report()["servers"][0]["entries"])
    room = [serve.http.post("/gpu-scaler/v1/forecast", json={}).json()["summary"]["room_bytes"]]
    assert serve.run("resume").stdout == "Models may use the GPU again.\n"
    room.append(serve.http.post("/gpu-scaler/v1/forecast", json={}).json()["summary"]["room_bytes"])
    assert room[1] - room[0] == 1024 * MIB


@pytest.mark.parametrize("words", ["--vram 1GB 10m", "10m --vram 1GB", "--vram 1 GB 10m", "1GB --for 10m"])
def test_a_release_takes_its_size_and_its_time_in_any_order(serve, words):
    assert "set aside for 10 min" in serve.run("release", *words.split()).stdout
    assert serve.promises == ["GPU memory is set aside for an admin (1.0 GiB)"]


def test_the_page_the_metrics_and_the_status_command(serve, scripted):
    scripted.faults = [Fault(tokens=5)]
    serve.http.post("/api/chat", json=chat())
    assert f"<b>{MODEL}</b> 100% on the GPU" in serve.http.get("/gpu-scaler").text
    assert f'gpu_scaler_replies_saved_total{{model="{MODEL}"' in serve.http.get("/metrics").text
    assert "was retried" in serve.run("status", "--since", "1h").stdout
    assert json.loads(serve.run("status", "--json").stdout)["servers"][0]["cards"][0]["total_bytes"] == 4096 * MIB
