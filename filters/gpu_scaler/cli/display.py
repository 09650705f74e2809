"""An estimate, drawn for people."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpu_scaler.cli.estimating import Answer, Placed, Question
from vram_estimator import CardShare, Estimate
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


def layers_cell(placed: Placed) -> str:
    return f"{placed.estimate.layers}{'*' if placed.settings.cpu_expert_blocks else ''}"


def rate_cell(placed: Placed) -> str:
    if not placed.rate:
        return ""
    return "-".join(f"{rate:.{rate < 10:d}f}" for rate in (placed.rate.least, placed.rate.most))


def show_legend(console: Console, rows: Sequence[Placed], speeds_note: str) -> None:
    if any(row.settings.cpu_expert_blocks for row in rows):
        console.print("* With experts in RAM.")
    if any(row.rate for row in rows):
        console.print(one_line_of(f"Tokens/s go from a full context to a short chat. {speeds_note}"))


def _show_contexts(console: Console, question: Question, asked_context: int) -> None:
    table = Table("Context", "Layers", "GPU", "RAM", "Tokens/s", box=None, pad_edge=False)
    for column in table.columns:
        column.justify = "right"
    longest = question.subject.profile.trained_context or 131072
    contexts = sorted({asked_context, *(c for c in (2048 << n for n in range(8)) if c <= longest)})
    rows = [question.placed_at(context) for context in contexts]
    for context, row in zip(contexts, rows, strict=True):
        sizes = format_size(row.estimate.gpu_bytes), format_size(row.estimate.ram_bytes)
        style = "bold" if context == asked_context else None
        table.add_row(str(context), layers_cell(row), *sizes, rate_cell(row), style=style)
    console.print(table)
    console.print()
    show_legend(console, rows, question.speeds_note)


def show_estimate(question: Question, answer: Answer) -> None:
    console, profile, found = plain_console(), question.subject.profile, answer.placed.estimate
    run, expert_blocks = resolve(profile, answer.placed.settings), answer.placed.settings.cpu_expert_blocks
    cache = f"{run.kv_cache_type} cache, flash attention {'on' if run.flash else 'off'}"
    experts = f", with the experts of {expert_blocks} in RAM" if expert_blocks else ""
    console.print(
        f"{one_line_of(question.subject.name)}: {found.layers} of {found.total_layers} layers on the GPU{experts}",
        style="bold",
    )
    console.print(
        f"{one_line_of(profile.architecture)} on {run.engine}, context {run.context}, batch {run.batch}, {cache}\n"
    )
    _show_cards(console, found, question.room.vram_bytes)
    _show_contexts(console, question, run.context)
    for note in answer.notes:
        console.print(f"\n{note}")
