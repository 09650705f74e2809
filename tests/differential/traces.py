"""Seeded traces: the machines, their models, and scene by scene what other programs do and who asks what."""

import random
from dataclasses import dataclass, replace
from enum import Enum, auto

from differential.footprint import CHAT_SHAPES, EMBEDDER
from rig.card import GIB, MIB

VERSIONS = ("0.24.0", "0.40.4")
# A desktop's use of the card lies anywhere within this range.
WAVER = 800 * MIB
# After a rough trace, the game is over and all stays as it is. The last few scenes are looked at.
_TAIL_SCENES, SETTLED_SCENES, _TAIL_SECONDS = 8, 2, 300


class Layout(Enum):
    ONE_CARD = auto()
    TWO_CARDS = auto()
    TWO_MACHINES = auto()
    TWO_OLLAMAS_ON_A_CARD = auto()


@dataclass(frozen=True)
class Model:
    name: str
    shape: str
    context: int = 4096
    num_gpu: int | None = None
    # How much wider its feed-forward blocks are than the header that the filter is shown says.
    error: float = 0

    @property
    def default_context(self):
        return 2048 if self.shape == EMBEDDER else 4096


TITLES, PIN = Model("titles:latest", "llama-1b"), Model("pin:latest", EMBEDDER, 2048)


@dataclass(frozen=True)
class Message:
    model: Model
    conversation: str
    # "burst" fills the card for a moment, and "dropped" breaks the connection.
    accident: str = ""
    # What a long chat needs free on top of the usual.
    extra_bytes: int = 0
    # The model that writes its title, if it gets one.
    titled_by: Model | None = None


@dataclass(frozen=True)
class Scene:
    """Other programs move to these sizes, time passes, and the messages are sent together."""

    desktop_bytes: int
    game_bytes: int
    # 0 is all at once.
    bytes_per_second: int
    # The game is started by `gpu-scaler run`.
    is_ordered: bool
    pause_seconds: float
    messages: tuple[Message, ...]


@dataclass(frozen=True)
class Trace:
    seed: int
    version: str
    layout: Layout
    # The first is the one with the desktop and the game.
    cards_bytes: tuple[int, ...]
    driver_bytes: int
    scratch_bytes: int
    has_sensor: bool
    keep_alive: str
    has_a_pin: bool
    # Server settings that the filter is not told of.
    slots: int
    cache_type: str
    is_calm: bool
    scenes: tuple[Scene, ...]
    # All its cards are run by Windows.
    spills: bool = False

    @property
    def models(self):
        return list(dict.fromkeys(message.model for scene in self.scenes for message in scene.messages))


def _models(rng, shapes, is_estimate_off):
    models = []
    for index in range(rng.choice([1, 2, 2, 3])):
        error = rng.choice([-0.1, -0.04, 0.04, 0.1]) if is_estimate_off else 0
        num_gpu = rng.choice([None] * 12 + [0, 10, 99])
        models.append(Model(f"m{index}:latest", rng.choice(shapes), rng.choice([4096, 16384]), num_gpu, error))
    return models


def _next_game_bytes(rng, game, room):
    if not game:
        return int(rng.uniform(0.1, 1) * room)
    return min(room, max(0, rng.choice([0, 0, game + 200 * MIB, game + 400 * MIB, game - 400 * MIB, game // 2])))


def _scenes(rng, count, total, models, is_calm):
    desktop = rng.randrange(0, 700, 10) * MIB
    # A program that is there throughout is calm too. It leaves a card of at least 4 GiB.
    steady = desktop + rng.choice([0, 0, 1]) * int(rng.random() * max(0, total - desktop - 4 * GIB))
    waver, uses_orders = rng.choice([WAVER // 2, WAVER]), rng.random() < 0.3
    long_chat_bytes = 0 if is_calm else rng.choice([0, 0, 0, 900 * MIB])
    game, model, in_turn, task_model = 0, models[0], rng.random() < 0.3, rng.choice([None, None, TITLES])

    def message(asked, conversation):
        accident = "" if is_calm else rng.choice([""] * 20 + ["burst", "dropped"])
        titled_by = (task_model or asked) if rng.random() < 0.2 else None
        return Message(asked, conversation, accident, long_chat_bytes * (conversation == "a"), titled_by)

    for number in range(count):
        if not is_calm and rng.random() < 0.4:
            game = _next_game_bytes(rng, game, total - steady - waver)
        if in_turn or rng.random() < 0.3:
            model = models[number % len(models)] if in_turn else rng.choice(models)
        messages = [message(model, rng.choice("ab"))]
        if rng.random() < 0.15:
            messages.append(message(rng.choice([model, *models]), "c"))
        pace, pause = rng.choice([0, 0, 256 * MIB]), rng.choice([2, 20, 130, 130, 250, 400])
        desktop_bytes = steady + rng.randint(0, waver // MIB) * MIB
        yield Scene(desktop_bytes, game, pace, uses_orders, pause, tuple(messages))


def _tail(last):
    asked = (replace(last.messages[0], conversation="d", accident="", extra_bytes=0, titled_by=None),)
    return [replace(last, game_bytes=0, pause_seconds=_TAIL_SECONDS, messages=asked)] * _TAIL_SCENES


def trace_for(seed, shapes=CHAT_SHAPES, cards_gib=(4, 6, 8, 12, 16, 24), length=10, spills=False):
    rng = random.Random(f"trace {seed}")
    layout, is_calm = rng.choice([Layout.ONE_CARD] * 4 + list(Layout)), rng.random() < 0.6
    cards = [rng.choice(cards_gib) * GIB for _ in range(1 + (layout in (Layout.TWO_CARDS, Layout.TWO_MACHINES)))]
    slots, cache_type, is_header_off = rng.choice(
        [(1, "f16", False)] * 4 + [(2, "f16", False), (1, "q8_0", False), (1, "f16", True)]
    )
    scenes = list(_scenes(rng, length, cards[0], _models(rng, shapes, is_header_off), is_calm))
    return Trace(
        seed=seed,
        version=VERSIONS[seed % 2],
        layout=layout,
        cards_bytes=tuple(cards),
        driver_bytes=rng.choice([0, 300, 300, 450]) * MIB,
        scratch_bytes=rng.choice([32, 32, 128]) * MIB,
        has_sensor=rng.random() < 0.75,
        keep_alive=rng.choice(["5m", "5m", "-1"] if is_calm else ["1h", "-1"]),
        has_a_pin=rng.random() < 0.15,
        slots=slots,
        cache_type=cache_type,
        is_calm=is_calm,
        scenes=tuple(scenes if is_calm else scenes + _tail(scenes[-1])),
        spills=spills,
    )


def nearly_full_cards():
    """A count that is too high, beside a game. Ollama before 0.30 hangs in a band that few seeds hit.

    The band is known well enough only for a recorded context, so the chat is too long for a shorter one.
    """
    asked = (Message(Model("m0:latest", "llama-1b", 16384, num_gpu=99), "long"),)
    plain = Trace(0, VERSIONS[0], Layout.ONE_CARD, (4 * GIB,), 0, 32 * MIB, True, "1h", False, 1, "f16", False, ())
    scenes = (Scene(0, game_bytes, 0, False, 20, asked) for game_bytes in range(2 * GIB, 3 * GIB, 48 * MIB))
    return [replace(plain, scenes=(scene, *_tail(scene)[: SETTLED_SCENES + 1])) for scene in scenes]
