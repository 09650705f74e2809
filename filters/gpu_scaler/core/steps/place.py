"""Carrying a plan into the ledger, and naming the effects that it needs."""

from dataclasses import replace

from gpu_scaler.core.planner.choice import Choice
from gpu_scaler.core.planner.reasons import cause_and_reason, refusal, too_few_in_words, weighing_of
from gpu_scaler.core.planner.situation import LONGEST_WAIT_SECONDS, Plan, Situation, Way
from gpu_scaler.core.state.holds import end_loads
from gpu_scaler.core.state.ledger import MOST_DOUBLINGS, Cause, HoldKind, Placement
from gpu_scaler.core.state.observation import Occupant
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.events import IDLE_UNLOAD_SECONDS, Effect, Evict, Outcome, Prepare, Prepared, Refuse
from gpu_scaler.core.steps.loads import note_reload
from gpu_scaler.core.steps.records import Action, Decided, Decision, SeenLoaded
from gpu_scaler.core.steps.returns import owe_long_stays_a_return
from vram_estimator.listing import Load

# For a model that has to go before it can be placed again, and for one that this filter knows to be answering.
_NEEDED_UNLOAD_SECONDS = 15.0
_BUSY_UNLOAD_SECONDS = 120.0
_MOST_WEIGHINGS = 3
_OVERFLOWING = "GPU memory is full"


def decision_for(choice: Choice) -> Decision:
    """Leavers go one at a time, and the request is planned afresh after each."""
    situation, best = choice.situation, choice.best
    if not best:
        return Decision(Action.REFUSE, reason=refusal(choice))
    plan, view, memory = best.plan, situation.view, situation.memory
    cause, reason = cause_and_reason(choice, plan)
    if plan.leavers:
        reason = reason if situation.stepping_down_from or situation.waiting_programs else ""
        return Decision(Action.EVICT, reason=reason or "Making room on the GPU", occupant=plan.leavers[0])
    if plan.way is Way.KEEP:
        return Decision(Action.KEEP, plan.layers, plan.num_gpu)
    # A reading that has stopped at full hides how much is over the brim. The model leaves, and is placed by the next.
    if plan.layers and memory and memory.is_overflowing and view.itself:
        if not view.was_asked_to_leave:
            return Decision(Action.EVICT, reason=_OVERFLOWING, occupant=view.itself)
        if (kept := situation.kept) and cause is Cause.PRESSURE:
            return Decision(Action.KEEP, kept.layers, kept.num_gpu)
    if plan.way is Way.PROBE:
        # With no header, there is no telling how many layers Ollama placed.
        return Decision(
            Action.PROBE if plan.sizing else Action.REFIT, situation.most_layers_of(plan), None, cause, reason
        )
    layers = plan.layers if situation.setback else situation.most_layers_of(plan)
    return Decision(Action.REFIT if _must_unload(situation, plan) else Action.LOAD, layers, plan.num_gpu, cause, reason)


def _must_unload(situation: Situation, plan: Plan) -> bool:
    if plan.is_unchanged:
        return False
    is_loaded_so = situation.loaded is not None and plan.options == situation.options
    if plan.way is Way.OWN_FIT:
        # After a crash, Ollama still counts the dead model as loaded.
        return is_loaded_so or situation.setback is not None
    # A program that has filled the card may be waiting to take what the model lets go of.
    could_hang = plan.layers > 0 and plan.sizing is not None and not plan.sizing.engine.fits_itself
    return is_loaded_so and could_hang and situation.memory is not None and situation.memory.is_full


def note_weighing(choice: Choice) -> None:
    """For `gpu-scaler why`. A model that simply stays is still explained by the decision that placed it."""
    view = choice.situation.view
    if len(choice.weighed) > 1 or choice.unchanged.plan.way is not Way.KEEP:
        others = [(model, each) for model, each in view.server.weighings.items() if model != view.request.model]
        view.server.weighings = dict(others[1 - _MOST_WEIGHINGS :]) | {view.request.model: weighing_of(choice)}


def carry_out(choice: Choice) -> Outcome:
    situation, decision = choice.situation, decision_for(choice)
    view, records = situation.view, (Decided(decision, situation.total_layers),)
    # After an eviction, the decision that led to it says more than the one that follows.
    if not view.observation.asked_to_leave or len(choice.weighed) > 1:
        note_weighing(choice)
    if not choice.best:
        return Outcome((Refuse(decision.reason),), records)
    plan = choice.best.plan
    owe_long_stays_a_return(view, plan.leavers[:1] or plan.displaced)
    if decision.occupant:
        return Outcome((_eviction(choice, decision, decision.occupant),), records)
    if decision.action is Action.KEEP and situation.kept:
        placement = _kept(situation, situation.kept)
    else:
        placement = _placed_anew(situation, plan, decision)
    hold_context(view, placement)
    keep_alive = view.server.usual_keep_seconds if view.state.is_stay_shortened else None
    return Outcome(_preparation(view, decision, placement), records, placement, keep_alive)


def _eviction(choice: Choice, decision: Decision, leaver: Occupant) -> Evict:
    """One that takes its time is waited for as long as doing without its memory would cost."""
    view, best = choice.situation.view, choice.best
    assert best
    if leaver == view.itself:
        view.hold(HoldKind.PREPARE)
        return Evict(leaver, _unload_seconds(view, decision))
    if leaver.row and not leaver.is_busy:
        return Evict(leaver)
    if leaver.is_busy and (sizing := best.plan.sizing):
        # Otherwise its next request would take the memory again at once.
        view.hold(HoldKind.PREPARE, sum(sizing.need_bytes(best.plan.layers)), sum(view.left_bytes()))
    without_it = (each.seconds for each in choice.weighed if not each.objection and leaver not in each.plan.leavers)
    saved_seconds = min(without_it, default=best.seconds + LONGEST_WAIT_SECONDS) - best.seconds
    most_seconds = LONGEST_WAIT_SECONDS - choice.situation.waited_seconds
    return Evict(leaver, max(IDLE_UNLOAD_SECONDS, min(most_seconds, saved_seconds)))


def hold_context(view: ModelView, placement: Placement) -> None:
    """The context must not shrink while this conversation is active."""
    if view.request.rung and (demand := view.state.demands.get(view.request.conversation)):
        demand.context = max(demand.context, placement.context)


def _kept(situation: Situation, placement: Placement) -> Placement:
    # Growth that an eviction has answered must not evict the same model again whenever Ollama brings that back.
    if situation.has_a_reading and (situation.view.observation.asked_to_leave or not placement.left_bytes):
        placement.left_bytes = situation.left_bytes
    return placement


def _placed_anew(situation: Situation, plan: Plan, decision: Decision) -> Placement:
    view, last, sizing = situation.view, situation.state.placement, plan.sizing
    memory = situation.memory if situation.has_a_reading else None
    pins = [neighbour.most_bytes for neighbour in situation.neighbours if neighbour.is_pinned]
    view.state.is_stay_shortened = False
    if situation.running and not situation.loaded:
        note_reload(view, situation.running)
    before = last if decision.cause is Cause.FAILURE else situation.loaded or situation.overfilling_placement
    is_the_same_again = last and not before and (last.layers, last.cause) == (decision.layers, decision.cause)
    view.state.placement = placement = Placement(
        epoch=(last.epoch if last else 0) + 1,
        options=plan.options,
        asked_options=view.asked_options,
        num_gpu=decision.num_gpu,
        ceiling=situation.ceiling,
        held_batch=_held_batch(situation, plan, decision),
        layers=decision.layers,
        total_layers=situation.total_layers,
        context=sizing.context if sizing else view.context_of(plan.options),
        cause=decision.cause,
        reason=decision.reason,
        made_at=view.now,
        may_spill=situation.may_spill(plan),
        is_grown=situation.is_grown(plan) or (view.request.is_a_return and bool(last and last.is_grown)),
        spared_pin_bytes=sum(pins) if pins and memory and not plan.displaced else None,
        announced=bool(not decision.reason or is_the_same_again),
        room_bytes=memory.room_bytes if memory else (),
        room_measured=memory is not None and (bool(last and last.room_measured) or not any(memory.own_bytes)),
        left_bytes=situation.left_bytes,
        neighbour_bytes=view.neighbour_bytes,
    )
    if before:
        _note_what_it_replaces(situation, placement, before)
    if before and before.has_overflowed and sizing and memory and situation.stepping_down_from:
        # The estimate was too low, and a full reading could not tell by how much. So a raise would overfill again.
        free_bytes = sum(memory.room_bytes) - sum(sizing.need_bytes(placement.layers))
        view.note_lesson(placement, free_bytes)
    end_loads(view.ledger, view.request.server, view.key)
    kind = HoldKind.PREPARE if decision.action in (Action.REFIT, Action.PROBE) else HoldKind.LOAD
    view.hold(kind, sum(sizing.need_bytes(decision.layers)) if sizing else 0, sum(situation.left_bytes))
    return placement


def _note_what_it_replaces(situation: Situation, placement: Placement, before: Placement) -> None:
    state, has_lasted = situation.state, not situation.is_recent(before)
    placement.earlier_layers = before.layers
    if before.is_partial:
        placement.calm_layers, placement.calm_room_bytes = before.calm_layers, before.calm_room_bytes
    if placement.cause is not Cause.FAILURE and placement.layers >= before.layers:
        return
    placement.calm_layers = placement.calm_layers or before.layers
    placement.calm_room_bytes = placement.calm_room_bytes or sum(before.room_bytes)
    # A raise that did not last doubles the cool-down. A placement that did last ends that.
    if before.cause is Cause.RAISE and not has_lasted:
        state.wasted_raises += 1
    elif has_lasted and before.cause not in (Cause.FAILURE, Cause.PRESSURE):
        state.wasted_raises = 0
    else:
        state.wasted_raises = min(state.wasted_raises, MOST_DOUBLINGS)


def _held_batch(situation: Situation, plan: Plan, decision: Decision) -> int | None:
    sizing, memory = plan.sizing, situation.memory
    if sizing and decision.num_gpu is not None and decision.cause is not Cause.USER:
        return sizing.held_batch(decision.layers)
    percent = situation.limit_percent if situation.stepping_down_from else situation.valves.tolerated_percent
    return sizing.held_batch(decision.layers, replace(memory, claimed_bytes=0), percent) if sizing and memory else None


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
        situation = Situation(view, placement.options, None, view.ceiling)
        if situation.are_too_few(placement.layers):
            refused = Decision(Action.REFUSE, reason=too_few_in_words(situation, placement.layers))
            return Outcome((Refuse(refused.reason),), (Decided(refused),))
    if count is None:
        return Outcome(placement=placement)
    placement.layers, placement.num_gpu, placement.held_batch = count, count, sizing.held_batch(count)
    decision = Decision(Action.LOAD, count, count, placement.cause, placement.reason)
    probe = (SeenLoaded(view.request.server, view.request.model),) if event.fitted and view.resident else ()
    return Outcome(records=(*probe, Decided(decision, placement.total_layers)), placement=placement)


def _count_after_probe(view: ModelView, placement: Placement, fitted: Load) -> int | None:
    """A count is sent only if Ollama placed more than it."""
    ceiling = view.ceiling
    # If it places fewer layers than have just failed, another program has grown, and Ollama has allowed for that.
    if placement.strikes == 1 and fitted.layers < placement.earlier_layers:
        placement.layers = fitted.layers
    passes_ceiling = ceiling is not None and fitted.layers_without_experts > ceiling
    needs_count = fitted.layers > placement.layers or passes_ceiling
    placement.layers = min(fitted.layers, placement.layers)
    return placement.layers if needs_count else None


def _count_after_unload(view: ModelView, placement: Placement) -> int | None:
    """A lower one, if another program has taken the memory that the model let go of."""
    if not placement.num_gpu or view.resident:
        return None
    situation = Situation(view, placement.options, None, view.ceiling)
    sizing, memory = situation.sizing, situation.memory
    if (
        not (situation.has_a_reading and sizing and memory)
        or sizing.most_safe(placement.num_gpu, memory) == placement.num_gpu
    ):
        return None
    placement.room_bytes, placement.left_bytes = memory.room_bytes, situation.left_bytes
    return sizing.most_safe(min(sizing.most_under(memory, situation.limit_percent), placement.num_gpu), memory)
