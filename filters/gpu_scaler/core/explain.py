"""What people are told: why a model is slow or a reply failed, with the numbers and a remedy that works.

The log hears of a placement once, and each conversation once that it slows or that it has stopped slowing.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from gpu_scaler.core.cards import Memory
from gpu_scaler.core.context import RUNGS
from gpu_scaler.core.errors import EXPLANATIONS, Failure, FailureKind
from gpu_scaler.core.events import Explained, Outcome
from gpu_scaler.core.facts import Facts, Room
from gpu_scaler.core.first_load import limit_reason
from gpu_scaler.core.ledger import Cause, Placement
from gpu_scaler.core.model import Sizing
from gpu_scaler.core.moves import is_far_below_its_fit, most_room_of_others
from gpu_scaler.core.records import Audience, Explanation, Noted, layers_in_words
from gpu_scaler.core.series import CALM_RANGE_BYTES, WAVER_BYTES
from gpu_scaler.core.share import hold_reason
from gpu_scaler.core.view import ModelView
from vram_estimator.pricing import Pricing
from vram_estimator.settings import Settings
from vram_estimator.units import format_size, parse_size

_RETURNS = "Speed returns by itself"
_SMALLER = "A smaller model or context (num_ctx) would be faster"
_TOO_LARGE = "This model is too large for the GPU"
_NOTICEABLY_SLOWER = 1.15


@dataclass(frozen=True)
class _Hindrance:
    reason: str
    remedy: str
    is_about_the_context: bool = False


def _slowness_of(placement: Placement, ceiling: int | None) -> str:
    """A user's own low count is their choice."""
    allowed_layers = placement.total_layers if ceiling is None else min(ceiling, placement.total_layers)
    return f"{placement.layers} layers at {placement.context}" if placement.layers < allowed_layers else ""


def _explain(facts: Facts, placement: Placement) -> Explanation:
    """The reason for a move is given to the first who is told of it. Later on, the cards are looked at again."""
    news = "" if placement.announced else placement.reason
    if not (slowness := _slowness_of(placement, facts.ceiling)):
        return Explanation(news)
    found = _what_holds_it_back(facts, placement)
    # A fresh load that falls short of the user's num_gpu blames that, which may not be the cause.
    blames_the_ceiling = facts.ceiling is not None and placement.earlier_layers < 0 and found.is_about_the_context
    reason = found.reason if blames_the_ceiling else news or found.reason
    return Explanation(reason, found.remedy, slowness, _times_slower(facts, placement))


def _times_slower(facts: Facts, placement: Placement) -> float:
    if not facts.sizing:
        return 1
    costs = facts.costs
    return costs.token_seconds(placement.layers, placement.num_gpu) / costs.token_seconds(facts.allowed_layers, None)


def _slowdown_in_words(times: float) -> str:
    """Empty for one that nobody would notice."""
    return f", about {round(times, 1 if times < 3 else None):g} times slower" if times >= _NOTICEABLY_SLOWER else ""


def _what_holds_it_back(facts: Facts, placement: Placement) -> _Hindrance:
    if placement.cause is Cause.USER:
        return _Hindrance("Another chat set num_gpu", _RETURNS)
    if facts.waiting_for:
        return _Hindrance(hold_reason(facts.waiting_for), f"{_RETURNS} after that")
    if facts.room:
        return _as_the_cards_show(facts, facts.room, placement)
    if placement.is_lowered:
        return _Hindrance(placement.reason or "GPU memory is still short", f"{_RETURNS} once there is room")
    has_used_a_gpu = bool(placement.layers or facts.state.most_layers or most_room_of_others(facts))
    if not has_used_a_gpu:
        return _Hindrance("Ollama found too little free GPU memory, or no GPU", _SMALLER)
    return _Hindrance("Ollama found too little free GPU memory", f"{_SMALLER}, or close other programs")


def _as_the_cards_show(facts: Facts, room: Room, placement: Placement) -> _Hindrance:
    if placement.teaches or placement.cause is Cause.LESSON:
        return _Hindrance(placement.reason, _SMALLER)
    if _passed_over_the_card(room, placement):
        return _Hindrance("Ollama is not using the card", "Restart it")
    if _has_room_again(facts, room, placement):
        return _Hindrance("GPU memory was short a moment ago", _RETURNS)
    layers_alone = _layers_in(replace(room, memory=room.memory.emptied()))
    others = _others_on_the_cards(facts, room) if layers_alone > placement.layers else None
    if others and layers_alone >= facts.allowed_layers:
        return others
    is_strict = facts.valves.tolerated_percent < 100 and placement.cause is Cause.PRESSURE
    too_large = _Hindrance(limit_reason(facts) if is_strict else _TOO_LARGE, _SMALLER)
    return _the_context(facts, room) or others or too_large


def _has_room_again(facts: Facts, room: Room, placement: Placement) -> bool:
    would_be_raised = placement.is_lowered and facts.is_worthwhile(placement.layers, room.best_count)
    return would_be_raised or is_far_below_its_fit(room, placement)


def _passed_over_the_card(room: Room, placement: Placement) -> bool:
    """It loaded nothing there although the room was there already, as after a suspend or an update of the driver."""
    had_the_room = placement.room_measured and sum(placement.room_bytes) >= sum(room.memory.room_bytes) - WAVER_BYTES
    would_have_some = is_far_below_its_fit(room, placement.model_copy(update={"num_gpu": None}))
    return not placement.layers and placement.num_gpu != 0 and had_the_room and would_have_some


def _others_on_the_cards(facts: Facts, room: Room) -> _Hindrance | None:
    """None for no more than a desktop."""
    others_bytes = sum(card.total_bytes for card in room.memory.cards) - sum(room.memory.room_bytes)
    if others_bytes <= CALM_RANGE_BYTES:
        return None
    if 2 * facts.least_neighbour_bytes > others_bytes:
        return _Hindrance(f"Other models hold {format_size(others_bytes)} of the GPU", _SMALLER)
    held = format_size(others_bytes - facts.least_neighbour_bytes)
    return _Hindrance(f"Other programs hold {held} of the GPU", f"{_RETURNS} once other programs let go")


def _the_context(facts: Facts, room: Room) -> _Hindrance | None:
    if not (remedy := _context_remedy(room.sizing, room.memory, facts.valves.tolerated_percent, facts.ceiling)):
        return None
    whole = room.sizing.pricing.estimate(-1)
    is_a_large_part = 10 * whole.kv_bytes > whole.gpu_bytes
    reason = f"The context takes {format_size(whole.kv_bytes)}" if is_a_large_part else _TOO_LARGE
    return _Hindrance(reason, remedy, is_about_the_context=True)


def _layers_in(room: Room) -> int:
    """What a load would come to there."""
    layers = min(room.own_fit, room.allowed_layers)
    return layers if room.tolerates(layers) else room.best_count


def _remedies(sizing: Sizing, works: Callable[[Sizing], bool]) -> list[str]:
    settings = sizing.pricing.settings

    def works_with(changed: Settings) -> bool:
        return works(Sizing(Pricing(sizing.pricing.profile, changed), sizing.overhead_bytes))

    shorter = (rung for rung in (*reversed(RUNGS), 2048) if rung < sizing.context)
    context = next((rung for rung in shorter if works_with(replace(settings, context=rung))), None)
    kv = next(
        (t for t in ("q8_0", "q4_0") if works_with(replace(settings, kv_cache_type=t, flash_attention=True))), None
    )
    return ([f"a context (num_ctx) of {context}"] if context else []) + ([f"the {kv} KV cache"] if kv else [])


def _context_remedy(sizing: Sizing, memory: Memory, percent: float, ceiling: int | None) -> str:
    """What would put the model on the cards as they are now. Empty if it is not the context that keeps it off."""
    whole = sizing.total_layers if ceiling is None else min(ceiling, sizing.total_layers)

    def is_placed_whole(other: Sizing) -> bool:
        gets_there = other.own_fit(memory) == whole if ceiling is None else other.safe(whole, memory)
        return gets_there and other.fits(whole, memory, percent)

    if is_placed_whole(sizing) or not (remedies := _remedies(sizing, is_placed_whole)):
        return ""
    return f"{'All' if whole == sizing.total_layers else whole} fit with {' or '.join(remedies)}"


def as_a_lost_connection(failure: Failure) -> Failure:
    lead = "The connection to Ollama was lost. Check that Ollama is running, then continue the reply or ask again."
    return replace(failure, text=f"{lead} ({failure.text})")


def explained(failure: Failure, sizing: Sizing | None, memory: Memory | None) -> Failure:
    """Ollama's own words, and after them what to do about a loop or a lack of system memory."""
    if failure.model_looped:
        advice = "The model kept repeating itself. Regenerate the reply, or raise its temperature or repeat penalty."
        return replace(failure, text=f"{failure.text}. {advice}")
    if failure.kind is not FailureKind.SYSTEM_MEMORY:
        return failure
    advice = EXPLANATIONS[failure.kind][1]
    if sizing:
        whole = sizing.pricing.estimate(-1)
        needs = (
            f"This model needs {format_size(whole.weights_bytes + whole.ram_bytes)} for its weights and "
            f"{format_size(whole.kv_bytes)} for a {sizing.context}-token context"
        )
        if stated := re.search(r"available \(([\d.]+ [KMGT]iB)\)", failure.text):
            available = parse_size(stated[1]) + (sum(memory.room_bytes) if memory else 0)
            remedies = _remedies(sizing, lambda other: other.pricing.estimate(0).ram_bytes <= available)
            needs += f", and {format_size(available)} of {'GPU memory and RAM' if memory else 'RAM'} is free"
            advice = f"Free some memory, or use {' or '.join(remedies) or 'a smaller quantisation'}."
        advice = f"{needs}. {advice}"
    return replace(failure, text=f"{failure.text.rstrip('.')}. {advice}")


def _is_owed_to_the_log(placement: Placement, slowness: str) -> bool:
    """A count went into the history when it was decided."""
    return placement.num_gpu is None and not placement.is_logged and (bool(slowness) or not placement.announced)


def _is_owed_to_the_user(placement: Placement, slowness: str, told: str | None) -> bool:
    return told is not None and (told != slowness or not placement.announced)


def needs_explaining(placement: Placement, ceiling: int | None, told: str | None) -> bool:
    slowness = _slowness_of(placement, ceiling)
    is_owed = _is_owed_to_the_log(placement, slowness) or _is_owed_to_the_user(placement, slowness, told)
    return is_owed and placement.settled_at is not None


def explanation_of(view: ModelView, placement: Placement) -> Explanation:
    """It takes up to a few tenths of a second, so it runs in a thread, on a copy of the state."""
    return _explain(Facts(view, placement.options, placement, view.ceiling), placement)


def on_explained(view: ModelView, event: Explained) -> Outcome:
    if not (placement := view.in_force(event.placement)):
        return Outcome()
    reason, remedy, records = event.explanation.reason, event.explanation.remedy, []
    said = layers_in_words(placement.layers, placement.total_layers, placement.layers_without_experts)
    said += _slowdown_in_words(event.explanation.times_slower)
    line = ". ".join(filter(None, (f"{reason}: {said}" if reason else said[0].upper() + said[1:], remedy)))
    if _is_owed_to_the_log(placement, event.explanation.slowness):
        placement.is_logged = True
        records.append(Noted(line))
    if _is_owed_to_the_user(placement, event.explanation.slowness, event.told):
        placement.announced = True
        records.append(Noted(line, Audience.USER))
    return Outcome(records=tuple(records), placement=placement)
