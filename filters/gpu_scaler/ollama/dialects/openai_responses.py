"""/v1/responses. It is continued only within its text, since every item has a life of several events."""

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
from gpu_scaler.ollama.dialects.openai_chat import sampling_options
from gpu_scaler.ollama.wire import ReplyLine


def _native_item(item: Mapping[str, Any]) -> Json:
    match item.get("type", "message"):
        case "message":
            return as_message(item["role"], item["content"])
        case "function_call":
            return {"role": "assistant", "content": "", "tool_calls": [as_call(item["name"], item["arguments"])]}
        case "function_call_output":
            return as_message("tool", item["output"]) | {"tool_call_id": item["call_id"]}
    raise UntranslatableError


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

    def as_chat(self) -> Json:
        request = self._request
        if not self._place or ((request.get("text") or {}).get("format") or {}).get("type", "text") != "text":
            raise UntranslatableError
        items = (
            [{"role": "user", "content": request["input"]}] if isinstance(request["input"], str) else request["input"]
        )
        system = [as_message("system", request["instructions"])] if request.get("instructions") else []
        messages = [*system, *(_native_item(item) for item in items if item.get("type") != "reasoning")]
        names = {name: name for name in ("name", "description", "parameters")}
        tools = [{"type": "function", "function": renamed(tool, names)} for tool in request.get("tools") or ()]
        return {"messages": messages, "tools": tools, "options": sampling_options(request, "max_output_tokens")}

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
