"""gpu-scaler doctor --load: on the real card, what the project has only simulated.

The report is meant for a public bug report, so it names no address, no path, no card's UUID and no model.
"""

import asyncio
import math
import platform
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version

from gpu_scaler.addresses import is_on_windows
from gpu_scaler.cli.checks import Deployment
from gpu_scaler.core.errors import UpstreamError, classify
from gpu_scaler.core.memory.cards import Card, Memory, Reading
from gpu_scaler.core.memory.model import Resident, Sizing
from gpu_scaler.core.planner.costs import speeds_of, traffic_under
from gpu_scaler.core.queue.clients import Caller
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.calibration import recognise
from gpu_scaler.core.state.ledger import ServerState
from gpu_scaler.faults import log
from gpu_scaler.ollama.routes import CHAT, Attempt
from gpu_scaler.ollama.wire import ModelList, ReplyLine
from gpu_scaler.page.text import printable
from gpu_scaler.serve.settings import read_settings, valves_from
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.machine import Server
from gpu_scaler.service.placer import Origin
from gpu_scaler.service.reply import Reply
from gpu_scaler.service.retry import streamed_reply
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.service.status import report_on
from gpu_scaler.store import MemoryBackend
from vram_estimator.listing import USUAL_OVERHEAD_BYTES
from vram_estimator.units import MIB, InputError, format_size

_LOAD_SECONDS, _UNLOAD_SECONDS, _SETTLING_SECONDS, _LOOK_SECONDS = 600, 15, 1, 0.05
_AGREEING_PERCENT = 10
_REPLY = {"num_predict": 64, "temperature": 0}
# A thought would begin again instead of going on.
_CHAT = {"messages": [{"role": "user", "content": "Tell me a long story about a fox."}], "think": False}
_LINES_BEFORE_YIELDING = 4
# Raises unless the models with these names may be unloaded.
Confirm = Callable[[list[str]], None]


@dataclass(frozen=True)
class _Trial:
    """One load."""

    sizing: Sizing
    # None for Ollama's own fit.
    num_gpu: int | None
    listed: Resident
    before: Reading
    # None with no sensor, or where the sensor's change is not this load's alone.
    taken_bytes: int | None
    # None for a model that writes nothing.
    tokens_per_second: float | None
    # From the order to unload until the memory was back. None if it never was.
    freeing_seconds: float | None

    @property
    def layers(self) -> int:
        return recognise(self.sizing.pricing, self.listed).layers if self.num_gpu is None else self.num_gpu

    @property
    def estimated_bytes(self) -> int:
        return self.sizing.pricing.estimate(self.layers).gpu_bytes

    @property
    def expected_in_the_list(self) -> int:
        return self.sizing.scheduler.reported(self.layers)[1]

    @property
    def agrees(self) -> bool:
        slack_bytes = self.estimated_bytes * _AGREEING_PERCENT // 100
        rest_bytes = 0 if self.taken_bytes is None else self.taken_bytes - self.estimated_bytes
        is_read_so = -slack_bytes <= rest_bytes <= slack_bytes + USUAL_OVERHEAD_BYTES * len(self.before)
        return is_read_so and abs(self.listed.vram_bytes - self.expected_in_the_list) <= slack_bytes


async def _smallest_model(server: Server, valves: AdminValves) -> Executor:
    """One that writes, if there is any."""
    rows, embedders = (await server.client.ask_for(ModelList, "/api/tags")).models or (), []
    for row in sorted(rows, key=lambda row: row.size or 0):
        await (executor := Executor.for_the_cards("", valves, server, row.key)).look()
        if executor.observation.model.description.profile:
            if not executor.observation.model.embeds:
                return executor
            embedders.append(executor)
    if not embedders:
        raise InputError("Ollama has no model whose header can be read. Pull a small one, such as qwen3:0.6b")
    return embedders[0]


async def _cards(executor: Executor, after_seconds: float = _SETTLING_SECONDS) -> Reading:
    await asyncio.sleep(after_seconds)
    await executor.look()
    return (await report_on(executor.server, executor.request.valves)).cards


def _free_bytes(cards: Reading) -> int:
    return sum(card.free_bytes for card in cards)


async def _unload(executor: Executor, name: str) -> None:
    if not await executor.server.client.unload(name, _UNLOAD_SECONDS):
        raise InputError("a model is answering somebody. Try again when Ollama is idle")


async def _reply(executor: Executor, options: Mapping[str, int]) -> ReplyLine:
    body = {"model": executor.request.model, **_CHAT, "options": {**_REPLY, **options}, "stream": False}
    return await executor.server.client.ask_for(ReplyLine, CHAT.path, body, _LOAD_SECONDS)


async def _seconds_to_free(executor: Executor, free_bytes: int) -> float | None:
    started = time.monotonic()
    await _unload(executor, executor.request.model)
    while (seconds := time.monotonic() - started) < _UNLOAD_SECONDS:
        if _free_bytes(await _cards(executor, 0)) >= free_bytes:
            return seconds
        await asyncio.sleep(_LOOK_SECONDS)
    return None


async def _try_a_load(executor: Executor, num_gpu: int | None) -> _Trial:
    options, embeds = {} if num_gpu is None else {"num_gpu": num_gpu}, executor.observation.model.embeds
    before = await _cards(executor)
    await executor.server.client.load(executor.request.model, options, "1m", embeds)
    after, view = await _cards(executor), await executor.view()
    listed = view.resident
    if not (listed and (sizing := view.sizing(view.asked_options | {"num_ctx": listed.context}))):
        raise InputError("Ollama did not list the model that it had just loaded. Try again when it is idle")
    said = ReplyLine() if embeds else await _reply(executor, options)
    speed = said.eval_count / said.eval_duration * 1e9 if said.eval_count and said.eval_duration else None
    is_telling = before and after and len(view.residents) == 1 and not any(card.is_overflowing for card in after)
    taken_bytes = _free_bytes(before) - _free_bytes(after) if is_telling else None
    nearly_all_bytes = _free_bytes(after) + taken_bytes * 9 // 10 if taken_bytes else 0
    return _Trial(
        sizing, num_gpu, listed, before, taken_bytes, speed, await _seconds_to_free(executor, nearly_all_bytes)
    )


async def _try_yielding(runtime: Runtime, executor: Executor) -> str:
    """The reply is stopped as it is for a game, and goes on as it would after that."""
    server, valves, sent_at = executor.server, executor.request.valves, []
    if executor.observation.model.embeds:
        return "not tried, since no model writes"
    if server.client.identity.is_serve:
        return "not tried, since this is gpu-scaler serve. Give Ollama's own address with --ollama"

    def send(attempt: Attempt) -> AsyncGenerator[bytes, None]:
        sent_at.append(time.monotonic())
        return server.client.lines(attempt.route.path, attempt.payload)

    payload = {"model": executor.request.model, **_CHAT, "options": _REPLY}
    origin = Origin(conversation="doctor", caller=Caller("doctor"), request_id="doctor")
    job, reply, pieces, resumed_at = runtime.job(valves, server, payload, origin), Reply(), [], None
    stopped_at = math.inf
    await job.begin()
    async for line in streamed_reply(job, CHAT, send, reply):
        pieces.append(ReplyLine.model_validate_json(line).text)
        if len(pieces) == _LINES_BEFORE_YIELDING:
            server.machine.queue.make_way({origin.request_id}, None)
            stopped_at = time.monotonic()
        elif sent_at[-1] > stopped_at:
            resumed_at = resumed_at or time.monotonic()
    await _unload(executor, executor.request.model)
    if not any(pieces[:_LINES_BEFORE_YIELDING]):
        return "not tried, since this model begins by thinking"
    if not (resumed_at and reply.last_line):
        return "the reply did not go on" if not reply.last_line else "the reply ended before it could be stopped"
    unbroken = await _reply(executor, {})
    await _unload(executor, executor.request.model)
    words = "the same words as" if "".join(pieces) == unbroken.text else "other words than"
    return f"the reply went on after {resumed_at - stopped_at:.1f} s, and has {words} one that was not stopped"


def _card_in_words(card: Card) -> str:
    sizes = f"{format_size(card.total_bytes)}, {format_size(card.free_bytes)} free before the load"
    traits = ["spills when full" if card.spills else "fails when full"]
    traits += ["hides other programs"] if card.hides_other_programs else ["is the RAM"] if card.is_the_ram else []
    return ", ".join([card.name, sizes, *traits])


def _about_a_trial(trial: _Trial) -> Iterator[tuple[str, str]]:
    sizing, taken_bytes, estimated_bytes = trial.sizing, trial.taken_bytes, trial.estimated_bytes
    is_predicted = trial.before and trial.num_gpu is None
    expected = f", and {sizing.own_fit(Memory.of(trial.before))} were expected" if is_predicted else ""
    yield "Layers", f"{trial.layers} of {sizing.total_layers} are on the GPU{expected}"
    yield "  Estimate", f"{estimated_bytes // MIB} MiB, without the driver's context"
    yield (
        "  /api/ps",
        f"{trial.listed.vram_bytes // MIB} MiB, and {trial.expected_in_the_list // MIB} were expected",
    )
    if taken_bytes is None:
        yield "  Sensor", "unknown, since the card was full or another model came" if trial.before else "none"
    else:
        rest_mib = (taken_bytes - estimated_bytes) // MIB
        yield "  Sensor", f"{taken_bytes // MIB} MiB, which leaves {rest_mib} MiB for the driver's context"
    if trial.tokens_per_second:
        traffic = traffic_under(sizing, trial.layers, trial.num_gpu, _REPLY["num_predict"])
        predicted = 1 / speeds_of(ServerState(), trial.before).token_seconds(traffic)
        yield "  Speed", f"{trial.tokens_per_second:.1f} tokens/s, and {predicted:.1f} were predicted"
    if trial.freeing_seconds is None:
        yield "  Unload", f"the memory was not back after {_UNLOAD_SECONDS} s"
    else:
        what = "the memory was back" if taken_bytes else "Ollama no longer listed it"
        yield "  Unload", f"{what} after {trial.freeing_seconds:.1f} s"


async def _rows(runtime: Runtime, executor: Executor) -> AsyncIterator[tuple[str, str]]:
    """Fewer layers than Ollama's own fit are sure to fit too."""
    trials = [first := await _try_a_load(executor, None)]
    for card in first.before:
        yield "Card", _card_in_words(card)
    profile = first.sizing.pricing.profile
    yield "Model", f"{profile.architecture[:30]}, {format_size(profile.file_bytes)}, context {first.sizing.context}"
    for num_gpu in [None, *sorted({first.layers * 2 // 3, first.layers // 3} - {0}, reverse=True)]:
        trials += [await _try_a_load(executor, num_gpu)] if num_gpu else []
        for row in _about_a_trial(trials[-1]):
            yield row
    yield "Yielding", await _try_yielding(runtime, executor)
    if not first.layers:
        yield "Result", "nothing was loaded onto the GPU, so there is nothing to compare"
    elif all(trial.agrees for trial in trials):
        yield "Result", "the sizes agree"
    else:
        yield "Result", "the sizes differ. If the card was otherwise still, please report this"


async def _report_on(runtime: Runtime, server: Server, valves: AdminValves, confirm: Confirm) -> str:
    try:
        ollama, executor = await server.client.version(), await _smallest_model(server, valves)
    except UpstreamError as error:
        raise InputError(f"Ollama at {server.key} does not answer: {error}") from None
    if loaded := [row.name for row in executor.observation.listings.get(server.key, ())]:
        confirm(loaded)
    rows: list[tuple[str, str]] = []
    try:
        for name in loaded:
            await _unload(executor, name)
        async for row in _rows(runtime, executor):
            rows.append(row)
    except UpstreamError as error:
        # Ollama's own words may name paths.
        rows.append(("Result", f"the next step failed ({classify(str(error)).replace('_', ' ')}); see Ollama's log"))
    system = "WSL" if is_on_windows() and sys.platform != "win32" else platform.system()
    versions = f"GPU Scaler {version('gpu-scaler')} on {system} ({platform.machine()}), Ollama {ollama[:20]}"
    return "\n".join(map(printable, [versions, *(f"{name:11} {text}" for name, text in rows)]))


async def check_a_load(deployment: Deployment, confirm: Confirm) -> str:
    valves, servers = deployment.valves, deployment.servers
    if not (deployment.url or deployment.is_from_here):
        settings = read_settings()
        valves, servers = valves_from(dict(settings.valves)), {settings.ollama_url: {}}
    if not servers:
        raise InputError("no Ollama is connected. Give its address with --ollama")
    # A pin would be loaded beside the model that is measured.
    valves = valves.model_copy(update={"pinned_models": "", "observe_only": False})
    log.disabled, runtime = True, await Runtime.start(MemoryBackend(), load_seconds=_LOAD_SECONDS)
    async with runtime.http:
        each_server = (runtime.server(valves, *each) for each in servers.items())
        return "\n\n".join([await _report_on(runtime, server, valves, confirm) for server in each_server])
