"""The filter's own calls to one Ollama server."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import httpx

from gpu_scaler.answers import AnswerError, parsed, pieces_of, read_body
from gpu_scaler.core.errors import (
    Failure,
    FailureKind,
    UpstreamError,
    broken_connection,
    failure_from,
    no_connection,
    timed_out,
)
from gpu_scaler.core.memory.model import Resident
from gpu_scaler.ollama.routes import CHAT, EMBED, GENERATE
from gpu_scaler.ollama.wire import ErrorReply, ModelList, RenderedPrompt, RenderReply, VersionReply
from vram_estimator.settings import parse_version
from vram_estimator.units import InputError

QUICK_SECONDS = 2.0
# While a runner is being stopped, Ollama may hold back its answers.
_STOPPING_SECONDS = 15.0

_LISTS_SAFELY_SINCE = (0, 32, 4)

_SHOW_SECONDS = 30.0
_QUICKLY_PARSED_BYTES = 1 << 18

# A request with this header gets it back from `gpu-scaler serve`, with the versions of the protocol that it speaks.
PROTOCOL_HEADER, PROTOCOL = "X-GPU-Scaler", "1"
METRICS_PATH = "/metrics"
_MEETING_SECONDS, _MEET_AGAIN_SECONDS = 0.5, 60

WireT = TypeVar("WireT")


@dataclass
class Identity:
    """What an address leads to, by its latest answers: Ollama itself, or `gpu-scaler serve`."""

    # None until it has answered, and empty for Ollama.
    protocols: list[str] | None = None
    asks_again_at: float = 0
    # The valves that a `serve` was last sent, when, and the sending, which says whether it took them.
    valves: object = None
    shared_at: float = -math.inf
    sharing: asyncio.Task[bool] | None = None
    # It would not take them with the connection's key.
    refuses_the_key: bool = False
    # It can exit if it is asked for its models as one comes or goes. See service/listing.py.
    lists_unsafely: bool = False
    unloading: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_serve(self) -> bool:
        return bool(self.protocols)

    @property
    def speaks_our_protocol(self) -> bool:
        return PROTOCOL in (self.protocols or ())

    def hear_version(self, version: str) -> None:
        with contextlib.suppress(InputError):
            # A build from source calls itself 0.0.0.
            self.lists_unsafely = not self.is_serve and (0, 1) < parse_version(version) < _LISTS_SAFELY_SINCE

    def hear(self, response: httpx.Response) -> None:
        """Most errors may as well come from a proxy in between."""
        if PROTOCOL_HEADER in response.headers or response.is_success or response.status_code == httpx.codes.NOT_FOUND:
            self.protocols = response.headers.get_list(PROTOCOL_HEADER, split_commas=True)


def _lost(error: httpx.HTTPError) -> UpstreamError:
    failure = no_connection if isinstance(error, httpx.ConnectError) else broken_connection
    return UpstreamError(failure(f"Ollama: {str(error) or type(error).__name__}"))


def _unusable(path: str, error: AnswerError) -> UpstreamError:
    return UpstreamError(Failure(FailureKind.UNRELATED, f"Ollama's answer to {path} {error}", 502))


def _read(path: str, status: int, body: bytes, shape: type[WireT]) -> WireT:
    """Ollama may also report an error with status 200. A proxy's error is seldom JSON."""
    error = None
    with contextlib.suppress(AnswerError):
        error = parsed(body, ErrorReply).error
    if not httpx.codes.is_success(status):
        raise UpstreamError(failure_from(error or f"{path} was answered with status {status}", status))
    if error is not None:
        raise UpstreamError(failure_from(error))
    return parsed(body, shape)


class OllamaClient:
    def __init__(
        self,
        http: httpx.AsyncClient,
        url: str,
        headers: Mapping[str, str] | None = None,
        load_seconds: float | None = None,
        identity: Identity | None = None,
    ) -> None:
        """`load_seconds` limits the calls that may load a model. None waits for ever, as Open WebUI does by default."""
        self._http, self.url, self.load_seconds, self.identity = http, url, load_seconds, identity or Identity()
        self._headers = {**(headers or {}), PROTOCOL_HEADER: PROTOCOL}

    async def ask_for(
        self, shape: type[WireT], path: str, body: object = None, seconds: float | None = QUICK_SECONDS
    ) -> WireT:
        asking = self._http.stream("GET" if body is None else "POST", self.url + path, json=body, headers=self._headers)
        try:
            async with asyncio.timeout(seconds), asking as response:
                self.identity.hear(response)
                answer = await read_body(response)
            if len(answer) > _QUICKLY_PARSED_BYTES:
                return await asyncio.to_thread(_read, path, response.status_code, answer, shape)
            return _read(path, response.status_code, answer, shape)
        except TimeoutError as error:
            raise UpstreamError(timed_out(f"Ollama did not answer {path} in {seconds:g} s")) from error
        except httpx.HTTPError as error:
            raise _lost(error) from error
        except AnswerError as error:
            raise _unusable(path, error) from None

    async def call(self, path: str, body: object = None, seconds: float | None = QUICK_SECONDS) -> dict[str, Any]:
        return await self.ask_for(dict[str, Any], path, body, seconds)

    async def lines(self, path: str, body: object) -> AsyncGenerator[bytes, None]:
        try:
            async with self._http.stream("POST", self.url + path, json=body, headers=self._headers) as response:
                if not response.is_success:
                    _read(path, response.status_code, await read_body(response), ErrorReply)
                # Text may hold line breaks other than \n, so bytes are split.
                async for line in pieces_of(response.aiter_bytes(), b"\n"):
                    yield line
        except httpx.HTTPError as error:
            raise _lost(error) from error
        except AnswerError as error:
            raise _unusable(path, error) from None

    async def version(self) -> str:
        self.identity.hear_version(version := (await self.ask_for(VersionReply, "/api/version")).version)
        return version

    async def residents(self, seconds: float = QUICK_SECONDS) -> list[Resident]:
        if self.identity.unloading.locked():
            async with self.identity.unloading:
                pass
        return [row.as_resident() for row in (await self.ask_for(ModelList, "/api/ps", None, seconds)).models or ()]

    async def digests(self) -> dict[str, str]:
        return {row.key: row.digest for row in (await self.ask_for(ModelList, "/api/tags")).models or ()}

    async def render(self, chat: Mapping[str, Any]) -> RenderedPrompt | None:
        """The prompt that a chat turns into. An Ollama too old for that answers instead, so it gets one token."""
        body = {**chat, "stream": False, "_debug_render_only": True, "options": chat["options"] | {"num_predict": 1}}
        return (await self.ask_for(RenderReply, CHAT.path, body, self.load_seconds)).prompt

    async def show(self, model: str) -> dict[str, Any]:
        """Ollama 0.40 lists the tensors only when it is verbose, which brings the whole vocabulary too."""
        brief = await self.call("/api/show", {"model": model}, _SHOW_SECONDS)
        if not (brief.get("tensors") or brief.get("remote_host")):
            with contextlib.suppress(UpstreamError):
                return await self.call("/api/show", {"model": model, "verbose": True}, _SHOW_SECONDS)
        return brief

    async def load(
        self, model: str, options: Mapping[str, Any], keep_alive: object = None, embeds: bool = False
    ) -> None:
        body: dict[str, object] = {"model": model, "options": options, "stream": False}
        if keep_alive is not None:
            body["keep_alive"] = keep_alive
        await self.call((EMBED if embeds else GENERATE).path, body, self.load_seconds)

    async def unload(self, model: str, seconds: float) -> bool:
        """Whether it left in time. Ollama answers at once, and unloads when the model's last request has ended."""
        await self._ask_to_unload(model)
        deadline = time.monotonic() + seconds
        while any(row.name == model for row in await self.residents(_STOPPING_SECONDS)):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(0.25 if self.identity.lists_unsafely else 0.05)
            if self.identity.lists_unsafely:
                await self._ask_to_unload(model)
        return True

    async def _ask_to_unload(self, model: str) -> None:
        """Ollama takes a model out under a lock that this call needs too, so a second call returns after that."""
        ask = partial(self.call, GENERATE.path, {"model": model, "keep_alive": 0, "stream": False}, _STOPPING_SECONDS)
        if not self.identity.lists_unsafely:
            await ask()
            return
        async with self.identity.unloading:
            await ask()
            await ask()

    async def answers(self, seconds: float = QUICK_SECONDS) -> bool:
        """A refusal is an answer too, as is a proxy's "too busy". A proxy's other errors are not."""
        try:
            asking = self._http.stream("GET", f"{self.url}/api/version", headers=self._headers)
            async with asyncio.timeout(seconds), asking as response:
                self.identity.hear(response)
                body = await read_body(response)
            with contextlib.suppress(AnswerError):
                self.identity.hear_version(parsed(body, VersionReply).version)
            return not response.is_server_error or response.status_code == httpx.codes.SERVICE_UNAVAILABLE
        except (TimeoutError, httpx.HTTPError, AnswerError):
            return False

    async def hangs(self, seconds: float) -> bool:
        """Whether a `serve` neither answers nor refuses. It answers this by itself, whatever has become of Ollama."""
        try:
            asking = self._http.stream("HEAD", self.url + METRICS_PATH, headers=self._headers)
            async with asyncio.timeout(seconds), asking:
                return False
        except (TimeoutError, httpx.HTTPError) as error:
            return isinstance(error, TimeoutError)

    async def is_serve(self, is_needed: bool = False) -> bool:
        """One that has never answered is asked. Unless that `is_needed`, one that may be asleep is not waited for."""
        identity, asked_at = self.identity, time.monotonic()
        if identity.protocols is None and (is_needed or asked_at >= identity.asks_again_at):
            has_answered = await self.answers(QUICK_SECONDS if is_needed else _MEETING_SECONDS)
            # That has cost nothing, and Ollama or `serve` may be about to start.
            was_refused = not has_answered and time.monotonic() - asked_at < _MEETING_SECONDS * 0.9
            identity.asks_again_at = 0 if was_refused else asked_at + _MEET_AGAIN_SECONDS
        return identity.is_serve

    async def comes_back(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                return bool(await self.version())
            except UpstreamError:
                await asyncio.sleep(0.25)
        return False
