"""Plays one request's events: each goes through `step` in the ledger, its records are printed, its effects are done."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from gpu_scaler.core.errors import Symptom, UpstreamError, refusal
from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.holds import LEASE_SECONDS, expire
from gpu_scaler.core.state.ledger import Placement, ServerState
from gpu_scaler.core.state.observation import Observation, Occupant, Request
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.events import (
    IDLE_UNLOAD_SECONDS,
    MEMORY_RETURN_SECONDS,
    AskTenants,
    BringBackPins,
    Defer,
    Effect,
    Event,
    Evict,
    Interrupt,
    Left,
    Outcome,
    Preload,
    Prepare,
    Prepared,
    Refuse,
    Released,
    Renewed,
    Wait,
)
from gpu_scaler.core.steps.measure import probed_load
from gpu_scaler.core.steps.records import Audience, Record, server_concerned
from gpu_scaler.core.steps.step import THE_CARDS, step
from gpu_scaler.faults import failing_open, log
from gpu_scaler.service.machine import Server
from vram_estimator.listing import Load

_PAUSE_STEP_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 0.5
# Two hours, after which a request is taken to have been lost track of.
_MAX_RENEWALS = 720

Tell = Callable[[str], Awaitable[None]]


class Executor:
    def __init__(
        self,
        request: Request,
        server: Server,
        tell: Tell | None = None,
        bring_back_pins: Callable[[Observation], Awaitable[None]] | None = None,
    ) -> None:
        self.request, self.server, self.machine = request, server, server.machine
        # With the observe_only valve, it keeps the ledger and the log, and leaves everything else alone.
        self.acts = not request.valves.observe_only
        self.tell, self._bring_back_pins = tell if self.acts else None, bring_back_pins
        self.observation = Observation(at=0)
        # None while the request goes through as it came.
        self.placement: Placement | None = None
        self.keep_alive: int | None = None
        self._asked_to_leave: frozenset[str] = frozenset()
        self._pause_seconds = 0.0
        self._renewing: asyncio.Task[None] | None = None

    @staticmethod
    def for_the_cards(owner: str, valves: AdminValves, server: Server, model: str = "") -> "Executor":
        """For what no user has asked of a model."""
        return Executor(Request(id=owner, server=server.key, model=model, valves=valves), server)

    @property
    def resident(self) -> Resident | None:
        return self.observation.row_of(self.server.key, self.request.model)

    async def look(self, steady: bool = False, reads: bool = True) -> None:
        seen = await self.machine.look(self.server, self.request.model, steady, reads, self.request.id)
        self.observation = replace(seen, asked_to_leave=self._asked_to_leave)

    async def glance(self) -> None:
        self.observation = await self.machine.glance(self.server, self.request.model)

    async def ask_tenants(self) -> None:
        tenants = await self.server.tenants(self.request.valves)
        survey = await self.machine.tenants.survey(tenants, self.observation.listed_bytes)
        self.observation = replace(self.observation, survey=survey)

    async def view(self) -> ModelView:
        """On a copy of the ledger, for work that is too slow to be done within an update."""
        expire(ledger := await self.machine.ledger(self.server), time.time())
        return ModelView(ledger, self.observation, self.request, time.time())

    @property
    def is_holding(self) -> bool:
        return self._renewing is not None

    def keep_holding(self) -> None:
        """Renews the request's hold until `stop_holding`."""
        self._renewing = self._renewing or self.machine.keep(self._keep_renewing())

    def stop_holding(self) -> None:
        if self._renewing:
            self._renewing.cancel()
        self._renewing = None

    async def _keep_renewing(self) -> None:
        for _ in range(_MAX_RENEWALS):
            await asyncio.sleep(LEASE_SECONDS / 3)
            with failing_open("cannot renew a hold"):
                await self._step(Renewed(self.request))

    def release(self) -> asyncio.Task[None]:
        """In a task of its own, so that Stop cannot cancel it."""

        async def give_back() -> None:
            with failing_open("cannot end a hold"):
                await self.play(Released(self.request))

        self.stop_holding()
        return self.machine.keep(give_back())

    async def _step(self, event: Event) -> Outcome:
        return await self.machine.update(self.server, lambda ledger: step(ledger, self.observation, event, time.time()))

    async def play(self, first: Event) -> list[Record]:
        """The event, and all that follow from its effects. Raises UpstreamError for a refusal or a failed load."""
        records: list[Record] = []
        event: Event | None = first
        self._pause_seconds = 0.0
        while event:
            outcome, played, event = await self._step(event), event, None
            self.placement, self.keep_alive = outcome.placement or self.placement, outcome.keep_alive or self.keep_alive
            for record in outcome.records:
                await self._print(record)
            records += outcome.records
            for effect in outcome.effects if self.acts else ():
                event = await self._perform(effect, played) or event
        return records

    def _server_at(self, key: str) -> Server:
        return self.server if key == self.server.key else self.machine.servers.get(key, self.server)

    async def _print(self, record: Record) -> None:
        server = self._server_at(server_concerned(record, self.server.key))
        server.journal.note(self.request.model, record)
        if record.audience is Audience.NOBODY:
            return
        if record.audience is not Audience.USER:
            level = logging.DEBUG if record.audience is Audience.DEVELOPER else logging.INFO
            log.log(level, "GPU Scaler: %s on %s: %s", self.request.model or THE_CARDS, server.key, record)
        elif self.tell:
            await self.tell(str(record))

    async def _perform(self, effect: Effect, played: Event) -> Event | None:
        """Returns the event that follows, if any."""
        match effect:
            case Wait():
                await asyncio.sleep(self._pause_seconds)
                self._pause_seconds = min(_LONGEST_PAUSE_SECONDS, self._pause_seconds + _PAUSE_STEP_SECONDS)
                await self.look()
                return effect.then or played
            case AskTenants():
                await self.ask_tenants()
                return played
            case Evict():
                await self.evict(effect.occupant, effect.unload_seconds)
                return played if effect.decides_again else None
            case Interrupt():
                self.machine.queue.make_way(effect.request_ids, effect.job_seconds)
            case Defer():
                raise UpstreamError(refusal(effect.what, 503, Symptom.DEFERRED))
            case Prepare():
                return await self._prepare(effect)
            case Preload():
                embeds = self.observation.model.embeds
                await self.server.client.load(self.request.model, effect.options, effect.keep_alive, embeds)
                if effect.then:
                    await self.look()
                return effect.then
            case BringBackPins() if self._bring_back_pins:
                await self._bring_back_pins(self.observation)
            case Refuse():
                raise UpstreamError(refusal(effect.reason, 503))
        return None

    async def _unload(self, model: Occupant, seconds: float) -> int | None:
        """What that frees. None if it is still there after this long."""
        state = (await self.machine.ledger(self.server)).servers.get(model.tenant) or ServerState()
        seconds += max(0.0, MEMORY_RETURN_SECONDS - max(0.0, time.time() - state.unloaded_at))
        return model.least_bytes if await self._server_at(model.tenant).unload(model.model, seconds) else None

    async def evict(self, occupant: Occupant, unload_seconds: float = IDLE_UNLOAD_SECONDS) -> None:
        started_at = time.time()
        if occupant.row:
            freed_bytes = await self._unload(occupant, unload_seconds)
        else:
            # A router does unload the model that it is told to, and only a chat can do without the memory.
            patience_seconds = unload_seconds if self.request.model and not occupant.model else None
            look = partial(self.machine.look, self.server)
            freed_bytes = await self.machine.tenants.have_let_go(occupant, look, patience_seconds)
        self._asked_to_leave |= {occupant.key}
        await self.look(steady=True)
        if not occupant.row:
            await self.ask_tenants()
        if freed_bytes is not None:
            # One that was busy says nothing of how long an unload takes.
            seconds = 0 if occupant.is_busy else time.time() - started_at
            await self._step(Left(self.request, occupant, freed_bytes, seconds))

    async def _prepare(self, effect: Prepare) -> Prepared:
        if row := self.resident:
            itself = Occupant(tenant=self.server.key, model=row.name, label=row.name, row=row)
            if await self._unload(itself, effect.unload_seconds) is not None:
                await self._step(Left(self.request, itself, 0))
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
