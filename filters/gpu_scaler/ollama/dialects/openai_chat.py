"""/v1/chat/completions and /v1/completions."""

import json
import time
from collections.abc import Mapping
from typing import Any

from gpu_scaler.core.memory.model import Description
from gpu_scaler.ollama.dialects.dialect import (
    Dialect,
    Json,
    UntranslatableError,
    as_call,
    as_go_writes,
    as_message,
    base64_in,
    checked_effort,
    error_in_the_protocol_of,
    new_id,
    picture_at,
    renamed,
    server_event,
    think_for,
    unless_empty,
)
from gpu_scaler.ollama.routes import CHAT, GENERATE, OPENAI_CHAT, Route
from gpu_scaler.ollama.wire import ReplyLine

_SAME_OPTIONS = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")
_DONE = b"data: [DONE]\n\n"


def _sampling_options(request: Mapping[str, Any]) -> Json:
    """Ollama gives these routes OpenAI's defaults instead of the model's."""
    options = renamed(request, {name: name for name in _SAME_OPTIONS} | {"max_tokens": "num_predict"})
    match request.get("stop"):
        case str(stop):
            options["stop"] = [stop]
        case list(stops) if all(isinstance(stop, str) for stop in stops):
            options["stop"] = stops
        case list():
            raise UntranslatableError
    return {"temperature": 1.0, "top_p": 1.0} | options


def _message_of(role: str, part: object) -> Json:
    """Ollama takes sound as it takes a picture."""
    match part:
        case {"type": "text", "text": str(text)}:
            return as_message(role, [text])
        case {"type": "image_url", "image_url": {"url": str(address)} | str(address)}:
            return as_message(role, [], images=[picture_at(address)])
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            return as_message(role, [], images=[base64_in(data)])
    raise UntranslatableError


def _chat_messages(given: Mapping[str, Any], called: Mapping[str, str]) -> list[Json]:
    """Each part is a message of its own, but for the texts of a tool's result. `called` names the tools by call."""
    role, content, call_id = given["role"], given.get("content"), given.get("tool_call_id")
    calls = [
        as_call(call.get("id"), call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in given.get("tool_calls") or ()
    ]
    is_a_result = role.lower() == "tool"
    name = (given.get("name") or called.get(call_id or "")) if is_a_result else None
    answers, own = (
        unless_empty(tool_name=name, tool_call_id=call_id),
        unless_empty(thinking=given.get("reasoning"), tool_calls=calls),
    )
    if isinstance(content, str) or (content is None and given.get("tool_calls") is not None):
        return [as_message(role, [content or ""], **own, **answers)]
    if not (content and isinstance(content, list)):
        raise UntranslatableError
    messages = [_message_of(role, part) | (answers if is_a_result else {}) for part in content]
    if is_a_result and not any("images" in message for message in messages):
        messages = [as_message(role, [message["content"] for message in messages], **answers)]
    if calls:
        messages[-1] |= own
    return messages


def _format_in(wanted: Mapping[str, Any]) -> object:
    kind = wanted.get("type", "").strip().lower()
    return (
        "json" if kind == "json_object" else kind == "json_schema" and (wanted.get("json_schema") or {}).get("schema")
    )


def _usage(line: ReplyLine) -> Json:
    asked, cached, said = line.prompt_eval_count or 0, line.prompt_eval_cached_count, line.eval_count or 0
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    return {"prompt_tokens": asked, **details, "completion_tokens": said, "total_tokens": asked + said}


def _timings(line: ReplyLine) -> Json:
    def of(name: str, tokens: int, nanoseconds: int) -> Json:
        ms = nanoseconds // 1_000_000
        rates = {f"{name}_per_token_ms": tokens and ms / tokens, f"{name}_per_second": ms and 1000 * tokens / ms}
        return {f"{name}_n": tokens, f"{name}_ms": ms, **rates}

    reading = of("prompt", line.prompt_eval_count or 0, line.prompt_eval_duration or 0)
    return reading | of("predicted", line.eval_count or 0, line.eval_duration or 0)


def _calls_in(line: ReplyLine) -> list[Json]:
    return [
        {
            "id": call.id,
            "index": call.function.index,
            "type": "function",
            "function": {"name": call.function.name, "arguments": as_go_writes(call.function.arguments or {})},
        }
        for call in line.calls
    ]


def _logprobs_in(line: ReplyLine) -> Json:
    return {"logprobs": {"content": line.logprobs}} if line.logprobs else {}


class OpenAIChat(Dialect):
    _ID_PREFIX, _CHUNK_KIND = "chatcmpl-", "chat.completion.chunk"

    def __init__(self, request: Mapping[str, Any]) -> None:
        super().__init__(request)
        # The fields that every chunk of a reply has in common.
        self._envelope: Json = {
            "id": new_id(self._ID_PREFIX),
            "object": self._CHUNK_KIND,
            "created": int(time.time()),
            "model": request.get("model"),
            "system_fingerprint": "fp_ollama",
        }

    @property
    def _effort(self) -> str:
        reasoning = self._request.get("reasoning")
        return checked_effort(self._request.get("reasoning_effort") if reasoning is None else reasoning.get("effort"))

    def _native_fields(self) -> Json:
        request, _ = self._request, self._effort
        if not isinstance(request.get("logprobs"), bool | None):
            raise UntranslatableError
        calls = (call for given in request["messages"] for call in given.get("tool_calls") or ())
        called = {call["id"]: call["function"]["name"] for call in calls if call.get("id")}
        messages = [message for given in request["messages"] for message in _chat_messages(given, called)]
        kept = renamed(request, {name: name for name in ("tools", "keep_alive", "logprobs", "top_logprobs")})
        wanted = unless_empty(format=_format_in(request.get("response_format") or {}))
        return {"messages": messages, "options": _sampling_options(request)} | kept | wanted

    def think(self, model: Description) -> bool | str | None:
        return think_for(self._effort, model)

    def hear(self, data: Json) -> ReplyLine:
        self._envelope |= {name: data[name] for name in self._envelope if name in data}
        choice = (data.get("choices") or [{}])[0]
        delta = choice.get("delta", {})
        self.has_begun = True
        self.is_done |= bool(choice.get("finish_reason"))
        self.has_called_tools |= bool(delta.get("tool_calls"))
        return ReplyLine(response=choice.get("text") or delta.get("content"), thinking=delta.get("reasoning"))

    def tokens_in(self, answer: Json) -> ReplyLine:
        usage = answer.get("usage") or {}
        return ReplyLine(prompt_eval_count=usage.get("prompt_tokens"), eval_count=usage.get("completion_tokens"))

    def _chunk(self, delta: Json, reason: str | None = None, **more: object) -> bytes:
        return server_event(
            self._envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason, **more}]}
        )

    def _reason(self, last: ReplyLine) -> str:
        reason = last.done_reason or "stop"
        return "tool_calls" if reason == "stop" and self.has_called_tools else reason

    @property
    def _wants_usage(self) -> bool:
        return bool((self._request.get("stream_options") or {}).get("include_usage"))

    def _ending(self, last: ReplyLine) -> list[bytes]:
        usage = self._envelope | {"choices": [], "usage": _usage(last), "timings": _timings(last)}
        return [server_event(usage), _DONE] if self._wants_usage else [_DONE]

    def events(self, line: ReplyLine) -> list[bytes]:
        role, calls = {} if self.has_begun else {"role": "assistant"}, unless_empty(tool_calls=_calls_in(line))
        said, thought, logprobs = {"content": line.text}, unless_empty(reasoning=line.thought), _logprobs_in(line)
        if thought and (line.text or calls):
            events = [self._chunk(role | thought, **logprobs), self._chunk(said | calls)]
        else:
            has_only_counts = line.done and not (role or line.text or thought or calls or logprobs)
            events = [] if has_only_counts else [self._chunk(role | said | thought | calls, **logprobs)]
        self.has_begun = True
        self.has_called_tools |= bool(calls)
        return [*events, self._chunk({}, self._reason(line)), *self._ending(line)] if line.done else events

    def whole(self, answer: ReplyLine) -> Json:
        self.has_called_tools = bool(answer.calls)
        message = as_message("assistant", [answer.text], reasoning=answer.thought, tool_calls=_calls_in(answer))
        choice = {"index": 0, "message": message, "finish_reason": self._reason(answer), **_logprobs_in(answer)}
        return self._envelope | {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)}

    def fail(self, message: str) -> list[bytes]:
        return [server_event(error_in_the_protocol_of(OPENAI_CHAT.path, 500, message))]


class OpenAICompletions(OpenAIChat):
    """Ollama puts a prompt with no suffix through the model's template, as it does a user's message."""

    _ID_PREFIX, _CHUNK_KIND = "cmpl-", "text_completion"

    @property
    def native_route(self) -> Route:
        return GENERATE if self._request.get("suffix") else CHAT

    def _native_fields(self) -> Json:
        request = self._request
        if not isinstance(prompt := request["prompt"], str) or isinstance(request.get("logprobs"), bool | str):
            raise UntranslatableError
        options = {"frequency_penalty": 0, "presence_penalty": 0} | _sampling_options(request)
        options["top_p"] = options["top_p"] or 1
        if self.native_route == GENERATE:
            return {"prompt": prompt, "suffix": request["suffix"], "options": options}
        return {"messages": [as_message("user", [prompt])], "options": options}

    def think(self, model: Description) -> None:
        return None

    def whole(self, answer: ReplyLine) -> Json:
        choice = {"text": answer.text, "index": 0, "finish_reason": answer.done_reason}
        return self._envelope | {"choices": [choice], "usage": _usage(answer)}

    def events(self, line: ReplyLine) -> list[bytes]:
        chunk = self.whole(line) | {"usage": _usage(ReplyLine())}
        if not self._wants_usage:
            del chunk["usage"]
        return [server_event(chunk), *(self._ending(line) if line.done else ())]
