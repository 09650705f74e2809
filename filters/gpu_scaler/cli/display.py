"""An estimate, drawn for people."""

from collections.abc import Callable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpu_scaler.cli.estimating import Answer, Question
from vram_estimator import CardShare, Estimate
from vram_estimator.answers import as_launched
from vram_estimator.settings import resolve
from vram_estimator.units import format_size

_BAR_WIDTH = 40
# (name, field, letter, colour). The letters differ, so that the bar reads without colour too.
_PARTS = (
    ("weights", "weights_bytes", "█", "blue"),
    ("cache", "kv_bytes", "▓", "green"),
    ("compute", "compute_bytes", "▒", "yellow"),
)


def plain_console(stderr: bool = False) -> Console:
    """Names of files and models may hold brackets, which Rich would take for markup."""
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def one_line_of(text: str) -> str:
    """Names come from servers, and must not steer a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _bar(card: CardShare, room_bytes: int) -> Text:
    bar, drawn, scale = Text(), 0, max(room_bytes, card.gpu_bytes, 1)
    for _, name, letter, colour in _PARTS:
        drawn += getattr(card, name)
        bar.append(letter * (round(_BAR_WIDTH * drawn / scale) - len(bar)), colour)
    return bar.append("·" * (_BAR_WIDTH - len(bar)), "dim")


def _show_cards(console: Console, found: Estimate, vram_bytes: Sequence[int]) -> None:
    for index, card in enumerate(found.cards if vram_bytes or found.layers else ()):
        room = vram_bytes[index] if vram_bytes else 0
        of = f" of {format_size(room)}" if vram_bytes else ""
        layers = f", {card.layers} layers" if len(found.cards) > 1 else ""
        console.print(Text.assemble(f"GPU {index}  ", _bar(card, room), f"  {format_size(card.gpu_bytes)}{of}{layers}"))
    if found.layers:
        legend = Text("       ")
        for label, name, letter, colour in _PARTS:
            legend.append(letter, colour).append(f" {label} {format_size(getattr(found, name))}  ")
        console.print(legend)
    console.print(f"RAM    {format_size(found.ram_bytes)}\n")


def _by_context(answer_at: Callable[[int], Estimate], asked_context: int, longest: int) -> Table:
    table = Table("Context", "Layers", "GPU", "RAM", box=None, pad_edge=False)
    for column in table.columns:
        column.justify = "right"
    for context in sorted({asked_context, *(c for c in (2048 << n for n in range(8)) if c <= longest)}):
        row = answer_at(context)
        cells = (str(context), str(row.layers), format_size(row.gpu_bytes), format_size(row.ram_bytes))
        table.add_row(*cells, style="bold" if context == asked_context else None)
    return table


def show_estimate(question: Question, answer: Answer) -> None:
    console, profile, found = plain_console(), question.subject.profile, answer.estimate
    run = resolve(profile, as_launched(profile, question.settings, question.vram_bytes))
    cache = f"{run.kv_cache_type} cache, flash attention {'on' if run.flash else 'off'}"
    console.print(
        f"{one_line_of(question.subject.name)}: {found.layers} of {found.total_layers} layers on the GPU", style="bold"
    )
    console.print(
        f"{one_line_of(profile.architecture)} on {run.engine}, context {run.context}, batch {run.batch}, {cache}\n"
    )
    _show_cards(console, found, question.vram_bytes)
    console.print(_by_context(question.estimate_at, run.context, profile.trained_context or 131072))
    for note in answer.notes:
        console.print(f"\n{note}")
