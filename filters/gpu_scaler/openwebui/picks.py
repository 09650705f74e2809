"""Which servers Open WebUI would itself send a request to.

Every route picks with `random.choice(indexes)` just before it calls the sender, unless the request names its server.
So the router's `random` is replaced by one that also notes each pick. Like the wrappers, it outlives updates.
"""

import asyncio
import math
import random
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from gpu_scaler.core.settings.names import model_key, server_key
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.faults import failing_open
from gpu_scaler.openwebui.call import Call
from gpu_scaler.openwebui.host import (
    Connection,
    auth_headers,
    connections,
    list_models_again,
    listed_connections,
    ollama_router,
)
from gpu_scaler.service.machine import Server
from gpu_scaler.service.router import Fleet
from gpu_scaler.service.runtime import Runtime

_CHECK_SECONDS = 5
# A server that answers and stays off the list may just have no models.
_RELIST_SECONDS = 300

# (the index of the connection that was picked, those that it was picked from)
Pick = tuple[int, Sequence[int]]


class _NotingRandom:
    def __init__(self) -> None:
        self.gpu_scaler_pick_v1: ContextVar[Pick | None] = ContextVar("gpu_scaler_pick_v1", default=None)

    def __getattr__(self, name: str) -> Any:
        return getattr(random, name)

    def choice(self, indexes: Sequence[int]) -> int:
        self.gpu_scaler_pick_v1.set((picked := random.choice(indexes), tuple(indexes)))
        return picked


def note_picks() -> None:
    router: Any = ollama_router()
    if getattr(router, "random", None) is random:
        router.random = _NotingRandom()


def take_pick() -> Pick | None:
    """None for a request that names its server."""
    if not (noted := getattr(getattr(ollama_router(), "random", None), "gpu_scaler_pick_v1", None)):
        return None
    pick: Pick | None = noted.get()
    noted.set(None)
    return pick


def _forgotten(every: Sequence[Connection]) -> dict[str, Connection]:
    listed = listed_connections()
    return {server_key(each.url): each for index, each in enumerate(every) if each.is_enabled and index not in listed}


def _may_offer(connection: Connection, model: str) -> bool:
    """Under this name, if it turns out to have the model."""
    allowed = connection.config.get("model_ids")
    return model.startswith(connection.prefix) and (not allowed or model.removeprefix(connection.prefix) in allowed)


async def fleet_for(runtime: Runtime, valves: AdminValves, call: Call, pick: Pick) -> Fleet | None:
    """None if there is nothing to choose."""
    picked, indexes = pick
    every = await connections() if len(indexes) > 1 or runtime.watcher.summaries.has_seen_several else []
    if not every or max(indexes) >= len(every) or every[picked].url != call.base_url:
        return None
    model = every[picked].prefix + call.payload["model"]
    by_key = {server_key(every[index].url): every[index] for index in indexes if every[index].is_enabled}
    standby = {key: each for key, each in _forgotten(every).items() if key not in by_key and _may_offer(each, model)}
    if len(by_key := by_key | standby) < 2:
        return None
    by_prefix = {prefix: model.removeprefix(prefix) for prefix in {each.prefix for each in by_key.values()}}
    keys_by_prefix = {prefix: model_key(name) for prefix, name in by_prefix.items()}

    async def server_for(key: str) -> Server:
        headers = await auth_headers(by_key[key], call.arguments.get("request"), call.arguments.get("user"))
        return runtime.server(valves, by_key[key].url, headers)

    def turn_to(key: str) -> None:
        call.turn_to(by_key[key], by_prefix[by_key[key].prefix])

    names = {key: keys_by_prefix[connection.prefix] for key, connection in by_key.items()}
    return Fleet(model_key(model), names, server_for, turn_to, frozenset(standby))


class ModelListWatch:
    """Open WebUI forgets a server that is off when it lists the models, and lists them only when a page is opened."""

    def __init__(self) -> None:
        self._checked_at = self._relisted_at = -math.inf
        self._checking: asyncio.Task[None] | None = None

    def check_soon(self, runtime: Runtime, call: Call) -> None:
        is_due = time.monotonic() - self._checked_at > _CHECK_SECONDS and not (
            self._checking and not self._checking.done()
        )
        if is_due and runtime.watcher.summaries.has_seen_several and (request := call.arguments.get("request")):
            self._checked_at = time.monotonic()
            self._checking = asyncio.create_task(self._check(runtime, request, call.arguments.get("user")))

    async def _check(self, runtime: Runtime, request: Any, user: Any) -> None:
        with failing_open("cannot have the models listed again"):
            forgotten = _forgotten(await connections())
            back_since = [at for key in forgotten if (at := runtime.watcher.summaries.listing_since(key))]
            if back_since and (
                max(back_since) > self._relisted_at or time.time() - self._relisted_at > _RELIST_SECONDS
            ):
                self._relisted_at = time.time()
                await list_models_again(request, user)
