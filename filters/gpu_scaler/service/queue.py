"""The line of core/queue, as one worker's requests wait in it. If it fails, they all pass."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress

from gpu_scaler.core.errors import Symptom, UpstreamError, refusal
from gpu_scaler.core.queue.clients import Caller
from gpu_scaler.core.queue.lanes import Model, Stage, Turn
from gpu_scaler.core.queue.line import Line
from gpu_scaler.core.steps.events import A_GAMES_END
from gpu_scaler.faults import failing_open

_TICK_SECONDS, _NOTICEABLE_SECONDS = 0.1, 1
RECALLED = refusal("The reply had to make way", 503, Symptom.RECALLED)
STOPPING = refusal("gpu-scaler serve is stopping, so this request has not had its turn. Send it again", 503)
_FAULT = "the queue has failed, so requests pass as they come"


class Queue:
    def __init__(self, listed: Callable[[], Collection[Model]]) -> None:
        self.line, self._listed = Line(), listed
        self.places: dict[Turn, Place] = {}
        self._tick: asyncio.Handle | None = None
        self._is_due = False

    def join(self, request_id: str, caller: Caller, model: Model) -> "Place":
        turn = self.line.join(request_id, caller, model, time.monotonic())
        self.places[turn] = place = Place(self, turn)
        return place

    def waiting(self) -> list[Turn]:
        return [turn for turn in self.places if turn.stage is Stage.WAITING]

    def decide_soon(self) -> None:
        """Once, however many requests come or go in this round of the event loop."""
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self.decide)

    def decide(self) -> None:
        if self._tick:
            self._tick.cancel()
        self._is_due, moves = False, None
        with failing_open(_FAULT):
            moves = self.line.decide(time.monotonic(), self._listed())
        self.recall(moves.recalled if moves else ())
        for turn in moves.admitted if moves else list(self.places):
            self.places[turn].let_in()
        if len(self.places) > 1 or any(turn.stage is Stage.WAITING for turn in self.places):
            self._tick = asyncio.get_running_loop().call_later(_TICK_SECONDS, self.decide)

    def make_way(self, request_ids: Collection[str], job_seconds: float | None) -> None:
        with failing_open(_FAULT):
            self.recall(self.line.make_way(request_ids, job_seconds, time.monotonic()))

    def recall(self, turns: Iterable[Turn]) -> None:
        for turn in turns:
            self.places[turn].recall()

    def turn_away(self, only_for_a_game: bool) -> None:
        """Each request that waits gets an error. Those that wait for a game would hold up a stop for as long as it."""
        put_off = {turn.client for turn in self.waiting() if self.places[turn].put_off_for == A_GAMES_END}
        for turn in self.waiting():
            if not only_for_a_game or turn.client in put_off:
                self.places[turn].let_in(is_turned_away=True)


class Place:
    """A job's hold on its turn."""

    def __init__(self, queue: Queue, turn: Turn) -> None:
        self._queue, self._line, self.turn = queue, queue.line, turn
        self._is_let_in, self._is_turned_away = asyncio.Event(), False
        self._limit: asyncio.Timeout | None = None
        # What it has been put off for, such as a game.
        self.put_off_for = ""

    @property
    def awaited(self) -> str:
        lane = self.turn.lane
        if self.put_off_for or lane.rivals:
            return self.put_off_for or "another model's replies"
        return "the replies before it" if lane.turns else "another model to load"

    def let_in(self, is_turned_away: bool = False) -> None:
        self._is_turned_away |= is_turned_away
        self._is_let_in.set()

    def recall(self) -> None:
        if self._limit and not self._limit.expired():
            self._limit.reschedule(0)

    async def wait(self, tell: Callable[[], Awaitable[None]]) -> bool:
        """Whether that took any time. `tell` is called if it takes long. Raises UpstreamError if `serve` stops."""
        if len(self._queue.places) == 1:
            self._queue.decide()
        else:
            self._queue.decide_soon()
        has_waited = not self._is_let_in.is_set()
        if has_waited:
            with suppress(TimeoutError):
                async with asyncio.timeout(max(0, self.turn.waits_since + _NOTICEABLE_SECONDS - time.monotonic())):
                    await self._is_let_in.wait()
        if not self._is_let_in.is_set():
            await tell()
            await self._is_let_in.wait()
        if self._is_turned_away:
            raise UpstreamError(STOPPING)
        return has_waited

    @property
    def has_company(self) -> bool:
        """Whether any other model has work."""
        return bool(self._line.others_with_work(self.turn, time.monotonic()))

    def may_load(self, rivals: Collection[Model], listed: Collection[Model], is_blind: bool) -> bool:
        is_allowed = True
        with failing_open(_FAULT):
            is_allowed = self.turn.stage is not Stage.PLANNED or self._line.may_load(
                self.turn, rivals, listed, is_blind, time.monotonic()
            )
        if not is_allowed:
            self._is_let_in.clear()
        return is_allowed

    def step_back(self, rest_seconds: float = 0) -> None:
        if self.turn.stage is not Stage.WAITING:
            self._line.step_back(self.turn, time.monotonic(), rest_seconds)
        self._is_let_in.clear()

    def hear(self) -> None:
        is_news = self.turn.spoke_at is None
        self._line.hear(self.turn, time.monotonic())
        if is_news:
            self._tell_the_others()

    def _tell_the_others(self) -> None:
        if len(self._queue.places) > 1:
            self._queue.decide_soon()

    @asynccontextmanager
    async def unless_recalled(self) -> AsyncIterator[None]:
        """Around a wait for Ollama. Raises UpstreamError."""
        turn = self.turn
        if turn.stage is Stage.RECALLED:
            raise UpstreamError(RECALLED)
        if turn.stage is Stage.PLANNED:
            self._line.send(turn, time.monotonic())
            self._tell_the_others()
        turn.read_at = None
        try:
            async with asyncio.timeout(None) as self._limit:
                yield
        except TimeoutError:
            if not (self._limit and self._limit.expired()):
                raise
            raise UpstreamError(RECALLED) from None
        finally:
            self._limit, turn.read_at = None, time.monotonic() if turn.spoke_at else None

    def leave(self, busy_seconds: float | None) -> None:
        if self._queue.places.pop(self.turn, None):
            with failing_open(_FAULT):
                self._line.leave(self.turn, time.monotonic(), busy_seconds)
            if self._queue.places:
                self._queue.decide_soon()
