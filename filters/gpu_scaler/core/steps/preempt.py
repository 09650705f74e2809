"""Making room: who leaves for an order, a tenant's job or a growing program."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gpu_scaler.core.memory.cards import Card, is_the_ram, noise_bytes
from gpu_scaler.core.memory.series import (
    CALM_RANGE_BYTES,
    LATELY_SECONDS,
    STARTING_BYTES_PER_SECOND,
    growth_in,
    has_spilled,
    is_filling_up,
    left_since,
    room_ahead_bytes,
)
from gpu_scaler.core.state.holds import (
    BY_HAND,
    OF_A_PROGRAM,
    OF_A_REQUEST,
    add_hold,
    hold_reason,
    holds_of,
    put_down_to_a_game,
    why_and_until_when,
)
from gpu_scaler.core.state.ledger import WHOLE_CARD_BYTES, Hold, HoldKind, ServerState, TenantState, averaged
from gpu_scaler.core.state.observation import Occupant
from gpu_scaler.core.state.view import LEAST_TENANT_BYTES, MachineView, ModelView, next_to_leave
from gpu_scaler.core.steps.events import (
    MEMORY_RETURN_SECONDS,
    AskTenants,
    Claimed,
    Evict,
    Interrupt,
    JobMeasured,
    Left,
    Outcome,
    RoomWanted,
    Wait,
)
from gpu_scaler.core.steps.records import (
    Action,
    Audience,
    Decision,
    DueBack,
    HandedOver,
    OrderEnded,
    SentAway,
    SetAside,
)
from gpu_scaler.core.steps.returns import due_back, follow_returns, owe_a_return
from vram_estimator.units import format_size

MAX_TENANTS = 64
_USUAL_JOB_SECONDS, _STOPPING_SECONDS = 20, 0.5
_FILLING, _OVERFILLED = "Another program is filling the GPU", "Another program has filled the GPU"
WATCH_OWNER, LEAD_SECONDS = "the watch", 12
# A program has finished starting once it has hardly grown for this long.
_GROWTH_PAUSE_SECONDS = 8
# How long it can take to notice a step, and what a model and any other tenant are taken to need to leave.
_NOTICING_SECONDS, _USUAL_UNLOAD_SECONDS, _TENANT_SECONDS = 1.5, 0.75, 3


def promise_in_words(hold: Hold) -> str:
    """For an admin, who may also know which game it is."""
    size = "" if hold.size_bytes >= WHOLE_CARD_BYTES else f" ({format_size(hold.size_bytes)})"
    return hold_reason(hold.program or hold.purpose) + size


def order_ended(hold: Hold, at: float) -> OrderEnded:
    return OrderEnded(f"GPU memory is no longer set aside for {hold.program or hold.purpose}", at)


def _latest_program_since(view: MachineView) -> float:
    """When the program came that room is being made for. A game under an order that grows is still one program."""
    announced = holds_of(view.ledger, *OF_A_PROGRAM)
    growing = {} if announced.keys() - {BY_HAND} else holds_of(view.ledger, HoldKind.GROWTH)
    return max((hold.since for hold in (announced | growing).values()), default=view.now - _GROWTH_PAUSE_SECONDS)


def _send_away(view: MachineView, occupants: Sequence[Occupant], short_bytes: int, why: str) -> Outcome | None:
    if not (occupant := next_to_leave(occupants, short_bytes, view.valves)):
        return None
    decision = Decision(Action.EVICT, reason=why, occupant=occupant)
    if view.valves.observe_only:
        return Outcome(records=(SentAway(decision, only_observed=True),))
    record = HandedOver(decision) if view.ledger.sent_away_at < _latest_program_since(view) else SentAway(decision)
    if occupant.row:
        owe_a_return(view, occupant, occupant.row, is_away=True)
    view.ledger.handed_over_at = view.ledger.sent_away_at = view.now
    return Outcome((Evict(occupant),), (record,))


def _reason_of_holds(view: MachineView) -> str:
    return hold_reason(next(iter(view.waiting_programs().values())).purpose)


def on_claimed(view: MachineView, event: Claimed) -> Outcome:
    """Claiming again prolongs a hold, and what its owner has taken since the first time still counts."""
    ledger, owner = view.ledger, view.request.id
    earlier, left_bytes = ledger.holds.get(owner), sum(view.left_bytes())
    lapsed_left_bytes = ledger.lapsed.pop(owner, None)
    taken_bytes = earlier.taken_bytes if earlier else 0
    if event.taken_bytes is not None and view.observation.reading and not view.has_caught_a_load:
        put_down_to_a_game(ledger, event.taken_bytes - taken_bytes if earlier else 0)
        taken_bytes = event.taken_bytes
    elif earlier:
        left_bytes = earlier.left_bytes
    elif lapsed_left_bytes is not None and event.is_one_program:
        left_bytes = lapsed_left_bytes
    elif event.is_running:
        left_bytes = sum(card.total_bytes for card in view.observation.reading or ())
    hold = Hold(
        kind=event.kind,
        since=earlier.since if earlier else view.now,
        until=view.now + event.seconds,
        size_bytes=event.size_bytes,
        place=event.tenant,
        model=event.model,
        purpose=event.purpose,
        program=event.program,
        taken_bytes=taken_bytes,
        left_bytes=left_bytes,
        can_wait=event.can_wait,
    )
    add_hold(ledger, owner, hold)
    is_news = event.size_bytes and not earlier
    return Outcome(records=(SetAside(promise_in_words(hold), Audience.NOBODY),) if is_news else ())


def interruptions(view: MachineView, moves_pins: bool) -> tuple[Interrupt, ...]:
    """For the requests that keep a program from its memory, where the idle models cannot make enough room.

    A load that began after the program came has been planned around it. On unified memory, a reply could go nowhere.
    """
    programs = view.waiting_programs()
    if not (view.valves.unload_idle_models and programs) or is_the_ram(view.observation.reading):
        return ()
    movable = [model for model in view.models() if model.most_bytes and (moves_pins or not model.is_pinned)]
    came_at, requests = max(hold.since for hold in programs.values()), holds_of(view.ledger, *OF_A_REQUEST)
    loads = {owner: hold for owner, hold in requests.items() if hold.size_bytes and hold.since < came_at}
    spare_bytes = view.free_bytes + sum(model.least_bytes for model in movable if not model.is_busy)
    short_bytes = view.unmet_bytes(programs.values()) + max([0, *(h.size_bytes for h in loads.values())]) - spare_bytes
    busy = [model for model in movable if model.is_busy and _has_layers_on_the_gpu(view, model)]
    enough = [model for model in busy if model.least_bytes >= short_bytes]
    leaving = [min(enough, key=lambda model: model.least_bytes)] if enough else busy

    def is_leaving(hold: Hold) -> bool:
        state = view.ledger.servers[hold.place].models.get(hold.model)
        return any(model.tenant == hold.place and state and model.model in state.names for model in leaving)

    using = (owner for owner, hold in requests.items() if hold.kind is HoldKind.USE and is_leaving(hold))
    if short_bytes <= 0 or not (request_ids := frozenset([*loads, *using])):
        return ()
    jobs = [hold for hold in programs.values() if hold.can_wait]
    seconds = (view.tenant_state(f"{job.place} {job.model}").job_seconds or _USUAL_JOB_SECONDS for job in jobs)
    return (Interrupt(request_ids, max(seconds) if len(jobs) == len(programs) else None),)


def _has_layers_on_the_gpu(view: MachineView, model: Occupant) -> bool:
    placement = view.ledger.servers[model.tenant].state_of(model.row).placement if model.row else None
    return not placement or placement.layers > 0


def on_room_wanted(view: MachineView, event: RoomWanted) -> Outcome:
    may_wait = view.valves.unload_idle_models and view.now < event.patient_until
    interrupts = interruptions(view, event.moves_pins)
    # The model of a reply that is just stopping may be the one that should leave first.
    is_stopping = bool(interrupts) and view.now - _latest_program_since(view) < _STOPPING_SECONDS
    if may_wait and (view.is_loading or is_stopping):
        return Outcome((*interrupts, Wait()))
    if not (short_bytes := view.short_of_holds_bytes):
        return Outcome()
    if not (view.observation.survey or view.valves.observe_only):
        return Outcome((AskTenants(),))
    own = view.ledger.holds.get(view.request.id)
    movable = [
        each
        for each in (*(model for model in view.models() if model.most_bytes), *view.other_tenants())
        if (event.moves_pins or not each.is_pinned) and (each.model or event.is_news)
        if not (own and (own.place, own.model) == (each.tenant, each.model))
    ]
    if outcome := _send_away(view, movable, short_bytes, _reason_of_holds(view)):
        return replace(outcome, effects=(*interrupts, *outcome.effects))
    will_leave_later = any(each.is_busy and not view.is_stubborn(each) for each in movable)
    return Outcome((*interrupts, Wait()) if may_wait and will_leave_later else interrupts)


def on_left(view: MachineView, event: Left) -> Outcome:
    occupant, ledger = event.occupant, view.ledger
    if occupant.row:
        server = ledger.servers.setdefault(occupant.tenant, ServerState())
        if event.seconds and view.now - event.seconds - server.unloaded_at > MEMORY_RETURN_SECONDS:
            server.unload_seconds = max(round(event.seconds, 2), averaged(server.unload_seconds, event.seconds))
        server.unloaded_at = view.now
    else:
        _note_emptied(view, occupant, event.freed_bytes)
    has_helped = occupant.tenant != view.request.server and event.freed_bytes >= LEAST_TENANT_BYTES
    if not (has_helped and isinstance(view, ModelView)):
        return Outcome()
    view.state.slow_reply = None
    if view.running and view.running.is_partial and not view.observation.reading:
        _tenant_state_to_change(view, occupant.key).was_squeezed = True
    return Outcome()


def _tenant_state_to_change(view: MachineView, key: str) -> TenantState:
    state = view.tenant_state(key)
    others = [(name, each) for name, each in view.ledger.tenants.items() if each is not state]
    view.ledger.tenants = dict(others[1 - MAX_TENANTS :]) | {key: state}
    return state


def _note_emptied(view: MachineView, occupant: Occupant, freed_bytes: int) -> None:
    state = _tenant_state_to_change(view, occupant.key)
    surveyed = view.observation.survey.occupants if view.observation.survey else ()
    state.emptied_mark = next((each.mark for each in surveyed if each.key == occupant.key), "")
    state.emptied_at, state.emptied_left_bytes = view.now, view.left_as_far_as_seen()
    state.kept_bytes = 0
    # A job is measured too low if an earlier one had loaded the weights already.
    state.need_bytes = state.need_bytes and max(state.need_bytes, freed_bytes)


def on_job_measured(view: MachineView, event: JobMeasured) -> Outcome:
    """One large job does not set the hold for ever."""
    state = _tenant_state_to_change(view, event.key)
    state.need_bytes, state.kept_bytes = max(event.need_bytes, state.need_bytes * 19 // 20), event.kept_bytes
    state.was_squeezed, state.used_at, state.emptied_at = event.was_squeezed, view.now, 0
    state.has_its_own_users = event.was_ordered_elsewhere
    if hold := view.ledger.holds.get(view.request.id):
        state.job_seconds = averaged(state.job_seconds, view.now - hold.since)
    return Outcome()


def deserves_a_fresh_fit(view: MachineView, key: str, weights_bytes: int, margin_bytes: int) -> bool:
    """For a tenant's model that fitted itself: whether it had too little room, and would now have much more."""
    state, reading = view.tenant_state(key), view.observation.reading or ()
    is_the_known_load = 0 < state.kept_bytes <= view.others_bytes + LEAST_TENANT_BYTES
    was_squeezed = state.was_squeezed if is_the_known_load else view.others_bytes < weights_bytes
    idle = (model for model in view.models() if not (model.is_busy or model.is_pinned))
    idle_bytes = sum(model.least_bytes for model in idle) if view.valves.unload_idle_models else 0
    spare_bytes = view.free_bytes + idle_bytes - view.unmet_bytes(view.waiting_programs().values()) - margin_bytes
    return bool(reading) and was_squeezed and spare_bytes > CALM_RANGE_BYTES


def why_it_may_not_load(view: MachineView, key: str, margin_bytes: int) -> str:
    """For a tenant's model, which takes all that it finds free but for its margin, and cannot be sent to the CPU."""
    orders = {owner: hold for owner, hold in holds_of(view.ledger, HoldKind.ORDER).items() if hold.size_bytes}
    unmet_bytes, need_bytes = view.unmet_bytes(orders.values()), view.tenant_state(key).need_bytes
    is_known_to_fit = 0 < need_bytes <= sum(view.left_bytes()) - unmet_bytes
    if unmet_bytes <= margin_bytes or is_known_to_fit:
        return ""
    reason, when = why_and_until_when(orders, view.now)
    return f"{reason}, and this model would take it. Try again {when}, or choose one of Ollama's."


def takes_the_lead(view: MachineView) -> bool:
    name, lead = view.request.id, view.ledger.holds.get(WATCH_OWNER)
    if not lead or (lead.place == name and lead.until - view.now < LEAD_SECONDS * 2 / 3):
        lead = Hold(kind=HoldKind.WATCH, since=view.now, until=view.now + LEAD_SECONDS, place=name)
        add_hold(view.ledger, WATCH_OWNER, lead)
    return lead.place == name


def keep_watch(view: MachineView) -> Outcome:
    """Between requests, for the worker that leads."""
    follow_returns(view)
    outcome = _for_a_growing_program(view) or _for_a_spill(view) or _for_the_holds(view)
    return outcome or Outcome(records=(DueBack(hold),) if (hold := due_back(view)) else ())


def _models_first(
    view: MachineView, may_leave: Callable[[Occupant], bool], short_bytes: int, why: str
) -> Outcome | None:
    """Ollama's models are known and leave at once, so the other tenants are asked only if that is not enough."""
    movable = [each for each in (*view.models(), *view.other_tenants()) if not each.is_pinned and may_leave(each)]
    if outcome := _send_away(view, movable, short_bytes, why):
        return outcome
    return None if view.observation.survey or view.valves.observe_only else Outcome((AskTenants(),))


def _for_the_holds(view: MachineView) -> Outcome | None:
    if not (short_bytes := view.short_of_holds_bytes):
        return None
    return _models_first(view, lambda each: bool(each.model), short_bytes, _reason_of_holds(view))


def _for_a_growing_program(view: MachineView) -> Outcome | None:
    # For a load or a job there was known to be room.
    if view.is_loading or holds_of(view.ledger, HoldKind.JOB):
        return None
    for number, card in enumerate(view.observation.reading or ()):
        hold = _hold_for_growth(view, number, card)
        if hold and hold.size_bytes > card.free_bytes:
            may_leave = partial(_is_in_the_way, view, hold, number)
            if outcome := _models_first(view, may_leave, hold.size_bytes - card.free_bytes, _FILLING):
                return outcome
    return None


def _for_a_spill(view: MachineView) -> Outcome | None:
    """Where nothing fails, room still helps a program that has taken its memory all at once."""
    for number, card in enumerate(() if view.is_loading else view.observation.reading or ()):
        is_pushed = partial(_is_pushed_over_the_brim, view, number, card)
        is_news = card.is_overflowing and (any(map(is_pushed, view.models())) or _has_lost_lately(view, number, card))
        if is_news and (outcome := _models_first(view, is_pushed, card.total_bytes, _OVERFILLED)):
            return outcome
    return None


def _has_lost_lately(view: MachineView, number: int, card: Card, not_before: float = 0) -> bool:
    lately = left_since(view.ledger.series.get(card.id, []), max(not_before, view.now - LATELY_SECONDS))
    return _spills_after(card, max(lately, default=0) - view.left_bytes()[number])


def _spills_after(card: Card, grown_bytes: int) -> bool:
    return grown_bytes > noise_bytes((card,)) and has_spilled(card.is_full, grown_bytes)


def _is_pushed_over_the_brim(view: MachineView, number: int, card: Card, occupant: Occupant) -> bool:
    """Whether other programs have grown since it came. One that overfills the card by itself would only come back."""
    placement, lefts = view.placement_of(occupant), view.left_bytes()
    if not occupant.may_be_on(number):
        return False
    if placement and len(placement.left_bytes) == len(lefts):
        return _spills_after(card, placement.left_bytes[number] - lefts[number])
    return _has_lost_lately(view, number, card, occupant.used_at)


def _is_in_the_way(view: MachineView, hold: Hold, card: int, occupant: Occupant) -> bool:
    """What the program takes must not be put down to a tenant that has let go for it already."""
    return occupant.may_be_on(card) and (
        bool(occupant.model) or view.tenant_state(occupant.key).emptied_at < hold.since
    )


def _leaving_seconds(view: MachineView) -> float:
    """From a program's step until memory has been freed for it."""
    servers = (view.ledger.servers[model.tenant] for model in view.models() if model.most_bytes and not model.is_pinned)
    unloads = (server.unload_seconds or _USUAL_UNLOAD_SECONDS for server in servers)
    return _NOTICING_SECONDS + 1.5 * max(unloads, default=_TENANT_SECONDS)


def _hold_for_growth(view: MachineView, number: int, card: Card) -> Hold | None:
    """None unless a program is filling this card just now, or room is still being made for one."""
    owner, series = f"growth {card.id}", view.ledger.series.get(card.id, [])
    earlier, pace = view.ledger.holds.get(owner), growth_in(series, view.now).bytes_per_second
    until = view.now + _GROWTH_PAUSE_SECONDS
    # The series jumps by the error of a load that could not be measured, and that is no growth.
    placements = filter(None, map(view.placement_of, view.models()))
    guessed_at = max([0, *(each.settled_at or 0 for each in placements if each.layers and not each.room_measured)])
    trusted = [point for point in series if point[0] >= guessed_at]
    if not is_filling_up(trusted, card, view.now, _leaving_seconds(view)):
        if earlier and pace > STARTING_BYTES_PER_SECOND:
            earlier.until = until
        return earlier if view.observation.asked_to_leave else None
    hold = Hold(
        kind=HoldKind.GROWTH,
        since=earlier.since if earlier else view.now,
        until=until,
        size_bytes=max(room_ahead_bytes(pace), card.free_bytes + 1),
        place=card.id,
        purpose="a program that is starting",
    )
    # A game on a card of its own holds up no chat.
    models = [model for model in view.models() if model.most_bytes]
    if (not models or any(model.may_be_on(number) for model in models)) and not view.valves.observe_only:
        add_hold(view.ledger, owner, hold)
    return hold
