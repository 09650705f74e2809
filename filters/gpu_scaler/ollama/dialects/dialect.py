"""One streamed reply in a protocol under /v1. The rest of a broken one comes from /api/chat, and is translated.

`as_chat` does to a request what Ollama 0.40 does to it. What it cannot carry over whole is not continued.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from gpu_scaler.ollama.wire import ReplyLine

Json = dict[str, Any]


class UntranslatableError(Exception):
    """The request or the rest of the reply has something that cannot be carried over."""


def server_event(data: Mapping[str, Any], is_named: bool = False) -> bytes:
    name = f"event: {data['type']}\n" if is_named else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()


def renamed(given: Mapping[str, Any], names: Mapping[str, str]) -> Json:
    return {new: given[old] for old, new in names.items() if given.get(old) is not None}


def _media_in(part: Mapping[str, Any]) -> str:
    """In base64. Ollama takes sound as it takes a picture."""
    match part:
        case {"image_url": {"url": str(address)}} | {"image_url": str(address)}:
            return address.rpartition("base64,")[2]
        case {"type": "image", "source": {"data": str(data)}} | {"input_audio": {"data": str(data)}}:
            return data
    raise UntranslatableError


def as_message(role: str, content: object, **more: object) -> Json:
    """Content is text, or a list of parts. Of `more`, what is empty is left out."""
    parts: list[Json] = content if isinstance(content, list) else [{"text": content or ""}]
    text = "".join(part["text"] for part in parts if "text" in part)
    more = {"images": [_media_in(part) for part in parts if "text" not in part]} | more
    return {"role": role, "content": text} | {name: value for name, value in more.items() if value}


def as_call(call_id: object, name: str, arguments: object) -> Json:
    parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    return {"id": call_id or "", "function": {"name": name, "arguments": parsed}}


def as_thinking(effort: object, settings: Sequence[bool | str]) -> Json:
    """`settings` are those that the model names. What Ollama makes of a rarer effort depends on more than these."""
    if not effort:
        return {}
    if effort == "none":
        return {"think": False}
    if effort not in ("low", "medium", "high", *settings):
        raise UntranslatableError
    is_only_a_switch = True in settings and all(isinstance(each, bool) for each in settings)
    return {"think": is_only_a_switch or effort}


class Dialect(ABC):
    def __init__(self, request: Mapping[str, Any]) -> None:
        self._request = request
        self.is_done = False
        # A reply cannot be continued from the middle of its tool calls.
        self.has_called_tools = False

    @abstractmethod
    def hear(self, data: Json) -> str:
        """Takes note of one of Ollama's events, and gives the text in it."""

    @abstractmethod
    def thought_in(self, data: Json) -> str: ...

    @abstractmethod
    def as_chat(self, thinking_settings: Sequence[bool | str] = ()) -> Json:
        """The request for /api/chat that asks the same, but for the model's name."""

    @abstractmethod
    def say(self, text: str) -> list[bytes]: ...

    @abstractmethod
    def call(self, name: str, arguments: Json) -> list[bytes]: ...

    @abstractmethod
    def finish(self, last: ReplyLine) -> list[bytes]: ...

    @abstractmethod
    def fail(self, message: str) -> list[bytes]: ...
