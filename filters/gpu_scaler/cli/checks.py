"""gpu-scaler doctor: the installation, and then the findings of the status, as Open WebUI or `serve` sees them."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field

from gpu_scaler.answers import Count, Several
from gpu_scaler.cli.login import admin_login
from gpu_scaler.cli.webui import FUNCTION_FILE, WebUI
from gpu_scaler.core.settings.typed_values import parse_sources
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.faults import log
from gpu_scaler.ollama.address import ollama_address
from gpu_scaler.ollama.routes import ROUTES
from gpu_scaler.page.report import Problem, Report
from gpu_scaler.page.text import report_as_json
from gpu_scaler.service.findings import several_copies
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.service.status import full_report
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
    findings += map(_as_a_finding, several_copies(webui.active_copies()))
    if row and row["is_active"] and valves.intercept_requests:
        paths = ", ".join(route.path for route in ROUTES if route.is_in_open_webui)
        findings.append(Finding("ok", f"Covered: chats, titles, documents, images, and under /ollama {paths}"))
    return findings, valves, _connections(webui)


class Deployment:
    """What `doctor` and `status` are to look at, by Open WebUI's settings and by the flags."""

    def __init__(self, url: str | None, ollama: str | None, source: str | None) -> None:
        self.url, self.is_from_here = url, bool(ollama or source)
        checked = check_webui(WebUI(url, admin_login())) if url else ([], AdminValves(), {})
        self.findings, self.valves, self.connections = checked
        self.servers: Servers = {ollama_address(ollama): {}} if ollama or not url else self.connections
        if source:
            self.valves.gpu_sources = ";".join(f"{server} = {source}" for server in self.servers)
            parse_sources(self.valves.gpu_sources)


class _Card(BaseModel):
    name: str
    total_bytes: Count


class _Server(BaseModel):
    url: str
    version: str
    cards: Several[_Card]
    sensor: str = "a sensor"


class StatusAsJson(BaseModel):
    servers: Several[_Server]
    problems: Several[Problem]

    def findings(self) -> Iterator[Finding]:
        for server in self.servers:
            if server.version:
                yield Finding("ok", f"Ollama {server.version} answers at {server.url}")
            for card in server.cards:
                yield Finding(
                    "ok",
                    f"{card.name} ({format_size(card.total_bytes)}) is read for {server.url}, from {server.sensor}",
                )
        yield from map(_as_a_finding, self.problems)


def _as_a_finding(problem: Problem) -> Finding:
    return Finding("problem" if problem.is_serious else "warning", problem.text, problem.remedy)


def findings_in(report: Report) -> list[Finding]:
    return list(StatusAsJson.model_validate(report_as_json(report)).findings())


async def report_from_here(deployment: Deployment) -> Report:
    """The valves are checked against all that Open WebUI is connected to, although that may be out of reach here."""
    valves, shown = deployment.valves, deployment.servers
    log.disabled, runtime = True, await Runtime.start(MemoryBackend())
    async with runtime.http:
        servers = {
            url: runtime.server(valves, url, headers) for url, headers in {**deployment.connections, **shown}.items()
        }
        return await full_report(
            list(servers.values()), valves, runtime.store, 0, shown=[servers[url] for url in shown]
        )
