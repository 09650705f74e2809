"""The retry loop. Both ways in, the wrapper and the hooks, drive it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from gpu_scaler.domain.ollama_errors import Failure, UpstreamError, failure_from
from gpu_scaler.service.continuation import Attempt, next_attempt
from gpu_scaler.service.job import Job, Silence
from gpu_scaler.service.reply import CANNOT_CONTINUE, Reply

# Both raise UpstreamError.
SendStreamed = Callable[[Attempt], AsyncGenerator[bytes, None]]
SendWhole = Callable[[Attempt], Awaitable[dict[str, Any]]]

DROPPED = failure_from("Ollama: unexpected EOF before the reply was complete")
_farewells: set[asyncio.Task[None]] = set()


def let_go(job: Job, last_line: dict[str, Any] | None = None) -> None:
    """Ends a job without holding up its reply, and from a task that is being cancelled, as it is on Stop."""
    if job.ticket.enlisted:
        task = asyncio.create_task(job.finish(last_line))
        _farewells.add(task)
        task.add_done_callback(_farewells.discard)


async def whole_reply(job: Job, path: str, send: SendWhole, failure: Failure | None = None) -> dict[str, Any]:
    """`failure` is one that has already happened."""
    try:
        while True:
            if failure:
                await job.retry(failure)
            try:
                answer = await send(Attempt(path, job.placed(job.payload)))
            except UpstreamError as error:
                failure = error.failure
            else:
                await job.started()
                let_go(job, answer)
                return answer
    finally:
        let_go(job)


async def _resumed(job: Job, first: Attempt, reply: Reply) -> Attempt:
    description = job.model.description
    attempt = await next_attempt(job.server.client, first, reply, description.may_close_turn)
    # An answer that begins with the text to go on from is expected only where llama-server applies the template.
    says_it_again = job.model.runs_llama_server and description.uses_own_template
    reply.restart(
        attempt.surely_continues,
        unparsed_tools=attempt.path != first.path and bool(job.payload.get("tools")),
        prefill=attempt.prefill if says_it_again else "",
    )
    return attempt


async def streamed_reply(
    job: Job, path: str, send: SendStreamed, reply: Reply, failure: Failure | None = None, asks_again: bool = False
) -> AsyncGenerator[bytes, None]:
    """Ollama's lines, as if nothing had gone wrong. Raises UpstreamError when nothing works.

    `failure` is one that has already happened. With `asks_again`, the reply has stopped without one.
    """
    try:
        while True:
            if failure:
                await job.retry(failure)
            try:
                attempt = Attempt(path, job.placed(job.payload))
                if failure or asks_again:
                    attempt = await _resumed(job, attempt, reply)
                async with aclosing(send(attempt)) as lines:
                    started = False
                    async for line in lines:
                        shown = reply.feed(line)
                        if not started:
                            started = True
                            await job.started()
                        if reply.last_line:
                            let_go(job, reply.last_line)
                        for piece in shown:
                            yield piece
                if reply.last_line or reply.was_looping:
                    break
                silence = await job.after_silence()
                if silence is Silence.ACCEPT:
                    break
                failure, asks_again = DROPPED if silence is Silence.CRASH else None, True
            except UpstreamError as error:
                if reply.last_line:
                    break
                if error.failure.text == CANNOT_CONTINUE:
                    cause = failure or DROPPED
                    raise UpstreamError(replace(cause, text=f"{cause.text}. {CANNOT_CONTINUE}.")) from None
                failure = error.failure
    except UpstreamError:
        for piece in reply.remainder():
            yield piece
        raise
    else:
        for piece in reply.remainder():
            yield piece
    finally:
        let_go(job)
