"""Why a model runs with fewer layers than it could have, and what would help. No I/O."""

from dataclasses import dataclass, replace

from gpu_scaler.core.records import Explanation
from gpu_scaler.core.state import Cause, Placement
from gpu_scaler.policy.advice import context_remedy
from gpu_scaler.policy.facts import Facts
from gpu_scaler.policy.fresh_load import limit_reason
from gpu_scaler.policy.limits import Limits
from gpu_scaler.policy.making_do import claim_reason
from gpu_scaler.policy.other_programs import CALM_RANGE_BYTES
from gpu_scaler.policy.room import Room
from gpu_scaler.policy.stability import is_worthwhile
from vram_estimator.units import format_size

_RETURNS = "Speed returns by itself"
_SMALLER = "A smaller model or context (num_ctx) would be faster"
_TOO_LARGE = "This model is too large for the GPU"


@dataclass(frozen=True)
class _Hindrance:
    reason: str
    remedy: str
    is_about_the_context: bool = False


def slowness_of(placement: Placement, ceiling: int | None) -> str:
    """A user's own low count is their choice."""
    allowed_layers = placement.total_layers if ceiling is None else min(ceiling, placement.total_layers)
    return f"{placement.layers} layers at {placement.context}" if placement.layers < allowed_layers else ""


def explain_placement(facts: Facts, placement: Placement) -> Explanation:
    """The reason for a move is given to the first who is told of it. Later on, the cards are looked at again."""
    news = "" if placement.announced else placement.reason
    if not (slowness := slowness_of(placement, facts.ceiling)):
        return Explanation(news)
    found = _what_holds_it_back(facts, placement)
    # A fresh load that falls short of the user's num_gpu blames that, which may not be the cause.
    blames_the_ceiling = facts.ceiling is not None and placement.earlier_layers < 0 and found.is_about_the_context
    return Explanation(found.reason if blames_the_ceiling else news or found.reason, found.remedy, slowness)


def _what_holds_it_back(facts: Facts, placement: Placement) -> _Hindrance:
    limits = Limits(facts)
    if placement.cause is Cause.USER:
        return _Hindrance("Another chat set num_gpu", _RETURNS)
    if facts.claimed_for:
        return _Hindrance(claim_reason(facts.claimed_for), f"{_RETURNS} after that")
    if limits.room:
        return _as_the_cards_show(facts, limits, limits.room, placement)
    if placement.is_lowered:
        return _Hindrance(placement.reason or "GPU memory is still short", f"{_RETURNS} once there is room")
    has_used_a_gpu = bool(placement.layers or facts.state.most_layers or facts.others_most_room_bytes)
    if not has_used_a_gpu:
        return _Hindrance("Ollama found too little free GPU memory, or no GPU", _SMALLER)
    return _Hindrance("Ollama found too little free GPU memory", f"{_SMALLER}, or close other programs")


def _as_the_cards_show(facts: Facts, limits: Limits, room: Room, placement: Placement) -> _Hindrance:
    if placement.teaches or placement.cause is Cause.LESSON:
        return _Hindrance(placement.reason, _SMALLER)
    if _has_room_again(facts, limits, room, placement):
        return _Hindrance("GPU memory was short a moment ago", _RETURNS)
    layers_alone = _layers_in(replace(room, memory=room.memory.emptied()))
    others = _others_on_the_cards(facts, room) if layers_alone > placement.layers else None
    if others and layers_alone >= limits.allowed_layers:
        return others
    is_strict = facts.valves.tolerated_percent < 100 and placement.cause is Cause.PRESSURE
    too_large = _Hindrance(limit_reason(facts) if is_strict else _TOO_LARGE, _SMALLER)
    return _the_context(facts, room) or others or too_large


def _has_room_again(facts: Facts, limits: Limits, room: Room, placement: Placement) -> bool:
    would_be_raised = placement.is_lowered and is_worthwhile(facts, limits, placement.layers, room.best_count)
    # No error of the estimate explains half of the layers.
    was_loaded_in_a_squeeze = room.own_fit - placement.layers > placement.total_layers // 2
    return would_be_raised or was_loaded_in_a_squeeze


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
    if not (remedy := context_remedy(room.sizing, room.memory, facts.valves.tolerated_percent, facts.ceiling)):
        return None
    whole = room.sizing.pricing.estimate(-1)
    is_a_large_part = 10 * whole.kv_bytes > whole.gpu_bytes
    reason = f"The context takes {format_size(whole.kv_bytes)}" if is_a_large_part else _TOO_LARGE
    return _Hindrance(reason, remedy, is_about_the_context=True)


def _layers_in(room: Room) -> int:
    """What a load would come to there."""
    layers = min(room.own_fit, room.allowed_layers)
    return layers if room.tolerates(layers) else room.best_count
