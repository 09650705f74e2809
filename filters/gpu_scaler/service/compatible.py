"""A request on a route that takes no options. Where its placement or its context needs any, it is carried.

To carry a request under /v1 is to send it to /api/chat and translate the answer. Any other passes as it came, after a
load that places its model, and so do Ollama's events until the stream breaks.
"""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gpu_scaler.answers import AnswerError, parsed, pieces_of
from gpu_scaler.background import giving_way
from gpu_scaler.core.errors import Failure, FailureKind, UpstreamError
from gpu_scaler.core.queue.lanes import Resumption
from gpu_scaler.core.state.observation import Leeway
from gpu_scaler.core.steps.recover import Silence
from gpu_scaler.ollama.dialects.anthropic_messages import AnthropicMessages
from gpu_scaler.ollama.dialects.dialect import UNTRANSLATABLE, Dialect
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
from gpu_scaler.service.gathering import gathered, is_worth_gathering, unseen_reply
from gpu_scaler.service.job import Job
from gpu_scaler.service.placer import Origin
from gpu_scaler.service.protocol import OWN_FIELD
from gpu_scaler.service.reply import CANNOT_CONTINUE, Reply, encode_line
from gpu_scaler.service.retry import (
    SendStreamed,
    SendWhole,
    lines_from,
    note_length,
    resumption_of,
    streamed_reply,
    whole_reply,
)

_DIALECTS: dict[Route, Callable[[Mapping[str, Any]], Dialect]] = {
    OPENAI_CHAT: OpenAIChat,
    OPENAI_COMPLETIONS: OpenAICompletions,
    OPENAI_RESPONSES: OpenAIResponses,
    ANTHROPIC_MESSAGES: AnthropicMessages,
}
# These routes turn an error in mid-stream into an empty piece of text at most, and then just end.
_BROKEN_OFF = Failure(FailureKind.RUNNER_CRASH, "The reply broke off in Ollama: unexpected EOF")


_PROMPT_FIELDS = ("system", "instructions", "messages", "input", "prompt", "suffix", "tools")
# These hold pictures and sound, or say what kind of part comes.
_NO_TEXT_FIELDS = ("image_url", "source", "input_audio", "file_data", "type", "id", "call_id", "signature")
_QUICKLY_TRANSLATED_TOKENS = 30_000


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        parts = (
            value if isinstance(value, list) else (each for name, each in value.items() if name not in _NO_TEXT_FIELDS)
        )
        for part in parts:
            yield from _texts_in(part)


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


class CompatibleCall:
    def __init__(self, asked: Attempt) -> None:
        self._asked, self._reply = asked, Reply()
        self._dialect = _DIALECTS[asked.route](asked.payload) if asked.route in _DIALECTS else None
        # Its job's. Ollama ignores any options that are sent on such a route.
        self.payload: dict[str, Any] = {"model": asked.payload["model"]}
        self._can_be_carried = self.is_carried = False

    def _translate(self) -> None:
        """Of a request that cannot be carried, the job gets the texts, by which to tell whether they are cut."""
        if not (dialect := self._dialect):
            return
        try:
            self.payload, self._can_be_carried = dialect.as_native(), True
        except UNTRANSLATABLE:
            text = " ".join(_texts_in([self._asked.payload.get(name) for name in _PROMPT_FIELDS]))
            self.payload["messages"] = [{"role": "user", "content": text}]
        self.payload |= {"truncate": False} if dialect.forbids_cutting else {}

    async def prepared(self, origin: Origin) -> Origin:
        """Translates the request, and gives the origin for its job."""
        if origin.prompt_tokens < _QUICKLY_TRANSLATED_TOKENS:
            self._translate()
        else:
            await giving_way(self._translate)
        return replace(origin, takes_options=True, leeway=Leeway.LONGER) if self._can_be_carried else origin

    def _add_thinking(self, job: Job) -> None:
        if self._dialect and self._can_be_carried and (think := self._dialect.think(job.model.description)) is not None:
            job.payload = {**job.payload, "think": think}

    def carry_in_any_case(self, job: Job) -> bool:
        """For a caller that sends the job's payload itself. False if that is not what was asked."""
        self._add_thinking(job)
        self.is_carried = self._can_be_carried
        return self.is_carried

    async def _begin(self, job: Job) -> None:
        self._add_thinking(job)
        if self._dialect and not self._can_be_carried and job.placer.guard:
            await job.placer.guard.check_the_likeness(job.placer.placed_payload())

    def _needs_carrying(self, job: Job, placed: Mapping[str, Any]) -> bool:
        """Under /v1, Ollama cuts a prompt whatever the client says."""
        is_changed = placed is not job.payload or placed.get("truncate") is False
        return self._can_be_carried and job.placer.acts and is_changed

    async def _ready_to_pass(self, job: Job) -> Attempt:
        """A `serve` is told who is asking."""
        if not self._can_be_carried:
            await job.preload()
        asker = job.placer.placed_payload().get(OWN_FIELD)
        return replace(self._asked, payload={**self._asked.payload, OWN_FIELD: asker}) if asker else self._asked

    async def whole(
        self, job: Job, send: SendWhole, stream: SendStreamed, failure: Failure | None
    ) -> tuple[dict[str, Any], ReplyLine]:
        """The answer in the client's protocol, and what is known of it in Ollama's. The caller ends the job."""
        dialect, passed = self._dialect, dict[str, Any]()

        async def either_way(attempt: Attempt) -> dict[str, Any]:
            nonlocal passed
            self.is_carried = self._needs_carrying(job, attempt.payload)
            if self.is_carried:
                return await send(attempt)
            await job.placer.show_lines_in(passed := await send(await self._ready_to_pass(job)))
            return self._tokens_in(passed).model_dump(exclude_none=True)

        await self._begin(job)
        route, guard = dialect.native_route if dialect else CHAT, job.placer.guard
        is_known_to_be_long = guard is not None and guard.reply_limit > 0
        self.is_carried = (
            self._can_be_carried
            and is_worth_gathering(job, route)
            and (is_known_to_be_long or self._needs_carrying(job, job.placer.placed_payload()))
        )
        if self.is_carried:
            answer = await gathered(streamed_reply(job, route, stream, unseen_reply(job), failure))
        else:
            answer = await whole_reply(job, route, either_way, failure)
        last = ReplyLine.model_validate(answer)
        return dialect.whole(last) if dialect and self.is_carried else passed, last

    def _tokens_in(self, answer: dict[str, Any]) -> ReplyLine:
        with suppress(*UNTRANSLATABLE):
            return self._dialect.tokens_in(answer) if self._dialect else ReplyLine()
        return ReplyLine()

    async def events(self, job: Job, send: SendStreamed, failure: Failure | None) -> AsyncGenerator[bytes, None]:
        """Raises UpstreamError only before the first. It ends the job."""
        dialect, counted = self._dialect, ReplyLine()
        assert dialect
        try:
            await self._begin(job)
            while not dialect.has_begun:
                if failure:
                    await job.retry(failure)
                guard, failure = job.placer.guard, None
                self.is_carried = self._needs_carrying(job, job.placer.placed_payload()) or bool(
                    self._can_be_carried and guard and await guard.guards_the_reply()
                )
                if self.is_carried:
                    self._reply = Reply(shows_a_prefill=True)
                    break
                try:
                    async with aclosing(self._as_it_came(job, send, dialect)) as events:
                        async for event, data in events:
                            counted = self._tokens_in(data) if b'"usage"' in event else counted
                            yield event
                    failure = _BROKEN_OFF
                except UpstreamError as error:
                    failure = error.failure
            if dialect.is_done:
                await note_length(job, counted.prompt_eval_count, counted.eval_count or self._reply.tokens)
            elif not self._reply.is_over(job.model.repeat_limit):
                async with aclosing(self._carried(job, send, dialect, failure)) as carried:
                    async for event in carried:
                        yield event
        finally:
            job.end(counted if dialect.is_done else None)

    def _resumption(self, job: Job, dialect: Dialect) -> Resumption:
        if not dialect.has_begun:
            return Resumption.STARTS_AGAIN
        # The client has seen the words that the reply still holds back.
        self._reply.after_stall()
        is_over = dialect.has_called_tools or dialect.is_done or not self._can_be_carried
        return Resumption.IS_LOST if is_over else resumption_of(job, dialect.native_route, self._reply)

    async def _as_it_came(
        self, job: Job, send: SendStreamed, dialect: Dialect
    ) -> AsyncGenerator[tuple[bytes, dict[str, Any]], None]:
        job.resumes_by(partial(self._resumption, job, dialect))
        async with aclosing(_whole_events(lines_from(job, send, await self._ready_to_pass(job)))) as events:
            async for event in events:
                if not dialect.has_begun:
                    dialect.has_begun = True
                    await job.started()
                data = {}
                # An event of another shape is passed on all the same.
                with suppress(AnswerError, UpstreamError, *UNTRANSLATABLE):
                    said = dialect.hear(data := _data_of(event))
                    if said.text or said.thought:
                        self._reply.feed(encode_line({"response": said.text, "thinking": said.thought}))
                yield event, data

    async def _carried(
        self, job: Job, send: SendStreamed, dialect: Dialect, failure: Failure | None
    ) -> AsyncGenerator[bytes, None]:
        """All of the reply, or after a failure the rest of it."""
        broken_off = failure or _BROKEN_OFF
        # The client has seen every piece, also of a word that is not whole.
        self._reply.after_stall()
        try:
            if dialect.has_called_tools or not self._can_be_carried:
                raise UpstreamError(replace(broken_off, text=f"{broken_off.text}. {CANNOT_CONTINUE.text}."))
            # A loop inside a tool call looks like a crash from here. Asking again shows which it is.
            may_have_looped = failure is _BROKEN_OFF and job.has_tools
            asks_again = may_have_looped and await job.after_silence() is Silence.ASK_AGAIN
            rest = streamed_reply(job, dialect.native_route, send, self._reply, None if asks_again else failure)
            async with aclosing(rest) as lines:
                async for line in lines:
                    for event in dialect.events(ReplyLine.model_validate_json(line)):
                        yield event
            closing = [] if self._reply.last_line else dialect.fail(broken_off.text)
        except UpstreamError as error:
            if not dialect.has_begun:
                raise
            closing = dialect.fail(error.failure.text)
        for event in closing:
            yield event
