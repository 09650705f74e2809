"""One call of Open WebUI's sender, and its further attempts."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from gpu_scaler.core.errors import (
    BAD_GATEWAY,
    Failure,
    UpstreamError,
    broken_connection,
    failure_from,
    no_connection,
    timed_out,
)
from gpu_scaler.core.settings.names import is_alias_of
from gpu_scaler.ollama.routes import Attempt, Route
from gpu_scaler.openwebui.host import Connection, auth_headers, http_error
from gpu_scaler.service.headers import CUT, PLACEMENT
from gpu_scaler.service.retry import DROPPED

# Open WebUI's words in place of an error that is not JSON. That is a proxy's page, since Ollama and `serve` send none.
_NOT_JSON = "Open WebUI: Server Connection Error"


def failure_of_the_host(error: Exception) -> Failure:
    """Open WebUI raises an HTTPException in place of aiohttp's error, which stays behind as its context."""
    text, status = str(getattr(error, "detail", error)) or type(error).__name__, getattr(error, "status_code", 500)
    match error.__context__ if hasattr(error, "status_code") else error:
        case aiohttp.ClientConnectorError():
            return no_connection(text)
        case TimeoutError():
            return timed_out(text)
        case aiohttp.ClientConnectionError() | aiohttp.ClientPayloadError():
            return broken_connection(text)
    is_a_proxys_page = text == _NOT_JSON and status == BAD_GATEWAY
    return broken_connection(text, status) if is_a_proxys_page else failure_from(text, status)


@dataclass
class Call:
    send: Callable[..., Awaitable[Any]]
    arguments: dict[str, Any]
    route: Route
    payload: dict[str, Any]
    # The host's own exception for the latest failure, to pass on unchanged.
    raised: Exception | None = None
    # Those with the latest stream that are for the client.
    headers_of_serve: dict[str, str] = field(default_factory=dict)

    @property
    def base_url(self) -> str:
        return str(self.arguments["url"]).removesuffix(self.route.path)

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.arguments.get("metadata") or {}

    @property
    def is_task(self) -> bool:
        """A title, tags or another request that Open WebUI makes by itself."""
        return bool(self.metadata.get("task"))

    @property
    def goes_to_the_client(self) -> bool:
        """Whether Open WebUI passes the answer on unread, as it does under /ollama."""
        path = getattr(getattr(self.arguments.get("request"), "url", None), "path", "")
        return f"/ollama{self.route.path}" in path and not self.route.embeds

    def is_for_any_of(self, base_models: list[str]) -> bool:
        """Tasks and direct calls go by their base model. A chat whose model has this filter comes with a turn."""
        goes_by_model = not self.metadata or self.is_task
        return goes_by_model and any(is_alias_of(name, self.payload.get("model", "")) for name in base_models)

    async def auth_headers(self) -> dict[str, str]:
        connection = Connection(self.base_url, self.arguments.get("key"), self.arguments.get("api_config") or {})
        return await auth_headers(connection, self.arguments.get("request"), self.arguments.get("user"))

    def turn_to(self, connection: Connection, model: str) -> None:
        """Nothing of the earlier connection stays."""
        self.arguments = self.arguments | {"url": connection.url + self.route.path, "key": connection.key}
        if "api_config" in self.arguments:
            self.arguments["api_config"] = connection.config
        self.change(model=model)

    def change(self, **fields: object) -> None:
        if any(self.payload.get(name) != value for name, value in fields.items()):
            self.payload = self.payload | fields
            self.arguments["payload"] = json.dumps(self.payload)

    @property
    def streams(self) -> bool:
        """Open WebUI relays /api/generate as a stream even when Ollama was asked for one object."""
        return (
            self.route.streams and bool(self.arguments.get("stream", True)) and self.payload.get("stream") is not False
        )

    async def _send(self, attempt: Attempt, stream: bool) -> Any:
        changes: dict[str, Any] = {"url": self.base_url + attempt.route.path, "stream": stream}
        if attempt.payload is not self.payload:
            changes["payload"] = json.dumps({**attempt.payload, "model": self.payload["model"]})
        if "passthrough" in self.arguments:
            changes["passthrough"] = False
        try:
            return await self.send(**self.arguments | changes)
        except Exception as error:
            self.raised = error
            raise UpstreamError(failure_of_the_host(error)) from error

    async def whole(self, attempt: Attempt) -> dict[str, Any]:
        answer = await self._send(attempt, stream=False)
        # An answer on /v1/responses always has this field, and it is null when all is well.
        if not isinstance(answer, dict) or answer.get("error"):
            raise UpstreamError(failure_from(answer["error"]) if isinstance(answer, dict) else DROPPED)
        return answer

    async def lines(self, attempt: Attempt) -> AsyncGenerator[bytes, None]:
        response = await self._send(attempt, stream=True)
        self.headers_of_serve = {name: response.headers[name] for name in (PLACEMENT, CUT) if name in response.headers}
        try:
            async for line in response.body_iterator:
                yield line
        except Exception as error:
            raise UpstreamError(failure_of_the_host(error)) from error
        finally:
            # Newer versions close the connection with the iterator, and older ones in a background task.
            if hasattr(response.body_iterator, "aclose"):
                await response.body_iterator.aclose()
            if response.background:
                await response.background()

    def error(self, failure: Failure) -> Exception:
        unchanged = self.raised and str(getattr(self.raised, "detail", self.raised)) == failure.text
        return self.raised if self.raised and unchanged else http_error(failure.status, failure.text)
