"""Automatic1111, and Forge, which has the same API."""

from typing import Any

from pydantic import BaseModel

from gpu_scaler.answers import Count
from gpu_scaler.tenants.tenant import Holdings, ImageGenerator, card_seen
from vram_estimator.units import MIB

# Less than any checkpoint takes.
_UNLOADED_BYTES = 512 * MIB


class _Figures(BaseModel):
    total: Count = 0
    free: Count = 0
    current: Count = 0
    # How often it has run out of memory, if it counts that.
    oom: Count | None = None


class _Cuda(BaseModel):
    # With no card, there is only this.
    error: Any = None
    system: _Figures = _Figures()
    reserved: _Figures = _Figures()
    events: _Figures = _Figures()


class _Memory(BaseModel):
    cuda: _Cuda


class _Progress(BaseModel):
    progress: float
    state: dict[str, Any]


class Automatic1111(ImageGenerator):
    async def _cuda(self) -> _Cuda:
        return (await self._get("/sdapi/v1/memory", _Memory)).cuda

    async def holdings(self) -> Holdings:
        cuda = await self._cuda()
        card = card_seen(cuda.system.total, cuda.system.free)
        return Holdings({"": cuda.reserved.current} if cuda.error is None else {}, card)

    async def is_working(self, model: str) -> bool:
        found = await self._get("/sdapi/v1/progress?skip_current_image=true", _Progress)
        return bool(found.progress or found.state.get("job_count") or found.state.get("job"))

    async def let_go(self, model: str) -> None:
        await self._post("/sdapi/v1/unload-checkpoint")

    async def prepare(self, model: str, holdings: Holdings) -> None:
        """Automatic1111 does not move its checkpoint back by itself. Forge does, and ignores this."""
        if holdings.counted_bytes[model] < _UNLOADED_BYTES:
            await self._post("/sdapi/v1/reload-checkpoint")

    async def mark(self) -> str:
        """It keeps no list of jobs."""
        cuda = await self._cuda()
        return f"{cuda.events.oom} {cuda.reserved.current}"

    async def _counts_a_shortage(self, since: str) -> bool | None:
        earlier, shortages = since.partition(" ")[0], (await self._cuda()).events.oom
        return shortages != int(earlier) if earlier.isdigit() and shortages is not None else None
