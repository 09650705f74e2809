"""Making room for a game as it starts, as `gpu-scaler run` would, and learning how much it takes.

A game that is new gets the whole card while it starts, and after that what it has been seen to take. What a game
takes is judged by the cards, since Windows does not tell what one process holds.
"""

import asyncio
import hashlib
import time
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from gpu_scaler.addresses import is_this_machine
from gpu_scaler.core.events import Claimed, Released, RoomWanted
from gpu_scaler.core.holds import LEASE_SECONDS, holds_of
from gpu_scaler.core.ledger import WHOLE_CARD_BYTES, Document, HoldKind
from gpu_scaler.core.series import STEADY_SECONDS
from gpu_scaler.core.typed_values import LOCAL
from gpu_scaler.core.view import MachineView
from gpu_scaler.faults import failing_open, log
from gpu_scaler.page.text import printable
from gpu_scaler.serve.libraries import Libraries
from gpu_scaler.serve.processes import Processes
from gpu_scaler.serve.station import Station
from gpu_scaler.service.executor import Executor
from vram_estimator.units import MIB, format_size

_MEASURE_SECONDS, _CLAIM_SECONDS, _LAUNCH_SECONDS = 1, LEASE_SECONDS / 3, 60
# Long enough for the menus and the first level.
_STARTING_SECONDS = 600
_MARGIN_PERCENT = 10
# A game that ends before it has taken this much never came to draw. A program that runs on so is no game.
_LEAST_BYTES = 64 * MIB
# With less than this free beside a model, a game may have made do with less than it wanted.
_CROWDED_BYTES = 256 * MIB
_GAMES_KEY, _MOST_GAMES = "games", 1000


class _Games(Document):
    # By name, the most that it has taken, with earlier runs counting for less.
    need_bytes: dict[str, int] = {}  # noqa: RUF012


class _Play:
    """One run of one game."""

    def __init__(self, station: Station, name: str, was_running: bool) -> None:
        self._station, self._name, self._was_running = station, name[:100], was_running
        self._owner = f"game {hashlib.sha256(name.lower().encode(errors='replace')).hexdigest()[:12]}"
        self._started_at = time.monotonic()
        self._known_bytes: int | None = None
        self._most_left_bytes = self._peak_bytes = 0
        self._is_measured = self._was_crowded = False
        # If the cards are being watched, what it took before the scan found it can still be put down to it.
        seen = station.server().machine.last_seen
        self._looks_back = bool(seen.reading) and time.time() - seen.at < STEADY_SECONDS
        self.has_ended = asyncio.Event()

    def _executor(self) -> Executor:
        return Executor.for_the_cards(self._owner, self._station.valves, self._station.server())

    @property
    def _has_started(self) -> bool:
        return self._is_measured and time.monotonic() - self._started_at > _STARTING_SECONDS

    @property
    def _size_bytes(self) -> int:
        if self._known_bytes is None and not self._has_started:
            return WHOLE_CARD_BYTES
        need_bytes = max(self._known_bytes or 0, self._peak_bytes)
        return need_bytes * (100 + _MARGIN_PERCENT) // 100 if need_bytes >= _LEAST_BYTES else 0

    def _measure(self, view: MachineView) -> None:
        """Its peak is the deepest fall in what is left, with what the tenants keep counted in."""
        if not view.observation.reading or view.has_caught_a_load or holds_of(view.ledger, HoldKind.JOB):
            return
        left_bytes, kept_bytes = sum(view.left_bytes()), sum(each.kept_bytes for each in view.ledger.tenants.values())
        before_bytes = view.most_left_lately(STEADY_SECONDS) if self._looks_back and not self._is_measured else 0
        self._most_left_bytes = max(self._most_left_bytes, max(before_bytes, left_bytes) + kept_bytes)
        self._peak_bytes = max(self._peak_bytes, self._most_left_bytes - left_bytes - kept_bytes)
        self._was_crowded |= view.free_bytes < _CROWDED_BYTES and any(model.most_bytes for model in view.models())
        self._is_measured = True

    async def _is_under_run(self, executor: Executor) -> bool:
        """`gpu-scaler run` claims memory just before it starts a game, and two claims would add up."""
        started_at = time.time() - (time.monotonic() - self._started_at)
        orders = holds_of((await executor.view()).ledger, HoldKind.ORDER).items()
        return any(
            owner.startswith("run ") and 0 <= started_at - hold.since < _LAUNCH_SECONDS for owner, hold in orders
        )

    async def _claim(self, executor: Executor, is_news: bool) -> None:
        is_wanted = self._size_bytes and executor.acts and executor.request.valves.share_gpu
        if not is_wanted or await self._is_under_run(executor):
            await executor.play(Released(executor.request))
            return
        claim = Claimed(executor.request, HoldKind.ORDER, self._size_bytes, "a game", LEASE_SECONDS)
        # What a game takes can be put down to it only if it was seen to start.
        program = "" if self._was_running else self._name
        await executor.play(replace(claim, is_running=self._was_running, program=program))
        await executor.play(
            RoomWanted(executor.request, time.time() + _CLAIM_SECONDS, moves_pins=True, is_news=is_news)
        )

    async def _keep_claiming(self) -> None:
        for claims in count():
            next_at = time.monotonic() + _CLAIM_SECONDS
            with failing_open("cannot make room for a game"):
                await (executor := self._executor()).look(reads=self._size_bytes > 0)
                await self._claim(executor, is_news=not claims)
            await asyncio.sleep(next_at - time.monotonic())

    async def run(self) -> None:
        store = self._station.runtime.store
        self._known_bytes = (await store.read(_GAMES_KEY, _Games)).need_bytes.get(self._name.lower())
        size = "the GPU" if self._size_bytes == WHOLE_CARD_BYTES else format_size(self._size_bytes)
        log.info("GPU Scaler: %s has started, and may have %s", printable(self._name), size)
        claiming = asyncio.create_task(self._keep_claiming())
        try:
            while not self.has_ended.is_set():
                with failing_open("cannot measure what a game takes"):
                    await (executor := self._executor()).look()
                    self._measure(await executor.view())
                await _wait_for(self.has_ended, _MEASURE_SECONDS if self._size_bytes else LEASE_SECONDS)
        finally:
            claiming.cancel()
        await (executor := self._executor()).play(Released(executor.request))
        await store.update(_GAMES_KEY, _Games, self._learn)
        await self._station.backend.write()
        log.info("GPU Scaler: %s has ended, and took %s", printable(self._name), format_size(self._peak_bytes))

    def _learn(self, games: _Games) -> None:
        """A run whose start was missed shows only a part of what it takes. One that may have been short shows none."""
        earlier_bytes = games.need_bytes.pop(name := self._name.lower(), 0)
        never_came_to_draw = self._peak_bytes < _LEAST_BYTES and not self._has_started and self._known_bytes != 0
        if self._was_running and self._known_bytes is not None:
            games.need_bytes[name] = earlier_bytes
        elif not (self._was_running or self._was_crowded or never_came_to_draw):
            need_bytes = max(self._peak_bytes, earlier_bytes * 19 // 20)
            others = dict(list(games.need_bytes.items())[1 - _MOST_GAMES :])
            games.need_bytes = others | {name: need_bytes if need_bytes >= _LEAST_BYTES else 0}


async def _wait_for(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)


async def watch_for_games(station: Station) -> None:
    settings = station.settings
    processes = Processes(Libraries(Path.home(), settings.games, settings.not_games))
    plays: dict[str, _Play] = {}

    async def follow(play: _Play) -> None:
        with failing_open("cannot follow a game"):
            await play.run()

    try:
        async with asyncio.TaskGroup() as following:
            for scans in count():
                running = await asyncio.to_thread(processes.next_games)
                server = station.server()
                is_beside_the_card = server.machine.source.sensor == LOCAL or is_this_machine(server.key)
                for name in running - plays.keys() if is_beside_the_card else ():
                    plays[name] = _Play(station, name, was_running=not scans)
                    following.create_task(follow(plays[name]))
                for name in plays.keys() - running:
                    plays.pop(name).has_ended.set()
    finally:
        processes.stop()
