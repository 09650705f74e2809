"""What the filter asks of any image generator."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import httpx

from gpu_scaler.answers import AnswerError, parsed, read_body
from gpu_scaler.core.cards import Card
from gpu_scaler.core.names import server_key

_QUICK_SECONDS, _SLOW_SECONDS = 2.0, 60.0
ShapeT = TypeVar("ShapeT")


@dataclass(frozen=True)
class GeneratorMemory:
    # It holds at least this much. ComfyUI keeps its weights where it does not count them.
    counted_bytes: int
    # Its card, as the driver tells it that.
    card: Card
    # False on the CPU, and on a Mac, whose GPU has no memory of its own.
    needs_a_card: bool = True


def card_seen(total_bytes: int, free_bytes: int) -> Card:
    return Card("generator", "0", "", max(1, total_bytes), min(total_bytes, max(0, free_bytes)))


class Generator(ABC):
    def __init__(self, http: httpx.AsyncClient, url: str, authorization: str) -> None:
        self._http, self._url, self.key = http, url.strip().rstrip("/"), server_key(url)
        self._headers: Mapping[str, str] = {"Authorization": authorization} if authorization else {}

    async def _call(self, method: str, path: str, body: object, seconds: float) -> bytes:
        asking = self._http.stream(method, self._url + path, json=body, headers=self._headers)
        async with asyncio.timeout(seconds), asking as response:
            if not response.is_success:
                raise ConnectionError(f"it answered {path} with status {response.status_code}")
            return await read_body(response)

    async def _get(self, path: str, shape: type[ShapeT]) -> ShapeT:
        try:
            return await asyncio.to_thread(parsed, await self._call("GET", path, None, _QUICK_SECONDS), shape)
        except AnswerError as error:
            raise ConnectionError(f"its answer to {path} {error}") from None

    async def _post(self, path: str, body: object = None) -> None:
        await self._call("POST", path, body, _SLOW_SECONDS)

    @abstractmethod
    async def memory(self) -> GeneratorMemory: ...

    @abstractmethod
    async def is_working(self) -> bool: ...

    @abstractmethod
    async def free(self) -> None:
        """Asks it to give its memory back, which may take a while longer."""

    @abstractmethod
    async def prepare(self, memory: GeneratorMemory) -> None:
        """Undoes `free` before a job, if that is needed."""

    @abstractmethod
    async def mark(self) -> str:
        """Changes with any job that leaves it holding memory, or that runs out of it."""

    @abstractmethod
    async def may_have_run_out(self, since: str) -> bool:
        """After a job has failed, and since that mark. Open WebUI drops the generator's own words."""
