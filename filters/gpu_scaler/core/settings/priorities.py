"""The classes of work, and how a header or a valve names them."""

import re
from enum import IntEnum

from gpu_scaler.core.settings.names import quoted
from vram_estimator.units import InputError

PRIORITY_HEADER = "X-GPU-Scaler-Priority"


class Priority(IntEnum):
    """The lowest goes first."""

    PERSON = 0
    # A title, or a few documents. It is too small to have to wait for a game.
    TASK = 1
    BATCH = 2


_WORDS = dict.fromkeys(("person", "interactive", "high"), Priority.PERSON)
_WORDS |= dict.fromkeys(("background", "batch", "low"), Priority.BATCH)


def parse_priority(text: str) -> Priority:
    if (priority := _WORDS.get(text.strip().lower())) is None:
        raise InputError(f"{quoted(text.strip())} is no priority; write person or background")
    return priority


def parse_priorities(text: str) -> tuple[tuple[str, Priority], ...]:
    """Each name in small letters."""
    entries = [entry.rpartition("=") for entry in re.split(r"[;,\n]", text) if entry.strip()]
    if nameless := [word for name, _, word in entries if not name.strip()]:
        raise InputError(f"{quoted(nameless[0].strip())} is no rule; write it like tagger = background")
    return tuple((name.strip().lower(), parse_priority(word)) for name, _, word in entries)
