"""The reasons to move a model that is loaded. Down at once, up with patience: every move is a reload."""

from dataclasses import replace

from gpu_scaler.core.memory.series import CALM_RANGE_BYTES, WAVER_BYTES
from gpu_scaler.core.planner.facts import Facts, Room
from gpu_scaler.core.planner.first_load import LESSON_REASON, blind_load, limit_reason
from gpu_scaler.core.state.ledger import MOST_DOUBLINGS, Cause, Placement
from gpu_scaler.core.steps.records import Decision
from vram_estimator.units import GIB, MIB

_TRIES_WITH_EVIDENCE, _TRIES_ON_A_HUNCH = 12, 4
# What a computation may take besides the buffers that were reserved for it.
_MOST_COMPUTING_BYTES = 128 * MIB
# What a small card has free beside a desktop.
_LEAST_USUAL_ROOM_BYTES = 3 * GIB
_PATIENCE_COOLDOWNS, _LEAST_PATIENCE_SECONDS = 4, 10
FREE_AGAIN = "GPU memory is free again"


def move_or_keep(facts: Facts, room: Room, loaded: Placement) -> Decision:
    """With a sensor. The first reason that applies is proposed."""
    proposal = _for_pressure(facts, room, loaded) or _for_a_lesson(facts, room, loaded)
    return proposal or _for_a_raise(facts, room, loaded) or facts.keep("There is no pressure, and nothing to gain")


def is_under_pressure(facts: Facts) -> bool:
    valves, loaded, memory = facts.valves, facts.loaded, facts.memory
    if not (memory and loaded and loaded.layers) or loaded.cause is Cause.LIFTED:
        return False
    if memory.used_percent <= valves.scaling_start:
        return False
    if memory.used_percent > min(valves.tolerated_percent, memory.brim_percent):
        return not loaded.may_spill or facts.has_grown(loaded)
    # A crash costs little more than the move that would prevent it, so only one that is likely is prevented.
    is_squeezed = memory.headroom_bytes(100) < _MOST_COMPUTING_BYTES and facts.growth_bytes(loaded) > CALM_RANGE_BYTES
    return is_squeezed or (memory.is_full and facts.has_grown(loaded))


def _for_pressure(facts: Facts, room: Room, loaded: Placement) -> Decision | None:
    if not is_under_pressure(facts):
        return None
    why = f"GPU memory is {room.memory.used_percent:.0f}% full"
    return facts.eviction(facts.neighbours, why) or step_down(facts, room, loaded, why)


def step_down(facts: Facts, room: Room, earlier: Placement, why: str) -> Decision:
    layers = min(room.under_limit, earlier.layers - facts.valves.scaling_step)
    # With several cards, the layers may only have to move to another.
    own_fit_is_better = facts.prefers_own_fit or (facts.has_several_cards and room.own_fit > layers)
    is_outgrown = facts.has_grown(earlier) and not earlier.has_overflowed
    would_fit_anew = own_fit_is_better and is_outgrown and room.own_fit <= room.cap
    spares_pins = not facts.beside_pins or facts.pins_can_return
    percent = min(facts.valves.tolerated_percent, room.memory.brim_percent)
    if would_fit_anew and spares_pins and not room.sizing.own_fit_excess_bytes(room.memory, percent):
        return facts.own_fit(room, Cause.PRESSURE, why)
    return facts.count(room, layers, Cause.PRESSURE, why)


def _for_a_lesson(facts: Facts, room: Room, loaded: Placement) -> Decision | None:
    as_it_is = replace(room, memory=replace(room.memory, claimed_bytes=0))
    if loaded.layers <= as_it_is.cap or loaded.cause is Cause.LIFTED:
        return None
    layers = min(room.under_limit, loaded.layers - facts.valves.scaling_step)
    return facts.eviction(facts.neighbours, LESSON_REASON) or facts.count(room, layers, Cause.LESSON, LESSON_REASON)


def _for_a_raise(facts: Facts, now: Room, loaded: Placement) -> Decision | None:
    if loaded.layers >= facts.allowed_layers:
        return None
    room = now if facts.are_too_few(loaded.layers) else facts.lasting_room or now
    is_worth_a_try = is_far_below_its_fit(room, loaded) and facts.state.wasted_raises < _tries_for(facts)
    if _is_as_ollama_left_it(facts, now, room, loaded) and not is_worth_a_try:
        return None
    # A card that has turned out to be hidden from Ollama has no room now, and had none then.
    earlier_bytes = sum(
        then for then, has_room in zip(loaded.room_bytes, room.memory.room_bytes, strict=False) if has_room
    )
    was_freed = sum(room.memory.room_bytes) > earlier_bytes + room.memory.noise_bytes
    why = FREE_AGAIN if was_freed else "More of this model fits on the GPU"
    if proposal := _past_forgotten_models(facts, room, loaded):
        return proposal
    if was_freed or is_worth_a_try or loaded.num_gpu is not None:
        if _may_return_to_own_fit(facts, room, loaded, is_worth_a_try):
            return facts.own_fit(room, Cause.RAISE, why)
    elif not room.sizing.can_better_own_fit:
        return None
    keeps_better_fit = facts.prefers_own_fit and loaded.num_gpu is None and room.best_count < facts.total_layers
    if facts.has_untried_card or keeps_better_fit:
        return None
    # A raise is not worth evicting a model that is in use.
    room = replace(room, spares_others=True) if facts.neighbours else room
    return facts.count(room, room.best_count, Cause.RAISE, why)


def _past_forgotten_models(facts: Facts, room: Room, loaded: Placement) -> Decision | None:
    """Ollama would have evicted these for the whole model. They stay only because it was lowered or is on the CPU."""
    forgotten = [other for other in facts.neighbours if not (other.is_pinned or facts.view.is_in_use(other))]
    if not (forgotten and (loaded.is_lowered or not loaded.layers)):
        return None
    alone = room.after_freeing(sum(other.least_bytes for other in forgotten))
    layers = alone.own_fit if alone.allows_own_fit else alone.best_count
    is_in_the_way = facts.is_worthwhile(loaded.layers, layers) and room.makes_ollama_evict(room.cap)
    proposal = facts.eviction(forgotten, "Making room on the GPU") if is_in_the_way else None
    return replace(proposal, cause=Cause.RAISE, layers=layers) if proposal else None


def is_far_below_its_fit(room: Room, placement: Placement) -> bool:
    """No error of the estimate explains half of the layers, or none at all where a GiB less would hold some."""
    if placement.num_gpu is not None:
        return False
    would_have_some = room.sizing.scheduler.own_fit([max(0, max(room.memory.room_bytes) - GIB)]) > 0
    return room.own_fit - placement.layers > placement.total_layers // 2 or (not placement.layers and would_have_some)


def _tries_for(facts: Facts) -> int:
    return _TRIES_WITH_EVIDENCE if facts.state.most_layers else _TRIES_ON_A_HUNCH


def counts_as_given_back(size_bytes: int, model_bytes: int) -> bool:
    """More than a calm day explains. For a small model, less than that can be a quarter of its layers."""
    return size_bytes > min(CALM_RANGE_BYTES, max(WAVER_BYTES, model_bytes // 4))


def _is_as_ollama_left_it(facts: Facts, now: Room, lasting: Room, loaded: Placement) -> bool:
    """With no filter it would stay, and other programs have given back nothing to speak of."""
    if loaded.is_lowered or facts.valves.seek_more_layers or facts.are_too_few(loaded.layers):
        return False
    passing_bytes = sum(now.memory.room_bytes) - sum(lasting.memory.room_bytes)
    freed_bytes = sum(facts.left_bytes) - passing_bytes - sum(loaded.left_bytes)
    return not counts_as_given_back(freed_bytes, now.sizing.pricing.layer_bytes(facts.total_layers))


def _may_return_to_own_fit(facts: Facts, room: Room, loaded: Placement, is_a_try: bool) -> bool:
    is_preferred = room.own_fit >= room.best_count or facts.prefers_own_fit or is_a_try
    # Going back above the limit is for when the program that forced the step has gone, not for when it dips.
    has_gone = sum(room.memory.room_bytes) + CALM_RANGE_BYTES >= loaded.calm_room_bytes
    is_allowed = room.allows_own_fit and (has_gone or room.own_fit <= room.best_count)
    if not (is_allowed and is_preferred and facts.is_worthwhile(loaded.layers, room.own_fit)):
        return False
    # A model that is forgotten on the CPU is no loss.
    to_spare = [
        other for other in facts.neighbours if other.most_bytes or other.is_pinned or facts.view.is_in_use(other)
    ]
    only_returning_pins = facts.pins_can_return and all(other.is_pinned for other in to_spare)
    return not to_spare or only_returning_pins or not room.own_fit_evicts


def without_a_reading(facts: Facts, user_changed_count: bool) -> Decision:
    room, loaded = facts.assumed_room, facts.loaded
    cap = facts.allowed_layers
    expected = min(cap, room.own_fit) if room else cap
    if room and not room.tolerates(expected):
        cap = expected = room.best_count
        may_stay = loaded and (loaded.layers <= cap or loaded.cause is Cause.LIFTED or room.tolerates(loaded.layers))
        if not may_stay:
            return facts.probe(cap, Cause.PRESSURE, limit_reason(facts))
    if not loaded or user_changed_count:
        return blind_load(facts, cap, expected)
    if not facts.is_worthwhile(loaded.layers, expected, is_a_guess=not loaded.is_lowered):
        return facts.keep("No more layers can be expected to fit")
    if not facts.are_too_few(loaded.layers) and facts.state.wasted_raises >= _blind_tries(facts, loaded):
        return facts.keep("Nothing suggests that more layers would fit")
    # Where a spill was the cause, Ollama takes all that it is offered, whether or not it is free.
    return facts.probe(cap, Cause.RAISE, "Trying more layers again" if facts.state.slow_reply else FREE_AGAIN)


def most_room_of_others(facts: Facts) -> int:
    """The most free memory that the loads of the server's other models show Ollama to have found."""
    others = (state for state in facts.view.server.models.values() if state is not facts.state)
    return max((state.most_room_bytes for state in others), default=0)


def _blind_tries(facts: Facts, loaded: Placement) -> int:
    """A try costs a reload, and most models that are partly in RAM are simply too large for the card."""
    is_nearly_back = loaded.cause is Cause.RAISE and 0 < loaded.calm_layers - loaded.layers < facts.valves.scaling_step
    if loaded.is_lowered and not is_nearly_back:
        return _TRIES_WITH_EVIDENCE
    if not (sizing := facts.sizing):
        return _TRIES_ON_A_HUNCH

    def would_gain_in(card_bytes: int) -> bool:
        room_bytes = card_bytes - max(loaded.neighbour_bytes, facts.neighbour_bytes)
        return sizing.scheduler.own_fit([max(0, room_bytes)]) > loaded.layers

    # Ollama keeps back more for some models than for others, and estimates differ in their errors.
    seen_bytes = max(facts.state.most_room_bytes, most_room_of_others(facts) * 3 // 4)
    if would_gain_in(seen_bytes - CALM_RANGE_BYTES):
        return _TRIES_WITH_EVIDENCE
    is_stuck_on_the_cpu = not loaded.layers and would_gain_in(_LEAST_USUAL_ROOM_BYTES)
    return _TRIES_ON_A_HUNCH if is_stuck_on_the_cpu or facts.assumed_room else 0


def stabilise(facts: Facts, proposal: Decision) -> Decision:
    """Holds back a raise of a loaded model, and says why. Every other proposal passes."""
    loaded = facts.loaded
    if not loaded or proposal.cause is not Cause.RAISE:
        return proposal
    # A reload is better than a refusal.
    would_be_refused = facts.are_too_few(loaded.layers)
    if not would_be_refused and (reason := _reason_to_wait(facts, loaded)):
        return facts.keep(reason)
    if not facts.is_worthwhile(loaded.layers, proposal.layers):
        return facts.keep("The gain is not worth a reload")
    if not would_be_refused and _is_a_bad_moment(facts, loaded):
        return replace(facts.keep("A raise waits for a chat that has the model to itself"), defers_raise=True)
    return proposal


def _reason_to_wait(facts: Facts, loaded: Placement) -> str:
    if facts.is_recent(loaded):
        return "The wait before a raise is not over"
    if facts.memory:
        return "" if facts.lasting_room else "The card has not been watched for the whole wait"
    was_placed_by_a_reading = bool(loaded.room_bytes)
    blind_seconds = facts.now - (facts.state.blind_since or 0)
    if was_placed_by_a_reading and blind_seconds < facts.wait_seconds:
        return "One missed reading does not undo what was decided with a sensor"
    return ""


def _is_a_bad_moment(facts: Facts, loaded: Placement) -> bool:
    """A reload holds up every request behind it. But a queue may never drain, so patience has an end."""
    patience_seconds = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_COOLDOWNS * facts.valves.cooldown_seconds)
    is_overdue = loaded.raise_due_since is not None and facts.now - loaded.raise_due_since >= patience_seconds
    is_server_busy = bool(facts.view.fellow_holds() or facts.view.other_loads())
    return not facts.is_for_a_chat or (is_server_busy and not is_overdue)


def note_step_down(facts: Facts, before: Placement) -> None:
    """A raise that did not last doubles the wait before the next. A placement that did last ends that."""
    state, has_lasted = facts.state, not facts.is_recent(before)
    if before.cause is Cause.RAISE and not has_lasted:
        state.wasted_raises += 1
    elif has_lasted and before.cause not in (Cause.FAILURE, Cause.PRESSURE):
        state.wasted_raises = 0
    else:
        # There is new evidence, so it gets more tries.
        state.wasted_raises = min(state.wasted_raises, MOST_DOUBLINGS)
