"""Placing a model that has to be loaded anyway, with a sensor. Any count is free then."""

from dataclasses import replace

from gpu_scaler.core.state import Cause
from gpu_scaler.policy.eviction import eviction
from gpu_scaler.policy.facts import Facts
from gpu_scaler.policy.hands_off import hands_off
from gpu_scaler.policy.limits import Limits
from gpu_scaler.policy.proposal import Method, Proposal, count_in, own_fit_in
from gpu_scaler.policy.room import Room
from gpu_scaler.policy.stability import is_worthwhile

LESSON_REASON = "This model ran out of GPU memory earlier"


def limit_reason(facts: Facts) -> str:
    return f"Keeping GPU memory under {facts.valves.scaling_start:g}%"


def fresh_load(facts: Facts, limits: Limits, room: Room) -> Proposal:
    if proposal := hands_off(facts, limits, room):
        return proposal
    # From 0.30 on, Ollama leaves layers in RAM for the sake of its reserve even while it thinks that all would fit.
    own_fit_falls_short = facts.ceiling is None and room.own_fit < room.cap
    crowded = _is_crowded(room, own_fit_falls_short)
    if crowded and (proposal := eviction(facts, "Making room on the GPU")) and _would_gain_by_it(facts, limits, room):
        return proposal
    if proposal := _ahead_of_returning_pins(facts, limits, room):
        return proposal
    if crowded:
        return _after_ollamas_evictions(facts, limits, room)
    return _placed(facts, limits, room, completes_own_fit=bool(facts.neighbours) and own_fit_falls_short)


def _is_crowded(room: Room, own_fit_falls_short: bool) -> bool:
    """Whether other models cost this one layers. It also forestalls Ollama, which evicts in an order of its own."""
    if room.cap < room.allowed_layers or not room.tolerates(room.cap) or room.makes_ollama_evict(room.cap):
        return True
    return own_fit_falls_short and not room.fits_under_limit(room.cap)


def _would_gain_by_it(facts: Facts, limits: Limits, room: Room) -> bool:
    """No eviction helps a model that would run on the CPU even with the card to itself."""
    alone = replace(room, memory=room.memory.after_freeing(facts.least_neighbour_bytes))
    return _placed(facts, limits, alone).layers > 0


def _ahead_of_returning_pins(facts: Facts, limits: Limits, room: Room) -> Proposal | None:
    if not limits.pins_can_return or room.own_fit == facts.total_layers:
        return None
    alone = replace(room, memory=room.memory.after_freeing(facts.least_neighbour_bytes))
    return own_fit_in(alone, Cause.OLLAMA) if alone.own_fit <= room.cap and alone.allows_own_fit else None


def _after_ollamas_evictions(facts: Facts, limits: Limits, room: Room) -> Proposal:
    """The models that the filter may not unload, Ollama may."""
    emptied = replace(room, memory=room.memory.after_freeing(limits.evictable_bytes))
    proposal = _placed(facts, limits, emptied)
    if not (limits.evictable_bytes and proposal.layers):
        return proposal
    if proposal.method is Method.OWN_FIT:
        is_fine = room.own_fit_evicts or room.tolerates_own_fit
    else:
        is_fine = room.makes_ollama_evict(proposal.layers) or room.tolerates(proposal.layers)
    if is_fine:
        return proposal
    # Ollama evicts nothing for a load that fits the card, whatever the limit, and from 0.30 on for no partial count.
    beside_them = replace(room, spares_others=True, lessons=())
    layers = min(proposal.layers, room.under_limit)
    return count_in(beside_them, layers, Cause.PRESSURE, "Another model is using the GPU")


def _placed(facts: Facts, limits: Limits, room: Room, completes_own_fit: bool = False) -> Proposal:
    """`completes_own_fit` prefers all layers, if they fit, to an own fit that leaves some in RAM."""
    asked = limits.allowed_layers
    users_count_fits = facts.ceiling is not None and room.cap == asked and room.tolerates(asked)
    if users_count_fits and room.is_safe(asked):
        return Proposal(Method.AS_ASKED, asked, Cause.USER)
    overruled = "" if facts.ceiling is None else f"The GPU has no room for num_gpu {facts.ceiling}"
    if room.allows_own_fit and (proposal := _near_own_fit(facts, limits, room, overruled, completes_own_fit)):
        return proposal
    if room.best_count == room.cap < asked:
        return count_in(room, room.best_count, Cause.LESSON, LESSON_REASON)
    return count_in(room, room.best_count, Cause.PRESSURE, overruled or limit_reason(facts))


def _near_own_fit(facts: Facts, limits: Limits, room: Room, overruled: str, completes: bool) -> Proposal | None:
    """Ollama's own fit keeps to the limits. None if a count comes nearer to the one that the user asked for."""
    if limits.beside_pins and room.own_fit_evicts:
        layers = min(room.own_fit, facts.total_layers - 1)
        return count_in(room, layers, Cause.PRESSURE, "Leaving room for pinned models")
    if overruled:
        is_nearer = room.best_count > room.own_fit and not limits.prefers_own_fit
        return None if is_nearer else own_fit_in(room, Cause.OLLAMA, overruled)
    if _count_beats_own_fit(facts, limits, room) or (completes and room.best_count == facts.total_layers):
        reason = f"More layers fit than the {room.own_fit} that Ollama would place"
        return count_in(room, room.best_count, Cause.RAISE, reason)
    return own_fit_in(room, Cause.OLLAMA)


def _count_beats_own_fit(facts: Facts, limits: Limits, room: Room) -> bool:
    estimate_is_sure = room.sizing.measured and not limits.evictable_bytes
    return (
        estimate_is_sure and not limits.prefers_own_fit and is_worthwhile(facts, limits, room.own_fit, room.best_count)
    )
