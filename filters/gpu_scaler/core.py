"""What the requests of one worker share."""

import asyncio
import logging
from collections.abc import Mapping
from contextvars import ContextVar
from http.cookiejar import DefaultCookiePolicy
from typing import Any

import httpx

from gpu_scaler.catalog import Catalog
from gpu_scaler.job import Job, Origin
from gpu_scaler.names import server_key
from gpu_scaler.ollama import OllamaClient
from gpu_scaler.pins import Pins
from gpu_scaler.sensors.sources import Source, source_for
from gpu_scaler.sensors.watch import Watch, sensor_for
from gpu_scaler.server import Server
from gpu_scaler.store import Backend, Store
from gpu_scaler.valves import AdminValves

# httpx logs every call with its whole address, password included, and ours are many.
_calling: ContextVar[bool] = ContextVar("gpu_scaler_calling", default=False)


async def _hush(request: httpx.Request) -> None:
    _calling.set(True)


async def _unhush(response: httpx.Response) -> None:
    _calling.set(False)


def _is_not_ours(record: logging.LogRecord) -> bool:
    return not _calling.get()


class Core:
    def __init__(self, backend: Backend, http: httpx.AsyncClient) -> None:
        self.store, self.http = Store(backend), http
        self._pins = Pins()
        self._catalogs: dict[str, Catalog] = {}
        self._watches: dict[Source, Watch] = {}

    @staticmethod
    async def start(backend: Backend, verify: Any = True) -> "Core":
        # Making a client reads the certificate store. Each side call sets its own time limit.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=8)
        http = await asyncio.to_thread(httpx.AsyncClient, verify=verify, timeout=None, limits=limits)
        # Cookies belong to one user's request, and the client is everybody's.
        http.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=()))
        http.event_hooks = {"request": [_hush], "response": [_unhush]}
        logging.getLogger("httpx").addFilter(_is_not_ours)
        return Core(backend, http)

    def server(self, valves: AdminValves, url: str, headers: Mapping[str, str]) -> Server:
        key = server_key(url)
        typed = valves.typed
        source = source_for(key, typed.sources)
        if source.sensor and source not in self._watches:
            self._watches[source] = Watch(source, sensor_for(source, self.http))
        vram_bytes = source.vram_bytes or typed.vram_bytes
        client = OllamaClient(self.http, url.rstrip("/"), headers)
        return Server(key, client, self._catalogs.setdefault(key, Catalog()), self._watches.get(source), vram_bytes)

    def job(self, valves: AdminValves, server: Server, payload: Mapping[str, Any], origin: Origin) -> Job:
        return Job(valves, server, self.store, self._pins, payload, origin)

    def stop(self) -> None:
        logging.getLogger("httpx").removeFilter(_is_not_ours)
        for watch in self._watches.values():
            watch.stop()
