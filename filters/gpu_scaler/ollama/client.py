"""Side calls to one Ollama server, and its replies as typed values."""

import asyncio
import json
import re
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import httpx

from gpu_scaler.domain.names import model_key
from gpu_scaler.domain.ollama_errors import Failure, FailureKind, UpstreamError, failure_from
from gpu_scaler.domain.state import RunnerOptions
from vram_estimator.profile import Profile, profile_from_show

QUICK_SECONDS = 2.0
# While a runner is being stopped, Ollama may hold back its answers.
_STOPPING_SECONDS = 15.0
# A change to any of these reloads the model, as does one to num_gpu.
RUNNER_OPTIONS = ("num_ctx", "num_batch", "main_gpu", "use_mmap", "num_thread", "draft_num_predict")
# /api/show prints a Modelfile's large numbers like 1.024e+06.
_NUMBER = r"\s*-?\d{1,9}(\.\d{0,20})?([eE]\+?\d{1,2})?\s*"


def whole_number(value: object) -> int | None:
    if isinstance(value, int | float | str) and re.fullmatch(_NUMBER, str(value)):
        number = float(value)
        return int(number) if number.is_integer() and abs(number) < 1e9 else None
    return None


def _option_value(value: object) -> int | bool | None:
    return {"true": True, "false": False}.get(str(value).strip().lower(), whole_number(value))


def runner_options(options: Mapping[str, Any]) -> RunnerOptions:
    typed = {name: _option_value(options.get(name)) for name in RUNNER_OPTIONS}
    return {name: value for name, value in typed.items() if value is not None}


def layer_ceiling(options: Mapping[str, Any]) -> int | None:
    count = whole_number(options.get("num_gpu"))
    return count if count is not None and count >= 0 else None


@dataclass(frozen=True)
class Resident:
    """A line of /api/ps."""

    name: str
    digest: str
    size_bytes: int
    vram_bytes: int
    # 0 where Ollama is too old to say.
    context: int = 0
    expires_at: float = 0.0
    # Ollama runs one copy of a model's files, whatever names they have, and lists it under the name that loaded it.
    twins: frozenset[str] = frozenset()

    @property
    def names(self) -> frozenset[str]:
        return self.twins | {self.name}


@dataclass(frozen=True)
class Description:
    """What /api/show says."""

    profile: Profile | None = None
    # The Modelfile's own runner options, and its num_gpu.
    options: RunnerOptions = field(default_factory=dict)
    ceiling: int | None = None
    # It runs in Ollama's cloud or on MLX, where num_gpu means nothing.
    foreign: bool = False
    # Its template may close a trailing assistant message, so that the model starts a new answer.
    may_close_turn: bool = False
    # From 0.30 on, llama-server may apply the template in the GGUF file, and then says a trailing message again.
    uses_own_template: bool = False
    # Stands for the files that are loaded: weights, projectors, adapters and draft. Empty if they are not named.
    files: str = ""


def modelfile_parameters(reply: Mapping[str, Any]) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) +(\S+)$", str(reply.get("parameters", "")), re.M))


def description_from(reply: Mapping[str, Any]) -> Description:
    if reply.get("remote_host") or (reply.get("details") or {}).get("format") == "safetensors":
        return Description(foreign=True)
    parameters = modelfile_parameters(reply)
    template, modelfile = str(reply.get("template", "")), str(reply.get("modelfile", ""))
    may_close = "messages" in template.lower() or bool(reply.get("renderer")) or "\nRENDERER " in modelfile
    return Description(
        profile=profile_from_show(reply),
        options=runner_options(parameters),
        ceiling=layer_ceiling(parameters),
        may_close_turn=may_close,
        uses_own_template="{%" in template,
        files=" ".join(re.findall(r"^(?:FROM|ADAPTER|DRAFT) .*sha256-(\w{16})\w{48}$", modelfile, re.M)[:8]),
    )


def _resident(row: Mapping[str, Any]) -> Resident:
    expires_at = datetime.fromisoformat(row["expires_at"]).timestamp() if row.get("expires_at") else 0.0
    sizes = (int(row.get(name) or 0) for name in ("size", "size_vram", "context_length"))
    size, vram, context = sizes
    return Resident(model_key(row.get("name") or row["model"]), row.get("digest", ""), size, vram, context, expires_at)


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

    async def version(self) -> str:
        return str((await self.call("/api/version"))["version"])

    async def residents(self, seconds: float = QUICK_SECONDS) -> list[Resident]:
        return [_resident(row) for row in (await self.call("/api/ps", None, seconds))["models"] or []]

    async def digests(self) -> dict[str, str]:
        rows = (await self.call("/api/tags"))["models"] or []
        return {model_key(row.get("name") or row["model"]): row.get("digest", "") for row in rows}

    async def show(self, model: str) -> dict[str, Any]:
        return await self.call("/api/show", {"model": model}, 30)

    async def load(
        self, model: str, options: Mapping[str, Any], keep_alive: object = None, embeds: bool = False
    ) -> None:
        body: dict[str, object] = {"model": model, "options": options, "stream": False}
        if keep_alive is not None:
            body["keep_alive"] = keep_alive
        await self.call("/api/embed" if embeds else "/api/generate", body, self.load_seconds)

    async def unload(self, model: str, seconds: float) -> bool:
        """Whether it left in time. Ollama answers at once, and unloads when the model's last request has ended."""
        await self.call("/api/generate", {"model": model, "keep_alive": 0, "stream": False}, _STOPPING_SECONDS)
        deadline = time.monotonic() + seconds
        while any(row.name == model for row in await self.residents(_STOPPING_SECONDS)):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(0.05)
        return True

    async def comes_back(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                return bool(await self.version())
            except UpstreamError:
                await asyncio.sleep(0.25)
        return False
