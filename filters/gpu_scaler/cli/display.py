"""An estimate, drawn for people."""

from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpu_scaler.cli.estimating import Subject
from vram_estimator import CardShare, Estimate, Profile, Settings, estimate, fit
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


def _bar(card: CardShare, room_bytes: int) -> Text:
    bar, drawn, scale = Text(), 0, max(room_bytes, card.gpu_bytes, 1)
    for _, name, letter, colour in _PARTS:
        drawn += getattr(card, name)
        bar.append(letter * (round(_BAR_WIDTH * drawn / scale) - len(bar)), colour)
    return bar.append("·" * (_BAR_WIDTH - len(bar)), "dim")


def show_estimate(
    subject: Subject,
    settings: Settings,
    found: Estimate,
    vram_bytes: Sequence[int],
    fitted: bool,
    notes: list[str],
    draft: Profile | None,
) -> None:
    console, profile = plain_console(), subject.profile
    run = resolve(profile, as_launched(profile, settings, vram_bytes))
    cache = f"{run.kv_cache_type} cache, flash attention {'on' if run.flash else 'off'}"
    console.print(f"{subject.name}: {found.layers} of {found.total_layers} layers on the GPU", style="bold")
    console.print(f"{profile.architecture} on {run.engine}, context {run.context}, batch {run.batch}, {cache}\n")
    for index, card in enumerate(found.cards if vram_bytes or found.layers else ()):
        room = vram_bytes[index] if vram_bytes else 0
        of = f" of {format_size(room)}" * bool(vram_bytes) + f", {card.layers} layers" * (len(found.cards) > 1)
        console.print(Text.assemble(f"GPU {index}  ", _bar(card, room), f"  {format_size(card.gpu_bytes)}{of}"))
    if found.layers:
        parts = [
            ((letter, colour), f" {label} {format_size(getattr(found, name))}  ")
            for label, name, letter, colour in _PARTS
        ]
        console.print(Text.assemble("       ", *(piece for part in parts for piece in part)))
    console.print(f"RAM    {format_size(found.ram_bytes)}\n")

    table = Table("Context", "Layers", "GPU", "RAM", box=None, pad_edge=False)
    for column in table.columns:
        column.justify = "right"
    longest = profile.trained_context or 131072
    for context in sorted({run.context, *(c for c in (2048 << n for n in range(8)) if c <= longest)}):
        other = replace(settings, context=context)
        row = (
            fit(profile, other, vram_bytes, draft=draft)
            if fitted
            else estimate(profile, other, found.layers, vram_bytes, draft=draft)
        )
        cells = (str(context), str(row.layers), format_size(row.gpu_bytes), format_size(row.ram_bytes))
        table.add_row(*cells, style="bold" if context == run.context else None)
    console.print(table)
    for note in notes:
        console.print(f"\n{note}")
