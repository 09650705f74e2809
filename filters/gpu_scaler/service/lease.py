"""One request's standing with one server: its latest look, its lease, and its updates of the shared state."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from gpu_scaler.domain.state import ServerState
from gpu_scaler.domain.valves import AdminValves
from gpu_scaler.faults import failing_open, log
from gpu_scaler.ollama.catalog import Model
from gpu_scaler.service.server import IDLE_UNLOAD_SECONDS, MEMORY_RETURN_SECONDS, Server
from gpu_scaler.store import Store
from gpu_scaler.transitions.admission import LEASE_SECONDS, check_out, renew
from gpu_scaler.transitions.model_view import ModelView, Observation, Request

_MAX_RENEWALS = 720
UpdateT = TypeVar("UpdateT")


class Ticket:
    def __init__(self, valves: AdminValves, server: Server, store: Store, request: Request) -> None:
        self.valves, self.server, self.request, self._store = valves, server, request, store
        self.observation = Observation(at=0, model=Model())
        # Where the model's state is kept, as of the latest update.
        self.key = request.model
        # Whether other requests were using the model at the latest update.
        self.others_active = False
        self._renewer: asyncio.Task[None] | None = None
        self._evicted: set[str] = set()

    @property
    def enlisted(self) -> bool:
        return self._renewer is not None

    def enlist(self) -> None:
        async def keep_renewing() -> None:
            for _ in range(_MAX_RENEWALS):
                await asyncio.sleep(LEASE_SECONDS / 3)
                with failing_open("cannot renew a lease"):
                    await self.edit(lambda state: renew(state, self.key, self.request.id, time.time()))

        self._renewer = self._renewer or asyncio.create_task(keep_renewing())

    def stop_renewing(self) -> None:
        if self._renewer:
            self._renewer.cancel()
        self._renewer = None

    async def read(self) -> ServerState:
        return await self._store.read(self.server.state_key, ServerState)

    async def edit(self, change: Callable[[ServerState], UpdateT]) -> UpdateT:
        return await self._store.update(self.server.state_key, ServerState, change)

    def view(self, state: ServerState) -> ModelView:
        return ModelView(
            self.valves, self.request, replace(self.observation, stayed=frozenset(self._evicted)), state, time.time()
        )

    async def update(self, change: Callable[[ModelView], UpdateT]) -> UpdateT:
        def within(state: ServerState) -> UpdateT:
            result = change(view := self.view(state))
            self.key, self.others_active = view.key, len(view.state.leases) > 1
            return result

        return await self.edit(within)

    async def look(self, steady: bool = False) -> None:
        self.observation = await self.server.look(self.request.model, steady)

    async def give_back(self) -> None:
        self.stop_renewing()
        await self.edit(lambda state: check_out(state, self.key, self.request.id, time.time()))

    async def unload(self, name: str, seconds: float) -> None:
        def note_unload(state: ServerState) -> None:
            state.unloaded_at = time.time()

        since_last = max(0.0, time.time() - (await self.read()).unloaded_at)
        if await self.server.unload(name, seconds + max(0.0, MEMORY_RETURN_SECONDS - since_last)):
            await self.edit(note_unload)

    async def evict(self, name: str) -> None:
        await self.unload(name, IDLE_UNLOAD_SECONDS)
        self._evicted.add(name)
        await self.look(steady=True)

    def log(self, note: str) -> None:
        if note:
            log.info("GPU Scaler: %s on %s: %s", self.request.model, self.server.key, note)
