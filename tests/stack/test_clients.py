"""Every way of asking gets a whole reply. Exact text is checked against the scripted Ollama."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from rig import hollow
from rig.card import MIB
from rig.ollama import SMOL
from rig.page import Page, text_of
from rig.process import wait_for
from rig.scripted import MODEL, NO_RAM, OUT_OF_MEMORY, Fault, ScriptedOllama, counted
from rig.shapes import Shape

ASK, ANSWER = "count 1000 1020", counted(1000, 1020)
MESSAGES = [{"role": "user", "content": ASK}]
FAULTS = {"before the first token": Fault(), "in mid-word": Fault(tokens=7), "dropped": Fault("", 12)}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def through_openai_api(webui, stream, model=MODEL):
    body = {"model": model, "messages": MESSAGES, "stream": stream}
    response = webui.http.post("/api/chat/completions", json=body)
    if not stream:
        return response.json()["choices"][0]["message"]["content"]
    chunks = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def through_ollama_api(webui, stream):
    response = webui.http.post("/ollama/api/chat", json={"model": MODEL, "messages": MESSAGES, "stream": stream})
    return "".join(json.loads(line)["message"]["content"] for line in response.text.splitlines())


@pytest.mark.parametrize("fault", FAULTS)
def test_every_kind_of_client_recovers(scripted, page, webui, fault):
    clients = {
        "page": lambda: page.chat(MODEL).ask(ASK).text,
        "saved": lambda: text_of(page.chat(MODEL).ask(ASK).saved),
        "temporary": lambda: page.chat(MODEL, temporary=True).ask(ASK).text,
        "page, not streamed": lambda: page.chat(MODEL).ask(ASK, stream=False).text,
        "API": lambda: through_openai_api(webui, True),
        "API, not streamed": lambda: through_openai_api(webui, False),
        "Ollama API": lambda: through_ollama_api(webui, True),
        "Ollama API, not streamed": lambda: through_ollama_api(webui, False),
    }
    for name, ask in clients.items():
        webui.forget()
        scripted.crash()
        scripted.faults, scripted.chats = [FAULTS[fault]], []
        assert (name, ask(), len(scripted.chats)) == (name, ANSWER, 2)


def test_a_real_crash_is_hidden_from_an_api_client(webui, ollama):
    ollama.card.set(scratch=1900 * MIB)
    webui.set_valves(max_retries=1)
    body = {"model": SMOL, "prompt": "Hello", "stream": False, "options": {"num_predict": 4, "temperature": 0}}
    assert webui.http.post("/ollama/api/generate", json=body).json()["eval_count"] == 4
    assert ollama.loads == [-1, 0]


def test_a_workspace_model_on_a_prefixed_connection(scripted, page, webui):
    webui.connect(scripted.url, configs={"0": {"prefix_id": "lab", "key": "secret-key"}})
    params = {"system": "Be brief.", "num_ctx": 2048, "seed": 7}
    model = {"id": "helper", "name": "Helper", "base_model_id": f"lab.{MODEL}", "meta": {}, "params": params}
    webui.call("/api/v1/models/create", model)
    webui.models()
    scripted.keys.clear()
    scripted.faults = [Fault(tokens=7)]
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
    asked = [{"role": "user", "content": [{"type": "text", "text": ASK}, picture]}]
    assert page.chat("helper", temporary=True).ask(ASK, messages=asked).text == ANSWER
    first, second = scripted.chats
    assert first["messages"][0]["content"] == "Be brief." and first["messages"][1]["images"] == [PIXEL]
    assert second["messages"] == [*first["messages"], {"role": "assistant", "content": "1000 1001 1002"}]
    assert second["options"] == first["options"] | {"num_gpu": 14}
    assert scripted.keys == {"Bearer secret-key"}
    remembered = str(webui.stored()) + "".join(webui.said())
    assert "secret-key" not in remembered and ASK not in remembered
    assert f"{scripted.url}/api/ps" not in webui.log


def test_each_model_of_a_multi_model_chat_recovers_in_its_own_message(scripted, page, webui, ollama):
    webui.connect(scripted.url, ollama.url)
    ollama.card.set(total=8192 * MIB)
    scripted.faults = [Fault(tokens=7), Fault()]
    real, counter = (reply.wait() for reply in page.chat(SMOL, MODEL, max_tokens=42).send(ASK))
    waiting = "The reply waits for another model to load"
    assert real.whole and set(real.statuses) <= {waiting}
    assert counter.text == ANSWER and len([line for line in counter.statuses if line != waiting]) == 1


@pytest.mark.parametrize("faults", [[Fault(tokens=7)], [None, Fault(tokens=3)]], ids=["after the call", "next round"])
def test_a_tool_is_called_once(scripted, page, faults):
    scripted.tool_call, scripted.faults = {"name": "get_current_timestamp", "arguments": {}}, list(faults)
    reply = page.chat(MODEL, function_calling="native", num_ctx=4096).ask("count 1000 1002")
    assert [item["type"] for item in reply.saved["output"]] == [
        "message",
        "function_call",
        "function_call_output",
        "message",
    ]
    assert text_of(reply.saved) == 2 * counted(1000, 1002)
    assert len(scripted.chats) == 3 and all(chat["tools"] == scripted.chats[0]["tools"] for chat in scripted.chats)


def test_when_nothing_works_the_text_so_far_and_the_cause_are_kept(scripted, page):
    scripted.faults = [Fault(tokens=7), *[Fault()] * 9]
    reply = page.chat(MODEL).ask(ASK)
    assert reply.error == reply.saved["error"]["content"] == OUT_OF_MEMORY
    assert text_of(reply.saved) == "1000 1001 1002"
    assert [chat.get("options", {}).get("num_gpu") for chat in scripted.chats] == [None, 14, 10, 0]
    scripted.faults.clear()
    assert page.chat(MODEL).ask(ASK).whole
    assert scripted.loads[-1] == -1


def test_two_answers_are_not_spliced(scripted, page):
    scripted.faults, scripted.restarts_with = [Fault(tokens=21)], "and now something else"
    reply = page.chat(MODEL).ask(ASK)
    assert reply.text == counted(1000, 1009)
    assert OUT_OF_MEMORY in reply.error and "cannot continue" in reply.error


def test_a_lack_of_system_memory_is_explained_and_not_retried(scripted, webui, page):
    webui.set_valves(flexible_context=False)
    scripted.faults = [Fault(NO_RAM)]
    error = page.chat(MODEL, num_ctx=131072).ask(ASK).error
    assert error.startswith(NO_RAM)
    assert "4.0 GiB for a 131072-token context" in error and "a context (num_ctx) of 65536" in error
    assert len(scripted.chats) == 1


def test_real_ollama_out_of_system_memory(hollow_ollama, hollow_models, page):
    hollow.install("giant", hollow_models, Shape("llama", 126, 16384, 53248, 128, 128, 128, 1000, 1 << 20))
    server = hollow_ollama()
    error = page.chat("giant:latest", num_ctx=1 << 20).ask().error
    assert re.search("more system memory|insufficient memory", error) and "smaller quantisation" in error
    assert server.recent_log.count('"/api/chat"') == 1


def test_stop_closes_the_connection_to_ollama(scripted, page):
    scripted.token_seconds = 0.02
    chat = page.chat(MODEL)
    chat.send("count 1 100000").wait_for_words()
    chat.stop()
    wait_for(lambda: not scripted.open_streams, 5)
    assert len(scripted.chats) == 1


def test_a_user_can_hide_the_status_line_and_cannot_get_the_report(scripted, page, webui):
    with Page(webui, webui.add_user("quiet")) as other:
        other.call("/api/v1/functions/id/gpu_scaler/valves/user/update", {"show_status": False})
        scripted.faults = [Fault()]
        reply = other.chat(MODEL).ask(ASK)
        assert (reply.text, reply.statuses) == (ANSWER, [])
        assert other.chat(MODEL).ask("gpu-scaler status").text == counted(1, 3)
    report = page.chat(MODEL).ask(" GPU-Scaler Status ").text
    assert "Simulated GPU" in report and f"{MODEL}: 14 of 17 layers on the GPU" in report
    assert "The GPU ran out of memory: running 14 of 17 layers" in report
    assert reply.chat.id not in report and len(scripted.chats) == 3


def test_a_least_share_turns_a_crawl_into_a_message(scripted, page, webui, ollama):
    webui.set_valves(min_gpu_percent=50)
    ollama.card.fill(leave=600 * MIB)
    assert page.chat(MODEL).ask(ASK).error.startswith("The GPU is busy: only 0 of this model's 17 layers fit")
    assert not scripted.chats
    ollama.card.set(other=0)
    assert page.chat(MODEL).ask(ASK).whole


def test_observing_changes_nothing(scripted, page, webui, ollama):
    webui.set_valves(observe_only=True)
    chat = page.chat(MODEL)
    chat.ask(ASK)
    ollama.card.fill()
    scripted.faults = [None, Fault()]
    assert chat.ask(ASK).statuses == []
    assert chat.ask(ASK).error == OUT_OF_MEMORY
    assert scripted.loads == [-1]
    (line,) = webui.said()
    assert "Observed only. GPU memory is 100% full: running" in line


@pytest.mark.parametrize("has_serve", [False, True])
def test_a_chat_goes_before_a_busy_api_user_who_cannot_raise_their_own_priority(
    scripted, deferring, webui, page, has_serve
):
    ollama = deferring()[0][1] if has_serve else scripted
    ollama.slots, ollama.token_seconds = asyncio.Semaphore(1), 0.02
    headers = {"Authorization": f"Bearer {webui.add_user(f'batch{int(has_serve)}')}", "X-GPU-Scaler-Priority": "person"}
    body = {"model": MODEL, "messages": MESSAGES, "stream": False, "options": {"num_predict": 100}}
    with shared_model(webui), ThreadPoolExecutor(8) as pool:
        batch = [pool.submit(webui.http.post, "/ollama/api/chat", json=body, headers=headers) for _ in range(8)]
        wait_for(lambda: len(ollama.chats) == 2)
        first, *others = (page.chat(MODEL).send(f"count {number} 40") for number in (1, 2, 3))
        assert first.wait().text == counted(1, 40) and sum(each.done() for each in batch) <= 3
        assert any("waits for the replies before it" in line for reply in others for line in reply.wait().statuses)
        assert [each.result().json()["message"]["content"] for each in batch] == [ANSWER] * 8


def test_with_two_servers_a_busy_api_user_gets_both_and_a_chat_still_goes_first(scripted, webui, page):
    with ScriptedOllama() as second, ThreadPoolExecutor(12) as pool:
        webui.set_valves(gpu_sources=f"{second.url} = none")
        webui.connect(scripted.url, second.url)
        for server in (scripted, second):
            server.slots, server.token_seconds = asyncio.Semaphore(1), 0.02
        body = {"model": MODEL, "messages": MESSAGES, "stream": False, "options": {"num_predict": 100}}
        batch = [pool.submit(webui.http.post, "/ollama/api/chat", json=body) for _ in range(12)]
        wait_for(lambda: scripted.chats and second.chats)
        assert page.chat(MODEL).ask("count 1 9").text == counted(1, 9) and sum(each.done() for each in batch) <= 6
        assert [each.result().json()["message"]["content"] for each in batch] == [ANSWER] * 12


@contextmanager
def shared_model(webui):
    everybody = [{"principal_type": "user", "principal_id": "*", "permission": "read"}]
    webui.call(
        "/api/v1/models/create", {"id": MODEL, "name": MODEL, "meta": {}, "params": {}, "access_grants": everybody}
    )
    try:
        yield webui.models()
    finally:
        webui.call("/api/v1/models/model/delete", {"id": MODEL})
