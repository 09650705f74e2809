"""The status report as text, and as JSON."""

import re
from dataclasses import asdict
from typing import Any

from gpu_scaler.core.history import Entry
from gpu_scaler.page.report import LoadedModel, Report, ServerReport
from vram_estimator.units import format_size

_MOST_LINES_OF_HISTORY = 200
_FULL, _EMPTY = "\u2588", "\u2591"


def model_line(model: LoadedModel) -> str:
    placed = f"{model.layers} of {model.total_layers} layers" if model.total_layers else format_size(model.vram_bytes)
    experts, pinned = ", with experts in RAM" if model.experts_in_ram else "", ", pinned" if model.pinned else ""
    return f"  {model.name}: {placed} on the GPU{experts}, context {model.context}{pinned}"


def ago(seconds: float) -> str:
    if seconds < 90:
        return f"{max(0, seconds):.0f} s ago"
    return f"{seconds / 60:.0f} min ago" if seconds < 5400 else f"{seconds / 3600:.0f} h ago"


def entry_in_words(entry: Entry) -> str:
    return (
        (f"{entry.model}: " if entry.model else "")
        + entry.text
        + (f" ({entry.times} times)" if entry.times > 1 else "")
    )


def _note_lines(report: ServerReport, now: float) -> list[str]:
    lines = [f"    {ago(now - note.at)}, {note.model}: {note.text}" for note in reversed(report.notes)]
    return ["  Recent decisions", *lines] if lines else []


def _history_lines(report: ServerReport, now: float) -> list[str]:
    lines = [
        f"  {rate.model} with {rate.layers} of {rate.total_layers} layers: {rate.tokens / rate.seconds:.1f} tokens/s"
        for rate in report.rates
        if rate.seconds
    ]
    latest = report.entries[-_MOST_LINES_OF_HISTORY:]
    lines += ["  History", *(f"    {ago(now - entry.at)}, {entry_in_words(entry)}" for entry in reversed(latest))]
    return lines + ([f"    and {earlier} earlier"] if (earlier := len(report.entries) - len(latest)) else [])


def report_lines(report: ServerReport, now: float, with_history: bool = False) -> list[str]:
    lines = [f"Ollama {report.version} at {report.url}" if report.version else f"{report.url}: {report.error}"]
    for card in report.cards:
        filled = round(card.used_percent / 5)
        used = f"{format_size(card.total_bytes - card.free_bytes)} of {format_size(card.total_bytes)}"
        bar = _FULL * filled + _EMPTY * (20 - filled)
        lines.append(f"  GPU {card.index}  {bar} {card.used_percent:3.0f}%  {used}  {card.name}")
    if not report.cards:
        size = f"the size of {format_size(report.vram_bytes)} in the valves, by " if report.vram_bytes else ""
        lines.append(f"  No GPU reading: going by {size}Ollama's own fit and by failures")
    lines += map(model_line, report.models)
    if report.version and not report.models:
        lines.append("  No model is loaded")
    return [printable(line) for line in (*lines, *(_history_lines if with_history else _note_lines)(report, now))]


def printable(text: str) -> str:
    """Names come from servers, and must not end a code block or steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f`]", " ", text)


def chat_report(report: Report, with_history: bool) -> str:
    now = report.at
    lines = [line for server in report.servers for line in (*report_lines(server, now, with_history), "")]
    if report.valve_mistakes:
        lines += ["Mistakes in the valves", *(printable(f"  {problem}") for problem in report.valve_mistakes), ""]
    if report.faults:
        lines += ["Faults in this worker", *(printable(f"  {ago(now - at)}, {text}") for at, text in report.faults), ""]
    return "\n".join(["**GPU Scaler**", "```text", *lines, f"State is kept in {report.store}", "```"])


def server_as_json(server: ServerReport) -> dict[str, Any]:
    fields = ("index", "name", "total_bytes", "free_bytes")
    return {
        "url": server.url,
        "version": server.version,
        "error": server.error,
        "cards": [{name: getattr(card, name) for name in fields} for card in server.cards],
        "models": [asdict(model) for model in server.models],
        "speeds": server.speeds and asdict(server.speeds),
        "snapshots": [snapshot.model_dump() for snapshot in server.snapshots],
        "entries": [entry.model_dump() for entry in server.entries],
        "rates": [rate.model_dump() for rate in server.rates],
    }


def report_as_json(report: Report) -> dict[str, Any]:
    return {
        "at": report.at,
        "since": report.since,
        "store": report.store,
        "servers": [server_as_json(server) for server in report.servers],
        "problems": [asdict(problem) for problem in report.problems],
        "faults": [{"at": at, "text": text} for at, text in report.faults],
    }
