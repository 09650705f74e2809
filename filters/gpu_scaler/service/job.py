"""The course of one request: it is placed, it starts, it is placed again if it fails, and it ends."""

import asyncio
import hashlib
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from gpu_scaler.domain.memory import Memory
from gpu_scaler.domain.names import model_key
from gpu_scaler.domain.ollama_errors import Failure, FailureKind, UpstreamError
from gpu_scaler.domain.state import Cause, ConversationState, Lesson, Placement, ServerState
from gpu_scaler.domain.valves import AdminValves
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.catalog import Model
from gpu_scaler.ollama.client import layer_ceiling, runner_options, whole_number
from gpu_scaler.policy.advice import explained
from gpu_scaler.policy.context_size import guess_tokens, ladder, rung_for, token_ratio
from gpu_scaler.policy.facts import Action
from gpu_scaler.policy.keep_alive import corrected_keep_alive, keep_alive_to_send
from gpu_scaler.service.lease import Ticket
from gpu_scaler.service.measuring import claim_status_line, measure_load, probe_load, study_foreign_load
from gpu_scaler.service.pins import Pins
from gpu_scaler.service.server import BUSY_UNLOAD_SECONDS, IDLE_UNLOAD_SECONDS, NEEDED_UNLOAD_SECONDS, Server
from gpu_scaler.store import Store
from gpu_scaler.transitions.admission import Step, admit, check_out, prepared, prove, recover
from gpu_scaler.transitions.model_view import Request, Role

_RESTART_SECONDS = 30.0


class Silence(Enum):
    """What to make of a reply that just stops."""

    ASK_AGAIN = auto()
    ACCEPT = auto()
    CRASH = auto()


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Who is asking."""

    conversation: str
    # False for an API client that names no chat, whose next prompt has nothing to do with this one.
    is_chat: bool = True
    role: Role = Role.CHAT
    # The chat's options, for a background task.
    borrowed: Mapping[str, Any] | None = None
    # Shows a status line.
    tell: Callable[[str], Awaitable[None]] | None = None


class Job:
    def __init__(
        self, valves: AdminValves, server: Server, store: Store, pins: Pins, payload: Mapping[str, Any], origin: Origin
    ) -> None:
        self.valves, self.server, self.payload = valves, server, payload
        self._store, self._pins, self._origin = store, pins, origin
        options = {**(payload.get("options") or {}), **(origin.borrowed or {})}
        request = Request(
            id=uuid.uuid4().hex[:12],
            model=model_key(payload["model"]),
            conversation=hashlib.sha256(origin.conversation.encode()).hexdigest()[:16],
            options=runner_options(options),
            ceiling=layer_ceiling(options),
            role=origin.role,
        )
        self.ticket = Ticket(valves, server, store, request)
        self._conversation_key = f"conversation {request.conversation} {server.key} {request.model}"
        # None while the request goes through as it came.
        self.placement: Placement | None = None
        self._steps = self._failures = self._silences = self._guessed_tokens = 0

    @property
    def model(self) -> Model:
        return self.ticket.observation.model

    async def begin(self) -> bool:
        """Whether this is a request to look after. Raises UpstreamError if it is refused or its probe fails."""
        conversation, _ = await asyncio.gather(
            self._store.read(self._conversation_key, ConversationState), self.ticket.look()
        )
        if self.model.missing or self.model.description.foreign:
            return False
        rung = await self._needed_rung(conversation)
        self.ticket.request = replace(self.ticket.request, lesson=conversation.lesson, rung=rung)
        if not self.valves.observe_only:
            await self._warm_pins()
        await study_foreign_load(self.ticket)
        self.ticket.enlist()
        await self._follow(await self.ticket.update(admit))
        return True

    async def _needed_rung(self, conversation: ConversationState) -> int:
        profile = self.model.description.profile
        own_context = "num_ctx" in self.ticket.request.options or "num_ctx" in self.model.description.options
        if not self.valves.grow_context or self.valves.observe_only or own_context or not profile:
            return 0
        if self.ticket.request.role is Role.CHAT:
            self._guessed_tokens = await asyncio.to_thread(guess_tokens, self.payload)
        reply_limit = whole_number((self.payload.get("options") or {}).get("num_predict"))
        rung = rung_for(self._guessed_tokens * conversation.token_ratio, reply_limit, ladder(profile.trained_context))
        return max(rung, conversation.context)

    async def _warm_pins(self) -> None:
        observation = self.ticket.observation
        if observation.listed and (
            due := self._pins.due(self.server, self.valves, observation, self.ticket.request.model)
        ):
            for name in due:
                obstacle = await self._pins.warm(self.server, self.valves, name, observation)
                if obstacle and self._origin.tell:
                    await self._origin.tell(obstacle)
            await self.ticket.look(steady=True)

    async def _rank_pins(self, placement: Placement) -> None:
        """After a load: give this model its place in Ollama's order of eviction, and bring back pins that made way."""
        observation, pins, name = self.ticket.observation, self.valves.pins, self.ticket.request.model
        if keep_alive := corrected_keep_alive(name, observation.residents, pins, time.time()):
            await self.server.client.load(name, self.placed(self.payload).get("options") or {}, keep_alive)
        profile = self.model.description.profile
        offloads_experts = self.model.runs_llama_server and profile and profile.has_experts
        pins_made_way = offloads_experts and placement.num_gpu is None and placement.cause is not Cause.FAILURE
        if (pins_made_way and observation.reading) or all(map(observation.row_of, pins)):
            await self._pins.warm_beside(self.server, self.valves, observation, name)

    async def _follow(self, step: Step) -> None:
        """Do what the step says, and go on asking until there is a placement to send the request under."""
        since, pause = time.monotonic(), 0.0
        while True:
            self.ticket.log(step.note)
            action = step.decision.action
            if action is Action.REFUSE:
                raise UpstreamError(Failure(FailureKind.UNRELATED, step.decision.reason, 503))
            if step.placement:
                break
            if action is Action.EVICT:
                await self.ticket.evict(step.decision.model)
            else:
                await asyncio.sleep(pause)
                pause = min(0.5, pause + 0.05)
                await self.ticket.look()
            step = await self.ticket.update(lambda view: admit(view, time.monotonic() - since))
        self.placement = step.placement
        if action in (Action.REFIT, Action.PROBE):
            await self._prepare(step.placement, probing=action is Action.PROBE)

    async def _prepare(self, placement: Placement, probing: bool) -> None:
        if resident := self.ticket.observation.row_of(self.ticket.request.model):
            patience = IDLE_UNLOAD_SECONDS if placement.cause is Cause.RAISE else NEEDED_UNLOAD_SECONDS
            is_answering = self.ticket.others_active and not self._failures
            await self.ticket.unload(resident.name, BUSY_UNLOAD_SECONDS if is_answering else patience)
        fitted = await probe_load(self.ticket, placement) if probing else None
        self.placement = await self.ticket.update(lambda view: prepared(view, placement, fitted))

    def placed(self, payload: Mapping[str, Any]) -> Mapping[str, Any]:
        """The payload under the placement. It is the same object if that changes nothing."""
        if not self.placement or self.valves.observe_only:
            return payload
        given = payload.get("options") or {}
        options, modelfile = dict(given), self.model.description.options
        if modelfile | runner_options(given) != self.placement.options:
            options = {k: v for k, v in given.items() if k not in runner_options(given)}
            options |= {k: v for k, v in self.placement.options.items() if modelfile.get(k) != v}
        if self.placement.held_batch:
            options["num_batch"] = self.placement.held_batch
        if self.placement.num_gpu is not None:
            options["num_gpu"] = self.placement.num_gpu
        elif self.model.description.ceiling is not None:
            options["num_gpu"] = -1
        elif layer_ceiling(given) is not None:
            del options["num_gpu"]
        changes: dict[str, Any] = {} if options == given else {"options": options}
        keep_alive = keep_alive_to_send(
            payload.get("keep_alive"),
            self.ticket.request.model,
            self.ticket.observation.residents,
            self.valves.pins,
            time.time(),
        )
        if keep_alive != payload.get("keep_alive"):
            changes["keep_alive"] = keep_alive
        if self._next_rung() and "truncate" not in payload and self.ticket.request.role is Role.CHAT:
            # The guess at the prompt's length can be low. Ollama then says so instead of cutting the prompt.
            changes["truncate"] = False
        return {**payload, **changes} if changes else payload

    def _next_rung(self) -> int:
        profile = self.model.description.profile
        if not (self.ticket.request.rung and self.placement and profile):
            return 0
        return next((rung for rung in ladder(profile.trained_context) if rung > self.placement.context), 0)

    async def started(self) -> None:
        """The first words have come, so the model is loaded and has read the prompt."""
        with failing_open("cannot record a load"):
            just_loaded = self.placement is not None and self.placement.settled_at is None
            if self.placement and just_loaded:
                self.placement = await measure_load(self.ticket, self.placement)
            tell = None if self.valves.observe_only else self._origin.tell
            news = self.placement if self.placement and not self.placement.announced else None
            if tell and news and (line := await claim_status_line(self.ticket, news.epoch)):
                await tell(line)
            if self.placement and self.placement.layers < self.placement.total_layers and self.server.sampler:
                self.server.sampler.keep_sampling(self.valves.cooldown_seconds)
            if self.placement and just_loaded and self.valves.pins and not self.valves.observe_only:
                await self._rank_pins(self.placement)

    async def after_silence(self) -> Silence:
        """Ollama ended a reply in good order, but with neither a last line nor an error.

        It does that when a token comes 30 times in a row, which cannot be seen inside a tool call, and when
        llama-server reports an error. The runner lives on in both cases, so at first only a fuller card moves layers.
        """
        if self.valves.observe_only or not self.placement:
            return Silence.ACCEPT
        await self.ticket.look()
        observation, may_be_a_loop = self.ticket.observation, bool(self.payload.get("tools"))
        self._silences += 1
        has_asked_enough = self._silences > min(1, self.valves.max_retries)
        may_pass = bool(observation.reading) and not has_asked_enough
        if not (observation.row_of(self.ticket.request.model) and (may_be_a_loop or may_pass)):
            return Silence.CRASH
        if has_asked_enough:
            self.ticket.log("Ollama ended a reply early, as it does when a model repeats itself")
            return Silence.ACCEPT
        self.ticket.enlist()
        with failing_open("cannot plan a retry", unless=UpstreamError):
            await self._follow(await self.ticket.update(admit))
        return Silence.ASK_AGAIN

    async def retry(self, failure: Failure) -> None:
        """Returns when there is a placement to try again under. Otherwise raises what the user should be told."""
        while True:
            try:
                with failing_open("cannot plan a retry", unless=UpstreamError):
                    if await self._replan(failure):
                        return
                break
            except UpstreamError as error:
                if error.failure.kind is FailureKind.UNRELATED:
                    raise
                failure = error.failure
        sizing = memory = None
        with failing_open("cannot explain a failure"):
            if failure.kind is FailureKind.SYSTEM_MEMORY and (placement := self.placement):
                sizing = await self.ticket.update(lambda view: view.sizing(placement.options))
                memory = Memory.of(self.ticket.observation.reading) if self.ticket.observation.reading else None
        raise UpstreamError(explained(failure, sizing, memory))

    async def _replan(self, failure: Failure) -> bool:
        failed = self.placement
        if not failed or self.valves.observe_only:
            return False
        if failure.prompt_too_long and (rung := self._next_rung()):
            self.ticket.request = replace(self.ticket.request, rung=rung)
            await self.ticket.look()
            await self._follow(await self.ticket.update(admit))
            return bool(self.placement and self.placement.context > failed.context)
        restarting = failure.unreachable and self._failures > 0
        # Following another request's step is not a retry of this one's, but it too must end.
        if (failure.kind is FailureKind.UNRELATED and not restarting) or self._failures > 2 * self.valves.max_retries:
            return False
        self._failures += 1
        self.ticket.enlist()
        if not await self.server.client.comes_back(_RESTART_SECONDS):
            return False
        kind = FailureKind.RUNNER_CRASH if restarting else failure.kind
        await self.ticket.look(steady=True)
        while True:
            step = await self.ticket.update(lambda view: recover(view, failed, kind, self._steps, failure.in_transit))
            if not step or step.decision.action is not Action.EVICT:
                break
            self.ticket.log(step.note)
            await self.ticket.evict(step.decision.model)
        if not step or (step.joined and not self.valves.max_retries):
            self.ticket.log(f"giving up after {self._steps} retries ({kind})")
            return False
        self._steps += not step.joined
        await self._follow(step)
        return True

    async def finish(self, last_line: Mapping[str, Any] | None) -> None:
        """`last_line` ends a whole reply, and is None for one that failed or was stopped."""
        if not self.ticket.enlisted:
            return
        self.ticket.stop_renewing()
        request, key, placement = self.ticket.request, self.ticket.key, self.placement

        def leave(server: ServerState) -> Lesson | None:
            check_out(server, key, request.id, time.time())
            if last_line is None or not placement:
                return None
            return prove(server, key, placement.epoch, request.conversation, self._failures > 0, time.time())

        with failing_open("cannot record a reply"):
            lesson = await self.ticket.edit(leave)
            counted = whole_number((last_line or {}).get("prompt_eval_count"))

            def remember(conversation: ConversationState) -> None:
                conversation.lesson = lesson or conversation.lesson
                if self._guessed_tokens and counted:
                    conversation.context = request.rung * self._origin.is_chat
                    conversation.token_ratio = round(token_ratio(counted, self._guessed_tokens), 2)

            if lesson or self._guessed_tokens:
                await self._store.update(self._conversation_key, ConversationState, remember)
