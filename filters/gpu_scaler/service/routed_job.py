"""A job for a model that several servers have. It starts on the best of them, and moves if that fails."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from typing import Any

from gpu_scaler.core.errors import Failure, FailureKind, UpstreamError
from gpu_scaler.core.planner.route import can_be_cured_in_place, is_better_elsewhere, is_the_servers_fault
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.observation import Role
from gpu_scaler.core.steps.events import Arrived
from gpu_scaler.faults import failing_open, log
from gpu_scaler.ollama.wire import ReplyLine
from gpu_scaler.service.job import GONE, Job, unless_gone
from gpu_scaler.service.machine import Server
from gpu_scaler.service.placer import Origin, Shared
from gpu_scaler.service.router import Destination, Fleet, Router, Summaries

_SECOND_CHANCE_SECONDS = 3


class RoutedJob(Job):
    def __init__(
        self,
        valves: AdminValves,
        server: Server,
        shared: Shared,
        payload: Mapping[str, Any],
        origin: Origin,
        fleet: Fleet,
        summaries: Summaries,
    ) -> None:
        """`server` is the one that the host picked, which is kept if no choice can be made."""
        super().__init__(valves, server, shared, payload, replace(origin, is_routed=True))
        self._fleet = fleet
        self._router = Router(fleet, self._executor.request, summaries, shared.store, origin.prompt_tokens)
        self._moves = 0
        # Once words have come, the reply can go on only on the same weights.
        self._weights: str | None = None

    async def begin(self) -> bool:
        with failing_open("cannot choose a server"):
            await self._shared.watch(self.server)
            if destination := await self._router.first_choice():
                await self._go_to(destination, self._router.home)
        async with self._unless_gone():
            return await super().begin()

    async def _go_to(self, destination: Destination, left: str) -> None:
        key, reason = destination.server.key, destination.choice.reason
        self._fleet.turn_to(key)
        self._attach(destination.server, self._fleet.names[key], destination.observation)
        log.debug("GPU Scaler: %s goes to %s: %s", self._fleet.model, key, reason)
        await self._router.settle_on(key)
        if left not in ("", key) and self._origin.role in (Role.CHAT, Role.LEADING_TASK):
            await self._executor.play(Arrived(self._executor.request, left, reason))

    @asynccontextmanager
    async def while_it_answers(self) -> AsyncIterator[None]:
        async with self._unless_recalled(), self._unless_gone():
            yield

    def _unless_gone(self) -> AbstractAsyncContextManager[None]:
        return unless_gone(self._is_to_be_left)

    async def _is_to_be_left(self) -> bool:
        client = self.server.client
        if await client.answers() or await client.answers(_SECOND_CHANCE_SECONDS):
            return False
        # With nowhere else to go, waiting for Ollama is all that there is to do.
        return self._could_move() or await self.placer.has_gone()

    def _could_move(self) -> bool:
        return self._moves < self._valves.max_retries and self._router.has_another(self.server.key)

    async def started(self) -> None:
        await super().started()
        self._weights = self.model.digest if self._weights is None else self._weights

    async def _recover_from(self, failure: Failure) -> None:
        while True:
            if not await self._has_moved_after(failure):
                try:
                    return await super()._recover_from(failure)
                except UpstreamError as error:
                    if not await self._has_moved_after(error.failure, is_last_resort=True):
                        raise
            try:
                async with self._unless_gone():
                    await super().begin()
                return
            except UpstreamError as error:
                failure = error.failure

    async def _has_moved_after(self, failure: Failure, is_last_resort: bool = False) -> bool:
        with failing_open("cannot find another server"):
            if self._moves < self._valves.max_retries and (found := await self._way_out(failure, is_last_resort)):
                await self._leave_for(*found)
                return True
        return False

    async def _way_out(self, failure: Failure, is_last_resort: bool) -> tuple[Destination, str] | None:
        """Another server, and what was wrong with this one."""
        key, placement, asked_at = self.server.key, self.placement, time.time()
        if failure == GONE or not await self.server.client.answers():
            await self._router.note_gone(key, asked_at)
            destination = await self._router.next_choice(key, self._weights)
            return (destination, "stopped answering") if destination else None
        if not is_the_servers_fault(failure, await self._has_loaded(), is_last_resort):
            return None
        may_stay = can_be_cured_in_place(failure) and not is_last_resort
        share_here = await self._router.share_on(key) if may_stay else None
        if not (destination := await self._router.next_choice(key, self._weights)):
            return None
        crashed_share = placement.share if placement else 0
        if may_stay and not is_better_elsewhere(share_here, crashed_share, destination.choice.share):
            await self._router.hand_in_ticket()
            return None
        await self._router.rest_model(key, self._valves.cooldown_seconds)
        return destination, "ran out of GPU memory" if failure.kind is FailureKind.GPU_MEMORY else "failed"

    async def _has_loaded(self) -> bool:
        if self._weights is not None:
            return True
        await self._executor.look()
        return self._executor.resident is not None

    async def _leave_for(self, destination: Destination, what_happened: str) -> None:
        left, self._moves = self.server.key, self._moves + 1
        self._executor.stop_holding()
        self.leave_the_line()
        await super()._record_end(None)
        await self._go_to(
            replace(destination, choice=replace(destination.choice, reason=f"that {what_happened}")), left
        )
        await self._asked.tell_news(f"The server {what_happened}, so another one is answering")

    async def _record_end(self, last_line: ReplyLine | None) -> None:
        await super()._record_end(last_line)
        with failing_open("cannot record the end of a request"):
            await self._router.end(self.server.key)
