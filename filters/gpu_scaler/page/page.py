"""The status page. It loads nothing from anywhere, and every name in it is escaped."""

import json
import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from gpu_scaler.core.state.history import Entry, Rate
from gpu_scaler.page.chart import Colours, Stretch, draw_stretch, time_tag
from gpu_scaler.page.digest import SPANS
from gpu_scaler.page.report import Report, ServerReport
from gpu_scaler.page.text import entry_in_words, findings_of, headlines, model_line, promise_line


class _Detail(NamedTuple):
    # Of a picture. With none, there is no picture.
    columns: int
    # Of a table.
    rows: int
    # The longest ones are kept.
    spans: int = len(SPANS)


# A chat saves the page, as JSON. It gets the most detail that fits.
_MOST_BYTES = 64_000
_DETAILS = (
    *(_Detail(300, 300), _Detail(300, 60), _Detail(150, 30), _Detail(100, 10)),
    *(_Detail(100, 5, 2), _Detail(50, 3, 2), _Detail(60, 3, 1), _Detail(30, 2, 1), _Detail(0, 2)),
)
# The snapshots that a page can make use of, in all: one for each column of each span.
PAGE_DETAILS = _DETAILS[0].columns * len(SPANS)
_SHORTEST_STRETCH_SECONDS = 60
# Where a time stands in a sentence, until that has been escaped.
_TIME = re.compile("\0(\\d{1,11})\0")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
# Open WebUI's frame tells a page nothing of the theme. So there it has no paper of its own, its ink is the grey that
# reads as well on white as on black, and what has to be read first brings its own ground.
STYLE = r"""
:root{--ink:#7a7a7a;--well:#8882}
.alone{color-scheme:light dark;--ink:CanvasText}
body{margin:0;padding:12px;font:14px/1.4 system-ui,sans-serif;color:var(--ink);overflow-wrap:anywhere}
h2{font-size:15px;margin:16px 0 2px}h3{font-size:13px;font-weight:400;margin:10px 0 3px}
p{margin:2px 0}svg{display:block;width:100%;background:var(--well);border-radius:4px}
.memory{height:130px;shape-rendering:crispEdges}.layers{height:56px}
.layers path{fill:none;stroke-width:3;vector-effect:non-scaling-stroke}
.legend{display:flex;flex-wrap:wrap;gap:0 14px;font-size:12px;margin-top:3px}
.axis{display:flex;justify-content:space-between;font-size:12px}
@media(max-width:420px){.axis time:nth-child(2){display:none}}
.legend i{display:inline-block;width:9px;height:9px;margin-right:4px;border-radius:2px}
.marks{position:relative;height:15px;font-size:10px}.marks b{position:absolute;transform:translateX(-50%)}
.load b:before{content:"\25b2";color:#3b82f6}.hand-over b:before{content:"\25c6";color:#d97706}
.crash b:before{content:"\2716";color:#e5484d}
table{border-collapse:collapse;font-size:13px}th{text-align:left}
td,th{padding:1px 10px 1px 0;vertical-align:top}td+td,th,time{overflow-wrap:normal}time{white-space:nowrap}
details td+td{overflow-wrap:anywhere}
.answer,.problem{color:#fff;padding:6px 10px;margin:0 0 6px;border-radius:6px}
.answer{background:#1e4976;font-size:15px}.problem{background:#7c3d0a}
details{margin-top:10px}summary,label{cursor:pointer}details div{max-height:300px;overflow-y:auto}
input{position:absolute;opacity:0}label{display:inline-block;margin-top:6px;padding:4px 12px;border-radius:14px}
input:checked+label{background:var(--well);font-weight:600}input:focus-visible+label{outline:2px solid #3b82f6}
.span{display:none}#Hour:checked~.Hour,#Day:checked~.Day,#Week:checked~.Week{display:block}
"""
# Puts times into the reader's time zone.
TIMES_SCRIPT = """
const showTimes = within => within.querySelectorAll('time').forEach(tag => {
  const parts = {day: 'numeric', month: 'short', hour: '2-digit', minute: '2-digit'};
  tag.textContent = new Date(tag.dataset.at * 1000).toLocaleString([], parts);
});
showTimes(document);
"""
# Open WebUI sizes the frame by the message.
_FRAME_SCRIPT = """
document.documentElement.classList.toggle('alone', parent === window);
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


def _speeds(rates: Sequence[Rate], most: int) -> str:
    busiest = sorted(rates, key=lambda rate: -rate.replies)[:most]
    rows = [
        (
            escape(rate.model),
            f"{rate.layers}/{rate.total_layers}",
            f"{rate.tokens / rate.seconds:.1f}",
            str(rate.replies),
        )
        for rate in rates
        if rate.seconds and rate in busiest
    ]
    head = ("Model", "Layers", "Tokens/s", "Replies")
    title = "Speed at each placement" if len(rates) <= most else "Speed at the most used placements"
    return f"<h3>{title}, in all the history shown</h3>{_table(head, rows)}" if rows else ""


def _events(entries: Sequence[Entry], most: int) -> str:
    latest = entries[-most:]
    rows = _table((), ((time_tag(entry.at), escape(entry_in_words(entry))) for entry in reversed(latest)))
    return f"<details><summary>Latest events ({len(latest)})</summary><div>{rows}</div></details>" if latest else ""


def _answers(report: Report) -> Iterable[str]:
    for line in headlines(report, lambda at: f"\0{at:.0f}\0"):
        yield f'<p class="answer">{re.sub(_TIME, lambda found: time_tag(float(found[1])), escape(line))}</p>'
    for text, remedy in findings_of(report):
        yield f'<p class="problem"><b>{escape(text)}</b> {escape(remedy)}</p>'


def _spans_of(report: Report) -> dict[str, float]:
    """By name, where each starts. The last is the first that holds all that there is."""
    firsts = (each.at for server in report.servers for each in (*server.snapshots[:1], *server.events))
    first_at, spans = min([report.at - _SHORTEST_STRETCH_SECONDS, *firsts]), {}
    for name, seconds in SPANS.items():
        spans[name] = max(first_at, report.at - seconds)
        if report.at - seconds <= first_at:
            break
    return spans


def _as_it_is(server: ServerReport, now: float) -> str:
    title = f"Ollama {server.version} at {server.url}" if server.version else server.url
    lines = [model_line(model) for model in server.models] or [server.error or "No model is loaded"]
    lines += [promise_line(promise, now) for promise in server.promises]
    return f"<h2>{escape(title)}</h2>" + "".join(f"<p>{escape(line)}</p>" for line in lines)


def _as_it_was(server: ServerReport, spans: dict[str, float], now: float, detail: _Detail, colours: Colours) -> str:
    parts = []
    for name, start in spans.items() if detail.columns else ():
        picture = draw_stretch(server, Stretch(start, now, detail.columns), colours)
        parts.append(f'<div class="{"span" if len(spans) > 1 else "only"} {name}">{picture}</div>')
    return "".join([*parts, _speeds(server.rates, detail.rows), _events(server.entries, detail.rows)])


def history_part(report: Report, colours: Colours, detail: _Detail = _DETAILS[0], is_alone: bool = False) -> str:
    """`is_alone` if nothing else on the page says what is there now."""
    spans = dict(list(_spans_of(report).items())[-detail.spans :])
    chosen = "Day" if "Day" in spans else next(iter(spans))
    switches = [
        f'<input type="radio" name="span" id="{name}"{" checked" if name == chosen else ""}>'
        f'<label for="{name}">{name}</label>'
        for name in (spans if detail.columns and len(spans) > 1 else ())
    ]
    parts = [
        (_as_it_is(server, report.at) if is_alone else "") + _as_it_was(server, spans, report.at, detail, colours)
        for server in report.servers
    ]
    if len(parts) > 1 and detail != _DETAILS[0]:
        parts.append("<h3>For one server in full detail, send gpu-scaler status --on and its name.</h3>")
    return "".join([*_answers(report), *switches, *parts])


def _page(report: Report, detail: _Detail) -> str:
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><title>GPU Scaler</title>'
        f"<style>{STYLE}</style></head><body>{history_part(report, Colours(), detail, is_alone=True)}"
        f"<script>{TIMES_SCRIPT}{_FRAME_SCRIPT}</script></body></html>"
    )


def status_page(report: Report) -> str:
    for detail in _DETAILS:
        if len(json.dumps(page := _page(report, detail))) <= _MOST_BYTES:
            break
    return page
