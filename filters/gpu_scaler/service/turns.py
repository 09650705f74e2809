"""A turn on the card for something other than Ollama: a tenant's job is given room, measured, and gives that back."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import httpx

from gpu_scaler.core.errors import UpstreamError, refusal
from gpu_scaler.core.memory.series import STEADY_SECONDS
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.ledger import WHOLE_CARD_BYTES, HoldKind
from gpu_scaler.core.state.observation import Occupant
from gpu_scaler.core.state.view import LEAST_TENANT_BYTES, MachineView
from gpu_scaler.core.steps.events import Claimed, JobMeasured, Released, RoomWanted
from gpu_scaler.core.steps.preempt import deserves_a_fresh_fit, why_it_may_not_load
from gpu_scaler.core.steps.records import JobFailed
from gpu_scaler.faults import CHECKED_BY_THE_STATUS, failing_open, log
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.machine import Server
from gpu_scaler.service.protocol import SET_ASIDE
from gpu_scaler.tenants.asking import Sight, sight_of
from gpu_scaler.tenants.tenant import Holdings, Tenant

# How long a hold waits for replies that are running.
PATIENCE_SECONDS = 30
_MARGIN_PERCENT = 5
_WATCH_SECONDS = 0.2
_CANNOT_MEASURE = "cannot measure what a job needs"
# A long queue gets one turn after another, so that the next goes by what this one was seen to need.
_LONGEST_OUTSIDE_TURN_SECONDS = 60


class Turn:
    def __init__(self, tenant: Tenant, valves: AdminValves, servers: Sequence[Server], model: str = "") -> None:
        self._tenant, self._model = tenant, model
        beside = {server.machine.key: server for server in servers if tenant.is_beside(server.key)}
        owner = f"job {uuid.uuid4().hex[:12]}"
        self._executors = [Executor.for_the_cards(owner, valves, server) for server in beside.values()]
        self._before: Holdings | None = None
        self._mark: str | None = None
        # What the tenant holds as far as is known, and the most that it has held for this job.
        self._held_bytes = self._need_bytes = 0
        self._has_overflowed = self._was_ordered_elsewhere = False

    @property
    def _key(self) -> str:
        return f"{self._tenant.key} {self._model}"

    async def draw(self, order: Callable[[], Awaitable[Any]]) -> Any:
        """What `order` gives. A ComfyUI job that fails gives no images, and any other raises."""
        if not self._executors:
            return await order()
        try:
            images = await (self._draw_with_room(order) if await self._may_need_the_card() else order())
        except Exception:
            await self._note_a_failure()
            raise
        if not images:
            await self._note_a_failure()
        return images

    async def _note_a_failure(self) -> None:
        record = JobFailed(self._tenant.purpose, bool(await self._tenant.has_run_out(self._mark)))
        self._executors[0].server.journal.note("", record)

    async def _draw_with_room(self, order: Callable[[], Awaitable[Any]]) -> Any:
        try:
            await self._claim()
            await self._prepare()
            try:
                if (images := await self._measured(order)) or not await self._is_worth_a_retry():
                    return images
            except Exception:
                if not await self._is_worth_a_retry():
                    raise
            log.info(
                "GPU Scaler: %s at %s ran out of memory, so it gets all of it", self._tenant.label, self._tenant.key
            )
            await self._may_need_the_card()
            await self._claim(everything=True)
            await self._prepare()
            return await self._measured(order)
        finally:
            await self.end()

    async def follow(self) -> None:
        """For a job that was ordered elsewhere, and that may have taken some of its memory already."""

        async def work() -> bool:
            with suppress(OSError, httpx.HTTPError):
                async with asyncio.timeout(_LONGEST_OUTSIDE_TURN_SECONDS):
                    while await self._tenant.is_working(self._model):  # noqa: ASYNC110
                        await asyncio.sleep(_WATCH_SECONDS)
            # With no sensor, there is no telling what it had taken before it was noticed.
            return self._executors[0].observation.reading is not None

        if not await self._may_need_the_card():
            return
        self._was_ordered_elsewhere = True
        try:
            await self._executors[0].look()
            view = await self._executors[0].view()
            self._held_bytes += max(0, view.most_left_lately(STEADY_SECONDS) - sum(view.left_bytes()))
            await self._claim()
            await self._measured(work)
            if await self._tenant.has_run_out(self._mark):
                await self._note_a_failure()
        finally:
            await self.end()

    async def begin_chat(self) -> None:
        """Has the model loaded into as much room as there can be, and marks it as in use until `end`.

        Raises UpstreamError if the model would take or keep memory that is set aside.
        """
        if not (self._executors and self._executors[0].acts):
            return
        if not (model := await self._tenant.model_behind(self._model)):
            return
        self._model, first, holdings = model, self._executors[0], await self._tenant.holdings()
        is_loaded, self._before = self._model in holdings.counted_bytes, holdings
        await first.look()
        view = await first.view()
        takes_more = not is_loaded or view.short_of_holds_bytes > 0
        if takes_more and (reason := why_it_may_not_load(view, self._key, self._tenant.margin_bytes)):
            raise UpstreamError(refusal(reason, SET_ASIDE))
        if is_loaded and (itself := await self._itself_if_it_would_gain(first, holdings)):
            await first.evict(itself)
            is_loaded = False
        if not is_loaded:
            await self._claim()
            await self._measured(self._prepare)
        for executor in self._executors:
            executor.keep_holding()
            await executor.play(
                Claimed(executor.request, HoldKind.USE, 0, "", tenant=self._tenant.key, model=self._model)
            )

    async def _itself_if_it_would_gain(self, executor: Executor, holdings: Holdings) -> Occupant | None:
        weights_bytes, margin_bytes = holdings.weights_bytes.get(self._model, 0), self._tenant.margin_bytes
        if not deserves_a_fresh_fit(await executor.view(), self._key, weights_bytes, margin_bytes):
            return None
        await executor.ask_tenants()
        return next((t for t in (await executor.view()).other_tenants() if t.key == self._key and not t.is_busy), None)

    async def _may_need_the_card(self) -> bool:
        """It notes the tenant's memory. One that is slow may be busy, but one that refuses is not running."""
        subject = f"cannot read the memory of {self._tenant.label} at {self._tenant.key}"
        with failing_open(subject, remedy=CHECKED_BY_THE_STATUS):
            try:
                self._before = await self._tenant.holdings()
            except httpx.ConnectError:
                return False
            if self._model not in self._before.counted_bytes:
                return False
            # What it was last seen to keep, unless the cards show that it has let go since.
            sight, view = await self._sight(), await self._executors[0].view()
            kept_bytes = self._held_bytes or view.tenant_state(self._key).kept_bytes
            has_kept_it = sight.others_bytes >= kept_bytes - LEAST_TENANT_BYTES
            self._held_bytes = max(sight.counted_bytes or 0, kept_bytes if has_kept_it else 0)
            self._mark = await self._tenant.mark()
        return True

    async def _claim(self, everything: bool = False) -> None:
        tenant = self._tenant
        for executor in self._executors:
            with failing_open(f"cannot make room for {tenant.purpose}"):
                executor.keep_holding()
                await executor.look()
                size_bytes = WHOLE_CARD_BYTES if everything else self._still_needed_bytes(await executor.view())
                claim = Claimed(executor.request, HoldKind.JOB, size_bytes, tenant.purpose)
                can_wait = not self._was_ordered_elsewhere
                await executor.play(replace(claim, tenant=tenant.key, model=self._model, can_wait=can_wait))
                await executor.play(RoomWanted(executor.request, time.time() + PATIENCE_SECONDS))
                if not executor.acts:
                    await executor.play(Released(executor.request))

    def _still_needed_bytes(self, view: MachineView) -> int:
        if not (seen_bytes := view.tenant_state(self._key).need_bytes):
            return WHOLE_CARD_BYTES
        margin_bytes = self._tenant.margin_bytes if seen_bytes >= LEAST_TENANT_BYTES else 0
        need_bytes = max(0, seen_bytes * (100 + _MARGIN_PERCENT) // 100 + margin_bytes - self._held_bytes)
        # With no reading, any hold empties the card, so the tenant's view of the card has to tell if one is needed.
        seen = view.observation
        card = self._before.card_beside(seen.listed_bytes) if self._before and not seen.reading else None
        return 0 if card and card.free_bytes >= need_bytes else need_bytes

    async def _prepare(self) -> bool:
        with failing_open(f"cannot prepare {self._tenant.label} at {self._tenant.key}"):
            if self._before and self._executors[0].acts:
                await self._tenant.prepare(self._model, self._before)
                return True
        return False

    def _sight(self) -> Awaitable[Sight]:
        server = self._executors[0].server
        return sight_of(self._tenant, self._model, partial(server.machine.look, server))

    async def _measured(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """What it needs is kept if `work` gives anything."""
        at_start = Sight((None, None), 0, 0)
        with failing_open(_CANNOT_MEASURE):
            at_start = await self._sight()
        # Automatic1111 may just have taken its checkpoint back.
        measure = partial(self._measure, at_start, max(self._held_bytes, at_start.counted_bytes or 0))

        async def keep_measuring() -> None:
            while True:
                await asyncio.sleep(_WATCH_SECONDS)
                await measure()

        measuring = asyncio.create_task(keep_measuring())
        try:
            result = await work()
        finally:
            measuring.cancel()
            await measure()
        if result and self._need_bytes:
            with failing_open("cannot record what a job needs"):
                await asyncio.gather(*map(self._record, self._executors))
        return result

    async def _measure(self, at_start: Sight, held_at_start: int) -> None:
        with failing_open(_CANNOT_MEASURE):
            now, counted_at_start = await self._sight(), at_start.counted_bytes or 0
            self._has_overflowed |= self._executors[0].machine.last_seen.is_overflowing
            if (gain_bytes := now.gain_since(at_start)) is None:
                return
            # If it takes about as much as it was thought to hold, it had let go, and that was another program's memory.
            has_loaded_again = held_at_start > counted_at_start and -gain_bytes > held_at_start * 3 // 4
            earlier_bytes = counted_at_start if has_loaded_again else held_at_start
            self._held_bytes = max(now.counted_bytes or 0, earlier_bytes - gain_bytes)
            # It is never 0 once it has been measured.
            self._need_bytes = max(self._need_bytes, self._held_bytes, 1)

    async def _record(self, executor: Executor) -> None:
        """A job that has spilled, or left no more than its margin free, may have needed more than it took."""
        free_bytes = sum(card.free_bytes for card in executor.machine.last_seen.reading or ())
        was_squeezed = self._has_overflowed or free_bytes < self._tenant.margin_bytes * 5 // 4
        need_bytes = 0 if was_squeezed else self._need_bytes
        measured = JobMeasured(executor.request, self._key, need_bytes, self._held_bytes, was_squeezed)
        await executor.play(replace(measured, was_ordered_elsewhere=self._was_ordered_elsewhere))

    async def _is_worth_a_retry(self) -> bool:
        """It is, unless the tenant is known to have failed for another cause than memory."""
        if not self._executors[0].acts:
            return False
        with failing_open(f"cannot tell why {self._tenant.label} at {self._tenant.key} failed"):
            return await self._tenant.has_run_out(self._mark) is not False
        return True

    def end(self) -> asyncio.Future[Any]:
        """It works in a task that Stop has cancelled, and need not be waited for."""
        return asyncio.shield(asyncio.gather(*(each.release() for each in self._executors if each.is_holding)))
