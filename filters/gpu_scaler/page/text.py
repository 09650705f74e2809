"""The status report as text, and as JSON."""

import re
from collections.abc import Callable, Iterable
from dataclasses import asdict
from itertools import accumulate, takewhile
from typing import Any

from gpu_scaler.core.settings.typed_values import duration_in_words
from gpu_scaler.core.state.history import Entry, summed_up
from gpu_scaler.core.state.holds import AN_ADMIN
from gpu_scaler.page.report import LoadedModel, Promise, Report, ServerReport, Spell, Waiting
from vram_estimator.units import MIB, format_size

# The answer is saved in a chat, beside the page.
_MOST_LISTED_CHARACTERS, _MOST_FINDINGS, _MOST_SPELLS = 8000, 16, 3
_MOST_WEIGHINGS = 6
_SECONDS_EXPLAINED = "Seconds are the waiting that a plan is expected to cause: its loads, and the replies to come."
CHAT_START = "**GPU Scaler**\n```text\n"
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


def promise_line(promise: Promise, now: float) -> str:
    return promise.text + (f", for another {duration_in_words(promise.until - now)}" if promise.until else "")


def waiting_line(waiting: Waiting) -> str:
    count = "1 request waits" if waiting.requests == 1 else f"{waiting.requests} requests wait"
    return f"{count} for {waiting.model}, {waiting.of_people} of people, for up to {waiting.seconds:.0f} s so far"


def _cause_of(spell: Spell) -> str:
    if spell.set_aside_for == AN_ADMIN:
        return "an admin had released the GPU"
    if spell.holder:
        return f"{spell.holder} held {format_size(spell.held_mib * MIB)}"
    return f"GPU memory was set aside for {spell.set_aside_for}" if spell.set_aside_for else ""


def _spell_line(spell: Spell, where: str, when: Callable[[float], str]) -> str:
    if spell.goes_on or spell.end - spell.start < 1:
        span = f"{'now, starting' if spell.goes_on else 'for a moment,'} {when(spell.start)}"
    else:
        span = f"for {duration_in_words(spell.end - spell.start)}, starting {when(spell.start)}"
    if spell.least_percent == 100:
        effect = f"the GPU was full under {spell.model}, so that memory could spill into RAM"
    elif spell.least_percent:
        effect = f"{spell.model} was down to {spell.least_percent}% on the GPU"
    else:
        effect = f"{spell.model} ran on the CPU"
    return f"Slow{where} {span}: {', and '.join(filter(None, (_cause_of(spell), effect)))}."


def headlines(report: Report, when: Callable[[float], str]) -> list[str]:
    """What an admin has come to ask: when it was slow and why, and whether anything was lost. The latest is first."""
    servers = report.servers
    spells = [(spell, f" on {each.url}" if len(servers) > 1 else "") for each in servers for spell in each.spells]
    latest = sorted(spells, key=lambda item: -item[0].end)[:_MOST_SPELLS]
    lines = [_spell_line(spell, where, when) for spell, where in latest]
    for waits in summed_up([each for server in servers for each in server.waits]):
        whose = "People's requests" if waits.are_of_people else "Background requests"
        figures = f"{waits.requests}, for up to {waits.longest_seconds:.0f} s, the last {when(waits.last_at)}"
        lines.append(f"{whose} that were slow for waiting in line: {figures}.")
    if losses := [event for server in servers for event in server.events if event.is_a_loss]:
        count, last = sum(event.times for event in losses), when(max(event.at for event in losses))
        lines.append(f"Requests or images that ended in an error: {count}, the last {last}.")
    return lines or _with_nothing_to_tell(report)


def _with_nothing_to_tell(report: Report) -> list[str]:
    if any(server.error for server in report.servers) or not report.servers:
        return []
    verdict = "No reply" if report.problems else "All is well: no reply"
    # Open WebUI knows a `serve` by another address than its Ollama's.
    states = {"running" if each.url == each.behind else "in use" for each in report.servers if each.behind}
    serve = "".join(f" gpu-scaler serve is {state}." for state in states)
    return [f"{verdict} was seen to be slow or lost.{serve}"]


def findings_of(report: Report) -> list[tuple[str, str]]:
    """Each with its remedy, as many as can be shown."""
    found = [(f"{problem.text.rstrip('.')}.", problem.remedy) for problem in report.problems]
    more = [(f"There are {len(found) - _MOST_FINDINGS} more findings.", "gpu-scaler doctor lists them all.")]
    return found if len(found) <= _MOST_FINDINGS else found[:_MOST_FINDINGS] + more


def _listed(title: str, lines: Iterable[str], most_characters: int) -> list[str]:
    """The first that fit."""
    every = [f"    {line}" for line in lines]
    count = len(list(takewhile(lambda total: total <= most_characters, accumulate(map(len, every)))))
    rest = ["    and more"] if count < len(every) else []
    return [f"  {title}", *every[:count], *rest] if every else []


def _past_lines(report: ServerReport, now: float, with_history: bool, most_characters: int) -> list[str]:
    if not with_history:
        notes = (f"{ago(now - note.at)}, {note.model}: {note.text}" for note in reversed(report.notes))
        return _listed("Recent decisions", notes, most_characters)
    rates = [
        f"{rate.model} with {rate.layers} of {rate.total_layers} layers: {rate.tokens / rate.seconds:.1f} tokens/s"
        for rate in report.rates
        if rate.seconds
    ]
    entries = (f"{ago(now - entry.at)}, {entry_in_words(entry)}" for entry in reversed(report.entries))
    return [*_listed("Speed", rates, most_characters // 4), *_listed("History", entries, most_characters)]


def report_lines(report: ServerReport, now: float) -> list[str]:
    """What is there now."""
    lines = [f"Ollama {report.version} at {report.url}" if report.version else f"{report.url}: {report.error}"]
    for card in report.cards:
        filled = round(card.used_percent / 5)
        used = f"{format_size(card.total_bytes - card.free_bytes)} of {format_size(card.total_bytes)}"
        bar = _FULL * filled + _EMPTY * (20 - filled)
        lines.append(f"  GPU {card.index}  {bar} {card.used_percent:3.0f}%  {used}  {card.name}")
    if not report.cards:
        size = f"the size of {format_size(report.vram_bytes)} that was set, by " if report.vram_bytes else ""
        lines.append(f"  No GPU reading: going by {size}Ollama's own fit and by failures")
    lines += map(model_line, report.models)
    if report.version and not report.models:
        lines.append("  No model is loaded")
    lines += (f"  {waiting_line(each)}" for each in report.waiting)
    lines += (f"  {promise_line(promise, now)}" for promise in report.promises)
    return list(map(printable, lines))


def printable(text: str) -> str:
    """Names come from servers, and must not end a code block or steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f`]", " ", text)


def in_a_chat(text: str) -> str:
    return f"{CHAT_START}{text}\n```"


def why_text(report: Report) -> str:
    """The last decisions, the latest first, each with its few best plans."""
    found = [(each, model, server.url) for server in report.servers for model, each in server.weighings.items()]
    lines: list[str] = []
    for weighing, model, url in sorted(found, key=lambda item: -item[0].at)[:_MOST_WEIGHINGS]:
        lines.append(f"{model} on {url}, {ago(report.at - weighing.at)}")
        for plan in weighing.plans:
            verdict = "taken" if plan.is_taken else "struck" if plan.objection else ""
            lines.append(f"  {verdict:6} {plan.seconds:5.0f} s  {plan.what}")
            lines += [f"{'':18}{plan.objection}"] if plan.objection else []
        lines.append("")
    lines += [f"{server.url} does not answer: {server.error}" for server in report.servers if server.error]
    lines.append(_SECONDS_EXPLAINED if found else "No model has been placed yet. Send a message first.")
    return "\n".join(map(printable, lines))


def report_text(report: Report, with_history: bool, is_short: bool = False) -> str:
    """A chat scrolls to its end. So under the page, which has the rest, the text is short enough to show its top."""
    now, servers = report.at, report.servers
    lines = [*headlines(report, lambda at: ago(now - at)), ""]
    if findings := findings_of(report):
        lines += ["Findings", *(line for text, remedy in findings for line in (f"  {text}", f"    {remedy}")), ""]
    most_characters = _MOST_LISTED_CHARACTERS // max(1, len(servers))
    for server in servers:
        past = [] if is_short else _past_lines(server, now, with_history, most_characters)
        lines += [*report_lines(server, now), *past, ""]
    lines += [] if is_short else [f"State is kept in {report.store}"]
    return "\n".join(map(printable, lines)).strip()


def server_as_json(server: ServerReport) -> dict[str, Any]:
    fields = ("index", "name", "total_bytes", "free_bytes")
    return {
        "url": server.url,
        "version": server.version,
        "error": server.error,
        "sensor": server.sensor,
        "cards": [{name: getattr(card, name) for name in fields} for card in server.cards],
        "models": [asdict(model) for model in server.models],
        "speeds": server.speeds and asdict(server.speeds),
        "snapshots": [snapshot.model_dump() for snapshot in server.snapshots],
        "entries": [entry.model_dump() for entry in server.entries],
        "rates": [rate.model_dump() for rate in server.rates],
        "waits": [waits.model_dump() for waits in server.waits],
        "earlier": [asdict(tally) for tally in server.earlier],
        "spells": [asdict(spell) for spell in server.spells],
        "waiting": [asdict(each) for each in server.waiting],
        "promises": [asdict(promise) for promise in server.promises],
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
