"""On a card as Windows runs it, with real Ollama that does not see other programs there."""

import re

import pytest

from rig import hollow
from rig.card import GIB, MIB, SpillMeter
from rig.hollow import say, text_of
from rig.process import wait_for
from rig.programs import Automatic1111, ComfyUI, Game

pytestmark = pytest.mark.usefixtures("later_ollama")
MODEL, LAYERS, GAME_BYTES = "qwen2-14b", 49, 7 * GIB


@pytest.fixture
def windows(household, webui):
    def start(*names, has_sensor=True, **valves):
        server = household(*names)
        server.card.set(windows=1)
        webui.set_valves(gpu_sources="" if has_sensor else f"{server.url} = none", **valves)
        return server

    return start


def test_a_first_chat_beside_a_game_is_one_load_that_fits(windows, page):
    server = windows(MODEL)
    Game(server.card).hold(GAME_BYTES)
    with SpillMeter(server.card) as spills:
        reply = say(page, MODEL)
    assert not spills.seconds and len(server.loads) == 1 and 10 < server.layers < LAYERS
    assert "Speed returns by itself" in reply.statuses[-1]


def test_with_no_filter_that_chat_spills_and_nothing_fails(windows, webui, page):
    server = windows(MODEL)
    Game(server.card).hold(GAME_BYTES)
    webui.toggle()
    with SpillMeter(server.card) as spills:
        say(page, MODEL)
    assert spills.seconds and spills.most_bytes > 4 * GIB and server.layers == LAYERS and not server.crashes


def test_a_jump_of_other_programs_costs_one_move(windows, page):
    """With no watcher, it is the next message that finds the card full."""
    server = windows(MODEL, share_gpu=False)
    say(page, MODEL)
    server.card.set(other=9 * GIB)
    assert "GPU memory was full: running" in say(page, MODEL).statuses[-1]
    assert not server.card.spilled and 0 < server.layers < 12
    say(page, MODEL)
    assert len(server.loads) == 2


def test_an_idle_model_leaves_for_a_game_that_fills_the_card_at_once(windows, page):
    server = windows(MODEL, cooldown_seconds=1)
    say(page, MODEL)
    (game := Game(server.card)).hold(GAME_BYTES)
    wait_for(lambda: not server.card.held, 10, "the model to leave")
    game.hold(0)
    wait_for(lambda: server.is_whole(MODEL), what="it to come back")
    assert len(server.loads) == 2


@pytest.mark.parametrize("kind", [ComfyUI, pytest.param(Automatic1111, marks=pytest.mark.slow)])
def test_with_no_sensor_room_is_made_for_a_second_image(windows, webui, page, kind):
    server = windows("qwen3-8b", has_sensor=False)
    with kind(server.card) as generator, SpillMeter(server.card) as spills:
        webui.use_generator(generator)
        try:
            for _ in range(2):
                say(page, "qwen3-8b")
                assert server.is_whole("qwen3-8b") and webui.draws() and not server.resident()
        finally:
            webui.use_generator(None)
    assert not spills.seconds


def test_with_no_sensor_a_slow_reply_is_the_only_one_that_spills(windows, hollow_models, page):
    hollow.install_talkative("talker", hollow_models, shape=MODEL)
    server = windows(has_sensor=False)
    server.card.set(pace=2)

    def ask():
        reply = page.chat("talker:latest", max_tokens=32).ask(text_of(2))
        assert reply.whole
        return reply

    ask()
    Game(server.card).hold(5 * GIB)
    ask()
    wait_for(lambda: not server.card.held, 10, "the model to leave")
    with SpillMeter(server.card) as spills:
        line = ask().statuses[-1]
        ask()
    assert re.search(r"A reply took \d+ times as long as usual, as when GPU memory spills: running \d+ of 49", line)
    assert not spills.seconds and len(server.loads) == 2 and server.layers > 15


@pytest.mark.parametrize(("other_bytes", "keeps_expert_offload"), [(800 * MIB, True), (GAME_BYTES, False)])
def test_a_mixture_of_experts_gets_what_is_quicker(windows, page, other_bytes, keeps_expert_offload):
    server = windows("qwen3-30b-a3b")
    server.card.set(other=other_bytes)
    for _ in range(2):
        say(page, "qwen3-30b-a3b")
    assert len(server.loads) == 1 and server.experts_in_ram == keeps_expert_offload
    assert server.card.spilled <= 256 * MIB * keeps_expert_offload


@pytest.mark.slow
def test_an_order_leaves_a_game_its_memory_and_the_model_the_rest(windows, webui, page):
    server = windows(MODEL)
    say(page, MODEL)
    with SpillMeter(server.card) as spills:
        page.chat(f"{MODEL}:latest").ask("gpu-scaler release --vram 8GB")
        Game(server.card).hold(GAME_BYTES)
        say(page, MODEL)
    page.chat(f"{MODEL}:latest").ask("gpu-scaler resume")
    assert not spills.seconds and 0 < server.layers < LAYERS
