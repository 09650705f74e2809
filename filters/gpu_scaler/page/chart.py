"""One stretch of a server's history, drawn as SVG that stretches to any width. Its labels are HTML."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from html import escape

from gpu_scaler.core.history import CRASH, HAND_OVER, LOAD, CardUse, Entry, Snapshot, used_mib
from gpu_scaler.page.text import entry_in_words

_COLUMNS, _HEIGHT = 300, 100
# A snapshot stands for the time until the next, but no longer than this.
_HOLDS_SECONDS = 90
_MODEL_COLOURS = ("#3b82f6", "#14b8a6", "#6366f1", "#22c55e", "#0ea5e9", "#84cc16")
_PROGRAM_COLOURS = ("#f59e0b", "#f97316", "#b45309", "#eab308")
_GENERATOR, _UNNAMED = ("image generator", "#d946ef"), ("other programs", "#9ca3af")
_SIGNS = {LOAD: "\u25b2", HAND_OVER: "\u25c6", CRASH: "\u2716"}
# Marks that would lie on top of each other are drawn as one.
_MARK_PLACES = 60

# (name, colour)
Holder = tuple[str, str]


@dataclass(frozen=True)
class Stretch:
    start: float
    end: float

    def place_of(self, at: float, places: int = _COLUMNS) -> int:
        return max(0, min(places - 1, int((at - self.start) / (self.end - self.start) * places)))


def time_tag(at: float) -> str:
    """The page's script puts it into the reader's time zone."""
    return f'<time data-at="{at:.0f}">{datetime.fromtimestamp(at, UTC):%a %H:%M} UTC</time>'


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
    columns: list[Snapshot | None] = [None] * _COLUMNS
    ends = [*(later.at for later in snapshots[1:]), stretch.end]
    for snapshot, end in zip(snapshots, ends, strict=False):
        if (end := min(end, snapshot.at + _HOLDS_SECONDS)) < stretch.start:
            continue
        first, last = stretch.place_of(snapshot.at), stretch.place_of(end)
        rival = columns[first]
        if not rival or stretch.place_of(rival.at) < first or used_mib(snapshot) >= used_mib(rival):
            columns[first] = snapshot
        columns[first + 1 : last + 1] = [snapshot] * (last - first)
    return columns


def _runs(values: Sequence[tuple[int, int] | None]) -> Iterator[tuple[int, int, int, int]]:
    """(first column, columns, bottom, top) for each run of equal columns."""
    first = 0
    for column, value in enumerate([*values[1:], None], 1):
        if (run := values[first]) != value or column == len(values):
            if run:
                yield first, column - first, *run
            first = column


def _held_mib(card: CardUse, colours: Colours) -> dict[Holder, int]:
    """From the bottom of the picture up."""
    programs = {colours.program(name): mib for name, mib in sorted(card.programs_mib.items())}
    models = {colours.model(name): mib for name, mib in sorted(card.models_mib.items())}
    return {_UNNAMED: card.unnamed_mib} | programs | {_GENERATOR: card.generator_mib} | models


def _legend(holders: Sequence[Holder]) -> str:
    keys = (f'<span><i style="background:{colour}"></i>{escape(name)}</span>' for name, colour in holders)
    return f'<div class="legend">{"".join(keys)}</div>'


def _picture(title: str, kind: str, shapes: str) -> str:
    box = f'viewBox="0 0 {_COLUMNS} {_HEIGHT}" preserveAspectRatio="none"'
    return f'<h3>{escape(title)}</h3><svg class="{kind}" {box} role="img" aria-label="{escape(title)}">{shapes}</svg>'


def _memory_picture(index: str, cards: Mapping[int, CardUse], colours: Colours) -> str:
    """`cards` is by column."""
    scale_mib = max(1, *(max(card.total_mib, card.used_mib) for card in cards.values()))
    bands: dict[Holder, list[tuple[int, int] | None]] = defaultdict(lambda: [None] * _COLUMNS)
    for column, card in cards.items():
        below_mib = 0
        for holder, mib in _held_mib(card, colours).items():
            bottom, top = (round(_HEIGHT * each / scale_mib) for each in (below_mib, below_mib + mib))
            if top > bottom:
                bands[holder][column] = bottom, top
            below_mib += mib
    shapes = ""
    for (_, colour), band in bands.items():
        boxes = (f"M{x} {_HEIGHT - top}h{width}v{top - bottom}h-{width}z" for x, width, bottom, top in _runs(band))
        shapes += f'<path fill="{colour}" d="{"".join(boxes)}"/>'
    title = f"GPU {index}" if index else "Ollama's models, with no GPU reading"
    return _picture(f"{title}: memory, up to {scale_mib / 1024:.1f} GiB", "memory", shapes) + _legend(list(bands))


def _layers_picture(columns: Sequence[Snapshot | None], colours: Colours) -> str:
    shapes = ""
    for name in dict.fromkeys(name for snapshot in columns if snapshot for name in snapshot.on_gpu):
        percents = [(0, each.on_gpu[name]) if each and name in each.on_gpu else None for each in columns]
        # Both ends keep a little way from the frame.
        lines = "".join(f"M{x} {95 - percent * 9 // 10}h{width}" for x, width, _, percent in _runs(percents))
        shapes += f'<path stroke="{colours.model(name)[1]}" d="{lines}"/>'
    return _picture("Layers on the GPU: all at the top, none at the bottom", "layers", shapes)


def _mark(entry: Entry, stretch: Stretch) -> str:
    percent = 100 * stretch.place_of(entry.at) / _COLUMNS
    return f'<b style="left:{percent:.1f}%" title="{escape(entry_in_words(entry))}">{_SIGNS[entry.kind]}</b>'


def _marks(entries: Sequence[Entry], stretch: Stretch) -> str:
    rows = ""
    for kind in _SIGNS:
        shown = [entry for entry in entries if entry.kind == kind and entry.at >= stretch.start]
        latest = {stretch.place_of(entry.at, _MARK_PLACES): entry for entry in shown}
        marks = (_mark(entry, stretch) for entry in latest.values())
        rows += f'<div class="marks {kind}">{"".join(marks)}</div>' if shown else ""
    return rows


def _counts(entries: Sequence[Entry], stretch: Stretch) -> str:
    words = {LOAD: "loads", HAND_OVER: "hand-overs", CRASH: "crashed requests"}
    counts = {
        kind: sum(each.times for each in entries if each.kind == kind and each.at >= stretch.start) for kind in words
    }
    keys = (
        f'<span><b class="{kind}">{_SIGNS[kind]}</b> {words[kind]}: {count}</span>' for kind, count in counts.items()
    )
    return f'<div class="legend">{"".join(keys)}</div>'


def draw_stretch(snapshots: Sequence[Snapshot], entries: Sequence[Entry], stretch: Stretch, colours: Colours) -> str:
    columns = _columns(snapshots, stretch)
    by_card: dict[str, dict[int, CardUse]] = defaultdict(dict)
    for column, snapshot in enumerate(columns):
        for card in snapshot.cards if snapshot else ():
            by_card[card.index][column] = card
    if not by_card:
        return "<p>Nothing was recorded in this time.</p>"
    # A reading that was missed now and then needs no picture of its own.
    pictures = [
        _memory_picture(index, cards, colours) for index, cards in by_card.items() if index or len(by_card) == 1
    ]
    times = map(time_tag, (stretch.start, (stretch.start + stretch.end) / 2, stretch.end))
    axis = f'<div class="axis">{"".join(times)}</div>'
    return "".join(
        [*pictures, _layers_picture(columns, colours), _marks(entries, stretch), axis, _counts(entries, stretch)]
    )
