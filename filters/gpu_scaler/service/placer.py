"""Placing one request on one server. `Placer` is the interface, and by itself leaves the request as it came."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpu_scaler.core.errors import Failure, FailureKind, UpstreamError
from gpu_scaler.core.memory.cards import Memory
from gpu_scaler.core.memory.model import Model
from gpu_scaler.core.planner.advice import explanation_of
from gpu_scaler.core.queue.clients import Caller
from gpu_scaler.core.state.ledger import Placement
from gpu_scaler.core.state.observation import Leeway, Role
from gpu_scaler.core.steps.events import Explained, Failed, Finished, FirstToken, Released, Requested
from gpu_scaler.core.steps.measure import measure, running_placement
from gpu_scaler.core.steps.records import Audience, Followed, GaveUp, Replied, Taught
from gpu_scaler.core.steps.recover import Silence, judge_silence
from gpu_scaler.core.steps.tell import connection_in_words, explained, needs_explaining
from gpu_scaler.faults import failing_open, log
from gpu_scaler.ollama.wire import ReplyLine, RequestBody
from gpu_scaler.service.executor import Executor, Tell
from gpu_scaler.service.machine import Server
from gpu_scaler.service.outgoing import Conversation, placed_payload
from gpu_scaler.service.pins import Pins
from gpu_scaler.service.uncut import ContextGuard, Planning
from gpu_scaler.store import Store

RESTART_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Who is asking."""

    conversation: str
    # False for an API client that names no chat.
    is_chat: bool = True
    role: Role = Role.CHAT
    # None for a request that does not stand in line, since it cannot be followed to its end.
    caller: Caller | None = None
    # The chat's options, for a background task.
    borrowed: Mapping[str, Any] | None = None
    # False for a route on which Ollama takes no options, so that the filter cannot choose the context.
    takes_options: bool = True
    leeway: Leeway = Leeway.NONE
    # Roughly, for what it would cost to read the prompt again.
    prompt_tokens: int = 0
    # Its server was chosen among several.
    is_routed: bool = False
    is_a_return: bool = False
    # Shows a status line.
    tell: Tell | None = None
    # Shows a line to a user who hides status lines too.
    warn: Tell | None = None
    # Of a request that the function has passed on to `serve`.
    request_id: str = ""
    # How many messages the user has sent in this branch of the chat, or 0 if unknown.
    message_number: int = 0


@dataclass(frozen=True)
class Shared:
    """What the jobs of one worker have in common."""

    store: Store
    pins: Pins
    # Has the server watched, and its machine told which other servers are on it.
    watch: Callable[[Server], Awaitable[None]]


@dataclass
class Asked:
    """What stays with a request from one server to the next."""

    # A reply that is continued on another route gets a new one.
    payload: Mapping[str, Any]
    origin: Origin
    shared: Shared
    # What is remembered of it on the present server.
    conversation: Conversation = field(init=False)
    # What stays true for the rest of the reply.
    news: list[str] = field(default_factory=list)

    @property
    def has_tools(self) -> bool:
        return bool(RequestBody.model_validate(self.payload).tools)

    async def tell(self, line: str = "") -> None:
        """Open WebUI shows only the latest status line, so each repeats the news."""
        if self.origin.tell:
            await self.origin.tell(". ".join(filter(None, (line, *self.news))))

    async def tell_news(self, news: str) -> None:
        self.news += [] if news in self.news else [news]
        await self.tell()

    async def warn(self, line: str) -> None:
        await (self.origin.warn or self.tell_news)(line)


class Placer:
    # Whether it changes requests from here, and whether its server has to be watched while it answers.
    acts = may_go = False

    def __init__(self, asked: Asked, executor: Executor) -> None:
        self._asked, self._executor, self.server = asked, executor, executor.server
        # None unless a request with a prompt has been placed from here.
        self.guard: ContextGuard | None = None
        # Those that a `serve` has for the client.
        self.headers: Mapping[str, str] = {}

    async def place(self) -> None:
        """Also after it has waited in line again. Raises UpstreamError if it is refused or its probe fails."""

    def placed_payload(self) -> Mapping[str, Any]:
        """It is the job's own object if nothing changes."""
        return self._asked.payload

    async def is_own_line(self, line: bytes) -> bool:
        """Whether it holds status lines in place of a reply's, which are then shown."""
        return False

    async def show_lines_in(self, answer: dict[str, Any]) -> None:
        """Takes any status lines out of a whole answer, and shows them."""

    async def has_gone(self) -> bool:
        return False

    async def note_load(self) -> None:
        """The model is loaded, though it may have written nothing yet."""

    async def note_first_words(self) -> None:
        """The model is loaded, and has read the prompt."""

    async def after_silence(self) -> Silence:
        """The reply just stopped. For ASK_AGAIN, there is a placement to do that under."""
        return Silence.ACCEPT

    async def replan(self, failure: Failure) -> bool:
        """Whether the request is to be sent again."""
        return False

    async def explained(self, failure: Failure) -> Failure:
        """As the user should hear of it."""
        return connection_in_words(failure, is_to_serve=False, was_made=False) if failure.unreachable else failure

    async def note_end(self, last_line: ReplyLine | None, was_saved: bool) -> None:
        """`last_line` ends a whole reply."""


class LocalPlacer(Placer):
    def __init__(self, asked: Asked, executor: Executor) -> None:
        super().__init__(asked, executor)
        self.acts, self._conversation = executor.acts, asked.conversation
        # Following another request's step is a failure of this one's, but not a retry.
        self._failures = self._retries = self._silences = 0

    @property
    def model(self) -> Model:
        return self._executor.observation.model

    @property
    def placement(self) -> Placement | None:
        return self._executor.placement

    async def place(self) -> None:
        executor, conversation, asked = self._executor, self._conversation, self._asked
        executor.request, guard = conversation.with_lesson(executor.request), self.guard
        if self.acts and not guard and executor.request.role is not Role.EMBEDDING:
            guard = ContextGuard(executor, conversation, Planning(self._place_again, self.note_load, asked.warn))
            await guard.size_up(asked.payload, asked.origin.takes_options)
        request = executor.request
        if self.acts and await asked.shared.pins.load_due(request, self.server, executor.observation, asked.tell_news):
            await executor.look(steady=True)
        await self._study_foreign_load()
        try:
            await self._ask_for_placement()
        finally:
            self.guard = guard if self.placement else None

    def placed_payload(self) -> Mapping[str, Any]:
        executor, payload = self._executor, self._asked.payload
        if not (self.acts and self.placement):
            return payload
        placed = placed_payload(payload, executor.request, self.placement, executor.observation, executor.keep_alive)
        return self.guard.forbidding_cuts(placed) if self.guard else placed

    async def note_load(self) -> None:
        if self.placement and self.placement.settled_at is None:
            await self._measure(self.placement)

    async def note_first_words(self) -> None:
        await self.note_load()
        if self.placement:
            await self._explain(self.placement)
        if self.guard:
            await self.guard.tell_of_a_cut()

    async def _study_foreign_load(self) -> None:
        """Recognising a partial load is slow only the first time, so that time is spent in a thread."""
        resident = self._executor.resident
        if resident and 0 < resident.vram_bytes < resident.size_bytes:
            view = await self._executor.view()
            if not view.running:
                await asyncio.to_thread(running_placement, view, resident)

    async def _ask_for_placement(self) -> None:
        self._executor.keep_holding()
        await self._executor.play(Requested(self._executor.request, time.time()))
        if self.placement and self.placement.settled_at is None:
            self.server.machine.has_a_model.set()

    async def _place_again(self) -> None:
        await self._executor.look()
        await self._ask_for_placement()

    async def _measure(self, placement: Placement) -> None:
        executor = self._executor
        await executor.look()
        measurement = await asyncio.to_thread(measure, await executor.view(), placement)
        await executor.play(FirstToken(executor.request, placement, measurement))

    async def _explain(self, placement: Placement) -> None:
        executor, request = self._executor, self._executor.request
        told = self._conversation.told if executor.tell else None
        if not needs_explaining(placement, request.ceiling_under(self.model.description), told):
            return
        explanation = await asyncio.to_thread(explanation_of, await executor.view(), placement)
        records = await executor.play(Explained(request, placement, explanation, told))
        if any(record.audience is Audience.USER for record in records):
            await self._conversation.note_told(explanation.slowness)

    async def after_silence(self) -> Silence:
        executor = self._executor
        if not (self.acts and self.placement):
            return Silence.ACCEPT
        await executor.look()
        silence = judge_silence(executor.request, executor.observation, self._silences, self._asked.has_tools)
        self._silences += 1
        if silence is Silence.ACCEPT:
            words = "Ollama ended a reply early, as it does when a model repeats itself"
            log.info("GPU Scaler: %s on %s: %s", executor.request.model, self.server.key, words)
        elif silence is Silence.ASK_AGAIN:
            with failing_open("cannot plan a retry", unless=UpstreamError):
                await self._ask_for_placement()
        return silence

    async def explained(self, failure: Failure) -> Failure:
        if failure.unreachable or (failure.in_transit and self._failures):
            return connection_in_words(failure, is_to_serve=False, was_made=bool(self._failures))
        sizing, reading = None, self._executor.observation.reading
        with failing_open("cannot explain a failure"):
            if failure.kind is FailureKind.SYSTEM_MEMORY and self.placement:
                sizing = (await self._executor.view()).sizing(self.placement.options)
        return explained(failure, sizing, Memory.of(reading) if reading else None)

    async def replan(self, failure: Failure) -> bool:
        failed = self.placement
        if not (self.acts and failed):
            return False
        if self.guard and (is_mended := await self.guard.mends(failure)) is not None:
            return is_mended
        is_restarting = failure.unreachable and self._failures > 0
        kind = FailureKind.RUNNER_CRASH if is_restarting else failure.kind
        if kind is FailureKind.UNRELATED or self._failures > 2 * self._executor.request.valves.max_retries:
            return False
        return await self._step_down(failed, replace(failure, kind=kind))

    async def _step_down(self, failed: Placement, failure: Failure) -> bool:
        executor = self._executor
        self._failures += 1
        executor.request = replace(executor.request, has_failed=executor.request.has_failed or not failure.in_transit)
        executor.keep_holding()
        if not await self.server.client.comes_back(RESTART_SECONDS):
            return False
        await executor.look(steady=True)
        # Counted beforehand, since a probe that fails raises, and has used up a retry too.
        retry, self._retries = self._retries, self._retries + 1
        records = await executor.play(Failed(executor.request, failed, failure, retry))
        if any(isinstance(record, Followed) for record in records):
            self._retries = retry
        return not any(isinstance(record, GaveUp) for record in records)

    async def note_end(self, last_line: ReplyLine | None, was_saved: bool) -> None:
        executor, request = self._executor, self._executor.request
        if not (last_line and self.placement):
            await executor.play(Released(request))
            return
        guard = self.guard
        if (timing := last_line.timing) and guard:
            timing = replace(timing, prompt_seconds=timing.prompt_seconds + guard.reading_seconds)
        records = await executor.play(Finished(request, self.placement, timing))
        tokens, seconds = (timing.tokens, timing.writing_seconds) if timing else (0, 0)
        replied = Replied(self.placement, tokens, seconds, was_saved, request.role is Role.CHAT)
        self.server.journal.note(request.model, replied)
        lesson = next((record.lesson for record in records if isinstance(record, Taught)), None)
        is_comparable = guard and not (guard.cut or guard.said_tokens) and request.role is Role.CHAT
        guessed_tokens = guard.size.guessed_tokens if guard and is_comparable else 0
        await self._conversation.remember(request, lesson, guessed_tokens, last_line.prompt_eval_count or 0)
