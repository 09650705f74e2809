"""A streamed reply on a route under /v1. Ollama's own events pass as they are, until the stream breaks."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

from gpu_scaler.answers import AnswerError, parsed, pieces_of
from gpu_scaler.core.errors import Failure, FailureKind, UpstreamError
from gpu_scaler.core.steps.recover import Silence
from gpu_scaler.ollama.dialects.anthropic_messages import AnthropicMessages
from gpu_scaler.ollama.dialects.dialect import Dialect, UntranslatableError
from gpu_scaler.ollama.dialects.openai_chat import OpenAIChat, OpenAICompletions
from gpu_scaler.ollama.dialects.openai_responses import OpenAIResponses
from gpu_scaler.ollama.routes import (
    ANTHROPIC_MESSAGES,
    CHAT,
    OPENAI_CHAT,
    OPENAI_COMPLETIONS,
    OPENAI_RESPONSES,
    Attempt,
    Route,
)
from gpu_scaler.ollama.wire import ReplyLine
from gpu_scaler.service.job import Job
from gpu_scaler.service.reply import CANNOT_CONTINUE, Reply, encode_line
from gpu_scaler.service.retry import SendStreamed, lines_from, streamed_reply

_DIALECTS: dict[Route, Callable[[Mapping[str, Any]], Dialect]] = {
    OPENAI_CHAT: OpenAIChat,
    OPENAI_COMPLETIONS: OpenAICompletions,
    OPENAI_RESPONSES: OpenAIResponses,
    ANTHROPIC_MESSAGES: AnthropicMessages,
}
# These routes turn an error in mid-stream into an empty piece of text at most, and then just end.
_BROKEN_OFF = Failure(FailureKind.RUNNER_CRASH, "The reply broke off in Ollama: unexpected EOF")


async def _whole_events(lines: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """Half an event at the end is dropped, so that what follows can be joined on."""
    try:
        async with aclosing(lines):
            async for event in pieces_of(lines, b"\n\n"):
                if event.endswith(b"\n\n"):
                    yield event
    except AnswerError as error:
        raise UpstreamError(Failure(FailureKind.UNRELATED, f"An event of Ollama's reply {error}", 502)) from None


def _data_of(event: bytes) -> dict[str, Any]:
    _, found, text = event.partition(b"data: {")
    return parsed(b"{" + text, dict[str, Any]) if found else {}


class CompatibleReply:
    def __init__(self, job: Job, asked: Attempt, send: SendStreamed) -> None:
        self._job, self._asked, self._send = job, asked, send
        self._dialect, self._reply = _DIALECTS[asked.route](asked.payload), Reply()
        self._has_begun = False

    async def events(self, failure: Failure | None = None) -> AsyncGenerator[bytes, None]:
        """Raises UpstreamError only before the first. It ends the job."""
        try:
            while not self._has_begun:
                if failure:
                    await self._job.retry(failure)
                try:
                    async with aclosing(self._first_attempt()) as events:
                        async for event in events:
                            yield event
                    failure = _BROKEN_OFF
                except UpstreamError as error:
                    failure = error.failure
            if not (self._dialect.is_done or self._reply.is_over(self._job.model.repeat_limit)):
                async with aclosing(self._the_rest(failure or _BROKEN_OFF)) as events:
                    async for event in events:
                        yield event
        finally:
            self._job.end(ReplyLine() if self._dialect.is_done else None)

    async def _first_attempt(self) -> AsyncGenerator[bytes, None]:
        await self._job.preload()
        async with aclosing(_whole_events(lines_from(self._job, self._send, self._asked))) as events:
            async for event in events:
                if not self._has_begun:
                    self._has_begun = True
                    await self._job.started()
                # An event of another shape is passed on all the same.
                with suppress(AnswerError, AttributeError, LookupError, TypeError, UpstreamError):
                    data = _data_of(event)
                    said = {"response": self._dialect.hear(data), "thinking": self._dialect.thought_in(data)}
                    if any(said.values()):
                        self._reply.feed(encode_line(said))
                yield event

    async def _the_rest(self, failure: Failure) -> AsyncGenerator[bytes, None]:
        job, dialect = self._job, self._dialect
        # The client has seen every piece, also of a word that is not whole.
        self._reply.after_stall()
        try:
            if dialect.has_called_tools:
                raise UntranslatableError
            chat = dialect.as_chat(job.model.description.thinking_settings)
            job.payload = {**chat, "model": job.payload["model"], "stream": True}
            # A loop inside a tool call looks like a crash from here. Asking again shows which it is.
            may_have_looped = failure is _BROKEN_OFF and job.has_tools
            asks_again = may_have_looped and await job.placer.after_silence() is Silence.ASK_AGAIN
            rest = streamed_reply(job, CHAT, self._send, self._reply, None if asks_again else failure)
            async with aclosing(rest) as lines:
                async for line in lines:
                    for event in _in_its_terms(dialect, ReplyLine.model_validate_json(line)):
                        yield event
            closing = [] if self._reply.last_line else dialect.fail(failure.text)
        except UpstreamError as error:
            closing = dialect.fail(error.failure.text)
        except (UntranslatableError, AttributeError, LookupError, TypeError, ValueError):
            closing = dialect.fail(f"{failure.text}. {CANNOT_CONTINUE.text}.")
        for event in closing:
            yield event


def _in_its_terms(dialect: Dialect, line: ReplyLine) -> list[bytes]:
    events = dialect.say(line.text) if line.text else []
    for call in line.calls:
        events += dialect.call(call.name, call.arguments or {})
    return events + (dialect.finish(line) if line.done else [])
