"""One request in a protocol under /v1, and its answer. Both are translated as Ollama 0.40 translates them.

Whatever Ollama would refuse, or would do more with than translate it, is untranslatable and so goes to it as it came.
"""

import binascii
import json
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from gpu_scaler.core.memory.model import Description
from gpu_scaler.ollama.routes import CHAT, Route
from gpu_scaler.ollama.wire import ReplyLine

Json = dict[str, Any]
EFFORTS = {
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "max": "max",
    "xhigh": "max",
    "ultra": "max",
}
_PICTURE_ADDRESS = re.compile(r"data:(?:image/(?:jpeg|jpg|png|webp))?;base64,")
_GO_ESCAPES = {ord(letter): f"\\u{ord(letter):04x}" for letter in "<>&\u2028\u2029"}
_ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error", 413: "invalid_request_error"}
_FURTHER_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class UntranslatableError(Exception):
    """The request has something that cannot be carried over."""


# A request of another shape fails in any of these ways.
UNTRANSLATABLE = (UntranslatableError, AttributeError, LookupError, TypeError, ValueError)


class Settings(BaseModel):
    """The plain fields of the protocols. Ollama refuses a value of another type."""

    model_config = ConfigDict(strict=True)
    stream: bool | None = None
    stream_options: dict[str, bool | None] | None = None
    max_tokens: int | None = None
    max_output_tokens: int | None = None
    seed: int | None = None
    top_k: int | None = None
    top_logprobs: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    instructions: str | None = None
    suffix: str | None = None
    stop_sequences: list[str] | None = None


def error_in_the_protocol_of(path: str, status: int, text: str) -> Json:
    if path.startswith("/v1/messages"):
        detail = {"type": (_ERROR_TYPES | _FURTHER_ERROR_TYPES).get(status, "api_error"), "message": text}
        return {"type": "error", "error": detail, "request_id": new_id("req_")}
    if path.startswith("/v1/"):
        return {"error": {"message": text, "type": _ERROR_TYPES.get(status, "api_error"), "param": None, "code": None}}
    return {"error": text}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


def as_go_writes(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).translate(_GO_ESCAPES)


def server_event(data: Mapping[str, Any], is_named: bool = False) -> bytes:
    name = f"event: {data['type']}\n" if is_named else ""
    return f"{name}data: {as_go_writes(data)}\n\n".encode()


def renamed(given: Mapping[str, Any], names: Mapping[str, str]) -> Json:
    return {new: given[old] for old, new in names.items() if given.get(old) is not None}


def unless_empty(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def base64_in(text: str) -> str:
    binascii.a2b_base64(text.replace("\r", "").replace("\n", ""), strict_mode=True)
    return text


def picture_at(address: str) -> str:
    if not (prefix := _PICTURE_ADDRESS.match(address)):
        raise UntranslatableError
    return base64_in(address[prefix.end() :])


def as_message(role: str, texts: list[str], **more: object) -> Json:
    return {"role": role.lower(), "content": "".join(texts)} | unless_empty(**more)


def as_call(call_id: str | None, name: str, arguments: Json | None) -> Json:
    return {"id": call_id or "", "function": {"name": name, "arguments": {**({} if arguments is None else arguments)}}}


def checked_effort(effort: str | None) -> str:
    if effort and effort != "none" and effort not in EFFORTS:
        raise UntranslatableError
    return effort or ""


def think_for(effort: str, model: Description) -> bool | str | None:
    if effort in ("", "none"):
        return False if effort else None
    if not (model.names_its_efforts and model.thinking_settings):
        return EFFORTS[effort]
    is_only_a_switch = True in model.thinking_settings and all(isinstance(s, bool) for s in model.thinking_settings)
    return is_only_a_switch or effort


class Dialect(ABC):
    """It writes the events of a reply, or hears those that Ollama writes and can then go on from them."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        self._request = request
        self.has_begun = self.is_done = False
        # A reply cannot be continued from the middle of its tool calls.
        self.has_called_tools = False

    @property
    def native_route(self) -> Route:
        return CHAT

    def as_native(self) -> Json:
        """The request that asks the same, but for `think`. Raises any of UNTRANSLATABLE."""
        settings = Settings.model_validate(self._request)
        if self._request.get("_debug_render_only"):
            raise UntranslatableError
        return self._native_fields() | {"model": self._request["model"], "stream": bool(settings.stream)}

    @abstractmethod
    def _native_fields(self) -> Json: ...

    @property
    def forbids_cutting(self) -> bool:
        return False

    def think(self, model: Description) -> bool | str | None:
        return None

    @abstractmethod
    def hear(self, data: Json) -> ReplyLine:
        """Takes note of one of Ollama's events, and gives the text and the thought in it."""

    @abstractmethod
    def tokens_in(self, answer: Json) -> ReplyLine:
        """The counts in one of Ollama's whole answers or events, if it has any."""

    @abstractmethod
    def events(self, line: ReplyLine) -> list[bytes]: ...

    @abstractmethod
    def whole(self, answer: ReplyLine) -> Json: ...

    @abstractmethod
    def fail(self, message: str) -> list[bytes]: ...
