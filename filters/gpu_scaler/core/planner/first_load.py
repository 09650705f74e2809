"""Placing a model that has to be loaded anyway, when any count is free. With no cause to step in, Ollama knows best."""

from dataclasses import replace

from gpu_scaler.core.memory.series import CALM_RANGE_BYTES
from gpu_scaler.core.planner.facts import Facts, Room
from gpu_scaler.core.state.ledger import Cause, Placement
from gpu_scaler.core.state.observation import Occupant
from gpu_scaler.core.steps.records import Decision
from vram_estimator.units import MIB

LESSON_REASON = "This model ran out of GPU memory earlier"
# A user's count is tried as it is if the estimate, never checked against a load, is all that speaks against it.
_DOUBT_PERCENT = 10
_LEAST_ROOM_TO_START_BYTES = 256 * MIB


def limit_reason(facts: Facts) -> str:
    return f"Keeping GPU memory under {facts.valves.scaling_start:g}%"


def fresh_load(facts: Facts, room: Room) -> Decision:
    if proposal := _hands_off(facts, room):
        return proposal
    # From 0.30 on, Ollama leaves layers in RAM for the sake of its reserve even while it thinks that all would fit.
    own_fit_falls_short = facts.ceiling is None and room.own_fit < room.cap
    crowded = _is_crowded(room, own_fit_falls_short)
    if (
        crowded
        and (proposal := facts.eviction(facts.neighbours, "Making room on the GPU"))
        and _would_gain_by_it(facts, room)
    ):
        return proposal
    if proposal := _ahead_of_returning_pins(facts, room):
        return proposal
    if crowded:
        return _after_ollamas_evictions(facts, room)
    return _placed(facts, room, completes_own_fit=bool(facts.neighbours) and own_fit_falls_short)


def _is_crowded(room: Room, own_fit_falls_short: bool) -> bool:
    """Whether other models cost this one layers. It also forestalls Ollama, which evicts in an order of its own."""
    if room.cap < room.allowed_layers or not room.tolerates(room.cap) or room.makes_ollama_evict(room.cap):
        return True
    return own_fit_falls_short and not room.fits_under_limit(room.cap)


def _would_gain_by_it(facts: Facts, room: Room) -> bool:
    """No eviction helps a model that would run on the CPU even with the card to itself."""
    alone = room.after_freeing(facts.least_neighbour_bytes)
    return _placed(facts, alone).layers > 0


def _ahead_of_returning_pins(facts: Facts, room: Room) -> Decision | None:
    if not facts.pins_can_return or room.own_fit == facts.total_layers:
        return None
    alone = room.after_freeing(facts.least_neighbour_bytes)
    return facts.own_fit(alone, Cause.OLLAMA) if alone.own_fit <= room.cap and alone.allows_own_fit else None


def _after_ollamas_evictions(facts: Facts, room: Room) -> Decision:
    """The models that the filter may not unload, Ollama may."""
    emptied = room.after_freeing(facts.evictable_bytes)
    proposal = _placed(facts, emptied)
    if not (facts.evictable_bytes and proposal.layers):
        return proposal
    if proposal.num_gpu is None:
        is_fine = room.own_fit_evicts or room.tolerates_own_fit
    else:
        is_fine = room.makes_ollama_evict(proposal.layers) or room.tolerates(proposal.layers)
    if is_fine:
        return proposal
    # Ollama evicts nothing for a load that fits the card, whatever the limit, and from 0.30 on for no partial count.
    beside_them = replace(room, spares_others=True, lessons=())
    layers = min(proposal.layers, room.under_limit)
    return facts.count(beside_them, layers, Cause.PRESSURE, "Another model is using the GPU")


def _placed(facts: Facts, room: Room, completes_own_fit: bool = False) -> Decision:
    """`completes_own_fit` prefers all layers, if they fit, to an own fit that leaves some in RAM."""
    asked = facts.allowed_layers
    users_count_fits = facts.ceiling is not None and room.cap == asked and room.tolerates(asked)
    if users_count_fits and room.is_safe(asked):
        return facts.as_asked()
    overruled = "" if facts.ceiling is None else f"The GPU has no room for num_gpu {facts.ceiling}"
    if room.allows_own_fit and (proposal := _near_own_fit(facts, room, overruled, completes_own_fit)):
        return proposal
    if room.best_count == room.cap < asked:
        return facts.count(room, room.best_count, Cause.LESSON, LESSON_REASON)
    return facts.count(room, room.best_count, Cause.PRESSURE, overruled or limit_reason(facts))


def _near_own_fit(facts: Facts, room: Room, overruled: str, completes: bool) -> Decision | None:
    """Ollama's own fit keeps to the facts. None if a count comes nearer to the one that the user asked for."""
    if facts.beside_pins and room.own_fit_evicts:
        layers = min(room.own_fit, facts.total_layers - 1)
        return facts.count(room, layers, Cause.PRESSURE, "Leaving room for pinned models")
    if overruled:
        is_nearer = room.best_count > room.own_fit and not facts.prefers_own_fit
        return None if is_nearer else facts.own_fit(room, Cause.OLLAMA, overruled)
    if _count_beats_own_fit(facts, room) or (completes and room.best_count == facts.total_layers):
        reason = f"More layers fit than the {room.own_fit} that Ollama would place"
        return facts.count(room, room.best_count, Cause.RAISE, reason)
    return facts.own_fit(room, Cause.OLLAMA)


def _count_beats_own_fit(facts: Facts, room: Room) -> bool:
    estimate_is_sure = room.sizing.measured and not facts.evictable_bytes
    return estimate_is_sure and not facts.prefers_own_fit and facts.is_worthwhile(room.own_fit, room.best_count)


def _hands_off(facts: Facts, room: Room) -> Decision | None:
    """The load goes through as it came, since an estimate can be off. None if there is a cause to step in."""
    if _has_limits_that_ollama_lacks(facts) or _would_be_squeezed_in(facts, room):
        return None
    if room.makes_ollama_evict(facts.allowed_layers):
        room = room.after_freeing(facts.neighbour_bytes)
    if facts.ceiling is not None:
        return facts.as_asked() if _may_fit(facts, room) else None
    if _cannot_even_start(room):
        return facts.count(room, 0, Cause.PRESSURE, "Other programs have filled the GPU")
    if not room.has_a_sound_own_fit or facts.are_too_few(room.own_fit):
        return None
    return facts.own_fit(room, Cause.OLLAMA)


def _has_limits_that_ollama_lacks(facts: Facts) -> bool:
    admin_asks_for_more = facts.valves.tolerated_percent < 100 or facts.valves.seek_more_layers
    return admin_asks_for_more or facts.beside_pins or bool(facts.lessons) or facts.unmet_hold_bytes > 0


def _would_be_squeezed_in(facts: Facts, room: Room) -> bool:
    """From 0.30 on, Ollama evicts by a guess, and by the free memory at its last load. So an idle model may stay."""
    if not (facts.neighbour_bytes and room.sizing.engine.fits_itself):
        return False
    last = facts.view.latest_placement()
    would_be_on_the_cpu = facts.ceiling is None and not (room.own_fit or room.own_fit_evicts)
    has_filled_since = last is not None and facts.growth_bytes(last) > CALM_RANGE_BYTES
    return has_filled_since or (would_be_on_the_cpu and facts.view.request.is_routed)


def _cannot_even_start(room: Room) -> bool:
    """llama-server's own fit computes on the card even with no layer there, and fails if it has no room for that."""
    return room.sizing.engine.fits_itself and max(room.memory.room_bytes) < _LEAST_ROOM_TO_START_BYTES


def _may_fit(facts: Facts, room: Room) -> bool:
    layers, sizing, failed_ceiling = facts.allowed_layers, room.sizing, facts.state.failed_ceiling
    has_failed_before = failed_ceiling is not None and layers >= failed_ceiling
    is_worth_a_try = room.memory.fails_when_full and not (sizing.measured or has_failed_before)
    least_need_bytes = sizing.pricing.estimate(layers).gpu_bytes * (100 - _DOUBT_PERCENT) // 100
    is_in_doubt = is_worth_a_try and least_need_bytes <= sum(room.memory.room_bytes)
    return room.is_safe(layers) and (room.tolerates(layers) or is_in_doubt)


def blind_load(facts: Facts, cap: int, expected: int) -> Decision:
    """With no reading. A remembered count could hang Ollama, so it is probed for first."""
    last, loaded = facts.state.placement, facts.loaded
    if last and _is_a_step_that_worked(last) and last.layers < cap and facts.is_recent(last):
        return facts.probe(last.layers, Cause.FAILURE, LESSON_REASON)
    user_lowered_count = loaded is not None and cap < loaded.layers
    if facts.ceiling and not user_lowered_count and (expected < cap or _is_in_doubt(facts, cap)):
        return facts.probe(cap)
    return facts.eviction(_too_full_for(facts, cap), "Making room on the GPU") or facts.as_asked()


def _too_full_for(facts: Facts, count: int) -> list[Occupant]:
    """From 0.30 on, Ollama evicts nothing for a partial count. A partial own fit has left little but the reserve."""
    sizing = facts.sizing
    if not (sizing and sizing.engine.fits_itself and count < facts.total_layers) or facts.loaded:
        return []
    would_fit = sum(sizing.need_bytes(count)) <= sizing.scheduler.reserve_bytes + CALM_RANGE_BYTES
    placed = ((other, facts.view.placement_of(other)) for other in facts.neighbours if not would_fit)
    return [other for other, placement in placed if placement and placement.is_partial and placement.num_gpu is None]


def _is_a_step_that_worked(placement: Placement) -> bool:
    return placement.cause is Cause.FAILURE and placement.num_gpu is not None and not placement.broken


def _is_in_doubt(facts: Facts, count: int) -> bool:
    """Whether a user's count has failed before, or was lowered while there was a reading."""
    failed_ceiling, last = facts.state.failed_ceiling, facts.state.placement
    if failed_ceiling is not None and count >= failed_ceiling:
        return True
    return bool(last and last.room_bytes and last.cause is not Cause.USER and last.layers < count)
