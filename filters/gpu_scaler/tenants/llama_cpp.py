"""Programs that start a llama-server for each model: llama.cpp's own router, and llama-swap."""

import asyncio
from abc import abstractmethod
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import quote, urlencode

from pydantic import BaseModel, Field

from gpu_scaler.answers import AnswerError, Count, Several, parsed, pieces_of
from gpu_scaler.tenants.tenant import Holdings, Tenant
from vram_estimator.units import GIB

_POLL_SECONDS, _LOAD_SECONDS = 0.2, 300


class _Slot(BaseModel):
    is_processing: bool = False


class _Swapper(Tenant):
    purpose, margin_bytes = "a chat with another model server", GIB

    @abstractmethod
    async def _is_loading(self, model: str) -> bool: ...

    @abstractmethod
    def _slots_path(self, model: str) -> str: ...

    async def _has_a_request(self, model: str) -> bool:
        """Raises ConnectionError where there is no telling."""
        return any(slot.is_processing for slot in await self._get(self._slots_path(model), Several[_Slot]))

    async def is_working(self, model: str) -> bool:
        """Unloading cuts a reply off, and kills a load. So a model is idle only if it is seen to be."""
        if await self._is_loading(model):
            return True
        with suppress(ConnectionError):
            return await self._has_a_request(model)
        return True


class _Status(BaseModel):
    value: str = ""


class _Meta(BaseModel):
    size: Count = 0


class _RouterModel(BaseModel):
    id: str
    # A llama-server with one model has none, and cannot let go.
    status: _Status = _Status()
    meta: _Meta | None = None
    aliases: Several[str] = []


class _RouterModels(BaseModel):
    data: Several[_RouterModel]


class LlamaRouter(_Swapper):
    label = "llama-server"

    async def _running(self) -> dict[str, _RouterModel]:
        """One that sleeps holds nothing, and asking for its slots would wake it."""
        models = (await self._get("/models", _RouterModels)).data
        return {model.id: model for model in models if model.status.value in ("loading", "loaded")}

    async def holdings(self) -> Holdings:
        running = await self._running()
        weights_bytes = {name: model.meta.size for name, model in running.items() if model.meta}
        return Holdings(dict.fromkeys(running, 0), weights_bytes=weights_bytes)

    async def model_behind(self, name: str) -> str:
        models = (await self._get("/models", _RouterModels)).data
        return next((each.id for each in models if name in (each.id, *each.aliases) and each.status.value), "")

    async def _is_loading(self, model: str) -> bool:
        return (found := (await self._running()).get(model)) is not None and found.status.value == "loading"

    def _slots_path(self, model: str) -> str:
        return f"/slots?{urlencode({'model': model, 'autoload': 'false'})}"

    async def let_go(self, model: str) -> None:
        await self._post("/models/unload", {"model": model})

    async def prepare(self, model: str, holdings: Holdings) -> None:
        """It may have been told to load nothing by itself. It refuses this for a model that is running or asleep."""
        with suppress(ConnectionError):
            await self._post("/models/load", {"model": model})
        async with asyncio.timeout(_LOAD_SECONDS):
            while await self._is_loading(model):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)


class _Process(BaseModel):
    model: str
    state: str


class _Processes(BaseModel):
    running: Several[_Process]


class _Role(BaseModel):
    """What one of llama-swap's names stands for. An admin may add fields of their own."""

    peer: Any = Field(default=None, alias="peerID")
    model: str = Field(default="", alias="modelID")
    aliases: Several[str] = []
    # Those that a selector chooses from.
    targets: Several[str] = []


class _SwapMeta(BaseModel):
    llamaswap: _Role = _Role()


class _SwapName(BaseModel):
    id: str
    meta: _SwapMeta = _SwapMeta()


class _SwapNames(BaseModel):
    data: Several[_SwapName]


class _Event(BaseModel):
    type: str
    data: str


class _Request(BaseModel):
    model: str = ""


class _InFlight(BaseModel):
    requests: Several[_Request] = []
    # Earlier versions only count them, for all models together.
    total: Count = 0


class LlamaSwap(_Swapper):
    label = "llama-swap"

    async def model_behind(self, name: str) -> str:
        roles = {each.id: each.meta.llamaswap for each in (await self._get("/v1/models", _SwapNames)).data}
        name = next(iter(roles.get(name, _Role()).targets), name)
        model = next((model for model, role in roles.items() if name in role.aliases), name)
        role = roles.get(model)
        return "" if not role or role.peer else role.model or model

    async def _has_a_request(self, model: str) -> bool:
        """It refuses to show the slots at its limit of requests, and a server other than llama.cpp's has none."""
        with suppress(ConnectionError):
            return await super()._has_a_request(model)
        with suppress(AnswerError, TimeoutError):
            # The stream of events opens with the present state.
            async with (
                self._answer("GET", "/api/events") as response,
                aclosing(pieces_of(response.aiter_bytes(), b"\n")) as lines,
            ):
                async for line in lines:
                    if line.startswith(b"data:") and (event := parsed(line[5:], _Event)).type == "inflight":
                        flying = parsed(event.data, _InFlight)
                        return flying.total > 0 or any(each.model in (model, "") for each in flying.requests)
        raise ConnectionError("it does not tell which requests it has")

    async def _states(self) -> dict[str, str]:
        return {process.model: process.state for process in (await self._get("/running", _Processes)).running}

    async def holdings(self) -> Holdings:
        return Holdings(dict.fromkeys(await self._states(), 0))

    async def _is_loading(self, model: str) -> bool:
        """Or stopping. Any call to a model that is not ready would start it."""
        return (await self._states()).get(model) != "ready"

    def _slots_path(self, model: str) -> str:
        return f"/upstream/{quote(model)}/slots"

    async def let_go(self, model: str) -> None:
        await self._post(f"/api/models/unload/{quote(model)}")

    async def prepare(self, model: str, holdings: Holdings) -> None:
        with suppress(ConnectionError):
            await self._call("GET", f"/upstream/{quote(model)}/health", None, _LOAD_SECONDS)
