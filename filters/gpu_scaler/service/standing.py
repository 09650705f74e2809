"""A job's standing in its machine's line: waiting for its turn, stepping back, and saying so."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from gpu_scaler.core.errors import Failure, Symptom
from gpu_scaler.core.queue.clients import Caller
from gpu_scaler.core.queue.lanes import Model, Resumption, Stage
from gpu_scaler.core.queue.rivals import pace_of, rivals_of, seconds_saved_by_moving
from gpu_scaler.core.settings.priorities import Priority
from gpu_scaler.core.state.observation import Role
from gpu_scaler.core.steps.events import A_GAMES_END, Released
from gpu_scaler.core.steps.records import Queued
from gpu_scaler.faults import failing_open, log
from gpu_scaler.ollama.wire import ReplyLine
from gpu_scaler.service.executor import Executor

# How long a request rests before it is planned again.
_REST_SECONDS = {Symptom.RECALLED: 0, Symptom.BUSY: 0.5, Symptom.DEFERRED: 0.5}
_MOST_BUSY_SECONDS = 600
# How often a slow reply is weighed again, and what a move has to save.
_MOVE_SECONDS = 2
_SLOWEST_TOKEN_SECONDS, _LONGEST_SILENCE_SECONDS = 0.2, 120


class Standing:
    def __init__(self, executor: Executor, caller: Caller) -> None:
        self._executor, request = executor, executor.request
        self.place = executor.machine.queue.join(request.id, caller, (request.server, request.model))
        self._turn, self._busy_since = self.place.turn, 0.0
        self._told = ""
        self._put_off_since: float | None = None
        self._yields, self._is_moving = 0, False
        self._watching: asyncio.Task[None] | None = None

    async def _tell(self) -> None:
        tell = self._executor.tell
        if tell and (line := f"The reply waits for {self.place.awaited}") != self._told:
            self._told = line
            await tell(line)

    async def wait(self, look: Callable[[], Awaitable[None]], has_looked: bool = False) -> None:
        """Until it may be planned, with a fresh look at the cards. Raises UpstreamError if `serve` stops."""
        while True:
            if await self.place.wait(self._tell) or not has_looked:
                await look()
            self.place.put_off_for = ""
            self._bring_the_request_up_to_date()
            if self._turn.stage is Stage.RECALLED:
                self.place.step_back()
            elif await self._may_be_planned():
                return

    def _bring_the_request_up_to_date(self) -> None:
        request, turn = self._executor.request, self._turn
        # A title that its chat has overtaken must not cost that a reload.
        is_overtaken = turn.lane.ended_at > turn.waits_since or any(t.priority < turn.priority for t in turn.lane.turns)
        self._executor.request = replace(
            request,
            role=Role.TRAILING_TASK if request.role is Role.LEADING_TASK and is_overtaken else request.role,
            is_a_batch=turn.priority is Priority.BATCH,
            put_off_seconds=0 if self._put_off_since is None else time.monotonic() - self._put_off_since,
        )

    async def _may_be_planned(self) -> bool:
        executor, rivals = self._executor, set[Model]()
        seen = executor.observation
        if executor.resident or executor.server.key not in seen.listings or seen.model.missing:
            self._turn.lane.rivals = frozenset()
            return True
        with failing_open("cannot tell which models would have to leave"):
            rivals = rivals_of(await executor.view(), self._making_way()) if self.place.has_company else rivals
        return self.place.may_load(rivals, seen.listed_models, seen.reading is None)

    def _making_way(self) -> set[str]:
        """A person's reply makes way for no other person, so the planner weighs waiting for it against making do."""
        is_a_persons, turns = self._turn.priority is Priority.PERSON, self._executor.machine.queue.places
        return {
            turn.id for turn in turns if not (is_a_persons and turn.priority is Priority.PERSON and turn.started_at)
        }

    @property
    def _is_making_do(self) -> bool:
        placement = self._executor.placement
        return placement is not None and placement.is_partial and placement.is_lowered

    async def _keep_an_eye_on_it(self, note_load: Callable[[], Awaitable[None]]) -> None:
        turn, server, queue = self._turn, self._executor.server, self._executor.machine.queue
        while self._is_making_do or turn.spoke_at is None:
            await asyncio.sleep(_MOVE_SECONDS)
            if queue.line.is_wedged(turn, time.monotonic()):
                log.info(
                    "GPU Scaler: %s on %s: it has stopped answering, so it is loaded again",
                    turn.lane.model[1],
                    server.key,
                )
                await server.unload(turn.lane.model[1], 0)
                queue.recall(queue.line.empty(turn.lane, time.monotonic()))
            elif self._is_making_do and turn.stage is Stage.SENT and turn.started_at and turn is turn.lane.turns[0]:
                with failing_open("cannot tell whether a reply should move"):
                    await self._move_if_it_pays(note_load)

    async def _move_if_it_pays(self, note_load: Callable[[], Awaitable[None]]) -> None:
        """Memory may come back in mid-reply, as when a game has shown what it takes, or has ended."""
        turn, queue = self._turn, self._executor.machine.queue
        await (looking := Executor(self._executor.request, self._executor.server)).look()
        if looking.resident:
            await note_load()
        seconds = time.monotonic() - (turn.started_at or time.monotonic())
        if seconds_saved_by_moving(await looking.view(), turn, seconds) > _MOVE_SECONDS:
            self._is_moving = True
            queue.recall(queue.line.move(turn.lane))

    async def note_placement(self, reply_limit: int, note_load: Callable[[], Awaitable[None]]) -> None:
        """`reply_limit` is 0 unless the reply is likely to reach it."""
        executor, turn, self._put_off_since = self._executor, self._turn, None
        turn.prompt_tokens, turn.expected_lines = executor.request.prompt_tokens, reply_limit
        turn.silent_seconds = reply_limit * _SLOWEST_TOKEN_SECONDS or _LONGEST_SILENCE_SECONDS
        if placement := executor.placement:
            is_joining = any(each.is_loading for each in turn.lane.turns if each is not turn)
            turn.is_loading = placement.settled_at is None and not is_joining
            await self.note_pace()
        is_worth_watching = self._is_making_do or turn.lane.may_be_wedged or len(turn.lane.turns) > 1
        if is_worth_watching and not (self._watching and not self._watching.done()):
            self._watching = executor.machine.keep(self._keep_an_eye_on_it(note_load))

    def note_stream(self, resumption: Callable[[], Resumption]) -> None:
        self._turn.resumption = resumption
        if not self._executor.request.has_tools:
            self._turn.silent_seconds = 0

    async def note_pace(self) -> None:
        """The planner's figures change only with a load."""
        executor, lane = self._executor, self._turn.lane
        with failing_open("cannot tell how fast a model is"):
            if (placement := executor.placement) and lane.paced_for != (key := (placement.epoch, placement.settled_at)):
                lane.paced_for, lane.pace = key, pace_of(await executor.view(), placement)

    async def steps_back_after(self, failure: Failure) -> bool:
        """Whether it is a reason to wait in line again, which has then begun."""
        if failure.symptom is Symptom.BUSY:
            self._busy_since = self._busy_since or time.monotonic()
            if time.monotonic() - self._busy_since > _MOST_BUSY_SECONDS:
                return False
        if failure.symptom not in _REST_SECONDS:
            return False
        executor, has_yielded = self._executor, self._turn.yields > self._yields
        self._yields = self._turn.yields
        causes = {Symptom.DEFERRED: failure.text, Symptom.BUSY: "a busy Ollama"}
        self.place.put_off_for = causes.get(failure.symptom, "")
        await executor.play(Released(executor.request))
        self.place.step_back(_REST_SECONDS[failure.symptom])
        if self.place.put_off_for == A_GAMES_END:
            # No other client keeps it waiting, so it earns no claim against them.
            self._turn.client.habits.served_at = time.monotonic()
        elif failure.symptom is Symptom.DEFERRED:
            self._put_off_since = self._put_off_since or time.monotonic()
        was_moving, self._is_moving = self._is_moving, False
        if has_yielded and executor.tell and not was_moving:
            await executor.tell("The reply has made way for something that could not wait, and goes on afterwards")
        return True

    def leave(self, last_line: ReplyLine | None) -> None:
        if self._watching:
            self._watching.cancel()
        turn, timing = self._turn, last_line.timing if last_line else None
        is_waiting = turn.started_at is None and turn.stage is not Stage.PLANNED
        seconds = turn.waited_seconds + (
            time.monotonic() - turn.waits_since - turn.planned_seconds if is_waiting else 0
        )
        self.place.leave(None if last_line is None else timing.prompt_seconds + timing.writing_seconds if timing else 0)
        # It refers to the job, whose body would otherwise stay until the next collection of garbage.
        turn.resumption = lambda: Resumption.IS_LOST
        record = Queued(max(0, seconds), turn.priority is Priority.PERSON, turn.yields)
        # The reply's last line is still to be sent.
        asyncio.get_running_loop().call_soon(self._executor.server.journal.note, self._executor.request.model, record)
