"""The choices that cost the fewest seconds, on real Ollama with full-size models."""

import json
import re
import subprocess
import time

import pytest

from rig import hollow
from rig.card import GIB, MIB
from rig.games import COMMAND, environment
from rig.hollow import say, text_of
from rig.process import wait_for
from rig.programs import ComfyUI, Game

pytestmark = pytest.mark.usefixtures("later_ollama")
MODEL, LAYERS = "qwen2-14b", 49


@pytest.fixture
def talkative(household, hollow_models):
    """Starts Ollama with a 14B model that writes replies of any length."""
    hollow.install_talkative("talker", hollow_models, shape=MODEL)
    return household


@pytest.fixture
def generator(webui, ollama):
    with ComfyUI(ollama.card) as comfy:
        webui.use_generator(comfy)
        yield comfy
    webui.use_generator(None)


def ask(webui, prompt_tokens=2, **options):
    """The last line of a reply to an API client."""
    body = {"model": "talker:latest", "messages": [{"role": "user", "content": text_of(prompt_tokens)}]}
    response = webui.http.post("/ollama/api/chat", json=body | {"options": {"num_predict": 2} | options})
    last = json.loads(response.text.splitlines()[-1])
    assert last.get("done"), last
    return last


def contexts(server):
    return [launch["-c"] for launch in server.launches]


def test_beside_a_game_a_short_chat_gets_all_layers_and_a_long_one_its_context(talkative, webui):
    server = talkative(total=24 * GIB)
    Game(server.card).hold(12 * GIB)
    ask(webui)
    assert server.layers == LAYERS and len(contexts(server)) == 1 and contexts(server)[0] < 32768
    assert ask(webui, 30_000)["prompt_eval_count"] > 30_000 and contexts(server)[-1] == 32768
    assert not server.crashes and not re.search("truncating|context shift", server.recent_log)


@pytest.mark.slow
def test_with_no_filter_the_empty_context_costs_layers(talkative, webui):
    server = talkative(total=24 * GIB)
    Game(server.card).hold(12 * GIB)
    webui.toggle()
    ask(webui)
    assert server.layers < LAYERS - 6 and contexts(server) == [32768]


def test_the_context_grows_back_in_mid_reply(talkative, webui, page):
    server = talkative(total=10752 * MIB)
    reply = page.chat("talker:latest", num_ctx=16384, max_tokens=1500).ask(text_of(4900))
    assert reply.whole and reply.usage["eval_count"] >= 1500
    assert contexts(server)[0] == 6144 < contexts(server)[-1]
    assert not re.search("truncating|context shift", server.recent_log)


def test_a_message_waits_for_an_image_that_is_nearly_drawn(household, generator, webui, page, pool):
    server, generator.job_seconds = household("qwen3-8b"), 4
    generator.size = 9 * GIB
    drawing = pool.submit(webui.draws)
    wait_for(lambda: generator.memory.held)
    time.sleep(1)
    reply = page.chat("qwen3-8b:latest", **hollow.SHORT_REPLY, **hollow.QUICK_LOAD).send("Hi")
    wait_for(lambda: reply.statuses)
    assert generator.running and reply.statuses[0].startswith("The reply waits for an image")
    assert reply.wait().whole and drawing.result() and server.is_whole("qwen3-8b") and len(server.loads) == 1


def test_a_long_chat_is_not_read_again_for_a_program_that_comes_and_goes(talkative, webui):
    server = talkative(total=18 * GIB)
    webui.set_valves(cooldown_seconds=0)
    program = Game(server.card)
    ask(webui, 23_000, num_ctx=32768)
    assert program.hold(18 * GIB - server.card.used - 196 * MIB) and program.held > 2 * GIB
    ask(webui, 23_000, num_ctx=32768)
    program.hold(0)
    ask(webui, 23_000, num_ctx=32768)
    assert (len(server.loads), server.crashes) == (1, 0)


def test_video_streams_that_leave_room_move_nothing(household, page):
    server = household(MODEL)
    say(page, MODEL)
    server.card.fill(leave=2540 * MIB)
    recorder = Game(server.card)
    for _ in range(2):
        time.sleep(2)
        recorder.grow_to(900 * MIB, 300 * MIB, 1)
        time.sleep(2)
        assert say(page, MODEL).statuses == []
        recorder.hold(0)
    assert len(server.loads) == 1 and server.is_whole(MODEL) and not recorder.refusals


@pytest.mark.slow
def test_an_idle_model_leaves_in_time_for_a_desktop_that_creeps_up(household, page):
    server = household(MODEL, total=10752 * MIB)
    say(page, MODEL)
    desktop, free_bytes = Game(server.card), server.card.get("total") - server.card.used
    while desktop.held < free_bytes + 100 * MIB and not desktop.refusals:
        time.sleep(2.5)
        desktop.hold(desktop.held + 100 * MIB)
    assert not desktop.refusals and not server.resident()


@pytest.mark.parametrize("asked", [(9007, 9025, 9048, 9500), (32768, 8192, 4096) * 2], ids=["aider", "three clients"])
def test_clients_that_differ_in_context_share_a_load(talkative, webui, asked):
    server = talkative(total=24 * GIB)
    for context in asked:
        ask(webui, num_ctx=context)
        assert server.layers == LAYERS
    assert ask(webui, max(asked) - 200, num_ctx=max(asked))["prompt_eval_count"] > max(asked) - 200
    assert len(server.loads) <= 2 and not re.search("truncating|context shift", server.recent_log)


def test_only_one_chat_waits_for_a_generator_that_frees_nothing(household, generator, webui, page):
    server, generator.has_dynamic_vram, generator.lets_go = household("qwen3-8b"), False, False
    assert webui.draws()
    say(page, "qwen3-8b")
    assert generator.asked_to_free and server.layers
    wait_for(lambda: webui.said("cannot free the memory"))
    generator.asked_to_free = False
    say(page, "qwen3-8b")
    assert not generator.asked_to_free


@pytest.mark.slow
def test_the_paced_card_makes_the_published_rates_and_estimate_learns_them(talkative, webui):
    """The card only sleeps, so a slow machine can lower a rate, and nothing can raise it."""
    server = talkative(total=16 * GIB)
    server.card.set(pace=2)
    for layers, published in ((49, 43.18), (40, 12.5), (16, 4.24)):
        last = ask(webui, num_gpu=layers, num_predict=40)
        assert 0.5 < last["eval_count"] / last["eval_duration"] * 1e9 / (2 * published) < 1.15
    words = [COMMAND, "estimate", "talker", "--ollama", server.url, "--url", webui.url, "--card", "16GB", "--json"]
    found = json.loads(subprocess.check_output([*words, "--layers", "16"], env=environment(webui), timeout=60))
    assert "replies of this server" in found["speeds"]
    assert found["tokens_per_second"]["in_a_short_chat"] == pytest.approx(1e9 * 40 / last["eval_duration"], rel=0.3)
