"""One Ollama server: what the filter can see of it, and what it can do there besides chat."""

import asyncio
import time
from dataclasses import dataclass, replace

from gpu_scaler.core.model import Model, Resident
from gpu_scaler.core.observation import Observation
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.catalog import Catalog
from gpu_scaler.ollama.client import OllamaClient
from gpu_scaler.sensors.sampler import Sampler
from gpu_scaler.service.journal import Journal

# The keeper lists the models every 3 s.
_RECENT_SECONDS = 4


@dataclass
class LastListing:
    """The loaded models as this worker last saw them, with the reading that went with that."""

    seen: Observation | None = None

    def may_stand_for(self, model: str, now: float) -> bool:
        """A model that is wholly on the GPU cannot leave or move without the reading showing it."""
        row = self.seen.row_of(model) if self.seen and 0 <= now - self.seen.at < _RECENT_SECONDS else None
        is_staying = row is not None and row.expires_at > now + _RECENT_SECONDS
        return bool(row and is_staying and self.seen and self.seen.reading and 0 < row.size_bytes == row.vram_bytes)


@dataclass(frozen=True)
class Server:
    key: str
    client: OllamaClient
    catalog: Catalog
    sampler: Sampler | None
    vram_bytes: int
    journal: Journal
    last_listing: LastListing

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
            self.last_listing.seen = None
            # A reading means nothing without knowing how much of it is the model's own.
            return Observation(at=at, model=self.catalog.last_known(model), listed=False)
        facts = await self.catalog.model(self.client, model, residents) if model else Model()
        residents = await self.catalog.with_twins(self.client, model, residents)
        if self.sampler and reading:
            seen = Observation(at=at, model=facts, residents=residents, reading=reading, history=self.sampler.history)
        else:
            seen = Observation(at=at, model=facts, residents=residents, vram_bytes=self.vram_bytes)
        self.journal.see(seen)
        self.last_listing.seen = seen
        return seen

    async def glance(self, model: str) -> Observation:
        """A look that spares the call to /api/ps if the cards are just as they were at a recent one."""
        at, seen = time.time(), self.last_listing.seen
        if (
            seen
            and self.sampler
            and self.last_listing.may_stand_for(model, at)
            and await self.sampler.read() == seen.reading
        ):
            facts = await self.catalog.model(self.client, model, seen.residents)
            return replace(
                seen, at=at, model=facts, residents=await self.catalog.with_twins(self.client, model, seen.residents)
            )
        return await self.look(model)

    async def unload(self, model: str, seconds: float) -> bool:
        with failing_open(f"cannot unload {model!r} on {self.key}"):
            return await self.client.unload(model, seconds)
        return False
