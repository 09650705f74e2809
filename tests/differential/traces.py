"""Seeded traces: a card, its models, and for each message what other programs hold and what goes wrong."""

import random
from dataclasses import dataclass, replace
from enum import Enum, auto

from rig.card import GIB, MIB

VERSIONS = ("0.24.0", "0.32.15")
SHAPES = (
    "llama-1b",
    "qwen3-1.7b",
    "llama-3b",
    "gemma3-4b-vision",
    "llama-8b",
    "qwen3-8b",
    "gemma3-12b",
    "qwen3-14b",
    "gpt-oss-20b",
    "mistral-24b",
    "qwen3-30b-a3b",
)
WAVER = 400 * MIB
# After a rough trace, everything stays as it is for this many messages, of which the last few are looked at.
_TAIL_MESSAGES, SETTLED_MESSAGES, _TAIL_SECONDS = 36, 6, 1200


class Accident(Enum):
    NONE = auto()
    # Another program fills the card during the reply, and lets go at once.
    BURST = auto()
    DROPPED_CONNECTION = auto()


@dataclass(frozen=True)
class ChatModel:
    name: str
    shape: str
    context: int
    num_gpu: int | None = None
    # How much wider its feed-forward blocks are than the header that the filter is shown says.
    error: float = 0


@dataclass(frozen=True)
class Message:
    after_seconds: float
    other_bytes: int
    model: ChatModel
    conversation: str
    accident: Accident = Accident.NONE


@dataclass(frozen=True)
class Trace:
    seed: int
    version: str
    total_bytes: int
    driver_bytes: int
    scratch_bytes: int
    has_sensor: bool
    keeps_for_ever: bool
    # Server settings that the filter is not told of.
    slots: int
    cache_type: str
    is_calm: bool
    messages: tuple[Message, ...]

    @property
    def models(self):
        return list(dict.fromkeys(message.model for message in self.messages))


def _models(rng, shapes, is_estimate_off):
    models = []
    for index in range(rng.choice([1, 2, 2, 3, 4])):
        error = rng.choice([-0.1, -0.04, 0.04, 0.1]) if is_estimate_off else 0
        num_gpu = rng.choice([None] * 12 + [0, 10, 99])
        models.append(ChatModel(f"m{index}:latest", rng.choice(shapes), rng.choice([4096, 16384]), num_gpu, error))
    return models


def _messages(rng, count, total, models, is_calm):
    desktop = rng.randrange(0, 700, 10) * MIB
    # A program that is there throughout is calm too. It leaves a card of at least 4 GiB.
    steady = desktop + rng.choice([0, 0, 1]) * int(rng.random() * max(0, total - desktop - 4 * GIB))
    game, model, in_turn = 0, models[0], rng.random() < 0.3
    for number in range(count):
        if not is_calm and rng.random() < 0.3:
            game = rng.choice([0, int(rng.random() * (total - steady)), game + 200 * MIB])
        if in_turn or rng.random() < 0.3:
            model = models[number % len(models)] if in_turn else rng.choice(models)
        accident = Accident.NONE if is_calm else rng.choice([Accident.NONE] * 20 + list(Accident))
        other = min(total, steady + game + rng.randint(0, WAVER // MIB) * MIB)
        yield Message(rng.choice([2, 20, 130, 250, 250, 900]), other, model, rng.choice("ab"), accident)


def _tail(messages):
    last_two = [replace(message, other_bytes=messages[-1].other_bytes) for message in messages[-2:]]
    return [replace(m, after_seconds=_TAIL_SECONDS, accident=Accident.NONE) for m in last_two] * (_TAIL_MESSAGES // 2)


def trace_for(seed, shapes=SHAPES, cards_gib=(4, 6, 8, 12, 16, 24), length=16):
    rng = random.Random(f"trace {seed}")
    total, is_calm = rng.choice(cards_gib) * GIB, rng.random() < 0.6
    slots, cache_type, is_header_off = rng.choice(
        [(1, "f16", False)] * 2 + [(2, "f16", False), (1, "q8_0", False)] + [(1, "f16", True)] * 2
    )
    messages = list(_messages(rng, length, total, _models(rng, shapes, is_header_off), is_calm))
    return Trace(
        seed=seed,
        version=VERSIONS[seed % 2],
        total_bytes=total,
        driver_bytes=rng.choice([0, 300, 300, 450]) * MIB,
        scratch_bytes=rng.choice([32, 32, 128]) * MIB,
        has_sensor=rng.random() < 0.7,
        keeps_for_ever=not is_calm or rng.random() < 0.4,
        slots=slots,
        cache_type=cache_type,
        is_calm=is_calm,
        messages=tuple(messages if is_calm else messages + _tail(messages)),
    )
