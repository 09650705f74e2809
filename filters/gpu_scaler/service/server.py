"""One Ollama server: what the filter can see of it, and what it can do there besides chat."""

import asyncio
import time
from dataclasses import dataclass

from gpu_scaler.domain.model import Model, Resident
from gpu_scaler.domain.observation import Observation
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.catalog import Catalog
from gpu_scaler.ollama.client import OllamaClient
from gpu_scaler.sensors.sampler import Sampler


@dataclass(frozen=True)
class Server:
    key: str
    client: OllamaClient
    catalog: Catalog
    sampler: Sampler | None
    vram_bytes: int

    @property
    def state_key(self) -> str:
        return f"server {self.key}"

    async def _residents(self) -> list[Resident] | None:
        with failing_open(f"no list of loaded models from {self.key}"):
            return await self.client.residents()
        return None

    async def look(self, model: str, steady: bool = False) -> Observation:
        """`steady` is for just after an unload or a crash. With no `model`, it looks at the cards alone."""
        at, reading = time.time(), None
        if self.sampler:
            sensing = self.sampler.read_when_steady() if steady else self.sampler.read()
            residents, reading = await asyncio.gather(self._residents(), sensing)
        else:
            residents = await self._residents()
        if residents is None:
            # A reading means nothing without knowing how much of it is the model's own.
            return Observation(at=at, model=self.catalog.last_known(model), listed=False)
        facts = await self.catalog.model(self.client, model, residents) if model else Model()
        residents = await self.catalog.with_twins(self.client, model, residents)
        if self.sampler and reading:
            return Observation(at=at, model=facts, residents=residents, reading=reading, history=self.sampler.history)
        return Observation(at=at, model=facts, residents=residents, vram_bytes=self.vram_bytes)

    async def unload(self, model: str, seconds: float) -> bool:
        with failing_open(f"cannot unload {model!r} on {self.key}"):
            return await self.client.unload(model, seconds)
        return False
