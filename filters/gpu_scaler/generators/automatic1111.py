"""Automatic1111, and Forge, which has the same API."""

from gpu_scaler.generators.generator import Generator, GeneratorMemory, card_seen
from vram_estimator.units import MIB

# Less than any checkpoint takes.
_UNLOADED_BYTES = 512 * MIB


class Automatic1111(Generator):
    async def memory(self) -> GeneratorMemory:
        cuda = (await self._get("/sdapi/v1/memory"))["cuda"]
        if "error" in cuda:
            return GeneratorMemory(0, card_seen(0, 0), needs_a_card=False)
        card = card_seen(int(cuda["system"]["total"]), int(cuda["system"]["free"]))
        return GeneratorMemory(int(cuda["reserved"]["current"]), card, cuda.get("events", {}).get("oom"))

    async def is_working(self) -> bool:
        progress = await self._get("/sdapi/v1/progress?skip_current_image=true")
        return bool(progress["progress"] or progress["state"].get("job_count") or progress["state"].get("job"))

    async def free(self) -> None:
        await self._post("/sdapi/v1/unload-checkpoint")

    async def prepare(self, memory: GeneratorMemory) -> None:
        """Automatic1111 does not move its checkpoint back by itself. Forge does, and ignores this."""
        if memory.held_bytes < _UNLOADED_BYTES:
            await self._post("/sdapi/v1/reload-checkpoint")

    async def may_have_run_out(self, before: GeneratorMemory) -> bool:
        return before.shortages is None or (await self.memory()).shortages != before.shortages
