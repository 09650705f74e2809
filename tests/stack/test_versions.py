"""The main scenarios on older hosts. `scripts/test --all-versions` runs them."""

import os
import signal
import time

import pytest

from rig.card import MIB
from rig.ollama import DICTATION, SMOL, Ollama
from rig.page import Page, text_of
from rig.scripted import MODEL, OUT_OF_MEMORY, Fault, counted
from rig.webui import OpenWebUI

OLDER_OLLAMA = "0.9.6"


@pytest.fixture(scope="module", params=["0.6.43", "0.8.12", "0.10.2", "0.12.4"])
def host(request, ollama_server, tmp_path_factory):
    if not request.config.getoption("--all-versions"):
        pytest.skip("older hosts run only with --all-versions")
    with OpenWebUI(tmp_path_factory.mktemp("host"), ollama_server.url, ollama_server.card, request.param) as server:
        yield server


@pytest.fixture
def webui(host, ollama):
    host.prepare(ollama.url)
    return host


def test_quiet_then_squeezed_then_free(smol, ollama, webui):
    webui.set_valves(cooldown_seconds=2)
    ollama.card.set(scratch=32 * MIB)
    chat = smol(num_ctx=6144)
    assert all(chat.ask(tasks=["title_generation"]).whole for _ in range(2))
    assert ollama.loads == [-1]
    ollama.card.fill()
    assert "GPU memory is 100% full" in chat.ask().statuses[0]
    ollama.card.set(other=0)
    # The cool-down, after the next reading. With no model on it, the card is read once a second.
    time.sleep(3.5)
    assert chat.ask().whole
    assert (len(ollama.loads), ollama.layers, ollama.crashes, webui.said("WARNING")) == (3, 31, 0, [])


def test_a_real_crash_in_mid_reply(smol, ollama):
    undisturbed = smol(max_tokens=24).ask(DICTATION).text
    ollama.card.set(scratch=32 * MIB)
    reply = smol(max_tokens=24).send(DICTATION).wait_for_words()
    ollama.card.fill()
    assert (reply.wait().text, text_of(reply.saved), ollama.crashes) == (undisturbed, undisturbed, 1)


def test_failures_for_the_page_and_the_api(scripted, page, webui):
    for fault in (Fault(), Fault(tokens=7), Fault("", 7)):
        scripted.faults = [fault]
        webui.forget()
        assert page.chat(MODEL).ask("count 1000 1020").text == counted(1000, 1020)
    webui.forget()
    scripted.faults = [Fault()]
    asked = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "stream": False}
    assert webui.http.post("/ollama/api/chat", json=asked).json()["message"]["content"] == counted(1, 3)
    scripted.faults = [Fault(tokens=7), *[Fault()] * 9]
    reply = page.chat(MODEL).ask("count 1000 1020")
    assert (reply.saved["error"]["content"], text_of(reply.saved)) == (OUT_OF_MEMORY, "1000 1001 1002")
    assert "History" in page.chat(MODEL).ask("gpu-scaler status --since 1h").text


def test_the_hooks_alone(scripted, page, webui):
    webui.set_valves(intercept_requests=False)
    scripted.faults = [Fault(), None, Fault(tokens=7)]
    reply = page.chat(MODEL).ask("count 1000 1020")
    if webui.version < (0, 9):
        # The page itself asks for the outlet, and shows and saves what comes back.
        messages = [{"id": reply.id, "role": "assistant", "content": reply.text}]
        ids = {"id": reply.id, "chat_id": reply.chat.id, "session_id": page.socket.get_sid()}
        (message,) = page.call("/api/chat/completed", {"model": MODEL, "messages": messages, **ids})["messages"]
        assert message["content"] == counted(1000, 1020)
    else:
        assert reply.text == text_of(reply.saved) == counted(1000, 1020)


def test_an_older_ollama_with_no_card(webui, tmp_path):
    with Ollama(tmp_path, OLDER_OLLAMA).with_smol() as older:
        webui.connect(older.url)
        webui.set_valves(gpu_sources=f"{older.url} = none")
        with Page(webui) as page:
            chat = page.chat(SMOL, num_ctx=2048, max_tokens=60, temperature=0)
            assert chat.ask("Hi", tasks=["title_generation"]).whole
            (line,) = webui.said()
            assert older.log.count("starting llama server") == 1 and "or no GPU: running on the CPU" in line
            reply = chat.send("Tell me a long story about a fox.").wait_for_words()
            for runner in older.runners():
                os.kill(runner, signal.SIGKILL)
            assert reply.wait().whole, reply.error
            assert reply.text.count(reply.text[:24]) == 1 and older.log.count("starting llama server") > 1
            assert chat.ask("Hi").whole
