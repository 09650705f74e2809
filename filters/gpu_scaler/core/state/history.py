"""A week of history, as one stored document for each hour. It holds no chat text.

An hour's document is reused a week later, so the history is bounded whatever happens.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Self

from gpu_scaler.core.state.ledger import Document, Stored

HOUR_SECONDS, HOURS_KEPT = 3600, 7 * 24
WEEK_SECONDS = HOURS_KEPT * HOUR_SECONDS
MAX_SNAPSHOTS, MAX_ENTRIES, MAX_RATES = 240, 200, 64
# The kinds of entry, from the one that is kept longest in a crowded hour.
CRASH, HAND_OVER, LOAD, DECISION = KINDS = ("crash", "hand-over", "load", "decision")
# Each span is a whole number of the one before, so that joining twice moves an entry no further than joining once.
_JOINING_SECONDS = (5, 15, 60, 300, 900, 3600)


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
    # Those of them that have served only titles or documents, and may be on the CPU on purpose.
    helpers: tuple[str, ...] = ()
    # What memory is promised to.
    set_aside_for: str = ""
    is_spilling: bool = False
    # In a report that is thinned, it stands for all that were taken over this long.
    seconds: float = 0


class Entry(Stored):
    # Of the latest time.
    at: float
    kind: str
    model: str
    text: str
    # In a crowded hour, entries that say the same are joined.
    times: int = 1
    # Somebody did not get their reply or their image.
    is_a_loss: bool = False


class Rate(Stored):
    """The replies of one model under one layer count. Titles and other tasks do not count."""

    model: str
    layers: int
    total_layers: int
    replies: int = 0
    tokens: int = 0
    seconds: float = 0


class Waits(Stored):
    """The requests of one class that stood in line for a noticeable time."""

    are_of_people: bool
    requests: int
    longest_seconds: float
    last_at: float


def summed_up(waits: Sequence[Waits]) -> list[Waits]:
    """One for each class that has any, with people first."""
    classes = ([each for each in waits if each.are_of_people == are_of_people] for are_of_people in (True, False))
    return [
        Waits(
            are_of_people=own[0].are_of_people,
            requests=sum(each.requests for each in own),
            longest_seconds=max(each.longest_seconds for each in own),
            last_at=max(each.last_at for each in own),
        )
        for own in classes
        if own
    ]


class Hour(Document):
    # Counted from 1970.
    number: int = 0
    snapshots: list[Snapshot] = []
    entries: list[Entry] = []
    rates: list[Rate] = []
    waits: list[Waits] = []


def hour_of(at: float) -> int:
    return int(at // HOUR_SECONDS)


def add_to_hour(stored: Hour, news: Hour) -> None:
    if stored.number != news.number:
        stored.number, stored.snapshots, stored.entries, stored.rates = news.number, [], [], []
        stored.waits = []
    stored.waits = summed_up([*stored.waits, *news.waits])
    stored.snapshots = _thinned(sorted([*stored.snapshots, *news.snapshots], key=lambda snapshot: snapshot.at))
    stored.entries = _condensed(sorted([*stored.entries, *news.entries], key=lambda entry: entry.at))
    stored.rates = RateSums().add([*stored.rates, *news.rates]).as_list()[:MAX_RATES]


def used_mib(snapshot: Snapshot) -> int:
    return sum(card.used_mib for card in snapshot.cards)


def _thinned(snapshots: list[Snapshot]) -> list[Snapshot]:
    """Of the two that are closest in time, the fuller stays, so that no peak is lost."""
    while len(snapshots) > MAX_SNAPSHOTS:
        gaps = [later.at - earlier.at for earlier, later in pairwise(snapshots[:-1])]
        first = gaps.index(min(gaps))
        del snapshots[first + (used_mib(snapshots[first]) >= used_mib(snapshots[first + 1]))]
    return snapshots


def _joined(entries: Sequence[Entry], span_seconds: int) -> list[Entry]:
    joined: dict[tuple[float, str, str, str], Entry] = {}
    for entry in entries:
        earlier = joined.get(key := (entry.at // span_seconds, entry.kind, entry.model, entry.text))
        joined[key] = entry.model_copy(update={"times": entry.times + earlier.times}) if earlier else entry
    return list(joined.values())


def _condensed(entries: list[Entry]) -> list[Entry]:
    """Entries are joined over the shortest span that is enough, so that their marks stay where things happened."""
    for span_seconds in _JOINING_SECONDS:
        if len(entries) > MAX_ENTRIES:
            entries = sorted(_joined(entries, span_seconds), key=lambda entry: entry.at)
    if len(entries) <= MAX_ENTRIES:
        return entries
    ranks = {kind: rank for rank, kind in enumerate(KINDS)}
    kept = sorted(entries, key=lambda entry: (ranks.get(entry.kind, len(KINDS)), -entry.at))[:MAX_ENTRIES]
    return sorted(kept, key=lambda entry: entry.at)


class RateSums:
    def __init__(self) -> None:
        self._sums: dict[tuple[str, int, int], tuple[int, int, float]] = {}

    def add(self, rates: Iterable[Rate]) -> Self:
        for rate in rates:
            replies, tokens, seconds = self._sums.get(key := (rate.model, -rate.layers, rate.total_layers), (0, 0, 0))
            self._sums[key] = replies + rate.replies, tokens + rate.tokens, seconds + rate.seconds
        return self

    def as_list(self) -> list[Rate]:
        """By model, from the most layers down."""
        return [
            Rate(
                model=model,
                layers=-minus,
                total_layers=total,
                replies=replies,
                tokens=tokens,
                seconds=round(seconds, 4),
            )
            for (model, minus, total), (replies, tokens, seconds) in sorted(self._sums.items())
        ]
