"""Where two needs meet, the plan that costs the fewest seconds is taken and explained. On real Ollama."""

import base64
import json
import subprocess
import time

import pytest

from rig import companions, hollow
from rig.card import GIB, MIB
from rig.games import COMMAND, environment
from rig.hollow import say, text_of
from rig.marks import slow
from rig.process import wait_for
from rig.programs import PICTURE, ComfyUI, Game
from rig.shapes import SHAPES

pytestmark = pytest.mark.usefixtures("later_ollama")
LARGE, LAYERS = "qwen2-14b", 49


@pytest.fixture
def generator(webui, ollama):
    with ComfyUI(ollama.card) as comfy:
        webui.use_generator(comfy)
        yield comfy
    webui.use_generator(None)


def ask(webui, model, tokens=2, pictures=(), options=None, **extra):
    message = {"role": "user", "content": text_of(2), "images": list(pictures)}
    body = {"model": f"{model}:latest", "messages": [message], "options": {"num_predict": tokens} | (options or {})}
    last = json.loads(webui.http.post("/ollama/api/chat", json=body | extra).text.splitlines()[-1])
    assert last.get("done"), last


def answer_to(page, words, model=LARGE):
    return page.chat(f"{model}:latest").ask(f"gpu-scaler {words}").text


def test_beside_a_pin_a_chat_waits_for_an_agents_turn_to_end(household, hollow_models, webui, page, pool):
    hollow.install_talkative("agent", hollow_models, shape="qwen3-8b")
    server = household("llama-1b", LARGE, total=12 * GIB)
    webui.set_valves(pinned_models="llama-1b")
    server.card.set(pace=1)
    turn = pool.submit(ask, webui, "agent", 250)
    wait_for(lambda: "agent:latest" in server.resident(), 60)
    reply = say(page, LARGE)
    assert turn.result() is None and server.layers > LAYERS - 12
    assert set(server.resident()) == {"llama-1b:latest", f"{LARGE}:latest"}, reply.statuses


@pytest.mark.parametrize("seconds", [2, slow(10)])
def test_a_generator_that_is_slow_to_let_go_is_waited_for(household, generator, webui, page, seconds):
    server, generator.size, generator.freeing_seconds = household("llama-8b"), 10 * GIB, seconds
    generator.order_in_its_own_page()
    wait_for(lambda: generator.drawn)
    say(page, "llama-8b")
    assert server.is_whole("llama-8b") and len(server.loads) == 1


@pytest.mark.slow
@pytest.mark.parametrize("has_a_picture", [True, False])
def test_on_windows_a_picture_keeps_the_vision_tower_on_the_card(household, hollow_models, webui, has_a_picture):
    shape = SHAPES["gemma3-12b"]
    hollow.install("seeing", hollow_models, shape, projector=lambda path: companions.write_projector(shape, path))
    server = household()
    server.card.set(windows=1, other=3584 * MIB)
    ask(webui, "seeing", pictures=[base64.b64encode(PICTURE).decode()] if has_a_picture else [])
    assert ("--no-mmproj-offload" not in server.recent_log) == has_a_picture and len(server.loads) == 1


@pytest.mark.slow
def test_on_windows_experts_that_ollama_is_told_to_keep_in_ram_cost_no_layers(household, page):
    server = household("gpt-oss-20b", LLAMA_ARG_CPU_MOE=1, LLAMA_ARG_REPACK="false")
    server.card.set(windows=1)
    say(page, "gpt-oss-20b")
    layers = server.layers
    server.unload()
    server.card.set(other=7 * GIB)
    say(page, "gpt-oss-20b")
    assert server.layers == layers == 25 and not server.card.spilled


def test_a_pin_on_a_server_that_keeps_one_model_is_tried_once(household, webui, page):
    server = household("llama-1b", "nomic-embed", OLLAMA_MAX_LOADED_MODELS=1)
    webui.set_valves(pinned_models="nomic-embed")
    for _ in range(3):
        say(page, "llama-1b")
    assert len(server.loads) == 2 and "OLLAMA_MAX_LOADED_MODELS" in answer_to(page, "status", "llama-1b")


@pytest.mark.parametrize("who_asks", ["the request", slow("the server")])
def test_a_shortened_context_costs_no_second_load_with_no_keep_alive(household, hollow_models, webui, who_asks):
    hollow.install_talkative("talker", hollow_models, shape=LARGE)
    server = household(**({"OLLAMA_KEEP_ALIVE": 0} if who_asks == "the server" else {}))
    extra = {"keep_alive": 0} if who_asks == "the request" else {}
    for _ in range(2):
        server.mark()
        ask(webui, "talker", 50, options={"num_ctx": 32768}, **extra)
        wait_for(lambda: not server.resident(), 5)
    assert len(server.launches) == 1 and server.launches[0]["-c"] < 32768


def test_a_model_is_loaded_ahead_as_soon_as_an_image_or_an_announced_game_has_ended(household, generator, webui, page):
    server = household("qwen3-8b")
    say(page, "qwen3-8b")
    assert webui.draws()
    wait_for(lambda: server.is_whole("qwen3-8b"), 30, "the model to return after the image")
    answer_to(page, "release --vram 9GB", "qwen3-8b")
    (game := Game(server.card)).hold(9 * GIB)
    say(page, "qwen3-8b")
    assert not server.is_whole("qwen3-8b")
    game.hold(0)
    answer_to(page, "resume", "qwen3-8b")
    wait_for(lambda: server.is_whole("qwen3-8b"), 30, "the model to be raised after the game")


def test_a_model_that_is_kept_for_ever_returns_once_the_one_that_evicted_it_has_expired(household, webui):
    server = household("qwen3-8b", "llama-8b", total=8 * GIB)
    ask(webui, "qwen3-8b", keep_alive=-1)
    webui.set_valves(cooldown_seconds=1)
    ask(webui, "llama-8b", keep_alive="3s")
    assert list(server.resident()) == ["llama-8b:latest"]
    wait_for(lambda: server.resident().get("qwen3-8b:latest", {}).get("expires_at", "") > "2200", 40, "its return")


def test_a_line_promises_what_the_end_of_a_game_will_bring_and_why_shows_the_plans(household, webui, page):
    server = household(LARGE)
    (game := Game(server.card)).hold(3 * GIB)
    say(page, LARGE)
    time.sleep(1)
    game.hold(0)
    assert say(page, LARGE).statuses[-1].startswith("Slower for now")
    shown = answer_to(page, "why")
    assert "Let Ollama fit 49 of 49 layers" in shown and "The cool-down before a raise is not over" in shown
    printed = subprocess.check_output([COMMAND, "why", webui.url], env=environment(webui), text=True, timeout=60)
    print(printed)
    assert f"Keep {server.layers} of 49 layers" in next(line for line in printed.splitlines() if "taken" in line)


def test_a_game_that_shortens_the_context_is_named_as_the_reason(household, page):
    server = household(LARGE, total=16 * GIB)
    Game(server.card).hold(2560 * MIB)
    (line,) = page.chat(f"{LARGE}:latest", num_ctx=32768, **hollow.SHORT_REPLY).ask("Hi").statuses
    assert line.startswith("Other programs hold 2.8 GiB of the GPU, so the context is") and server.layers == LAYERS


def test_a_loss_that_nobody_notices_gets_no_advice(smol, smol_bytes, ollama, webui):
    webui.set_valves(flexible_context=False)
    ollama.card.fill(leave=smol_bytes + GIB - 24 * MIB)
    (line,) = smol().ask().statuses
    assert 20 < ollama.layers < 31 and not any(advice in line for advice in ("Use ", "Ask ", "times slower"))
