"""Cards that spill instead of failing, as on Windows. Nothing crashes there, so no retry ever corrects a mistake.

1. A reading that has stopped at full hides how much is over the brim. The model leaves, and is placed by the next.
2. A count gives up expert offload. Ollama's own fit may spill a little if that is quicker for all concerned.
3. Where no reading can tell, a reply far slower than its placement's record does. The model leaves at once. With no
   sensor it comes back with fewer layers, and keeps to those for a while if they help.
"""

import math
from dataclasses import replace

from gpu_scaler.core.memory.model import Sizing
from gpu_scaler.core.planner.cost import Costs, learn_from_a_reply, slowdown_of
from gpu_scaler.core.planner.facts import Facts
from gpu_scaler.core.state.ledger import Cause, Pace, Placement, SlowReply, doubled
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.events import Evict, Outcome, Timing
from gpu_scaler.core.steps.records import Action, Decided, Decision, Noted

_OVERFLOWING, OVERFILLED = "GPU memory is full", "GPU memory was full"
_NO_FASTER = "Fewer layers were no faster"
# A game that only shares the card's time can make a reply twice as slow.
_FAR_SLOWER, _FASTER = 2.5, 0.95
# A reply that has lost less may just have met a hiccup.
_LEAST_LOST_SECONDS = 1


def with_a_true_reading(facts: Facts, proposal: Decision) -> Decision:
    is_a_load = proposal.action in (Action.LOAD, Action.REFIT) and proposal.num_gpu != 0
    view, memory = facts.view, facts.memory
    if not (is_a_load and memory and memory.is_overflowing and view.itself):
        return proposal
    if not view.was_asked_to_leave:
        return Decision(Action.EVICT, reason=_OVERFLOWING, occupant=view.itself)
    # It is still answering somebody, and a count from this reading would spill too.
    return facts.keep(_OVERFLOWING) if facts.loaded and proposal.cause is Cause.PRESSURE else proposal


def or_expert_offload(facts: Facts, proposal: Decision) -> Decision:
    """In place of the filter's own count. Other programs stutter during a spill too, so its seconds count twice."""
    room, is_our_count = facts.room, proposal.num_gpu is not None and proposal.cause in (Cause.PRESSURE, Cause.RAISE)
    if not (room and is_our_count and room.sizing.scheduler.offloads_experts) or room.memory.fails_when_full:
        return proposal
    is_promised = facts.unmet_hold_bytes or facts.beside_pins or proposal.made_under or facts.are_too_few(room.own_fit)
    is_ruled_out = room.ceiling_binds_experts or room.own_fit > room.cap or facts.valves.tolerated_percent < 100
    if is_promised or is_ruled_out or not room.own_fit:
        return proposal
    costs, sizing = facts.costs, room.sizing
    spilled_share = sizing.own_fit_excess_bytes(room.memory, 100) / sum(sizing.need_bytes(room.own_fit))
    own_seconds = costs.token_seconds(room.own_fit, None) + 2 * spilled_share * costs.spill_seconds(room.own_fit, None)
    if own_seconds >= costs.token_seconds(proposal.layers, proposal.num_gpu):
        return proposal
    cause, reason = (Cause.RAISE, proposal.reason) if proposal.cause is Cause.RAISE else (Cause.OLLAMA, "")
    return replace(facts.own_fit(room, cause, reason), may_spill=True)


def _slow_reason(slowdown: float) -> str:
    return f"A reply took {slowdown:.0f} times as long as usual, as when GPU memory spills"


def after_a_slow_reply(facts: Facts) -> Decision | None:
    slow, loaded = facts.state.slow_reply, facts.loaded
    if not (slow and facts.sizing) or facts.room or facts.now >= slow.until:
        return None
    layers, why = min(slow.layers, facts.allowed_layers), _slow_reason(slow.slowdown)
    has_stepped = loaded and loaded.layers <= layers and loaded.cause is Cause.PRESSURE and not loaded.made_under
    if slow.has_helped is False:
        return facts.probe(facts.allowed_layers, Cause.OLLAMA, _NO_FASTER) if has_stepped else None
    if has_stepped:
        return facts.keep(why)
    if facts.sizing.engine.fits_itself:
        # No count hangs llama-server, and a probe would spill. But Ollama evicts nothing for a partial count.
        return facts.eviction(facts.neighbours, why) or Decision(Action.LOAD, layers, layers, Cause.PRESSURE, why)
    return facts.probe(layers, Cause.PRESSURE, why)


def on_timed_reply(view: ModelView, placement: Placement, timing: Timing) -> Outcome:
    """A reply that may have spilled teaches nothing of the machine's speeds."""
    pace = view.state.pace = view.state.pace or Pace()
    sizing = view.sizing(placement.options)
    # Replies that run together slow each other. A title that follows this one has only just begun.
    had_company = any(hold.since < view.now - _LEAST_LOST_SECONDS for hold in view.fellow_holds())
    slowdown = slowdown_of(pace, sizing, placement, timing) if sizing and not had_company else None
    records = _judge_the_step(view, pace, placement, timing) if slowdown else ()
    if sizing and slowdown and _suggests_a_spill(pace, placement, timing, slowdown):
        if view.reading:
            is_worth_a_move = _stop_putting_up_with_it(pace, placement, slowdown)
        else:
            is_worth_a_move = _plan_a_step(view, sizing, placement, timing, slowdown)
        return _leave_at_once(view, slowdown) if is_worth_a_move else Outcome()
    if view.reading and not placement.may_spill:
        pace.unexplained_slowdown = 0
    if not view.observation.is_overflowing:
        learn_from_a_reply(view, pace, placement, timing)
    if slowdown and (slow := view.state.slow_reply) and placement.layers > slow.layers:
        view.state.slow_reply = None
    return Outcome(records=records)


def _suggests_a_spill(pace: Pace, placement: Placement, timing: Timing, slowdown: float) -> bool:
    is_far_slower = slowdown > max(_FAR_SLOWER, 1.5 * pace.unexplained_slowdown)
    return is_far_slower and placement.layers > 0 and timing.writing_seconds * (1 - 1 / slowdown) > _LEAST_LOST_SECONDS


def _judge_the_step(view: ModelView, pace: Pace, placement: Placement, timing: Timing) -> tuple[Noted, ...]:
    slow = view.state.slow_reply
    if not slow or slow.has_helped is not None or placement.layers > slow.layers or placement.made_under:
        return ()
    slow.has_helped = timing.token_seconds < _FASTER * slow.token_seconds
    if slow.has_helped:
        slow.until = view.now + doubled(view.valves.cooldown_seconds, slow.times)
        return (Noted("Fewer layers were faster, so the model keeps to them for now"),)
    pace.unexplained_slowdown = slow.slowdown
    return (Noted(f"{_NO_FASTER}, so the next request undoes that step"),)


def _stop_putting_up_with_it(pace: Pace, placement: Placement, slowdown: float) -> bool:
    """For a model that spills on purpose. The slowdown counts as unexplained until a reading has led to a count."""
    if not placement.may_spill:
        return False
    placement.may_spill, pace.unexplained_slowdown = False, slowdown
    return True


def _leave_at_once(view: ModelView, slowdown: float) -> Outcome:
    """Its next request would reload it anyway."""
    itself = view.itself
    if not (itself and view.valves.unload_idle_models) or itself.is_pinned or view.fellow_holds():
        return Outcome()
    leaving = Decision(Action.EVICT, reason=_slow_reason(slowdown), occupant=itself)
    record = Decided(leaving, only_observed=view.valves.observe_only)
    return Outcome((Evict(itself, decides_again=False),), (record,))


def _plan_a_step(view: ModelView, sizing: Sizing, placement: Placement, timing: Timing, slowdown: float) -> bool:
    """The time that was lost tells how much has spilled. The step may have to be undone, so it repays two moves."""
    costs, lying = Costs(view, sizing), (placement.layers, placement.num_gpu)
    spilled_share = (slowdown - 1) * costs.token_seconds(*lying) / costs.spill_seconds(*lying)
    left_bytes = int(sum(sizing.need_bytes(placement.layers)) * (1 - spilled_share))
    least_layers = math.ceil(view.valves.min_gpu_percent * sizing.total_layers / 100)
    # With even one layer there, the card still reads the prompt.
    layers = max(1, least_layers, min(sizing.most_within(left_bytes), placement.layers - view.valves.scaling_step))
    if layers >= placement.layers:
        return False
    saved_seconds = costs.tokens_ahead * timing.token_seconds - costs.chat_seconds(layers, layers)
    # Until the server's RAM has been timed, only a try can tell. But expert offload is not given up on a guess.
    is_worth_a_try = not (view.server.ram_slowness or placement.layers_without_experts)
    if saved_seconds <= 2 * costs.move_seconds(layers, layers) and not is_worth_a_try:
        return False
    earlier = view.state.slow_reply
    view.state.slow_reply = SlowReply(
        until=view.now + view.valves.conversation_idle_seconds,
        token_seconds=timing.token_seconds,
        slowdown=slowdown,
        layers=layers,
        times=earlier.times + 1 if earlier else 1,
    )
    return True
