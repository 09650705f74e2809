"""Placements that make do for the moment: outside a claim, or beside a model that is in use."""

from dataclasses import replace

from gpu_scaler.core.state import Cause, Placement
from gpu_scaler.policy.eviction import eviction
from gpu_scaler.policy.facts import Facts, Neighbour
from gpu_scaler.policy.fresh_load import fresh_load
from gpu_scaler.policy.limits import Limits
from gpu_scaler.policy.proposal import Method, Proposal, count_in, keep_because, own_fit_in
from gpu_scaler.policy.room import Room

_SMALL_WAY_REASON = "Leaving the GPU to a model that is in use"


def claim_reason(purpose: str) -> str:
    return f"GPU memory is set aside for {purpose}"


def _on_the_cpu(reason: str) -> Proposal:
    return Proposal(Method.PROBE, 0, Cause.PRESSURE, reason, is_makeshift=True)


def outside_a_claim(facts: Facts, limits: Limits) -> Proposal | None:
    if not facts.claimed_for:
        return None
    why, room, loaded = claim_reason(facts.claimed_for), limits.room, facts.loaded
    if loaded and not _is_in_the_way(facts, loaded):
        return keep_because(why) if not room else None
    if not room:
        # Even a probe would take the memory for a while.
        return _on_the_cpu(why)
    if room.best_count >= limits.allowed_layers:
        return None
    would_gain_room = room.memory.claimed_bytes < sum(card.total_bytes for card in room.memory.cards)
    if would_gain_room and not facts.is_small_job and (proposal := eviction(facts, why)):
        return proposal
    return replace(count_in(room, room.best_count, Cause.PRESSURE, why), is_makeshift=True)


def _is_in_the_way(facts: Facts, loaded: Placement) -> bool:
    free_bytes = sum(card.free_bytes for card in facts.memory.cards) if facts.memory else 0
    return loaded.layers > 0 and free_bytes < facts.unmet_claim_bytes


def _larger_models_in_use(facts: Facts) -> list[Neighbour]:
    need_bytes = sum(facts.sizing.need_bytes(facts.total_layers)) if facts.sizing else 0
    idle_before = facts.now - facts.valves.conversation_idle_seconds
    in_use = (other for other in facts.neighbours if other.busy or other.used_at > idle_before)
    return [other for other in in_use if max(other.most_bytes, other.size_bytes) > need_bytes]


def the_small_way(facts: Facts, limits: Limits) -> Proposal | None:
    """Running a title or an embedding on the CPU costs less than loading a large model again."""
    if facts.loaded or not facts.is_small_job or not (larger := _larger_models_in_use(facts)):
        return None
    if limits.room:
        return _in_what_is_left(limits, limits.room)
    # A model may be on the CPU because its user wants it there, which says nothing of the card.
    if not (on_the_gpu := [other for other in larger if other.most_bytes]):
        return None
    is_known_not_to_fit = facts.state.displaces or any(other.is_partial for other in on_the_gpu)
    return _on_the_cpu(_SMALL_WAY_REASON) if is_known_not_to_fit or _overfills_the_stated_size(facts) else None


def _in_what_is_left(limits: Limits, room: Room) -> Proposal:
    if room.own_fit and room.allows_own_fit and not room.own_fit_evicts:
        return replace(own_fit_in(room, Cause.OLLAMA), is_makeshift=room.own_fit < limits.allowed_layers)
    room = replace(room, spares_others=True)
    return replace(count_in(room, room.best_count, Cause.PRESSURE, _SMALL_WAY_REASON), is_makeshift=True)


def _overfills_the_stated_size(facts: Facts) -> bool:
    memory, sizing = facts.assumed_memory, facts.sizing
    if not (memory and sizing):
        return False
    return not sizing.scheduler.spares_others(
        facts.total_layers, [max(0, sum(memory.room_bytes) - facts.neighbour_bytes)]
    )


def after_making_do(facts: Facts, limits: Limits) -> Proposal | None:
    """The cause was known and is known to be over, so there is nothing to wait for."""
    loaded = facts.loaded
    if not (loaded and loaded.is_makeshift) or facts.claimed_for or loaded.layers >= limits.allowed_layers:
        return None
    if facts.is_small_job:
        return None if limits.room else keep_because(_SMALL_WAY_REASON)
    why = "GPU memory is free again"
    if not limits.room:
        return Proposal(Method.PROBE, limits.allowed_layers, Cause.OLLAMA, why)
    proposal = fresh_load(facts, limits, limits.room)
    if proposal.method is Method.EVICT:
        return proposal
    cause = Cause.OLLAMA if proposal.cause is Cause.RAISE else proposal.cause
    return replace(proposal, cause=cause, reason=why) if proposal.layers > loaded.layers else None
