"""What the filter asks of any program that takes turns on the card. Only the first three questions need an answer."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeVar

import httpx

from gpu_scaler.addresses import are_on_one_machine
from gpu_scaler.answers import AnswerError, parsed, read_body
from gpu_scaler.core.memory.cards import Card
from gpu_scaler.core.settings.names import server_key

_QUICK_SECONDS, _SLOW_SECONDS = 2.0, 60.0
ShapeT = TypeVar("ShapeT")


@dataclass(frozen=True)
class Holdings:
    # By model, what it holds at least, which may be 0. A tenant that is asked to let go as a whole has the one entry
    # "", and one that runs on the CPU or a Mac has none.
    counted_bytes: Mapping[str, int]
    # Its card, as the driver tells it that.
    card: Card | None = None
    # By model, the size of its weights, on the card or not.
    weights_bytes: Mapping[str, int] = field(default_factory=dict)
    # Whether `card` is sure to show other programs too, as it does on Linux.
    sees_other_programs: bool = False

    def spare_bytes(self, listed_bytes: int) -> int | None:
        """What is free on its card while Ollama's models hold this much. It is below 0 once something spills."""
        if not (card := self.card):
            return None
        shown_bytes = card.total_bytes - card.free_bytes - sum(self.counted_bytes.values())
        # /api/ps can be 50% too high.
        shows_them = not card.hides_other_programs and (self.sees_other_programs or 2 * shown_bytes >= listed_bytes)
        return card.free_bytes if shows_them else card.free_bytes - listed_bytes

    def card_beside(self, listed_bytes: int) -> Card | None:
        """As a sensor would read it, but for the programs that the tenant cannot see."""
        return self.card and replace(self.card, free_bytes=max(0, self.spare_bytes(listed_bytes) or 0))


def card_seen(total_bytes: int, free_bytes: int, spills: bool = False) -> Card:
    return Card("tenant", "0", "", max(1, total_bytes), min(total_bytes, max(0, free_bytes)), spills, spills)


class Tenant(ABC):
    # What people call it, and what they call one of its jobs.
    label: ClassVar[str]
    purpose: ClassVar[str]
    # Its jobs may be ordered elsewhere than in Open WebUI, so it is asked twice a second whether it has one.
    has_a_queue: ClassVar[bool] = False
    # What it leaves free when it fits a model by itself.
    margin_bytes: ClassVar[int] = 0

    def __init__(self, http: httpx.AsyncClient, url: str, authorization: str) -> None:
        self._http, self.url, self.key = http, url.strip().rstrip("/"), server_key(url)
        self.authorization = authorization
        # The keys of the Ollama that the admin has said it shares a machine with. Empty if addresses are to tell.
        self.beside: tuple[str, ...] = ()
        self._headers: Mapping[str, str] = {"Authorization": authorization} if authorization else {}
        # By its latest answer.
        self.refuses_the_key = False

    @asynccontextmanager
    async def _answer(
        self, method: str, path: str, body: object = None, seconds: float = _QUICK_SECONDS
    ) -> AsyncIterator[httpx.Response]:
        asking = self._http.stream(method, self.url + path, json=body, headers=self._headers)
        async with asyncio.timeout(seconds), asking as response:
            self.refuses_the_key = response.status_code == httpx.codes.UNAUTHORIZED
            if not response.is_success:
                raise ConnectionError(f"it answered {path} with status {response.status_code}")
            yield response

    async def _call(self, method: str, path: str, body: object, seconds: float) -> bytes:
        async with self._answer(method, path, body, seconds) as response:
            return await read_body(response)

    async def _get(self, path: str, shape: type[ShapeT]) -> ShapeT:
        try:
            return await asyncio.to_thread(parsed, await self._call("GET", path, None, _QUICK_SECONDS), shape)
        except AnswerError as error:
            raise ConnectionError(f"its answer to {path} {error}") from None

    async def _post(self, path: str, body: object = None) -> None:
        await self._call("POST", path, body, _SLOW_SECONDS)

    def is_beside(self, server: str) -> bool:
        return server in self.beside if self.beside else are_on_one_machine(self.key, server)

    @abstractmethod
    async def holdings(self) -> Holdings: ...

    @abstractmethod
    async def is_working(self, model: str) -> bool: ...

    @abstractmethod
    async def let_go(self, model: str) -> None:
        """Asks it to give that memory back, which may take a while longer."""

    async def model_behind(self, name: str) -> str:
        """What it would load on this machine for a chat that names this. Empty if nothing."""
        return name

    async def prepare(self, model: str, holdings: Holdings) -> None:
        """Undoes `let_go` before a job, if it does not do that by itself."""
        return

    async def mark(self) -> str:
        """Changes with any job that leaves it holding memory, or that runs out of it."""
        return ""

    async def _counts_a_shortage(self, since: str) -> bool | None:
        return False

    async def has_run_out(self, since: str | None) -> bool | None:
        """Of memory, since that mark. None where that is not known. Open WebUI drops the tenant's own words."""
        with suppress(OSError, httpx.HTTPError):
            return None if since is None else await self._counts_a_shortage(since)
        return None


class ImageGenerator(Tenant):
    label, purpose, has_a_queue = "the image generator", "an image", True
