"""Placing a model with no reading of its cards. A remembered count could hang Ollama, so it is probed for first."""

from gpu_scaler.core.state import Cause, Placement
from gpu_scaler.policy.facts import Facts
from gpu_scaler.policy.fresh_load import LESSON_REASON, limit_reason
from gpu_scaler.policy.limits import Limits
from gpu_scaler.policy.other_programs import CALM_RANGE_BYTES
from gpu_scaler.policy.proposal import Method, Proposal, keep_because
from vram_estimator.units import GIB

_TRIES_WITH_EVIDENCE = 12
_TRIES_ON_A_HUNCH = 4
# What a small card has free beside a desktop.
_LEAST_USUAL_ROOM_BYTES = 3 * GIB


def blind_proposal(facts: Facts, limits: Limits, user_changed_count: bool) -> Proposal:
    room, loaded = limits.assumed_room, facts.loaded
    cap = limits.allowed_layers
    expected = min(cap, room.own_fit) if room else cap
    if room and not room.tolerates(expected):
        cap = expected = room.best_count
        may_stay = loaded and (loaded.layers <= cap or loaded.cause is Cause.LIFTED or room.tolerates(loaded.layers))
        if not may_stay:
            return Proposal(Method.PROBE, cap, Cause.PRESSURE, limit_reason(facts))
    if not loaded or user_changed_count:
        return _blind_load(facts, cap, expected)
    if loaded.layers >= expected:
        return keep_because("No more layers can be expected to fit")
    if facts.state.fruitless_raises >= _tries_worth_making(facts, limits, loaded):
        return keep_because("Nothing suggests that more layers would fit")
    return Proposal(Method.PROBE, cap, Cause.RAISE, "GPU memory is free again", expected_layers=expected)


def _tries_worth_making(facts: Facts, limits: Limits, loaded: Placement) -> int:
    """A try costs a reload, and most models that are partly in RAM are simply too large for the card."""
    if loaded.is_lowered:
        return _TRIES_WITH_EVIDENCE
    if not (sizing := facts.sizing):
        return _TRIES_ON_A_HUNCH

    def would_gain_in(card_bytes: int) -> bool:
        room_bytes = card_bytes - max(loaded.neighbour_bytes, facts.neighbour_bytes)
        return sizing.scheduler.own_fit([max(0, room_bytes)]) > loaded.layers

    # Ollama keeps back more for some models than for others, and estimates differ in their errors.
    seen_bytes = max(facts.state.most_room_bytes, facts.others_most_room_bytes * 3 // 4)
    if would_gain_in(seen_bytes - CALM_RANGE_BYTES):
        return _TRIES_WITH_EVIDENCE
    is_stuck_on_the_cpu = not loaded.layers and would_gain_in(_LEAST_USUAL_ROOM_BYTES)
    return _TRIES_ON_A_HUNCH if is_stuck_on_the_cpu or limits.assumed_room else 0


def _blind_load(facts: Facts, cap: int, expected: int) -> Proposal:
    last, loaded = facts.state.placement, facts.loaded
    if last and _is_a_step_that_worked(last) and last.layers < cap and facts.is_recent(last):
        return Proposal(Method.PROBE, last.layers, Cause.FAILURE, LESSON_REASON)
    user_lowered_count = loaded is not None and cap < loaded.layers
    if facts.ceiling and not user_lowered_count and (expected < cap or _is_in_doubt(facts, cap)):
        return Proposal(Method.PROBE, cap)
    return Proposal(Method.AS_ASKED, cause=Cause.OLLAMA if facts.ceiling is None else Cause.USER)


def _is_a_step_that_worked(placement: Placement) -> bool:
    return placement.cause is Cause.FAILURE and placement.num_gpu is not None and not placement.broken


def _is_in_doubt(facts: Facts, count: int) -> bool:
    """Whether a user's count has failed before, or was lowered while there was a reading."""
    failed_ceiling, last = facts.state.failed_ceiling, facts.state.placement
    if failed_ceiling is not None and count >= failed_ceiling:
        return True
    return bool(last and last.room_bytes and last.cause is not Cause.USER and last.layers < count)
