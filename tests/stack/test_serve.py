"""`gpu-scaler serve` before real Ollama, for direct clients and for Open WebUI."""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import anthropic
import ollama as ollama_client
import openai
import pytest
import zstandard

from gpu_scaler.core.settings.names import server_key
from rig import container, hollow, install
from rig.card import GIB, MIB
from rig.marks import slow
from rig.ollama import DICTATION, SMOL, SMOL_OWN_TEMPLATE, Ollama
from rig.process import wait_for
from rig.programs import Automatic1111, ComfyUI
from rig.scripted import MODEL, Fault, counted
from rig.serve import Serve
from rig.shapes import SHAPES

ASKED, SHORT = [{"role": "user", "content": "Hi"}], {"num_predict": 3, "temperature": 0}
DICTATED = [{"role": "user", "content": DICTATION}]


def requests_of_every_kind():
    native, usual = {"model": "Smol", "options": SHORT}, {"model": SMOL, "temperature": 0, "max_tokens": 3}
    for streaming in ({}, {"stream": True}, {"stream": False}):
        yield "POST", "/api/chat", native | streaming | {"messages": ASKED}
        yield "POST", "/api/generate", native | streaming | {"prompt": "Hi"}
        yield "POST", "/v1/chat/completions", usual | streaming | {"messages": ASKED}
        yield "POST", "/v1/completions", usual | streaming | {"prompt": "Hi"}
        yield "POST", "/v1/messages", usual | streaming | {"messages": ASKED}
        yield "POST", "/v1/responses", usual | streaming | {"input": "Hi", "max_output_tokens": 3}
    begun = [*ASKED, {"role": "assistant", "content": "Hello, my good"}]
    yield "POST", "/api/chat", native | {"model": SMOL_OWN_TEMPLATE, "messages": begun}
    for path in ("/api/chat", "/api/generate", "/api/embed", "/api/embeddings", "/v1/embeddings", "/v1/messages"):
        for body in ({"model": SMOL}, {"model": "missing", "input": "a", "messages": ASKED}, {"model": 1}, [], {}):
            yield "POST", path, body
    yield "POST", "/api/embed", {"model": SMOL, "input": "Hi"}
    yield "POST", "/api/chat", native | {"messages": ASKED, "options": {"temperature": "hot"}}
    yield "POST", "/api/chat", native | {"messages": ASKED, "think": True}
    yield "POST", "/api/show", {"model": SMOL}
    yield from ((method, path, None) for method in ("GET", "HEAD") for path in ("/", "/api/tags", "/api/chat", "/x"))
    yield from (("GET", path, None) for path in ("/api/version", "/v1/models", f"/v1/models/{SMOL}"))
    yield "POST", "/api/generate", {"model": SMOL, "keep_alive": 0}


def likeness(response):
    """Without times, ids, and what depends on the prompt cache."""
    varying = r'"(\w*(?:_at|_duration|_ms|_second|id|created|cache\w*|prompt_n|input_tokens))":\s*("[^"]*"|[\d.e+-]+)'
    kind = response.headers.get("Content-Type")
    text = re.sub(varying, r"\1", response.text)
    return response.status_code, kind, sorted(text) if "modelfile" in text else text


def test_on_a_quiet_card_every_route_answers_as_ollama_does(ollama, serve):
    for method, path, body in requests_of_every_kind():
        direct, passed = (likeness(each.http.request(method, path, json=body)) for each in (ollama, serve))
        assert passed == direct, (method, path, body)
    assert set(ollama.loads) == {-1}


def test_ollamas_checks_of_host_and_origin_hold_and_nothing_is_loaded_for_whom_it_refuses(ollama, serve):
    serve.run("release")
    body = {"model": SMOL, "messages": ASKED, "max_tokens": 1}
    for sign in ({"Host": "rebound.example.com"}, {"Origin": "https://example.com"}):
        assert serve.http.post("/v1/chat/completions", json=body, headers=sign).status_code == 403
        assert serve.http.get("/api/tags", headers=sign).status_code == 403
    assert ollama.loads == []
    allowed = serve.http.post("/v1/chat/completions", json=body, headers={"Origin": "http://localhost:3000"})
    assert allowed.headers["Access-Control-Allow-Origin"] == "http://localhost:3000" and ollama.loads == [0]


def test_with_the_key_any_name_for_its_machine_will_do(ollama, serve):
    body, key = {"model": SMOL, "messages": ASKED, "max_tokens": 1}, {"Authorization": f"Bearer {serve.key}"}
    for host in ("desktop.lan:11435", "desktop.tail1234.ts.net", "100.101.102.103:11435"):
        assert serve.http.get("/api/tags", headers=key | {"Host": host}).is_success
        assert serve.http.post("/v1/chat/completions", json=body, headers=key | {"Host": host}).is_success
        assert serve.http.get("/api/tags", headers={"Host": host, "Authorization": "Bearer wrong"}).status_code == 403
    assert serve.http.get("/api/tags", headers=key | {"Origin": "https://example.com"}).status_code == 403


def squeezed(ollama, serve, path, body):
    """The lines of a reply during which the card fills up."""
    ollama.card.set(scratch=32 * MIB)
    with serve.http.stream("POST", path, content=body) as response:
        lines = response.iter_lines()
        first = [next(lines) for _ in range(4)]
        ollama.card.fill()
        return [json.loads(line) for line in (*first, *lines)]


@pytest.mark.parametrize("history", [False, True])
def test_a_completion_that_is_continued_keeps_its_context(ollama, serve, history):
    asked = {"model": SMOL, "prompt": DICTATION, "options": {"num_predict": 30, "temperature": 0}}
    if history:
        earlier = {"model": SMOL, "prompt": "Hi", "options": SHORT, "stream": False}
        asked["context"] = ollama.http.post("/api/generate", json=earlier).json()["context"]
    expected = ollama.http.post("/api/generate", json=asked | {"stream": False}).json()
    lines = squeezed(ollama, serve, "/api/generate", json.dumps(asked))
    assert "".join(line["response"] for line in lines) == expected["response"] and ollama.crashes == 1
    assert lines[-1]["context"] == expected["context"]


ODD = {
    "half an emoji": lambda body: body.replace("Repeat", r"\ud83d Repeat").encode(),
    "capital letters": lambda body: re.sub(
        r'"(model|messages|role|content)"', lambda key: key[0].title(), body
    ).encode(),
    "no UTF-8, and more after it": lambda body: body.replace("Repeat", "\xff Repeat").encode("latin-1") + b" more",
}


@pytest.mark.usefixtures("later_ollama")
@pytest.mark.parametrize(("encoding", "pack"), [("zstd", zstandard.compress), ("identity", bytes)])
def test_a_compressed_request_is_kept_off_a_released_card(ollama, serve, encoding, pack):
    body = pack(json.dumps({"model": SMOL, "messages": ASKED, "max_tokens": 1}).encode())
    serve.run("release")
    assert serve.http.post("/v1/chat/completions", content=body, headers={"Content-Encoding": encoding}).is_success
    assert ollama.loads == [0]


@pytest.mark.usefixtures("later_ollama")
@pytest.mark.parametrize("oddity", ODD)
def test_what_only_ollama_could_read_is_continued_and_kept_off_a_released_card(ollama, serve, oddity):
    body = ODD[oddity](json.dumps({"model": SMOL, "messages": DICTATED, "options": {"num_predict": 30, "seed": 1}}))
    assert squeezed(ollama, serve, "/api/chat", body)[-1]["done"] and ollama.crashes == 1
    ollama.card.reset()
    serve.run("release")
    for path in ("/api/chat", "/v1/chat/completions"):
        ollama.unload()
        ollama.mark()
        assert serve.http.post(path, content=body.replace(b'"options"', b'"max_tokens": 1, "options"')).is_success
        assert ollama.loads == [0]


@pytest.mark.usefixtures("later_ollama")
@pytest.mark.parametrize("model", [SMOL, SMOL_OWN_TEMPLATE])
def test_a_reply_goes_on_although_its_runner_once_refused_a_prompt(ollama, serve, model):
    asked = {"model": model, "options": {"num_ctx": 512, "num_predict": 30, "temperature": 0}, "shift": False}
    too_long = asked | {"messages": [{"role": "user", "content": "1" * 2000}], "truncate": False}
    assert "exceeds the" in ollama.http.post("/api/chat", json=too_long).text
    lines = squeezed(ollama, serve, "/api/chat", json.dumps(asked | {"messages": DICTATED}))
    assert lines[-1].get("done") and ollama.crashes == 1


@pytest.mark.usefixtures("later_ollama")
def test_a_cache_type_that_cannot_work_is_tried_no_more_often_than_without_it(tmp_path, hollow_models):
    hollow.install("narrow", hollow_models, replace(SHAPES["llama-1b"], head_size=16, blocks=2, vocab=512))
    settings = {"OLLAMA_KV_CACHE_TYPE": "q8_0", "OLLAMA_FLASH_ATTENTION": 1}
    with (
        Ollama(tmp_path, hollow=True, models=hollow_models, **settings) as ollama,
        Serve(tmp_path / "home", ollama.url, ollama.card) as serve,
    ):
        launches = []
        for server in (ollama, serve):
            ollama.mark()
            assert "does not divide" in server.http.post("/api/chat", json={"model": "narrow", "messages": ASKED}).text
            launches.append(len(ollama.launches))
    assert launches[0] == launches[1]


def pieces_from(kind, url):
    usual, options = {"model": "smol", "temperature": 0}, {"num_predict": 40, "temperature": 0}
    if kind == "anthropic":
        client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
        with client.messages.stream(messages=DICTATED, max_tokens=40, model="smol", extra_body=usual) as stream:
            yield from stream.text_stream
            assert stream.get_final_message().stop_reason
    elif kind == "openai":
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        for chunk in client.chat.completions.create(messages=DICTATED, max_tokens=40, stream=True, **usual):
            yield chunk.choices[0].delta.content or ""
        assert chunk.choices[0].finish_reason
    elif kind == "chat":
        for part in ollama_client.Client(url).chat("smol", DICTATED, stream=True, options=options):
            yield part.message.content
        assert part.done
    else:
        shaped = {"raw": {"raw": True}, "template": {"template": "Say: {{ .Prompt }}\nSay: The"}}.get(kind, {})
        prompt = f"{DICTATION}\n{DICTATION}\n" if kind == "raw" else DICTATION
        for part in ollama_client.Client(url).generate("smol", prompt, stream=True, options=options, **shaped):
            yield part.response
        assert part.done


@pytest.mark.parametrize(
    "kind", [slow("generate"), "openai", slow("chat"), slow("anthropic"), slow("raw"), slow("template")]
)
def test_an_official_client_gets_a_whole_reply_through_a_squeeze(ollama, serve, kind):
    expected = "".join(pieces_from(kind, serve.url))
    ollama.card.set(scratch=32 * MIB)
    pieces = pieces_from(kind, serve.url)
    first = [next(pieces) for _ in range(4)]
    ollama.card.fill()
    assert "".join([*first, *pieces]).split()[:25] == expected.split()[:25] and ollama.crashes == 1


def through_a_squeeze(ollama, command, **options):
    """What a program prints, and its status, if the card fills while Ollama writes for it."""
    ollama.card.set(scratch=32 * MIB)
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **options
    ) as running:
        printed = b""
        while b"brown fox" not in printed and (more := running.stdout.read1()):
            printed += more
        ollama.card.fill()
        return " ".join((printed + running.stdout.read()).decode().split()), running.wait(100)


@pytest.fixture
def steady_model(ollama):
    """SmolLM2 with no randomness, for programs that cannot ask for that."""
    asked = {"model": "steady", "from": SMOL, "parameters": {"temperature": 0, "num_predict": 60}}
    ollama.http.post("/api/create", json=asked).raise_for_status()
    yield "steady"
    ollama.unload()
    ollama.http.request("DELETE", "/api/delete", json={"model": "steady"})


@pytest.mark.slow
@pytest.mark.parametrize("has_serve", [True, False])
def test_the_ollama_command_gets_a_whole_reply_only_through_serve(ollama, serve, steady_model, has_serve):
    env = {"OLLAMA_HOST": (serve if has_serve else ollama).url, "HOME": str(serve.folder)}
    printed, _ = through_a_squeeze(ollama, [ollama.command[0], "run", steady_model, DICTATION], env=env)
    assert ("stone wall" in printed) == has_serve and printed.count("brown fox") == 1 and ollama.crashes == 1


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_aider_works_unchanged(ollama, serve, steady_model):
    aider = install.program("aider-chat", "0.86.2") / "aider"
    quiet = [
        "--no-git",
        "--yes-always",
        "--no-check-update",
        "--no-analytics",
        "--no-show-model-warnings",
        "--no-pretty",
    ]
    asked = ["--model", f"ollama_chat/{steady_model}", "--chat-mode", "ask", "--message", DICTATION]
    (cache := serve.folder / ".aider/caches").mkdir(parents=True)
    # Otherwise it downloads a list of prices.
    (cache / "model_prices_and_context_window.json").write_text('{"none": {}}')
    env = {"OLLAMA_API_BASE": serve.url, "HOME": str(serve.folder), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    env["PATH"] = os.environ["PATH"]
    printed, status = through_a_squeeze(ollama, [aider, *quiet, *asked], env=env, cwd=serve.folder)
    assert status == 0 and printed.count("brown fox") == 1 and "Error" not in printed and ollama.crashes == 1, printed
    assert "was retried" in serve.run("status", "--since", "1h").stdout


def test_a_client_that_hangs_up_does_not_hold_up_the_next(ollama, serve):
    endless = {"model": SMOL, "messages": DICTATED, "options": {"num_predict": 4000, "repeat_penalty": 2}}
    with serve.http.stream("POST", "/api/chat", json=endless) as response:
        next(response.iter_lines())
    assert serve.http.post("/api/chat", json=endless | {"options": SHORT}, timeout=20).is_success


def test_open_webui_defers_and_nothing_is_placed_or_retried_twice(deferring, webui, page):
    ((serve, scripted),) = deferring()
    chat = page.chat(MODEL, num_ctx=8192)
    assert chat.ask("count 1 9", tasks=["title_generation"]).whole and scripted.loads == [-1]
    scripted.card.fill()
    reply = chat.ask("count 1 30")
    assert reply.text == counted(1, 30) and len(reply.statuses) == 1 and "100% full" in reply.statuses[0]
    webui.set_valves(max_retries=1)
    scripted.faults = [Fault()] * 9
    assert "out of memory" in chat.ask("count 100 101").error and scripted.attempts[100] == 2
    # The watcher may still have written about the server that was connected before.
    kept_about_it = [text for key, text in webui.stored().items() if key.endswith(server_key(serve.url))]
    assert MODEL not in str(kept_about_it) and webui.said() == []

    scripted.faults, scripted.token_seconds = [], 0.03
    scripted.card.set(other=0)
    reply = page.chat(MODEL).send("count 200 260").wait_for_words()
    serve.restart()
    assert reply.wait().text == counted(200, 260)


def test_orders_the_report_and_the_valves_reach_it_until_the_function_is_off(deferring, webui, page):
    ((serve, scripted),) = deferring()
    scripted.add("embedder", "nomic-embed")
    webui.set_valves(pinned_models="embedder", gpu_sources="http://user:secret@elsewhere:1 = none")
    assert page.chat(MODEL).ask("count 1 3").whole and "embedder:latest" in scripted.runners
    assert "4.0 GiB is free" in page.chat(MODEL).ask("gpu-scaler release").text and not scripted.runners
    assert "set aside for an admin" in page.chat(MODEL).ask("count 1 3").statuses[-1]
    report = page.chat(MODEL).ask("gpu-scaler status")
    assert "of 4.0 GiB" in report.text and "set aside" in report.text and f"localhost:{serve.port}" in report.text
    assert "set aside" in report.saved["embeds"][0]
    assert page.chat(MODEL).ask("gpu-scaler resume").text == "GPU Scaler: Models may use the GPU again."
    serve.restart()
    assert not any(b"secret" in file.read_bytes() for file in (serve.folder / ".local").rglob("*.sqlite3*"))
    webui.set_valves(observe_only=True)
    wait_for(lambda: "the valve 'Observe only' is on" in serve.run("release").stderr, 20)
    webui.toggle()
    wait_for(lambda: serve.run("release").returncode == 0, 20)


@pytest.mark.parametrize("kind", [ComfyUI, slow(Automatic1111)])
def test_an_image_gets_room_and_a_direct_client_gets_it_back(deferring, webui, page, kind):
    ((serve, scripted),) = deferring()
    with kind(scripted.card, 3 * GIB) as generator:
        webui.use_generator(generator)
        try:
            for _ in range(2):
                serve.http.post("/api/chat", json={"model": MODEL, "messages": ASKED})
                assert scripted.loaded.layers == 17 and webui.draws() and not generator.memory.refusals
        finally:
            webui.use_generator(None)


def test_chats_go_to_the_machine_with_room_and_move_when_one_dies(deferring, webui, page):
    (first, behind_first), (second, behind_second) = deferring(2)
    behind_first.card.set(other=3800 * MIB)
    chat = page.chat(MODEL)
    assert all(chat.ask("count 1 3").whole for _ in range(4)) and (behind_first.loads, behind_second.loads) == (
        [],
        [-1],
    )
    behind_first.card.set(other=0)
    assert second.run("release").returncode == 0
    # A server that a chat is not on is known from the watcher's last round.
    time.sleep(3)
    assert chat.ask("count 1 3").whole and (behind_first.loads, behind_second.loads) == ([-1], [-1])
    assert page.chat(MODEL).ask("gpu-scaler resume").text == "GPU Scaler: Models may use the GPU again."
    behind_first.token_seconds = 0.03
    reply = chat.send("count 200 260").wait_for_words()
    first.stop()
    assert reply.wait().text == counted(200, 260) and reply.statuses[0].endswith("so another one is answering")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not container.can_be_made(), reason="this needs network namespaces, and the command ip")
def test_open_webui_in_a_container_is_protected_in_three_steps(real_stack, tmp_path):
    scenario = [sys.executable, Path(__file__).with_name("in_a_container.py"), tmp_path]
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    ended = subprocess.run(
        [*container.OWN_NETWORK, *scenario], env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
