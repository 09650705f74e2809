"""What the requests of one worker share."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from http.cookiejar import DefaultCookiePolicy
from typing import Any, Protocol

import httpx

from gpu_scaler.addresses import source_for
from gpu_scaler.background import in_the_background
from gpu_scaler.core.settings.names import server_key
from gpu_scaler.core.settings.typed_values import LOCAL, Source
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.history import Snapshot
from gpu_scaler.core.state.holders import Programs, snapshot_of
from gpu_scaler.core.state.ledger import Hold
from gpu_scaler.core.state.observation import Observation
from gpu_scaler.core.state.view import MachineView
from gpu_scaler.core.steps.returns import options_to_return_with
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.catalog import Catalog
from gpu_scaler.ollama.client import Identity, OllamaClient
from gpu_scaler.sensors.local import LocalSensor
from gpu_scaler.sensors.sampler import RestingSensor, Sampler, sensor_for
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.job import Job
from gpu_scaler.service.journal import Journal, Metrics
from gpu_scaler.service.machine import Machine, Server, ledger_key
from gpu_scaler.service.pins import Pins
from gpu_scaler.service.placer import Origin, Shared
from gpu_scaler.service.routed_job import RoutedJob
from gpu_scaler.service.router import Fleet
from gpu_scaler.service.watcher import Deployment, Watcher
from gpu_scaler.store import Backend, Store
from gpu_scaler.tenants.asking import Tenants
from gpu_scaler.tenants.tenant import ImageGenerator, Tenant
from gpu_scaler.transport import async_client, close_connections

_MOST_CHUNKS_AT_ONCE = 4
# By then, what has been noted for the history has been written.
_CLOSING_SECONDS = 6


@dataclass(frozen=True)
class Connected:
    """An Ollama that the host is connected to."""

    url: str
    headers: Mapping[str, str]


class RunningGames(Protocol):
    @property
    def names_by_process(self) -> Mapping[int, str]: ...

    def shares(self, view: MachineView, programs: Programs) -> Mapping[str, int]: ...


@dataclass(frozen=True)
class Host:
    """What the background work has to ask of the program that the filter runs in."""

    # The saved valves and the connections. None once the function is switched off or deleted.
    settings: Callable[[], Awaitable[tuple[AdminValves, Sequence[Connected]] | None]]
    # The programs other than Ollama that it knows of, wherever they run.
    tenants: Callable[[httpx.AsyncClient, AdminValves], Awaitable[Sequence[Tenant]]]
    # OpenTelemetry's.
    meter: Callable[[], Any] | None = None
    sensor: LocalSensor | None = None


class Runtime:
    def __init__(
        self, backend: Backend, http: httpx.AsyncClient, load_seconds: float | None = None, host: Host | None = None
    ) -> None:
        """With no host, nothing is watched."""
        self.store, self.http, self._load_seconds, self._host = Store(backend), http, load_seconds, host
        self._local_sensor = RestingSensor((host and host.sensor) or LocalSensor())
        self.chunks_under_way = asyncio.Semaphore(_MOST_CHUNKS_AT_ONCE)
        # By tenant. A title and its chat must not both make room for one model.
        self.turns_beginning: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.watcher = Watcher(self._deployment if host else None, self._bring_back)
        self.pins = Pins()
        self._shared = Shared(self.store, self.pins, self.watcher.watch)
        self._known: dict[str, tuple[Catalog, Journal]] = {}
        self._identities: dict[str, Identity] = defaultdict(Identity)
        self._tenants = Tenants(self._find_tenants)
        self._machines: dict[tuple[str, str], Machine] = {}
        # Only `serve` knows them.
        self.games: RunningGames | None = None
        self._metrics = None
        with failing_open("there are no metrics"):
            self._metrics = Metrics(host.meter()) if host and host.meter else None

    @staticmethod
    async def start(
        backend: Backend, verify: Any = True, load_seconds: float | None = None, host: Host | None = None
    ) -> "Runtime":
        http = await asyncio.to_thread(async_client, verify)
        # Cookies belong to one user's request, and the client is everybody's.
        http.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=()))
        return Runtime(backend, http, load_seconds, host)

    def server(self, valves: AdminValves, url: str, headers: Mapping[str, str]) -> Server:
        key, typed = server_key(url), valves.typed
        # A `serve` keeps the ledger of its own cards, even if they can be read from here too.
        source = Source() if self._identities[key].is_serve else source_for(key, typed.sources)
        if (name := (ledger_key(key, source), source.sensor)) not in self._machines:
            sampler = Sampler(source, sensor_for(source, self.http, self._local_sensor)) if source.sensor else None
            self._machines[name] = Machine(name[0], source, sampler, self.store, self._tenants)
        if key not in self._known:
            self._known[key] = Catalog(), Journal(key, self.store, self._metrics)
        client = OllamaClient(self.http, url.rstrip("/"), headers, self._load_seconds, self._identities[key])
        server = Server(key, client, *self._known[key], self._machines[name], source.vram_bytes or typed.vram_bytes)
        server.journal.take_snapshot = partial(self.snapshot, valves, server)
        return server

    async def _find_tenants(self, valves: AdminValves) -> Sequence[Tenant]:
        return await self._host.tenants(self.http, valves) if self._host else ()

    async def programs_on(self, machine: Machine) -> Programs:
        names = self.games.names_by_process if self.games else {}
        return await self._local_sensor.programs(names) if machine.source.sensor == LOCAL else {}

    async def snapshot(self, valves: AdminValves, server: Server, observation: Observation) -> Snapshot | None:
        machine, executor = server.machine, Executor.for_the_cards("", valves, server)
        programs = await self.programs_on(machine)
        generators = [tenant for tenant in await server.tenants(valves) if isinstance(tenant, ImageGenerator)]
        executor.observation = replace(
            observation, survey=await machine.tenants.survey(generators, observation.listed_bytes)
        )
        view = await executor.view()
        games = self.games.shares(view, programs) if self.games and observation.reading else {}
        return None if view.has_caught_a_load else snapshot_of(view, programs, games)

    def job(
        self,
        valves: AdminValves,
        server: Server,
        payload: Mapping[str, Any],
        origin: Origin,
        fleet: Fleet | None = None,
    ) -> Job:
        if fleet:
            return RoutedJob(valves, server, self._shared, payload, origin, fleet, self.watcher.summaries)
        return Job(valves, server, self._shared, payload, origin)

    async def _deployment(self) -> Deployment | None:
        if not (settings := await self._host.settings() if self._host else None):
            return None
        valves, connections = settings
        return Deployment(valves, [self.server(valves, each.url, each.headers) for each in connections])

    async def _bring_back(self, valves: AdminValves, server: Server, hold: Hold) -> None:
        """It is placed as its last request was, and stays no longer than Ollama would have kept it."""
        executor = Executor.for_the_cards("", valves, server, hold.model)
        await executor.look()
        view = await executor.view()
        if hold.context and (itself := next((each for each in view.models() if each.row is view.resident), None)):
            # Nothing is known of how another client's load was made, so there is no raising it.
            await executor.evict(itself)
        origin = Origin(conversation="the watcher", is_chat=False, takes_options=False, is_a_return=True)
        job = self.job(valves, server, {"model": hold.model, "options": options_to_return_with(view, hold)}, origin)
        try:
            if await job.begin() and job.placement and job.placement.settled_at is None:
                await job.preload(even_if_plain=True)
                await job.started()
                await job.limit_stay(hold.until)
        finally:
            job.end()

    def stop(self) -> None:
        """A later version has taken over. Requests that are running go on, and then the connections are closed."""
        self.watcher.stop()
        self._local_sensor.close()
        for _, journal in self._known.values():
            journal.stop()
        self._closing = in_the_background(self._close())

    async def _close(self) -> None:
        while True:
            await asyncio.sleep(_CLOSING_SECONDS)
            if not any(machine.tasks for machine in self._machines.values()):
                break
        await close_connections(self.http)
        await self.store.backend.rest()
