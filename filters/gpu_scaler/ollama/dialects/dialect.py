"""One streamed reply in a protocol under /v1. The rest of a broken one comes from /api/chat, and is translated."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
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


def as_message(role: str, content: object) -> Json:
    """Content is text, or a list of parts. Each protocol has its own names for parts of text and for images."""
    parts: list[Json] = content if isinstance(content, list) else [{"text": content or ""}]
    texts, images = [part["text"] for part in parts if "text" in part], []
    for part in parts:
        image = part.get("image_url") or part.get("source", {}).get("data")
        if image:
            images.append(str(image["url"] if isinstance(image, dict) else image).rpartition("base64,")[2])
    message = {"role": "system" if role == "developer" else role, "content": "".join(texts)}
    return message | ({"images": images} if images else {})


def as_call(name: str, arguments: object) -> Json:
    return {"function": {"name": name, "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}}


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
    def as_chat(self) -> Json:
        """The request for /api/chat that asks the same, but for the model's name."""

    @abstractmethod
    def say(self, text: str) -> list[bytes]: ...

    @abstractmethod
    def call(self, name: str, arguments: Json) -> list[bytes]: ...

    @abstractmethod
    def finish(self, last: ReplyLine) -> list[bytes]: ...

    @abstractmethod
    def fail(self, message: str) -> list[bytes]: ...
