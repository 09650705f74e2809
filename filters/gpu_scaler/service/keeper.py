"""The keeper: a background task for each server that sends idle models away for another program, and back."""

import asyncio
import contextlib
import hashlib
import os
import socket
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from gpu_scaler.background import in_the_background
from gpu_scaler.core.events import Watched
from gpu_scaler.core.observation import Observation
from gpu_scaler.core.records import Leads
from gpu_scaler.core.state import ServerState
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.faults import failing_open
from gpu_scaler.policy.growth import is_filling_up
from gpu_scaler.service.executor import for_the_cards
from gpu_scaler.service.server import Server
from gpu_scaler.store import Store
from gpu_scaler.transitions.claims import is_loading
from gpu_scaler.transitions.sharing import has_work_ahead
from vram_estimator.units import MIB

# The same for every version of the function in one process, so that an update keeps the lead.
WORKER_NAME = hashlib.sha256(f"{socket.gethostname()} {os.getpid()}".encode()).hexdigest()[:12]
_READ_SECONDS = 0.25
_ROUND_SECONDS = 3
# With no model on the GPU, it only looks for one that another client has loaded. A request wakes it sooner.
_DOZE_SECONDS = 30
_MAX_SAMPLES = 240
# Such a move may be a model's, which voids the readings up to the look that finds it. So that look comes soon.
_MOVE_BYTES = 128 * MIB


@dataclass(frozen=True)
class Deployment:
    valves: AdminValves
    servers: list[Server]


# None once the function is switched off or deleted.
LookUp = Callable[[], Awaitable[Deployment | None]]
BringBack = Callable[[AdminValves, Server, str], Awaitable[None]]


class _Keeper:
    def __init__(self, key: str, store: Store, look_up: LookUp, bring_back: BringBack) -> None:
        self._key, self._store, self._look_up, self._bring_back = key, store, look_up, bring_back
        self._woken, self._awake_until = asyncio.Event(), 0.0
        # By the card's place in a reading.
        self._free_lately: dict[int, deque[tuple[float, int]]] = defaultdict(lambda: deque(maxlen=_MAX_SAMPLES))
        self._models: set[tuple[str, int]] = set()
        self._has_work_ahead = False
        self._blind_seconds = 0.0

    def wake(self) -> None:
        """For a while, since a request that has only just come shows neither in the state nor on the card."""
        self._awake_until = time.monotonic() + _DOZE_SECONDS
        self._woken.set()

    async def run(self) -> None:
        while True:
            with failing_open(f"the keeper of {self._key} failed"):
                deployment = await self._look_up()
                server = (
                    next((each for each in deployment.servers if each.key == self._key), None) if deployment else None
                )
                if not (deployment and deployment.valves.share_gpu and server and server.sampler):
                    return
                await self._round(deployment.valves, server)
                continue
            await asyncio.sleep(self._next_blind_pause())

    async def _round(self, valves: AdminValves, server: Server) -> None:
        self._woken.clear()
        executor = for_the_cards(WORKER_NAME, valves, server, self._store)
        await executor.look()
        if not executor.observation.reading:
            return await self._doze(self._next_blind_pause())
        self._note_models(executor.observation)
        if not (self._models or self._has_work_ahead or time.monotonic() < self._awake_until):
            self._blind_seconds = 0
            return await self._doze(_DOZE_SECONDS)
        records = await executor.play(Watched(executor.request, tuple(map(tuple, self._free_lately.values()))))
        self._blind_seconds = 0
        state = await self._store.read(server.state_key, ServerState)
        self._has_work_ahead = has_work_ahead(state, time.time())
        if not (leads := next((record for record in reversed(records) if isinstance(record, Leads)), None)):
            return await asyncio.sleep(_ROUND_SECONDS)
        if leads.due_back and executor.acts:
            return await self._bring_back(valves, server, leads.due_back)
        await self._watch(server, expects_a_model=is_loading(state) or time.monotonic() < self._awake_until)

    def _note_models(self, observation: Observation) -> None:
        """Readings from before a model came or went say nothing about other programs."""
        models = {(row.name, row.vram_bytes) for row in observation.residents if row.vram_bytes}
        if models != self._models:
            self._models = models
            self._free_lately.clear()

    def _next_blind_pause(self) -> float:
        """A look is likeliest to fail on a busy machine, such as when a game starts, so the first pauses are short."""
        self._blind_seconds = min(_DOZE_SECONDS, 2 * self._blind_seconds or _READ_SECONDS)
        return self._blind_seconds

    async def _doze(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._woken.wait(), seconds)
            await asyncio.sleep(_READ_SECONDS)

    async def _watch(self, server: Server, expects_a_model: bool) -> None:
        """Reads the cards until it is time for a full look, or there is a sign that they are filling up."""
        # A model that is on its way has to be watched from the moment that it is there.
        until = time.monotonic() + (1 if expects_a_model and not self._models else _ROUND_SECONDS)
        while server.sampler and time.monotonic() < until:
            await asyncio.sleep(_READ_SECONDS)
            for number, card in enumerate(await server.sampler.read() or ()):
                samples = self._free_lately[number]
                if samples and abs(card.free_bytes - samples[-1][1]) >= _MOVE_BYTES:
                    until = min(until, time.monotonic() + 2 * _READ_SECONDS)
                samples.append((time.time(), card.free_bytes))
            if self._models and any(map(is_filling_up, self._free_lately.values())):
                return


class Keepers:
    """Of all servers, in this worker."""

    def __init__(self, store: Store, look_up: LookUp | None, bring_back: BringBack) -> None:
        self._store, self._look_up, self._bring_back = store, look_up, bring_back
        self._running: dict[str, tuple[_Keeper, asyncio.Task[None]]] = {}

    def wake(self, valves: AdminValves, server: Server) -> None:
        if not (self._look_up and valves.share_gpu and server.sampler):
            return
        if server.key not in self._running or self._running[server.key][1].done():
            keeper = _Keeper(server.key, self._store, self._look_up, self._bring_back)
            self._running[server.key] = keeper, in_the_background(keeper.run())
        self._running[server.key][0].wake()

    def stop(self) -> None:
        self._look_up = None
        for _, task in self._running.values():
            task.cancel()
