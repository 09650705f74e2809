"""What is known about each model, asked of Ollama once per digest."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gpu_scaler.domain.names import server_key
from gpu_scaler.domain.ollama_errors import UpstreamError
from gpu_scaler.domain.sizing import Sizing
from gpu_scaler.faults import report_fault
from gpu_scaler.ollama.client import Description, OllamaClient, Resident, description_from
from vram_estimator.pricing import Pricing
from vram_estimator.settings import LLAMA_SERVER_SINCE, Settings, parse_version

SHOW_PATIENCE_SECONDS = 3.0
_ASK_AGAIN_SECONDS = 60.0
_MAX_MODELS = 128
_MAX_SIZINGS = 16


@dataclass
class Model:
    # Changes when the model does. Empty if that is not known.
    digest: str = ""
    ollama_version: str = ""
    description: Description = field(default_factory=Description)
    missing: bool = False
    _sizings: dict[tuple[Settings, int | None, int | None], Sizing] = field(default_factory=dict)

    @property
    def runs_llama_server(self) -> bool:
        return bool(self.ollama_version) and parse_version(self.ollama_version) >= LLAMA_SERVER_SINCE

    def sizing(self, settings: Settings, overhead_bytes: int | None, reserve_bytes: int | None) -> Sizing | None:
        key = settings, overhead_bytes, reserve_bytes
        if self.description.profile and key not in self._sizings:
            if len(self._sizings) >= _MAX_SIZINGS:
                self._sizings.clear()
            self._sizings[key] = Sizing(Pricing(self.description.profile, settings), overhead_bytes, reserve_bytes)
        return self._sizings.get(key)


def _subject(client: OllamaClient, name: str) -> str:
    return f"no estimate from /api/show for {name!r} on {server_key(client.url)}"


async def _describe(client: OllamaClient, name: str, digest: str) -> Model:
    try:
        version = await client.version()
        parse_version(version)
        description = await asyncio.to_thread(description_from, await client.show(name))
        return Model(description.files or digest, version, description)
    except Exception as error:
        if isinstance(error, UpstreamError) and error.failure.status in (400, 404) and "model" in error.failure.text:
            return Model(missing=True)
        report_fault(_subject(client, name), error)
        return Model()


class Catalog:
    """Of one server."""

    def __init__(self) -> None:
        self._asked: dict[str, tuple[str, float, asyncio.Task[Model]]] = {}
        self._version = ""

    async def _digest_on_disk(self, client: OllamaClient, name: str) -> str:
        """A load is due, so there is time to notice a new pull, or a new Ollama."""
        try:
            digests, version = await asyncio.gather(client.digests(), client.version())
        except (UpstreamError, LookupError, TypeError, AttributeError):
            return self._asked[name][0] if name in self._asked else ""
        if version != self._version:
            self._version = version
            self._asked.clear()
        return digests.get(name, "")

    def last_known(self, name: str) -> Model:
        task = self._asked[name][2] if name in self._asked else None
        return task.result() if task and task.done() else Model()

    async def with_twins(self, client: OllamaClient, name: str, residents: Sequence[Resident]) -> list[Resident]:
        """A model that is not listed may be loaded under another name, and only /api/show tells."""
        if self.last_known(name).description.files and all(row.name != name for row in residents):
            await asyncio.gather(*(self.model(client, row.name, residents) for row in residents))
        files = {known: file for known in self._asked if (file := self.last_known(known).description.files)}
        return [
            replace(row, twins=frozenset(known for known, file in files.items() if file == files.get(row.name)))
            for row in residents
        ]

    async def model(self, client: OllamaClient, name: str, residents: Sequence[Resident]) -> Model:
        digest = next((row.digest for row in residents if row.name == name), None)
        digest = await self._digest_on_disk(client, name) if digest is None else digest
        known_digest, asked_at, task = self._asked.get(name, (None, 0.0, None))
        failed = task and task.done() and not (task.result().description.profile or task.result().description.foreign)
        if not task or known_digest != digest or (failed and time.monotonic() - asked_at > _ASK_AGAIN_SECONDS):
            asked_at, task = time.monotonic(), asyncio.create_task(_describe(client, name, digest))
            self._asked[name] = digest, asked_at, task
            if len(self._asked) > _MAX_MODELS:
                del self._asked[next(iter(self._asked))]
        if not task.done():
            await asyncio.wait([task], timeout=max(0, asked_at + SHOW_PATIENCE_SECONDS - time.monotonic()))
        if task.done():
            return task.result()
        report_fault(_subject(client, name), f"it took over {SHOW_PATIENCE_SECONDS:.0f} s")
        return Model()
