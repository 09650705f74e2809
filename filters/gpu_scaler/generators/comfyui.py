"""ComfyUI."""

import json
import re

from gpu_scaler.generators.generator import Generator, GeneratorMemory, card_seen

_RAN_OUT = re.compile(r"OutOfMemory|out of memory|Allocation on device", re.I)


class ComfyUI(Generator):
    async def memory(self) -> GeneratorMemory:
        device = (await self._get("/system_stats"))["devices"][0]
        # What it counts as free includes what PyTorch has reserved and is not using.
        card = card_seen(int(device["vram_total"]), int(device["vram_free"]) - int(device["torch_vram_free"]))
        # Where PyTorch does not count what it holds, ComfyUI gives the size of all the memory.
        held_bytes = int(device["torch_vram_total"]) if device["torch_vram_total"] < device["vram_total"] else 0
        return GeneratorMemory(held_bytes, card, needs_a_card=device.get("type") not in ("cpu", "mps"))

    async def is_working(self) -> bool:
        queue = await self._get("/queue")
        return bool(queue["queue_running"] or queue["queue_pending"])

    async def free(self) -> None:
        await self._post("/free", {"unload_models": True, "free_memory": True})

    async def prepare(self, memory: GeneratorMemory) -> None:
        """It loads what a job needs by itself."""

    async def may_have_run_out(self, before: GeneratorMemory) -> bool:
        jobs = list((await self._get("/history?max_items=1")).values())
        return not jobs or bool(_RAN_OUT.search(json.dumps(jobs[-1].get("status"))))
