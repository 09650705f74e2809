"""One model on several servers, each with a card of its own."""

import time
from contextlib import ExitStack

import pytest

from rig.card import MIB, Card
from rig.marks import slow
from rig.ollama import DICTATION, SMOL, Ollama
from rig.process import wait_for
from rig.scripted import MODEL, Exporter, ScriptedOllama, counted


@pytest.fixture
def pair(webui, ollama, tmp_path):
    """A server that may be killed, which is first in Open WebUI's list, and the usual one."""
    with Ollama(tmp_path).with_smol() as other, Exporter(other.card) as exporter:

        def connect(has_sensors=True, **valves):
            sources = (exporter.url, "local") if has_sensors else ("none", "none")
            webui.set_valves(gpu_sources=f"{other.url} = {sources[0]}; {ollama.url} = {sources[1]}", **valves)
            webui.connect(other.url, ollama.url)
            for server in (other, ollama):
                server.card.set(scratch=32 * MIB)
            return other, ollama

        yield connect


def chats_on(server):
    return server.recent_log.count('"/api/chat"')


@pytest.mark.parametrize("has_sensors", [True, slow(False)])
def test_ten_messages_cost_one_load_and_a_killed_server_costs_no_reply(pair, smol, has_sensors):
    first, second = pair(has_sensors)
    chat = smol()
    assert all(chat.ask(tasks=["title_generation"] * (n == 0)).whole for n in range(10))
    assert (len(first.loads), second.loads) == (1, [])
    expected = smol(max_tokens=40).ask(DICTATION).text
    streaming = smol(max_tokens=40).send(DICTATION).wait_for_words()
    first.stop()
    assert streaming.wait().whole and streaming.text.split()[:25] == expected.split()[:25]
    assert streaming.statuses[0].endswith("so another one is answering")
    assert all(chat.ask().whole for _ in range(6)) and len(second.loads) == 1


@pytest.mark.slow
def test_with_no_filter_a_killed_server_costs_replies(pair, webui, smol):
    first, _ = pair()
    webui.toggle()
    first.stop()
    assert not all(smol().ask().whole for _ in range(20))


def goes_to(server, chat):
    before = chats_on(server)
    assert chat.ask().whole
    time.sleep(0.5)
    return chats_on(server) > before


@pytest.mark.parametrize("has_sensors", [True, slow(False)])
def test_a_game_moves_chats_and_they_return_to_the_preferred_server(pair, smol, has_sensors):
    other, preferred = pair(has_sensors)
    # With no sensor, the preferred server is tried again after each cool-down.
    pair(has_sensors, cooldown_seconds=2 if has_sensors else 15, preferred_servers=preferred.url)
    chat = smol()
    assert goes_to(preferred, chat) and not other.loads
    preferred.card.fill()
    assert goes_to(other, chat) and goes_to(other, chat) and other.is_whole("smol")
    preferred.card.set(other=0)
    wait_for(lambda: goes_to(preferred, chat) and preferred.is_whole("smol"), 60)
    assert len(other.loads) == 1


@pytest.mark.slow
def test_chats_return_to_a_preferred_server_that_open_webui_has_forgotten(pair, webui, smol):
    preferred, other = pair()
    pair(preferred_servers=preferred.url)
    preferred.stop()
    webui.models()
    chat = smol()
    assert goes_to(other, chat)
    preferred.start()
    wait_for(lambda: goes_to(preferred, chat), 60)


@pytest.fixture
def three(webui, tmp_path):
    with ExitStack() as stack:
        servers = [stack.enter_context(ScriptedOllama(Card(tmp_path / str(n)))) for n in range(3)]
        yield servers


def connect(webui, servers, *configs, **valves):
    webui.set_valves(gpu_sources=";".join(f"{each.url} = none" for each in servers), **valves)
    own = [{"key": f"key{n}", "headers": {"X-Own": f"header{n}"}} | config for n, config in enumerate(configs)]
    webui.connect(*(each.url for each in servers), configs={str(n): config for n, config in enumerate(own)})


def test_each_attempt_carries_its_own_connections_key_and_stays_within_the_prefix(three, webui, page):
    connect(webui, three, {"prefix_id": "home"}, {"prefix_id": "home"}, {"prefix_id": "work"})
    three[0].token_seconds = 0.03
    reply = page.chat(f"home.{MODEL}").send("count 1000 1030").wait_for_words()
    three[0].card.set(scratch=1, other=three[0].card.get("total"))
    assert reply.wait().text == counted(1000, 1030) and [len(each.chats) for each in three] == [1, 1, 0]
    assert page.chat(f"work.{MODEL}").ask().whole and [len(each.chats) for each in three] == [1, 1, 1]
    for number, server in enumerate(three):
        assert {value for value in server.headers_seen if "key" in value or "header" in value} == {
            f"Bearer key{number}",
            f"header{number}",
        }
        assert {chat["model"] for chat in server.chats} == {MODEL}
    assert "key0" not in str(webui.stored())


@pytest.mark.parametrize("config", [{"enable": False}, {"model_ids": ["another:latest"]}])
def test_a_connection_that_open_webui_would_not_pick_is_not_used(three, webui, page, config):
    connect(webui, three, config, {}, {}, preferred_servers=three[0].url)
    assert all(page.chat(MODEL).ask().whole for _ in range(3)) and [len(each.chats) for each in three] == [0, 3, 0]


def test_a_request_that_names_its_server_stays_there(three, webui):
    connect(webui, three, {}, {}, {})
    asked = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "stream": False}
    for path in ("", "/2", "?url_idx=1", "/2"):
        webui.call(f"/ollama/api/chat{path}", asked)
    assert [len(each.chats) for each in three] == [1, 1, 2]


@pytest.mark.parametrize("valves", [{"route_requests": False}, slow({"observe_only": True})])
def test_routing_can_be_switched_off(three, webui, valves):
    connect(webui, three, {}, {}, {}, **valves)
    for _ in range(15):
        webui.call("/ollama/api/generate", {"model": MODEL, "prompt": "Hi", "stream": False})
    assert sum(bool(each.chats) for each in three) > 1


@pytest.mark.slow
def test_a_coding_tool_is_routed_and_fails_over_too(pair, webui):
    first, second = pair()
    asked = {"model": SMOL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    for stream in (False, True) * 2:
        assert webui.http.post("/ollama/v1/chat/completions", json=asked | {"stream": stream}).is_success
    assert (len(first.loads), second.loads) == (1, [])
    first.stop()
    assert all(webui.call("/ollama/v1/chat/completions", asked)["choices"] for _ in range(4))
