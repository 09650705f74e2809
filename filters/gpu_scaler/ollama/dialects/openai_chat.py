"""/v1/chat/completions and /v1/completions."""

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

_SAME_OPTIONS = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")


def _sampling_options(request: Mapping[str, Any]) -> Json:
    """Ollama gives these routes OpenAI's defaults instead of the model's."""
    given = renamed(request, {name: name for name in _SAME_OPTIONS} | {"max_tokens": "num_predict", "stop": "stop"})
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    return {"temperature": 1.0, "top_p": 1.0} | given


def _chat_messages(given: Mapping[str, Any], called: Mapping[str, str]) -> list[Json]:
    """Each part is a message of its own, but for the texts of a tool's result. `called` names the tools by call."""
    role, content, call_id = given["role"], given.get("content"), given.get("tool_call_id")
    calls = [
        as_call(call.get("id"), call["function"]["name"], call["function"]["arguments"])
        for call in given.get("tool_calls") or ()
    ]
    is_a_result = role.lower() == "tool"
    answers = (
        {"tool_name": given.get("name") or called.get(call_id or ""), "tool_call_id": call_id} if is_a_result else {}
    )
    if not isinstance(content, list):
        return [as_message(role, content, thinking=given.get("reasoning"), tool_calls=calls, **answers)]
    if is_a_result and all("text" in part for part in content):
        return [as_message(role, content, **answers)]
    messages = [as_message(role, [part], **answers) for part in content]
    if calls:
        messages[-1] |= {"tool_calls": calls} | renamed(given, {"reasoning": "thinking"})
    return messages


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

    def thought_in(self, data: Json) -> str:
        return (data.get("choices") or [{}])[0].get("delta", {}).get("reasoning") or ""

    def as_chat(self, thinking_settings: Sequence[bool | str] = ()) -> Json:
        request = self._request
        if (request.get("response_format") or {}).get("type", "text") != "text" or request.get("logprobs"):
            raise UntranslatableError
        calls = (call for given in request["messages"] for call in given.get("tool_calls") or ())
        called = {call["id"]: call["function"]["name"] for call in calls if call.get("id")}
        messages = [message for given in request["messages"] for message in _chat_messages(given, called)]
        reasoning = request.get("reasoning")
        effort = request.get("reasoning_effort") if reasoning is None else reasoning.get("effort")
        kept = renamed(request, {"tools": "tools", "keep_alive": "keep_alive"})
        return (
            {"messages": messages, "options": _sampling_options(request)}
            | kept
            | as_thinking(effort, thinking_settings)
        )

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
    def as_chat(self, thinking_settings: Sequence[bool | str] = ()) -> Json:
        """Ollama puts the prompt through the model's template, as it does a user's message."""
        request = self._request
        if request.get("suffix") or request.get("logprobs"):
            raise UntranslatableError
        options = {"frequency_penalty": 0, "presence_penalty": 0} | _sampling_options(request)
        return {
            "messages": [as_message("user", request["prompt"])],
            "options": options | {"top_p": options["top_p"] or 1},
        }

    def _chunk(self, delta: Json, reason: str | None = None) -> bytes:
        choice = {"index": 0, "text": delta.get("content", ""), "finish_reason": reason}
        return server_event(self._envelope | {"choices": [choice]})
