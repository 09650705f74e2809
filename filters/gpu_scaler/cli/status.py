"""gpu-scaler status: what is seen from here, and what Open WebUI sees."""

import asyncio
import json
import time
from typing import Any

from gpu_scaler.cli.checks import Deployment, Finding, Servers, StatusAsJson, findings_in, report_from_here
from gpu_scaler.cli.display import plain_console
from gpu_scaler.cli.login import admin_login
from gpu_scaler.cli.making_room import Orders
from gpu_scaler.cli.serving import LocalServe
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.history import HOUR_SECONDS
from gpu_scaler.faults import log, recent_faults
from gpu_scaler.page.report import ServerReport
from gpu_scaler.page.text import CHAT_START, printable, report_lines, report_text, server_as_json, why_text
from gpu_scaler.serve.files import keep_failure, kept_failures
from gpu_scaler.serve.settings import with_settings_for_valves
from gpu_scaler.service.protocol import OWN_PATH
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.service.status import report_on
from gpu_scaler.store import MemoryBackend
from vram_estimator.units import InputError

_WATCH_SECONDS = 2


def _from_here(reports: list[ServerReport]) -> str:
    faults = [fault.text for fault in recent_faults.values() if fault.text.startswith("no reading")]
    lines = [line for report in reports for line in report_lines(report, time.time())]
    return "\n".join(lines + ([] if all(report.cards for report in reports) else faults))


def _print(shown: str | dict[str, Any], clears: bool) -> None:
    """With what went wrong in commands on this machine whose output nobody saw."""
    if isinstance(shown, dict):
        return print(json.dumps(shown | {"failures": kept_failures()}), flush=True)
    if clears:
        plain_console().clear()
    print(shown, *map(printable, kept_failures()), sep="\n", flush=True)


def _asked_for_text(orders: Orders, words: str) -> str:
    """Without the marks that make it a block in a chat."""
    lines = orders.ask(words).removeprefix(CHAT_START).rstrip("`\n").splitlines()
    return "\n".join(map(printable, lines))


def last_decisions(source: Orders | LocalServe, machine: str | None) -> str:
    if isinstance(source, LocalServe):
        return with_settings_for_valves(why_text(source.report(0)))
    return _asked_for_text(source, f"why --on {machine}" if machine else "why")


def _as_text(reports: list[ServerReport], orders: Orders | None, flags: str) -> str:
    if not orders:
        return _from_here(reports)
    try:
        theirs = _asked_for_text(orders, f"status{flags}")
    except InputError as error:
        theirs = f"Not known: {error}"
    return "\n".join([_from_here(reports), "", "As Open WebUI sees it", *map(printable, theirs.splitlines())])


def _as_json(reports: list[ServerReport], orders: Orders | None, flags: str) -> dict[str, Any]:
    found: dict[str, Any] = {"servers": [server_as_json(report) for report in reports], "open_webui": None, "error": ""}
    try:
        return found | {"open_webui": orders.status(dict[str, Any], flags) if orders else None}
    except InputError as error:
        return found | {"error": str(error)}


def findings_of_the_status(deployment: Deployment) -> tuple[list[Finding], str]:
    """For `doctor`, with a sentence on whose view that is. What can be seen from here says little of a container."""
    viewpoint = "Ollama and the GPU were looked at from here."
    if deployment.url and not deployment.is_from_here:
        try:
            status = Orders(deployment.url, admin_login()).status(StatusAsJson)
        except InputError as error:
            viewpoint += f" A name from inside Docker does not work here. Open WebUI's own view is not known: {error}."
        else:
            return list(status.findings()), "That is how Open WebUI sees Ollama and the GPU."
    elif not deployment.is_from_here and (serve := LocalServe.find()):
        return findings_in(serve.report(0)), f"That is how gpu-scaler serve at {serve.url} sees Ollama and the GPU."
    found = findings_in(asyncio.run(report_from_here(deployment)))
    words = str if deployment.url else with_settings_for_valves
    return [Finding(each.level, words(each.text), words(each.remedy)) for each in found], viewpoint


def show_status_of_serve(serve: LocalServe, since_seconds: float | None, watches: bool, as_json: bool) -> bool:
    """Whether its Ollama does not answer."""
    # A second copy may have failed to start beside it.
    keep_failure("serve", "")
    while True:
        report = serve.report(since_seconds or (0 if as_json else HOUR_SECONDS))
        if as_json:
            servers = [server_as_json(server) for server in report.servers]
            _print({"servers": servers, "open_webui": None, "error": "", "serve": serve.url}, watches)
        else:
            text = report_text(report, since_seconds is not None)
            _print(f"{text}\nThe status page is {serve.url}{OWN_PATH}", watches)
        if not watches:
            return any(server.error for server in report.servers)
        time.sleep(_WATCH_SECONDS)


async def show_status(
    valves: AdminValves,
    servers: Servers,
    orders: Orders | None,
    since_seconds: float | None,
    watches: bool,
    as_json: bool,
) -> bool:
    """Whether a server does not answer."""
    log.disabled, runtime = True, await Runtime.start(MemoryBackend())
    flags = f" --since {since_seconds:.0f}s" if since_seconds else ""
    async with runtime.http:
        while True:
            surveys = (report_on(runtime.server(valves, *item), valves) for item in servers.items())
            reports = await asyncio.gather(*surveys)
            _print(await asyncio.to_thread(_as_json if as_json else _as_text, reports, orders, flags), watches)
            if not watches:
                return any(report.error for report in reports)
            await asyncio.sleep(_WATCH_SECONDS)
