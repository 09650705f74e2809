"""gpu-scaler estimate: the question about one model, and its answer."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from gpu_scaler.cli.machine import Room, room_here
from gpu_scaler.cli.subjects import Subject
from vram_estimator import Estimate, InputError, Profile, Settings, estimate, fit
from vram_estimator.answers import as_launched
from vram_estimator.settings import resolve


def _doubts(profile: Profile, settings: Settings) -> list[str]:
    doubts = []
    if not resolve(profile, settings).measured:
        doubts.append(
            f"The architecture {profile.architecture!r} was never measured like this, so this is a cautious estimate."
        )
    if profile.is_guessed:
        doubts.append(
            "/api/show listed no tensors, so this is a guess that can be far off. Ollama 0.40 lists them when it is "
            'asked with "verbose": true.'
        )
    elif not profile.exact_sizes:
        doubts.append("The header does not give every tensor's type, so the weights are a cautious guess.")
    if profile.has_unseen_files:
        beside = "a draft model" if profile.has_unseen_draft else "an adapter"
        doubts.append(f"It also loads {beside}, which takes more memory and is not counted.")
    elif settings.predicted_tokens > 0 and not profile.prediction_blocks:
        doubts.append("It drafts tokens, but the header has no prediction blocks, so drafting is not counted.")
    return doubts


def caveats(profile: Profile, settings: Settings) -> list[str]:
    run, notes = resolve(profile, settings), _doubts(profile, settings)
    if run.drafted_tokens:
        notes.append(f"This includes drafting {run.drafted_tokens} tokens ahead, as draft_num_predict asks.")
    if run.context < settings.context:
        notes.append(f"Ollama cuts the context to the {run.context} tokens that the model was trained for.")
    if run.kv_cache_type != settings.kv_cache_type:
        notes.append(f"The {settings.kv_cache_type} cache needs flash attention to be on, so f16 is used.")
    return notes


@dataclass(frozen=True)
class Question:
    subject: Subject
    settings: Settings
    vram_bytes: tuple[int, ...]
    # The count to price. None asks for the most that fit.
    layers: int | None
    draft: Profile | None
    # What `vram_bytes` stands for.
    room_note: str = ""

    def estimate_at(self, context: int) -> Estimate:
        profile, settings = self.subject.profile, replace(self.settings, context=context)
        if self.layers is None:
            return fit(profile, settings, self.vram_bytes, draft=self.draft)
        return estimate(profile, settings, self.layers, self.vram_bytes, draft=self.draft)


def question_about(
    given: Mapping[str, Any], room: Room | None, layers: int | None, draft: Profile | None, subject: Subject
) -> Question:
    """`given` has the settings that flags have named, and None for the others."""
    if room is None and layers is None:
        if not subject.on_this_machine:
            raise InputError("that Ollama is on another machine, whose GPU cannot be read from here; give --card")
        room = room_here(subject.held_bytes)
    room = room or Room((), "")
    return Question(subject, subject.settings(**given), room.vram_bytes, layers, draft, room.note)


@dataclass(frozen=True)
class Answer:
    estimate: Estimate
    notes: list[str]


def answer_to(question: Question) -> Answer:
    cards, context = question.vram_bytes, question.settings.context
    found, notes = question.estimate_at(context), caveats(question.subject.profile, question.settings)
    if question.subject.loaded_context == context:
        notes.append(f"It is loaded with a context of {context}, and is priced at that.")
    notes += filter(None, [question.subject.origin, question.room_note])
    if question.layers is not None:
        if any(card.gpu_bytes > size for card, size in zip(found.cards, cards, strict=False)):
            notes.append("That many layers do not fit.")
    elif len(cards) > 1 and question.settings.main_gpu is None:
        alone = replace(question, vram_bytes=(max(cards),)).estimate_at(context)
        if alone.layers > found.layers:
            notes.append(f"The engine's split overfills a small card. The largest alone holds {alone.layers} layers.")
    return Answer(found, notes)


def as_json(question: Question, answer: Answer) -> dict[str, Any]:
    subject, found = question.subject, answer.estimate
    settings = as_launched(subject.profile, question.settings, question.vram_bytes)
    run = resolve(subject.profile, settings)
    return asdict(found) | {
        "gpu_bytes": found.gpu_bytes,
        "cards": [asdict(card) | {"gpu_bytes": card.gpu_bytes} for card in found.cards],
        "tensor_split": [card.layers for card in found.cards],
        "architecture": subject.profile.architecture,
        "cautious": bool(_doubts(subject.profile, settings)),
        "engine": run.engine.name.lower(),
        "context": run.context,
        "batch": run.batch,
        "notes": answer.notes,
    }
