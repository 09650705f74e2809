"""Plays one request's events: each goes through `step` in the store, its records are printed, its effects are done."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gpu_scaler.core.cards import Reading
from gpu_scaler.core.effects import (
    IDLE_UNLOAD_SECONDS,
    BringBackPins,
    Effect,
    Evict,
    Preload,
    Prepare,
    Refuse,
    Sample,
    Wait,
)
from gpu_scaler.core.errors import Failure, FailureKind, UpstreamError
from gpu_scaler.core.events import Event, Prepared, Renewed, Tick, Unloaded
from gpu_scaler.core.observation import Observation
from gpu_scaler.core.outcome import Outcome
from gpu_scaler.core.records import Audience, Record
from gpu_scaler.core.request import Request
from gpu_scaler.core.state import Placement, ServerState
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.faults import log
from gpu_scaler.service.farewell import Farewell
from gpu_scaler.service.lease import Lease
from gpu_scaler.service.outgoing import placed_payload
from gpu_scaler.service.server import Server
from gpu_scaler.store import Store
from gpu_scaler.transitions.measurement import probed_load
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.step import THE_CARDS, step
from vram_estimator.listing import Load

# After an unload, Ollama waits up to this long to see the memory come back, and unloads nothing else meanwhile.
_MEMORY_RETURN_SECONDS = 5.0
_PAUSE_STEP_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 0.5

Tell = Callable[[str], Awaitable[None]]


async def _step_in(store: Store, state_key: str, observation: Observation, event: Event) -> Outcome:
    return await store.update(state_key, ServerState, lambda state: step(state, observation, event, time.time()))


async def _tick(store: Store, state_key: str, reading: Reading) -> None:
    await _step_in(store, state_key, Observation(at=time.time(), listed=False, reading=reading), Tick())


class Executor:
    # Whether anything is done about the decisions.
    acts = True

    def __init__(
        self,
        request: Request,
        server: Server,
        store: Store,
        tell: Tell | None = None,
        bring_back_pins: Callable[[Observation], Awaitable[None]] | None = None,
        farewell: Farewell | None = None,
    ) -> None:
        self.request, self.server, self._store, self._farewell = request, server, store, farewell
        self.tell, self._bring_back_pins = tell if self.acts else None, bring_back_pins
        self.observation = Observation(at=0, listed=False)
        # None while the request goes through as it came.
        self.placement: Placement | None = None
        self.lease = Lease(partial(_step_in, store, server.state_key, self.observation, Renewed(request.id)))
        self._evicted: frozenset[str] = frozenset()
        self._pause_seconds = 0.0

    async def look(self, steady: bool = False) -> None:
        self.observation = replace(await self.server.look(self.request.model, steady), stayed=self._evicted)

    async def glance(self) -> None:
        self.observation = await self.server.glance(self.request.model)

    async def view(self) -> ModelView:
        """On a copy of the state, for work that is too slow to be done within an update."""
        state = await self._store.read(self.server.state_key, ServerState)
        return ModelView(state, self.observation, self.request, time.time())

    def outgoing(self, payload: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self.placement:
            return payload
        return placed_payload(payload, self.request, self.placement, self.observation, time.time())

    async def play(self, first: Event) -> list[Record]:
        """The event, and all that follow from its effects. Raises UpstreamError for a refusal or a failed load."""
        records: list[Record] = []
        event: Event | None = first
        self._pause_seconds = 0.0
        while event:
            outcome = await _step_in(self._store, self.server.state_key, self.observation, event)
            self.placement, event = outcome.placement or self.placement, None
            for record in outcome.records:
                await self._print(record)
            records += outcome.records
            for effect in outcome.effects:
                event = await self._perform(effect) or event
        return records

    async def _print(self, record: Record) -> None:
        self.server.journal.note(self.request.model, record)
        if record.audience is Audience.NOBODY:
            return
        if record.audience is not Audience.USER:
            level = logging.DEBUG if record.audience is Audience.DEVELOPER else logging.INFO
            log.log(level, "GPU Scaler: %s on %s: %s", self.request.model or THE_CARDS, self.server.key, record)
        elif self.tell:
            await self.tell(str(record))

    async def _perform(self, effect: Effect) -> Event | None:
        """Returns the event that follows, if any."""
        match effect:
            case Wait():
                await self._pause()
                return effect.then
            case Evict():
                await self._evict(effect.model)
                return effect.then
            case Prepare():
                return await self._prepare(effect)
            case Preload():
                await self._preload(effect)
                return effect.then
            case BringBackPins() if self._bring_back_pins:
                await self._bring_back_pins(self.observation)
            case Sample():
                self._watch(effect.seconds)
            case Refuse():
                raise UpstreamError(Failure(FailureKind.UNRELATED, effect.reason, 503))
        return None

    def _watch(self, seconds: float) -> None:
        if self._farewell:
            self._farewell.watch(self.server, seconds)
        if sampler := self.server.sampler:
            tick = partial(_tick, self._store, self.server.state_key)
            sampler.keep_sampling(seconds, self.request.valves.cooldown_seconds, self.server.key, tick)

    async def _pause(self) -> None:
        await asyncio.sleep(self._pause_seconds)
        self._pause_seconds = min(_LONGEST_PAUSE_SECONDS, self._pause_seconds + _PAUSE_STEP_SECONDS)
        await self.look()

    async def _unload(self, name: str, seconds: float) -> None:
        state = await self._store.read(self.server.state_key, ServerState)
        since_last_unload = max(0.0, time.time() - state.unloaded_at)
        if await self.server.unload(name, seconds + max(0.0, _MEMORY_RETURN_SECONDS - since_last_unload)):
            await _step_in(self._store, self.server.state_key, self.observation, Unloaded())

    async def _evict(self, name: str) -> None:
        await self._unload(name, IDLE_UNLOAD_SECONDS)
        self._evicted |= {name}
        await self.look(steady=True)

    async def _preload(self, effect: Preload) -> None:
        await self.server.client.load(self.request.model, effect.options, effect.keep_alive, effect.embeds)
        if effect.then:
            await self.look()

    async def _prepare(self, effect: Prepare) -> Prepared:
        if resident := self.observation.row_of(self.request.model):
            await self._unload(resident.name, effect.unload_seconds)
        if effect.placement.num_gpu:
            await self.look(steady=True)
        return Prepared(self.request, effect.placement, await self._probe(effect) if effect.probes else None)

    async def _probe(self, effect: Prepare) -> Load | None:
        placement, embeds = effect.placement, self.observation.model.embeds
        try:
            await self.server.client.load(self.request.model, placement.load_options | {"num_gpu": -1}, embeds=embeds)
        except UpstreamError as error:
            if not (effect.probe_may_fail and error.failure.may_be_gpu_memory):
                raise
            # It tried more than fits, for which all layers stand.
            return Load(placement.total_layers, 0)
        await self.look()
        return await asyncio.to_thread(probed_load, await self.view(), placement)


class Observer(Executor):
    """For the observe_only valve. It keeps the state and the log, and leaves Ollama and the request alone."""

    acts = False

    def outgoing(self, payload: Mapping[str, Any]) -> Mapping[str, Any]:
        return payload

    async def _perform(self, effect: Effect) -> Event | None:
        return await super()._perform(effect) if isinstance(effect, Sample) else None


def for_the_cards(owner: str, valves: AdminValves, server: Server, store: Store) -> Executor:
    """For events that concern no one model."""
    request = Request(id=owner, model="", valves=valves)
    return executor_kind(request)(request, server, store)


def executor_kind(request: Request) -> type[Executor]:
    return Observer if request.valves.observe_only else Executor
