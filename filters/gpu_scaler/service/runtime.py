"""What the requests of one worker share."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from http.cookiejar import DefaultCookiePolicy
from typing import Any

import httpx

from gpu_scaler.background import in_the_background
from gpu_scaler.core.names import server_key
from gpu_scaler.core.typed_values import LOCAL, Source
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.catalog import Catalog
from gpu_scaler.ollama.client import OllamaClient
from gpu_scaler.sensors.choice import source_for
from gpu_scaler.sensors.local import LocalSensor
from gpu_scaler.sensors.sampler import Sampler, sensor_for
from gpu_scaler.service.farewell import Farewell
from gpu_scaler.service.images import IdleGenerators
from gpu_scaler.service.job import Job, Origin, Shared
from gpu_scaler.service.journal import Journal, Metrics
from gpu_scaler.service.keeper import Deployment, Keepers
from gpu_scaler.service.pins import Pins
from gpu_scaler.service.return_trip import bring_back
from gpu_scaler.service.routed_job import RoutedJob
from gpu_scaler.service.router import Fleet
from gpu_scaler.service.scout import Scout
from gpu_scaler.service.server import LastListing, Server
from gpu_scaler.store import Backend, Store
from gpu_scaler.tenants.generator import Generator
from gpu_scaler.transitions.holders import Programs
from gpu_scaler.transport import async_client

_MOST_CHUNKS_AT_ONCE = 4


@dataclass(frozen=True)
class Connected:
    """An Ollama that the host is connected to."""

    url: str
    headers: Mapping[str, str]


@dataclass(frozen=True)
class Host:
    """What the background work has to ask of the program that the filter runs in."""

    is_switched_on: Callable[[], Awaitable[bool]]
    # The saved valves and the connections. None once the function is switched off or deleted.
    settings: Callable[[], Awaitable[tuple[AdminValves, Sequence[Connected]] | None]]
    generators: Callable[[httpx.AsyncClient], Awaitable[Sequence[Generator]]]
    # OpenTelemetry's.
    meter: Callable[[], Any] | None = None


class Runtime:
    def __init__(
        self, backend: Backend, http: httpx.AsyncClient, load_seconds: float | None = None, host: Host | None = None
    ) -> None:
        self.store, self.http, self._load_seconds, self._host = Store(backend), http, load_seconds, host
        self._local_sensor = LocalSensor()
        self.chunks_under_way = asyncio.Semaphore(_MOST_CHUNKS_AT_ONCE)
        self._waking: asyncio.Task[None] | None = None
        self.farewell = Farewell(self.store, host.is_switched_on if host else None)
        self.keepers = Keepers(self.store, self.deployment if host else None, self._bring_back)
        generators = IdleGenerators(partial(host.generators, http) if host else None)
        self._shared = Shared(self.store, Pins(self.store), self.farewell, generators, self.keepers.wake)
        self.scout = Scout(self.store, self.deployment if host else None)
        self._known: dict[str, tuple[Catalog, Journal, LastListing]] = {}
        self._samplers: dict[Source, Sampler] = {}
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
        key = server_key(url)
        typed = valves.typed
        source = source_for(key, typed.sources)
        if source.sensor and source not in self._samplers:
            self._samplers[source] = Sampler(source, sensor_for(source, self.http, self._local_sensor))
        vram_bytes = source.vram_bytes or typed.vram_bytes
        client = OllamaClient(self.http, url.rstrip("/"), headers, self._load_seconds)
        if key not in self._known:
            self._known[key] = Catalog(), Journal(key, self.store, self._metrics), LastListing()
        catalog, journal, last_listing = self._known[key]
        journal.other_holders = partial(self._other_holders, valves, key, source)
        return Server(key, client, catalog, self._samplers.get(source), vram_bytes, journal, last_listing)

    async def _other_holders(self, valves: AdminValves, key: str, source: Source) -> tuple[int, Programs]:
        programs = await asyncio.to_thread(self._local_sensor.programs) if source.sensor == LOCAL else {}
        return await self._shared.generators.held_bytes_beside(key, valves), programs

    def job(
        self,
        valves: AdminValves,
        server: Server,
        payload: Mapping[str, Any],
        origin: Origin,
        fleet: Fleet | None = None,
    ) -> Job:
        if fleet:
            return RoutedJob(valves, server, self._shared, payload, origin, fleet, self.scout)
        return Job(valves, server, self._shared, payload, origin)

    async def deployment(self) -> Deployment | None:
        if not (settings := await self._host.settings() if self._host else None):
            return None
        valves, connections = settings
        return Deployment(valves, [self.server(valves, each.url, each.headers) for each in connections])

    def wake_keepers(self) -> None:
        """Those of all servers and the scout, in the background."""

        async def wake() -> None:
            with failing_open("cannot start the keepers"):
                if deployment := await self.deployment():
                    for server in deployment.servers:
                        self.keepers.wake(deployment.valves, server)
                    self.scout.wake()

        self._waking = in_the_background(wake())

    async def _bring_back(self, valves: AdminValves, server: Server, name: str) -> None:
        origin = Origin(conversation="the keeper", is_chat=False, takes_options=False)
        await bring_back(server, self.store, name, lambda payload: self.job(valves, server, payload, origin))

    def stop(self) -> None:
        self.keepers.stop()
        self.scout.stop()
        self.farewell.stop()
        for _, journal, _ in self._known.values():
            journal.stop()
        for sampler in self._samplers.values():
            sampler.stop()
        # In a thread, since the driver may be slow to let go.
        threading.Thread(target=self._local_sensor.close, daemon=True).start()
