"""When a load goes through as it came. An estimate can be off, so with no cause to step in, Ollama knows best."""

from dataclasses import replace

from gpu_scaler.core.state import Cause
from gpu_scaler.policy.facts import Facts
from gpu_scaler.policy.limits import Limits
from gpu_scaler.policy.other_programs import CALM_RANGE_BYTES, growth_bytes
from gpu_scaler.policy.proposal import Method, Proposal, count_in, own_fit_in
from gpu_scaler.policy.room import Room
from vram_estimator.units import MIB

# A user's count is tried as it is if the estimate, never checked against a load, is all that speaks against it.
_DOUBT_PERCENT = 10
_LEAST_ROOM_TO_START_BYTES = 256 * MIB


def hands_off(facts: Facts, limits: Limits, room: Room) -> Proposal | None:
    """None if there is a cause to step in."""
    if _has_limits_that_ollama_lacks(facts, limits) or _is_ollama_behind_the_times(facts, room):
        return None
    if room.makes_ollama_evict(limits.allowed_layers):
        room = replace(room, memory=room.memory.after_freeing(facts.neighbour_bytes))
    if facts.ceiling is not None:
        return Proposal(Method.AS_ASKED, limits.allowed_layers, Cause.USER) if _may_fit(facts, limits, room) else None
    if _cannot_even_start(room):
        return count_in(room, 0, Cause.PRESSURE, "Other programs have filled the GPU")
    is_misled = room.memory.spill_percent < 100 or room.sizing.is_blind_to_other_programs(room.memory)
    if (is_misled and not room.tolerates_own_fit) or limits.are_too_few(room.own_fit):
        return None
    return own_fit_in(room, Cause.OLLAMA)


def _has_limits_that_ollama_lacks(facts: Facts, limits: Limits) -> bool:
    admin_asks_for_more = facts.valves.tolerated_percent < 100 or facts.valves.seek_more_layers
    return admin_asks_for_more or limits.beside_pins or bool(facts.lessons) or facts.unmet_claim_bytes > 0


def _is_ollama_behind_the_times(facts: Facts, room: Room) -> bool:
    """From 0.30 on it evicts by the free memory at its last load, and would squeeze a model in beside an idle one."""
    if not (facts.neighbours and facts.last_load and room.sizing.engine.fits_itself):
        return False
    return growth_bytes(facts, facts.last_load, room.memory) > CALM_RANGE_BYTES


def _cannot_even_start(room: Room) -> bool:
    """llama-server's own fit computes on the card even with no layer there, and fails if it has no room for that."""
    return room.sizing.engine.fits_itself and max(room.memory.room_bytes) < _LEAST_ROOM_TO_START_BYTES


def _may_fit(facts: Facts, limits: Limits, room: Room) -> bool:
    layers, sizing, failed_ceiling = limits.allowed_layers, room.sizing, facts.state.failed_ceiling
    has_failed_before = failed_ceiling is not None and layers >= failed_ceiling
    is_worth_a_try = not (sizing.measured or has_failed_before or room.memory.spill_percent < 100)
    least_need_bytes = sizing.pricing.estimate(layers).gpu_bytes * (100 - _DOUBT_PERCENT) // 100
    is_in_doubt = is_worth_a_try and least_need_bytes <= sum(room.memory.room_bytes)
    return room.is_safe(layers) and (room.tolerates(layers) or is_in_doubt)
