"""The course of one request: it is placed, it starts, it is placed again if it fails, and it ends."""

import asyncio
import hashlib
import json
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from gpu_scaler.core.errors import Failure, FailureKind, Speaker, UpstreamError, no_connection
from gpu_scaler.core.memory.cards import Memory
from gpu_scaler.core.memory.model import Model, layer_ceiling, reloading_options, runner_options
from gpu_scaler.core.planner.explain import connection_in_words, explained, explanation_of, needs_explaining
from gpu_scaler.core.planner.resize import asked_context, is_shortened
from gpu_scaler.core.settings.names import model_key
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.ledger import Placement
from gpu_scaler.core.state.observation import Leeway, Observation, Request, Role
from gpu_scaler.core.steps.events import Explained, Failed, Finished, FirstToken, Released, Requested, Returned
from gpu_scaler.core.steps.measure import measure, running_placement
from gpu_scaler.core.steps.records import AttemptFailed, Audience, Followed, GaveUp, Record, Replied, Taught, Waited
from gpu_scaler.core.steps.recover import Silence, judge_silence
from gpu_scaler.faults import failing_open, log
from gpu_scaler.ollama.wire import ReplyLine, RequestBody
from gpu_scaler.service.deferring import share_settings
from gpu_scaler.service.executor import Executor, Tell
from gpu_scaler.service.machine import Server
from gpu_scaler.service.outgoing import Conversation, placed_payload, rung_above, with_prompt_tokens
from gpu_scaler.service.pins import Pins
from gpu_scaler.service.protocol import OWN_FIELD, OWN_LINE, Asker
from gpu_scaler.store import Store

_RESTART_SECONDS = 30.0
# A wait this long has the server asked whether it is still there. A `serve` has this long to say so.
_ASK_AFTER_SECONDS, _SERVE_SECONDS = 3, 10
GONE = no_connection("The server stopped answering")


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Who is asking."""

    conversation: str
    # False for an API client that names no chat.
    is_chat: bool = True
    role: Role = Role.CHAT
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


def _leeway_of(payload: Mapping[str, Any], origin: Origin, valves: AdminValves) -> Leeway:
    if not valves.flexible_context:
        return Leeway.NONE
    # A grammar would start the JSON again.
    return Leeway.LONGER if origin.leeway is Leeway.ANY and payload.get("format") else origin.leeway


@asynccontextmanager
async def unless_gone(is_gone: Callable[[], Awaitable[bool]]) -> AsyncIterator[None]:
    """A program that hangs or a machine that sleeps closes no connection, and Open WebUI would wait for ever."""

    async def watch(limit: asyncio.Timeout) -> None:
        while True:
            await asyncio.sleep(_ASK_AFTER_SECONDS)
            if await is_gone():
                return limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            watching = asyncio.create_task(watch(limit))
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        if not limit.expired():
            raise
        raise UpstreamError(GONE) from None


class Job:
    def __init__(
        self, valves: AdminValves, server: Server, shared: Shared, payload: Mapping[str, Any], origin: Origin
    ) -> None:
        self.payload, self._valves, self._shared, self._origin = payload, valves, shared, origin
        self._may_grow_context = valves.grow_context and origin.takes_options and origin.role is not Role.EMBEDDING
        body = RequestBody.model_validate(payload)
        options = {**(body.options or {}), **(origin.borrowed or {})}
        self._request = Request(
            id=origin.request_id or uuid.uuid4().hex[:12],
            server=server.key,
            model=model_key(body.model),
            valves=valves,
            conversation=hashlib.sha256(origin.conversation.encode()).hexdigest()[:16],
            options=runner_options(options),
            ceiling=layer_ceiling(options),
            role=origin.role,
            leeway=_leeway_of(payload, origin, valves),
            prompt_tokens=origin.prompt_tokens,
            has_tools=bool(body.tools),
            asks_for_a_keep_alive=body.keep_alive is not None,
            is_routed=origin.is_routed,
            is_a_return=origin.is_a_return,
        )
        # What stays true for the rest of the reply.
        self._news: list[str] = []
        self._attach(server, self._request.model)
        # None once the first words have come.
        self._waiting_since: float | None = time.monotonic()
        self._has_been_retried = self._has_crashed = False
        self._is_open = False
        # Where the prompt was read ahead of the reply: how long that took.
        self.reading_seconds = 0.0

    def _attach(self, server: Server, model: str, observation: Observation | None = None) -> None:
        """Starts afresh on this server, where the model has this name. `observation` saves the first look."""
        shared, origin, request = self._shared, self._origin, replace(self._request, server=server.key, model=model)
        self.server, self._has_looked = server, observation is not None
        if model != model_key(self.payload["model"]):
            self.payload = {**self.payload, "model": model}
        bring_back_pins = partial(shared.pins.load_beside, request, server)
        self._executor = Executor(request, server, self._tell if origin.tell else None, bring_back_pins)
        self._executor.observation = observation or self._executor.observation
        self._conversation = Conversation(shared.store, server.key, request, origin.is_chat, origin.message_number)
        # Following another request's step is a failure of this one's, but not a retry.
        self._failures = self._retries = self._silences = 0
        # The server is a `serve`, which places the request and retries it.
        self.defers = False

    async def _tell(self, line: str = "") -> None:
        """Open WebUI shows only the latest status line, so each repeats the news."""
        if self._origin.tell and not self.only_observes:
            await self._origin.tell(". ".join(filter(None, (line, *self._news))))

    async def _tell_news(self, news: str) -> None:
        self._news += [] if news in self._news else [news]
        await self._tell()

    @property
    def acts(self) -> bool:
        return self._executor.acts and not self.defers

    @property
    def only_observes(self) -> bool:
        return not self._executor.acts

    @property
    def model(self) -> Model:
        return self._executor.observation.model

    @property
    def placement(self) -> Placement | None:
        return self._executor.placement

    @property
    def has_tools(self) -> bool:
        return bool(RequestBody.model_validate(self.payload).tools)

    def echo_of(self, payload: Mapping[str, Any]) -> str:
        """What Ollama will say again before it goes on: the text of a retry, or of a user's Continue."""
        if self.only_observes or not self.model.applies_own_template:
            return ""
        match payload.get("messages"):
            case [*_, {"role": "assistant", "content": str(beginning)}]:
                return beginning
        return ""

    def placed_payload(self) -> Mapping[str, Any]:
        """It is the same object as `payload` if the placement changes nothing."""
        executor = self._executor
        if self.defers and self.server.client.identity.speaks_our_protocol:
            return {**self.payload, OWN_FIELD: asdict(self._asker)}
        if not (self.acts and self.placement):
            return self.payload
        return placed_payload(self.payload, executor.request, self.placement, executor.observation, executor.keep_alive)

    @property
    def _asker(self) -> Asker:
        request, origin = self._request, self._origin
        return Asker(
            id=request.id,
            conversation=request.conversation,
            is_chat=origin.is_chat,
            role=origin.role.name,
            borrowed=origin.borrowed,
            is_routed=origin.is_routed,
            wants_status_lines=self._executor.tell is not None,
            message_number=origin.message_number,
        )

    async def is_own_line(self, line: bytes) -> bool:
        """Whether it holds status lines from a `serve`, which are then shown."""
        if is_own := self.defers and line.startswith(OWN_LINE):
            await self.show_lines_in(json.loads(line))
        return is_own

    async def show_lines_in(self, answer: dict[str, Any]) -> None:
        if self.defers and (tell := self._executor.tell):
            with failing_open("cannot show a status line"):
                for line in answer.pop(OWN_FIELD, ()):
                    await tell(str(line))

    def while_it_answers(self) -> AbstractAsyncContextManager[None]:
        """To be put around any wait for the server. Ollama itself is waited for as Open WebUI does."""
        return unless_gone(self._has_serve_gone) if self.defers else nullcontext()

    async def _has_serve_gone(self) -> bool:
        """One that is stopping takes no new connection, but still ends its replies."""
        return self.defers and not self.only_observes and await self.server.client.hangs(_SERVE_SECONDS)

    async def begin(self) -> bool:
        """Whether this is a request to look after. Raises UpstreamError if it is refused or its probe fails."""
        executor = self._executor
        await self._shared.watch(self.server)
        await asyncio.gather(self._conversation.recall(), *([] if self._has_looked else [executor.glance()]))
        if self.model.missing or self.model.description.foreign:
            return False
        if self.server.client.identity.is_serve:
            self.defers = self._is_open = True
            await share_settings(self.server, self._valves)
            return True
        executor.request = self._conversation.with_lesson(executor.request)
        if self.acts and self._may_grow_context:
            executor.request = await self._conversation.with_rung(
                executor.request, self.payload, self.model.description
            )
        if executor.request.leeway is Leeway.ANY:
            executor.request = await with_prompt_tokens(executor.request, self.payload)
        if self.acts and await self._shared.pins.load_due(
            executor.request, self.server, executor.observation, self._tell_news
        ):
            await executor.look(steady=True)
        await self._study_foreign_load()
        await self._ask_for_placement()
        return True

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

    async def shortened_context(self) -> int:
        """The context that it is placed with, if that may be shorter than the one asked for. Otherwise 0."""
        placement, request = self.placement, self._executor.request
        if not (self.acts and placement) or request.leeway is not Leeway.ANY:
            return 0
        asked = request.options_under(self.model.description).get("num_ctx")
        is_shorter = placement.options.get("num_ctx") != asked and is_shortened(await self._executor.view(), placement)
        return placement.context if is_shorter else 0

    async def preload(self, even_if_plain: bool = False) -> None:
        """For a request that cannot carry its placement. With no num_gpu, it then takes the model as it is loaded."""
        name, placed = self._executor.request.model, self.placed_payload()
        options, keep_alive = reloading_options(placed.get("options") or {}), placed.get("keep_alive")
        is_still_to_load = self.placement is not None and self.placement.settled_at is None
        if self.acts and (even_if_plain or keep_alive is not None or (is_still_to_load and options)):
            async with self.while_it_answers():
                await self.server.client.load(name, options, keep_alive, self.model.embeds)

    async def limit_stay(self, until: float) -> None:
        """For a model that was loaded with Ollama's own keep-alive, and that nobody has asked for yet."""
        await self._executor.play(Returned(self._executor.request, until))

    async def started(self) -> None:
        """The first words have come."""
        with failing_open("cannot record a load"):
            has_loaded = self.placement is not None and self.placement.settled_at is None
            if self._waiting_since is not None:
                self._note(Waited(time.monotonic() - self._waiting_since, has_loaded))
                self._waiting_since = None
            if self.placement and has_loaded:
                await self._measure(self.placement)
            if self.placement:
                await self._explain(self.placement)

    def _note(self, record: Record) -> None:
        self.server.journal.note(self._executor.request.model, record)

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
        """The reply just stopped. For ASK_AGAIN, there is a placement to do that under."""
        executor = self._executor
        if not (self.acts and self.placement):
            return Silence.ACCEPT
        await executor.look()
        silence = judge_silence(executor.request, executor.observation, self._silences, self.has_tools)
        self._silences += 1
        if silence is Silence.ACCEPT:
            words = "Ollama ended a reply early, as it does when a model repeats itself"
            log.info("GPU Scaler: %s on %s: %s", executor.request.model, self.server.key, words)
        elif silence is Silence.ASK_AGAIN:
            with failing_open("cannot plan a retry", unless=UpstreamError):
                await self._ask_for_placement()
        return silence

    async def retry(self, failure: Failure) -> None:
        """Returns when there is a placement to try again under. Otherwise raises what the user should be told."""
        journal, model, is_retried = self.server.journal, self._executor.request.model, True
        try:
            await self._recover_from(failure)
        except UpstreamError:
            is_retried = False
            raise
        finally:
            self._has_been_retried |= is_retried and not failure.prompt_too_long
            if failure.status >= 500 and not (failure.model_looped or failure.prompt_too_long):
                is_a_crash = failure.kind is not FailureKind.UNRELATED and not failure.in_transit
                kind = "connection" if failure.in_transit else failure.kind.value
                is_handed_back = self._origin.is_routed and bool(self._origin.request_id)
                journal.note(
                    model, AttemptFailed(kind, is_retried, is_a_crash and not self._has_crashed, is_handed_back)
                )
                self._has_crashed |= is_a_crash

    async def _recover_from(self, failure: Failure) -> None:
        while True:
            try:
                with failing_open("cannot plan a retry", unless=UpstreamError):
                    if await self._replan(failure):
                        return
                break
            except UpstreamError as error:
                # A probe for the retry has failed in its turn.
                if error.failure.kind is FailureKind.UNRELATED:
                    raise
                failure = error.failure
        raise UpstreamError(await self._explained(failure))

    async def _explained(self, failure: Failure) -> Failure:
        is_to_serve = self.server.client.identity.is_serve
        if is_to_serve and failure.speaker is not Speaker.CONNECTION:
            # It has explained that already.
            return failure
        if failure.unreachable or (failure.in_transit and (self._failures or is_to_serve)):
            return connection_in_words(failure, is_to_serve, was_made=bool(self._failures))
        sizing, reading = None, self._executor.observation.reading
        with failing_open("cannot explain a failure"):
            if failure.kind is FailureKind.SYSTEM_MEMORY and self.placement:
                sizing = (await self._executor.view()).sizing(self.placement.options)
        return explained(failure, sizing, Memory.of(reading) if reading else None)

    async def _replan(self, failure: Failure) -> bool:
        if self.defers:
            return await self._may_send_again(failure)
        executor, failed = self._executor, self.placement
        if not (self.acts and failed):
            return False
        if failure.prompt_too_long and (rung := rung_above(executor.request, failed, self.model.description)):
            return await self._grow_context(rung, failed)
        # A tool call that the end of the context breaks off can make Ollama's parser fail.
        may_have_run_out = failure.prompt_too_long or (self.has_tools and failure.kind is FailureKind.UNRELATED)
        if may_have_run_out and not failure.in_transit and await self.shortened_context():
            return await self._give_context_back(failed)
        is_restarting = failure.unreachable and self._failures > 0
        kind = FailureKind.RUNNER_CRASH if is_restarting else failure.kind
        if kind is FailureKind.UNRELATED or self._failures > 2 * self._valves.max_retries:
            return False
        return await self._step_down(failed, replace(failure, kind=kind))

    async def _may_send_again(self, failure: Failure) -> bool:
        """What a `serve` reports, it has retried. That leaves a broken connection to it."""
        is_lost = failure.speaker is Speaker.CONNECTION and (self._failures or not failure.unreachable)
        if self.only_observes or not is_lost or self._failures >= self._valves.max_retries:
            return False
        self._failures += 1
        return await self.server.client.comes_back(_RESTART_SECONDS)

    async def _grow_context(self, rung: int, too_short: Placement) -> bool:
        self._executor.request = replace(self._executor.request, rung=rung)
        await self._executor.look()
        await self._ask_for_placement()
        return self.placement is not None and self.placement.context > too_short.context

    async def _give_context_back(self, too_short: Placement) -> bool:
        """Once the context that was asked for is needed, it is sent as it came. A task stops borrowing its chat's."""
        executor, request = self._executor, self._executor.request
        tokens = max(request.prompt_tokens, too_short.context * 5 // 4)
        executor.request = replace(
            request,
            prompt_tokens=tokens,
            leeway=Leeway.ANY if tokens < asked_context(await executor.view()) else Leeway.NONE,
            role=Role.CHAT if request.role is Role.CHAT else Role.LEADING_TASK,
        )
        await executor.look()
        await self._ask_for_placement()
        return True

    async def _step_down(self, failed: Placement, failure: Failure) -> bool:
        executor = self._executor
        self._failures += 1
        executor.request = replace(executor.request, has_failed=executor.request.has_failed or not failure.in_transit)
        executor.keep_holding()
        if not await self.server.client.comes_back(_RESTART_SECONDS):
            return False
        await executor.look(steady=True)
        # Counted beforehand, since a probe that fails raises, and has used up a retry too.
        retry, self._retries = self._retries, self._retries + 1
        records = await executor.play(Failed(executor.request, failed, failure, retry))
        if any(isinstance(record, Followed) for record in records):
            self._retries = retry
        return not any(isinstance(record, GaveUp) for record in records)

    def end(self, last_line: ReplyLine | None = None) -> None:
        """`last_line` ends a whole reply. It does not hold the reply up, and works in a task that Stop cancels."""
        if self._executor.is_holding or self._is_open:
            self._is_open = False
            self._executor.stop_holding()
            self.server.machine.keep(self._record_end(last_line))

    async def _record_end(self, last_line: ReplyLine | None) -> None:
        executor, request = self._executor, self._executor.request
        if self.defers:
            return
        with failing_open("cannot record a reply"):
            if not (last_line and self.placement):
                await executor.play(Released(request))
                return
            if timing := last_line.timing:
                timing = replace(timing, prompt_seconds=timing.prompt_seconds + self.reading_seconds)
            records = await executor.play(Finished(request, self.placement, timing))
            tokens, seconds = (timing.tokens, timing.writing_seconds) if timing else (0, 0)
            self._note(Replied(self.placement, tokens, seconds, self._has_been_retried, request.role is Role.CHAT))
            lesson = next((record.lesson for record in records if isinstance(record, Taught)), None)
            await self._conversation.remember(request, lesson, last_line.prompt_eval_count)
