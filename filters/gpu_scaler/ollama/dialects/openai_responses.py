"""/v1/responses."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from gpu_scaler.core.memory.model import Description
from gpu_scaler.ollama.dialects.dialect import (
    Dialect,
    Json,
    UntranslatableError,
    as_call,
    as_go_writes,
    as_message,
    checked_effort,
    new_id,
    picture_at,
    renamed,
    server_event,
    think_for,
    unless_empty,
)
from gpu_scaler.ollama.wire import ReplyLine, ToolCall

_OPTION_NAMES = {"temperature": "temperature", "top_p": "top_p", "max_output_tokens": "num_predict"}
_TOOL_FIELDS = ("type", "name", "description", "strict", "parameters", "execution", "defer_loading")
# Ollama runs a search itself, and renames the tools of a namespace.
_OLLAMAS_OWN_TOOLS = ("web_search", "tool_search", "namespace")
_UNSUPPORTED = (
    "incomplete_details",
    "previous_response_id",
    "error",
    "max_tool_calls",
    "safety_identifier",
    "prompt_cache_key",
)
_CONSTANT = dict.fromkeys(_UNSUPPORTED) | {
    "object": "response",
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "top_logprobs": 0,
    "store": False,
    "service_tier": "default",
    "metadata": {},
}


def _message_of(role: str, content: Any, **more: object) -> Json:
    texts, pictures = [], []
    for part in [{"type": "input_text", "text": content}] if isinstance(content, str) else content:
        match part:
            case {"type": "input_text" | "output_text", "text": text} | {
                "type": "encrypted_content",
                "encrypted_content": text,
            }:
                texts.append(text)
            case {"type": "input_image"}:
                pictures += [picture_at(part["image_url"])] if part.get("image_url") else []
            case _:
                raise UntranslatableError
    return as_message(role, texts, images=pictures, **more)


def _native_messages(items: Sequence[Mapping[str, Any]]) -> list[Json]:
    """Reasoning belongs to the assistant's next item, and a call to the assistant's message before it."""
    messages: list[Json] = []
    thought: Json = {}
    for item, following in zip(items, [*items[1:], {}], strict=True):
        last = messages[-1] if messages else {}
        match {"type": "message", **item}:
            case {"type": "reasoning"}:
                thought = unless_empty(thinking=item.get("encrypted_content"))
            case {"type": "message", "role": "assistant"}:
                said, thought = _message_of("assistant", item["content"], **thought), {}
                is_answered_next = following.get("type") == "function_call_output"
                if is_answered_next and any(call["id"] == following["call_id"] for call in last.get("tool_calls", ())):
                    last |= said | {"content": "\n".join(filter(None, (last["content"], said["content"])))}
                else:
                    messages.append(said)
            case {"type": "message", "role": role}:
                messages.append(_message_of(role, item["content"]))
            case {"type": "function_call"} if not item.get("namespace"):
                if last.get("role") != "assistant":
                    messages.append(last := as_message("assistant", []))
                call = as_call(item["call_id"], item["name"], json.loads(item["arguments"] or "{}"))
                last.setdefault("tool_calls", []).append(call)
                last |= thought
                thought = {}
            case {"type": "function_call_output", "call_id": call_id} if call_id.strip():
                messages.append(_message_of("tool", item["output"], tool_call_id=call_id))
            case _:
                raise UntranslatableError
    return [*messages, as_message("assistant", [], **thought)] if thought else messages


def _native_tool(given: Mapping[str, Any]) -> Json:
    """On this route, Ollama sorts a schema's keys."""
    if given["type"] in _OLLAMAS_OWN_TOOLS:
        raise UntranslatableError
    function = renamed(given, {name: name for name in ("name", "description", "parameters")})
    return {"type": given["type"], "function": json.loads(json.dumps(function, sort_keys=True))}


def _reasoning_item(item_id: str, thought: str) -> Json:
    summary = [{"type": "summary_text", "text": thought}]
    return {"id": item_id, "type": "reasoning", "summary": summary, "encrypted_content": thought}


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _message_item(item_id: str, text: str) -> Json:
    return {"id": item_id, "type": "message", "status": "completed", "role": "assistant", "content": [_text_part(text)]}


def _call_item(call: ToolCall) -> Json:
    head = {"id": new_id("fc_"), "type": "function_call", "status": "completed", "call_id": call.id}
    return head | {"name": call.function.name, "arguments": as_go_writes(call.function.arguments or {})}


class OpenAIResponses(Dialect):
    def __init__(self, request: Mapping[str, Any]) -> None:
        super().__init__(request)
        self._id, self._created_at, self._number = new_id("resp_"), int(time.time()), -1
        self._finished_items: list[Json] = []
        # By kind, the items that are open: the id, and the text so far.
        self._ids: dict[str, str] = {}
        self._pieces: dict[str, list[str]] = {"reasoning": [], "message": []}

    @property
    def _reasoning(self) -> Mapping[str, Any]:
        return self._request.get("reasoning") or {}

    @property
    def _format(self) -> Mapping[str, Any]:
        return (self._request.get("text") or {}).get("format") or {"type": "text"}

    @property
    def forbids_cutting(self) -> bool:
        return self._request.get("truncation") == "disabled"

    def _native_fields(self) -> Json:
        request, _ = self._request, self.think(Description())
        items = (
            [{"role": "user", "content": request["input"]}] if isinstance(request["input"], str) else request["input"]
        )
        system = [as_message("system", [request["instructions"]])] if request.get("instructions") else []
        return {
            "messages": [*system, *_native_messages(items)],
            "options": {"temperature": 1.0} | renamed(request, _OPTION_NAMES),
        } | unless_empty(
            tools=list(map(_native_tool, request.get("tools") or ())),
            format=self._format.get("type") == "json_schema" and self._format.get("schema"),
        )

    def think(self, model: Description) -> bool | str | None:
        own: bool | str | None = self._request.get("think")
        return think_for(checked_effort(self._reasoning.get("effort")), model) if own is None else own

    def hear(self, data: Json) -> ReplyLine:
        self.has_begun, self._number = True, data.get("sequence_number", self._number)
        match data:
            case {"type": "response.created", "response": {"id": response_id, "created_at": created_at}}:
                self._id, self._created_at = response_id, created_at
            case {
                "type": "response.output_item.added",
                "item": {"type": "reasoning" | "message" as kind, "id": item_id},
            }:
                self._ids[kind], self._pieces[kind] = item_id, []
            case {"type": "response.output_text.delta", "delta": text}:
                self._pieces["message"].append(text)
                return ReplyLine(response=text)
            case {"type": "response.reasoning_summary_text.delta", "delta": thought}:
                self._pieces["reasoning"].append(thought)
                return ReplyLine(thinking=thought)
            case {"type": "response.output_item.done", "item": item}:
                self._finished_items.append(item)
                self._ids.pop(item["type"], None)
                self.has_called_tools |= item["type"] not in self._pieces
            case {"type": "response.completed" | "response.failed"}:
                self.is_done = True
        return ReplyLine()

    def tokens_in(self, answer: Json) -> ReplyLine:
        usage = answer.get("response", answer).get("usage") or {}
        return ReplyLine(prompt_eval_count=usage.get("input_tokens"), eval_count=usage.get("output_tokens"))

    def _response(self, status: str, output: Sequence[Json] = (), last: ReplyLine | None = None) -> Json:
        request, usage = self._request, None
        if last:
            asked, said = last.prompt_eval_count or 0, last.eval_count or 0
            usage = {
                "input_tokens": asked,
                "output_tokens": said,
                "total_tokens": asked + said,
                "input_tokens_details": {"cached_tokens": last.prompt_eval_cached_count or 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            }
        reasoning = unless_empty(effort=self._reasoning.get("effort"), summary=self._reasoning.get("summary"))
        is_stream = bool(request.get("stream"))
        echoed = ("temperature", "top_p", "truncation", "max_output_tokens", "background")
        return (
            _CONSTANT
            | {"temperature": 1, "top_p": 1, "truncation": "disabled", "max_output_tokens": None, "background": False}
            | renamed(request, {name: name for name in echoed})
            | {
                "id": self._id,
                "created_at": self._created_at,
                "completed_at": last and int(time.time()),
                "status": status,
                "model": request["model"],
                "instructions": request.get("instructions") or None,
                "output": list(output),
                "tools": [renamed(tool, {name: name for name in _TOOL_FIELDS}) for tool in request.get("tools") or ()],
                "text": {
                    "format": renamed(self._format, {name: name for name in ("type", "name", "schema", "strict")})
                },
                "reasoning": (({"effort": None, "summary": None} if is_stream else {}) | reasoning)
                if reasoning
                else None,
                "usage": usage,
            }
        )

    def whole(self, answer: ReplyLine) -> Json:
        thought = [_reasoning_item(new_id("rs_"), answer.thought)] if answer.thought else []
        said = list(map(_call_item, answer.calls)) or [_message_item(new_id("msg_"), answer.text)]
        return self._response("completed", [*thought, *said], answer)

    def _next(self, kind: str, **fields: object) -> bytes:
        self._number += 1
        return server_event({"type": f"response.{kind}", "sequence_number": self._number, **fields}, is_named=True)

    def _about(self, kind: str, item_id: str, **fields: object) -> bytes:
        """An event of the item that is open."""
        return self._next(kind, item_id=item_id, output_index=len(self._finished_items), **fields)

    def _begun(self, item: Json) -> bytes:
        return self._next("output_item.added", output_index=len(self._finished_items), item=item)

    def _finished(self, item: Json) -> bytes:
        event = self._next("output_item.done", output_index=len(self._finished_items), item=item)
        self._finished_items.append(item)
        return event

    def _think(self, thought: str) -> list[bytes]:
        events = []
        if "reasoning" not in self._ids:
            self._ids["reasoning"], self._pieces["reasoning"] = new_id("rs_"), []
            events.append(self._begun({"id": self._ids["reasoning"], "type": "reasoning", "summary": []}))
        self._pieces["reasoning"].append(thought)
        return [
            *events,
            self._about("reasoning_summary_text.delta", self._ids["reasoning"], summary_index=0, delta=thought),
        ]

    def _end_the_thought(self) -> list[bytes]:
        if not (item_id := self._ids.pop("reasoning", "")):
            return []
        thought = "".join(self._pieces["reasoning"])
        whole = self._about("reasoning_summary_text.done", item_id, summary_index=0, text=thought)
        return [whole, self._finished(_reasoning_item(item_id, thought))]

    def _say(self, text: str) -> list[bytes]:
        events = self._end_the_thought()
        if "message" not in self._ids:
            self._ids["message"] = item_id = new_id("msg_")
            events.append(self._begun(_message_item(item_id, "") | {"status": "in_progress", "content": []}))
            events.append(self._about("content_part.added", item_id, content_index=0, part=_text_part("")))
        self._pieces["message"].append(text)
        return [
            *events,
            self._about("output_text.delta", self._ids["message"], content_index=0, delta=text, logprobs=[]),
        ]

    def _call(self, call: ToolCall) -> list[bytes]:
        self.has_called_tools, item = True, _call_item(call)
        return [
            *self._end_the_thought(),
            self._begun(item | {"status": "in_progress", "arguments": ""}),
            self._about("function_call_arguments.delta", item["id"], delta=item["arguments"]),
            self._about("function_call_arguments.done", item["id"], arguments=item["arguments"]),
            self._finished(item),
        ]

    def _end(self, last: ReplyLine) -> list[bytes]:
        """Text that a call follows is in the response, but Ollama sends no events for its end."""
        events, text, item_id = self._end_the_thought(), "".join(self._pieces["message"]), self._ids.get("message")
        if item_id and self.has_called_tools:
            self._finished_items.append(_message_item(item_id, text))
        elif item_id:
            events.append(self._about("output_text.done", item_id, content_index=0, text=text, logprobs=[]))
            events.append(self._about("content_part.done", item_id, content_index=0, part=_text_part(text)))
            events.append(self._finished(_message_item(item_id, text)))
        return [*events, self._next("completed", response=self._response("completed", self._finished_items, last))]

    def events(self, line: ReplyLine) -> list[bytes]:
        openings = () if self.has_begun else ("created", "in_progress")
        events, self.has_begun = [self._next(kind, response=self._response("in_progress")) for kind in openings], True
        events += self._think(line.thought) if line.thought else []
        events += (event for call in line.calls for event in self._call(call))
        events += self._say(line.text) if line.text and not self.has_called_tools else []
        return events + (self._end(line) if line.done else [])

    def fail(self, message: str) -> list[bytes]:
        failed = self._response("failed") | {"error": {"code": "server_error", "message": message}}
        return [self._next("failed", response=failed)]
