"""What is going on just now, for the live page.

Reading a card keeps a laptop's GPU awake. So it is read when the page opens and while something is at work on it, and
otherwise the last reading stands.
"""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gpu_scaler.core.queue.lanes import Stage
from gpu_scaler.core.settings.priorities import Priority
from gpu_scaler.core.state.history import CardUse
from gpu_scaler.core.state.holds import BY_HAND, OF_A_PROGRAM, holds_of
from gpu_scaler.core.state.ledger import Hold
from gpu_scaler.core.steps.preempt import promise_in_words
from gpu_scaler.serve.station import Station
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.queue import Place

# All tabs share a look that is this fresh.
_FRESH_SECONDS = 0.25
# Memory comes back a little after its holder has gone.
_SETTLING_SECONDS = 4


@dataclass(frozen=True)
class Work:
    """The requests of one client for one model that are all answered, or all wait."""

    client: str
    is_a_persons: bool
    model: str
    requests: int
    seconds: float
    # Empty if they are being answered.
    awaited: str


@dataclass(frozen=True)
class Present:
    is_ollama_up: bool
    # Each with its name. With no sensor there is one, with no name.
    cards: Sequence[tuple[str, CardUse]]
    # When the cards were last read, if they are left alone now.
    resting_since: float | None
    # By loaded model, the percentage of it that is on the GPU.
    models: Mapping[str, int]
    release: Hold | None
    promises: Sequence[str]
    work: Sequence[Work]


def _awaited_by(place: Place) -> str:
    turn = place.turn
    if turn.stage is Stage.SENT and turn.is_loading and turn.spoke_at is None:
        return "its model to load"
    if turn.stage is Stage.PLANNED:
        return "room on the GPU"
    return "" if turn.stage is Stage.SENT and turn.started_at else place.awaited


def _work_in(places: Sequence[Place]) -> list[Work]:
    """A client's requests keep their order, so those behind wait for what the first does."""
    groups: dict[tuple[str, bool, str, bool], Work] = {}
    for place in places:
        turn, awaited = place.turn, _awaited_by(place)
        who = turn.caller.label, turn.priority is Priority.PERSON, turn.lane.model[1]
        seconds = time.monotonic() - (turn.waits_since if awaited else turn.started_at or 0)
        first = groups.get(key := (*who, bool(awaited))) or Work(*who, 0, seconds, awaited)
        groups[key] = replace(first, requests=first.requests + 1)
    return sorted(groups.values(), key=lambda work: not work.is_a_persons)


class Lookout:
    def __init__(self, station: Station) -> None:
        self._station, self._one_at_a_time = station, asyncio.Lock()
        self._latest: Present | None = None
        self._cards: Sequence[tuple[str, CardUse]] = ()
        self._looked_at = self._busy_at = self._read_at = -math.inf

    async def present(self, wakes_the_cards: bool = False) -> Present:
        async with self._one_at_a_time:
            if wakes_the_cards or not self._latest or time.monotonic() - self._looked_at > _FRESH_SECONDS:
                self._latest, self._looked_at = await self._look(wakes_the_cards), time.monotonic()
            return self._latest

    async def _is_busy(self, executor: Executor, holds: Mapping[str, Hold]) -> bool:
        machine = executor.machine
        is_for_a_program = any(hold.size_bytes for owner, hold in holds.items() if owner != BY_HAND)
        has_a_game = any(name in card.programs_mib for _, card in self._cards for name in self._station.running_games)
        if executor.observation.listed_bytes or machine.queue.places or is_for_a_program or has_a_game:
            return True
        tenants = [each for each in await executor.server.tenants(executor.request.valves) if each.has_a_queue]
        return any(await asyncio.gather(*(machine.tenants.ask(each, partial(each.is_working, "")) for each in tenants)))

    async def _read(self, executor: Executor) -> None:
        server, sampler = executor.server, executor.machine.sampler
        await executor.look()
        if not (seen := executor.observation).listings:
            reading = await sampler.read() if sampler and executor.machine.trusts_its_sensor else None
            seen = replace(seen, listings={server.key: []}, reading=reading)
        # During a load there is no telling whose the memory is, so the cards stay as they were.
        if snapshot := await self._station.runtime.snapshot(executor.request.valves, server, seen):
            names = {card.index: card.name for card in seen.reading or ()}
            self._cards, self._read_at = [(names.get(card.index, ""), card) for card in snapshot.cards], seen.at

    async def _look(self, wakes_the_cards: bool) -> Present:
        executor = Executor.for_the_cards("", self._station.valves, server := self._station.server())
        await executor.look(reads=False)
        view = await executor.view()
        holds, rows = holds_of(view.ledger, *OF_A_PROGRAM), executor.observation.listings.get(server.key)
        if await self._is_busy(executor, holds):
            self._busy_at = time.monotonic()
        is_awake = time.monotonic() - self._busy_at < _SETTLING_SECONDS
        # A tab that was hidden has missed the end of what it last showed.
        was_cut_short = self._latest is not None and self._latest.resting_since is None
        if is_awake or wakes_the_cards or was_cut_short or not self._cards:
            await self._read(executor)
        return Present(
            is_ollama_up=rows is not None,
            cards=self._cards,
            resting_since=None if is_awake or not self._cards else self._read_at,
            models={row.name: int(100 * view.server.share_on_the_gpu(row)) for row in rows or ()},
            release=holds.get(BY_HAND),
            promises=[promise_in_words(hold) for owner, hold in holds.items() if hold.size_bytes and owner != BY_HAND],
            work=_work_in(list(server.machine.queue.places.values())),
        )
