"""gpu-scaler estimate A B: whether these models stay on the GPU side by side, and with how much context."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rich.table import Table

from gpu_scaler.cli.display import one_line_of, plain_console
from gpu_scaler.cli.estimating import Question, caveats
from gpu_scaler.cli.subjects import Shelf, Subject
from gpu_scaler.core.memory.cards import Memory
from gpu_scaler.core.memory.context import ladder
from gpu_scaler.core.memory.model import Sizing
from gpu_scaler.core.settings.names import model_key
from vram_estimator.answers import as_launched
from vram_estimator.pricing import Pricing
from vram_estimator.units import InputError, format_size

MOST_MODELS = 8
_STEP_TOKENS = 1024
# Unless OLLAMA_MAX_LOADED_MODELS says otherwise.
_MODELS_PER_CARD = 3


def _sizing(question: Question, context: int | None, free_bytes: Sequence[int]) -> Sizing:
    """An embedder keeps its own context, and so does any model if `context` is None."""
    profile, settings = question.subject.profile, question.settings
    if context and not profile.embeds:
        settings = replace(settings, context=context)
    return Sizing(Pricing(profile, as_launched(profile, settings, free_bytes)))


def _stay_in_this_order(questions: Sequence[Question], context: int | None) -> bool:
    """Ollama evicts by a cautious guess of its own, so it takes more than that their sizes add up to the card's."""
    cards = questions[0].room.cards
    for number, question in enumerate(questions):
        memory = Memory.of(cards)
        sizing = _sizing(question, context, memory.room_bytes)
        whole = sizing.total_layers
        if sizing.own_fit(memory) < whole or (number and not sizing.spares_others(whole, memory)):
            return False
        needs = zip(cards, sizing.need_bytes(whole, memory), strict=True)
        cards = tuple(replace(card, free_bytes=max(0, card.free_bytes - need)) for card, need in needs)
    return True


def _fit(questions: Sequence[Question], context: int | None) -> bool:
    """Whichever of them is loaded last."""
    if not (room := questions[0].room).cards:
        sizes = (_sizing(question, context, room.vram_bytes).pricing.estimate(-1).gpu_bytes for question in questions)
        return sum(sizes) <= sum(room.vram_bytes)
    return all(_stay_in_this_order([*questions[n:], *questions[:n]], context) for n in range(len(questions)))


@dataclass(frozen=True)
class Together:
    # By name, each with all its layers on the GPU.
    sizings: list[tuple[str, Sizing]]
    fit: bool
    # For each of them, as far as it was trained. 0 if they fit with none.
    most_context: int
    notes: list[str]


def questions_about(
    names: Sequence[str], find: Callable[[str], Subject | Shelf], ask: Callable[[Subject], Question]
) -> list[Question]:
    if len(names) > MOST_MODELS:
        raise InputError(f"{len(names)} models are past the limit of {MOST_MODELS}")
    subjects: dict[str, Subject] = {}
    for name in names:
        if isinstance(found := find(name), Shelf):
            raise InputError(f"{name!r} stands for several models; name one of them, as in hf.co/OWNER/REPO:QUANT")
        # Ollama runs one copy of a model, however it is spelled.
        subjects[model_key(found.name) if found.server else name] = found
    # What Ollama's models hold now counts as free, also if the first of these is a file.
    held_bytes = max(subject.held_bytes for subject in subjects.values())
    return [ask(replace(subject, held_bytes=held_bytes)) for subject in subjects.values()]


def together(questions: Sequence[Question]) -> Together:
    room = questions[0].room
    if questions[0].layers is not None or questions[0].draft:
        raise InputError("--layers and --draft go with one model")
    longest = max(ladder(question.subject.profile.trained_context)[-1] for question in questions)
    contexts = range(longest, 0, -_STEP_TOKENS)[::-1]
    count = bisect_left(contexts, True, key=lambda context: not _fit(questions, context))
    notes = [
        f"{each.subject.name}: {note}" for each in questions for note in caveats(each.subject.profile, each.settings)
    ]
    if len(questions) > _MODELS_PER_CARD * max(1, len(room.vram_bytes)):
        notes.append(f"Ollama keeps that many only with OLLAMA_MAX_LOADED_MODELS={len(questions)}.")
    return Together(
        [(question.subject.name, _sizing(question, None, room.vram_bytes)) for question in questions],
        _fit(questions, None),
        contexts[count - 1] if count else 0,
        [*notes, room.note],
    )


def together_as_json(answer: Together) -> dict[str, Any]:
    models = [
        {"name": name, "context": sizing.context, "gpu_bytes": sizing.pricing.estimate(-1).gpu_bytes}
        for name, sizing in answer.sizings
    ]
    return {"models": models, "fit_together": answer.fit, "most_context": answer.most_context, "notes": answer.notes}


def show_together(answer: Together) -> None:
    console, table = plain_console(), Table("Model", "Context", "GPU", box=None, pad_edge=False)
    for row in together_as_json(answer)["models"]:
        table.add_row(one_line_of(row["name"]), str(row["context"]), format_size(row["gpu_bytes"]))
    console.print(f"These models {'fit' if answer.fit else 'do not fit'} on the GPU together", style="bold")
    console.print(table)
    if answer.most_context:
        console.print(f"\nThey stay there together with a context of up to {answer.most_context} each.")
    else:
        console.print("\nNo shorter context helps, so they would take turns, at the cost of a load each time.")
    for note in answer.notes:
        console.print(one_line_of(note))
