"""The status report, and the mistakes in the valves that only a look at the servers shows."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from gpu_scaler.core.cost import speeds_of
from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.history import summed_rates
from gpu_scaler.core.measure import running_placement
from gpu_scaler.core.model import Resident
from gpu_scaler.core.typed_values import LOCAL
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.faults import recent_faults
from gpu_scaler.page.report import LoadedModel, Problem, Report, ServerReport
from gpu_scaler.service.deferring import ROOM_SECONDS, ask_serve, share_settings
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.machine import Server
from gpu_scaler.service.protocol import REPORT, ReportWanted
from gpu_scaler.store import Store
from vram_estimator.settings import NEWEST_OLLAMA, parse_version
from vram_estimator.units import InputError


async def _models_on(server: Server) -> set[str] | None:
    try:
        return set(await server.client.digests())
    except UpstreamError:
        return None


async def missing_pins(valves: AdminValves, servers: Sequence[Server]) -> list[str]:
    listings = await asyncio.gather(*map(_models_on, servers)) if valves.pins else []
    # A server that does not answer may have any model.
    missing = [name for name in valves.pins if all(names is not None and name not in names for names in listings)]
    return [f"The valve 'Pinned models' names {name}, which no Ollama has. Correct it, or pull it" for name in missing]


async def _source_problems(valves: AdminValves, servers: Sequence[Server]) -> list[str]:
    by_key, problems = {server.key: server for server in servers}, []
    for key, source in valves.typed.sources.items():
        if not (server := by_key.get(key)):
            known = ", ".join(by_key) or "none"
            problems.append(f"The valve 'GPU sources' names {key}, which is not a connection. Those are: {known}")
        elif source.sensor == LOCAL and server.machine.sampler and not await server.machine.sampler.read():
            problems.append(
                f"The valve 'GPU sources' says local for {key}, but Open WebUI can read no GPU. "
                "Give it access to the GPU, or name an exporter"
            )
    return problems


def _unknown_preferences(valves: AdminValves, servers: Sequence[Server]) -> list[str]:
    known = [server.key for server in servers]
    return [
        f"The valve 'Preferred servers' names {key}, which is not a connection. Those are: {', '.join(known) or 'none'}"
        for key in valves.typed.unknown_preferences(known)
    ]


async def valve_problems(valves: AdminValves, servers: Sequence[Server]) -> list[str]:
    """All that is wrong with the valves, given the servers that Open WebUI is connected to."""
    unknown_servers = [*await _source_problems(valves, servers), *_unknown_preferences(valves, servers)]
    return [*valves.typed.problems, *unknown_servers, *await missing_pins(valves, servers)]


def what_is_switched_off(valves: AdminValves) -> list[Problem]:
    switches = (
        (valves.observe_only, "The filter only observes", "Turn off Observe only"),
        (
            not valves.intercept_requests,
            "Titles, API clients, documents and images are not covered",
            "Turn on Intercept requests",
        ),
        (not valves.share_gpu, "Models do not make way for games and images", "Turn on Share the GPU"),
        (not valves.max_retries, "Failed replies are not retried", "Raise Retries"),
    )
    return [Problem(text, f"{remedy} in the function's valves.") for is_off, text, remedy in switches if is_off]


async def _report_of_serve(server: Server, seconds: float) -> Report | None:
    """None for Ollama itself. The server in it has the address that it is known by here."""
    if not await server.client.is_serve():
        return None
    try:
        theirs = await ask_serve(server, REPORT, ReportWanted(seconds), Report, ROOM_SECONDS / 3)
    except UpstreamError as error:
        problem = Problem(f"gpu-scaler serve at {server.key} gives no report", error.failure.text[:300])
        return Report(0, 0, [ServerReport(server.key, error=problem.remedy)], "", weaknesses=[problem])
    faults = [(at, f"gpu-scaler serve at {server.key}: {text}") for at, text in theirs.faults]
    return replace(theirs, servers=[replace(each, url=server.key) for each in theirs.servers], faults=faults)


async def report_on(server: Server, valves: AdminValves) -> ServerReport:
    if theirs := await _report_of_serve(server, 0):
        return theirs.servers[0]
    state = (await server.machine.ledger(server)).servers[server.key]
    cards = (await server.machine.sampler.read(patient=True) if server.machine.sampler else None) or ()
    speeds = speeds_of(state, cards) if state.gpu_slowness or state.ram_slowness else None
    report = ServerReport(server.key, cards=cards, notes=state.notes, vram_bytes=server.vram_bytes, speeds=speeds)
    try:
        version, residents = await server.client.version(), await server.client.residents()
    except UpstreamError as error:
        return replace(report, error=str(error))
    return replace(report, version=version, models=[await _loaded_model(server, valves, row) for row in residents])


async def _loaded_model(server: Server, valves: AdminValves, row: Resident) -> LoadedModel:
    executor = Executor.for_the_cards("", valves, server, row.name)
    await executor.look()
    view = await executor.view()
    placement = await asyncio.to_thread(running_placement, view, row)
    sizing = view.sizing(placement.options)
    lists_only_its_draft = sizing and sizing.pricing.settings.draft_bytes
    return LoadedModel(
        name=row.name,
        layers=placement.layers_without_experts or placement.layers if placement.is_sized else None,
        total_layers=placement.total_layers if placement.is_sized else None,
        context=placement.context,
        vram_bytes=sizing.pricing.estimate(placement.layers).gpu_bytes
        if sizing and lists_only_its_draft
        else row.vram_bytes,
        pinned=not (view.resident or row).names.isdisjoint(valves.pins),
        experts_in_ram=placement.layers_without_experts > 0,
    )


NO_READING_REMEDY = (
    "Replies are still retried. To prevent crashes too, connect through gpu-scaler serve, or name an exporter in the "
    "GPU sources valve."
)


async def report_with_history(server: Server, valves: AdminValves, since: float) -> ServerReport:
    report = await report_on(server, valves)
    if not report.error:
        await server.machine.look(server)
    hours = await server.journal.since(since)
    return replace(
        report,
        snapshots=[snapshot for hour in hours for snapshot in hour.snapshots if snapshot.at >= since],
        entries=[entry for hour in hours for entry in hour.entries if entry.at >= since],
        rates=summed_rates(rate for hour in hours for rate in hour.rates),
    )


def _weakness_of(server: ServerReport) -> Problem | None:
    if server.error:
        return Problem(f"Ollama at {server.url} does not answer", "Start it, or correct its address under Connections.")
    return None if server.cards else Problem(f"There is no GPU reading for {server.url}", NO_READING_REMEDY)


def newer_than_measured(server: ServerReport) -> Problem | None:
    with suppress(InputError):
        if parse_version(server.version) > parse_version(NEWEST_OLLAMA):
            return Problem(
                f"Ollama {server.version} at {server.url} is newer than {NEWEST_OLLAMA}, the last that was measured, "
                "so estimates may be off",
                "Replies are still retried. Update GPU Scaler if there is a later version.",
            )
    return None


async def _part_of_the_report(server: Server, valves: AdminValves, seconds: float) -> Report:
    if await server.client.is_serve():
        await share_settings(server, valves)
    if theirs := await _report_of_serve(server, seconds):
        return theirs
    report = await report_with_history(server, valves, time.time() - seconds)
    return Report(
        0, 0, [report], "", weaknesses=list(filter(None, (_weakness_of(report), newer_than_measured(report))))
    )


async def full_report(servers: Sequence[Server], valves: AdminValves, store: Store, seconds: float) -> Report:
    since = time.time() - seconds
    parts = await asyncio.gather(*(_part_of_the_report(server, valves, seconds) for server in servers))
    return Report(
        at=time.time(),
        since=since,
        servers=[report for part in parts for report in part.servers],
        store=store.backend.name,
        valve_mistakes=await valve_problems(valves, servers),
        weaknesses=[*what_is_switched_off(valves), *(problem for part in parts for problem in part.weaknesses)],
        faults=[*recent_faults.values(), *(fault for part in parts for fault in part.faults)],
    )
