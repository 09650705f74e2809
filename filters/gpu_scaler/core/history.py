"""A week of history, as one stored document for each hour. It holds no chat text.

An hour's document is reused a week later, so the history is bounded whatever happens.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from gpu_scaler.core.cards import Card, spread
from gpu_scaler.core.ledger import Document, Stored
from gpu_scaler.core.view import MachineView
from vram_estimator.units import MIB

HOUR_SECONDS, HOURS_KEPT = 3600, 7 * 24
MAX_SNAPSHOTS, MAX_ENTRIES, MAX_RATES = 240, 200, 64
# The kinds of entry, from the one that is kept longest in a crowded hour.
CRASH, HAND_OVER, LOAD, DECISION = KINDS = ("crash", "hand-over", "load", "decision")
# Each span is a whole number of the one before, so that joining twice moves an entry no further than joining once.
_JOINING_SECONDS = (5, 15, 60, 300, 900, 3600)
_MOST_NAMED, _NAME_CHARACTERS, _LEAST_NAMED_BYTES = 6, 100, 64 * MIB
_OLLAMAS_PROGRAMS = re.compile(r"ollama|llama-server", re.I)
# By card's id, what each program holds there.
Programs = Mapping[str, Mapping[str, int]]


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


def add_to_hour(stored: Hour, news: Hour) -> None:
    if stored.number != news.number:
        stored.number, stored.snapshots, stored.entries, stored.rates = news.number, [], [], []
    stored.snapshots = _thinned(sorted([*stored.snapshots, *news.snapshots], key=lambda snapshot: snapshot.at))
    stored.entries = _condensed(sorted([*stored.entries, *news.entries], key=lambda entry: entry.at))
    stored.rates = summed_rates([*stored.rates, *news.rates])[:MAX_RATES]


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


def summed_rates(rates: Iterable[Rate]) -> list[Rate]:
    sums: dict[tuple[str, int, int], Rate] = {}
    for rate in rates:
        key = rate.model, -rate.layers, rate.total_layers
        total = sums.setdefault(key, Rate(model=rate.model, layers=rate.layers, total_layers=rate.total_layers))
        total.replies, total.tokens = total.replies + rate.replies, total.tokens + rate.tokens
        total.seconds = round(total.seconds + rate.seconds, 4)
    return [sums[key] for key in sorted(sums)]


class _Unexplained:
    """What is in use on a card and has no holder yet."""

    def __init__(self, card: Card) -> None:
        self.mib = (card.total_bytes - card.free_bytes) // MIB

    def take(self, size_bytes: int) -> int:
        taken_mib = min(self.mib, size_bytes // MIB)
        self.mib -= taken_mib
        return taken_mib

    def take_each(self, sizes: Mapping[str, int]) -> dict[str, int]:
        largest = sorted(sizes.items(), key=lambda item: -item[1])[:_MOST_NAMED]
        return {name[:_NAME_CHARACTERS]: mib for name, size in largest if (mib := self.take(size))}


def _card_use(card: Card, models: Mapping[str, int], generator_bytes: int, programs: Mapping[str, int]) -> CardUse:
    rest = _Unexplained(card)
    others = {
        name: size
        for name, size in programs.items()
        if size >= _LEAST_NAMED_BYTES and not _OLLAMAS_PROGRAMS.match(name)
    }
    # Both generators are Python programs, and hold more than PyTorch counts.
    if generator_bytes and (python := next((name for name in others if name.lower().startswith("python")), None)):
        generator_bytes = max(generator_bytes, others.pop(python))
    return CardUse(
        index=card.index,
        total_mib=card.total_bytes // MIB,
        models_mib=rest.take_each(models),
        generator_mib=rest.take(generator_bytes),
        programs_mib=rest.take_each(others),
        unnamed_mib=rest.mib,
    )


def snapshot_of(view: MachineView, programs: Programs) -> Snapshot:
    """Who holds each card. A sensor gives one figure for a card, so the parts are fitted into that."""
    observation, rows = view.observation, view.residents[:_MOST_NAMED]
    generator_bytes = sum(each.least_bytes for each in view.other_tenants() if not each.model)
    on_gpu = {row.name[:_NAME_CHARACTERS]: int(100 * view.server.share_on_the_gpu(row)) for row in rows}
    if not (cards := observation.reading):
        models_mib = {row.name[:_NAME_CHARACTERS]: row.vram_bytes // MIB for row in rows}
        total_mib, generator_mib = observation.vram_bytes // MIB, generator_bytes // MIB
        use = CardUse(index="", total_mib=total_mib, models_mib=models_mib, generator_mib=generator_mib)
        return Snapshot(at=round(observation.at, 1), cards=[use], on_gpu=on_gpu)
    used = [card.total_bytes - card.free_bytes for card in cards]
    held = {each.model: each.held_bytes or spread(each.row.vram_bytes, used) for each in view.models() if each.row}
    models = [{name: sizes[number] for name, sizes in held.items()} for number in range(len(cards))]
    beside_models = [used_bytes - sum(on_it.values()) for used_bytes, on_it in zip(used, models, strict=True)]
    generators_card = beside_models.index(max(beside_models))
    uses = [
        _card_use(card, models[number], generator_bytes if number == generators_card else 0, programs.get(card.id, {}))
        for number, card in enumerate(cards)
    ]
    return Snapshot(at=round(observation.at, 1), cards=uses, on_gpu=on_gpu)
