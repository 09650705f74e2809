"""The NVML sensor and the watcher against real allocations. It needs an idle NVIDIA card of over 13 GiB, and fills it.

Ollama is the scripted one, whose runner is a process that holds real memory.
"""

import asyncio
import subprocess
import time
from contextlib import ExitStack
from statistics import median

from bench.tables import print_table
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.steps.commands import Order
from gpu_scaler.sensors.nvidia import NvidiaSensor
from gpu_scaler.sensors.nvml import Nvml
from gpu_scaler.service.orders import obey
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.store import MemoryBackend
from rig.card import GIB, MIB
from rig.programs import Game
from rig.real_memory import Program
from rig.scripted import LATER, ScriptedOllama
from rig.service import Service

CARD_BYTES, GAME_BYTES, COOLDOWN_SECONDS = 12 * GIB, 9 * GIB, 5
SENSOR = NvidiaSensor()


def _free():
    return SENSOR.read()[0].free_bytes


def _mib(size):
    return f"{size / MIB:.0f} MiB"


def _seconds_until(condition, limit_seconds=60):
    started = time.monotonic()
    while not condition():
        if time.monotonic() - started > limit_seconds:
            return float("inf")
        time.sleep(0.002)
    return time.monotonic() - started


def _sensor_row(api):
    nvml, idle = Nvml(), _free()
    nvml.start()
    with Program(api) as program:
        started, errors = _free(), []
        for size in (64 * MIB, 320 * MIB, GIB, 2 * GIB, 3 * GIB):
            assert program.hold(size)
            errors.append(abs(started - _free() - size))
        told = subprocess.check_output(["nvidia-smi", "--id=0", "--query-gpu=memory.free", "--format=csv,noheader"])
        free = f"{_mib(_free())}; {told.decode().strip()}; {_mib(program.free_bytes) if program.free_bytes else '-'}"
        size = nvml.processes(nvml.device(0)).get(program.pid)
        listed = "none" if size is None else _mib(size)
        taken, killed_at = idle - _free(), time.monotonic()
    _seconds_until(lambda: _free() > idle - 16 * MIB)
    back = f"{time.monotonic() - killed_at:.2f} s"
    return api, _mib(idle - started), _mib(max(errors)), free, _mib(taken), listed, back


def _sensor():
    card, times = SENSOR.read()[0], []
    for _ in range(500):
        started = time.perf_counter()
        SENSOR.read()
        times.append(time.perf_counter() - started)
    print(
        f"{card.name}: {_mib(card.free_bytes)} of {_mib(card.total_bytes)} free, read in {median(times) * 1e3:.3f} ms"
    )
    head = ("Program", "Its context", "Largest error", "Free: sensor; nvidia-smi; CUDA", "Taken", "Listed", "Back in")
    print_table(head, map(_sensor_row, ("cuda", "opengl")))


class _LastOfTheCard:
    """What the scripted Ollama needs of a card."""

    def __init__(self, context_bytes):
        self._figures = {"total": CARD_BYTES, "runtime": context_bytes, "scratch": 64 * MIB}
        self._runner, self.get = ExitStack(), self._figures.get

    @property
    def used(self):
        return CARD_BYTES - _free()

    def set(self, **held):
        self._runner.close()
        if size := sum(held.values()):
            assert self._runner.enter_context(Program()).hold(size - self._figures["runtime"])


class _RealGame(Program):
    grow_to = Game.grow_to

    def __init__(self):
        self.least_free = CARD_BYTES
        super().__init__()

    def hold(self, size):
        was_given = super().hold(size)
        self.least_free = min(self.least_free, self.free_bytes)
        return was_given


async def _game_row(card, name, size, per_second, shares=True, is_announced=False):
    valves = AdminValves(cooldown_seconds=COOLDOWN_SECONDS, share_gpu=shares)
    with ScriptedOllama(card, "qwen3-14b", LATER) as ollama:
        service = Service(ollama.url, valves)
        service.runtime = runtime = await Runtime.start(MemoryBackend(), host=service.host)
        assert (await service.ask()).whole
        whole = ollama.loaded.layers
        await asyncio.sleep(4)
        if is_announced:
            await obey(Order(True, "game", size + GIB, 600), valves, [service.server])
        with await asyncio.to_thread(_RealGame) as game:
            await asyncio.to_thread(game.grow_to, size, per_second) if per_second else game.hold(size)
            await asyncio.sleep(1)
            has_left = not ollama.runners
        if is_announced:
            await obey(Order(False, "game"), valves, [service.server])
        seconds = await asyncio.to_thread(_seconds_until, lambda: ollama.runners and ollama.loaded.layers == whole)
        await asyncio.sleep(2)
        loads = len(ollama.loads)
        assert (await service.ask()).whole
        runtime.stop()
        await runtime.http.aclose()
        back = f"{seconds:.1f} s" if has_left else "stayed"
        return name, _mib(game.held), game.refusals, _mib(game.least_free), back, len(ollama.loads) - loads


async def _watcher():
    idle = _free()
    with Program() as ballast:
        card = _LastOfTheCard(context_bytes=idle - _free())
        assert ballast.hold(_free() - CARD_BYTES)
        rows = [
            await _game_row(card, "256 MiB/s, watcher off", GAME_BYTES, 256 * MIB, shares=False),
            await _game_row(card, "256 MiB/s", GAME_BYTES, 256 * MIB),
            await _game_row(card, "1 GiB/s", GAME_BYTES, GIB),
            await _game_row(card, "At once", GAME_BYTES, 0),
            await _game_row(card, "At once, announced", GAME_BYTES, 0, is_announced=True),
            await _game_row(card, "A small program", 256 * MIB, 64 * MIB),
        ]
    print_table(("Game", "Got", "Refusals", "Least free", "Model back after", "Loads for the next message"), rows)


if __name__ == "__main__":
    _sensor()
    asyncio.run(_watcher())
