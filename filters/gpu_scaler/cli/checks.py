"""gpu-scaler doctor."""

import ast
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field

from gpu_scaler.addresses import source_for
from gpu_scaler.answers import Several
from gpu_scaler.cli.webui import FUNCTION_FILE, WebUI
from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.names import server_key
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.faults import log, recent_faults
from gpu_scaler.ollama.routes import ROUTES
from gpu_scaler.service.machine import Server
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.service.status import NO_READING_REMEDY, newer_than_measured, report_on, what_is_switched_off
from gpu_scaler.store import MemoryBackend
from vram_estimator.settings import parse_version
from vram_estimator.units import format_size

OLDEST_WEBUI = (0, 6, 43)
# Ollama's address -> headers for it
Servers = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "problem"]
    text: str
    remedy: str = ""


def _is_the_same_program(pasted: str, ours: str) -> bool:
    """Open WebUI's editor reformats what is pasted into it, docstrings included."""

    def outline(source: str) -> list[str]:
        return ast.dump(ast.parse(source)).replace("\\n", " ").split()

    try:
        return "".join(outline(pasted)) == "".join(outline(ours))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def function_findings(row: Mapping[str, Any] | None, url: str) -> Iterator[Finding]:
    install = f"Run: gpu-scaler install {url}"
    if not row:
        yield Finding("problem", "The function is not installed", install)
    elif not row["is_active"]:
        yield Finding("problem", "The function is switched off", install)
    elif not row["is_global"]:
        yield Finding("warning", "The function runs only for models that it is attached to", install)
    else:
        yield Finding("ok", "The function is on for all models")
    if row and not _is_the_same_program(row["content"], FUNCTION_FILE.read_text(encoding="utf-8")):
        yield Finding("warning", "The installed function differs from the one that came with this command", install)


class _Connection(BaseModel):
    enable: bool = True
    key: str | None = None


class _OllamaSettings(BaseModel):
    is_on: bool | None = Field(alias="ENABLE_OLLAMA_API")
    urls: Several[str] = Field(alias="OLLAMA_BASE_URLS")
    connections: dict[str, _Connection] = Field(alias="OLLAMA_API_CONFIGS")


def _connections(webui: WebUI) -> Servers:
    settings, servers = webui.get("/ollama/config", _OllamaSettings), {}
    for index, url in enumerate(settings.urls if settings.is_on else ()):
        own = settings.connections.get(str(index)) or settings.connections.get(url) or _Connection()
        if own.enable:
            servers[url] = {"Authorization": f"Bearer {own.key}"} if own.key else {}
    return servers


def check_webui(webui: WebUI) -> tuple[list[Finding], AdminValves, Servers]:
    version, row = webui.version(), webui.installed()
    if parse_version(version) < OLDEST_WEBUI:
        findings = [Finding("problem", f"Open WebUI {version} is too old", "Upgrade to 0.6.43 or later.")]
    else:
        findings = [Finding("ok", f"Open WebUI {version} answers at {webui.name}")]
    findings += function_findings(row, webui.name)
    valves = AdminValves.from_saved(webui.valves(row["id"]) if row else {})
    findings += [Finding("problem", text, "Correct it in the function's valves.") for text in valves.typed.problems]
    findings += [Finding("warning", each.text, each.remedy) for each in what_is_switched_off(valves)]
    if valves.intercept_requests:
        paths = ", ".join(route.path for route in ROUTES if route.is_in_open_webui)
        findings.append(Finding("ok", f"Covered: chats, titles, documents, images, and under /ollama {paths}"))
        findings.append(Finding("ok", "An Ollama that is added as an OpenAI connection is placed, but not retried"))
    servers = _connections(webui)
    if not servers:
        findings.append(Finding("problem", "No Ollama is connected", "Add one in Admin Settings > Connections."))
    return [*findings, *_unknown_addresses(valves, list(map(server_key, servers)))], valves, servers


def _unknown_addresses(valves: AdminValves, known: list[str]) -> Iterator[Finding]:
    unknown = [("GPU sources", key) for key in valves.typed.sources if key not in known]
    unknown += [("Preferred servers", key) for key in valves.typed.unknown_preferences(known)]
    remedy = f"Spell it as under Connections: {', '.join(known)}"
    for title, key in unknown:
        yield Finding("problem", f"{title} names {key}, which is not a connection", remedy)


async def _missing_pins(server: Server, valves: AdminValves) -> set[str]:
    try:
        return set(valves.pins) - set(await server.client.digests())
    except UpstreamError:
        return set()


async def _server_findings(server: Server, valves: AdminValves) -> AsyncIterator[Finding]:
    recent_faults.clear()
    report, source = await report_on(server, valves), source_for(server.key, valves.typed.sources)
    if report.error:
        remedy = "Start Ollama or correct its address. A name from inside Docker does not work out here: use --ollama."
        yield Finding("problem", f"Ollama at {server.key} does not answer from here: {report.error}", remedy)
    else:
        yield Finding("ok", f"Ollama {report.version} answers at {server.key}")
        if newer := newer_than_measured(report):
            yield Finding("warning", newer.text, newer.remedy)
        for name in await _missing_pins(server, valves):
            yield Finding("warning", f"Pinned model {name} is not on {server.key}", f"Run: ollama pull {name}")
    for card in report.cards:
        yield Finding(
            "ok", f"{card.name} ({format_size(card.total_bytes)}, {card.used_percent:.0f}% full), from {source}"
        )
    faults = [text for subject, (_, text) in recent_faults.items() if subject.startswith("no reading")]
    if faults:
        yield Finding("problem", faults[0], "Check the driver or the exporter, and the GPU sources valve.")
    elif not report.cards:
        yield Finding("warning", f"There is no GPU reading for {server.key}", NO_READING_REMEDY)


async def check_servers(valves: AdminValves, servers: Servers) -> list[Finding]:
    log.disabled, runtime = True, await Runtime.start(MemoryBackend())
    async with runtime.http:
        return [f for url in servers async for f in _server_findings(runtime.server(valves, url, servers[url]), valves)]
