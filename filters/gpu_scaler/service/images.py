"""Taking turns on the card with an image generator."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

import httpx

from gpu_scaler.domain.events import Claimed, GeneratorFreed, ImageDrawn, Released
from gpu_scaler.domain.state import WHOLE_CARD_BYTES, ServerState
from gpu_scaler.domain.valves import AdminValves
from gpu_scaler.faults import failing_open, log
from gpu_scaler.generators.generator import Generator, GeneratorMemory
from gpu_scaler.sensors.choice import is_this_machine
from gpu_scaler.service.executor import Executor, for_the_cards
from gpu_scaler.service.making_room import make_room
from gpu_scaler.service.server import Server
from gpu_scaler.store import Store
from gpu_scaler.transitions.claims import left_by_other_programs
from gpu_scaler.transitions.sharing import IMAGE
from gpu_scaler.transitions.shortage import is_short_of_memory
from vram_estimator.units import MIB

_MARGIN_PERCENT = 5
_WATCH_SECONDS = 0.2
# A generator that holds less has nothing loaded.
_WORTH_FREEING_BYTES = 256 * MIB
_FREEING_SECONDS = 15
# After a generator has not answered or not let go, chats do not wait for it again for this long.
_LEAVE_ALONE_SECONDS = 60

FindGenerators = Callable[[], Awaitable[Sequence[Generator]]]


def shares_a_machine(generator: Generator, server_key: str, valves: AdminValves) -> bool:
    if stated := valves.typed.image_server:
        return stated == server_key
    same_host = urlsplit(generator.key).hostname == urlsplit(server_key).hostname
    return same_host or (is_this_machine(generator.key) and is_this_machine(server_key))


class ImageJob:
    def __init__(self, generator: Generator, valves: AdminValves, servers: Sequence[Server], store: Store) -> None:
        self._generator, self._store, self._owner = generator, store, f"image {uuid.uuid4().hex[:12]}"
        beside = (server for server in servers if shares_a_machine(generator, server.key, valves))
        self._executors = [for_the_cards(self._owner, valves, server, store) for server in beside]
        self._before: GeneratorMemory | None = None
        self._need_bytes = 0

    async def run(self, draw: Callable[[], Awaitable[Any]]) -> Any:
        """What `draw` gives. A ComfyUI job that fails gives no images, and any other raises."""
        if not (self._executors and await self._may_need_the_card()):
            return await draw()
        try:
            await self._claim(everything=False)
            try:
                if (images := await self._draw(draw)) or not await self._is_worth_a_retry():
                    return images
            except Exception:
                if not await self._is_worth_a_retry():
                    raise
            log.info(
                "GPU Scaler: the image generator at %s ran out of memory, so it gets all of it", self._generator.key
            )
            await self._may_need_the_card()
            await self._claim(everything=True)
            return await self._draw(draw)
        finally:
            await asyncio.shield(self._give_back())

    async def _may_need_the_card(self) -> bool:
        """It notes the generator's memory. One that is slow may be busy, but one that refuses is not running."""
        with failing_open(f"cannot read the memory of the image generator at {self._generator.key}"):
            try:
                self._before = await self._generator.memory()
            except httpx.ConnectError:
                return False
            return self._before.needs_a_card
        return True

    async def _claim(self, everything: bool) -> None:
        for executor in self._executors:
            with failing_open("cannot make room for an image"):
                executor.lease.hold()
                size_bytes = WHOLE_CARD_BYTES if everything else await self._still_needed_bytes(executor)
                await make_room(executor, Claimed(self._owner, size_bytes, IMAGE))
        with failing_open(f"cannot prepare the image generator at {self._generator.key}"):
            if self._before and self._executors[0].acts:
                await self._generator.prepare(self._before)

    async def _still_needed_bytes(self, executor: Executor) -> int:
        seen_bytes = (await self._store.read(executor.server.state_key, ServerState)).image_bytes
        if not seen_bytes:
            return WHOLE_CARD_BYTES
        before = self._before
        need_bytes = max(0, seen_bytes * (100 + _MARGIN_PERCENT) // 100 - (before.held_bytes if before else 0))
        await executor.look()
        # With no reading, any claim empties the card, so the generator's own view has to tell if one is needed.
        is_free_already = not executor.observation.reading and before and before.card.free_bytes >= need_bytes
        return 0 if is_free_already else need_bytes

    async def _draw(self, draw: Callable[[], Awaitable[Any]]) -> Any:
        left_bytes = left_by_other_programs(self._executors[0].observation)
        watching = asyncio.create_task(self._keep_measuring(left_bytes))
        try:
            images = await draw()
        finally:
            watching.cancel()
        if images:
            await self._measure(left_bytes)
            with failing_open("cannot record what an image needs"):
                await asyncio.gather(*(executor.play(ImageDrawn(self._need_bytes)) for executor in self._executors))
        return images

    async def _keep_measuring(self, left_before_bytes: int) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            await self._measure(left_before_bytes)

    async def _measure(self, left_before_bytes: int) -> None:
        """The sensor sees what PyTorch does not count, and the generator's own figure needs no sensor."""
        with failing_open("cannot measure what an image needs"):
            observation = await self._executors[0].server.look("")
            if observation.reading and left_before_bytes:
                taken_bytes = left_before_bytes - left_by_other_programs(observation)
                self._need_bytes = max(self._need_bytes, taken_bytes + (self._before.held_bytes if self._before else 0))
            self._need_bytes = max(self._need_bytes, (await self._generator.memory()).held_bytes)

    async def _is_worth_a_retry(self) -> bool:
        if not self._executors[0].acts:
            return False
        with failing_open(f"cannot tell why the image generator at {self._generator.key} failed"):
            return not self._before or await self._generator.may_have_run_out(self._before)
        return True

    async def _give_back(self) -> None:
        for executor in self._executors:
            executor.lease.drop()
            with failing_open("cannot end the claim of an image"):
                await executor.play(Released(self._owner))


class IdleGenerators:
    """Asks them for their memory before a chat gives up layers."""

    def __init__(self, find: FindGenerators | None) -> None:
        self._find = find
        self._rests_until: dict[str, float] = {}

    async def free_for(self, executor: Executor) -> None:
        valves = executor.request.valves
        if not (self._find and executor.acts and valves.share_gpu):
            return
        view = await executor.view()
        is_drawing_for_us = any(claim.purpose == IMAGE for claim in view.server.claims.values())
        if is_drawing_for_us or not is_short_of_memory(view):
            return
        for generator in await self._find():
            is_rested = time.monotonic() >= self._rests_until.get(generator.key, 0)
            if is_rested and shares_a_machine(generator, executor.server.key, valves):
                await self._ask(generator, executor)

    async def held_bytes_beside(self, server_key: str, valves: AdminValves) -> int:
        """For the history. A generator that is not running is usual, and holds nothing."""
        held_bytes = 0
        with contextlib.suppress(Exception):
            for generator in await self._find() if self._find and valves.share_gpu else ():
                if shares_a_machine(generator, server_key, valves):
                    held_bytes += (await generator.memory()).held_bytes
        return held_bytes

    async def _ask(self, generator: Generator, executor: Executor) -> None:
        is_in_order = False
        with failing_open(f"cannot free the memory of the image generator at {generator.key}"):
            memory = await generator.memory()
            would_help = memory.held_bytes >= _WORTH_FREEING_BYTES and is_short_of_memory(
                await executor.view(), memory.card
            )
            if would_help and not await generator.is_working():
                await generator.free()
                await _until_it_lets_go(generator, memory)
                await executor.look(steady=True)
                await executor.play(GeneratorFreed(executor.request))
            is_in_order = True
        if not is_in_order:
            self._rests_until[generator.key] = time.monotonic() + _LEAVE_ALONE_SECONDS


async def _until_it_lets_go(generator: Generator, before: GeneratorMemory) -> None:
    deadline = time.monotonic() + _FREEING_SECONDS
    while (await generator.memory()).held_bytes > before.held_bytes // 4:
        if time.monotonic() > deadline or await generator.is_working():
            raise TimeoutError("it still holds its memory")
        await asyncio.sleep(0.1)
