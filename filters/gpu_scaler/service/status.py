"""The status report: what is on the cards now, the history, and the findings."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gpu_scaler.background import giving_way
from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.planner.cost import speeds_of
from gpu_scaler.core.planner.explain import explanation_of, state_in_words
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.holds import BY_HAND, OF_A_PROGRAM, holds_of
from gpu_scaler.core.state.ledger import Cause, Placement
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.events import Reported
from gpu_scaler.core.steps.measure import running_placement
from gpu_scaler.core.steps.preempt import promise_in_words
from gpu_scaler.faults import failing_open, present_faults
from gpu_scaler.page.digest import Digest
from gpu_scaler.page.report import LoadedModel, Problem, Promise, Report, ServerReport
from gpu_scaler.page.text import ago
from gpu_scaler.service.deferring import ROOM_SECONDS, ask_serve, share_settings
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.findings import about_a_server, about_a_tenant, stays_slow, valve_problems, what_is_switched_off
from gpu_scaler.service.machine import Server
from gpu_scaler.service.protocol import MOST_DETAILS, REPORT, ReportWanted
from gpu_scaler.store import Store

_SETTINGS_OF_SERVE = "the function's valves, or else in serve.toml"
# Each server's part has at least this many snapshots.
_LEAST_DETAILS = 12


def _as_a_part(report: ServerReport, findings: Sequence[Problem]) -> Report:
    return Report(0, 0, [report], "", weaknesses=findings)


async def _report_of_serve(server: Server, wanted: ReportWanted) -> Report:
    """The server in it has the address that it is known by here."""
    try:
        theirs = await ask_serve(server, REPORT, wanted, Report, ROOM_SECONDS / 3)
    except UpstreamError as error:
        cause = error.failure.text[:300]
        remedy = "Start it." if error.failure.in_transit else f"{cause}."
        remedy = remedy if server.client.identity.speaks_our_protocol else "Update both it and the function."
        problem = Problem(f"gpu-scaler serve at {server.key} gives no report", remedy, True)
        return _as_a_part(ServerReport(server.key, error=cause), [problem])
    faults = [(at, f"gpu-scaler serve at {server.key}: {text}") for at, text in theirs.faults]
    reports, findings = (
        [replace(each, url=server.key, sensor="gpu-scaler serve") for each in theirs.servers],
        list(theirs.weaknesses),
    )
    findings += [Problem(text, f"Correct it in serve.toml on {server.key}.", True) for text in theirs.valve_mistakes]
    for each in theirs.servers:
        findings = [_as_known_here(finding, each.url, server.key) for finding in findings]
    return replace(theirs, servers=reports, weaknesses=findings, faults=faults)


def _as_known_here(finding: Problem, ollama_url: str, serve_url: str) -> Problem:
    """A `serve` words its findings by itself, and does not know the address under which it is connected."""
    text = finding.text.replace(f"Ollama at {ollama_url}", f"The Ollama behind {ollama_url}")
    return replace(finding, text=text.replace(ollama_url, serve_url))


async def report_on(server: Server, valves: AdminValves) -> ServerReport:
    """Without its history."""
    if await server.client.is_serve():
        return (await _report_of_serve(server, ReportWanted())).servers[0]
    return (await _as_it_is_now(server, valves))[0]


async def _as_it_is_now(server: Server, valves: AdminValves) -> tuple[ServerReport, list[Problem]]:
    """With a finding for each model that is slow."""
    ledger = (await Executor.for_the_cards("", valves, server).view()).ledger
    state = ledger.servers[server.key]
    cards = (await server.machine.sampler.read(patient=True) if server.machine.sampler else None) or ()
    report = ServerReport(
        server.key,
        cards=cards,
        sensor=str(server.machine.source),
        notes=state.notes,
        vram_bytes=server.vram_bytes,
        speeds=speeds_of(state, cards) if state.gpu_slowness or state.ram_slowness else None,
        promises=[
            Promise(promise_in_words(hold), hold.until if owner == BY_HAND else None)
            for owner, hold in holds_of(ledger, *OF_A_PROGRAM).items()
            if hold.size_bytes
        ],
    )
    try:
        version, residents = await server.client.version(), await server.machine.residents(server, is_awaited=True)
    except UpstreamError as error:
        return replace(report, error=str(error)), []
    models, findings = [], []
    for row in residents:
        await (executor := Executor.for_the_cards("", valves, server, row.name)).look()
        view = await executor.view()
        placement = await asyncio.to_thread(running_placement, view, row)
        models.append(_loaded_model(view, row, placement))
        with failing_open("cannot tell why a model is slow"):
            findings += await asyncio.to_thread(_why_it_is_slow, view, placement)
    return replace(report, version=version, models=models), findings


def _loaded_model(view: ModelView, row: Resident, placement: Placement) -> LoadedModel:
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
        pinned=not (view.resident or row).names.isdisjoint(view.valves.pins),
        experts_in_ram=placement.layers_without_experts > 0,
    )


def _why_it_is_slow(view: ModelView, placement: Placement) -> list[Problem]:
    """In the words of its status line. Nothing is known of why another client's load is as it is."""
    model, url = view.request.model, view.request.server
    if not placement.is_partial or placement.cause is Cause.USER or view.state.is_only_a_helper:
        return []
    if not (view.observation.reading or view.observation.vram_bytes or placement.is_lowered):
        return [stays_slow(model, url)]
    if not (view.running and (explanation := explanation_of(view, placement)).slowness):
        return []
    remedy = "".join(f"{sentence}. " for sentence in (explanation.remedy, explanation.details) if sentence).strip()
    return [Problem(f"{model} on {url} is slow. {state_in_words(placement, explanation)}", remedy)]


async def _part_of_the_report(server: Server, valves: AdminValves, wanted: ReportWanted, is_serve: bool) -> Report:
    if await server.client.is_serve():
        await share_settings(server, valves)
        return await _report_of_serve(server, wanted)
    report, slow = await _as_it_is_now(server, valves)
    executor = Executor.for_the_cards("", valves, server)
    if not report.error:
        await executor.look()
    await executor.play(Reported(executor.request))
    now, state = time.time(), (await executor.view()).server
    findings = [*about_a_server(report, server, state, now, is_serve), *slow]
    digest = Digest(now - wanted.seconds, now, wanted.most)
    if not await server.journal.read(now - wanted.seconds, digest.add):
        text = f"Part of the history of {server.key} could not be read, so the picture and the counts lack it"
        findings.append(Problem(text, f"Ask again. If that stays, check {server.machine.store.backend.name}."))
    return _as_a_part(await giving_way(partial(digest.fill_in, report)), findings)


async def full_report(
    servers: Sequence[Server],
    valves: AdminValves,
    store: Store,
    seconds: float,
    most: int = MOST_DETAILS,
    shown: Sequence[Server] | None = None,
    is_serve: bool = False,
) -> Report:
    """The servers that are `shown`, or all, share `most` snapshots and entries. `is_serve` if this runs in that."""
    started_at, shown = time.time(), servers if shown is None else shown
    wanted = ReportWanted(seconds, max(_LEAST_DETAILS, most // max(1, len(shown))))
    parts = await asyncio.gather(*(_part_of_the_report(server, valves, wanted, is_serve) for server in shown))
    reports = [report for part in parts for report in part.servers]
    settings = _SETTINGS_OF_SERVE if is_serve else Report.settings
    tenants = await servers[0].machine.tenants.everywhere(valves) if servers and len(shown) == len(servers) else []
    about_tenants = await asyncio.gather(*(about_a_tenant(tenant, reports) for tenant in tenants))
    mistakes, faults, now = await valve_problems(valves, servers), present_faults(started_at), time.time()
    findings = [
        *([] if servers else [Problem("No Ollama is connected", "Add one in Admin Settings > Connections.", True)]),
        *what_is_switched_off(valves, settings),
        *(problem for found in (*(part.weaknesses for part in parts), *about_tenants) for problem in found),
        *(Problem(f"A fault, {ago(now - each.at)}: {each.text}", each.remedy) for each in faults if each.remedy),
    ]
    every_fault = [*((each.at, each.text) for each in faults), *(fault for part in parts for fault in part.faults)]
    return Report(now, started_at - seconds, reports, store.backend.name, mistakes, findings, every_fault, settings)
