"""/v1/messages."""

import json
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from gpu_scaler.ollama.dialects.dialect import Dialect, Json, as_call, as_message, renamed, server_event
from gpu_scaler.ollama.wire import ReplyLine

_OPTION_NAMES = {
    "max_tokens": "num_predict",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "stop_sequences": "stop",
}


def _native_messages(given: Mapping[str, Any]) -> Iterator[Json]:
    """The results of tools are parts of a user's message here, and messages of their own for Ollama."""
    parts = given["content"] if isinstance(given["content"], list) else [{"type": "text", "text": given["content"]}]
    results = [part for part in parts if part["type"] == "tool_result"]
    for result in results:
        yield as_message("tool", result.get("content")) | {"tool_call_id": result["tool_use_id"]}
    calls = [as_call(part["name"], part["input"]) for part in parts if part["type"] == "tool_use"]
    if len(results) < len(parts):
        yield as_message(given["role"], parts) | ({"tool_calls": calls} if calls else {})


def _native_tool(given: Mapping[str, Any]) -> Json:
    names = {"name": "name", "description": "description", "input_schema": "parameters"}
    return {"type": "function", "function": renamed(given, names)}


def _named(kind: str, **fields: object) -> bytes:
    return server_event({"type": kind, **fields}, is_named=True)


class AnthropicMessages(Dialect):
    def __init__(self, request: Mapping[str, Any]) -> None:
        super().__init__(request)
        # The kind of the block that is open, if one is, and the number of the latest block.
        self._open, self._index = "", -1

    def hear(self, data: Json) -> str:
        match data.get("type"):
            case "content_block_start":
                self._open, self._index = data["content_block"]["type"], data["index"]
                self.has_called_tools |= self._open == "tool_use"
            case "content_block_stop":
                self._open = ""
            case "message_stop":
                self.is_done = True
        return data.get("delta", {}).get("text") or ""

    def as_chat(self) -> Json:
        request = self._request
        system = [as_message("system", request["system"])] if request.get("system") else []
        messages = [*system, *(message for given in request["messages"] for message in _native_messages(given))]
        tools = {"tools": list(map(_native_tool, request["tools"]))} if request.get("tools") else {}
        return {"messages": messages, "options": renamed(request, _OPTION_NAMES)} | tools

    def _close(self) -> list[bytes]:
        was_open, self._open = self._open, ""
        return [_named("content_block_stop", index=self._index)] if was_open else []

    def _start(self, block: Json) -> list[bytes]:
        closing = self._close()
        self._open, self._index = block["type"], self._index + 1
        return [*closing, _named("content_block_start", index=self._index, content_block=block)]

    def say(self, text: str) -> list[bytes]:
        opening = [] if self._open == "text" else self._start({"type": "text", "text": ""})
        return [*opening, _named("content_block_delta", index=self._index, delta={"type": "text_delta", "text": text})]

    def call(self, name: str, arguments: Json) -> list[bytes]:
        self.has_called_tools = True
        opening = self._start({"type": "tool_use", "id": f"call_{uuid.uuid4().hex[:8]}", "name": name, "input": {}})
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        return [*opening, _named("content_block_delta", index=self._index, delta=delta), *self._close()]

    def finish(self, last: ReplyLine) -> list[bytes]:
        reason = "tool_use" if self.has_called_tools else "max_tokens" if last.done_reason == "length" else "end_turn"
        usage = {"input_tokens": last.prompt_eval_count or 0, "output_tokens": last.eval_count or 0}
        return [
            *self._close(),
            _named("message_delta", delta={"stop_reason": reason}, usage=usage),
            _named("message_stop"),
        ]

    def fail(self, message: str) -> list[bytes]:
        return [_named("error", error={"type": "api_error", "message": message})]
