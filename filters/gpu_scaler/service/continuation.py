"""Asking a model to go on from the text that the user has already seen.

A trailing assistant message is continued only if the model's template leaves it open. Many close it
and begin a new turn, and the model then answers a second time. For those, the prompt is rendered,
cut at the end of the text, and sent raw.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpu_scaler.core.errors import Failure, FailureKind, UpstreamError
from gpu_scaler.core.model import whole_number
from gpu_scaler.ollama.client import OllamaClient
from gpu_scaler.ollama.routes import CHAT, GENERATE, Route
from gpu_scaler.service.reply import CANNOT_CONTINUE, Reply

_KEPT_WHEN_RAW = ("model", "runner", "options", "keep_alive", "stream", "truncate", "shift", "logprobs", "top_logprobs")
_LEAST_REPEAT_CHARACTERS = 24
_END_MARK = "[[end of the text so far]]"


@dataclass(frozen=True)
class Attempt:
    route: Route
    payload: Mapping[str, Any]
    surely_continues: bool = False


def _with_text_so_far(payload: Mapping[str, Any], reply: Reply) -> dict[str, Any]:
    *earlier, last = payload["messages"]
    # The user may have pressed Continue, in which case the reply had a beginning already.
    if last.get("role") == "assistant" and not last.get("tool_calls"):
        # Under /v1, and in a message that was saved, the text so far may begin with that too.
        beginning = last.get("content") or ""
        said_again = len(beginning) >= _LEAST_REPEAT_CHARACTERS and reply.whole_words.startswith(beginning)
        messages = [*earlier, last | {"content": reply.whole_words if said_again else beginning + reply.whole_words}]
    else:
        thought = {"thinking": reply.thinking} if reply.thinking else {}
        messages = [*earlier, last, {"role": "assistant", "content": reply.whole_words, **thought}]
    options = dict(payload.get("options") or {})
    if (limit := whole_number(options.get("num_predict")) or 0) > 0:
        options["num_predict"] = max(1, limit - reply.tokens)
    return {**payload, "messages": messages, "options": options}


async def next_attempt(client: OllamaClient, first: Attempt, reply: Reply, may_close_turn: bool) -> Attempt:
    has_only_thought = first.route.can_continue and not reply.whole_words
    if not reply.begun or has_only_thought:
        return first
    # A grammar would start the JSON again.
    if not first.route.can_continue or first.payload.get("format"):
        raise UpstreamError(Failure(FailureKind.UNRELATED, CANNOT_CONTINUE))
    payload = _with_text_so_far(first.payload, reply)
    if not may_close_turn:
        return Attempt(CHAT, payload, surely_continues=not reply.would_show_a_restart)

    *earlier, last = payload["messages"]
    rendered = await client.render(payload | {"messages": [*earlier, last | {"content": last["content"] + _END_MARK}]})
    if not rendered:
        return Attempt(CHAT, payload)
    prompt, found, closing = rendered.rendered_template.rpartition(_END_MARK)
    if not found:
        raise UpstreamError(Failure(FailureKind.UNRELATED, CANNOT_CONTINUE))
    if not closing.strip():
        return Attempt(CHAT, payload, surely_continues=True)
    return Attempt(GENERATE, _raw_payload(payload, prompt, rendered.image_count), surely_continues=True)


def _raw_payload(chat: Mapping[str, Any], prompt: str, image_count: int) -> dict[str, Any]:
    raw = {key: chat[key] for key in _KEPT_WHEN_RAW if key in chat}
    raw |= {"prompt": prompt, "raw": True, "think": False}
    if image_count:
        raw["images"] = [image for message in chat["messages"] for image in message.get("images") or ()][-image_count:]
    return raw
