"""gpu-scaler estimate, for several models: those that are installed, or a repository's quantisations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rich.table import Table

from gpu_scaler.cli.display import layers_cell, one_line_of, plain_console, rate_cell, show_legend
from gpu_scaler.cli.estimating import Answer, Question, answer_to, as_json
from gpu_scaler.cli.subjects import Shelf, Subject
from vram_estimator.units import InputError, format_size


@dataclass(frozen=True)
class Comparison:
    shelf: Shelf
    rows: list[tuple[Question, Answer]]

    @property
    def best(self) -> str | None:
        """The largest quantisation that is wholly on the GPU."""
        whole = [asked.subject for asked, answer in self.rows if answer.placed.is_whole]
        is_a_choice = self.shelf.are_alternatives and whole and self.rows[0][0].layers is None
        return max(whole, key=lambda subject: subject.download_bytes).name if is_a_choice else None


def compare(shelf: Shelf, question_about: Callable[[Subject], Question]) -> Comparison:
    rows = []
    for question in map(question_about, shelf.subjects):
        try:
            rows.append((question, answer_to(question)))
        except InputError as error:
            shelf.skipped[question.subject.name] = str(error)
    if not rows:
        raise InputError(next(iter(shelf.skipped.values())))
    return Comparison(shelf, rows)


def comparison_as_json(comparison: Comparison) -> dict[str, Any]:
    models = [
        {"name": question.subject.name, "download_bytes": question.subject.download_bytes} | as_json(question, answer)
        for question, answer in comparison.rows
    ]
    return {"models": models, "best": comparison.best, "skipped": comparison.shelf.skipped}


def show_comparison(comparison: Comparison) -> None:
    console, shelf, best = plain_console(), comparison.shelf, comparison.best
    heads = "Model", *["Download"] * shelf.are_alternatives, "Context", "Layers", "GPU", "RAM", "Tokens/s", ""
    table = Table(*heads, box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for question, answer in comparison.rows:
        subject, found, facts = question.subject, answer.placed.estimate, as_json(question, answer)
        download = [format_size(subject.download_bytes)] if shelf.are_alternatives else []
        marks = {
            "best that fits": subject.name == best,
            "loaded": subject.loaded_context,
            "cautious": facts["cautious"],
        }
        table.add_row(
            one_line_of(subject.name),
            *download,
            str(facts["context"]),
            f"{layers_cell(answer.placed)}/{found.total_layers}",
            format_size(found.gpu_bytes),
            format_size(found.ram_bytes),
            rate_cell(answer.placed),
            ", ".join(mark for mark, applies in marks.items() if applies),
            style="bold" if subject.name == best else None,
        )
    console.print(one_line_of(shelf.title), style="bold")
    console.print(table)
    for name, reason in shelf.skipped.items():
        console.print(one_line_of(f"Skipped {name}: {reason}"))
    if shelf.are_alternatives and not best and comparison.rows[0][0].layers is None:
        console.print("\nNone fits wholly on the GPU at this context.")
    first = comparison.rows[0][0]
    console.print(f"\n{first.room.note}")
    show_legend(console, [answer.placed for _, answer in comparison.rows], first.speeds_note)
