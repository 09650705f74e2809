"""Whatever a status line promises or advises is followed, and has to come true on the Ollama in memory."""

import random
import re
from collections import Counter
from dataclasses import replace

import pytest

from differential.changes import changed
from differential.footprint import CHAT_SHAPES
from differential.players import DESKTOP, TITLES, WithFilter
from differential.traces import VERSIONS, WAVER, Layout, Message, Model, Scene, Trace
from rig.card import GIB, MIB
from rig.marks import slow

COOLDOWN_SECONDS = 125


def situation(seed):
    """A message beside a game, an order or nothing. In half of them the model was loaded before."""
    rng = random.Random(f"promise {seed}")
    total, desktop = rng.choice([4, 6, 8, 12, 16]) * GIB, rng.randrange(100, 500) * MIB
    model = Model("m:latest", rng.choice(CHAT_SHAPES), rng.choice([4096, 16384]), rng.choice([None, None, 256]))
    asked = (Message(model, rng.choice(["b", "long"])),)
    game = rng.choice([0, 1, 1]) * int(rng.uniform(0.1, 1) * (total - desktop))
    scenes = [Scene(desktop, 0, 0, False, 5, asked)] * rng.randint(0, 1)
    scenes.append(Scene(desktop, game, 0, rng.random() < 0.2, 20, asked))
    has_sensor, spills = rng.random() < 0.75, rng.random() < 0.2
    cards = (Layout.ONE_CARD, (total,), 300 * MIB, 32 * MIB)
    trace = Trace(seed, rng.choice(VERSIONS), *cards, has_sensor, "1h", False, 1, "f16", False, tuple(scenes), spills)
    return trace, not game and rng.random() < 0.3


class Follower(WithFilter):
    def __init__(self, seed):
        trace, self._is_released = situation(seed)
        super().__init__(trace)
        self._last, self.line, self.broken = trace.scenes[-1], "", []
        self.model = self._last.messages[0].model

    async def _tell(self, line):
        self.line = line

    async def _scene(self, scene):
        if scene is self._last and self._is_released:
            await self._order("release 20m")
        played = await super()._scene(scene)
        if scene is self._last:
            # A game that was refused memory has taken what there was.
            self._last = scene = replace(scene, game_bytes=self.cards[0].held["game"])
        if scene is self._last and (found := re.search(r"(\d+) of (\d+) layers|on the CPU", self.line)):
            self._told, self._layers = self.line, int(found[1] or 0)
            await self._follow(self.line)
        else:
            self._told = ""
        return played

    async def _next(self, seconds=5, game=None, **changes):
        """The layers of the next reply, and whether those are all."""
        message = replace(self._last.messages[0], model=replace(self.model, **changes))
        if "context" in changes:
            message = replace(message, conversation="d")
        game = self._last.game_bytes if game is None else game
        scene = replace(self._last, game_bytes=game, pause_seconds=seconds, messages=(message,))
        (chat,) = (await super()._scene(scene)).chats
        (runner,) = [each for name, each in self.ollamas[DESKTOP].runners.items() if name == message.model.name]
        return chat.layers, chat.layers == runner.footprint.whole

    def _expect(self, is_true, what):
        self.broken += [] if is_true else [f"seed {self.trace.seed}: {what}: {self._told}"]

    async def _follow(self, line):
        stated = re.search(r"for the next (\d+) min", line)
        seconds = 60 * int(stated[1]) + 30 if stated else COOLDOWN_SECONDS
        if context := re.match(r"Use a context \(num_ctx\) of (\d+)", line):
            later = {"seconds": seconds, "game": 0} if "stays slower" in line else {}
            self._expect((await self._next(context=int(context[1]), **later))[1], "not whole with that context")
        elif re.match(r"Ask an admin for the q\d_0 KV cache", line):
            await self._with_the_cache(line.split()[5], "stays slower" in line, seconds)
        elif line.startswith("Slower than usual"):
            self._expect((await self._next(seconds, game=0))[0] > self._layers, "no faster afterwards")
        elif line.startswith("Slower"):
            self._expect((await self._next(seconds, game=0))[1], "not whole afterwards")
        elif line.startswith("Close other programs") and self._last.game_bytes:
            self._expect((await self._next(seconds, game=0))[0] > self._layers, "no faster with the game closed")
        elif re.match("Use a smaller model|Close other programs", line):
            await self._with_a_smaller_model(line)
        else:
            await self._expect_no_loss_to_speak_of()

    async def _expect_no_loss_to_speak_of(self):
        """Beside the same message on a card that holds all of the model."""
        (here,) = (await super()._scene(self._last)).chats
        self.cards[0].total *= 100
        self.ollamas[DESKTOP].unload(self.model.name)
        (whole,) = (await super()._scene(replace(self._last, is_ordered=False))).chats
        lost_seconds = here.tokens * (here.token_seconds - whole.token_seconds)
        self._expect(lost_seconds < 4 or here.token_seconds < 1.3 * whole.token_seconds, "nothing to follow")

    async def _with_the_cache(self, cache_type, is_for_later, seconds):
        ollama = self.ollamas[DESKTOP]
        ollama.unload(self.model.name)
        ollama._trace = replace(self.trace, cache_type=cache_type)
        self._valves = self._valves.model_copy(update={"kv_cache_type": cache_type, "flash_attention": "on"})
        later = {"seconds": seconds, "game": 0} if is_for_later else {}
        self._expect((await self._next(**later))[1], "not whole with that cache")

    async def _with_a_smaller_model(self, line):
        was_loaded_beside_a_game = self._last.game_bytes and len(self.trace.scenes) == 1 and not self.trace.spills
        if "first load after them" in line and was_loaded_beside_a_game:
            self._expect((await self._next(3700, game=0))[0] > self._layers, "no faster at the next load")
            return
        # With a sensor, the advice must not hide a game that is all that keeps the model off the card.
        if self.trace.has_sensor and self._last.game_bytes + self._last.desktop_bytes > WAVER:
            self._expect(not (await self._next(COOLDOWN_SECONDS, game=0))[1], "the game was to blame")
        (large,) = (await super()._scene(self._last)).chats
        small = replace(self._last, messages=(Message(TITLES, "d"),))
        (fast,) = (await super()._scene(small)).chats
        self._expect(self.model.shape == TITLES.shape or fast.token_seconds < large.token_seconds, "no faster")


def followed(seeds):
    followers = [Follower(seed) for seed in seeds]
    for follower in followers:
        follower.play()
    kinds = Counter(re.sub(r"\d+", "N", each._told.partition(". ")[0]) for each in followers if each._told)
    return kinds, [text for each in followers for text in each.broken]


@pytest.mark.parametrize("seeds", [(*range(200), 535, 1262), slow(range(200, 2000))], ids=["some", "many"])
def test_each_remedy_and_promise_comes_true(seeds):
    kinds, broken = followed(seeds)
    assert broken == []
    for lead in ("Slower until other", "Slower for the next", "Slower than usual", "Use a context", "Use a smaller"):
        assert any(kind.startswith(lead) for kind in kinds), kinds


def test_a_promise_that_the_planner_would_not_keep_is_caught():
    with changed("gpu_scaler.core.planner.advice:_layers_for_a_message", "return best.plan.layers", "return 999"):
        assert followed(range(40))[1]
