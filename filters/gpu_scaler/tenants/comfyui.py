"""ComfyUI."""

import re
from typing import Any

from pydantic import BaseModel, Field

from gpu_scaler.addresses import is_on_windows, is_this_machine
from gpu_scaler.answers import Count, Several
from gpu_scaler.core.errors import FailureKind, classify
from gpu_scaler.tenants.tenant import Holdings, ImageGenerator, card_seen

# PyTorch's words. Those of CUDA's libraries are the same as in Ollama's errors.
_RAN_OUT = re.compile(r"OutOfMemory|Allocation on device")
# Other people's jobs may have ended after ours.
_RECENT_JOBS = 8


class _Device(BaseModel):
    type: str = ""
    vram_total: Count
    vram_free: int
    torch_vram_total: Count
    torch_vram_free: int


class _System(BaseModel):
    # Python's `sys.platform`, or in older versions its `os.name`.
    os: str = ""


class _Stats(BaseModel):
    system: _System = _System()
    devices: Several[_Device] = Field(min_length=1)


class _Queue(BaseModel):
    queue_running: list[Any]
    queue_pending: list[Any]


class _Event(BaseModel):
    """Its other fields quote the prompt, which may say anything."""

    exception_type: str = ""
    exception_message: str = ""

    @property
    def ran_out(self) -> bool:
        error = f"{self.exception_type}: {self.exception_message}"
        return bool(_RAN_OUT.search(error)) or classify(error) is FailureKind.GPU_MEMORY


class _Status(BaseModel):
    messages: Several[tuple[str, _Event]] = []


class _Job(BaseModel):
    status: _Status | None = None


class ComfyUI(ImageGenerator):
    async def holdings(self) -> Holdings:
        stats = await self._get("/system_stats", _Stats)
        device, system = stats.devices[0], stats.system.os
        spills = system in ("win32", "nt") or (is_on_windows() and is_this_machine(self.key))
        # What it counts as free includes what PyTorch has reserved and is not using.
        card = card_seen(device.vram_total, device.vram_free - device.torch_vram_free, spills)
        # Where PyTorch does not count what it holds, ComfyUI gives the size of all the memory.
        counted_bytes = device.torch_vram_total if device.torch_vram_total < device.vram_total else 0
        counted = {} if device.type in ("cpu", "mps") else {"": counted_bytes}
        return Holdings(counted, card, sees_other_programs=bool(system) and not spills)

    async def is_working(self, model: str) -> bool:
        queue = await self._get("/queue", _Queue)
        return bool(queue.queue_running or queue.queue_pending)

    async def let_go(self, model: str) -> None:
        await self._post("/free", {"unload_models": True, "free_memory": True})

    async def _latest_jobs(self, count: int) -> dict[str, _Job]:
        return await self._get(f"/history?max_items={count}", dict[str, _Job])

    async def mark(self) -> str:
        return next(reversed(await self._latest_jobs(1)), "")

    async def _counts_a_shortage(self, since: str) -> bool:
        """A workflow that it refuses never enters the history."""
        for name, job in reversed((await self._latest_jobs(_RECENT_JOBS)).items()):
            if name == since:
                break
            if job.status and any(event.ran_out for _, event in job.status.messages):
                return True
        return False
