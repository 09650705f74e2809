"""Keeping an hour of history within its bounds."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from gpu_scaler.core.journal import KINDS, MAX_ENTRIES, MAX_RATES, MAX_SNAPSHOTS, Entry, Hour, Rate, Snapshot

# Each span is a whole number of the one before, so that joining twice moves an entry no further than joining once.
_JOINING_SECONDS = (5, 15, 60, 300, 900, 3600)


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
