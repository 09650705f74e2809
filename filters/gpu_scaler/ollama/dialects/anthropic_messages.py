"""/v1/messages."""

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
    new_id,
    renamed,
    server_event,
)
from gpu_scaler.ollama.wire import ReplyLine, ToolCall

_OPTION_NAMES = {
    "max_tokens": "num_predict",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "stop_sequences": "stop",
}
_EFFORTS = {"low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "max"}


def _blocks_in(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


def _message_of(role: str, blocks: list[Json], **more: object) -> Json:
    """Ollama leaves out blocks of other kinds, such as documents."""
    sources = [block["source"] for block in blocks if block["type"] == "image"]
    if any(source["type"] != "base64" for source in sources):
        raise UntranslatableError
    texts = [block.get("text") or "" for block in blocks if block["type"] == "text"]
    return as_message(role, texts, images=[base64_in(source["data"]) for source in sources], **more)


def _native_messages(given: Mapping[str, Any]) -> list[Json]:
    """The results of tools are parts of a user's message here, and messages of their own for Ollama."""
    blocks, calls, results, thinking = _blocks_in(given["content"]), [], [], ""
    for block in blocks:
        match block["type"]:
            case "thinking":
                thinking = block["thinking"]
            case "tool_use" if block["id"] and block["name"]:
                calls.append(as_call(block["id"], block["name"], block.get("input")))
            case "tool_result":
                results.append(_message_of("tool", _blocks_in(block.get("content")), tool_call_id=block["tool_use_id"]))
            case "tool_use" | "server_tool_use" | "web_search_tool_result":
                raise UntranslatableError
    message = _message_of(given["role"], blocks, thinking=thinking, tool_calls=calls)
    said = [] if message == as_message(given["role"], []) else [message]
    return [*results, *said] if message["role"] == "user" else [*said, *results]


def _native_tool(given: Mapping[str, Any]) -> Json:
    # Ollama runs a search itself, between the rounds of one reply.
    if str(given.get("type")).startswith("web_search"):
        raise UntranslatableError
    names = {"name": "name", "description": "description", "input_schema": "parameters"}
    return {"type": "function", "function": renamed(given, names)}


def _rough_tokens(request: Mapping[str, Any]) -> int:
    """Ollama's guess, with which a stream begins."""
    blocks = _blocks_in(request.get("system")) + [
        b for each in request["messages"] for b in _blocks_in(each["content"])
    ]
    texts = [message["role"] for message in request["messages"]]
    for block in blocks:
        is_a_tools = block["type"] in ("tool_use", "tool_result")
        texts.append(as_go_writes(block) if is_a_tools else block.get("text") or block.get("thinking") or "")
    for tool in request.get("tools") or ():
        texts += [tool.get("name") or "", tool.get("description") or "", as_go_writes(tool.get("input_schema"))]
    return max(1, sum(len(text.encode(errors="replace")) for text in texts) // 4)


def _usage(line: ReplyLine) -> Json:
    asked, cached = line.prompt_eval_count or 0, line.prompt_eval_cached_count
    from_the_cache = {} if cached is None else {"cache_read_input_tokens": min(cached, asked)}
    return {"input_tokens": max(0, asked - (cached or 0)), **from_the_cache, "output_tokens": line.eval_count or 0}


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.function.name, "input": call.function.arguments or {}}


def _named(kind: str, **fields: object) -> bytes:
    return server_event({"type": kind, **fields}, is_named=True)


class AnthropicMessages(Dialect):
    def __init__(self, request: Mapping[str, Any]) -> None:
        super().__init__(request)
        # The kind of the block that is open, if one is, and the number of the latest block.
        self._open, self._index = "", -1
        self._guessed_tokens = 0

    def _native_fields(self) -> Json:
        request = self._request
        system = _message_of(
            "system", [block for block in _blocks_in(request.get("system")) if block["type"] == "text"]
        )
        messages = [message for given in request["messages"] for message in _native_messages(given)]
        if request["max_tokens"] <= 0 or not messages:
            raise UntranslatableError
        self._guessed_tokens, _ = _rough_tokens(request), self.think(Description())
        tools = {"tools": list(map(_native_tool, request["tools"]))} if request.get("tools") else {}
        messages = [system, *messages] if system["content"] else messages
        return {"messages": messages, "options": renamed(request, _OPTION_NAMES)} | tools

    def think(self, model: Description) -> bool | str | None:
        """This route alone asks a model that cannot think to answer all the same."""
        switch = (self._request.get("thinking") or {}).get("type")
        effort = (self._request.get("output_config") or {}).get("effort") or ""
        is_its_own_name = model.names_its_efforts and model.thinking_settings
        level = (effort or None) if is_its_own_name else _EFFORTS.get(effort.strip().lower())
        think = switch == "enabled" if switch in ("enabled", "disabled") else level
        return think if model.can_think or not think else None

    def hear(self, data: Json) -> ReplyLine:
        self.has_begun = True
        match data.get("type"):
            case "content_block_start":
                self._open, self._index = data["content_block"]["type"], data["index"]
                self.has_called_tools |= self._open == "tool_use"
            case "content_block_stop":
                self._open = ""
            case "message_stop":
                self.is_done = True
        return ReplyLine(response=data.get("delta", {}).get("text"), thinking=data.get("delta", {}).get("thinking"))

    def tokens_in(self, answer: Json) -> ReplyLine:
        usage = answer.get("usage") or {}
        asked = usage.get("input_tokens", 0) + usage.get("cache_read_input_tokens", 0)
        return ReplyLine(prompt_eval_count=asked, eval_count=usage.get("output_tokens"))

    def _message(self, content: list[Json] | None, usage: Json, **more: object) -> Json:
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self._request["model"]}
        return head | {"content": content, **more, "usage": usage}

    def _reason(self, last: ReplyLine) -> str:
        return "tool_use" if self.has_called_tools else "max_tokens" if last.done_reason == "length" else "end_turn"

    def _close(self) -> list[bytes]:
        was_open, self._open = self._open, ""
        return [_named("content_block_stop", index=self._index)] if was_open else []

    def _add(self, block: Json, delta: Json) -> list[bytes]:
        """To the block that is open, if it is of that kind."""
        events = []
        if self._open != block["type"]:
            events = self._close()
            self._open, self._index = block["type"], self._index + 1
            events.append(_named("content_block_start", index=self._index, content_block=block))
        return [*events, _named("content_block_delta", index=self._index, delta=delta)]

    def events(self, line: ReplyLine) -> list[bytes]:
        events = []
        if not self.has_begun:
            usage = _usage(line) if line.prompt_eval_count else {"input_tokens": self._guessed_tokens}
            events.append(_named("message_start", message=self._message([], usage | {"output_tokens": 0})))
        self.has_begun = True
        for kind, text in (("thinking", line.thought), ("text", line.text)):
            events += self._add({"type": kind, kind: ""}, {"type": f"{kind}_delta", kind: text}) if text else []
        for block in map(_tool_use, line.calls):
            delta = {"type": "input_json_delta", "partial_json": as_go_writes(block["input"])}
            events += [*self._add(block | {"input": {}}, delta), *self._close()]
            self.has_called_tools = True
        if line.done:
            ending = _named("message_delta", delta={"stop_reason": self._reason(line)}, usage=_usage(line))
            events += [*self._close(), ending, _named("message_stop")]
        return events

    def whole(self, answer: ReplyLine) -> Json:
        self.has_called_tools = bool(answer.calls)
        said = [
            {"type": kind, kind: text} for kind, text in (("thinking", answer.thought), ("text", answer.text)) if text
        ]
        return self._message(
            [*said, *map(_tool_use, answer.calls)] or None, _usage(answer), stop_reason=self._reason(answer)
        )

    def fail(self, message: str) -> list[bytes]:
        return [_named("error", error={"type": "api_error", "message": message})]
