"""What differs from Ollama 0.30 on. These need GPU_SCALER_OLLAMA=built; tests/service plays them without."""

import json
import os
import signal
import time
from dataclasses import replace
from functools import partial

import pytest
from typer.testing import CliRunner

from gpu_scaler.cli.app import app
from rig import companions, hollow, oracles
from rig.card import GIB, MIB, Card
from rig.looping import TOOL, install_looping
from rig.ollama import SMOL_OWN_TEMPLATE
from rig.page import text_of
from rig.process import wait_for
from rig.shapes import SHAPES
from vram_estimator import Settings, estimate, profile_from_show

pytestmark = pytest.mark.usefixtures("later_ollama")
EXPERTS = ["qwen3-30b-a3b", "gpt-oss-20b"]


@pytest.fixture
def desktop(hollow_ollama, webui):
    """Starts Ollama on a card with a driver's context and a desktop. With no cool-down, any raise would show."""

    def start(*names, gib, **valves):
        server = hollow_ollama(*names, total=gib * GIB)
        server.card.set(runtime=300 * MIB, other=300 * MIB, scratch=32 * MIB)
        webui.set_valves(cooldown_seconds=0, **valves)
        return server

    return start


def send(page, model, **params):
    return page.chat(f"{model}:latest", **hollow.SHORT_REPLY, **hollow.QUICK_LOAD, **params).send("Hi")


def say(page, model, **params):
    reply = send(page, model, **params).wait()
    assert reply.whole, reply.error
    return reply.statuses


def test_a_model_with_its_own_template_goes_on_without_its_opening_twice(page, ollama):
    ollama.card.set(scratch=32 * MIB)
    chat = page.chat(SMOL_OWN_TEMPLATE, num_ctx=8192, max_tokens=40, temperature=0)
    reply = chat.send("What is a fox?").wait_for_words()
    opening = reply.text
    ollama.card.fill()
    assert reply.wait().whole and reply.text == text_of(reply.saved) and ollama.crashes == 1
    assert reply.text.startswith(opening) and reply.text.count(opening) == 1 and len(reply.text.split()) > 20


def test_a_sliding_window_model_stays_as_ollama_placed_it(desktop, page):
    server = desktop("gemma3-12b", gib=12, flexible_context=False)
    first, second = (say(page, "gemma3-12b", num_ctx=65536) for _ in range(2))
    assert (server.loads, server.layers, second) == ([-1], 43, first)
    assert "running 43 of 49 layers" in first[0]


def test_a_sliding_window_teaches_no_wrong_settings(desktop, page, webui):
    server = desktop("gemma3-12b", gib=8, flexible_context=False)
    say(page, "gemma3-12b", num_ctx=16384)
    state = webui.state_of(server)
    learned = state["models"]["gemma3-12b:latest"]["calibration"]
    assert (learned["kv_cache_type"], learned["overhead_bytes"]) == ("f16", pytest.approx(300 * MIB, abs=MIB))
    say(page, "gemma3-12b", num_ctx=65536)
    assert (server.loads, server.layers, server.crashes) == ([-1, -1], 25, 0)


@pytest.mark.parametrize("gib", [8, 12])
@pytest.mark.parametrize("name", EXPERTS)
def test_experts_in_ram_are_left_there_and_named(desktop, page, name, gib):
    server = desktop(name, gib=gib)
    statuses = [say(page, name) for _ in range(2)]
    assert server.loads == [-1] and server.experts_in_ram
    assert all(f"running all {server.layers} layers on the GPU, with experts in RAM" in line for (line,) in statuses)


def test_with_no_sensor_a_mixture_of_experts_gets_ollamas_own_fit_after_a_crash(desktop, page, webui):
    server = desktop("qwen3-30b-a3b", gib=8)
    webui.set_valves(gpu_sources=f"{server.url} = none")
    say(page, "qwen3-30b-a3b")
    server.card.fill()
    (status,) = say(page, "qwen3-30b-a3b")
    assert (server.loads, server.crashes, server.layers) == ([-1, -1], 1, 49) and "experts in RAM" in status


def test_a_mixture_of_experts_gets_ollamas_own_fit_and_the_pin_comes_back(desktop, page):
    server = desktop("qwen3-30b-a3b", "nomic-embed", gib=12, pinned_models="nomic-embed")
    assert "all 49 layers on the GPU, with experts in RAM" in say(page, "qwen3-30b-a3b")[-1]
    pin = server.resident()["nomic-embed:latest"]
    assert server.loads[1] == -1 and pin["size_vram"] > 0 and len(server.resident()) == 2
    server.mark()
    assert server.http.post("/api/embed", json={"model": "nomic-embed", "input": "ok"}).is_success
    say(page, "qwen3-30b-a3b")
    assert (server.loads, server.crashes) == ([], 0)


def test_a_pin_that_came_back_in_part_is_whole_again_once_the_experts_have_left(desktop, hollow_models, page):
    hollow.install("bert-deep", hollow_models, replace(SHAPES["bert-large"], blocks=56))
    server = desktop("qwen3-30b-a3b", "llama-1b", gib=12, pinned_models="bert-deep")
    say(page, "qwen3-30b-a3b")
    pin = server.resident()["bert-deep:latest"]
    assert pin["size_vram"] < pin["size"]
    server.http.post("/api/generate", json={"model": "qwen3-30b-a3b", "keep_alive": 0})
    wait_for(lambda: len(server.resident()) == 1, what="the experts to leave")
    # For this long after an unload, Ollama may hold back the next, and go by what was free before.
    time.sleep(5)
    say(page, "llama-1b")
    pin = server.resident()["bert-deep:latest"]
    assert pin["size_vram"] == pin["size"]


@pytest.mark.parametrize(("context", "tolerance"), [(53248, 1), (65536, 0)], ids=["all layers", "a count"])
def test_a_batch_that_ollama_would_pick_does_not_pass_the_limit(desktop, page, context, tolerance):
    server = desktop("llama-8b", gib=24, scaling_start=50 - tolerance, tolerance=tolerance, flexible_context=False)
    for _ in range(2):
        say(page, "llama-8b", num_ctx=context)
    assert server.card.used < 12 * GIB and [flags["-ub"] for flags in server.launches] == [512]


def test_a_loop_inside_a_tool_call_is_no_crash(desktop, webui):
    server = desktop(gib=8)
    install_looping(server, "looping", replace(SHAPES["llama-1b"], vocab=512, blocks=2))
    webui.connect(server.url)
    server.mark()
    asked = {"model": "looping:latest", "messages": [{"role": "user", "content": "Hi"}], "tools": [TOOL]}
    answer = webui.http.post("/ollama/api/chat", json=asked | {"options": {"temperature": 0}})
    assert "repeat limit reached. The model kept repeating itself" in answer.text
    assert (server.loads, server.recent_log.count('"/api/chat"')) == ([-1], 1)


def test_an_embedding_that_is_too_long_is_refused_once_in_ollamas_words(desktop, webui):
    server = desktop("nomic-embed", gib=8)
    asked = {"model": "nomic-embed:latest", "input": "ok " * 4000, "truncate": False}
    direct = server.http.post("/api/embed", json=asked)
    server.mark()
    answer = webui.http.post("/ollama/api/embed", json=asked)
    assert direct.is_client_error and answer.status_code == direct.status_code and direct.json()["error"] in answer.text
    assert (server.loads, server.recent_log.count('"/api/embed"')) == ([], 1)


@pytest.mark.parametrize("sensor", [True, False])
def test_a_model_with_a_draft_steps_down_once(desktop, hollow_models, page, webui, sensor):
    shape = SHAPES["qwen3.5-9b"]
    draft = partial(hollow.write_gguf, replace(shape, blocks=5, keys=shape.keys | {"nextn_predict_layers": 1}))
    hollow.install("drafting", hollow_models, shape, draft=draft)
    server = desktop(gib=10)
    webui.set_valves(gpu_sources="" if sensor else f"{server.url} = none")
    assert say(page, "drafting") == [] and server.resident()["drafting:latest"]["size_vram"] < server.card.held / 2
    server.card.fill(leave=100 * MIB if sensor else 0)
    statuses = [line for _ in range(3) for line in say(page, "drafting")]
    *own_fits, count = server.loads
    assert own_fits == ([-1] if sensor else [-1, -1]) and 16 < count < 33 and server.crashes == (0 if sensor else 1)
    assert statuses and all(f"running {count} of 33 layers" in line for line in statuses)


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "gemma4-e4b", "gpt-oss-20b", "nemotron-4b", "nomic-embed"])
def test_an_installed_model_is_priced_from_ollamas_own_description(hollow_ollama, name):
    server = hollow_ollama(name, total=64 * GIB)
    flags = ["--ollama", server.url, "--layers", "99", "--ctx", "2048", "--vram", "64GB", "--json"]
    found = json.loads(CliRunner().invoke(app, ["estimate", name, *flags]).stdout)
    (held,) = oracles.ollama_load(server, name, {"num_ctx": 2048} | hollow.QUICK_LOAD)
    assert found["gpu_bytes"] == pytest.approx(held, rel=0.01) and not found["cautious"]


def test_continue_saves_the_beginning_once(page):
    chat = page.chat(SMOL_OWN_TEMPLATE, num_ctx=8192, max_tokens=12, temperature=0)
    opening = chat.ask("What is a fox?").text
    saved = text_of(chat.press_continue().wait().saved)
    assert saved.startswith(opening) and saved.count(opening) == 1 and len(saved) > len(opening) + 20


def test_a_model_that_is_still_loading_is_not_another_program(desktop, page):
    server = desktop("llama-1b", "llama-8b", gib=10, scaling_start=55, tolerance=45)
    say(page, "llama-1b")
    other = send(page, "llama-8b")
    # With no pause, to catch the runner between its weights and the end of its load.
    while not (loading := [pid for pid, size in server.card.holders().items() if size > 4 * GIB]):
        assert not other.ended
    (runner,) = loading
    os.kill(runner, signal.SIGSTOP)
    try:
        assert server.card.used > 0.55 * 10 * GIB
        assert list(server.resident()) == ["llama-1b:latest"]
        assert say(page, "llama-1b") == []
    finally:
        os.kill(runner, signal.SIGCONT)
    assert other.wait().whole and len(server.loads) == 2


def test_a_projector_is_priced_and_kept_on_the_card(desktop, page, hollow_models, webui):
    shape = replace(SHAPES["gemma3-4b-vision"], keys={})
    hollow.install("seeing", hollow_models, shape, projector=lambda path: companions.write_projector(shape, path))
    server = desktop(gib=5)
    statuses = [say(page, "seeing") for _ in range(2)]
    assert server.loads == [-1] and 0 < server.layers < 35 and f"{server.layers} of 35 layers" in statuses[0][0]
    assert f"{server.layers} of 35 layers" in page.chat("seeing:latest").ask("gpu-scaler status").text


@pytest.mark.parametrize(("gib", "main_gpu"), [((8, 12), None), ((8, 12), 0), ((4, 5), None)])
def test_the_cards_that_ollama_uses(ollama, hollow_ollama, gib, main_gpu):
    cards = [ollama.card, Card(ollama.card.folder, gib[1] * GIB, index=1)]
    try:
        server = hollow_ollama("llama-8b", total=gib[0] * GIB)
        options = {"num_gpu": 30} | ({} if main_gpu is None else {"main_gpu": main_gpu})
        server.http.post("/api/generate", json={"model": "llama-8b", "options": options})
        profile = profile_from_show(server.http.post("/api/show", json={"model": "llama-8b", "verbose": True}).json())
        settings = Settings(batch=None, ollama_version=server.version, under_ollama=True, main_gpu=main_gpu)
        shares = estimate(profile, settings, 30, [size * GIB for size in gib]).cards
        assert [share.gpu_bytes for share in shares] == pytest.approx([card.held for card in cards], rel=0.01)
    finally:
        (ollama.card.folder / "gpu1.total").unlink()
