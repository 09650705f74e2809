"""One stretch of a server's history, drawn as SVG that stretches to any width. Its labels are HTML."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from html import escape
from itertools import groupby

from gpu_scaler.core.state.history import CRASH, HAND_OVER, LOAD, CardUse, Snapshot, used_mib
from gpu_scaler.page.report import GENERATOR, UNNAMED, ServerReport

_HEIGHT = 100
# A snapshot stands for the time until the next, but no longer than this.
_HOLDS_SECONDS = 90
_MODEL_COLOURS = ("#3b82f6", "#14b8a6", "#6366f1", "#22c55e", "#0ea5e9", "#84cc16")
_PROGRAM_COLOURS = ("#f59e0b", "#dc2626", "#8d5524", "#fde047", "#fda4af")
_GENERATOR, _UNNAMED = (GENERATOR, "#d946ef"), (UNNAMED, "#9ca3af")
_COUNTED = {LOAD: "loads", HAND_OVER: "hand-overs", CRASH: "crashed requests"}
# Marks that would lie on top of each other are drawn as one.
_COLUMNS_OF_A_MARK = 5

# (name, colour)
Holder = tuple[str, str]


@dataclass(frozen=True)
class Stretch:
    start: float
    end: float
    columns: int

    def column_of(self, at: float) -> int:
        return max(0, min(self.columns - 1, int((at - self.start) / (self.end - self.start) * self.columns)))


def time_tag(at: float) -> str:
    """The page's script puts it into the reader's time zone."""
    return f'<time data-at="{at:.0f}">{datetime.fromtimestamp(at, UTC):%d %b %H:%M} UTC</time>'


class Colours:
    """A name has the same colour in every picture."""

    def __init__(self) -> None:
        self._models: dict[str, str] = {}
        self._programs: dict[str, str] = {}

    def model(self, name: str) -> Holder:
        return name, self._models.setdefault(name, _MODEL_COLOURS[len(self._models) % len(_MODEL_COLOURS)])

    def program(self, name: str) -> Holder:
        return name, self._programs.setdefault(name, _PROGRAM_COLOURS[len(self._programs) % len(_PROGRAM_COLOURS)])


def _columns(snapshots: Sequence[Snapshot], stretch: Stretch) -> list[Snapshot | None]:
    """Each column has the fullest snapshot that was taken in it, or else the one that still stood."""
    columns: list[Snapshot | None] = [None] * stretch.columns
    ends = [*(later.at for later in snapshots[1:]), stretch.end]
    for snapshot, end in zip(snapshots, ends, strict=False):
        if (end := min(end, snapshot.at + snapshot.seconds + _HOLDS_SECONDS)) < stretch.start:
            continue
        first, last = stretch.column_of(snapshot.at), stretch.column_of(end)
        rival = columns[first]
        if not rival or stretch.column_of(rival.at) < first or used_mib(snapshot) >= used_mib(rival):
            columns[first] = snapshot
        columns[first + 1 : last + 1] = [snapshot] * (last - first)
    return columns


def _runs(values: Sequence[int | None]) -> Iterator[tuple[int, int, int]]:
    """(first column, columns, value) for each run of equal columns."""
    first = 0
    for value, run in groupby(values):
        width = len(list(run))
        if value is not None:
            yield first, width, value
        first += width


def held_mib(card: CardUse, colours: Colours) -> dict[Holder, int]:
    programs = {colours.program(name): mib for name, mib in sorted(card.programs_mib.items()) if name}
    models = {colours.model(name): mib for name, mib in sorted(card.models_mib.items())}
    unnamed_mib = card.unnamed_mib + card.programs_mib.get("", 0)
    return {_UNNAMED: unnamed_mib} | programs | {_GENERATOR: card.generator_mib} | models


def _legend(holders: Sequence[Holder]) -> str:
    keys = (f'<span><i style="background:{colour}"></i>{escape(name)}</span>' for name, colour in holders)
    return f'<div class="legend">{"".join(keys)}</div>'


def _picture(title: str, kind: str, shapes: str, columns: int) -> str:
    box = f'viewBox="0 0 {columns} {_HEIGHT}" preserveAspectRatio="none"'
    return f'<h3>{escape(title)}</h3><svg class="{kind}" {box} role="img" aria-label="{kind}">{shapes}</svg>'


def _memory_picture(index: str, cards: Mapping[int, CardUse], colours: Colours, columns: int) -> str:
    """`cards` is by column. Each holder's area reaches down to the axis, and those below it are painted over that."""
    scale_mib = max(1, *(max(card.total_mib, card.used_mib) for card in cards.values()))
    held = {column: held_mib(card, colours) for column, card in cards.items()}
    found = dict.fromkeys(holder for each in held.values() for holder, mib in each.items() if mib)
    holders = sorted(found, key=lambda holder: (holder[1] in _MODEL_COLOURS, holder == _GENERATOR, holder != _UNNAMED))
    if not (holders or index):
        return "<p>No model was seen on the GPU in this time.</p>"
    shapes, tops_mib = "", [0] * columns
    for holder in holders:
        tops_mib = [mib + held.get(column, {}).get(holder, 0) for column, mib in enumerate(tops_mib)]
        heights = [_HEIGHT - round(_HEIGHT * mib / scale_mib) for mib in tops_mib]
        outline = "".join(f"V{height}h{width}" for _, width, height in _runs(heights))
        shapes = f'<path fill="{holder[1]}" d="M0 {_HEIGHT}{outline}V{_HEIGHT}"/>{shapes}'
    title = f"GPU {index}" if index else "Ollama's models, with no GPU reading"
    return _picture(f"{title}: memory, up to {scale_mib / 1024:.1f} GiB", "memory", shapes, columns) + _legend(holders)


def _layers_picture(columns: Sequence[Snapshot | None], colours: Colours) -> str:
    shapes, models = "", [colours.model(name) for name in dict.fromkeys(n for s in columns if s for n in s.on_gpu)]
    for name, colour in models:
        percents = [snapshot.on_gpu.get(name) if snapshot else None for snapshot in columns]
        # Both ends keep a little way from the frame.
        lines = "".join(f"M{x} {95 - percent * 9 // 10}h{width}" for x, width, percent in _runs(percents))
        shapes += f'<path stroke="{colour}" d="{lines}"/>'
    title = "Layers on the GPU, from none to all"
    return _picture(title, "layers", shapes, len(columns)) + _legend(models) if models else ""


def _marks_and_counts(server: ServerReport, stretch: Stretch) -> tuple[str, str]:
    counts: Counter[str] = Counter()
    places: dict[str, dict[int, int]] = defaultdict(dict)
    for event in server.events:
        if event.kind in _COUNTED and event.at >= stretch.start:
            counts[event.kind] += event.times
            column = stretch.column_of(event.at)
            places[event.kind][column // _COLUMNS_OF_A_MARK] = column
    rows = ""
    for kind in filter(places.__contains__, _COUNTED):
        percents = (100 * (column + 0.5) / stretch.columns for column in places[kind].values())
        marks = (f'<b style="left:{percent:.0f}%"></b>' for percent in percents)
        rows += f'<div class="marks {kind}">{"".join(marks)}</div>'
    keys = (f'<span class="{kind}"><b></b> {words}: {counts[kind]}</span>' for kind, words in _COUNTED.items())
    return rows, f'<div class="legend">{"".join(keys)}</div>'


def draw_stretch(server: ServerReport, stretch: Stretch, colours: Colours) -> str:
    marks, counts = _marks_and_counts(server, stretch)
    columns = _columns(server.snapshots, stretch)
    by_card: dict[str, dict[int, CardUse]] = defaultdict(dict)
    for column, snapshot in enumerate(columns):
        for card in snapshot.cards if snapshot else ():
            by_card[card.index][column] = card
    if not by_card:
        return f"<p>The cards were not looked at in this time.</p>{counts}"
    # A reading that was missed now and then needs no picture of its own.
    shown = {index: cards for index, cards in by_card.items() if index or len(by_card) == 1}
    pictures = [_memory_picture(index, cards, colours, stretch.columns) for index, cards in shown.items()]
    times = map(time_tag, (stretch.start, (stretch.start + stretch.end) / 2, stretch.end))
    axis = f'<div class="axis">{"".join(times)}</div>'
    return "".join([*pictures, _layers_picture(columns, colours), marks, axis, counts])
