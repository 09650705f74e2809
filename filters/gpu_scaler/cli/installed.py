"""gpu-scaler estimate: the models that an Ollama has."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import ValidationError

from gpu_scaler.addresses import is_this_machine
from gpu_scaler.cli.subjects import Subject
from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.settings.names import model_key, server_key
from gpu_scaler.ollama.client import OllamaClient
from gpu_scaler.ollama.wire import description_from
from gpu_scaler.transport import async_client
from vram_estimator import InputError, Profile, profile_from_show
from vram_estimator.settings import NEWEST_OLLAMA

AnswerT = TypeVar("AnswerT")


class NotInstalledError(InputError):
    """Ollama does not have the model, or does not answer."""


class Installed:
    def __init__(self, address: str) -> None:
        self._address, self.key, self._version = address, server_key(address), ""

    def _ask(self, question: Callable[[OllamaClient], Awaitable[AnswerT]]) -> AnswerT:
        async def ask() -> AnswerT:
            async with async_client() as http:
                client = OllamaClient(http, self._address)
                self._version = await client.version()
                return await question(client)

        return asyncio.run(ask())

    def names(self) -> list[str]:
        try:
            return sorted(self._ask(OllamaClient.digests))
        except UpstreamError as error:
            raise InputError(f"no model was named, and Ollama at {self.key} cannot list its own: {error}") from None

    def subject(self, name: str) -> Subject:
        try:
            reply, residents = self._ask(lambda client: asyncio.gather(client.show(name), client.residents()))
            description = description_from(reply)
        except (UpstreamError, ValidationError) as error:
            raise NotInstalledError(f"Ollama at {self.key} cannot describe it: {error}") from None
        if description.foreign:
            raise InputError(f"{name} runs in Ollama's cloud or on MLX, which cannot be estimated")
        row = next((row for row in residents if row.name == model_key(name)), None)
        return Subject(
            name,
            profile_from_show(reply),
            self._version,
            description.options,
            held_bytes=sum(each.vram_bytes for each in residents),
            on_this_machine=is_this_machine(self.key),
            server=self.key,
            loaded_context=row.context if row else 0,
        )

    def once_pulled(self, name: str, profile: Profile) -> Subject:
        """As this Ollama would run it, or else the newest."""
        is_elsewhere = bool(self._version) and not is_this_machine(self.key)
        return Subject(name, profile, self._version or NEWEST_OLLAMA, on_this_machine=not is_elsewhere, server=self.key)
