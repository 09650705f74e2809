"""gpu-scaler estimate: the question about one model, and its answer."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from gpu_scaler.cli.machine import Room, room_here
from gpu_scaler.cli.speeds import SpeedFlags, speeds_for
from gpu_scaler.cli.subjects import Subject
from gpu_scaler.core.memory.cards import Memory
from gpu_scaler.core.memory.model import USUAL_LIMIT_PERCENT, Sizing
from vram_estimator import Estimate, InputError, Profile, Settings, fit
from vram_estimator.answers import as_launched
from vram_estimator.pricing import Pricing
from vram_estimator.scheduler import Scheduler
from vram_estimator.settings import resolve
from vram_estimator.speed import Rate, Speeds, rate_of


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
class Placed:
    """A load. `settings` has the batch that it gets, and the blocks whose experts are left in RAM."""

    settings: Settings
    estimate: Estimate
    # None for an embedder.
    rate: Rate | None

    @property
    def is_whole(self) -> bool:
        return self.estimate.layers == self.estimate.total_layers and not self.settings.cpu_expert_blocks


@dataclass(frozen=True)
class Question:
    subject: Subject
    settings: Settings
    room: Room
    # The count to price. None asks how the model would be loaded.
    layers: int | None
    draft: Profile | None
    speeds: Speeds
    speeds_note: str

    def _pricing(self, settings: Settings) -> Pricing:
        return Pricing(self.subject.profile, settings, self.draft)

    def _as_launched(self, settings: Settings) -> Settings:
        return as_launched(self.subject.profile, settings, self.room.vram_bytes)

    def most_layers(self, settings: Settings) -> int:
        """The highest num_gpu that fits."""
        return fit(self.subject.profile, settings, self.room.vram_bytes, draft=self.draft).layers

    def _fitted(self, settings: Settings) -> tuple[Settings, int]:
        """On cards, as in a first load under the filter: by Ollama's own fit, unless that would overfill one."""
        launched = self._as_launched(settings)
        if not self.room.cards:
            return launched, self.most_layers(launched)
        sizing, memory = Sizing(self._pricing(settings)), Memory.of(self.room.cards)
        layers = sizing.own_fit(memory)
        fits = sizing.fits(layers, memory, memory.brim_percent, hopeful=memory.fails_when_full)
        if not (fits or sizing.can_be_left_to_ollama(memory)):
            layers = sizing.most_under(memory, USUAL_LIMIT_PERCENT)
        return replace(launched, batch=sizing.held_batch(layers, memory) or launched.batch), layers

    def _with_experts_in_ram(self, settings: Settings) -> tuple[Settings, int]:
        """Those of as few blocks as let every layer be on the GPU."""
        profile = self.subject.profile

        def fitted_with(blocks: int) -> tuple[Settings, int]:
            return self._fitted(replace(settings, cpu_expert_blocks=blocks))

        counts = range(len(profile.blocks))
        found = fitted_with(bisect_left(counts, True, key=lambda n: fitted_with(n)[1] == profile.total_layers))
        return found if found[1] else self._fitted(settings)

    def placed_at(self, context: int) -> Placed:
        settings = replace(self.settings, context=context)
        if self.layers is not None:
            settings, layers = self._as_launched(settings), self.layers
        elif Scheduler(self._pricing(settings)).offloads_experts:
            settings, layers = self._with_experts_in_ram(settings)
        else:
            settings, layers = self._fitted(settings)
        pricing = self._pricing(settings)
        found = pricing.estimate(layers, self.room.vram_bytes)
        return Placed(settings, found, None if pricing.profile.embeds else rate_of(pricing, found.layers, self.speeds))


def question_about(
    given: Mapping[str, Any],
    room: Room | None,
    layers: int | None,
    draft: Profile | None,
    flags: SpeedFlags,
    subject: Subject,
) -> Question:
    """`given` has the settings that flags have named, and None for the others."""
    if room is None and layers is None:
        if not subject.on_this_machine:
            raise InputError("that Ollama is on another machine, whose GPU cannot be read from here; give --card")
        room = room_here(subject.held_bytes)
    room = room or Room((), "")
    speeds = speeds_for(flags, room.cards, room.is_read_here, subject.server)
    return Question(subject, subject.settings(**given), room, layers, draft, *speeds)


@dataclass(frozen=True)
class Answer:
    placed: Placed
    most_layers: int
    notes: list[str]


def _notes_on_the_fit(question: Question, placed: Placed, most_layers: int) -> list[str]:
    found, cards, notes = placed.estimate, question.room.vram_bytes, []
    if question.layers is not None:
        is_too_large = any(card.gpu_bytes > size for card, size in zip(found.cards, cards, strict=False))
        return ["That many layers do not fit."] if is_too_large else []
    if most_layers > found.layers or (most_layers == found.total_layers and not placed.is_whole):
        notes.append(f"Ollama leaves some memory free. With nothing else on the card, num_gpu {most_layers} would fit.")
    if len(cards) > 1 and question.settings.main_gpu is None:
        alone = replace(question, room=Room((max(cards),), "")).most_layers(question.settings)
        if alone > most_layers:
            notes.append(f"The engine's split overfills a small card. The largest alone holds {alone} layers.")
    return notes


def answer_to(question: Question) -> Answer:
    subject, context = question.subject, question.settings.context
    placed, notes = question.placed_at(context), caveats(subject.profile, question.settings)
    if subject.loaded_context == context:
        notes.append(f"It is loaded with a context of {context}, and is priced at that.")
    most_layers = question.most_layers(question.settings)
    notes += filter(None, [subject.origin, question.room.note, *_notes_on_the_fit(question, placed, most_layers)])
    return Answer(placed, most_layers, notes)


def as_json(question: Question, answer: Answer) -> dict[str, Any]:
    profile, placed = question.subject.profile, answer.placed
    found, run = placed.estimate, resolve(profile, placed.settings)
    return asdict(found) | {
        "gpu_bytes": found.gpu_bytes,
        "cards": [asdict(card) | {"gpu_bytes": card.gpu_bytes} for card in found.cards],
        "tensor_split": [card.layers for card in found.cards],
        "expert_blocks_in_ram": placed.settings.cpu_expert_blocks,
        "most_layers": answer.most_layers,
        "tokens_per_second": placed.rate and {name: round(rate, 2) for name, rate in placed.rate._asdict().items()},
        "speeds": question.speeds_note,
        "architecture": profile.architecture,
        "cautious": bool(_doubts(profile, placed.settings)),
        "engine": run.engine.name.lower(),
        "context": run.context,
        "batch": run.batch,
        "notes": answer.notes,
    }
