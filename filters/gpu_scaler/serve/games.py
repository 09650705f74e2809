"""Making room for games as they start, as `gpu-scaler run` would. serve/needs.py says how much."""

import asyncio
import hashlib
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpu_scaler.addresses import is_this_machine
from gpu_scaler.core.settings.typed_values import LOCAL
from gpu_scaler.core.state.holders import Programs
from gpu_scaler.core.state.holds import LEASE_SECONDS, holds_of
from gpu_scaler.core.state.ledger import WHOLE_CARD_BYTES, HoldKind
from gpu_scaler.core.state.view import MachineView
from gpu_scaler.core.steps.events import Claimed, Released, RoomWanted
from gpu_scaler.faults import failing_open, log
from gpu_scaler.page.text import printable
from gpu_scaler.serve.libraries import Libraries
from gpu_scaler.serve.needs import LEAST_GAME_BYTES, MOST_GAME_BYTES, Games, Run
from gpu_scaler.serve.processes import Family, Processes, ram_bytes_of
from gpu_scaler.serve.station import Station
from gpu_scaler.serve.takings import Takings
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.machine import Machine
from vram_estimator.units import GIB, format_size

_MEASURE_SECONDS, _CLAIM_SECONDS, _LAUNCH_SECONDS, _FIRST_SCAN_SECONDS = 1, LEASE_SECONDS / 3, 60, 2
_GAMES_KEY, _NOTABLE_BYTES = "games", GIB
# With no reading, a program's RAM is all that there is to go by. A game that draws a world holds at least this much.
_DRAWING_RAM_BYTES = GIB
# A dedicated server holds as much, and draws nothing. An "Observer" is none.
_SERVER_NAME = re.compile("(?<!ob)server|dedicated", re.IGNORECASE)


class _Claim:
    """The memory that is set aside for one game."""

    def __init__(self, station: Station, name: str) -> None:
        self._station, self._name = station, name
        self.owner = f"game {hashlib.sha256(name.lower().encode(errors='replace')).hexdigest()[:12]}"
        # What was last claimed, and when.
        self.size_bytes, self._held_bytes, self._claimed_at = 0, 0, -math.inf
        self._making_room: asyncio.Task[None] | None = None

    def _executor(self, seen_by: Executor) -> Executor:
        executor = Executor.for_the_cards(self.owner, self._station.valves, self._station.server())
        executor.observation = seen_by.observation
        return executor

    async def keep_at(self, size_bytes: int, held_bytes: int, seen_by: Executor) -> None:
        """`held_bytes` is the part of it that the game has already."""
        has_moved = size_bytes != self.size_bytes or abs(held_bytes - self._held_bytes) >= LEAST_GAME_BYTES
        if not (has_moved or time.monotonic() - self._claimed_at >= _CLAIM_SECONDS):
            return
        executor, is_news = self._executor(seen_by), size_bytes > self.size_bytes
        self.size_bytes, self._held_bytes, self._claimed_at = size_bytes, held_bytes, time.monotonic()
        if not size_bytes:
            await executor.play(Released(executor.request))
            return
        claim = Claimed(executor.request, HoldKind.ORDER, size_bytes, "a game", LEASE_SECONDS)
        await executor.play(replace(claim, taken_bytes=held_bytes, program=self._name))
        if not self._making_room or self._making_room.done():
            self._making_room = executor.machine.keep(self._make_room(executor, is_news))

    async def _make_room(self, executor: Executor, is_news: bool) -> None:
        with failing_open("cannot make room for a game"):
            await executor.play(
                RoomWanted(executor.request, time.time() + _CLAIM_SECONDS, moves_pins=True, is_news=is_news)
            )


class GameWatch:
    def __init__(self, station: Station) -> None:
        self._station, self._takings = station, Takings()
        self._claims: dict[str, _Claim] = {}
        # As the latest scan found them, and as they have been acted on.
        self._found: Mapping[str, Family] = {}
        self._families: Mapping[str, Family] = {}
        # The programs that each game has run so far.
        self._programs: dict[str, frozenset[str]] = {}
        self._were_running: frozenset[str] = frozenset()
        self._has_news, self._has_read_a_card = asyncio.Event(), False
        self._has_scanned = asyncio.Event()

    async def first_scan(self) -> None:
        """A game that starts before it is taken to have its memory already."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_scanned.wait(), _FIRST_SCAN_SECONDS)

    @property
    def names_by_process(self) -> dict[int, str]:
        return {pid: name for name, family in self._families.items() for pid in family.pids}

    def shares(self, view: MachineView, programs: Programs) -> Mapping[str, int]:
        return self._takings.shares(view, programs, time.monotonic())

    async def run(self) -> None:
        processes = Processes(self._libraries())
        tasks = [asyncio.create_task(work) for work in (self._keep_following(), self._keep_up_with_changes(processes))]
        try:
            while True:
                found = await asyncio.to_thread(processes.next_games)
                server = self._station.server()
                is_beside_the_card = server.machine.source.sensor == LOCAL or is_this_machine(server.key)
                self._found = found if is_beside_the_card else {}
                self._were_running = (
                    self._were_running.intersection(found) if self._has_scanned.is_set() else frozenset(found)
                )
                self._has_scanned.set()
                self._has_news.set()
        finally:
            processes.stop()
            for task in tasks:
                task.cancel()

    def _libraries(self) -> Libraries:
        return Libraries(Path.home(), self._station.settings.games, self._station.settings.not_games)

    async def _keep_up_with_changes(self, processes: Processes) -> None:
        station = self._station
        while True:
            lists = station.settings.games, station.settings.not_games
            await station.has_changed.wait()
            station.has_changed.clear()
            if lists != (station.settings.games, station.settings.not_games):
                processes.go_by(self._libraries())
            self._has_news.set()

    async def _keep_following(self) -> None:
        while True:
            self._has_news.clear()
            with failing_open("cannot follow the games"):
                await self._follow()
            seconds = _MEASURE_SECONDS if self._needs_a_look() else _CLAIM_SECONDS if self._families else None
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), seconds)

    def _needs_a_look(self) -> bool:
        """A program that takes nothing must not keep a laptop's card awake."""
        is_claiming = any(claim.size_bytes for claim in self._claims.values())
        return is_claiming or any(run.may_take_memory(time.monotonic()) for run in self._takings.runs.values())

    def _may_look(self, machine: Machine) -> bool:
        """One that has taken nothing yet may be slow to start. Later it is followed if the card is read anyway."""
        is_awake = machine.last_seen.reading and time.time() - machine.last_seen.at < _CLAIM_SECONDS / 2
        return any(is_awake or run.may_be_in_its_menu(time.monotonic()) for run in self._takings.runs.values())

    def _is_blind(self) -> bool:
        """Until a card has been read, there may be no sensor."""
        return bool(self._families) and not self._has_read_a_card

    async def _follow(self) -> None:
        station = self._station
        found = {name: family for name, family in self._found.items() if not station.choices.is_no_game(name)}
        # One that is taken for a game again has its memory already.
        self._were_running |= self._found.keys() - found.keys()
        executor = Executor.for_the_cards("", station.valves, station.server())
        for name in self._claims.keys() - found.keys():
            await self._end(name, executor)
        for name, family in found.items():
            await self._note(name, family, executor)
        self._families = found
        programs: Programs = {}
        if self._needs_a_look() or self._may_look(executor.machine) or self._is_blind():
            await executor.look()
            programs = await station.runtime.programs_on(executor.machine)
        view = await executor.view()
        self._has_read_a_card = (
            self._has_read_a_card or bool(view.observation.reading)
        ) and executor.machine.trusts_its_sensor
        self._takings.measure(view, programs, time.monotonic())
        for name, claim in self._claims.items():
            size_bytes = await self._size_for(name, view) if executor.acts and station.valves.share_gpu else 0
            if abs(size_bytes - claim.size_bytes) >= _NOTABLE_BYTES or bool(size_bytes) != bool(claim.size_bytes):
                log.info("GPU Scaler: %s may have %s", printable(name), _in_words(size_bytes))
            await claim.keep_at(size_bytes, self._takings.runs[name].held_bytes, executor)

    async def _note(self, name: str, family: Family, executor: Executor) -> None:
        """A launcher may start its game at any time, and again after that has ended."""
        if name not in self._claims:
            await self._begin(name, executor)
        elif newcomers := family.own_programs - self._families.get(name, family).own_programs:
            run = self._takings.runs[name]
            if newcomers - self._programs[name] or run.has_let_go:
                run.started_at = time.monotonic()
        self._programs[name] = self._programs.get(name, frozenset()) | family.own_programs

    async def _begin(self, name: str, executor: Executor) -> None:
        games, claim = await self._station.runtime.store.read(_GAMES_KEY, Games), _Claim(self._station, name)
        run = Run(now := time.monotonic(), now, games.need_bytes.get(name.lower()), name.lower() in games.peaks_bytes)
        if name in self._were_running:
            # It has what it takes already, unless an earlier `serve` was making room for it a moment ago.
            hold = (await executor.view()).ledger.holds.get(claim.owner)
            run.is_singled_out = run.is_proven = False
            run.started_at = now - (time.time() - hold.since) if hold else -math.inf
            claim.size_bytes = hold.size_bytes if hold else 0
        self._takings.runs[name], self._claims[name] = run, claim
        log.info("GPU Scaler: %s %s", printable(name), "is running" if name in self._were_running else "has started")

    async def _end(self, name: str, executor: Executor) -> None:
        run, station = self._takings.end(name, now := time.monotonic()), self._station
        del self._programs[name]
        await self._claims.pop(name).keep_at(0, 0, executor)
        await station.runtime.store.update(_GAMES_KEY, Games, lambda games: run.teach(games, name.lower(), now))
        await station.backend.write()
        took = f", and took {format_size(run.peak_bytes)}" if run.is_singled_out else ""
        log.info("GPU Scaler: %s has ended%s", printable(name), took)

    async def _size_for(self, name: str, view: MachineView) -> int:
        run, now = self._takings.runs[name], time.monotonic()
        if _is_under_run(view, time.time() - (now - run.began_at)):
            return 0
        size_bytes = run.expected_bytes(now)
        if cards := view.observation.reading:
            # A size counts what is free on all cards together, and the game may use any one of them.
            has_room_to_spare = len(cards) == 1 and cards[0].total_bytes > MOST_GAME_BYTES
            return WHOLE_CARD_BYTES if size_bytes == run.most_bytes and not has_room_to_spare else size_bytes
        if self._has_read_a_card:
            # The reading has failed for once, or was not needed.
            return size_bytes
        run.is_singled_out = False
        draws = run.is_starting(now) or await asyncio.to_thread(_seems_to_draw, name, self._families[name])
        return WHOLE_CARD_BYTES if draws else 0


def _in_words(size_bytes: int) -> str:
    return "the GPU" if size_bytes == WHOLE_CARD_BYTES else format_size(size_bytes) if size_bytes else "what is free"


def _seems_to_draw(name: str, family: Family) -> bool:
    is_a_server = any(_SERVER_NAME.search(each) for each in (name, *family.own_programs))
    return not is_a_server and ram_bytes_of(family) >= _DRAWING_RAM_BYTES


def _is_under_run(view: MachineView, began_at: float) -> bool:
    """`gpu-scaler run` claims memory just before it starts a game, and two claims would add up."""
    orders = holds_of(view.ledger, HoldKind.ORDER).items()
    return any(owner.startswith("run ") and 0 <= began_at - hold.since < _LAUNCH_SECONDS for owner, hold in orders)
