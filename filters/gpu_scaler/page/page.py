"""The status page. It loads nothing from anywhere, and every name in it is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

from gpu_scaler.core.history import HOUR_SECONDS, Entry, Rate
from gpu_scaler.page.chart import Colours, Stretch, draw_stretch, time_tag
from gpu_scaler.page.report import Report, ServerReport
from gpu_scaler.page.text import entry_in_words, model_line

_SPANS = {"Hour": HOUR_SECONDS, "Day": 24 * HOUR_SECONDS, "Week": 7 * 24 * HOUR_SECONDS}
_SHORTEST_STRETCH_SECONDS = 60
_MOST_ENTRIES_SHOWN = 300
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
_STYLE = """
:root{color-scheme:light dark;--ink:#1f2937;--faint:#5b6472;--paper:#fff;--well:#f3f4f6;--alarm:#c81e1e}
@media(prefers-color-scheme:dark){:root{--ink:#e5e7eb;--faint:#a3aab5;--paper:#171717;--well:#262626;--alarm:#f87171}}
body{margin:0;padding:12px;font:14px/1.4 system-ui,sans-serif;color:var(--ink);background:var(--paper);
overflow-wrap:anywhere}
h2{font-size:15px;margin:16px 0 2px}h3{font-size:13px;font-weight:400;color:var(--faint);margin:10px 0 3px}
p{margin:2px 0}svg{display:block;width:100%;background:var(--well);border-radius:4px}
.memory{height:130px;shape-rendering:crispEdges}.layers{height:56px}
.layers path{fill:none;stroke-width:3;vector-effect:non-scaling-stroke}
.legend,.axis{display:flex;flex-wrap:wrap;gap:0 14px;font-size:12px;margin-top:3px}
.axis{justify-content:space-between;color:var(--faint)}
.legend i{display:inline-block;width:9px;height:9px;margin-right:4px;border-radius:2px}
.marks{position:relative;height:15px;font-size:10px}.marks b{position:absolute;transform:translateX(-50%)}
.load{color:#3b82f6}.hand-over{color:#d97706}.crash{color:var(--alarm)}
table{border-collapse:collapse;font-size:13px}th{text-align:left;font-weight:400;color:var(--faint)}
td,th{padding:1px 14px 1px 0;vertical-align:top}td+td,th,time{overflow-wrap:normal}time{white-space:nowrap}
.problem{border-left:3px solid var(--alarm);padding:3px 8px;margin-bottom:8px;background:var(--well)}
details{margin-top:10px}summary,label{cursor:pointer}details div{max-height:300px;overflow-y:auto}
input{position:absolute;opacity:0}label{display:inline-block;padding:4px 12px;border-radius:14px}
input:checked+label{background:var(--well);font-weight:600}input:focus-visible+label{outline:2px solid #3b82f6}
.span{display:none}#Hour:checked~.Hour,#Day:checked~.Day,#Week:checked~.Week{display:block}
"""
# Open WebUI sizes the frame by this message.
_SCRIPT = """
for (const tag of document.querySelectorAll('time')) tag.textContent = new Date(tag.dataset.at * 1000)
  .toLocaleString([], {weekday: 'short', hour: '2-digit', minute: '2-digit'});
new ResizeObserver(() => parent.postMessage({type: 'iframe:height', height: document.body.offsetHeight + 2}, '*'))
  .observe(document.body);
"""


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML."""
    lines = [
        "".join(f"<th>{cell}</th>" for cell in head),
        *("".join(f"<td>{cell}</td>" for cell in row) for row in rows),
    ]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _speeds(rates: Sequence[Rate]) -> str:
    rows = [
        (
            escape(rate.model),
            f"{rate.layers}/{rate.total_layers}",
            f"{rate.tokens / rate.seconds:.1f}",
            str(rate.replies),
        )
        for rate in rates
        if rate.seconds
    ]
    head = ("Model", "Layers", "Tokens/s", "Replies")
    return f"<h3>Speed at each placement, in all the history shown</h3>{_table(head, rows)}" if rows else ""


def _events(entries: Sequence[Entry]) -> str:
    latest = entries[-_MOST_ENTRIES_SHOWN:]
    rows = _table((), ((time_tag(entry.at), escape(entry_in_words(entry))) for entry in reversed(latest)))
    return f"<details><summary>The last {len(latest)} events</summary><div>{rows}</div></details>" if latest else ""


def _warnings(report: Report) -> list[str]:
    problems = [f"<b>{escape(problem.text)}.</b> {escape(problem.remedy)}" for problem in report.problems]
    faults = [f"<b>A fault in this worker,</b> {time_tag(at)}: {escape(text)}" for at, text in report.faults]
    return [f'<p class="problem">{warning}</p>' for warning in (*problems, *faults)]


def _first_record_at(report: Report) -> float:
    return min((server.snapshots[0].at for server in report.servers if server.snapshots), default=report.at)


def _spans_of(report: Report) -> dict[str, Stretch]:
    """Up to the first that holds all that there is."""
    first_at = min(_first_record_at(report), report.at - _SHORTEST_STRETCH_SECONDS)
    spans = {}
    for name, seconds in _SPANS.items():
        spans[name] = Stretch(max(first_at, report.at - seconds), report.at)
        if report.at - seconds <= first_at:
            break
    return spans


def _server_part(server: ServerReport, spans: dict[str, Stretch]) -> str:
    title = f"Ollama {server.version} at {server.url}" if server.version else server.url
    now = [model_line(model) for model in server.models] or [server.error or "No model is loaded"]
    colours = Colours()
    pictures = (
        f'<div class="span {name}">{draw_stretch(server.snapshots, server.entries, stretch, colours)}</div>'
        for name, stretch in spans.items()
    )
    parts = (f"<h2>{escape(title)}</h2>", *(f"<p>{escape(line)}</p>" for line in now), *pictures)
    return "".join([*parts, _speeds(server.rates), _events(server.entries)])


def status_page(report: Report) -> str:
    spans = _spans_of(report)
    chosen = "Day" if "Day" in spans else "Hour"
    switches = (
        f'<input type="radio" name="span" id="{name}"{" checked" if name == chosen else ""}>'
        f'<label for="{name}">{name}</label>'
        for name in spans
    )
    body = "".join([*_warnings(report), *switches, *(_server_part(server, spans) for server in report.servers)])
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><title>GPU Scaler</title>'
        f"<style>{_STYLE}</style></head><body>{body}<script>{_SCRIPT}</script></body></html>"
    )
