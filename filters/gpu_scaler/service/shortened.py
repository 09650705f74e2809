"""Under a context that is shorter than the one asked for, Ollama must cut neither the prompt nor the reply.

Told not to truncate, it refuses a prompt that is too long. A reply that reaches the end of the context would silently
lose its beginning, and switching that off reloads the model. So the reply is stopped just before, and goes on under a
longer context. Only Ollama can count the prompt, which it does for one token. The reply then finds the prompt cached.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpu_scaler.answers import AnswerError, parsed
from gpu_scaler.core.errors import Symptom, UpstreamError, refusal
from gpu_scaler.core.memory.model import whole_number
from gpu_scaler.ollama.routes import Attempt
from gpu_scaler.ollama.wire import ReplyLine
from gpu_scaler.service.job import Job

# Drafted tokens take places in the context too.
_SPARE_TOKENS = 32
# A model that is to leave after each request stays this long between the count and the reply.
_BETWEEN_SECONDS = 10
_OUTGROWN = refusal("The reply exceeds the context", 400, Symptom.PROMPT_TOO_LONG)


def _with_limit(payload: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    return {**payload, "truncate": False, "options": {**(payload.get("options") or {}), "num_predict": tokens}}


async def within_the_context(job: Job, attempt: Attempt) -> Attempt:
    """Raises UpstreamError as the attempt itself would, and if the prompt leaves no room."""
    if not (context := await job.placer.shortened_context()):
        return attempt
    client, payload = job.server.client, attempt.payload
    counting = _with_limit(payload, 1) | {"stream": False}
    if await job.placer.unloads_after(payload):
        counting, payload = counting | {"keep_alive": _BETWEEN_SECONDS}, {**payload, "keep_alive": 0}
    async with job.while_it_answers():
        answer = await client.call(attempt.route.path, counting, client.load_seconds)
    counted = ReplyLine.model_validate(answer)
    job.placer.reading_seconds = (counted.prompt_eval_duration or 0) / 1e9
    if (room_tokens := context - (counted.prompt_eval_count or context) - _SPARE_TOKENS) <= 0:
        raise UpstreamError(_OUTGROWN)
    own_limit = whole_number((payload.get("options") or {}).get("num_predict"))
    limit = job.model.description.reply_limit if own_limit is None else own_limit
    if limit is not None and 0 < limit <= room_tokens:
        return replace(attempt, payload={**payload, "truncate": False})
    return replace(attempt, payload=_with_limit(payload, room_tokens), is_capped=True)


def check_whole(attempt: Attempt, answer: Mapping[str, Any]) -> None:
    if attempt.is_capped and answer.get("done_reason") == "length":
        raise UpstreamError(_OUTGROWN)


def check_line(line: bytes) -> None:
    """For an attempt that is capped."""
    with suppress(AnswerError):
        if b'"length"' in line and parsed(line, ReplyLine).done_reason == "length":
            raise UpstreamError(_OUTGROWN)
