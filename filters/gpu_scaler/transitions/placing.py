"""Carrying a decision into the state, and naming the effects that it needs."""

from gpu_scaler.core.cards import Memory
from gpu_scaler.core.decision import Action, Decision
from gpu_scaler.core.effects import IDLE_UNLOAD_SECONDS, Effect, Evict, Prepare, Refuse
from gpu_scaler.core.events import Event, Prepared
from gpu_scaler.core.model import RunnerOptions
from gpu_scaler.core.outcome import Outcome
from gpu_scaler.core.records import Decided
from gpu_scaler.core.state import Cause, Placement
from gpu_scaler.policy.facts import Facts
from gpu_scaler.policy.limits import Limits
from gpu_scaler.policy.other_programs import baseline_beside, baseline_of, growth_per_card
from gpu_scaler.transitions.claims import claim_load
from gpu_scaler.transitions.gathering import gather_facts
from gpu_scaler.transitions.hidden_cards import free_on_hidden_cards
from gpu_scaler.transitions.leases import hold_context
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.patience import note_step_down
from gpu_scaler.transitions.steadiness import sampling_for
from gpu_scaler.transitions.wanted_options import own_ceiling
from vram_estimator.listing import Load

# For a model that has to go before it can be placed again, and for one that this filter knows to be answering.
_NEEDED_UNLOAD_SECONDS = 15.0
_BUSY_UNLOAD_SECONDS = 120.0


def carry_out(view: ModelView, event: Event, facts: Facts, options: RunnerOptions, decision: Decision) -> Outcome:
    records = (Decided(decision, facts.total_layers),)
    if decision.action is Action.EVICT:
        if facts.loaded:
            facts.loaded.has_evicted = True
        return Outcome((Evict(decision.model, then=event),), records)
    if decision.action is Action.REFUSE:
        return Outcome((Refuse(decision.reason),), records)
    if decision.action is Action.KEEP and facts.loaded:
        placement = _kept(facts, facts.loaded, decision)
    else:
        placement = _placed_anew(view, facts, options, decision)
    hold_context(view, placement)
    return Outcome((*sampling_for(view, placement), *_preparation(view, decision, placement)), records, placement)


def _kept(facts: Facts, placement: Placement, decision: Decision) -> Placement:
    placement.raise_due_since = (placement.raise_due_since or facts.now) if decision.defers_raise else None
    if facts.memory and placement.has_evicted:
        # The growth has been answered. It must not evict the same model again whenever Ollama brings that back.
        placement.baseline, placement.has_evicted = baseline_beside(facts.neighbours, facts.memory.room_bytes), False
    elif facts.memory:
        _renew_baseline(facts, placement, facts.memory)
    return placement


def _renew_baseline(facts: Facts, placement: Placement, memory: Memory) -> None:
    """At the first reading, and when other models have come or gone. Growth that is certain is carried over."""
    earlier = baseline_of(placement)
    if earlier.room_bytes and earlier.most_model_bytes == facts.neighbour_bytes:
        return
    growths = growth_per_card(facts, earlier, memory) or [0] * len(memory.cards)
    room_bytes = tuple(room + max(0, growth) for room, growth in zip(memory.room_bytes, growths, strict=True))
    placement.baseline = baseline_beside(facts.neighbours, room_bytes)


def _placed_anew(view: ModelView, facts: Facts, options: RunnerOptions, decision: Decision) -> Placement:
    last, sizing = view.state.placement, facts.sizing
    view.state.placement = placement = Placement(
        epoch=(last.epoch if last else 0) + 1,
        options=options,
        num_gpu=decision.num_gpu,
        held_batch=_held_batch(facts, decision),
        layers=decision.layers,
        total_layers=facts.total_layers,
        context=sizing.context if sizing else view.context_of(options),
        cause=decision.cause,
        reason=decision.reason,
        made_at=view.now,
        is_makeshift=decision.is_makeshift,
        prepared_by=view.request.id if decision.action in (Action.REFIT, Action.PROBE) else "",
        is_claimed=True,
        announced=not decision.reason or _is_the_same_again(facts, last, decision),
        neighbour_bytes=facts.neighbour_bytes,
        hidden_free_bytes=free_on_hidden_cards(view),
        teaches=decision.teaches,
    )
    if facts.memory:
        _note_room(placement, facts.memory, last)
        placement.baseline = baseline_beside(facts.neighbours, placement.room_bytes)
    if before := last if decision.cause is Cause.FAILURE else facts.loaded:
        _note_what_it_replaces(facts, placement, before)
    size_bytes = sum(sizing.need_bytes(decision.layers)) if sizing else 0
    claim_load(view, size_bytes, sum(facts.memory.own_bytes) if facts.memory else 0)
    return placement


def _is_the_same_again(facts: Facts, last: Placement | None, decision: Decision) -> bool:
    """The model only had to be loaded again, so its status line is no news."""
    if not last or facts.loaded or decision.cause is Cause.FAILURE:
        return False
    return (last.layers, last.cause) == (decision.layers, decision.cause)


def _note_room(placement: Placement, memory: Memory, last: Placement | None) -> None:
    own_share_was_measured = bool(last and last.room_measured)
    placement.room_bytes = memory.room_bytes
    placement.room_measured = own_share_was_measured or not any(memory.own_bytes)


def _note_what_it_replaces(facts: Facts, placement: Placement, before: Placement) -> None:
    placement.earlier_layers = before.layers
    if before.layers < facts.total_layers:
        placement.calm_room_bytes, placement.calm_layers = before.calm_room_bytes, before.calm_layers
    if placement.cause is Cause.FAILURE or placement.layers < before.layers:
        placement.calm_room_bytes = placement.calm_room_bytes or sum(before.room_bytes)
        placement.calm_layers = placement.calm_layers or before.layers
        note_step_down(facts, before)


def _held_batch(facts: Facts, decision: Decision) -> int | None:
    if not facts.sizing:
        return None
    if decision.num_gpu is not None and decision.cause is not Cause.USER:
        return facts.sizing.held_batch(decision.layers)
    memory = facts.memory or facts.assumed_memory
    return facts.sizing.held_batch(decision.layers, memory, facts.valves.tolerated_percent) if memory else None


def _preparation(view: ModelView, decision: Decision, placement: Placement) -> tuple[Effect, ...]:
    if decision.action not in (Action.REFIT, Action.PROBE):
        return ()
    if view.is_shared and not view.request.has_failed:
        unload_seconds = _BUSY_UNLOAD_SECONDS
    else:
        unload_seconds = IDLE_UNLOAD_SECONDS if decision.cause is Cause.RAISE else _NEEDED_UNLOAD_SECONDS
    # llama-server computes as it loads, so its own fit can fail where a count would not. Nor can a count hang it.
    probe_may_fail = view.observation.model.engine.fits_itself and decision.cause is Cause.FAILURE
    return (Prepare(placement, unload_seconds, decision.action is Action.PROBE, probe_may_fail),)


def on_prepared(view: ModelView, event: Prepared) -> Outcome:
    placement = view.in_force(event.placement) or event.placement.model_copy()
    placement.prepared_by = ""
    if not (sizing := view.sizing(placement.options)):
        return Outcome(placement=placement)
    count = _count_after_probe(view, placement, event.fitted) if event.fitted else _count_after_unload(view, placement)
    if count is None:
        return Outcome(placement=placement)
    placement.layers, placement.num_gpu, placement.held_batch = count, count, sizing.held_batch(count)
    decision = Decision(Action.LOAD, count, count, placement.cause, placement.reason)
    return Outcome(records=(Decided(decision, placement.total_layers),), placement=placement)


def _count_after_probe(view: ModelView, placement: Placement, fitted: Load) -> int | None:
    """A count is sent only if Ollama placed more than it."""
    ceiling = own_ceiling(view)
    passes_ceiling = ceiling is not None and fitted.layers_without_experts > ceiling
    needs_count = fitted.layers > placement.layers or passes_ceiling
    placement.layers = min(fitted.layers, placement.layers)
    return placement.layers if needs_count else None


def _count_after_unload(view: ModelView, placement: Placement) -> int | None:
    """A lower one, if another program has taken the memory that the model let go of."""
    if not placement.num_gpu or view.resident:
        return None
    room = Limits(gather_facts(view, placement.options, None, own_ceiling(view))).room
    if not room or room.is_safe(placement.num_gpu):
        return None
    placement.room_bytes = room.memory.room_bytes
    placement.baseline = baseline_beside(view.neighbours(), placement.room_bytes)
    return min(room.best_count, placement.num_gpu)
