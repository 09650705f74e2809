"""/v1/chat/completions and /v1/completions."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from gpu_scaler.ollama.dialects.dialect import (
    Dialect,
    Json,
    UntranslatableError,
    as_call,
    as_message,
    renamed,
    server_event,
)
from gpu_scaler.ollama.wire import ReplyLine

_SAME_OPTIONS = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")


def sampling_options(request: Mapping[str, Any], limit_name: str = "max_tokens") -> Json:
    """Ollama gives these routes OpenAI's defaults instead of the model's."""
    given = renamed(request, {name: name for name in _SAME_OPTIONS} | {limit_name: "num_predict", "stop": "stop"})
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    return {"temperature": 1.0, "top_p": 1.0} | given


def _chat_message(given: Mapping[str, Any]) -> Json:
    calls = [as_call(call["function"]["name"], call["function"]["arguments"]) for call in given.get("tool_calls") or ()]
    kept = renamed(given, {"tool_call_id": "tool_call_id", "name": "tool_name"})
    return as_message(given["role"], given.get("content")) | kept | ({"tool_calls": calls} if calls else {})


class OpenAIChat(Dialect):
    def __init__(self, request: Mapping[str, Any]) -> None:
        super().__init__(request)
        # The fields that every chunk of a reply has in common.
        self._envelope: Json = {}
        self._calls = 0

    def hear(self, data: Json) -> str:
        self._envelope = self._envelope or {
            name: value for name, value in data.items() if name not in ("choices", "usage")
        }
        choice = (data.get("choices") or [{}])[0]
        self.is_done |= bool(choice.get("finish_reason"))
        self.has_called_tools |= bool(choice.get("delta", {}).get("tool_calls"))
        return choice.get("text") or choice.get("delta", {}).get("content") or ""

    def as_chat(self) -> Json:
        request = self._request
        if (request.get("response_format") or {}).get("type", "text") != "text":
            raise UntranslatableError
        messages = list(map(_chat_message, request["messages"]))
        return {"messages": messages, "options": sampling_options(request)} | renamed(request, {"tools": "tools"})

    def _chunk(self, delta: Json, reason: str | None = None) -> bytes:
        return server_event(self._envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]})

    def say(self, text: str) -> list[bytes]:
        return [self._chunk({"content": text})]

    def call(self, name: str, arguments: Json) -> list[bytes]:
        function, index, self._calls = {"name": name, "arguments": json.dumps(arguments)}, self._calls, self._calls + 1
        call = {"id": f"call_{uuid.uuid4().hex[:8]}", "index": index, "type": "function", "function": function}
        return [self._chunk({"tool_calls": [call]})]

    def finish(self, last: ReplyLine) -> list[bytes]:
        events = [self._chunk({}, "tool_calls" if self._calls else last.done_reason or "stop")]
        if (self._request.get("stream_options") or {}).get("include_usage"):
            asked, said = last.prompt_eval_count or 0, last.eval_count or 0
            usage = {"prompt_tokens": asked, "completion_tokens": said, "total_tokens": asked + said}
            events.append(server_event(self._envelope | {"choices": [], "usage": usage}))
        return [*events, b"data: [DONE]\n\n"]

    def fail(self, message: str) -> list[bytes]:
        return [server_event({"error": {"message": message, "type": "api_error", "param": None, "code": None}})]


class OpenAICompletions(OpenAIChat):
    def as_chat(self) -> Json:
        """Ollama puts the prompt through the model's template, as it does a user's message."""
        if self._request.get("suffix"):
            raise UntranslatableError
        return {"messages": [as_message("user", self._request["prompt"])], "options": sampling_options(self._request)}

    def _chunk(self, delta: Json, reason: str | None = None) -> bytes:
        choice = {"index": 0, "text": delta.get("content", ""), "finish_reason": reason}
        return server_event(self._envelope | {"choices": [choice]})
