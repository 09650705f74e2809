"""What is known about each model, asked of Ollama once per digest."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.memory.model import Model, Resident
from gpu_scaler.core.settings.names import server_key
from gpu_scaler.faults import CHECKED_BY_THE_STATUS, note_mended, report_fault
from gpu_scaler.ollama.client import OllamaClient
from gpu_scaler.ollama.wire import description_from
from vram_estimator.settings import parse_version

SHOW_PATIENCE_SECONDS = 3.0
_ASK_AGAIN_SECONDS = 60.0
_MAX_MODELS = 128
_TO_BE_DESCRIBED = "Update Ollama, and let any proxy before it pass /api/show with answers of several megabytes."


def _subject(client: OllamaClient, name: str) -> str:
    return f"no estimate from /api/show for {name!r} on {server_key(client.url)}"


async def _describe(client: OllamaClient, name: str, digest: str) -> Model:
    try:
        version = await client.version()
        parse_version(version)
        description = await asyncio.to_thread(description_from, await client.show(name))
        note_mended(_subject(client, name))
        guess = f"the size of {name!r} on {server_key(client.url)} is a guess"
        if description.profile and description.profile.is_guessed:
            report_fault(guess, "/api/show listed no tensors, even when verbose", _TO_BE_DESCRIBED)
        else:
            note_mended(guess)
        return Model(description.files or digest, version, description)
    except Exception as error:
        if isinstance(error, UpstreamError) and error.failure.status in (400, 404) and "model" in error.failure.text:
            return Model(missing=True)
        is_down = isinstance(error, UpstreamError) and error.failure.in_transit
        report_fault(_subject(client, name), error, CHECKED_BY_THE_STATUS if is_down else _TO_BE_DESCRIBED)
        return Model()


@dataclass(frozen=True)
class _Question:
    digest: str
    asked_at: float
    task: asyncio.Task[Model]

    @property
    def is_worth_repeating(self) -> bool:
        if not self.task.done() or time.monotonic() - self.asked_at <= _ASK_AGAIN_SECONDS:
            return False
        description = self.task.result().description
        return description.profile.is_guessed if description.profile else not description.foreign


class Catalog:
    """Of one server."""

    def __init__(self) -> None:
        self._asked: dict[str, _Question] = {}
        self._version = ""

    async def _digest_on_disk(self, client: OllamaClient, name: str) -> str:
        """A load is due, so there is time to notice a new pull, or a new Ollama."""
        try:
            digests, version = await asyncio.gather(client.digests(), client.version())
        except UpstreamError:
            return self._asked[name].digest if name in self._asked else ""
        if version != self._version:
            self._version = version
            self._asked.clear()
        return digests.get(name, "")

    async def lacks(self, client: OllamaClient, name: str) -> bool:
        """For a model that is not loaded. One that has just been pulled is noticed."""
        return (await self.model(client, name, ())).missing

    def last_known(self, name: str) -> Model:
        task = self._asked[name].task if name in self._asked else None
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
        question = self._asked.get(name)
        if not question or question.digest != digest or question.is_worth_repeating:
            task = asyncio.create_task(_describe(client, name, digest))
            self._asked[name] = question = _Question(digest, time.monotonic(), task)
            if len(self._asked) > _MAX_MODELS:
                del self._asked[next(iter(self._asked))]
        if not question.task.done():
            patience = question.asked_at + SHOW_PATIENCE_SECONDS - time.monotonic()
            await asyncio.wait([question.task], timeout=max(0, patience))
        if question.task.done():
            return question.task.result()
        report_fault(
            _subject(client, name),
            f"it took over {SHOW_PATIENCE_SECONDS:.0f} s",
            "Ollama or its disk is busy, so ask again.",
        )
        return Model()
