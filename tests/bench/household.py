"""A seeded day in a household with one 12 GiB card, and the fewest loads that it allows."""

import random
from dataclasses import dataclass

CHAT_MODEL, CODING_MODEL, TITLE_MODEL, EMBEDDER = "qwen3-14b", "qwen3-8b", "qwen3-1.7b", "nomic-embed"


@dataclass(frozen=True)
class Step:
    # new chat, message, upload, question, code, image, game, launched game, end of game, or break.
    what: str
    pause_seconds: float = 0


def day_for(seed):
    """Five sittings. Between them there is a break that outlasts any keep-alive."""
    rng = random.Random(f"day {seed}")

    def some(what, least, most):
        return [Step(what, rng.uniform(0.5, 2)) for _ in range(rng.randint(least, most))]

    def chat():
        return some("new chat", 1, 1) + some("message", 2, 4)

    def documents():
        return some("upload", 1, 1) + some("question", 2, 3)

    def pictures():
        return some("image", 1, 2) + some("message", 1, 2)

    def game(how, messages):
        # The next message comes a cool-down and a half after the game.
        return [Step(how, 1), *some("message", messages, messages), Step("end of game", 2), Step("message", 18)]

    sittings = (
        chat() + chat() + documents(),
        some("code", 6, 10) + chat() + some("code", 3, 6),
        chat() + pictures() + pictures(),
        chat() + game("game", 2) + documents(),
        chat() + pictures() + game("launched game", 0) + chat(),
    )
    return [step for sitting in sittings for step in (*sitting, Step("break"))]


_NEEDS = {
    "new chat": (CHAT_MODEL, TITLE_MODEL),
    "message": (CHAT_MODEL,),
    "upload": (EMBEDDER,),
    "question": (EMBEDDER, CHAT_MODEL),
    "code": (CODING_MODEL,),
}
_LARGE = {CHAT_MODEL, CODING_MODEL}


def least_loads(day):
    """With every job served, and every reply outside a game wholly on the GPU.

    The card holds one of a large model, an image and a game. The small models can stay on the CPU through a sitting.
    """
    loaded, loads = set(), 0
    for step in day:
        if step.what not in _NEEDS:
            loaded = set() if step.what == "break" else loaded - _LARGE
        for model in set(_NEEDS.get(step.what, ())) - loaded:
            loaded, loads = (loaded - _LARGE if model in _LARGE else loaded) | {model}, loads + 1
    return loads
