"""What the filter asks of any image generator."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from gpu_scaler.domain.names import server_key
from gpu_scaler.domain.reading import Card

_QUICK_SECONDS, _SLOW_SECONDS = 2.0, 60.0


@dataclass(frozen=True)
class GeneratorMemory:
    held_bytes: int
    # Its card, as it sees that.
    card: Card
    # How often it has run out of memory, if it counts that.
    shortages: int | None = None
    # False on the CPU, and on a Mac, whose GPU has no memory of its own.
    needs_a_card: bool = True


def card_seen(total_bytes: int, free_bytes: int) -> Card:
    return Card("generator", "0", "", max(1, total_bytes), max(0, free_bytes))


class Generator(ABC):
    def __init__(self, http: httpx.AsyncClient, url: str, authorization: str) -> None:
        self._http, self._url, self.key = http, url.strip().rstrip("/"), server_key(url)
        self._headers: Mapping[str, str] = {"Authorization": authorization} if authorization else {}

    async def _get(self, path: str) -> Any:
        async with asyncio.timeout(_QUICK_SECONDS):
            response = await self._http.get(self._url + path, headers=self._headers)
        _check(response, path)
        return response.json()

    async def _post(self, path: str, body: object = None) -> None:
        async with asyncio.timeout(_SLOW_SECONDS):
            _check(await self._http.post(self._url + path, json=body, headers=self._headers), path)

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
    async def may_have_run_out(self, before: GeneratorMemory) -> bool:
        """After a job has failed. Open WebUI drops the generator's own words."""


def _check(response: httpx.Response, path: str) -> None:
    """httpx's own error would quote the address, with any password in it."""
    if not response.is_success:
        raise ConnectionError(f"it answered {path} with status {response.status_code}")
