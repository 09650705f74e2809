"""gpu-scaler doctor --load: one real load, as the sensor, /api/ps and the estimate each have it.

The report is meant for a public bug report, so it names no address, no path, no card's UUID and no model.
"""

import asyncio
import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version

from gpu_scaler.addresses import is_on_windows
from gpu_scaler.cli.checks import Servers
from gpu_scaler.core.errors import UpstreamError, classify
from gpu_scaler.core.memory.cards import Card, Memory, Reading
from gpu_scaler.core.memory.model import Resident, Sizing
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.calibration import recognise
from gpu_scaler.faults import log
from gpu_scaler.ollama.wire import ModelList
from gpu_scaler.page.text import printable
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.machine import Server
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.service.status import report_on
from gpu_scaler.store import MemoryBackend
from vram_estimator.listing import USUAL_OVERHEAD_BYTES
from vram_estimator.units import MIB, InputError, format_size

_LOAD_SECONDS, _UNLOAD_SECONDS, _SETTLING_SECONDS = 600, 15, 1
_AGREEING_PERCENT = 10


@dataclass(frozen=True)
class _Trial:
    sizing: Sizing
    listed: Resident
    before: Reading
    # None with no sensor, or where the sensor's change is not this load's alone.
    taken_bytes: int | None


async def _smallest_model(server: Server, valves: AdminValves) -> Executor:
    rows = (await server.client.ask_for(ModelList, "/api/tags")).models or ()
    for row in sorted(rows, key=lambda row: row.size or 0):
        await (executor := Executor.for_the_cards("", valves, server, row.key)).look()
        if executor.observation.model.description.profile:
            return executor
    raise InputError("Ollama has no model whose header can be read. Pull a small one, such as qwen3:0.6b")


async def _cards(executor: Executor) -> Reading:
    await asyncio.sleep(_SETTLING_SECONDS)
    await executor.look()
    return (await report_on(executor.server, executor.request.valves)).cards


def _others(executor: Executor) -> set[str]:
    rows = (row for rows in executor.observation.listings.values() for row in rows)
    return {row.name for row in rows if row is not executor.resident}


async def _try_a_load(executor: Executor) -> _Trial:
    client, name = executor.server.client, executor.request.model
    if executor.resident and not await client.unload(executor.resident.name, _UNLOAD_SECONDS):
        raise InputError("the smallest model is answering somebody. Try again when it is idle")
    before, others = await _cards(executor), _others(executor)
    await client.load(name, {}, "1m", executor.observation.model.embeds)
    after, view = await _cards(executor), await executor.view()
    await client.unload(name, _UNLOAD_SECONDS)
    listed = view.resident
    if not (listed and (sizing := view.sizing(view.asked_options | {"num_ctx": listed.context}))):
        raise InputError("Ollama did not list the model that it had just loaded. Try again when it is idle")
    is_telling = before and after and others == _others(executor) and not any(card.is_overflowing for card in after)
    taken_bytes = sum(card.free_bytes for card in before) - sum(card.free_bytes for card in after)
    return _Trial(sizing, listed, before, taken_bytes if is_telling else None)


def _card_in_words(card: Card) -> str:
    sizes = f"{format_size(card.total_bytes)}, {format_size(card.free_bytes)} free before the load"
    traits = ["spills when full" if card.spills else "fails when full"]
    traits += ["hides other programs"] if card.hides_other_programs else ["is the RAM"] if card.is_the_ram else []
    return ", ".join([card.name, sizes, *traits])


def _rows(trial: _Trial) -> Iterator[tuple[str, str]]:
    sizing, listed, taken_bytes = trial.sizing, trial.listed, trial.taken_bytes
    profile, layers = sizing.pricing.profile, recognise(sizing.pricing, listed).layers
    estimated_bytes, expected_bytes = sizing.pricing.estimate(layers).gpu_bytes, sizing.scheduler.reported(layers)[1]
    expected_layers = f", and {sizing.own_fit(Memory.of(trial.before))} were expected" if trial.before else ""
    yield from (("Card", _card_in_words(card)) for card in trial.before)
    yield "Model", f"{profile.architecture[:30]}, {format_size(profile.file_bytes)}, context {sizing.context}"
    yield "Layers", f"{layers} of {sizing.total_layers} are on the GPU{expected_layers}"
    yield "Estimate", f"{estimated_bytes // MIB} MiB, without the driver's context"
    yield "/api/ps", f"{listed.vram_bytes // MIB} MiB, and {expected_bytes // MIB} MiB were expected there"
    slack_bytes = estimated_bytes * _AGREEING_PERCENT // 100
    agrees = abs(listed.vram_bytes - expected_bytes) <= slack_bytes
    if taken_bytes is None:
        yield "Sensor", "unknown, since the card was full or another model came or went" if trial.before else "none"
    else:
        rest_bytes = taken_bytes - estimated_bytes
        yield "Sensor", f"{taken_bytes // MIB} MiB, which leaves {rest_bytes // MIB} MiB for the driver's context"
        agrees &= -slack_bytes <= rest_bytes <= slack_bytes + USUAL_OVERHEAD_BYTES * len(trial.before)
    if not layers:
        yield "Result", "nothing was loaded onto the GPU, so there is nothing to compare"
    else:
        yield "Result", "they agree" if agrees else "they differ. If the card was otherwise still, please report this"


async def _report_on_a_load(server: Server, valves: AdminValves) -> str:
    try:
        ollama, executor = await server.client.version(), await _smallest_model(server, valves)
    except UpstreamError as error:
        raise InputError(f"Ollama at {server.key} does not answer: {error}") from None
    try:
        rows = list(_rows(await _try_a_load(executor)))
    except UpstreamError as error:
        # Ollama's own words may name paths.
        rows = [("Result", f"the load failed ({classify(str(error)).replace('_', ' ')}); see Ollama's log")]
    system = "WSL" if is_on_windows() and sys.platform != "win32" else platform.system()
    versions = f"GPU Scaler {version('gpu-scaler')} on {system} ({platform.machine()}), Ollama {ollama[:20]}"
    return "\n".join(map(printable, [versions, *(f"{name:9} {text}" for name, text in rows)]))


async def check_a_load(valves: AdminValves, servers: Servers) -> str:
    if not servers:
        raise InputError("no Ollama is connected. Give its address with --ollama")
    log.disabled, runtime = True, await Runtime.start(MemoryBackend(), load_seconds=_LOAD_SECONDS)
    async with runtime.http:
        return "\n\n".join([await _report_on_a_load(runtime.server(valves, *each), valves) for each in servers.items()])
