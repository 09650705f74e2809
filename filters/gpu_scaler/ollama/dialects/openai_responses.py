"""/v1/responses. It is continued only within its text, since every item has a life of several events."""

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

_OPTION_NAMES = {"temperature": "temperature", "top_p": "top_p", "max_output_tokens": "num_predict"}


def _native_messages(items: Sequence[Mapping[str, Any]]) -> list[Json]:
    """Reasoning belongs to the assistant's next item, and a call to the assistant's message before it."""
    messages: list[Json] = []
    thought: Json = {}
    for item in items:
        last = messages[-1] if messages else {}
        match {"type": "message", **item}:
            case {"type": "reasoning"}:
                thought = renamed(item, {"encrypted_content": "thinking"})
            case {"type": "message", "role": "assistant"} if "tool_calls" not in last:
                messages.append(as_message("assistant", item["content"]) | thought)
                thought = {}
            case {"type": "message", "role": role} if role != "assistant":
                messages.append(as_message(role, item["content"]))
            case {"type": "function_call"} if not item.get("namespace"):
                if last.get("role") != "assistant":
                    messages.append(last := as_message("assistant", ""))
                last.setdefault("tool_calls", []).append(as_call(item["call_id"], item["name"], item["arguments"]))
                last |= thought
                thought = {}
            case {"type": "function_call_output", "call_id": call_id} if call_id:
                messages.append(as_message("tool", item["output"], tool_call_id=call_id))
            case _:
                raise UntranslatableError
    if thought:
        raise UntranslatableError
    return messages


def _native_tool(given: Mapping[str, Any]) -> Json:
    """Ollama runs a search itself, and renames the tools of a namespace."""
    if given.get("type") != "function":
        raise UntranslatableError
    return {
        "type": "function",
        "function": renamed(given, {name: name for name in ("name", "description", "parameters")}),
    }


class OpenAIResponses(Dialect):
    def __init__(self, request: Mapping[str, Any]) -> None:
        super().__init__(request)
        self._response: Json = {}
        self._finished_items: list[Json] = []
        # Where the text goes: the ids of its item and of its part.
        self._place: Json = {}
        self._text, self._number = "", -1

    def hear(self, data: Json) -> str:
        self._number, self._response = data.get("sequence_number", self._number), data.get("response", self._response)
        match data.get("type"):
            case "response.output_text.delta":
                self._place = {name: data[name] for name in ("item_id", "output_index", "content_index")}
                self._text += data["delta"]
                return str(data["delta"])
            case "response.output_item.done":
                self._finished_items.append(data["item"])
                self.has_called_tools |= data["item"]["type"] == "function_call"
            case "response.completed" | "response.failed":
                self.is_done = True
        return ""

    def thought_in(self, data: Json) -> str:
        return str(data["delta"]) if data.get("type") == "response.reasoning_summary_text.delta" else ""

    def as_chat(self, thinking_settings: Sequence[bool | str] = ()) -> Json:
        request = self._request
        if not self._place or ((request.get("text") or {}).get("format") or {}).get("type", "text") != "text":
            raise UntranslatableError
        items = (
            [{"role": "user", "content": request["input"]}] if isinstance(request["input"], str) else request["input"]
        )
        system = [as_message("system", request["instructions"])] if request.get("instructions") else []
        effort = (request.get("reasoning") or {}).get("effort")
        return {
            "messages": [*system, *_native_messages(items)],
            "tools": list(map(_native_tool, request.get("tools") or ())),
            "options": {"temperature": 1.0} | renamed(request, _OPTION_NAMES),
        } | (renamed(request, {"think": "think"}) or as_thinking(effort, thinking_settings))

    def _next(self, kind: str, **fields: object) -> bytes:
        self._number += 1
        return server_event({"type": f"response.{kind}", "sequence_number": self._number, **fields}, is_named=True)

    def say(self, text: str) -> list[bytes]:
        self._text += text
        return [self._next("output_text.delta", **self._place, delta=text, logprobs=[])]

    def call(self, name: str, arguments: Json) -> list[bytes]:
        raise UntranslatableError

    def finish(self, last: ReplyLine) -> list[bytes]:
        place, part = self._place, {"type": "output_text", "text": self._text, "annotations": [], "logprobs": []}
        item = {
            "id": place["item_id"],
            "type": "message",
            "status": "completed",
            "role": "assistant",
            "content": [part],
        }
        asked, said = last.prompt_eval_count or 0, last.eval_count or 0
        usage = {"input_tokens": asked, "output_tokens": said, "total_tokens": asked + said}
        details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
        response = {"status": "completed", "output": [*self._finished_items, item], "usage": usage | details}
        return [
            self._next("output_text.done", **place, text=self._text, logprobs=[]),
            self._next("content_part.done", **place, part=part),
            self._next("output_item.done", output_index=place["output_index"], item=item),
            self._next("completed", response=self._response | response),
        ]

    def fail(self, message: str) -> list[bytes]:
        failed = {"status": "failed", "error": {"code": "server_error", "message": message}}
        return [self._next("failed", response=self._response | failed)]
