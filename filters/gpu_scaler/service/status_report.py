"""The status report, for an admin in the chat and for `gpu-scaler status`."""

import asyncio
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from gpu_scaler.domain.model import Resident
from gpu_scaler.domain.ollama_errors import UpstreamError
from gpu_scaler.domain.reading import Reading
from gpu_scaler.domain.request import Request
from gpu_scaler.domain.state import Note, ServerState
from gpu_scaler.domain.valves import AdminValves
from gpu_scaler.service.server import Server
from gpu_scaler.transitions.adoption import running_placement
from gpu_scaler.transitions.model_view import ModelView
from vram_estimator.units import format_size


@dataclass(frozen=True)
class LoadedModel:
    name: str
    # None when the model's header cannot be read.
    layers: int | None
    total_layers: int | None
    context: int
    vram_bytes: int
    pinned: bool
    experts_in_ram: bool = False


@dataclass(frozen=True)
class ServerReport:
    url: str
    version: str = ""
    error: str = ""
    cards: Reading = ()
    models: Sequence[LoadedModel] = ()
    notes: Sequence[Note] = ()
    # The card's size as the admin gave it.
    vram_bytes: int = 0


async def survey(server: Server, valves: AdminValves, state: ServerState) -> ServerReport:
    cards = (await server.sampler.read(patient=True) if server.sampler else None) or ()
    try:
        version, residents = await server.client.version(), await server.client.residents()
    except UpstreamError as error:
        return ServerReport(server.key, error=str(error), cards=cards, notes=state.notes, vram_bytes=server.vram_bytes)
    models = [await _loaded_model(server, valves, state, row) for row in residents]
    return ServerReport(
        server.key, version, cards=cards, models=models, notes=state.notes, vram_bytes=server.vram_bytes
    )


async def _loaded_model(server: Server, valves: AdminValves, state: ServerState, row: Resident) -> LoadedModel:
    view = ModelView(state, await server.look(row.name), Request(id="", model=row.name, valves=valves), time.time())
    placement = await asyncio.to_thread(running_placement, view, row)
    return LoadedModel(
        name=row.name,
        layers=placement.layers_without_experts or placement.layers if placement.is_sized else None,
        total_layers=placement.total_layers if placement.is_sized else None,
        context=placement.context,
        vram_bytes=row.vram_bytes,
        pinned=not (view.resident or row).names.isdisjoint(valves.pins),
        experts_in_ram=placement.layers_without_experts > 0,
    )


def _model_line(model: LoadedModel) -> str:
    placed = f"{model.layers} of {model.total_layers} layers" if model.total_layers else format_size(model.vram_bytes)
    experts, pinned = ", with experts in RAM" if model.experts_in_ram else "", ", pinned" if model.pinned else ""
    return f"  {model.name}: {placed} on the GPU{experts}, context {model.context}{pinned}"


def ago(seconds: float) -> str:
    if seconds < 90:
        return f"{max(0, seconds):.0f} s ago"
    return f"{seconds / 60:.0f} min ago" if seconds < 5400 else f"{seconds / 3600:.0f} h ago"


def report_lines(report: ServerReport, now: float) -> list[str]:
    lines = [f"Ollama {report.version} at {report.url}" if report.version else f"{report.url}: {report.error}"]
    for card in report.cards:
        filled = round(card.used_percent / 5)
        used = f"{format_size(card.total_bytes - card.free_bytes)} of {format_size(card.total_bytes)}"
        lines.append(
            f"  GPU {card.index}  {'█' * filled}{'░' * (20 - filled)} {card.used_percent:3.0f}%  {used}  {card.name}"
        )
    if not report.cards:
        size = f"the size of {format_size(report.vram_bytes)} in the valves, by " if report.vram_bytes else ""
        lines.append(f"  No GPU reading: going by {size}Ollama's own fit and by failures")
    lines += map(_model_line, report.models)
    if report.version and not report.models:
        lines.append("  No model is loaded")
    if report.notes:
        lines += [
            "  Recent decisions",
            *(f"    {ago(now - n.at)}, {n.model}: {n.text}" for n in reversed(report.notes)),
        ]
    return [printable(line) for line in lines]


def printable(text: str) -> str:
    """Names come from servers, and must not end a code block or steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f`]", " ", text)


def chat_report(
    reports: Sequence[ServerReport],
    store: str,
    problems: Sequence[str],
    faults: Sequence[tuple[float, str]],
    now: float,
) -> str:
    lines = [line for report in reports for line in (*report_lines(report, now), "")]
    if problems:
        lines += ["Mistakes in the valves", *(printable(f"  {problem}") for problem in problems), ""]
    if faults:
        lines += ["Faults in this worker", *(printable(f"  {ago(now - at)}, {text}") for at, text in faults), ""]
    return "\n".join(["**GPU Scaler**", "```text", *lines, f"State is kept in {store}", "```"])
