"""A week of history, as one stored document for each hour. It holds no chat text.

An hour's document is reused a week later, so the history is bounded whatever happens.
"""

from gpu_scaler.core.state import Document, Stored

HOUR_SECONDS, HOURS_KEPT = 3600, 7 * 24
MAX_SNAPSHOTS, MAX_ENTRIES, MAX_RATES = 240, 200, 64
# The kinds of entry, from the one that is kept longest in a crowded hour.
CRASH, HAND_OVER, LOAD, DECISION = KINDS = ("crash", "hand-over", "load", "decision")


class CardUse(Stored):
    index: str
    # 0 where there is no reading and no stated size.
    total_mib: int
    # By name. With several cards, a model's share of each is a guess.
    models_mib: dict[str, int] = {}
    generator_mib: int = 0
    programs_mib: dict[str, int] = {}
    unnamed_mib: int = 0

    @property
    def used_mib(self) -> int:
        return sum(self.models_mib.values()) + self.generator_mib + sum(self.programs_mib.values()) + self.unnamed_mib


class Snapshot(Stored):
    at: float
    cards: list[CardUse]
    # Model -> the percentage of it that is on the GPU.
    on_gpu: dict[str, int] = {}


class Entry(Stored):
    # Of the latest time.
    at: float
    kind: str
    model: str
    text: str
    # In a crowded hour, entries that say the same are joined.
    times: int = 1


class Rate(Stored):
    """The replies of one model under one layer count."""

    model: str
    layers: int
    total_layers: int
    replies: int = 0
    tokens: int = 0
    seconds: float = 0


class Hour(Document):
    # Counted from 1970.
    number: int = 0
    snapshots: list[Snapshot] = []
    entries: list[Entry] = []
    rates: list[Rate] = []


def hour_of(at: float) -> int:
    return int(at // HOUR_SECONDS)
