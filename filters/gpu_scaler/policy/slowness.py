"""Why a model runs with fewer layers than it could have, and what would help. No I/O."""

from dataclasses import replace

from gpu_scaler.domain.records import Explanation
from gpu_scaler.domain.state import Cause, Placement
from gpu_scaler.policy.advice import context_remedy
from gpu_scaler.policy.facts import Facts
from gpu_scaler.policy.limits import Limits
from gpu_scaler.policy.other_programs import CALM_RANGE_BYTES
from gpu_scaler.policy.room import Room
from gpu_scaler.policy.stability import is_worthwhile
from vram_estimator.units import format_size

_RETURNS = "Speed returns by itself"
_SMALLER = "A smaller model or context (num_ctx) would be faster"


def slowness_of(placement: Placement, ceiling: int | None) -> str:
    """A user's own low count is their choice."""
    allowed_layers = placement.total_layers if ceiling is None else min(ceiling, placement.total_layers)
    return f"{placement.layers} layers at {placement.context}" if placement.layers < allowed_layers else ""


def explain_placement(facts: Facts, placement: Placement) -> Explanation:
    """The reason for a move is given to the first who is told of it. Later on, the cards are looked at again."""
    if not (slowness := slowness_of(placement, facts.ceiling)):
        return Explanation(placement.reason if not placement.announced else "")
    limits = Limits(facts)
    if placement.cause is Cause.USER:
        reason, remedy = "Another chat set num_gpu", _RETURNS
    elif limits.room:
        reason, remedy = _as_the_cards_show(facts, limits, limits.room, placement)
    elif placement.is_lowered:
        reason, remedy = placement.reason or "GPU memory is still short", f"{_RETURNS} once there is room"
    else:
        reason, remedy = "Ollama found too little free GPU memory", f"{_SMALLER}, or close other programs"
    return Explanation(reason, remedy, slowness)


def _as_the_cards_show(facts: Facts, limits: Limits, room: Room, placement: Placement) -> tuple[str, str]:
    news = "" if placement.announced else placement.reason
    if placement.cause in (Cause.FAILURE, Cause.LESSON, Cause.LIFTED) and not news and room.cap <= placement.layers:
        return placement.reason, _SMALLER
    if placement.is_lowered and is_worthwhile(facts, limits, placement.layers, room.best_count):
        return news or "GPU memory was short a moment ago", _RETURNS
    others_bytes = sum(card.total_bytes for card in room.memory.cards) - sum(room.memory.room_bytes)
    alone = replace(room, memory=room.memory.emptied())
    others_cost_layers = others_bytes > CALM_RANGE_BYTES and _layers_in(alone) > placement.layers
    remedy = context_remedy(room.sizing, room.memory, facts.valves.tolerated_percent, facts.ceiling)
    is_whole_alone = _layers_in(alone) >= limits.allowed_layers
    if remedy and not (others_cost_layers and is_whole_alone):
        cache = format_size(room.sizing.pricing.estimate(-1).kv_bytes)
        return (news if placement.earlier_layers >= 0 else "") or f"The context takes {cache} of GPU memory", remedy
    if not others_cost_layers:
        is_strict = facts.valves.tolerated_percent < 100 and placement.cause is Cause.PRESSURE
        return news or (placement.reason if is_strict else "This model is too large for the GPU"), _SMALLER
    if 2 * facts.least_neighbour_bytes > others_bytes:
        return news or f"Other models hold {format_size(others_bytes)} of the GPU", _SMALLER
    held = format_size(others_bytes - facts.least_neighbour_bytes)
    return news or f"Other programs hold {held} of the GPU", f"{_RETURNS} after they close"


def _layers_in(room: Room) -> int:
    """What a load would come to there."""
    layers = min(room.own_fit, room.allowed_layers)
    return layers if room.tolerates(layers) else room.best_count
