"""Orders, other clients and other model servers on the real stack."""

import subprocess
import time
from contextlib import nullcontext

import pytest

from bench.accuracy import profile_of
from rig import hollow
from rig.card import GIB, MIB, Card
from rig.fleet import paced_servers
from rig.games import COMMAND, environment, start_game
from rig.hollow import say
from rig.ollama import Ollama
from rig.process import wait_for
from rig.programs import Game
from rig.routers import LlamaRouter
from rig.scripted import MODEL, Babbler, Fault, counted
from rig.serve import Serve
from rig.shapes import SHAPES
from vram_estimator import Settings
from vram_estimator.pricing import Pricing
from vram_estimator.scheduler import Scheduler


def command(webui, *words):
    return subprocess.check_output([COMMAND, *words], env=environment(webui), text=True, timeout=60)


@pytest.fixture
def desktop_and_other(scripted, webui, tmp_path):
    scripted.card.set(total=4 * GIB)
    with paced_servers(tmp_path, 1) as (other,):
        webui.set_valves(gpu_sources=f"{other.url} = {other.exporter.url}", preferred_servers=scripted.url)
        webui.connect(scripted.url, other.url)
        yield scripted, other
        other.is_asleep = False


def test_run_on_the_desktop_moves_chats_to_the_other_machine(desktop_and_other, webui, page):
    desktop, other = desktop_and_other
    chat = page.chat(MODEL)
    assert chat.ask().whole and desktop.runners
    with start_game(webui, desktop.card, 3 * GIB) as running:
        assert running.stdout.readline() == "True\n"
        assert chat.ask().whole and (other.loaded.layers, desktop.runners) == (17, {})
        running.stdin.close()


def test_run_does_not_wait_for_a_machine_that_is_asleep(desktop_and_other, webui, page):
    desktop, other = desktop_and_other
    assert page.chat(MODEL).ask().whole
    other.is_asleep, other.paths = True, []
    with start_game(webui, desktop.card, 3 * GIB) as running:
        assert running.stdout.readline() == "True\n"
        # That is what Open WebUI waits 10 s for, each time that it lists the models.
        assert "/api/tags" not in other.paths
        running.stdin.close()


def test_status_and_resume_work_while_ollama_is_down(webui):
    webui.connect("http://127.0.0.1:1")
    assert "does not answer" in command(webui, "release") and "again" in command(webui, "resume")
    shown = subprocess.run(
        [COMMAND, "status", webui.url, "--since", "1h"],
        env=environment(webui),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert "GPU memory is set aside for an admin" in shown.stdout


def test_only_an_admin_can_use_the_route_for_orders(webui):
    asking = {"url": "/api/v1/functions/gpu-scaler/orders", "json": {"words": "gpu-scaler release"}}
    for token in (webui.add_user("meddler"), "nobody's"):
        assert webui.http.post(**asking, headers={"Authorization": f"Bearer {token}"}).status_code in (401, 403)
    webui.toggle()
    assert webui.http.post(**asking).status_code == 404 and '"kind":"order"' not in str(webui.stored())


def test_a_server_that_open_webui_has_forgotten_takes_over_a_reply(desktop_and_other, webui, page):
    desktop, other = desktop_and_other
    other.is_unwell = True
    webui.models()
    assert page.chat(MODEL).ask().whole
    other.is_unwell, desktop.faults = False, [Fault("no kernel image is available", tokens=6)]
    assert page.chat(MODEL).ask("count 1000 1010").text == counted(1000, 1010) and other.chats


def test_two_ollamas_on_one_card_take_turns(household, webui, page, tmp_path):
    first = household("llama-3b", total=4 * GIB + 512 * MIB)
    hollow.install("its-own", models := tmp_path / "its models", SHAPES["qwen3-1.7b"])
    (folder := tmp_path / "second").mkdir()
    with Ollama(folder, hollow=True, models=models, card=first.card) as second:
        webui.connect(first.url, second.url)
        for server, name in [(first, "llama-3b"), (second, "its-own"), (first, "llama-3b")]:
            assert say(page, name).statuses == [] and server.is_whole(name)


@pytest.mark.slow
@pytest.mark.parametrize("keep_alive", ["5m", -1])
def test_another_clients_model_leaves_for_a_game_and_comes_back_as_it_was(household, webui, page, keep_alive):
    server = household("qwen3-14b")
    webui.set_valves(cooldown_seconds=3)
    page.chat("qwen3-14b:latest").ask("gpu-scaler status")
    server.http.post("/api/generate", json=(asked := {"model": "qwen3-14b", "keep_alive": keep_alive}))
    time.sleep(3)
    (game := Game(server.card)).grow_to(3 * GIB)
    assert game.hold(6 * GIB) and not game.refusals
    server.http.post("/api/generate", json=asked)
    assert not server.is_whole("qwen3-14b")
    time.sleep(3)
    game.hold(0)
    wait_for(lambda: server.is_whole("qwen3-14b"), 60)
    server.mark()
    server.http.post("/api/generate", json=asked)
    assert server.loads == []


@pytest.mark.slow
def test_when_the_small_card_fills_the_model_moves_to_the_large_one(ollama, household, page):
    small = Card(ollama.card.folder, 4 * GIB, index=1)
    try:
        server = household("qwen3-14b")
        # It then takes both cards, on any Ollama.
        server.card.set(other=3 * GIB)
        say(page, "qwen3-14b")
        assert server.layers == 41 and small.held
        server.card.set(other=300 * MIB)
        small.fill()
        say(page, "qwen3-14b")
        assert (server.layers, len(server.loads), server.crashes) == (41, 2, 0)
    finally:
        (ollama.card.folder / "gpu1.total").unlink()


@pytest.mark.slow
def test_a_pin_stays_where_the_estimate_leaves_not_a_mebibyte(hollow_ollama, webui, page):
    server = hollow_ollama("qwen3.5-9b", "nomic-embed", total=12 * GIB)
    webui.set_valves(pinned_models="nomic-embed", scaling_start=100)
    server.http.post("/api/embed", json={"model": "nomic-embed"}).raise_for_status()
    pricing = Pricing(
        profile_of("qwen3.5-9b"), Settings(context=8192, ollama_version=server.version, under_ollama=True)
    )
    server.card.fill(leave=Scheduler(pricing).room_behind(33) + MIB)
    say(page, "qwen3.5-9b", num_ctx=8192)
    assert "nomic-embed:latest" in server.resident() and len(server.loads) == 2 and server.layers >= 32


@pytest.fixture
def with_a_router(household, webui, hollow_models, tmp_path):
    """Ollama with a 3B model and a llama-server router with an 8B, on a card of 8 GiB."""
    server = household("llama-3b", total=8 * GIB)
    (folder := tmp_path / "router").mkdir()
    with LlamaRouter(folder, server.card, hollow_models, "llama-8b") as router:
        webui.connect_openai(f"{router.url}/v1")
        yield server, router
    webui.connect_openai()


def router_holds(page, server):
    """In a chat with it."""
    assert page.chat("llama-8b", **hollow.SHORT_REPLY).ask("Hi").whole
    return max(server.card.holders().values())


def test_a_router_takes_turns_with_ollama_and_a_game(with_a_router, webui, page):
    server, router = with_a_router
    say(page, "llama-3b")
    assert router_holds(page, server) > 5 * GIB and not server.resident()
    assert say(page, "llama-3b").statuses == [] and server.is_whole("llama-3b") and not router.loaded()
    server.unload()
    assert router.ask("llama-8b")
    with start_game(webui, server.card, 6 * GIB) as running:
        assert running.stdout.readline() == "True\n"
        running.stdin.close()


@pytest.mark.parametrize("has_serve", [False, True])
def test_a_chat_with_a_router_loads_nothing_during_a_release(with_a_router, webui, page, tmp_path, has_serve):
    server, router = with_a_router
    with Serve(tmp_path / "home", server.url, server.card) if has_serve else nullcontext(server) as connected:
        webui.connect(connected.url)
        router_holds(page, server)
        command(webui, "release", "90m")
        reply = page.chat("llama-8b", **hollow.SHORT_REPLY).ask("Hi")
        assert "set aside for an admin" in reply.error and not router.loaded()
        command(webui, "resume")
        assert router_holds(page, server) > 5 * GIB


@pytest.mark.slow
def test_a_routers_model_leaves_for_a_growing_game_and_is_fitted_afresh_after_it(with_a_router, page):
    server, router = with_a_router
    whole_bytes = router_holds(page, server)
    (game := Game(server.card)).grow_to(3 * GIB)
    assert not game.refusals and not router.loaded()
    assert router_holds(page, server) < whole_bytes - GIB // 2
    game.hold(0)
    assert router_holds(page, server) == whole_bytes


def test_no_other_provider_is_probed(scripted, webui, page):
    with Babbler('{"data": [{"id": "theirs", "owned_by": "somebody"}]}') as provider:
        try:
            webui.connect_openai(f"{provider.url}/v1")
            scripted.card.fill(leave=600 * MIB)
            assert page.chat(MODEL).ask().whole and "set aside" in command(webui, "release")
            webui.call("/api/chat/completions", {"model": "theirs", "messages": [{"role": "user", "content": "Hi"}]})
        finally:
            webui.connect_openai()
        assert set(provider.paths) == {"/v1/models", "/v1/chat/completions"}
