"""A whole answer that may take long is asked for as a stream, so that it can stop and go on like any other."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.ollama.routes import Route
from gpu_scaler.service.job import Job
from gpu_scaler.service.reply import Reply
from gpu_scaler.service.retry import AFRESH, DROPPED, can_be_continued

# A shorter reply loses little by starting again.
_LEAST_TOKENS = 256


def is_worth_gathering(job: Job, route: Route) -> bool:
    guard = job.placer.guard
    is_long = guard is not None and not 0 < guard.reply_limit <= _LEAST_TOKENS
    has_a_prompt = bool(job.payload.get("messages") or job.payload.get("prompt"))
    return is_long and has_a_prompt and job.may_have_to_yield and can_be_continued(job, route)


def unseen_reply(job: Job) -> Reply:
    job.payload = {**job.payload, "stream": True}
    return Reply(shows_a_prefill=True, is_unseen=True)


def _joined(parts: list[dict[str, Any]], texts: tuple[str, ...], lists: tuple[str, ...]) -> dict[str, Any]:
    """The last part, with the texts and the lists of all. The first text is there even if it is empty."""
    fields: dict[str, Any] = {name: "".join(part.get(name) or "" for part in parts) for name in texts}
    fields |= {name: [item for part in parts for item in part.get(name) or ()] for name in lists}
    return parts[-1] | {name: value for name, value in fields.items() if value or name in texts[:1]}


async def gathered(lines: AsyncGenerator[bytes, None]) -> dict[str, Any]:
    """As Ollama joins them. Raises UpstreamError."""
    said: list[dict[str, Any]] = []
    async with aclosing(lines):
        async for line in lines:
            if line == AFRESH:
                said.clear()
            else:
                said.append(json.loads(line))
    if not said:
        raise UpstreamError(DROPPED)
    if "message" not in said[-1]:
        return _joined(said, ("response", "thinking"), ("logprobs",))
    message = _joined([each.get("message") or {} for each in said], ("content", "thinking"), ("tool_calls",))
    return _joined(said, (), ("logprobs",)) | {"message": message}
