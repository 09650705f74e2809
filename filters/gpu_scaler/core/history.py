"""A week of history, as one stored document for each hour. It holds no chat text.

An hour's document is reused a week later, so the history is bounded whatever happens.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Self

from gpu_scaler.core.cards import Card, spread
from gpu_scaler.core.holds import holds_of
from gpu_scaler.core.ledger import Document, HoldKind, Stored
from gpu_scaler.core.model import DRIVER_CONTEXT_BYTES
from gpu_scaler.core.view import MachineView
from vram_estimator.units import MIB

HOUR_SECONDS, HOURS_KEPT = 3600, 7 * 24
WEEK_SECONDS = HOURS_KEPT * HOUR_SECONDS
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


def _as_the_driver_counts(
    models: Mapping[str, int], programs: Mapping[str, int]
) -> tuple[dict[str, int], dict[str, int]]:
    """The models get what Ollama's processes hold. Far more than they explain is a router's, or a load's on its way."""
    runners = {name: size for name, size in programs.items() if _OLLAMAS_PROGRAMS.match(name)}
    others = {name: size for name, size in programs.items() if name not in runners and size >= _LEAST_NAMED_BYTES}
    held_bytes, explained_bytes = sum(runners.values()), sum(models.values())
    if held_bytes > explained_bytes + DRIVER_CONTEXT_BYTES * len(models):
        return dict(models), others | {max(runners, key=runners.__getitem__): held_bytes - explained_bytes}
    return dict(zip(models, spread(held_bytes or explained_bytes, list(models.values())), strict=True)), others


def _card_use(
    card: Card, models: Mapping[str, int], programs: Mapping[str, int], generator_bytes: int, games: Mapping[str, int]
) -> CardUse:
    rest, (models, others) = _Unexplained(card), _as_the_driver_counts(models, programs)
    # Both generators are Python programs, and hold more than PyTorch counts.
    if generator_bytes and (python := next((name for name in others if name.lower().startswith("python")), None)):
        generator_bytes = max(generator_bytes, others.pop(python))
    # On Windows the driver does not tell what a process holds.
    others |= {name: size for name, size in games.items() if size > 2 * max(others.values(), default=0)}
    return CardUse(
        index=card.index,
        total_mib=card.total_bytes // MIB,
        models_mib=rest.take_each(models),
        generator_mib=rest.take(generator_bytes),
        programs_mib=rest.take_each(others),
        unnamed_mib=rest.mib,
    )


def _taken_by_a_game(view: MachineView, generator_bytes: int) -> dict[str, int]:
    """Since the latest was seen to start."""
    total_bytes = sum(card.total_bytes for card in view.observation.reading or ())
    holds = [hold for hold in view.ledger.holds.values() if hold.program and hold.left_bytes < total_bytes]
    game = max(holds, key=lambda hold: hold.since, default=None)
    return {game.program: game.left_bytes - sum(view.left_bytes()) - generator_bytes} if game else {}


def _card_uses(view: MachineView, programs: Programs) -> list[CardUse]:
    """A sensor gives one figure for a card, so the parts are fitted into that."""
    generator_bytes = sum(each.least_bytes for each in view.other_tenants() if not each.model)
    if not (cards := view.observation.reading):
        models_mib = {row.name[:_NAME_CHARACTERS]: row.vram_bytes // MIB for row in view.residents[:_MOST_NAMED]}
        total_mib, generator_mib = view.observation.vram_bytes // MIB, generator_bytes // MIB
        return [CardUse(index="", total_mib=total_mib, models_mib=models_mib, generator_mib=generator_mib)]
    used = [card.total_bytes - card.free_bytes for card in cards]
    held = {each.model: each.held_bytes or spread(each.most_bytes, used) for each in view.models()}
    models = [{name: sizes[number] for name, sizes in held.items()} for number in range(len(cards))]
    beside_models = [used_bytes - sum(on_it.values()) for used_bytes, on_it in zip(used, models, strict=True)]
    busiest, guests = (
        beside_models.index(max(beside_models)),
        (generator_bytes, _taken_by_a_game(view, generator_bytes)),
    )
    return [
        _card_use(card, models[number], programs.get(card.id, {}), *(guests if number == busiest else (0, {})))
        for number, card in enumerate(cards)
    ]


def snapshot_of(view: MachineView, programs: Programs) -> Snapshot:
    """Who holds each card."""
    rows = {row.name[:_NAME_CHARACTERS]: row for row in view.residents[:_MOST_NAMED]}
    orders = (hold.program or hold.purpose for hold in holds_of(view.ledger, HoldKind.ORDER).values())
    return Snapshot(
        at=round(view.observation.at, 1),
        cards=_card_uses(view, programs),
        on_gpu={name: int(100 * view.server.share_on_the_gpu(row)) for name, row in rows.items()},
        helpers=tuple(name for name, row in rows.items() if view.server.state_of(row).is_only_a_helper),
        set_aside_for=next(orders, ""),
        is_spilling=view.observation.is_overflowing,
    )
