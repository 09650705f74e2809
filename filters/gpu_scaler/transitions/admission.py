"""How requests, failures and replies change the stored state. No I/O: each function is one atomic update."""

from dataclasses import dataclass, replace

from gpu_scaler.domain.ollama_errors import FailureKind
from gpu_scaler.domain.state import (
    Cause,
    Demand,
    Lesson,
    ModelState,
    Placement,
    RunnerOptions,
    ServerState,
)
from gpu_scaler.policy.after_failure import after_failure
from gpu_scaler.policy.facts import Action, Decision, Facts, outcome, wait_seconds
from gpu_scaler.policy.with_sensor import decide
from gpu_scaler.transitions.model_view import ModelView, hidden_settings, is_same_load
from vram_estimator.listing import Load

# A request renews its lease for as long as it runs, so that one whose worker died is soon forgotten.
LEASE_SECONDS = 30
MAX_MODELS_PER_SERVER = 32
MAX_DEMANDS = 64
_MAX_NAMES = 16
MAX_LEASES = 256
_MAX_WAIT_SECONDS = 300
_LOAD_WAIT_SECONDS = 120
MAX_DOUBLINGS = 4


@dataclass(frozen=True)
class Step:
    """A decision, with the placement that is in force after it."""

    decision: Decision
    placement: Placement | None = None
    # The same words for the log and the report. Empty if nothing changed.
    note: str = ""
    # The request follows a step that another one took.
    joined: bool = False


def _check_in(view: ModelView) -> None:
    """Forget what has expired, and count this request and its conversation as active."""
    server, state, request, now = view.server, view.state, view.request, view.now
    digest = view.observation.model.digest
    if digest and state.digest != digest:
        state = view.state = server.models[view.key] = ModelState(digest=digest, leases=state.leases)
    if state.calibration and state.calibration.valves != hidden_settings(view.valves):
        state.calibration = None
    for other in server.models.values():
        other.names = [name for name in other.names if name != request.model]
    state.names, state.used_at = [*state.names[1 - _MAX_NAMES :], request.model], now
    state.blind_since = None if view.observation.reading else state.blind_since or now
    leases = [(name, until) for name, until in state.leases.items() if until > now and name != request.id]
    state.leases = dict(leases[1 - MAX_LEASES :]) | {request.id: now + LEASE_SECONDS}
    idle_before = now - view.valves.conversation_idle_seconds
    active = {name: demand for name, demand in state.demands.items() if demand.seen_at > idle_before}
    own = active.pop(request.conversation, None) or Demand(seen_at=now)
    own.lesson, own.seen_at, own.context = request.lesson or own.lesson, now, own.context if request.rung else 0
    # Many chats need the same context, and must not crowd out the few with a lesson.
    kept = sorted(active.items(), key=lambda item: (item[1].lesson is not None, item[1].seen_at))
    state.demands = dict(kept[1 - MAX_DEMANDS :]) | ({request.conversation: own} if own.lesson or request.rung else {})
    for name in sorted(server.models, key=lambda name: -server.models[name].used_at)[MAX_MODELS_PER_SERVER:]:
        del server.models[name]


def _hold_context(view: ModelView, placement: Placement) -> None:
    if view.request.rung and (demand := view.state.demands.get(view.request.conversation)):
        demand.context = max(demand.context, placement.context)


def _held_batch(facts: Facts, decision: Decision) -> int | None:
    if not facts.sizing:
        return None
    if decision.num_gpu is not None and decision.cause is not Cause.USER:
        return facts.sizing.held_batch(decision.layers)
    memory = facts.memory or facts.assumed
    return facts.sizing.held_batch(decision.layers, memory, facts.valves.scaling_start) if memory else None


def _commit(view: ModelView, facts: Facts, options: RunnerOptions, decision: Decision) -> Step:
    if decision.action in (Action.EVICT, Action.REFUSE):
        text = f"{decision.reason} ({decision.model})" if decision.model else decision.reason
        return Step(decision, note=view.note(text))
    state, now, last = view.state, view.now, view.state.placement
    if decision.action is Action.KEEP and last:
        if facts.memory and not (last.room_bytes or last.late_room_bytes):
            last.late_room_bytes, last.neighbour_bytes = facts.memory.room_bytes, facts.neighbour_bytes
        _hold_context(view, last)
        return Step(decision, last)

    failed = decision.cause is Cause.FAILURE
    before = last if failed else facts.loaded
    lowered = before is not None and (failed or decision.layers < before.layers)
    if before and lowered:
        wait, lasted = wait_seconds(view.valves, state), now - before.made_at
        if before.cause is Cause.RAISE and lasted < wait:
            state.doublings = max(state.doublings, min(MAX_DOUBLINGS, state.doublings + 1))
        elif before.cause not in (Cause.FAILURE, Cause.PRESSURE) and lasted >= wait:
            state.doublings = 0
    same_again = (
        last and not facts.loaded and not failed and (last.layers, last.cause) == (decision.layers, decision.cause)
    )
    own_is_known = not (facts.memory and any(facts.memory.own_bytes)) or bool(last and last.room_measured)
    calm = before.calm_room_bytes if before and before.layers < facts.total_layers else 0
    state.placement = placement = Placement(
        epoch=(last.epoch if last else 0) + 1,
        options=options,
        num_gpu=decision.num_gpu,
        held_batch=_held_batch(facts, decision),
        layers=decision.layers,
        total_layers=facts.total_layers,
        context=facts.sizing.context if facts.sizing else view.context_of(options),
        cause=decision.cause,
        reason=decision.reason,
        made_at=now,
        prepared_by=view.request.id if decision.action in (Action.REFIT, Action.PROBE) else "",
        announced=not decision.reason or bool(same_again),
        room_bytes=facts.memory.room_bytes if facts.memory else (),
        room_measured=bool(facts.memory) and own_is_known,
        neighbour_bytes=facts.neighbour_bytes,
        calm_room_bytes=calm or (sum(before.room_bytes) if before and lowered else 0),
        earlier_layers=before.layers if before else -1,
        teaches=decision.teaches,
    )
    if facts.sizing:
        state.arriving_bytes = sum(facts.sizing.need_bytes(decision.layers))
    _hold_context(view, placement)
    told = decision.reason and decision.num_gpu is not None
    note = view.note(f"{decision.reason}: {outcome(decision.layers, facts.total_layers)}") if told else ""
    return Step(decision, placement, note)


def _unseen(view: ModelView, last: Placement) -> Step | None:
    """/api/ps or /api/show did not answer this time, which is no reason to throw a placement away."""
    observation = view.observation
    unsized = not observation.model.description.profile and last.total_layers > 1 and is_same_load(last, view.resident)
    if last.broken or (observation.listed and not unsized):
        return None
    options, ceiling = view.wishes(last)
    if not observation.model.description.profile:
        # The Modelfile's options are not known either.
        options = last.options | options
    if view.valves.grow_context and "num_ctx" in last.options and view.request.rung <= last.context:
        options = {"num_ctx": last.options["num_ctx"]} | options
    if not view.reuses(last, options) or (ceiling is not None and ceiling < last.layers):
        return None
    # With no num_gpu, Ollama uses what is loaded, or else fits the model safely.
    kept = last if observation.listed or last.cause is Cause.USER else last.model_copy(update={"num_gpu": None})
    return Step(Decision(Action.KEEP, kept.layers, kept.num_gpu), kept)


def admit(view: ModelView, waited_seconds: float = 0) -> Step:
    """A request is about to be sent."""
    _check_in(view)
    state, resident, last = view.state, view.resident, view.state.placement
    others_active = len(state.leases) > 1
    loading = last if last and last.settled_at is None and not last.broken and others_active else None
    patient = waited_seconds < _MAX_WAIT_SECONDS
    if last and patient and last.prepared_by != view.request.id and last.prepared_by in state.leases:
        return Step(Decision(Action.WAIT))
    # The reading is from before the latest load ended. Clocks may differ, so do not insist.
    if last and waited_seconds < 1 and (last.settled_at or 0) > view.observation.at:
        return Step(Decision(Action.WAIT))
    if last and not loading and (step := _unseen(view, last)):
        return step

    # After a crash, /api/ps still lists the dead model.
    dead = bool(last and last.broken and resident and resident.vram_bytes == last.reported_vram_bytes)
    running = None
    if resident and not loading and not dead:
        sized = last and (last.total_layers > 1 or not view.observation.model.description.profile)
        running = state.placement = last if sized and is_same_load(last, resident) else view.adopted(resident)
    options, ceiling = view.wishes(loading or running)
    options = view.with_context(options, loading or running, ceiling)
    if loading:
        if view.reuses(loading, options) and (ceiling is None or ceiling >= loading.layers):
            _hold_context(view, loading)
            return Step(Decision(Action.KEEP, loading.layers, loading.num_gpu), loading, joined=True)
        if patient and not view.valves.observe_only and view.now - loading.made_at < _LOAD_WAIT_SECONDS:
            return Step(Decision(Action.WAIT))

    facts = view.facts(options, running, ceiling)
    # Ollama loads one model at a time, so waiting costs nothing, and the other one can then be seen for what it is.
    follows_another_load = facts.arriving_bytes and not facts.loaded and view.observation.listed
    if follows_another_load and waited_seconds < _LOAD_WAIT_SECONDS and not view.valves.observe_only:
        # Two models must not wait for each other.
        state.arriving_bytes = 0
        return Step(Decision(Action.WAIT))
    decision = decide(facts)
    if view.valves.observe_only:
        return _observe(view, facts, options, decision)
    if dead and decision.action is Action.LOAD and decision.num_gpu is None:
        decision = replace(decision, action=Action.REFIT)
    return _commit(view, facts, options, decision)


def _observe(view: ModelView, facts: Facts, options: RunnerOptions, decision: Decision) -> Step:
    idle = Decision(Action.KEEP if facts.loaded else Action.LOAD, facts.allowed_layers, facts.ceiling)
    step = _commit(view, facts, options, idle)
    if not decision.reason:
        return step
    acts = decision.action in (Action.EVICT, Action.REFUSE)
    would = decision.reason if acts else f"{decision.reason}: {outcome(decision.layers, facts.total_layers)}"
    return replace(step, note=view.note(f"Observed only. {would}"))


def recover(view: ModelView, failed: Placement, kind: FailureKind, retry: int, in_transit: bool = False) -> Step | None:
    """An attempt under `failed` went wrong. Failures that happen together count as one step."""
    _check_in(view)
    state, last = view.state, view.state.placement
    if last and last.epoch != failed.epoch and not last.broken:
        return Step(Decision(Action.WAIT), joined=True)
    failed = last if last and last.epoch == failed.epoch else failed
    running = failed if in_transit and is_same_load(failed, view.resident) else None
    facts = view.facts(failed.options, running, view.wishes(None)[1])
    if failed.cause is Cause.USER and kind is not FailureKind.SYSTEM_MEMORY:
        state.failed_ceiling = failed.layers
    decision = after_failure(facts, failed, kind, retry) if retry < view.valves.max_retries else None
    if not decision or decision.action is Action.REFUSE:
        failed.broken, failed.prepared_by, state.placement = not running, "", failed
        failed.reported_vram_bytes = view.resident.vram_bytes if view.resident else 0
        return Step(decision) if decision else None
    step = _commit(view, facts, failed.options, decision)
    if step.placement and kind is not FailureKind.SYSTEM_MEMORY:
        step.placement.strikes = failed.strikes + 1
        step.placement.first_failed_layers = failed.first_failed_layers if failed.strikes else failed.layers
        if not decision.reason:
            step.placement.reason, step.placement.announced = failed.reason, failed.announced
    return step


def in_force(server: ServerState, key: str, epoch: int) -> Placement | None:
    placement = server.models[key].placement if key in server.models else None
    return placement if placement and placement.epoch == epoch else None


def prepared(view: ModelView, placement: Placement, fitted: Load | None) -> Placement:
    """The model was unloaded, and after a probe Ollama has `fitted` it. The count is sent only if it placed more."""
    stored = in_force(view.server, view.key, placement.epoch) or placement
    stored.prepared_by = ""
    if not (fitted and (sizing := view.sizing(stored.options))):
        return stored
    ceiling = view.wishes(None)[1]
    passes_ceiling = ceiling is not None and fitted.layers_without_experts > ceiling
    needs_count = fitted.layers > stored.layers or passes_ceiling
    stored.layers = min(fitted.layers, stored.layers)
    if needs_count:
        stored.num_gpu, stored.held_batch = stored.layers, sizing.held_batch(stored.layers)
    return stored


def announce_load(view: ModelView, size_bytes: int) -> None:
    """A load that no chat asked for is about to begin. It lasts until its lease is checked out."""
    _check_in(view)
    view.state.arriving_bytes = size_bytes


def renew(server: ServerState, key: str, request: str, now: float) -> None:
    if (state := server.models.get(key)) and request in state.leases:
        state.leases[request] = now + LEASE_SECONDS


def check_out(server: ServerState, key: str, request: str, now: float) -> None:
    if state := server.models.get(key):
        state.leases.pop(request, None)
        state.used_at = now
        if not state.leases:
            state.arriving_bytes = 0
        if state.placement and state.placement.prepared_by == request:
            state.placement.prepared_by = ""


def prove(server: ServerState, key: str, epoch: int, conversation: str, failed: bool, now: float) -> Lesson | None:
    """A reply was completed. If its conversation had `failed` before, this is the count that works for it."""
    if not (placement := in_force(server, key, epoch)):
        return None
    placement.strikes = 0
    if not (failed and placement.teaches and placement.room_bytes):
        return None
    state = server.models[key]
    free = sum(placement.room_bytes) - sum(placement.held_bytes)
    lesson = Lesson(
        layers=placement.layers, free_bytes=free, context=placement.context, digest=state.digest, learned_at=now
    )
    state.demands.setdefault(conversation, Demand(seen_at=now)).lesson = lesson
    return lesson
