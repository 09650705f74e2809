"""The status report: what is on the cards now, the history, and the findings."""

import asyncio
import time
from collections.abc import Sequence

from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.faults import present_faults
from gpu_scaler.page.report import Problem, Report, ServerReport
from gpu_scaler.page.text import ago
from gpu_scaler.service.controller import controller_of
from gpu_scaler.service.findings import about_a_tenant, valve_problems, way_past_serve, what_is_switched_off
from gpu_scaler.service.machine import Server
from gpu_scaler.service.protocol import MOST_DETAILS, ReportWanted
from gpu_scaler.store import Store

# Each server's part has at least this many snapshots.
_LEAST_DETAILS = 12


async def report_on(server: Server, valves: AdminValves) -> ServerReport:
    """Without its history."""
    return (await (await controller_of(server, valves)).report(ReportWanted())).servers[0]


async def full_report(
    servers: Sequence[Server],
    valves: AdminValves,
    store: Store,
    seconds: float,
    most: int = MOST_DETAILS,
    shown: Sequence[Server] | None = None,
    is_serve: bool = False,
    known_as: str = "",
) -> Report:
    """The servers that are `shown`, or all, share `most` snapshots and entries. `is_serve` if this runs in that."""
    started_at, shown = time.time(), servers if shown is None else shown
    wanted = ReportWanted(seconds, max(_LEAST_DETAILS, most // max(1, len(shown))), known_as)
    controllers = await asyncio.gather(*(controller_of(server, valves, runs_in_serve=is_serve) for server in shown))
    await asyncio.gather(*(controller.take_valves() for controller in controllers))
    parts = await asyncio.gather(*(controller.report(wanted) for controller in controllers))
    reports = [report for part in parts for report in part.servers]
    about_servers = [way_past_serve(part.servers[0], reports) or part.weaknesses for part in parts]
    tenants = await servers[0].machine.tenants.everywhere(valves) if servers and len(shown) == len(servers) else []
    about_tenants = await asyncio.gather(*(about_a_tenant(tenant, reports) for tenant in tenants))
    mistakes, faults, now = await valve_problems(valves, servers), present_faults(started_at), time.time()
    findings = [
        *([] if servers else [Problem("No Ollama is connected", "Add one in Admin Settings > Connections.", True)]),
        *what_is_switched_off(valves),
        *(problem for found in (*about_servers, *about_tenants) for problem in found),
        *(Problem(f"A fault, {ago(now - each.at)}: {each.text}", each.remedy) for each in faults if each.remedy),
    ]
    every_fault = [*((each.at, each.text) for each in faults), *(fault for part in parts for fault in part.faults)]
    return Report(now, started_at - seconds, reports, store.backend.name, mistakes, findings, every_fault)
