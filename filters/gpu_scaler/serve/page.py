"""The page of `serve`. All of it is written here, with every name escaped, and page.js only swaps its parts."""

import base64
import hashlib
import time
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from gpu_scaler.core.settings.priorities import Priority
from gpu_scaler.core.state.history import CardUse
from gpu_scaler.core.steps.preempt import promise_in_words
from gpu_scaler.page.chart import Colours, held_mib, time_tag
from gpu_scaler.page.page import STYLE, TIMES_SCRIPT
from gpu_scaler.serve.buttons import AUTOMATIC, Action
from gpu_scaler.serve.present import Present, Work
from gpu_scaler.serve.station import Station
from vram_estimator.units import MIB, format_size

_SCRIPT = TIMES_SCRIPT + files(__package__).joinpath("page.js").read_text("utf-8")
_STYLE = STYLE + files(__package__).joinpath("page.css").read_text("utf-8")
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
PAGE_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{_SCRIPT_HASH}'; "
    "connect-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "Cache-Control": "no-store",
}
_RELEASES = {"30m": "30 minutes", "2h": "2 hours", "8h": "8 hours"}
_PRIORITIES = {AUTOMATIC: None, "person": Priority.PERSON, "background": Priority.BATCH}
_MOST_ROWS, _HISTORY_SECONDS = 12, 15


def _button(words: str, action: Action, subject: str = "", priority: str = "", is_on: bool | None = None) -> str:
    label = escape(f"{words}: {subject}" if subject and action != "release" else words)
    state = "" if is_on is None else f' aria-pressed="{str(is_on).lower()}"'
    data = f'data-action="{action}" data-subject="{escape(subject)}" data-priority="{priority}"'
    return f'<button {data} aria-label="{label}"{state}>{words}</button>'


def _row(name: str, detail: str, *buttons: str) -> str:
    return f"<li><span><b>{escape(name)}</b> {escape(detail)}</span><span>{''.join(buttons)}</span></li>"


def _list(title: str, rows: Sequence[str], if_empty: str) -> str:
    return f"<h2>{title}</h2>" + (f"<ul>{''.join(rows)}</ul>" if rows else f'<p class="quiet">{if_empty}</p>')


def _card(name: str, card: CardUse, colours: Colours) -> str:
    held = [(holder, mib) for holder, mib in held_mib(card, colours).items() if mib]
    scale_mib, free = max(1, card.total_mib, card.used_mib), format_size(max(0, card.total_mib - card.used_mib) * MIB)
    title = f"GPU {card.index}: {name}" if card.index else "Ollama's models, with no GPU reading"
    room = f"{free} of {format_size(card.total_mib * MIB)} free" if card.index else ""
    parts = (f'<i style="width:{100 * mib / scale_mib:.1f}%;background:{colour}"></i>' for (_, colour), mib in held)
    keys = (
        f'<span><i style="background:{colour}"></i>{escape(holder)} <b>{format_size(mib * MIB)}</b></span>'
        for (holder, colour), mib in held
    )
    bar = f'<div class="bar" aria-hidden="true">{"".join(parts)}</div>'
    return f'<h2>{escape(title)} <span>{room}</span></h2>{bar}<div class="legend">{"".join(keys)}</div>'


def _cards(present: Present, colours: Colours) -> str:
    notes = [f"<p>{escape(promise)}.</p>" for promise in present.promises]
    if present.resting_since and any(card.index for _, card in present.cards):
        when = time_tag(present.resting_since)
        notes.append(f'<p class="quiet">As of {when}. An idle card is left to sleep; reload to read it again.</p>')
    return "".join([*(_card(name, card, colours) for name, card in present.cards), *notes])


def _release(present: Present) -> str:
    if hold := present.release:
        words = f"{escape(promise_in_words(hold))} until {time_tag(hold.until)}."
        return f"<span>{words}</span> {_button('Resume', 'resume')}"
    buttons = (_button(f"Release for {words}", "release", time) for time, words in _RELEASES.items())
    return f"<span>Keep models off the GPU:</span> {''.join(buttons)}"


def _work(title: str, groups: Sequence[Work], if_empty: str) -> str:
    rows = []
    for work in groups[:_MOST_ROWS]:
        count = f"{work.requests} requests" if work.requests > 1 else "1 request"
        kind, why = "a person" if work.is_a_persons else "background", work.awaited and f", waiting for {work.awaited}"
        rows.append(_row(work.client, f"({kind}): {count} to {work.model}{why}, {work.seconds:.0f} s"))
    more = sum(work.requests for work in groups[_MOST_ROWS:])
    return _list(title, [*rows, _row("", f"and {more} more")] if more else rows, if_empty)


def _models(present: Present, station: Station) -> Iterable[str]:
    for name in sorted({*present.models, *station.valves.pins}):
        where = f"{present.models[name]}% on the GPU" if name in present.models else "not loaded"
        if name in station.choices.pins:
            yield _row(name, f"{where}, pinned", _button("Unpin", "unpin", name))
        elif name in station.valves.pins:
            yield _row(name, f"{where}, pinned in the settings")
        else:
            yield _row(name, where, _button("Pin", "pin", name), _button("Unload", "unload", name))


def _games(station: Station) -> Iterable[str]:
    for name in station.running_games:
        if not station.choices.is_no_game(name):
            yield _row(name, "is running", _button("This is no game", "not-a-game", name))
    for name in station.choices.not_games:
        yield _row(name, "is no game", _button("It is a game", "a-game", name))


def _clients(station: Station) -> Iterable[str]:
    chosen = station.choices.priorities
    for label in sorted({*station.clients, *chosen}):
        buttons = (
            _button(word.capitalize(), "priority", label, word, is_on=chosen.get(label) is priority)
            for word, priority in _PRIORITIES.items()
        )
        yield _row(label, "", *buttons)


def _alerts(present: Present, station: Station) -> Iterable[str]:
    if not present.is_ollama_up:
        yield f'<p class="problem"><b>Ollama does not answer at {escape(station.server().key)}.</b> Start it.</p>'
    if problem := station.problem:
        yield f'<p class="problem"><b>{escape(problem.text)}.</b> {escape(problem.remedy)}</p>'


def parts_of(present: Present, station: Station, colours: Colours) -> dict[str, str]:
    """By the id of each part's element. Those with buttons seldom change, so that no click is lost."""
    no_client = "None has asked directly since serve started. Open WebUI's users are told apart by the function."
    if not station.has_the_function_asked:
        no_client = "None has asked since serve started. Point yours at this page's host and port."
    return {
        "alerts": "".join(_alerts(present, station)),
        "cards": _cards(present, colours),
        "release": _release(present),
        "answered": _work("Being answered", [each for each in present.work if not each.awaited], "Nobody."),
        "waiting": _work("Waiting", [each for each in present.work if each.awaited], "Nobody."),
        "models": _list("Models", list(_models(present, station)), "None is loaded."),
        "games": _list("Games", list(_games(station)), "None is running."),
        "clients": _list("Clients", list(_clients(station)), no_client),
    }


def history_version(present: Present, station: Station) -> str:
    """The page asks for the history when this changes. A report reads the cards, so it stands still with them."""
    moment = 0 if present.resting_since else time.monotonic() // _HISTORY_SECONDS
    return f"{moment} {present.is_ollama_up} {present.release is None} {hash((station.problem, repr(station.valves)))}"


def _document(body: str) -> str:
    return (
        '<!doctype html><html lang="en" class="alone"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>GPU Scaler</title><style>{_STYLE}</style></head><body><h1>GPU Scaler</h1>{body}</body></html>"
    )


def live_page(parts: dict[str, str], history: str, version: str) -> str:
    sections = {name: f'<section id="{name}">{part}</section>' for name, part in parts.items()}
    lost = '<p id="lost" class="problem" hidden></p>'
    return _document(
        f'<div role="alert">{lost}{sections.pop("alerts")}</div><main>{"".join(sections.values())}</main>'
        f'<p id="said" role="status"></p><h2>History</h2><div id="history" data-version="{version}">{history}</div>'
        f"<script>{_SCRIPT}</script>"
    )


def page_asking_for_the_key(cause: str) -> str:
    return _document(
        f'<p class="problem"><b>{cause}.</b> Run <code>gpu-scaler serve --key</code> on its machine. Then reload this '
        "page, and give that key as the password, with any name.</p>"
    )
