"""The watcher looks at every machine between requests, in a task for each. Of all workers, one leads and acts.

It lists the models every 2 s. It reads the cards only while something is on them or waits for a place there, since a
laptop's GPU cannot sleep while it is being read.
"""

import asyncio
import hashlib
import math
import os
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from gpu_scaler.background import in_the_background
from gpu_scaler.core.memory.cards import Reading
from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.memory.series import CALM_RANGE_BYTES, LEAST_MOVE_BYTES, STEADY_SECONDS
from gpu_scaler.core.planner.forecast import RequestNeeds
from gpu_scaler.core.settings.typed_values import LOCAL
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.holds import LOADING, OF_A_PROGRAM, OF_A_REQUEST, expire, holds_of
from gpu_scaler.core.state.ledger import Hold, HoldKind
from gpu_scaler.core.state.observation import Observation
from gpu_scaler.core.state.view import MachineView
from gpu_scaler.core.steps.events import Watched
from gpu_scaler.core.steps.preempt import WATCH_OWNER, interruptions
from gpu_scaler.core.steps.records import DueBack, NoLongerPinned, Record
from gpu_scaler.core.steps.returns import return_owner
from gpu_scaler.faults import failing_open, forget_faults
from gpu_scaler.service.controller import controller_of
from gpu_scaler.service.deferring import forecast_from, share_settings
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.local import unpin
from gpu_scaler.service.machine import Machine, Server
from gpu_scaler.service.router import Summaries
from gpu_scaler.service.turns import Turn
from gpu_scaler.tenants.tenant import Tenant

# The same for every version of the function in one process, so that an update keeps the lead.
WORKER_NAME = hashlib.sha256(f"{socket.gethostname()} {os.getpid()}".encode()).hexdigest()[:12]
_ROUND_SECONDS, _IDLE_SERVERS_PER_SECOND = 2, 5
# Between rounds the cards are read quickly, unless no model is on them or an exporter shows them to be still.
_QUICK_SECONDS, _SLOW_SECONDS = 0.25, 1.0
_QUEUE_SECONDS = _SETTINGS_SECONDS = 0.5


@dataclass(frozen=True)
class Deployment:
    valves: AdminValves
    servers: list[Server]

    @property
    def settings(self) -> object:
        return self.valves.changed, [server.key for server in self.servers]

    @property
    def routes(self) -> bool:
        return self.valves.route_requests and len(self.servers) > 1


# None once the function is switched off or deleted.
LookUp = Callable[[], Awaitable[Deployment | None]]
BringBack = Callable[[AdminValves, Server, Hold], Awaitable[None]]


def _rows_in(observation: Observation) -> list[Resident]:
    return [row for rows in observation.listings.values() for row in rows]


def _has_moved(earlier: Reading, later: Reading) -> bool:
    return any(
        abs(one.free_bytes - other.free_bytes) >= LEAST_MOVE_BYTES for one, other in zip(earlier, later, strict=False)
    )


class _Watch:
    """Of one machine."""

    def __init__(self, machine: Machine, summaries: Summaries, bring_back: BringBack) -> None:
        self._machine, self._summaries, self._bring_back = machine, summaries, bring_back
        self._moved_at = -math.inf
        # The models that were listed when the cards were last read, and whether other programs were using those.
        self._read_beside: set[str] = set()
        self._are_in_use = False
        # A load or a job takes a while, and the cards have to be watched meanwhile.
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def _start(self, what: str, work: Callable[[], Awaitable[object]]) -> None:
        async def failing_quietly() -> None:
            with failing_open(f"cannot {what}"):
                await work()

        if what not in self._tasks or self._tasks[what].done():
            self._tasks[what] = in_the_background(failing_quietly())

    def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def round(self, deployment: Deployment) -> None:
        machine, valves = self._machine, deployment.valves
        executor = Executor.for_the_cards(WORKER_NAME, valves, next(iter(machine.servers.values())))
        servers = list(machine.servers.values())
        if any(await asyncio.gather(*(server.client.is_serve() for server in servers))):
            # By the next round it has a machine to itself.
            return await self._follow_serve(executor, deployment) if len(servers) == 1 else None
        expire(ledger := await machine.ledger(executor.server), time.time())
        lead = ledger.holds.get(WATCH_OWNER)
        may_lead = not lead or lead.place == WORKER_NAME
        tenants = await executor.server.tenants(valves) if may_lead else []
        has_pins = valves.pins or any(server.long_stays for server in ledger.servers.values())
        has_duties = may_lead and (tenants or has_pins or (machine.sampler and machine.sampler.may_have_cards))
        if machine.queue.places and holds_of(ledger, *OF_A_PROGRAM):
            await self._make_way(executor)
        if not (has_duties or deployment.routes):
            return await asyncio.sleep(_SLOW_SECONDS if machine.queue.places else _ROUND_SECONDS)

        holding = [] if _rows_in(machine.last_seen) else await self._holding(tenants)
        is_owed = valves.share_gpu and machine.last_seen.listings and holds_of(ledger, HoldKind.RETURN)
        is_awaited = bool(holding or is_owed or holds_of(ledger, *OF_A_REQUEST))
        is_awaited |= deployment.routes and self._summaries.has_any_model
        reads = is_awaited or self._has_a_model_to_watch(machine.last_seen, valves)
        await executor.look(reads=reads)
        if not reads and (reads := self._has_a_model_to_watch(executor.observation, valves)):
            await executor.look()
        if reads:
            self._note_reading(executor.observation)
        if may_lead and (reads or has_pins):
            await self._act_on(await executor.play(Watched(executor.request)), valves)
        elif lead and may_lead:
            await Executor.for_the_cards(WATCH_OWNER, valves, executor.server).release()
        if deployment.routes:
            await self._summarise(executor)
        if not (_rows_in(executor.observation) or is_awaited):
            return await self._rest(deployment)
        is_loading = any(hold.size_bytes for hold in holds_of(ledger, *LOADING).values())
        has_company = is_loading or any(row.vram_bytes for row in _rows_in(executor.observation)) or len(holding) > 1
        queues = [tenant for tenant in tenants if tenant.has_a_queue and (has_company or set(holding) - {tenant})]
        await self._until_something_moves(executor, queues, may_lead, is_urgent=has_company or bool(holding))

    async def _make_way(self, executor: Executor) -> None:
        """The worker that makes room for a program can stop only its own replies."""
        await executor.look()
        for interrupt in interruptions(await executor.view(), moves_pins=False):
            self._machine.queue.make_way(interrupt.request_ids, interrupt.job_seconds)

    async def _follow_serve(self, executor: Executor, deployment: Deployment) -> None:
        """It watches its cards by itself."""
        server, reads = executor.server, self._summaries.has_any_model
        await share_settings(server, deployment.valves)
        if deployment.routes and (given := await forecast_from(server, executor.request, RequestNeeds(), reads)):
            self._summaries.keep(server.key, given.summary)
        elif deployment.routes:
            await executor.look(reads=False)
            await self._summarise(executor)
        await asyncio.sleep(_ROUND_SECONDS)

    def _note_reading(self, observation: Observation) -> None:
        self._read_beside = {row.name for row in _rows_in(observation)}
        self._are_in_use = any(
            card.total_bytes - card.free_bytes > CALM_RANGE_BYTES for card in observation.reading or ()
        )

    def _has_a_model_to_watch(self, observation: Observation, valves: AdminValves) -> bool:
        """For a model on the CPU there is nothing to see on a calm card, since no program has memory to give back."""
        return any(
            (valves.share_gpu or row.vram_bytes < row.size_bytes)
            if row.vram_bytes
            else (self._are_in_use or row.name not in self._read_beside)
            for row in _rows_in(observation)
        )

    async def _holding(self, tenants: Sequence[Tenant]) -> list[Tenant]:
        answers = await asyncio.gather(*(self._machine.tenants.ask(tenant, tenant.holdings) for tenant in tenants))
        held = (holdings.counted_bytes.items() if holdings else () for holdings in answers)
        return [
            tenant for tenant, each in zip(tenants, held, strict=True) if any(model or size for model, size in each)
        ]

    async def _act_on(self, records: Sequence[Record], valves: AdminValves) -> None:
        servers = self._machine.servers
        for record in records if not valves.observe_only else ():
            if isinstance(record, DueBack) and (server := servers.get(record.hold.place)):
                self._start("bring a model back", partial(self._settle_return, valves, server, record))
            elif isinstance(record, NoLongerPinned) and (server := servers.get(record.server)):
                self._start("end the long stay of a pin", partial(unpin, valves, server, record.model))

    async def _settle_return(self, valves: AdminValves, server: Server, due: DueBack) -> None:
        """A model whose chats have moved to another server is owed nothing, unless they are to come back."""
        is_preferred = server.key in valves.typed.server_ranks
        if self._summaries.has_loaded(due.hold.model, but_for=server.key) and not is_preferred:
            await Executor.for_the_cards(return_owner(due.hold.place, due.hold.model), valves, server).release()
        else:
            await self._bring_back(valves, server, due.hold)

    async def _summarise(self, executor: Executor) -> None:
        ledger, seen = await self._machine.ledger(executor.server), executor.observation
        for key, server in self._machine.servers.items():
            if key in seen.listings:
                self._summaries.note(MachineView(ledger, seen, replace(executor.request, server=key), time.time()))
            elif await server.client.answers():
                self._summaries.note_answer(key, seen.at)
            else:
                self._summaries.note_silence(key, seen.at)

    async def _rest(self, deployment: Deployment) -> None:
        self._machine.has_a_model.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(max(_ROUND_SECONDS, len(deployment.servers) / _IDLE_SERVERS_PER_SECOND)):
                await self._machine.has_a_model.wait()

    async def _until_something_moves(
        self, executor: Executor, queues: Sequence[Tenant], leads: bool, is_urgent: bool
    ) -> None:
        sampler, seen, until = self._machine.sampler, executor.observation.reading, time.monotonic() + _ROUND_SECONDS
        while (now := time.monotonic()) < until:
            for tenant in queues:
                self._start(f"follow the jobs of {tenant.key}", partial(self._follow_jobs, executor, tenant))
            is_cheap = self._machine.source.sensor == LOCAL or now - self._moved_at < STEADY_SECONDS
            await asyncio.sleep(min(until - now, _QUICK_SECONDS if is_urgent and is_cheap else _SLOW_SECONDS))
            if not is_urgent and any(row.vram_bytes for row in _rows_in(self._machine.last_seen)):
                return
            if leads and sampler and seen and time.monotonic() < until and _has_moved(seen, await sampler.read() or ()):
                self._moved_at = time.monotonic()
                return

    async def _follow_jobs(self, executor: Executor, tenant: Tenant) -> None:
        """For a round. A job that Open WebUI has ordered has a turn already."""
        for _ in range(int(_ROUND_SECONDS / _QUEUE_SECONDS)):
            if await self._machine.tenants.ask(tenant, partial(tenant.is_working, "")):
                turns = holds_of((await executor.view()).ledger, HoldKind.JOB)
                if executor.acts and all(hold.place != tenant.key for hold in turns.values()):
                    await Turn(tenant, executor.request.valves, list(self._machine.servers.values())).follow()
            await asyncio.sleep(_QUEUE_SECONDS)


class Watcher:
    def __init__(self, look_up: LookUp | None, bring_back: BringBack) -> None:
        self._look_up, self._is_stopped = look_up, False
        self._bring_back, self.summaries = bring_back, Summaries()
        self._deployment: Deployment | None = None
        self._looked_up_at, self._one_look_up_at_a_time = -math.inf, asyncio.Lock()
        self._watching: dict[Machine, asyncio.Task[None]] = {}
        # The servers that have had requests since the connections last changed, by their ledger and address.
        self._served: dict[tuple[str, str], Server] = {}
        self._connected: list[str] = []

    async def watch(self, server: Server) -> None:
        """For a request. One for a server that is new here shows that the connections or the valves have changed."""
        is_new = (server.machine.key, server.key) not in self._served
        self._served[server.machine.key, server.key] = server
        if is_new or not self._watching:
            await self.refresh(0 if is_new else _ROUND_SECONDS)

    async def refresh(self, max_age_seconds: float = 0) -> None:
        asked_at = time.monotonic()
        async with self._one_look_up_at_a_time:
            if not self._look_up or self._is_stopped or self._looked_up_at > asked_at - max_age_seconds:
                return
            self._looked_up_at = time.monotonic()
            with failing_open("cannot look up the valves and the connections"):
                deployment = await self._look_up()
                if self._is_stopped:
                    return
                if deployment:
                    self._deploy(deployment)
                else:
                    await self.leave()

    def _deploy(self, deployment: Deployment | None) -> None:
        if self._deployment and deployment and self._deployment.settings != deployment.settings:
            forget_faults()
        self._deployment, servers = deployment, deployment.servers if deployment else []
        self.summaries.keep_only([server.key for server in servers] if deployment and deployment.routes else ())
        for machine in {*self._watching, *(server.machine for server in servers)}:
            machine.servers = {server.key: server for server in servers if server.machine is machine}
            if machine not in self._watching:
                self._watching[machine] = in_the_background(self._keep_watching(machine))
        if (keys := [server.key for server in servers]) != self._connected:
            self._connected, self._served = keys, {}

    async def _keep_watching(self, machine: Machine) -> None:
        watch = _Watch(machine, self.summaries, self._bring_back)
        try:
            while self._deployment and machine.servers:
                started = time.monotonic()
                with failing_open(f"the watcher of {next(iter(machine.servers))} failed"):
                    await watch.round(self._deployment)
                await asyncio.sleep(max(0, started + _QUICK_SECONDS - time.monotonic()))
                await self.refresh(_SETTINGS_SECONDS)
        finally:
            watch.stop()
            del self._watching[machine]

    async def leave(self) -> None:
        """Undoes the filter's work, once it is switched off or deleted. Open WebUI tells a function nothing of that."""
        deployment, served, self._served = self._deployment, self._served, {}
        self._deploy(None)
        if deployment:
            for server in {each.key: each for each in (*served.values(), *deployment.servers)}.values():
                with failing_open(f"cannot put back the models on {server.key}"):
                    await (await controller_of(server, deployment.valves)).stand_down()

    def stop(self) -> None:
        """A later version has taken over."""
        self._is_stopped, self._deployment = True, None
        for task in self._watching.values():
            task.cancel()
