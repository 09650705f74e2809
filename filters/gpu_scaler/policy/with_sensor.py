"""The reasons to move a model that is loaded, when there is a reading of its cards."""

from dataclasses import replace

from gpu_scaler.core.cards import Memory
from gpu_scaler.core.state import Cause, Placement
from gpu_scaler.policy.eviction import eviction
from gpu_scaler.policy.facts import Facts
from gpu_scaler.policy.fresh_load import LESSON_REASON
from gpu_scaler.policy.limits import Limits
from gpu_scaler.policy.other_programs import (
    CALM_RANGE_BYTES,
    WAVER_BYTES,
    baseline_of,
    freed_bytes,
    growth_bytes,
    has_grown,
)
from gpu_scaler.policy.proposal import Proposal, count_in, keep_because, own_fit_in
from gpu_scaler.policy.room import Room
from gpu_scaler.policy.stability import is_worthwhile

# If it has to step down again soon, or by very little, it aims for 88% instead of 90%. Or every new peak would reload.
_GROWTH_POINTS = 2
_MOST_FAILED_RAISES = 3


def under_pressure(facts: Facts, loaded: Placement, memory: Memory) -> bool:
    valves, used = facts.valves, memory.used_percent
    if not loaded.layers or loaded.cause is Cause.LIFTED or used <= valves.scaling_start:
        return False
    if used > min(valves.tolerated_percent, memory.spill_percent):
        return True
    growth = growth_bytes(facts, baseline_of(loaded), memory)
    as_much_again_would_not_fit = growth > max(WAVER_BYTES, memory.headroom_bytes(valves.tolerated_percent))
    has_been_filled = growth > memory.noise_bytes and memory.is_full
    return as_much_again_would_not_fit or has_been_filled


def _for_pressure(facts: Facts, limits: Limits, room: Room, loaded: Placement) -> Proposal | None:
    valves, memory = facts.valves, room.memory
    if not under_pressure(facts, loaded, memory):
        return None
    why = f"GPU memory is {memory.used_percent:.0f}% full"
    if proposal := eviction(facts, why):
        return proposal
    would_fit_anew = limits.prefers_own_fit and has_grown(facts, loaded, memory) and room.own_fit <= room.cap
    if would_fit_anew and room.sizing.own_fit_stays_under(memory, valves.tolerated_percent):
        return own_fit_in(room, Cause.PRESSURE, why)
    is_creeping = memory.used_percent <= valves.scaling_start + _GROWTH_POINTS
    is_further_step = loaded.cause is Cause.PRESSURE and (is_creeping or facts.is_recent(loaded))
    fitting = room.sizing.most_under(memory, valves.scaling_start - (_GROWTH_POINTS if is_further_step else 0))
    return count_in(room, min(fitting, loaded.layers - valves.scaling_step), Cause.PRESSURE, why)


def _for_a_lesson(facts: Facts, limits: Limits, room: Room, loaded: Placement) -> Proposal | None:
    as_it_is = replace(room, memory=replace(room.memory, claimed_bytes=0))
    if loaded.layers <= as_it_is.cap or loaded.cause is Cause.LIFTED:
        return None
    layers = min(room.under_limit, loaded.layers - facts.valves.scaling_step)
    return eviction(facts, LESSON_REASON) or count_in(room, layers, Cause.LESSON, LESSON_REASON)


def _for_a_raise(facts: Facts, limits: Limits, room: Room, loaded: Placement) -> Proposal | None:
    if loaded.layers >= limits.allowed_layers:
        return None
    if limits.lasting_room and not limits.are_too_few(loaded.layers):
        room = limits.lasting_room
    if _is_as_ollama_left_it(facts, limits, room, loaded):
        return None
    was_freed = sum(room.memory.room_bytes) > sum(loaded.room_bytes) + room.memory.noise_bytes
    if _raises_keep_failing(facts, loaded) and not was_freed:
        return None
    why = "GPU memory is free again" if was_freed else "More of this model fits on the GPU"
    if was_freed or loaded.num_gpu is not None:
        if _may_return_to_own_fit(facts, limits, room, loaded):
            return own_fit_in(room, Cause.RAISE, why)
    elif not room.sizing.can_better_own_fit:
        return None
    return _higher_count(facts, limits, room, loaded, why)


def _raises_keep_failing(facts: Facts, loaded: Placement) -> bool:
    """The wait doubles with each raise that does not last."""
    return loaded.cause is Cause.FAILURE and facts.state.doublings >= _MOST_FAILED_RAISES


def _is_as_ollama_left_it(facts: Facts, limits: Limits, room: Room, loaded: Placement) -> bool:
    """With no filter it would stay, and other programs have given back no more than they do on a calm day."""
    is_our_concern = loaded.is_lowered or facts.valves.seek_more_layers or limits.are_too_few(loaded.layers)
    return not is_our_concern and freed_bytes(facts, loaded, room.memory) <= CALM_RANGE_BYTES


def _may_return_to_own_fit(facts: Facts, limits: Limits, room: Room, loaded: Placement) -> bool:
    # Going back above the limit is for when the program that forced the step has gone, not for when it dips.
    is_calm = sum(room.memory.room_bytes) + room.memory.noise_bytes >= loaded.calm_room_bytes
    is_allowed = (room.own_fit <= room.best_count or is_calm) and room.allows_own_fit
    is_preferred = room.own_fit >= room.best_count or limits.prefers_own_fit
    if not (is_allowed and is_preferred and is_worthwhile(facts, limits, loaded.layers, room.own_fit)):
        return False
    only_returning_pins = limits.pins_can_return and all(other.pinned for other in facts.neighbours)
    return not facts.neighbours or only_returning_pins or not room.own_fit_evicts


def _higher_count(facts: Facts, limits: Limits, room: Room, loaded: Placement, why: str) -> Proposal | None:
    keeps_better_fit = limits.prefers_own_fit and loaded.num_gpu is None and room.best_count < facts.total_layers
    if facts.has_untried_card or keeps_better_fit:
        return None
    # A raise is never worth an eviction.
    room = replace(room, spares_others=True) if facts.neighbours else room
    return count_in(room, room.best_count, Cause.RAISE, why)


# The first that applies is proposed.
_REASONS_TO_MOVE = (_for_pressure, _for_a_lesson, _for_a_raise)


def move_or_keep(facts: Facts, limits: Limits, room: Room, loaded: Placement) -> Proposal:
    proposals = (reason(facts, limits, room, loaded) for reason in _REASONS_TO_MOVE)
    return next(filter(None, proposals), keep_because("There is no pressure, and nothing to gain"))
