"""Taking turns on the card with an image generator. What it holds is judged by the card, not by its own count."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx

from gpu_scaler.core.events import Claimed, GeneratorFreed, ImageDrawn, Released
from gpu_scaler.core.state import WHOLE_CARD_BYTES, ServerState
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.faults import failing_open, log
from gpu_scaler.sensors.choice import is_this_machine
from gpu_scaler.service.executor import Executor, for_the_cards
from gpu_scaler.service.making_room import make_room
from gpu_scaler.service.server import Server
from gpu_scaler.store import Store
from gpu_scaler.tenants.generator import Generator, GeneratorMemory
from gpu_scaler.transitions.claims import left_by_other_programs
from gpu_scaler.transitions.sharing import IMAGE, LEAST_CHECKPOINT_BYTES
from gpu_scaler.transitions.shortage import is_short_of_memory

_MARGIN_PERCENT = 5
_WATCH_SECONDS = 0.2
_LOOK_SECONDS, _SETTLING_SECONDS, _FIRST_SIGN_SECONDS, _FREEING_SECONDS = 0.1, 0.3, 2, 15
# After a generator has not answered or not let go, chats do not wait for it again for this long.
_LEAVE_ALONE_SECONDS = 60

FindGenerators = Callable[[], Awaitable[Sequence[Generator]]]


def shares_a_machine(generator: Generator, server_key: str, valves: AdminValves) -> bool:
    if stated := valves.typed.image_server:
        return stated == server_key
    same_host = urlsplit(generator.key).hostname == urlsplit(server_key).hostname
    return same_host or (is_this_machine(generator.key) and is_this_machine(server_key))


class _Sight(NamedTuple):
    # What is free or Ollama's, by the sensor and by the card as the generator sees it. None where that is unknown.
    left_bytes: tuple[int | None, ...]
    # What other programs hold, the generator among them, by the first of those that is known.
    others_bytes: int
    counted_bytes: int

    def gain_since(self, earlier: "_Sight") -> int | None:
        """Only like is compared with like, since a sensor may see more cards than the generator does."""
        pairs = zip(self.left_bytes, earlier.left_bytes, strict=True)
        return next((now - then for now, then in pairs if now is not None and then is not None), None)


async def _memory_if_it_answers(generator: Generator) -> GeneratorMemory | None:
    """One that is loading its weights may be slow to."""
    with contextlib.suppress(OSError, httpx.HTTPError):
        return await generator.memory()
    return None


async def _sight_of(generator: Generator, server: Server) -> _Sight:
    observation, memory = await asyncio.gather(server.look(""), _memory_if_it_answers(generator))
    readings = observation.reading, (memory.card,) if memory else None
    left = [left_by_other_programs(replace(observation, reading=each)) if each else None for each in readings]
    others = (
        sum(card.total_bytes for card in cards) - left_bytes
        for cards, left_bytes in zip(readings, left, strict=True)
        if cards and left_bytes is not None
    )
    # An Ollama that gives no list of its models may be holding anything.
    known = tuple(left) if observation.listed else (None, None)
    return _Sight(known, next(others, 0), memory.counted_bytes if memory else 0)


async def _keep_doing(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        await work()


class ImageJob:
    def __init__(self, generator: Generator, valves: AdminValves, servers: Sequence[Server], store: Store) -> None:
        self._generator, self._store, self._owner = generator, store, f"image {uuid.uuid4().hex[:12]}"
        beside = (server for server in servers if shares_a_machine(generator, server.key, valves))
        self._executors = [for_the_cards(self._owner, valves, server, store) for server in beside]
        self._before: GeneratorMemory | None = None
        self._mark: str | None = None
        # What the generator holds as far as is known, and the most that it has held for this image.
        self._held_bytes = self._need_bytes = 0
        self._is_measured = False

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
                self._before = before = await self._generator.memory()
            except httpx.ConnectError:
                return False
            if not before.needs_a_card:
                return False
            await self._note_what_it_holds()
            self._mark = await self._generator.mark()
        return True

    async def _note_what_it_holds(self) -> None:
        """What it was last seen to keep, unless the card shows that it has let go since."""
        server = self._executors[0].server
        sight, state = await _sight_of(self._generator, server), await self._store.read(server.state_key, ServerState)
        kept_bytes = self._held_bytes or state.generator_bytes
        has_kept_it = sight.others_bytes >= kept_bytes - LEAST_CHECKPOINT_BYTES
        self._held_bytes = max(sight.counted_bytes, kept_bytes if has_kept_it else 0)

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
        need_bytes = max(0, seen_bytes * (100 + _MARGIN_PERCENT) // 100 - self._held_bytes)
        await executor.look()
        # With no reading, any claim empties the card, so the generator's view of the card has to tell if one is needed.
        before = self._before
        is_free_already = not executor.observation.reading and before and before.card.free_bytes >= need_bytes
        return 0 if is_free_already else need_bytes

    async def _draw(self, draw: Callable[[], Awaitable[Any]]) -> Any:
        at_start = await self._look()
        # Automatic1111 may just have taken its checkpoint back.
        held_at_start = max(self._held_bytes, at_start.counted_bytes if at_start else 0)
        measure = partial(self._measure, at_start, held_at_start)
        watching = asyncio.create_task(_keep_doing(measure))
        try:
            images = await draw()
        finally:
            watching.cancel()
            await measure()
        if images and self._is_measured:
            with failing_open("cannot record what an image needs"):
                drawn = ImageDrawn(self._need_bytes, self._held_bytes)
                await asyncio.gather(*(executor.play(drawn) for executor in self._executors))
        return images

    async def _look(self) -> _Sight | None:
        with failing_open("cannot measure what an image needs"):
            return await _sight_of(self._generator, self._executors[0].server)
        return None

    async def _measure(self, at_start: _Sight | None, held_at_start: int) -> None:
        now = await self._look()
        if not (now and at_start) or (gain_bytes := now.gain_since(at_start)) is None:
            return
        # If it takes about as much as it was thought to hold, it had let go, and that was another program's memory.
        has_loaded_again = held_at_start > at_start.counted_bytes and -gain_bytes > held_at_start * 3 // 4
        earlier_bytes = at_start.counted_bytes if has_loaded_again else held_at_start
        self._held_bytes = max(now.counted_bytes, earlier_bytes - gain_bytes)
        self._need_bytes, self._is_measured = max(self._need_bytes, self._held_bytes), True

    async def _is_worth_a_retry(self) -> bool:
        if not self._executors[0].acts:
            return False
        with failing_open(f"cannot tell why the image generator at {self._generator.key} failed"):
            return self._mark is None or await self._generator.may_have_run_out(self._mark)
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
        # By generator, its mark and what other programs held when it last let go.
        self._emptied_at: dict[str, tuple[str, int]] = {}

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
        """For the history, by their own count. A generator that is not running is usual, and holds nothing."""
        held_bytes = 0
        with contextlib.suppress(Exception):
            for generator in await self._find() if self._find and valves.share_gpu else ():
                if shares_a_machine(generator, server_key, valves):
                    held_bytes += (await generator.memory()).counted_bytes
        return held_bytes

    async def _may_hold_some(self, generator: Generator, server: Server) -> bool:
        """Whether it has run a job since it let go. A job may be struck from its history, so the card counts too."""
        if generator.key not in self._emptied_at:
            return True
        mark_then, others_then = self._emptied_at[generator.key]
        mark, others_bytes = await _mark_and_others(generator, server)
        return mark != mark_then or others_bytes >= others_then + LEAST_CHECKPOINT_BYTES

    async def _ask(self, generator: Generator, executor: Executor) -> None:
        is_in_order = False
        with failing_open(f"cannot free the memory of the image generator at {generator.key}"):
            memory = await generator.memory()
            would_help = memory.needs_a_card and is_short_of_memory(await executor.view(), memory.card)
            if (
                would_help
                and await self._may_hold_some(generator, executor.server)
                and not await generator.is_working()
            ):
                freed_bytes = await _have_it_let_go(generator, executor.server)
                self._emptied_at[generator.key] = await _mark_and_others(generator, executor.server)
                await executor.look(steady=True)
                await executor.play(GeneratorFreed(executor.request, freed_bytes))
            is_in_order = True
        if not is_in_order:
            self._rests_until[generator.key] = time.monotonic() + _LEAVE_ALONE_SECONDS


async def _mark_and_others(generator: Generator, server: Server) -> tuple[str, int]:
    mark = ""
    with contextlib.suppress(OSError, httpx.HTTPError):
        mark = await generator.mark()
    return mark, (await _sight_of(generator, server)).others_bytes


async def _have_it_let_go(generator: Generator, server: Server) -> int:
    """What the card gains by that. It waits until the card has stopped emptying, or has shown no sign of it."""
    before = await _sight_of(generator, server)
    await generator.free()
    started = time.monotonic()
    settled_bytes, done_at = 0, started + _FIRST_SIGN_SECONDS
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        sight, now = await _sight_of(generator, server), time.monotonic()
        if (gain_bytes := sight.gain_since(before) or 0) >= settled_bytes + LEAST_CHECKPOINT_BYTES:
            settled_bytes, done_at = gain_bytes, now + _SETTLING_SECONDS
        # PyTorch takes seconds to copy weights back to RAM, and gives up nothing until the end.
        admits_to_more = sight.counted_bytes > max(LEAST_CHECKPOINT_BYTES, before.counted_bytes // 4)
        if now >= done_at and not admits_to_more:
            return gain_bytes
        if now > started + _FREEING_SECONDS or await generator.is_working():
            raise TimeoutError("it still holds its memory")
