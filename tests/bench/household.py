"""A seeded day in a household with one 12 GiB card. Its times are those of life."""

import random
from dataclasses import dataclass

CHAT_MODEL, CODING_MODEL, TITLE_MODEL, EMBEDDER = "qwen3-14b", "qwen3-8b", "qwen3-1.7b", "nomic-embed"
CHAT_CONTEXT, CODING_CONTEXT, IMAGE_SECONDS = 8192, 16384, 20


@dataclass(frozen=True)
class Step:
    # The name of a method of `bench.day.Household`.
    what: str
    # Since the step before it ended. For a message during an image: since that began.
    pause_seconds: float = 0
    # What it adds to its conversation, and what comes back.
    prompt_tokens: int = 0
    reply_tokens: int = 0


def day_for(seed):
    """Five sittings. Between them there is a break that outlasts any keep-alive."""
    rng = random.Random(f"day {seed}")

    def said(what, least=1, most=1, pause=(5, 15), prompt=(20, 150), reply=(100, 500)):
        count = rng.randint(least, most)
        return [Step(what, rng.uniform(*pause), rng.randint(*prompt), rng.randint(*reply)) for _ in range(count)]

    def chat():
        """Every third one begins with a pasted text."""
        return said("new_chat", prompt=(1500, 2500) if rng.random() < 1 / 3 else (40, 200)) + said("message", 1, 3)

    def documents():
        return said("upload") + said("question", 1, 2)

    def agent(what, least, most):
        usual = {"pause": (1, 4), "reply": (60, 300)}
        return said(what, prompt=(2500, 3500), **usual) + said(what, least, most, prompt=(200, 600), **usual)

    def pictures():
        during = said("message_during_an_image", pause=(0.2 * IMAGE_SECONDS, 0.9 * IMAGE_SECONDS))
        return said("image", 1, 2) + said("message") + during

    def game(how, messages):
        during = said("message", messages, messages, pause=(10, 40), reply=(100, 300))
        return [Step(how, 5), *during, Step("end_of_game", 10), *said("message", pause=(30, 90))]

    def recording():
        return [Step("recording", 5), *said("message")]

    sittings = (
        chat() + recording() + chat() + documents(),
        agent("code_as_aider", 9, 13) + chat() + recording() + agent("code_on_v1", 3, 5),
        chat() + pictures(),
        chat() + game("game", 2) + documents(),
        chat() + pictures() + game("launched_game", 1),
    )
    return [step for sitting in sittings for step in (*sitting, Step("take_a_break"))]
