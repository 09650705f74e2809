"""Carrying a decision into the ledger, and naming the effects that it needs."""

from gpu_scaler.core.planner.decide import held_to_least_share
from gpu_scaler.core.planner.facts import Facts
from gpu_scaler.core.planner.moves import note_step_down
from gpu_scaler.core.state.holds import end_loads
from gpu_scaler.core.state.ledger import Cause, HoldKind, Placement
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.events import IDLE_UNLOAD_SECONDS, Effect, Evict, Outcome, Prepare, Prepared, Refuse
from gpu_scaler.core.steps.loads import note_reload
from gpu_scaler.core.steps.records import Action, Decided, Decision, SeenLoaded
from vram_estimator.listing import Load

# For a model that has to go before it can be placed again, and for one that this filter knows to be answering.
_NEEDED_UNLOAD_SECONDS = 15.0
_BUSY_UNLOAD_SECONDS = 120.0


def carry_out(facts: Facts, decision: Decision) -> Outcome:
    records = (Decided(decision, facts.total_layers),)
    if decision.occupant and decision.occupant == facts.view.itself:
        facts.view.hold(HoldKind.PREPARE)
        return Outcome((Evict(decision.occupant, _unload_seconds(facts.view, decision)),), records)
    if decision.occupant:
        return Outcome((Evict(decision.occupant),), records)
    if decision.action is Action.REFUSE:
        return Outcome((Refuse(decision.reason),), records)
    if decision.action is Action.KEEP and facts.loaded:
        placement = _kept(facts, facts.loaded, decision)
    else:
        placement = _placed_anew(facts, decision)
    hold_context(facts.view, placement)
    keep_alive = facts.view.server.usual_keep_seconds if facts.state.is_stay_shortened else None
    return Outcome(_preparation(facts.view, decision, placement), records, placement, keep_alive)


def hold_context(view: ModelView, placement: Placement) -> None:
    """The context must not shrink while this conversation is active."""
    if view.request.rung and (demand := view.state.demands.get(view.request.conversation)):
        demand.context = max(demand.context, placement.context)


def _kept(facts: Facts, placement: Placement, decision: Decision) -> Placement:
    placement.raise_due_since = (placement.raise_due_since or facts.now) if decision.defers_raise else None
    # Growth that an eviction has answered must not evict the same model again whenever Ollama brings that back.
    if facts.memory and (facts.view.observation.asked_to_leave or not placement.left_bytes):
        placement.left_bytes = facts.left_bytes
    has_had_its_chance = not (facts.is_small_job or facts.waiting_programs)
    if has_had_its_chance and placement.made_under not in facts.view.ledger.holds:
        placement.made_under = ""
    return placement


def _placed_anew(facts: Facts, decision: Decision) -> Placement:
    view, last, sizing, memory = facts.view, facts.state.placement, facts.sizing, facts.memory
    view.state.is_stay_shortened = False
    if facts.running and not facts.loaded:
        note_reload(view, facts.running)
    view.state.placement = placement = Placement(
        epoch=(last.epoch if last else 0) + 1,
        options=facts.options,
        asked_options=view.asked_options,
        num_gpu=decision.num_gpu,
        ceiling=facts.ceiling,
        held_batch=_held_batch(facts, decision),
        layers=decision.layers,
        total_layers=facts.total_layers,
        context=sizing.context if sizing else view.context_of(facts.options),
        cause=decision.cause,
        reason=decision.reason,
        made_at=view.now,
        made_under=decision.made_under,
        may_spill=decision.may_spill,
        announced=not decision.reason or _is_the_same_again(facts, last, decision),
        room_bytes=memory.room_bytes if memory else (),
        room_measured=memory is not None and (bool(last and last.room_measured) or not any(memory.own_bytes)),
        left_bytes=facts.left_bytes,
        neighbour_bytes=view.neighbour_bytes,
        teaches=decision.teaches,
    )
    if before := last if decision.cause is Cause.FAILURE else facts.loaded or facts.overfilled:
        _note_what_it_replaces(facts, placement, before)
    end_loads(view.ledger, view.request.server, view.key)
    kind = HoldKind.PREPARE if decision.action in (Action.REFIT, Action.PROBE) else HoldKind.LOAD
    view.hold(kind, sum(sizing.need_bytes(decision.layers)) if sizing else 0, sum(facts.left_bytes))
    return placement


def _is_the_same_again(facts: Facts, last: Placement | None, decision: Decision) -> bool:
    """The model only had to be loaded again, so its status line is no news."""
    if not last or facts.loaded or facts.overfilled or decision.cause is Cause.FAILURE:
        return False
    return (last.layers, last.cause) == (decision.layers, decision.cause)


def _note_what_it_replaces(facts: Facts, placement: Placement, before: Placement) -> None:
    placement.earlier_layers = before.layers
    if before.layers < facts.total_layers:
        placement.calm_layers, placement.calm_room_bytes = before.calm_layers, before.calm_room_bytes
    if placement.cause is Cause.FAILURE or placement.layers < before.layers:
        placement.calm_layers = placement.calm_layers or before.layers
        placement.calm_room_bytes = placement.calm_room_bytes or sum(before.room_bytes)
        note_step_down(facts, before)


def _held_batch(facts: Facts, decision: Decision) -> int | None:
    if not facts.sizing:
        return None
    if decision.num_gpu is not None and decision.cause is not Cause.USER:
        return facts.sizing.held_batch(decision.layers)
    memory = facts.memory or (facts.assumed_room and facts.assumed_room.memory)
    return facts.sizing.held_batch(decision.layers, memory, facts.valves.tolerated_percent) if memory else None


def _unload_seconds(view: ModelView, decision: Decision) -> float:
    """How long to wait for the request's own model to leave."""
    if view.fellow_holds() and not view.request.has_failed:
        return _BUSY_UNLOAD_SECONDS
    return IDLE_UNLOAD_SECONDS if decision.cause is Cause.RAISE else _NEEDED_UNLOAD_SECONDS


def _preparation(view: ModelView, decision: Decision, placement: Placement) -> tuple[Effect, ...]:
    if decision.action not in (Action.REFIT, Action.PROBE):
        return ()
    # llama-server computes as it loads, so its own fit can fail where a count would not. Nor can a count hang it.
    probe_may_fail = view.observation.model.engine.fits_itself and decision.cause is Cause.FAILURE
    return (Prepare(placement, _unload_seconds(view, decision), decision.action is Action.PROBE, probe_may_fail),)


def on_prepared(view: ModelView, event: Prepared) -> Outcome:
    placement = view.in_force(event.placement) or event.placement.model_copy()
    if hold := view.ledger.holds.get(view.request.id):
        hold.kind = HoldKind.LOAD if hold.kind is HoldKind.PREPARE else hold.kind
    if not (sizing := view.sizing(placement.options)):
        return Outcome(placement=placement)
    count = _count_after_probe(view, placement, event.fitted) if event.fitted else _count_after_unload(view, placement)
    if event.fitted and placement.cause is Cause.RAISE:
        facts = Facts(view, placement.options, None, view.ceiling)
        verdict = held_to_least_share(facts, Decision(Action.KEEP, placement.layers))
        if verdict.action is Action.REFUSE:
            return carry_out(facts, verdict)
    if count is None:
        return Outcome(placement=placement)
    placement.layers, placement.num_gpu, placement.held_batch = count, count, sizing.held_batch(count)
    decision = Decision(Action.LOAD, count, count, placement.cause, placement.reason)
    probe = (SeenLoaded(view.request.server, view.request.model),) if event.fitted and view.resident else ()
    return Outcome(records=(*probe, Decided(decision, placement.total_layers)), placement=placement)


def _count_after_probe(view: ModelView, placement: Placement, fitted: Load) -> int | None:
    """A count is sent only if Ollama placed more than it."""
    ceiling = view.ceiling
    passes_ceiling = ceiling is not None and fitted.layers_without_experts > ceiling
    needs_count = fitted.layers > placement.layers or passes_ceiling
    placement.layers = min(fitted.layers, placement.layers)
    return placement.layers if needs_count else None


def _count_after_unload(view: ModelView, placement: Placement) -> int | None:
    """A lower one, if another program has taken the memory that the model let go of."""
    if not placement.num_gpu or view.resident:
        return None
    room = Facts(view, placement.options, None, view.ceiling).room
    if not room or room.is_safe(placement.num_gpu):
        return None
    placement.room_bytes = room.memory.room_bytes
    placement.left_bytes = view.left_beside(room.memory.own_bytes)
    return min(room.best_count, placement.num_gpu)
