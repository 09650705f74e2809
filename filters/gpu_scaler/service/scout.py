"""The scout looks at all servers in the background, so that a request has to look only at the one that it goes to."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict, deque
from dataclasses import replace

from gpu_scaler.background import in_the_background
from gpu_scaler.core.forecast import ServerSummary
from gpu_scaler.core.observation import Observation
from gpu_scaler.core.state import ServerState
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.faults import failing_open
from gpu_scaler.service.keeper import LookUp
from gpu_scaler.service.server import Server
from gpu_scaler.store import Store
from gpu_scaler.transitions.cards import Cards
from gpu_scaler.transitions.prospects import summary_of

_ROUND_SECONDS_AT_LEAST, _SERVERS_PER_SECOND = 2, 5
# After this long with no request, it slows down.
_BUSY_SECONDS, _QUIET_ROUND_SECONDS = 900, 15
# The first request waits this long at most to hear from the servers.
_FIRST_ROUND_SECONDS = 0.3
# After it has found nothing to do, such as with a single server.
_START_AGAIN_SECONDS = 10
_UNSEEN = ServerSummary()


class Scout:
    def __init__(self, store: Store, look_up: LookUp | None) -> None:
        self._store, self._look_up = store, look_up
        self._summaries: dict[str, ServerSummary] = {}
        # By server, (time, room), both rising: all that the least room of any stretch needs.
        self._least_rooms: dict[str, deque[tuple[float, int]]] = defaultdict(deque)
        self._listing_since: dict[str, float] = {}
        self._looks: dict[str, asyncio.Task[None]] = {}
        self._task: asyncio.Task[None] | None = None
        self._has_been_round = asyncio.Event()
        self._wanted_at = self._started_at = -math.inf

    def summary(self, key: str) -> ServerSummary:
        return self._summaries.get(key, _UNSEEN)

    @property
    def has_seen_several(self) -> bool:
        return len(self._summaries) > 1

    def listing_since(self, key: str) -> float | None:
        """When it was first seen to list its models after its last silence. None if it has not been."""
        return self._listing_since.get(key)

    def wake(self, is_needed: bool = False) -> None:
        self._wanted_at = now = time.monotonic()
        is_idle = not self._task or self._task.done()
        if self._look_up and is_idle and (is_needed or now - self._started_at > _START_AGAIN_SECONDS):
            self._started_at, self._has_been_round = now, asyncio.Event()
            self._task = in_the_background(self._run(self._look_up))

    async def first_round(self) -> None:
        self.wake(is_needed=True)
        if self._task and not self._has_been_round.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_been_round.wait(), 2 * _FIRST_ROUND_SECONDS)

    async def _run(self, look_up: LookUp) -> None:
        with failing_open("cannot look at the servers"):
            while (found := await look_up()) and found.valves.route_requests and len(found.servers) > 1:
                self._looks = {server.key: self._looking_at(found.valves, server) for server in found.servers}
                await asyncio.wait(self._looks.values(), timeout=_FIRST_ROUND_SECONDS)
                self._has_been_round.set()
                is_quiet = time.monotonic() - self._wanted_at > _BUSY_SECONDS
                least_seconds = _QUIET_ROUND_SECONDS if is_quiet else _ROUND_SECONDS_AT_LEAST
                await asyncio.sleep(max(least_seconds, len(found.servers) / _SERVERS_PER_SECOND))
        self._has_been_round.set()
        self._summaries.clear()

    def _looking_at(self, valves: AdminValves, server: Server) -> asyncio.Task[None]:
        """Each has a task of its own, so that one that sleeps holds up no other."""
        earlier = self._looks.get(server.key)
        return earlier if earlier and not earlier.done() else asyncio.create_task(self._look(valves, server))

    async def _look(self, valves: AdminValves, server: Server) -> None:
        with failing_open(f"cannot look at {server.key}"):
            observation = await server.look("")
            if observation.listed:
                self.note(valves, server, observation, await self._store.read(server.state_key, ServerState))
                self._listing_since.setdefault(server.key, observation.at)
            elif await server.client.answers():
                # It may want a user's own session, so what requests have seen there is all that is known.
                self._summaries[server.key] = replace(self.summary(server.key), seen_at=observation.at, answers=True)
            else:
                self.note_silence(server.key, observation.at)

    def note(self, valves: AdminValves, server: Server, observation: Observation, state: ServerState) -> ServerSummary:
        summary = summary_of(Cards(state, observation, valves, time.time()))
        if summary.room_bytes is not None:
            rooms = self._least_rooms[server.key]
            while rooms and rooms[-1][1] >= summary.room_bytes:
                rooms.pop()
            rooms.append((observation.at, summary.room_bytes))
            while abs(observation.at - rooms[0][0]) > valves.cooldown_seconds:
                rooms.popleft()
            summary = replace(summary, lasting_room_bytes=rooms[0][1])
        self._summaries[server.key] = summary
        return summary

    def note_silence(self, key: str, asked_at: float) -> None:
        """It may have come back while this question was waiting."""
        if not (known := self.summary(key)).seen_at > asked_at:
            self._summaries[key] = ServerSummary(seen_at=asked_at, answers=False, paces=known.paces)
            self._least_rooms.pop(key, None)
            self._listing_since.pop(key, None)

    def note_end(self, key: str, request: str) -> None:
        if request in (known := self.summary(key)).requests:
            self._summaries[key] = replace(known, requests=known.requests - {request})

    def stop(self) -> None:
        self._look_up = None
        for task in filter(None, [self._task, *self._looks.values()]):
            task.cancel()
