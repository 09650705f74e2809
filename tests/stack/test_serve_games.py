"""Programs from a game library, `serve` and real Ollama. A program is judged by what it takes."""

import re
import time
from contextlib import ExitStack

import pytest

from rig import hollow
from rig.card import GIB, MIB, Card
from rig.marks import slow
from rig.ollama import Ollama
from rig.process import wait_for
from rig.programs import ComfyUI
from rig.serve import STEAM, Serve, playing

DESKTOP = 300 * MIB


class Home:
    def __init__(self, stack, folder, models):
        self._stack, self._folder, self._models = stack, folder, models

    def set_up(self, total=12 * GIB, has_sensor=True, generator_bytes=0, hurries=True):
        """`serve` is not started yet."""
        self.card = card = Card(self._folder / "card", total)
        hollow.install("llama-1b", self._models)
        self.ollama = self._stack.enter_context(Ollama(self._folder, hollow=True, models=self._models, card=card))
        card.set(runtime=300 * MIB, other=DESKTOP)
        settings = {}
        if generator_bytes:
            self.generator = self._stack.enter_context(ComfyUI(card, generator_bytes))
            settings["tenants"] = f"comfyui = {self.generator.url}"
        self.serve = Serve(self._folder / "home", self.ollama.url, card if has_sensor else None, **settings)
        self._stack.callback(self.serve.stop)
        return self.serve.in_a_hurry() if hurries else self.serve

    def playing(self, name):
        return playing(self._folder / STEAM / name / "game", self.card)

    def wait_for(self, words, times=1, seconds=20):
        wait_for(lambda: self.serve.log.count(words) >= times, seconds, words)

    def chat_is_on_the_card(self):
        asked = {"model": "llama-1b", "messages": [{"role": "user", "content": "Hi"}], "stream": False}
        options = {"num_predict": 1, "temperature": 0}
        self.serve.http.post("/api/chat", json=asked | {"options": options}).raise_for_status()
        return self.ollama.is_whole("llama-1b")

    def draw(self):
        drawn = self.generator.drawn
        self.generator.order_in_its_own_page()
        wait_for(lambda: self.generator.drawn > drawn, 20)

    def holders(self):
        """Of the latest snapshot."""
        (card,) = self.serve.report()["servers"][0]["snapshots"][-1]["cards"]
        return card["programs_mib"]

    def took(self, name):
        self.wait_for(f"{name} has ended")
        return re.findall(f"{name} has ended(?:, and took (.*))?", self.serve.log)[-1]


@pytest.fixture
def home(later_ollama, tmp_path, hollow_models):
    with ExitStack() as stack:
        yield Home(stack, tmp_path, hollow_models)
    assert not re.search("Traceback|cannot", (tmp_path / "home/server.log").read_text())


@pytest.mark.parametrize("has_sensor", [True, False])
def test_a_toy_that_ran_before_serve_costs_no_chat_the_card(home, has_sensor):
    serve = home.set_up(has_sensor=has_sensor, hurries=False)
    with home.playing("Toy"):
        serve.start()
        home.wait_for("Toy is running")
        time.sleep(1)
        assert home.chat_is_on_the_card()


@pytest.mark.parametrize(("has_sensor", "hurries"), [(True, True), (False, True), slow(True, False)])
def test_a_toy_that_starts_later_gets_nothing_of_a_game_that_passes(home, has_sensor, hurries):
    serve = home.set_up(has_sensor=has_sensor, hurries=hurries).start()
    with home.playing("Toy"):
        home.wait_for("Toy may have the GPU")
        assert not home.chat_is_on_the_card()
        home.wait_for("Toy may have what is free", seconds=55)
        assert home.chat_is_on_the_card()
        with home.playing("Fox Hunt") as game:
            wait_for(lambda: not home.card.held)
            time.sleep(1.2)
            assert game.hold(8 * GIB)
            time.sleep(2.5)
        assert home.took("Fox Hunt") == ("8.0 GiB" if has_sensor else "")
        assert (home.chat_is_on_the_card(), serve.promises) == (True, [])
    assert home.took("Toy") == ("0 MiB" if has_sensor else "")


def test_a_toy_that_is_still_starting_does_not_keep_what_a_game_beside_it_took(home):
    serve = home.set_up().start()
    with home.playing("Toy"):
        with home.playing("Fox Hunt") as game:
            home.wait_for("may have the GPU", 2)
            game.hold(8 * GIB)
            time.sleep(2.5)
        wait_for(lambda: not serve.promises, 10)
        assert home.chat_is_on_the_card()


@pytest.mark.parametrize("driver_tells", [False, slow(True)])
def test_a_game_that_is_slow_to_start_is_not_learned_as_a_toy(home, driver_tells):
    home.set_up().start()
    home.card.set(other=0 if driver_tells else DESKTOP)
    with home.playing("Fox Hunt") as game:
        home.card.set(game=game.pid if driver_tells else 0)
        home.wait_for("Fox Hunt may have what is free")
        assert game.hold(8 * GIB)
        time.sleep(11.5)
    assert home.took("Fox Hunt") == ("8.0 GiB" if driver_tells else "")


@pytest.mark.parametrize("pause", [0, slow(0.7), slow(1.5)])
def test_a_game_that_starts_just_after_an_image_is_learned_and_named_by_itself(home, pause):
    serve = home.set_up(3 * GIB, generator_bytes=2300 * MIB).start()
    home.generator.job_seconds, home.generator.reading_seconds = 1.5, 1.5
    assert home.chat_is_on_the_card()
    home.draw()
    time.sleep(pause)
    with home.playing("Fox Hunt") as game:
        wait_for(lambda: game.hold(2 * GIB), 10)
        wait_for(lambda: home.holders() == {"Fox Hunt": 2048}, 30)
        time.sleep(1.5)
    assert home.took("Fox Hunt") == "2.0 GiB"
    with home.playing("Fox Hunt"):
        wait_for(lambda: serve.promises == ["GPU memory is set aside for Fox Hunt (2.2 GiB)"], 10)


@pytest.mark.parametrize("driver_tells", [False, True])
def test_a_small_model_uses_what_a_first_run_leaves_and_the_next_game_has_its_own_name(home, driver_tells):
    home.set_up().start()
    home.card.set(other=0 if driver_tells else DESKTOP)
    for name, mib in (("Fox Hunt", 7987), ("Owl", 6500)):
        with home.playing(name) as game:
            home.wait_for(f"{name} may have the GPU")
            wait_for(lambda: not home.card.held)
            home.card.set(game=game.pid if driver_tells else 0)
            assert game.hold(mib * MIB)
            home.wait_for(f"{name} may have {mib * 1.1 / 1024:.1f} GiB")
            assert home.holders() == {name: pytest.approx(mib, abs=2)}
            assert home.chat_is_on_the_card()


# NVML has no figure for unified memory, and the simulated card stands for the RAM.
AS_THE_RAM = """
import os, pathlib, psutil, types
def ram(folder=pathlib.Path(os.environ["VGPU_DIR"])):
    sizes = {file.suffix[1:]: int(file.read_text()) for file in folder.glob("gpu0.*")}
    held = sum(size for name, size in sizes.items() if name[:3] == "pid" and psutil.pid_exists(int(name[3:])))
    return types.SimpleNamespace(total=sizes["total"], available=max(0, sizes["total"] - sizes["other"] - held))
psutil.virtual_memory = ram
"""


@pytest.mark.parametrize("is_unified", [True, False])
def test_a_small_game_leaves_a_model_alone_in_96_gib(home, is_unified):
    serve = home.set_up(96 * GIB, hurries=False)
    home.card.set(refusal=3 if is_unified else 0)
    serve.after(AS_THE_RAM).start()
    assert home.chat_is_on_the_card()
    with home.playing("Cards") as game:
        home.wait_for("Cards has started")
        game.hold(300 * MIB)
        time.sleep(2.5)
        assert (home.chat_is_on_the_card(), len(home.ollama.loads)) == (True, 1)


def test_idle_models_leave_unified_memory_that_a_game_runs_short_of(home):
    serve = home.set_up(16 * GIB, hurries=False)
    home.card.set(refusal=3)
    serve.after(AS_THE_RAM).start()
    assert home.chat_is_on_the_card()
    with home.playing("Fox Hunt"):
        wait_for(lambda: not home.card.held, 10)
        assert home.chat_is_on_the_card()
    assert set(home.ollama.loads) == {-1}


def test_a_sensor_of_another_card_is_set_aside_with_a_finding_and_a_game_gets_the_whole_card(home, tmp_path):
    serve = home.set_up()
    serve.env["VGPU_DIR"] = Card(tmp_path / "another card", 24 * GIB).folder
    serve.start()
    assert home.chat_is_on_the_card()
    wait_for(lambda: "is set aside for now, since it showed 0" in serve.run("status").stdout, 10)
    assert "doctor --load" in serve.run("doctor").stdout
    with home.playing("Fox Hunt"):
        home.wait_for("Fox Hunt may have the GPU")
        wait_for(lambda: not home.card.held, 10)
