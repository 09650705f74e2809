"""The watcher, and making room on purpose."""

import signal
import subprocess
import time
from datetime import datetime

import pytest

from gpu_scaler.cli.webui import FUNCTION_FILE
from rig.card import GIB, MIB
from rig.games import COMMAND, environment, start_game
from rig.hollow import say
from rig.ollama import SMOL
from rig.page import Page
from rig.process import wait_for
from rig.programs import Game
from rig.scripted import MODEL, Exporter, counted


def expiry(server, name):
    return datetime.fromisoformat(server.resident()[f"{name}:latest"]["expires_at"]).timestamp()


def test_a_growing_game_is_refused_nothing_and_the_model_comes_back_unasked(household, webui, page):
    server = household("qwen3-14b")
    webui.set_valves(cooldown_seconds=3)
    say(page, "qwen3-14b")
    kept_until, game = expiry(server, "qwen3-14b"), Game(server.card)
    game.grow_to(3 * GIB)
    assert game.hold(9 * GIB) and not game.refusals
    game.hold(0)
    wait_for(lambda: server.is_whole("qwen3-14b") and expiry(server, "qwen3-14b") <= kept_until + 1, 60)
    server.mark()
    assert (say(page, "qwen3-14b").statuses, server.loads) == ([], [])
    assert expiry(server, "qwen3-14b") == pytest.approx(time.time() + 300, abs=10)


@pytest.mark.slow
def test_a_small_model_does_not_hold_up_the_large_ones_leaving(household, page):
    server = household("qwen3-14b", "nomic-embed")
    server.http.post("/api/embed", json={"model": "nomic-embed", "input": "Hi"}).raise_for_status()
    say(page, "qwen3-14b")
    assert len(server.resident()) == 2
    (game := Game(server.card)).grow_to(server.card.get("total") - server.card.used + 256 * MIB)
    assert game.hold(9 * GIB) and not game.refusals


@pytest.mark.slow
def test_a_chat_during_a_game_of_nine_gib_is_answered(household, webui, page, pool):
    server = household("qwen3-14b")
    webui.set_valves(cooldown_seconds=3)
    say(page, "qwen3-14b")
    game = Game(server.card)
    growing = pool.submit(game.grow_to, 9 * GIB)
    wait_for(lambda: game.held > 3 * GIB)
    say(page, "qwen3-14b")
    growing.result()
    assert say(page, "qwen3-14b").statuses
    assert (game.held, game.refusals) == (9 * GIB, 0)
    game.hold(0)
    wait_for(lambda: server.is_whole("qwen3-14b"), 60)


def test_a_game_that_takes_it_all_at_once_under_run(household, webui, page):
    server = household("qwen3-14b")
    webui.set_valves(cooldown_seconds=3)
    say(page, "qwen3-14b")
    with start_game(webui, server.card, 9 * GIB, "--vram", "10 GB") as running:
        assert running.stdout.readline() == "True\n"
        assert "GPU memory is set aside for a game" in say(page, "qwen3-14b").statuses[0]
        assert server.card.held < 2 * GIB
        running.stdin.close()
        assert running.wait(30) == 7
    wait_for(lambda: server.is_whole("qwen3-14b"), 60)


def test_a_running_reply_is_not_cut_for_a_game(scripted, page, pool):
    scripted.card.set(total=4 * GIB)
    scripted.token_seconds, game = 0.1, Game(scripted.card)
    reply = page.chat(MODEL).send("count 1000 1020").wait_for_words(2)
    growing = pool.submit(game.grow_to, 3500 * MIB, 512 * MIB)
    assert (reply.wait().text, len(scripted.chats)) == (counted(1000, 1020), 1)
    growing.result()
    assert not scripted.runners


def test_a_sensor_that_was_slow_for_a_moment_does_not_put_the_watcher_to_sleep(scripted, webui, page):
    scripted.card.set(total=4 * GIB)
    with Exporter(scripted.card) as exporter:
        webui.set_valves(gpu_sources=f"{scripted.url} = {exporter.url}")
        assert page.chat(MODEL).ask().whole
        exporter.delay_seconds = 0.7
        time.sleep(4)
        exporter.delay_seconds = 0
        Game(scripted.card).grow_to(2700 * MIB, 384 * MIB)
        wait_for(lambda: not scripted.runners, 3)


@pytest.mark.parametrize("off", ["function", "share_gpu", "unload_idle_models", "observe_only", "pinned_models"])
def test_the_watcher_obeys(scripted, webui, page, off):
    scripted.card.set(total=3 * GIB)
    assert page.chat(MODEL).ask().whole
    values = {"observe_only": True, "pinned_models": MODEL}
    webui.toggle() if off == "function" else webui.set_valves(**{off: values.get(off, False)})
    # By the end of its round, the watcher has seen the new valves and the card before the game.
    time.sleep(2.2)
    Game(scripted.card).grow_to(1700 * MIB, 768 * MIB, 4)
    time.sleep(0.5)
    assert scripted.runners and bool(webui.said("Observed only. Another program")) == (off == "observe_only")


def test_after_an_update_the_new_watcher_takes_over_with_no_request(scripted, webui, page):
    scripted.card.set(total=3 * GIB)
    assert page.chat(MODEL).ask().whole
    webui.admin.install(FUNCTION_FILE.read_text().replace("is filling the GPU", "fills the updated GPU"))
    time.sleep(4)
    Game(scripted.card).grow_to(1700 * MIB, 768 * MIB, 4)
    wait_for(lambda: webui.said("fills the updated GPU") and not scripted.runners, 5)


def test_release_and_resume_in_a_chat_and_by_the_command(scripted, webui, page):
    def command(*words):
        return subprocess.check_output([COMMAND, *words], env=environment(webui), text=True, timeout=60)

    scripted.card.set(total=4 * GIB)
    webui.set_valves(pinned_models=MODEL)
    chat = page.chat(MODEL)
    with Page(webui, webui.add_user("player")) as other:
        assert other.chat(MODEL).ask("gpu-scaler release").text == counted(1, 3)
    assert "not a time" in page.chat(MODEL).ask("gpu-scaler release --for ever").text
    for release, resume in (
        (lambda: page.chat(MODEL).ask("GPU-Scaler release for 90m").text, lambda: command("resume")),
        (lambda: command("release", "--for", "1.5 h"), lambda: page.chat(MODEL).ask("gpu-scaler resume").text),
    ):
        assert "for 90 min" in release() and not scripted.runners
        assert "GPU memory is set aside for an admin: running on the CPU" in chat.ask().statuses[0]
        assert "again" in resume() and chat.ask().whole and scripted.loaded.layers == 17


@pytest.mark.slow
def test_a_claim_survives_a_restart_and_expires_with_its_owner(scripted, webui):
    scripted.card.set(total=4 * GIB)
    with start_game(webui, scripted.card, 0) as running:
        running.stdout.readline()
        webui.restart()
        with Page(webui) as page:
            chat = page.chat(MODEL)
            assert chat.ask().whole and scripted.loaded.layers == 0
            running.send_signal(signal.SIGKILL)
            wait_for(lambda: time.sleep(3) or (chat.ask().whole and scripted.loaded.layers == 17), 90)


@pytest.mark.slow
def test_the_watcher_runs_from_start_up(scripted, webui, page):
    scripted.card.set(total=3 * GIB)
    assert page.chat(MODEL).ask().whole
    webui.restart()
    time.sleep(15)
    Game(scripted.card).grow_to(2 * GIB)
    assert not scripted.runners


@pytest.mark.usefixtures("later_ollama")
@pytest.mark.parametrize("how", ["unpinned", "uninstalled"])
def test_a_pin_that_has_been_through_a_release_gets_its_usual_stay_back(ollama, webui, page, smol, how):
    webui.set_valves(pinned_models="smol")
    for order in ("release", "resume"):
        assert smol().ask().whole and page.chat(SMOL).ask(f"gpu-scaler {order}").text.startswith("GPU Scaler: ")
    assert smol().ask().whole and expiry(ollama, "smol") > time.time() + 80_000
    webui.set_valves() if how == "unpinned" else webui.admin.uninstall()
    wait_for(lambda: expiry(ollama, "smol") < time.time() + 310, 20)
