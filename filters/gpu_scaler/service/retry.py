"""The attempts of one reply: sending each, noticing that it stalls or fails, and asking the model to go on.

A trailing assistant message is continued only if the model's template leaves it open. Many close it
and begin a new turn, and the model then answers a second time. For those, the prompt is rendered,
cut at the end of the text, and sent raw.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gpu_scaler.answers import AnswerError, parsed
from gpu_scaler.core.errors import Failure, FailureKind, Symptom, UpstreamError
from gpu_scaler.core.memory.model import whole_number
from gpu_scaler.core.queue.lanes import Resumption
from gpu_scaler.core.steps.recover import Silence
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.client import OllamaClient
from gpu_scaler.ollama.routes import CHAT, GENERATE, Attempt, Route
from gpu_scaler.ollama.wire import ReplyLine
from gpu_scaler.service.job import Job
from gpu_scaler.service.protocol import OWN_FIELD
from gpu_scaler.service.reply import CANNOT_CONTINUE, Reply
from gpu_scaler.service.uncut import Count, check_end

_KEPT_WHEN_RAW = ("model", "runner", "options", "keep_alive", "stream", "truncate", "shift", "logprobs", "top_logprobs")
_LEAST_REPEAT_CHARACTERS = 24
_END_MARK = "[[end of the text so far]]"
STALL_SECONDS = 0.4
# Among the lines of an unseen reply: those before it are void.
AFRESH = b"afresh"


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
        raise UpstreamError(CANNOT_CONTINUE)
    payload = _with_text_so_far(first.payload, reply)
    if not may_close_turn:
        return Attempt(CHAT, payload, surely_continues=not reply.would_show_a_restart)

    *earlier, last = payload["messages"]
    rendered = await client.render(payload | {"messages": [*earlier, last | {"content": last["content"] + _END_MARK}]})
    if not rendered:
        return Attempt(CHAT, payload)
    prompt, found, closing = rendered.rendered_template.rpartition(_END_MARK)
    if not found:
        raise UpstreamError(CANNOT_CONTINUE)
    if not closing.strip():
        return Attempt(CHAT, payload, surely_continues=True)
    return Attempt(GENERATE, _raw_payload(payload, prompt, rendered.image_count), surely_continues=True)


def can_be_continued(job: Job, route: Route) -> bool:
    return route.can_continue and not job.payload.get("format") and not (job.has_tools and job.model.goes_on_raw)


def resumption_of(job: Job, route: Route, reply: Reply) -> Resumption:
    if reply.calls_tools or reply.last_line:
        return Resumption.IS_LOST
    if not reply.begun or (reply.is_unseen and not reply.whole_words):
        return Resumption.STARTS_AGAIN
    if reply.thinking and not reply.whole_words and route.can_continue:
        return Resumption.THINKS_AGAIN
    return Resumption.GOES_ON if can_be_continued(job, route) else Resumption.IS_LOST


def _raw_payload(chat: Mapping[str, Any], prompt: str, image_count: int) -> dict[str, Any]:
    raw = {key: chat[key] for key in (*_KEPT_WHEN_RAW, OWN_FIELD) if key in chat}
    raw |= {"prompt": prompt, "raw": True, "think": False}
    if image_count:
        raw["images"] = [image for message in chat["messages"] for image in message.get("images") or ()][-image_count:]
    return raw


async def with_stalls(
    lines: AsyncGenerator[bytes, None], is_waiting: Callable[[], bool]
) -> AsyncGenerator[bytes | None, None]:
    """The lines, and a None wherever the next one is late while `is_waiting`."""
    coming: asyncio.Future[bytes | None] | None = None
    try:
        while True:
            if is_waiting():
                coming = asyncio.ensure_future(anext(lines, None))
                await asyncio.wait([coming], timeout=STALL_SECONDS)
                if not coming.done():
                    yield None
            line, coming = await (coming or anext(lines, None)), None
            if line is None:
                return
            yield line
    finally:
        if coming:
            # The stream cannot be closed while a task is inside it.
            coming.cancel()
            await asyncio.gather(coming, return_exceptions=True)


# Both raise UpstreamError.
SendStreamed = Callable[[Attempt], AsyncGenerator[bytes, None]]
SendWhole = Callable[[Attempt], Awaitable[dict[str, Any]]]

DROPPED = Failure(
    FailureKind.RUNNER_CRASH, "Ollama: unexpected EOF before the reply was complete", symptom=Symptom.SILENCE
)


async def begun_or_failed(make_job: Callable[[], Awaitable[Job]]) -> tuple[Job | None, Failure | None]:
    """No job for a request that is to go through as it came. The failure is one that came of placing it."""
    job, is_ours, failure = None, False, None
    try:
        with failing_open("cannot place a request, so it goes through as it came", unless=UpstreamError):
            job = await make_job()
            is_ours = await job.begin()
    except UpstreamError as error:
        is_ours, failure = True, error.failure
    finally:
        if job and not is_ours:
            job.end()
    return job if is_ours else None, failure


async def _guarded(job: Job, attempt: Attempt, count: Count, can_go_on: bool) -> Attempt:
    guard = job.placer.guard
    return await guard.limited(attempt, count, can_go_on) if guard else attempt


async def note_length(job: Job, prompt_tokens: int | None, reply_tokens: int | None) -> None:
    with failing_open("cannot tell whether a reply has outgrown its context"):
        if job.placer.guard:
            await job.placer.guard.note_length(prompt_tokens, reply_tokens)


def as_a_line(answer: Mapping[str, Any]) -> ReplyLine:
    with suppress(ValueError):
        return ReplyLine.model_validate(answer)
    return ReplyLine()


async def whole_reply(job: Job, route: Route, send: SendWhole, failure: Failure | None = None) -> dict[str, Any]:
    """`failure` is one that has already happened. The caller ends the job."""

    async def answer_to(attempt: Attempt) -> dict[str, Any]:
        async with job.while_it_answers():
            return await send(attempt)

    async def count(attempt: Attempt) -> ReplyLine:
        return as_a_line(await answer_to(attempt))

    while True:
        if failure:
            await job.retry(failure)
        try:
            attempt = await _guarded(job, Attempt(route, job.placer.placed_payload()), count, can_go_on=True)
            check_end(attempt, said := as_a_line(answer := await answer_to(attempt)))
        except UpstreamError as error:
            failure = error.failure
        else:
            await job.placer.show_lines_in(answer)
            await job.started()
            await note_length(job, said.prompt_eval_count, said.eval_count)
            return answer


async def streamed_reply(
    job: Job, route: Route, send: SendStreamed, reply: Reply, failure: Failure | None = None
) -> AsyncGenerator[bytes, None]:
    """Ollama's lines, as if nothing had gone wrong. Raises UpstreamError when nothing works. It ends the job.

    `failure` is one that has already happened. A `reply` that has begun is continued.
    """
    final_error = None
    try:
        async with aclosing(_all_attempts(job, route, send, reply, failure)) as lines:
            async for line in lines:
                yield line
    except UpstreamError as error:
        final_error = error
    finally:
        job.end()
    for line in reply.remainder():
        yield line
    if final_error:
        raise final_error


async def _all_attempts(
    job: Job, route: Route, send: SendStreamed, reply: Reply, failure: Failure | None
) -> AsyncGenerator[bytes, None]:
    while True:
        if failure:
            await job.retry(failure)
        try:
            async with aclosing(_one_attempt(job, route, send, reply)) as lines:
                async for line in lines:
                    yield line
            silence = Silence.ACCEPT if reply.is_over(job.model.repeat_limit) else await job.after_silence()
            if silence is Silence.ACCEPT:
                return
            failure = DROPPED if silence is Silence.CRASH else None
        except UpstreamError as error:
            if reply.last_line:
                return
            if reply.is_unseen and reply.begun and error.failure.symptom is Symptom.CANNOT_CONTINUE:
                failure = None
                reply.start_afresh()
                yield AFRESH
            else:
                failure = _worth_retrying(error.failure, failure)


def _worth_retrying(failure: Failure, earlier: Failure | None) -> Failure:
    """Raises if the reply cannot be continued, and then names what broke it off too."""
    if failure.symptom is not Symptom.CANNOT_CONTINUE:
        return failure
    cause = earlier or DROPPED
    raise UpstreamError(replace(cause, text=f"{cause.text}. {CANNOT_CONTINUE.text}.")) from None


async def lines_from(job: Job, send: SendStreamed, attempt: Attempt) -> AsyncGenerator[bytes, None]:
    async with aclosing(send(attempt)) as lines:
        while True:
            async with job.while_it_answers():
                line = await anext(lines, None)
            if line is None:
                return
            job.note_line()
            if not await job.placer.is_own_line(line):
                yield line


async def _one_attempt(job: Job, route: Route, send: SendStreamed, reply: Reply) -> AsyncGenerator[bytes, None]:
    attempt, has_started = await _begin_attempt(job, route, send, reply), False
    sent = lines_from(job, send, attempt)
    async with aclosing(sent), aclosing(with_stalls(sent, lambda: reply.holds_text)) as lines:
        async for line in lines:
            if line and attempt.is_capped and b'"length"' in line:
                await _stop_at_the_cap(job, attempt, line)
            shown = reply.after_stall() if line is None else reply.feed(line)
            if not has_started:
                has_started = True
                await job.started()
            if last := reply.last_line:
                await note_length(job, last.prompt_eval_count, last.eval_count)
                job.end(last)
            for piece in shown:
                yield piece


async def _stop_at_the_cap(job: Job, attempt: Attempt, line: bytes) -> None:
    """A cap that went by too low a guess has come too late."""
    with suppress(AnswerError):
        said = parsed(line, ReplyLine)
        if said.done_reason == "length":
            await note_length(job, said.prompt_eval_count, said.eval_count)
        check_end(attempt, said)


async def _begin_attempt(job: Job, route: Route, send: SendStreamed, reply: Reply) -> Attempt:
    async def count(attempt: Attempt) -> ReplyLine:
        counted = Reply()
        async with aclosing(lines_from(job, send, attempt)) as lines:
            async for line in lines:
                counted.feed(line)
        if not counted.last_line:
            raise UpstreamError(DROPPED)
        return counted.last_line

    if reply.is_unseen and reply.begun and not reply.whole_words:
        raise UpstreamError(CANNOT_CONTINUE)
    if job.placer.guard:
        job.placer.guard.said_tokens = reply.tokens if reply.whole_words else 0
    first, model = Attempt(route, job.placer.placed_payload()), job.model
    attempt = await next_attempt(job.server.client, first, reply, model.description.may_close_turn)
    reply.restart(
        attempt.surely_continues,
        unparsed_tools=attempt.route != route and job.has_tools,
        prefill=job.echo_of(attempt.payload),
    )
    job.resumes_by(partial(resumption_of, job, route, reply))
    return await _guarded(job, attempt, count, can_be_continued(job, route))
