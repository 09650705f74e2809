"""The filter's own calls to one Ollama server."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from gpu_scaler.domain.model import Resident
from gpu_scaler.domain.ollama_errors import Failure, FailureKind, UpstreamError, failure_from
from gpu_scaler.ollama.routes import CHAT, EMBED, GENERATE
from gpu_scaler.ollama.wire import ModelList, RenderedPrompt, RenderReply, VersionReply

QUICK_SECONDS = 2.0
# While a runner is being stopped, Ollama may hold back its answers.
_STOPPING_SECONDS = 15.0

WireT = TypeVar("WireT", bound=BaseModel)


class OllamaClient:
    def __init__(
        self,
        http: httpx.AsyncClient,
        url: str,
        headers: Mapping[str, str] | None = None,
        load_seconds: float | None = None,
    ) -> None:
        """`load_seconds` limits the calls that may load a model. None waits for ever, as Open WebUI does by default."""
        self._http, self.url, self._headers, self.load_seconds = http, url, dict(headers or {}), load_seconds

    async def call(self, path: str, body: object = None, seconds: float | None = QUICK_SECONDS) -> dict[str, Any]:
        method = "GET" if body is None else "POST"
        try:
            async with asyncio.timeout(seconds):
                response = await self._http.request(method, self.url + path, json=body, headers=self._headers)
        except TimeoutError as error:
            raise UpstreamError(
                Failure(FailureKind.UNRELATED, f"Ollama did not answer {path} in {seconds:g} s")
            ) from error
        except httpx.HTTPError as error:
            raise UpstreamError(failure_from(f"Ollama: {str(error) or type(error).__name__}")) from error
        try:
            reply = await asyncio.to_thread(response.json) if len(response.content) > 1 << 18 else response.json()
        except (json.JSONDecodeError, UnicodeDecodeError):
            reply = None
        if not isinstance(reply, dict):
            text = f"Ollama answered {path} with status {response.status_code} and no JSON object"
            raise UpstreamError(Failure(FailureKind.UNRELATED, text, 502))
        if "error" in reply or not response.is_success:
            status = 500 if response.is_success else response.status_code
            raise UpstreamError(failure_from(reply.get("error", f"status {status}"), status))
        return reply

    async def lines(self, path: str, body: object) -> AsyncGenerator[bytes, None]:
        try:
            async with self._http.stream("POST", self.url + path, json=body, headers=self._headers) as response:
                # An error comes as one line of JSON too. Text may hold line breaks other than \n, so split bytes.
                rest = b""
                async for chunk in response.aiter_bytes():
                    *whole, rest = (rest + chunk).split(b"\n")
                    for line in whole:
                        yield line + b"\n"
                yield rest
        except httpx.HTTPError as error:
            raise UpstreamError(failure_from(f"Ollama: {str(error) or type(error).__name__}")) from error

    async def _ask_for(
        self, kind: type[WireT], path: str, body: object = None, seconds: float | None = QUICK_SECONDS
    ) -> WireT:
        try:
            return kind.model_validate(await self.call(path, body, seconds))
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            text = f"Ollama answered {path} with no usable {field!r}"
            raise UpstreamError(Failure(FailureKind.UNRELATED, text, 502)) from None

    async def version(self) -> str:
        return (await self._ask_for(VersionReply, "/api/version")).version

    async def residents(self, seconds: float = QUICK_SECONDS) -> list[Resident]:
        return [row.as_resident() for row in (await self._ask_for(ModelList, "/api/ps", None, seconds)).models or ()]

    async def digests(self) -> dict[str, str]:
        return {row.key: row.digest for row in (await self._ask_for(ModelList, "/api/tags")).models or ()}

    async def render(self, chat: Mapping[str, Any]) -> RenderedPrompt | None:
        """The prompt that a chat turns into. An Ollama too old for that answers instead, so it gets one token."""
        body = {**chat, "stream": False, "_debug_render_only": True, "options": chat["options"] | {"num_predict": 1}}
        return (await self._ask_for(RenderReply, CHAT.path, body, self.load_seconds)).prompt

    async def show(self, model: str) -> dict[str, Any]:
        return await self.call("/api/show", {"model": model}, 30)

    async def load(
        self, model: str, options: Mapping[str, Any], keep_alive: object = None, embeds: bool = False
    ) -> None:
        body: dict[str, object] = {"model": model, "options": options, "stream": False}
        if keep_alive is not None:
            body["keep_alive"] = keep_alive
        await self.call((EMBED if embeds else GENERATE).path, body, self.load_seconds)

    async def unload(self, model: str, seconds: float) -> bool:
        """Whether it left in time. Ollama answers at once, and unloads when the model's last request has ended."""
        await self.call(GENERATE.path, {"model": model, "keep_alive": 0, "stream": False}, _STOPPING_SECONDS)
        deadline = time.monotonic() + seconds
        while any(row.name == model for row in await self.residents(_STOPPING_SECONDS)):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(0.05)
        return True

    async def answers(self, seconds: float = QUICK_SECONDS) -> bool:
        """A refusal is an answer too, as is a proxy's "too busy". A proxy's other errors are not."""
        try:
            async with asyncio.timeout(seconds):
                response = await self._http.get(f"{self.url}/api/version", headers=self._headers)
            return not response.is_server_error or response.status_code == httpx.codes.SERVICE_UNAVAILABLE
        except (TimeoutError, httpx.HTTPError):
            return False

    async def comes_back(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                return bool(await self.version())
            except UpstreamError:
                await asyncio.sleep(0.25)
        return False
