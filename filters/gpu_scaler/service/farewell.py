"""Undoing the filter's work once it is switched off or deleted.

A request with no num_gpu takes whatever is loaded, so a model that was lowered would stay so while it is in use.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from gpu_scaler.background import in_the_background
from gpu_scaler.core.phase import is_same_load
from gpu_scaler.core.state import Cause, ServerState
from gpu_scaler.faults import failing_open, log
from gpu_scaler.service.server import Server
from gpu_scaler.store import Store

_LOOK_SECONDS = 5
_UNLOAD_SECONDS = 1


class Farewell:
    def __init__(self, store: Store, is_switched_on: Callable[[], Awaitable[bool]] | None) -> None:
        self._store, self._is_switched_on = store, is_switched_on
        # Those that have had a model partly in RAM, and until when that may last.
        self._servers: dict[str, Server] = {}
        self._watch_until = 0.0
        self._watching: asyncio.Task[None] | None = None

    def watch(self, server: Server, seconds: float) -> None:
        """Open WebUI tells a function nothing of its end, so it has to look."""
        self._servers[server.key] = server
        self._watch_until = max(self._watch_until, time.monotonic() + seconds)
        if not self._watching or self._watching.done():
            self._watching = in_the_background(self._keep_looking())

    async def _keep_looking(self) -> None:
        while self._servers and time.monotonic() < self._watch_until:
            await asyncio.sleep(_LOOK_SECONDS)
            with failing_open("cannot tell whether the filter is still on"):
                if self._is_switched_on and not await self._is_switched_on():
                    await self.leave()

    async def leave(self) -> None:
        servers, self._servers = self._servers, {}
        for server in servers.values():
            if server.sampler:
                server.sampler.rest()
            with failing_open(f"cannot put back the models on {server.key}"):
                await self._unload_lowered_models(server)

    async def _unload_lowered_models(self, server: Server) -> None:
        state = await self._store.read(server.state_key, ServerState)
        for row in await server.client.residents():
            placements = (model.placement for model in state.models.values() if row.name in model.names)
            placement = next(placements, None)
            is_our_work = (
                placement and placement.is_partial and placement.is_lowered and placement.cause is not Cause.USER
            )
            if is_our_work and is_same_load(placement, row):
                log.info("GPU Scaler: %s on %s: unloading it, since the filter is off", row.name, server.key)
                await server.unload(row.name, _UNLOAD_SECONDS)

    def stop(self) -> None:
        """A later version has taken over."""
        self._is_switched_on, self._servers = None, {}
