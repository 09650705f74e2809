"""Finding the server for one request. It goes by what the watcher has seen, and then looks at its choice itself."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from gpu_scaler.core.planner.forecast import (
    Candidate,
    Choice,
    RequestNeeds,
    ServerSummary,
    for_this_request,
    share_in,
    summary_of,
)
from gpu_scaler.core.planner.route import book, hand_in, model_on, note_queueing, rest
from gpu_scaler.core.state.ledger import FleetState, HomeState
from gpu_scaler.core.state.observation import Observation, Request, Role
from gpu_scaler.core.state.view import MachineView, ModelView
from gpu_scaler.service.deferring import forecast_from
from gpu_scaler.service.machine import Server
from gpu_scaler.store import Store

_FLEET_KEY = "fleet"
_MOST_LOOKS = 3
# If a look takes longer than the first, a server has the second to show that it is there at all.
_USUAL_LOOK_SECONDS, _SIGN_OF_LIFE_SECONDS = 0.3, 1.0


# The first request waits this long at most to hear from the servers.
_FIRST_LOOK_SECONDS = 0.6


class Summaries:
    """Every server as it was last seen, so that a request has to look only at the one that it goes to."""

    def __init__(self) -> None:
        self._summaries: dict[str, ServerSummary] = {}
        self._listing_since: dict[str, float] = {}
        self._waited_for: set[str] = set()

    def summary(self, key: str) -> ServerSummary:
        return self._summaries.get(key) or ServerSummary()

    @property
    def has_seen_several(self) -> bool:
        return len(self._summaries) > 1

    @property
    def has_any_model(self) -> bool:
        """On a GPU, or on its way there."""
        summaries = self._summaries.values()
        return any(each.requests or any(copy.share for copy in each.loaded.values()) for each in summaries)

    def has_loaded(self, model: str, but_for: str) -> bool:
        """Whether any other server than that has the model on its GPU."""
        copies = (summary.loaded.get(model) for key, summary in self._summaries.items() if key != but_for)
        return any(copy and copy.share == 1 for copy in copies)

    def listing_since(self, key: str) -> float | None:
        """When it was first seen to list its models after its last silence. None if it has not been."""
        return self._listing_since.get(key)

    def keep_only(self, keys: Collection[str]) -> None:
        self._summaries = {key: summary for key, summary in self._summaries.items() if key in keys}

    async def wait_for(self, keys: Collection[str]) -> None:
        """Once for each server."""
        deadline, new = time.monotonic() + _FIRST_LOOK_SECONDS, set(keys) - self._waited_for
        while new - self._summaries.keys() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self._waited_for |= new

    def note(self, view: MachineView) -> ServerSummary:
        return self.keep(view.request.server, summary_of(view))

    def keep(self, key: str, summary: ServerSummary) -> ServerSummary:
        self._summaries[key] = summary
        self._listing_since.setdefault(key, summary.seen_at)
        return summary

    def note_answer(self, key: str, asked_at: float) -> None:
        """It lists nothing, and may want a user's own session. What requests have seen there is all that is known."""
        self._summaries[key] = replace(self.summary(key), seen_at=asked_at, answers=True)

    def note_silence(self, key: str, asked_at: float) -> None:
        """It may have come back while this question was waiting."""
        if not (known := self.summary(key)).seen_at > asked_at:
            self._summaries[key] = ServerSummary(seen_at=asked_at, answers=False, paces=known.paces)
            self._listing_since.pop(key, None)

    def note_end(self, key: str, request: str) -> None:
        if request in (known := self.summary(key)).requests:
            self._summaries[key] = replace(known, requests=known.requests - {request})


@dataclass(frozen=True)
class Fleet:
    """The servers that the host itself might send a request to."""

    # The host's name for the model.
    model: str
    # By server, its name there. They are in the host's order.
    names: Mapping[str, str]
    # The server, with its own connection's key and headers.
    server_for: Callable[[str], Awaitable[Server]]
    # Has the request's further attempts sent to that server.
    turn_to: Callable[[str], None]
    # Those that were off when the host last listed the models. They may have this one, and are for a failure only.
    standby: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Destination:
    server: Server
    observation: Observation
    choice: Choice


class Router:
    def __init__(self, fleet: Fleet, request: Request, summaries: Summaries, store: Store, prompt_tokens: int) -> None:
        self._fleet, self._request, self._summaries, self._store = fleet, request, summaries, store
        self._home_key = f"home {request.conversation} {fleet.model}"
        is_chat = request.role in (Role.CHAT, Role.LEADING_TASK)
        self._needs = RequestNeeds(
            model=fleet.model, is_chat=is_chat, prompt_tokens=prompt_tokens, slots=request.valves.parallel_slots
        )
        self._looked_at: dict[str, tuple[Server, Observation, ServerSummary]] = {}
        self._ruled_out: set[str] = set()
        self._has_failed = False

    @property
    def home(self) -> str:
        return self._needs.home

    async def first_choice(self) -> Destination | None:
        await self._summaries.wait_for(self._fleet.names)
        home = (await self._store.read(self._home_key, HomeState)).server
        self._needs = replace(self._needs, home=home if home in self._fleet.names else "")
        if self.home and self._summaries.summary(home).answers:
            await self._look_at(home)
        return await self._best()

    async def next_choice(self, failed: str, weights: str | None) -> Destination | None:
        """Any server but those that have failed. With `weights`, it has to have that very model."""
        if weights == "":
            return None
        self._ruled_out.add(failed)
        self._looked_at.clear()
        self._has_failed = True
        self._needs = replace(self._needs, home=failed)
        if destination := await self._best(weights):
            return destination
        # A server may have come back since it was last looked at.
        silent = (key for key in self._fleet.names.keys() - self._ruled_out if not self._summary_of(key).answers)
        await asyncio.gather(*(self._look_at(key, weights) for key in silent))
        return await self._best(weights)

    def has_another(self, key: str) -> bool:
        """Whether any other server was answering when it was last looked at."""
        others = self._fleet.names.keys() - self._ruled_out - {key}
        return any(self._summaries.summary(other).answers for other in others)

    async def _best(self, weights: str | None = None) -> Destination | None:
        while choice := await self._store.update(_FLEET_KEY, FleetState, self._book):
            if choice.key in self._looked_at:
                return Destination(*self._looked_at[choice.key][:2], choice)
            await self._look_at(choice.key, weights)
        return None

    def _summary_of(self, key: str) -> ServerSummary:
        return self._looked_at[key][2] if key in self._looked_at else self._summaries.summary(key)

    def _book(self, fleet: FleetState) -> Choice | None:
        request, names, looked_at = self._request, self._fleet.names, self._looked_at
        ranks = request.valves.typed.server_ranks
        left_out = self._ruled_out if self._has_failed else self._ruled_out | self._fleet.standby
        keys = (key for key in (names if len(looked_at) < _MOST_LOOKS else looked_at) if key not in left_out)
        candidates = [Candidate(key, names[key], self._summary_of(key), rank=ranks.get(key)) for key in keys]
        is_chat, now = request.role is Role.CHAT, time.time()
        choice = book(fleet, request.id, is_chat, self._needs, candidates, now)
        if is_chat and choice and choice.key in looked_at:
            note_queueing(fleet, self._fleet.model, choice, now)
        return choice

    async def _look_at(self, key: str, weights: str | None = None) -> None:
        server, request = (
            await self._fleet.server_for(key),
            replace(self._request, server=key, model=self._fleet.names[key]),
        )
        observation = await self._look_unless_gone(server, request.model)
        if weights and observation and not (observation.model.digest or observation.model.missing):
            # The first description of a model can take longer than a look waits.
            observation = await self._look_unless_gone(server, request.model)
        has_other_weights = observation and weights and observation.model.digest != weights
        if not observation or observation.model.missing or has_other_weights:
            self._ruled_out.add(key)
            return
        if given := await forecast_from(server, request, self._needs):
            summary, self._needs = self._summaries.keep(key, given.summary), given.needs
        else:
            view = ModelView(await server.machine.ledger(server), observation, request, time.time())
            summary, self._needs = for_this_request(view, self._summaries.note(view), self._needs)
        self._looked_at[key] = server, observation, summary

    async def _look_unless_gone(self, server: Server, model: str) -> Observation | None:
        asked_at, looking = time.time(), asyncio.create_task(server.machine.look(server, model))
        try:
            await asyncio.wait([looking], timeout=_USUAL_LOOK_SECONDS)
            if (looking.done() and server.key in looking.result().listings) or await server.client.answers(
                _SIGN_OF_LIFE_SECONDS
            ):
                return await looking
        finally:
            looking.cancel()
        await self.note_gone(server.key, asked_at)
        return None

    async def share_on(self, key: str) -> float | None:
        """What a fresh load would get there. None with no reading."""
        await self._look_at(key)
        room_bytes = self._looked_at[key][2].room_bytes if key in self._looked_at else None
        return None if room_bytes is None else share_in(self._needs, room_bytes)

    async def note_gone(self, key: str, asked_at: float) -> None:
        self._summaries.note_silence(key, asked_at)
        await self._rest(key, 0)

    async def rest_model(self, key: str, seconds: float) -> None:
        """That it failed with this model says nothing of its others."""
        await self._rest(model_on(key, self._fleet.names[key]), seconds)

    async def _rest(self, what: str, seconds: float) -> None:
        await self._store.update(_FLEET_KEY, FleetState, lambda fleet: rest(fleet, what, seconds, time.time()))

    async def settle_on(self, key: str) -> None:
        def change(stored: HomeState) -> None:
            stored.server = key

        if self._needs.is_chat and key != self.home:
            await self._store.update(self._home_key, HomeState, change)

    async def end(self, key: str) -> None:
        self._summaries.note_end(key, self._request.id)
        await self.hand_in_ticket()

    async def hand_in_ticket(self) -> None:
        await self._store.update(_FLEET_KEY, FleetState, partial(hand_in, request=self._request.id))
