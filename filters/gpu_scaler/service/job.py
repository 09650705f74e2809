"""The course of one request, whoever places it: it begins, its first words come, it may fail, and it ends."""

import asyncio
import hashlib
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from gpu_scaler.core.errors import Failure, FailureKind, Symptom, UpstreamError, no_connection
from gpu_scaler.core.memory.context import pictures_in
from gpu_scaler.core.memory.model import Model, layer_ceiling, reloading_options, runner_options
from gpu_scaler.core.queue.lanes import Resumption, Stage
from gpu_scaler.core.settings.names import model_key
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.ledger import Placement
from gpu_scaler.core.state.observation import Leeway, Observation, Request, Role
from gpu_scaler.core.steps.events import Returned
from gpu_scaler.core.steps.records import AttemptFailed, Waited
from gpu_scaler.core.steps.recover import Silence
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.wire import ReplyLine, RequestBody
from gpu_scaler.service.controller import known_controller_of
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.headers import CUT, PLACEMENT, cut_header, placement_header
from gpu_scaler.service.machine import Server
from gpu_scaler.service.outgoing import Conversation
from gpu_scaler.service.placer import Asked, Origin, Placer, Shared
from gpu_scaler.service.standing import Standing

# A wait this long has the server asked whether it is still there.
_ASK_AFTER_SECONDS = 3
GONE = no_connection("The server stopped answering")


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
        self._valves, self._shared, self._origin, self._asked = valves, shared, origin, Asked(payload, origin, shared)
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
            pictures=pictures_in(payload),
            is_a_return=origin.is_a_return,
        )
        self._attach(server, self._request.model)
        # None once the first words have come.
        self._waiting_since: float | None = time.monotonic()
        self._has_been_retried = self._has_crashed = self._is_open = False
        self._arrived_at = time.time()

    def __del__(self) -> None:
        """Its placer and guard refer to each other, and would keep a large body until garbage is next collected."""
        self._asked.payload = {}

    def _attach(self, server: Server, model: str, observation: Observation | None = None) -> None:
        """Starts afresh on this server, where the model has this name. `observation` saves the first look."""
        shared, origin, request = self._shared, self._origin, replace(self._request, server=server.key, model=model)
        self.server, self._has_looked = server, observation is not None
        if model != model_key(self.payload["model"]):
            self.payload = {**self.payload, "model": model}
        bring_back_pins = partial(shared.pins.load_beside, request, server)
        self._executor = Executor(request, server, self._asked.tell if origin.tell else None, bring_back_pins)
        self._executor.observation = observation or self._executor.observation
        self._asked.conversation = Conversation(
            shared.store, server.key, request, origin.is_chat, origin.message_number
        )
        self._standing: Standing | None = None
        # Until it is known who decides for this server, the request would go as it came.
        self.placer = Placer(self._asked, self._executor)

    @property
    def payload(self) -> Mapping[str, Any]:
        return self._asked.payload

    @payload.setter
    def payload(self, payload: Mapping[str, Any]) -> None:
        self._asked.payload = payload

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
    def _has_waited_for_a_load(self) -> bool:
        placement = self.placement
        is_unseen = placement is not None and placement.settled_at is None
        return is_unseen or (
            placement is not None and self._arrived_at <= placement.made_at < (placement.settled_at or 0)
        )

    @property
    def has_tools(self) -> bool:
        return self._asked.has_tools

    @property
    def headers(self) -> dict[str, str]:
        """For a direct client, once the first words have come."""
        placement, guard = self.placement, self.placer.guard
        headers = (
            {PLACEMENT: placement_header(placement, self._has_waited_for_a_load)}
            if placement and self.placer.acts
            else {}
        )
        return headers | dict(self.placer.headers) | ({CUT: cut_header(guard.cut)} if guard and guard.cut else {})

    def echo_of(self, payload: Mapping[str, Any]) -> str:
        """What Ollama will say again before it goes on: the text of a retry, or of a user's Continue."""
        if self.only_observes or not self.model.applies_own_template:
            return ""
        match payload.get("messages"):
            case [*_, {"role": "assistant", "content": str(beginning)}]:
                return beginning
        return ""

    def while_it_answers(self) -> AbstractAsyncContextManager[None]:
        """To be put around any wait for the server's answer. Raises UpstreamError if that is to be given up.

        A `serve` has its own line, and is watched. Ollama itself is waited for as Open WebUI does.
        """
        return unless_gone(self.placer.has_gone) if self.placer.may_go else self._unless_recalled()

    def _unless_recalled(self) -> AbstractAsyncContextManager[None]:
        return self._standing.place.unless_recalled() if self._standing else nullcontext()

    @property
    def may_have_to_yield(self) -> bool:
        return self._standing is not None

    @property
    def is_loading(self) -> bool:
        """Whether this is the request that Ollama is loading the model for."""
        turn = self._standing.place.turn if self._standing else None
        return turn is not None and turn.is_loading and turn.stage is Stage.SENT

    async def is_listed(self) -> bool:
        """Whether the load has ended. Raises as the client does."""
        rows = await self.server.machine.residents(self.server)
        return any(self._executor.request.model in row.names for row in rows)

    def note_line(self) -> None:
        if self._standing:
            self._standing.place.hear()

    def resumes_by(self, resumption: Callable[[], Resumption]) -> None:
        if self._standing:
            self._standing.note_stream(resumption)

    def leave_the_line(self, last_line: ReplyLine | None = None) -> None:
        standing, self._standing = self._standing, None
        if standing:
            standing.leave(last_line)

    async def begin(self) -> bool:
        """Whether this is a request to look after. Raises UpstreamError if it is refused or its probe fails."""
        executor, caller = self._executor, self._origin.caller
        await self._shared.watch(self.server)
        if caller and executor.acts and not self.server.client.identity.is_serve:
            self._standing = Standing(executor, caller)
            await self._standing.wait(executor.glance, self._has_looked)
        is_unseen = not (self._has_looked or self._standing)
        recalling = self._asked.conversation.recall()
        await (asyncio.gather(recalling, executor.glance()) if is_unseen else recalling)
        if self.model.missing or self.model.description.foreign:
            return False
        self.placer = known_controller_of(self.server, self._valves).placer(self._asked, executor)
        if not self.placer.acts:
            self.leave_the_line()
        self._is_open = True
        await self._place()
        return True

    async def _place(self, failure: Failure | None = None) -> None:
        """Raises a failure that is no reason to wait in line again."""
        while True:
            if failure:
                if not (self._standing and await self._standing.steps_back_after(failure)):
                    raise UpstreamError(failure)
                await self._standing.wait(self._executor.look)
            try:
                await self.placer.place()
                break
            except UpstreamError as error:
                failure = error.failure
        if self._standing:
            guard = self.placer.guard
            await self._standing.note_placement(guard.likely_reply_tokens if guard else 0, self.placer.note_load)

    async def preload(self, even_if_plain: bool = False) -> None:
        """For a request that cannot carry its placement. With no num_gpu, it then takes the model as it is loaded."""
        name, placed = self._executor.request.model, self.placer.placed_payload()
        options, keep_alive = reloading_options(placed.get("options") or {}), placed.get("keep_alive")
        is_still_to_load = self.placement is not None and self.placement.settled_at is None
        if self.placer.acts and (even_if_plain or keep_alive is not None or (is_still_to_load and options)):
            async with self.while_it_answers():
                await self.server.client.load(name, options, keep_alive, self.model.embeds)

    async def limit_stay(self, until: float) -> None:
        """For a model that was loaded with Ollama's own keep-alive, and that nobody has asked for yet."""
        await self._executor.play(Returned(self._executor.request, until))

    async def started(self) -> None:
        """The first words have come."""
        with failing_open("cannot record a load"):
            if self._waiting_since is not None:
                waited = Waited(time.monotonic() - self._waiting_since, self._has_waited_for_a_load)
                self.server.journal.note(self._executor.request.model, waited)
                self._waiting_since = None
            await self.placer.note_first_words()
            if self._standing:
                await self._standing.note_pace()

    async def after_silence(self) -> Silence:
        """As the placer's, with any wait in line that asking again takes."""
        try:
            return await self.placer.after_silence()
        except UpstreamError as error:
            if error.failure.symptom is not Symptom.DEFERRED:
                raise
            await self._place(error.failure)
        return Silence.ASK_AGAIN

    async def retry(self, failure: Failure) -> None:
        """Returns when there is a placement to try again under. Otherwise raises what the user should be told."""
        if failure.symptom in (Symptom.RECALLED, Symptom.DEFERRED):
            try:
                return await self._place(failure)
            except UpstreamError as error:
                failure = error.failure
        journal, model, is_retried = self.server.journal, self._executor.request.model, True
        try:
            await self._recover_from(failure)
        except UpstreamError:
            is_retried = False
            raise
        finally:
            has_only_waited = is_retried and failure.symptom is Symptom.BUSY
            self._has_been_retried |= is_retried and not (failure.prompt_too_long or has_only_waited)
            if failure.status >= 500 and not (failure.model_looped or failure.prompt_too_long or has_only_waited):
                is_a_crash = failure.kind is not FailureKind.UNRELATED and not failure.in_transit
                kind = "connection" if failure.in_transit else failure.kind.value
                is_handed_back = self._origin.is_routed and bool(self._origin.request_id)
                is_a_task = self._origin.role not in (Role.CHAT, Role.EMBEDDING)
                is_a_first_crash = is_a_crash and not self._has_crashed
                journal.note(model, AttemptFailed(kind, is_retried, is_a_first_crash, is_handed_back, is_a_task))
                self._has_crashed |= is_a_crash

    async def _recover_from(self, failure: Failure) -> None:
        while True:
            try:
                with failing_open("cannot plan a retry", unless=UpstreamError):
                    if self._standing and failure.symptom in (Symptom.BUSY, Symptom.DEFERRED):
                        return await self._place(failure)
                    if await self.placer.replan(failure):
                        return None
                break
            except UpstreamError as error:
                if error.failure.symptom is Symptom.DEFERRED:
                    failure = error.failure
                    continue
                # A probe for the retry has failed in its turn.
                if error.failure.kind is FailureKind.UNRELATED:
                    raise
                failure = error.failure
        raise UpstreamError(await self.placer.explained(failure))

    def end(self, last_line: ReplyLine | None = None) -> None:
        """`last_line` ends a whole reply. It does not hold the reply up, and works in a task that Stop cancels."""
        self.leave_the_line(last_line)
        if self._is_open:
            self._is_open = False
            self._executor.stop_holding()
            self.server.machine.keep(self._record_end(last_line))

    async def _record_end(self, last_line: ReplyLine | None) -> None:
        with failing_open("cannot record a reply"):
            await self.placer.note_end(last_line, self._has_been_retried)
