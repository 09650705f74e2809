"""A server's history, summed up hour by hour as it is read, so that a week takes no more memory than an hour."""

import sys
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from gpu_scaler.core.memory.series import CALM_RANGE_BYTES
from gpu_scaler.core.state.history import (
    DECISION,
    HOUR_SECONDS,
    WEEK_SECONDS,
    Entry,
    Hour,
    RateSums,
    Snapshot,
    Waits,
    summed_up,
    used_mib,
)
from gpu_scaler.core.state.holds import AN_ADMIN
from gpu_scaler.page.report import GENERATOR, UNNAMED, ServerReport, Spell, Tally
from vram_estimator.units import MIB

_DAY_SECONDS, _DESKTOP_MIB = 24 * HOUR_SECONDS, CALM_RANGE_BYTES // MIB
SPANS = {"Hour": HOUR_SECONDS, "Day": _DAY_SECONDS, "Week": WEEK_SECONDS}
_FINEST_PLACES, _TALLY_PLACES = 10_000, 60
_MOST_SPELLS = 5
# A model that is slow again within this long is so for the same reason, although Ollama unloaded it in between.
_LONGEST_PAUSE_SECONDS = 1800


class _Kept(NamedTuple):
    """The fullest snapshot of a stretch of time."""

    start: float
    end: float
    used_mib: int
    snapshot: Snapshot


def _largest_program(snapshot: Snapshot) -> tuple[int, str]:
    largest = 0, ""
    for card in snapshot.cards:
        largest = max(largest, (card.generator_mib, GENERATOR), (card.unnamed_mib, UNNAMED))
        for name, mib in card.programs_mib.items():
            largest = max(largest, (mib, name or UNNAMED))
    return largest


def _largest_model_beside(model: str, snapshot: Snapshot) -> tuple[int, str]:
    held = ((mib, name) for card in snapshot.cards for name, mib in card.models_mib.items() if name != model)
    return max(held, default=(0, ""))


def _has_another_order(spell: Spell, snapshot: Snapshot) -> bool:
    """A game is announced just after it has begun to take memory, but a release is a cause of its own."""
    is_new = snapshot.set_aside_for not in ("", spell.set_aside_for)
    return is_new and (bool(spell.set_aside_for) or snapshot.set_aside_for == AN_ADMIN)


class Digest:
    def __init__(self, since: float, now: float, most: int) -> None:
        """It keeps up to `most` snapshots and as many entries. Counts and slow spells go by all of them."""
        self._since, self._now, self._most, self._places = since, now, most, sys.maxsize
        self._kept: list[_Kept] = []
        self._entries: deque[Entry] = deque()
        self._tallies: dict[tuple[str, bool, tuple[int, int]], Tally] = {}
        self._rates = RateSums()
        self._waits: list[Waits] = []
        self._spells: deque[Spell] = deque(maxlen=_MOST_SPELLS)
        # By model.
        self._open: dict[str, Spell] = {}
        self._percents: dict[str, int] = {}

    def _place_of(self, at: float, places: int) -> tuple[int, int]:
        """The last hour has as many places as the last day, and as the week."""
        age = self._now - at
        span = HOUR_SECONDS if age <= HOUR_SECONDS else _DAY_SECONDS if age <= _DAY_SECONDS else WEEK_SECONDS
        return span, int(age * places / span)

    def add(self, hour: Hour) -> None:
        for snapshot in hour.snapshots:
            if snapshot.at >= self._since:
                self._keep(_Kept(snapshot.at, snapshot.at, used_mib(snapshot), snapshot))
                self._follow_spells(snapshot)
        while len(self._kept) > self._most and self._places:
            finer, self._kept, self._places = self._kept, [], min(self._places, _FINEST_PLACES) * 4 // 5
            for kept in finer:
                self._keep(kept)
        self._entries += (entry for entry in hour.entries if entry.at >= self._since)
        while len(self._entries) > self._most:
            self._count(self._entries.popleft())
        self._rates.add(hour.rates)
        self._waits += (waits for waits in hour.waits if waits.last_at >= self._since)

    def _keep(self, kept: _Kept) -> None:
        """It is joined to the one before if the two would share a place."""
        last = self._kept[-1] if self._kept else None
        if last and self._place_of(last.start, self._places) == self._place_of(kept.start, self._places):
            fuller = last if last.used_mib >= kept.used_mib else kept
            self._kept[-1] = _Kept(last.start, kept.end, fuller.used_mib, fuller.snapshot)
        else:
            self._kept.append(kept)

    def _count(self, entry: Entry) -> None:
        if entry.kind != DECISION or entry.is_a_loss:
            key = entry.kind, entry.is_a_loss, self._place_of(entry.at, _TALLY_PLACES)
            tally = self._tallies.get(key) or self._tallies.setdefault(key, Tally(0, entry.kind, 0, entry.is_a_loss))
            tally.at, tally.times = entry.at, tally.times + entry.times

    def _follow_spells(self, snapshot: Snapshot) -> None:
        """A holder is blamed only if it was there when the model's share changed. Another one begins a new spell."""
        program = None
        for model, percent in snapshot.on_gpu.items():
            spell, has_changed = self._open.get(model), self._percents.get(model) != percent
            self._percents[model] = percent
            if model in snapshot.helpers or (percent == 100 and not snapshot.is_spilling):
                self._spells += [self._open.pop(model)] if spell else []
                continue
            program = program or _largest_program(snapshot)
            # Programs are blamed before other models, and a desktop not at all.
            held = program if program[0] > _DESKTOP_MIB else _largest_model_beside(model, snapshot)
            held_mib, holder = held if held[0] > _DESKTOP_MIB else (0, "")
            has_another_cause = spell and has_changed and holder != spell.holder
            has_another_order = spell and _has_another_order(spell, snapshot)
            if not spell or has_another_cause or has_another_order or snapshot.at - spell.end > _LONGEST_PAUSE_SECONDS:
                self._spells += [spell] if spell else []
                spell = self._open[model] = Spell(model, snapshot.at, snapshot.at, holder=holder)
                spell.set_aside_for = snapshot.set_aside_for
            spell.end, spell.least_percent = snapshot.at, min(spell.least_percent, percent)
            spell.has_spilled |= snapshot.is_spilling
            # A game takes its time to fill the room that was made for it, and others to leave that.
            if holder != spell.holder and holder and holder == spell.set_aside_for:
                spell.held_mib, spell.holder = held_mib, holder
            is_unnamed_order = snapshot.set_aside_for and spell.set_aside_for not in ("", spell.holder)
            if holder == spell.holder or is_unnamed_order:
                spell.held_mib, spell.holder = max((spell.held_mib, spell.holder), (held_mib, holder))

    def fill_in(self, report: ServerReport) -> ServerReport:
        loaded, latest_at = {model.name for model in report.models}, self._kept[-1].end if self._kept else 0
        for spell in self._open.values():
            spell.goes_on = spell.model in loaded and spell.end == latest_at
        spells = sorted([*self._spells, *self._open.values()], key=lambda spell: spell.end)
        return replace(
            report,
            snapshots=[
                kept.snapshot.model_copy(update={"at": kept.start, "seconds": round(kept.end - kept.start, 1)})
                for kept in self._kept
            ],
            entries=list(self._entries),
            rates=self._rates.as_list(),
            waits=summed_up(self._waits),
            earlier=list(self._tallies.values()),
            spells=spells[-_MOST_SPELLS:],
        )
