"""/v1/messages."""

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from gpu_scaler.ollama.dialects.dialect import (
    Dialect,
    Json,
    UntranslatableError,
    as_call,
    as_message,
    as_thinking,
    renamed,
    server_event,
)
from gpu_scaler.ollama.wire import ReplyLine

_OPTION_NAMES = {
    "max_tokens": "num_predict",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "stop_sequences": "stop",
}


def _native_messages(given: Mapping[str, Any]) -> list[Json]:
    """The results of tools are parts of a user's message here, and messages of their own for Ollama."""
    parts = given["content"] if isinstance(given["content"], list) else [{"type": "text", "text": given["content"]}]
    said, calls, results, thinking = [], [], [], ""
    for part in parts:
        match part["type"]:
            case "text" | "image":
                said.append(part)
            case "thinking":
                thinking = part["thinking"]
            case "tool_use":
                calls.append(as_call(part["id"], part["name"], part["input"]))
            case "tool_result":
                results.append(as_message("tool", part.get("content"), tool_call_id=part["tool_use_id"]))
            case _:
                raise UntranslatableError
    message = as_message(given["role"], said, thinking=thinking, tool_calls=calls)
    is_empty = message == as_message(given["role"], "")
    return results if is_empty else [*results, message]


def _native_tool(given: Mapping[str, Any]) -> Json:
    # Ollama runs a search itself, between the rounds of one reply.
    if str(given.get("type")).startswith("web_search"):
        raise UntranslatableError
    names = {"name": "name", "description": "description", "input_schema": "parameters"}
    return {"type": "function", "function": renamed(given, names)}


def _thinking(request: Mapping[str, Any], settings: Sequence[bool | str]) -> Json:
    if (switch := (request.get("thinking") or {}).get("type")) in ("enabled", "disabled"):
        return {"think": switch == "enabled"}
    # This route hands an effort on by its name, even to a model that has only a switch.
    effort = (request.get("output_config") or {}).get("effort")
    if effort == "none":
        raise UntranslatableError
    return as_thinking(effort, [each for each in settings if isinstance(each, str)])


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

    def thought_in(self, data: Json) -> str:
        return data.get("delta", {}).get("thinking") or ""

    def as_chat(self, thinking_settings: Sequence[bool | str] = ()) -> Json:
        request = self._request
        system = [as_message("system", request["system"])] if request.get("system") else []
        messages = [*system, *(message for given in request["messages"] for message in _native_messages(given))]
        tools = {"tools": list(map(_native_tool, request["tools"]))} if request.get("tools") else {}
        return (
            {"messages": messages, "options": renamed(request, _OPTION_NAMES)}
            | tools
            | _thinking(request, thinking_settings)
        )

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
