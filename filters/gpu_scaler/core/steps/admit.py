"""A request is about to be sent: it is counted in, and then waits, joins a load that is under way, or is decided on."""

from dataclasses import replace

from gpu_scaler.core.memory.model import RunnerOptions
from gpu_scaler.core.planner.choice import Choice, choose
from gpu_scaler.core.planner.contexts import note_context_in_use, starting_options, wanted_options
from gpu_scaler.core.planner.situation import LONGEST_WAIT_SECONDS, Situation, Way
from gpu_scaler.core.state.holds import BY_HAND, LOADING, OF_A_REQUEST, holds_of
from gpu_scaler.core.state.ledger import Cause, Demand, HoldKind, ModelState, Placement
from gpu_scaler.core.state.observation import Leeway
from gpu_scaler.core.state.view import ModelView, Phase
from gpu_scaler.core.steps.events import A_GAMES_END, AskTenants, Defer, Outcome, Requested, Wait
from gpu_scaler.core.steps.measure import running_placement
from gpu_scaler.core.steps.place import carry_out, decision_for, hold_context, note_weighing
from gpu_scaler.core.steps.records import Audience, Decided, Noted

MAX_MODELS_PER_SERVER, MAX_DEMANDS, _MAX_NAMES = 32, 64, 16
_MAX_UNDESCRIBED = 8
_PAUSE_SECONDS = 2
_MAX_WAIT_SECONDS, _LOAD_WAIT_SECONDS = 300, 120
# The workers' clocks may differ, so a reading that seems to be old is not insisted on for long.
_NEWER_READING_SECONDS = 1


def on_requested(view: ModelView, event: Requested) -> Outcome:
    if _is_a_return_in_the_way(view):
        return Outcome()
    check_in(view)
    view.note_reading()
    phase, last, waited_seconds = view.phase, view.state.placement, abs(view.now - event.since)
    if _must_wait_to_look(view, phase, waited_seconds):
        return Outcome((Wait(),))

    loading = running = None
    if phase in (Phase.PREPARING, Phase.LOADING):
        loading = last
    elif last and (kept := _kept_through_a_missed_answer(view, last)):
        return Outcome(placement=kept)
    elif phase is Phase.SERVING and view.resident:
        running = view.state.placement = running_placement(view, view.resident)

    options, ceiling = wanted_options(view, loading or running)
    options = starting_options(view, options, loading or running, ceiling)
    note_context_in_use(view)
    if loading and _serves(view, loading, options, ceiling):
        # The load goes on for this request even if the one that began it is stopped.
        load = next(hold for hold in view.fellow_holds() if hold.kind in LOADING)
        view.hold(HoldKind.LOAD, load.size_bytes, load.left_bytes)
        hold_context(view, loading)
        return Outcome(placement=loading)
    situation = Situation(view, options, running, ceiling, waited_seconds=waited_seconds)
    if _must_wait_for_a_load(situation, loading):
        return Outcome((Wait(),))
    return _decided(choose(situation), event)


def _is_a_return_in_the_way(view: ModelView) -> bool:
    """Somebody has asked for a model since the watcher decided to bring this one back."""
    return view.request.is_a_return and any(owner != view.request.id for owner in holds_of(view.ledger, *OF_A_REQUEST))


def _decided(choice: Choice, event: Requested) -> Outcome:
    situation, view = choice.situation, choice.situation.view
    if view.valves.observe_only:
        # The ledger follows what really happens, which is that the request goes through as it came.
        record = Decided(decision_for(choice), situation.total_layers, only_observed=True)
        outcome = carry_out(Choice(situation, [choice.unchanged._replace(objection=None)]))
        note_weighing(choice)
        return replace(outcome, records=(record,))
    if _waits_for_a_game(choice):
        view.ledger.holds.pop(view.request.id, None)
        return Outcome((Defer(A_GAMES_END),))
    if not view.observation.survey and _would_use_more_memory(choice):
        return Outcome((AskTenants(),))
    if _is_a_raise(choice) and (delay := _until_a_raise_pays(situation)):
        return Outcome((delay,))
    if not (choice.best and (awaited := choice.best.plan.awaited)):
        return carry_out(choice)
    note_weighing(choice)
    # Its model may have to leave for the very job that it is waiting for.
    view.ledger.holds.pop(view.request.id, None)
    what = f"{awaited.what}, since it would be slow meanwhile"
    if view.request.put_off_seconds is not None:
        return Outcome((Defer(what),))
    line = Noted(f"The reply waits for {what}", Audience.USER)
    return Outcome((Wait(replace(event, is_explained=True)),), () if event.is_explained else (line,))


def _is_a_raise(choice: Choice) -> bool:
    best, situation = choice.best, choice.situation
    is_free_to_stay = situation.kept is not None and not situation.must_change
    plan = best.plan if best and not best.plan.awaited else choice.unchanged.plan
    return is_free_to_stay and plan.layers > choice.unchanged.plan.layers


def _until_a_raise_pays(situation: Situation) -> Wait | Defer | None:
    """Beside a load it would get only what that leaves. Behind a reply, Ollama would load nothing until that ends."""
    view = situation.view
    if situation.awaited_seconds >= LONGEST_WAIT_SECONDS:
        return None
    if view.fellow_holds() and view.request.put_off_seconds is not None:
        view.ledger.holds.pop(view.request.id, None)
        return Defer("the replies before it")
    return Wait() if view.other_loads() else None


def _waits_for_a_game(choice: Choice) -> bool:
    """A batch that is not wholly on the GPU would take the CPU that the game needs. An admin's release needs none."""
    situation, orders = choice.situation, holds_of(choice.situation.view.ledger, HoldKind.ORDER)
    is_playing = any(hold.size_bytes for owner, hold in orders.items() if owner != BY_HAND)
    is_whole = choice.best is not None and choice.best.plan.layers >= situation.allowed_layers
    return situation.view.request.is_a_batch and is_playing and not is_whole


def _would_use_more_memory(choice: Choice) -> bool:
    """Whether a chat is about to lose something that another tenant's memory might save. An unseen load may be."""
    situation, plan = choice.situation, choice.unchanged.plan
    if not (situation.valves.share_gpu and situation.allowed_layers) or situation.is_small_job or situation.waiting_for:
        return False
    is_an_unseen_load = plan.way is not Way.KEEP and not situation.has_a_reading
    return situation.must_change or plan.layers < situation.allowed_layers or is_an_unseen_load


def check_in(view: ModelView) -> None:
    """Counts this request and its conversation as active. A request that asks again has no load on its way."""
    _forget_what_is_void(view)
    server, state, request = view.server, view.state, view.request
    for other in server.models.values():
        other.names = [name for name in other.names if name != request.model]
    if view.now - state.used_at > _PAUSE_SECONDS and not view.fellow_holds() and request.id not in view.ledger.holds:
        state.in_demand_since = view.now
    state.names, state.used_at = [*state.names[1 - _MAX_NAMES :], request.model], view.now
    state.blind_since = None if view.reading else state.blind_since or view.now
    view.hold(HoldKind.USE)
    _note_demand(view)
    _make_way_for(view)


def _make_way_for(view: ModelView) -> None:
    """While Ollama is down, any name passes for a model. Those that it has never described push out no other."""
    models = view.server.models
    others = sorted(models.keys() - {view.key}, key=lambda key: -models[key].used_at)
    described, unknown = [key for key in others if models[key].digest], [k for k in others if not models[k].digest]
    room = MAX_MODELS_PER_SERVER - 1 if view.state.digest else MAX_MODELS_PER_SERVER
    for key in (*described[room:], *unknown[_MAX_UNDESCRIBED:]):
        del models[key]


def _forget_what_is_void(view: ModelView) -> None:
    digest = view.observation.model.digest
    if digest and view.state.digest != digest:
        view.state = view.server.models[view.key] = ModelState(digest=digest)
    if view.state.calibration and view.state.calibration.valves != view.valves.hidden_settings:
        view.state.calibration = None


def _note_demand(view: ModelView) -> None:
    state, request = view.state, view.request
    idle_before = view.now - view.valves.conversation_idle_seconds
    active = {name: demand for name, demand in state.demands.items() if demand.seen_at > idle_before}
    own = active.pop(request.conversation, None) or Demand(seen_at=view.now)
    own.lesson, own.seen_at, own.context = request.lesson or own.lesson, view.now, own.context if request.rung else 0
    # Many chats need the same context, and must not crowd out the few with a lesson.
    kept = sorted(active.items(), key=lambda item: (item[1].lesson is not None, item[1].seen_at))
    state.demands = dict(kept[1 - MAX_DEMANDS :]) | ({request.conversation: own} if own.lesson or request.rung else {})


def _serves(view: ModelView, placement: Placement, options: RunnerOptions, ceiling: int | None) -> bool:
    return view.reuses(placement, options) and (ceiling is None or ceiling >= placement.layers)


def _must_wait_to_look(view: ModelView, phase: Phase, waited_seconds: float) -> bool:
    if phase is Phase.PREPARING and waited_seconds < _MAX_WAIT_SECONDS:
        return True
    if view.observation.has_an_old_listing and not holds_of(view.ledger, *LOADING):
        return True
    last = view.state.placement
    looked_before_the_load_ended = last is not None and (last.settled_at or 0) > view.observation.at
    return looked_before_the_load_ended and waited_seconds < _NEWER_READING_SECONDS


def _must_wait_for_a_load(situation: Situation, loading: Placement | None) -> bool:
    """Ollama loads one model at a time, so waiting costs nothing, and the other load can then be seen as it is."""
    view, waited_seconds = situation.view, situation.waited_seconds
    if loading and waited_seconds < _MAX_WAIT_SECONDS and view.now - loading.made_at < _LOAD_WAIT_SECONDS:
        return True
    another_model_loads = view.is_listed and bool(view.other_loads())
    return another_model_loads and not situation.loaded and waited_seconds < _LOAD_WAIT_SECONDS


def _kept_through_a_missed_answer(view: ModelView, last: Placement) -> Placement | None:
    """/api/ps or /api/show did not answer this time, which is no reason to throw a placement away."""
    listed, has_header = view.is_listed, view.description.profile is not None
    header_is_missed = not has_header and last.is_sized and view.running is not None
    if last.broken or (listed and not header_is_missed) or not _would_serve_unseen(view, last):
        return None
    if not listed and view.waiting_programs():
        # The model may have left for them, and would come back into their memory.
        return None
    ceiling = view.ceiling
    count_is_needed = last.cause is Cause.USER or (ceiling is not None and ceiling < last.total_layers)
    # With no num_gpu, Ollama uses what is loaded, or else fits the model safely.
    return last if listed or count_is_needed else last.model_copy(update={"num_gpu": None})


def _would_serve_unseen(view: ModelView, last: Placement) -> bool:
    options, ceiling = wanted_options(view, last)
    if not view.description.profile:
        # The Modelfile's options are not known either.
        options = last.options | options
    is_ours = view.valves.grow_context or (last.is_grown and view.request.leeway is not Leeway.NONE)
    if is_ours and "num_ctx" in last.options and view.request.rung <= last.context:
        options = {"num_ctx": last.options["num_ctx"]} | options
    return _serves(view, last, options, ceiling)
