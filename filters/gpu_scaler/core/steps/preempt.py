"""Making room: who leaves for an order, a tenant's job or a growing program, and which model comes back afterwards."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from gpu_scaler.core.memory.cards import Card, noise_bytes
from gpu_scaler.core.memory.model import DRIVER_CONTEXT_BYTES, Resident, RunnerOptions
from gpu_scaler.core.memory.series import (
    CALM_RANGE_BYTES,
    LATELY_SECONDS,
    STEADY_SECONDS,
    WAVER_BYTES,
    growth_in,
    is_filling_up,
    left_since,
    room_ahead_bytes,
)
from gpu_scaler.core.planner.cost import averaged
from gpu_scaler.core.settings.typed_values import duration_in_words
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.holds import BY_HAND, OF_A_PROGRAM, OF_A_REQUEST, add_hold, holds_of, put_down_to_a_game
from gpu_scaler.core.state.ledger import WHOLE_CARD_BYTES, Hold, HoldKind, ServerState, TenantState
from gpu_scaler.core.state.observation import Occupant
from gpu_scaler.core.state.view import LEAST_TENANT_BYTES, MachineView, ModelView
from gpu_scaler.core.steps.events import (
    MEMORY_RETURN_SECONDS,
    AskTenants,
    Claimed,
    Evict,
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
from vram_estimator.units import GIB, MIB, format_size

MAX_TENANTS = 64
_FILLING, _OVERFILLED = "Another program is filling the GPU", "Another program has filled the GPU"
WATCH_OWNER, LEAD_SECONDS = "the watch", 12
# A program has finished starting once it has grown more slowly than this for this long.
_STARTING_BYTES_PER_SECOND, _GROWTH_PAUSE_SECONDS = 32 * MIB, 8
# How long it can take to notice a step, and what a model and any other tenant are taken to need to leave.
_NOTICING_SECONDS, _USUAL_UNLOAD_SECONDS, _TENANT_SECONDS = 1.5, 0.75, 3
# A model with less than this left of its stay is not worth loading again, and none is waited for longer than that.
_LEAST_STAY_SECONDS, _LONGEST_ABSENCE_SECONDS = 10, 86400


def hold_reason(purpose: str) -> str:
    return f"GPU memory is set aside for {purpose}"


def why_and_until_when(holds: Mapping[str, Hold], now: float) -> tuple[str, str]:
    """For a refusal. Only an admin's release has an end that is known."""
    if release := holds.get(BY_HAND):
        return hold_reason(release.purpose), f"in {duration_in_words(release.until - now)}"
    return hold_reason(next(iter(holds.values())).purpose), "after that"


def next_to_leave(occupants: Sequence[Occupant], short_bytes: int, valves: AdminValves) -> Occupant | None:
    """Of those that are idle: the least recently used that would make the room alone, or else the largest.

    With another model loaded, Ollama 0.30 and later unload nothing else for 5 s, so the first choice has to count.
    """
    holding = (each for each in occupants if each.most_bytes or not each.row)
    idle = [each for each in holding if not each.is_busy and (valves.unload_idle_models or not each.model)]
    movable = [each for each in idle if not each.is_pinned] or idle
    if enough := [each for each in movable if each.least_bytes >= short_bytes]:
        return min(enough, key=lambda each: each.used_at)
    return max(movable, key=lambda each: each.least_bytes, default=None)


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
        _owe_a_return(view, occupant, occupant.row, is_away=True)
    view.ledger.handed_over_at = view.ledger.sent_away_at = view.now
    return Outcome((Evict(occupant),), (record,))


def short_of_holds_bytes(view: MachineView) -> int:
    return max(0, view.unmet_bytes(view.waiting_programs().values()) - view.free_bytes)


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
    )
    add_hold(ledger, owner, hold)
    is_news = event.size_bytes and not earlier
    return Outcome(records=(SetAside(promise_in_words(hold), Audience.NOBODY),) if is_news else ())


def on_room_wanted(view: MachineView, event: RoomWanted) -> Outcome:
    may_wait = view.valves.unload_idle_models and view.now < event.patient_until
    if view.is_loading and may_wait:
        return Outcome((Wait(),))
    if not (short_bytes := short_of_holds_bytes(view)):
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
        return outcome
    will_leave_later = any(each.is_busy and not view.is_stubborn(each) for each in movable)
    return Outcome((Wait(),) if may_wait and will_leave_later else ())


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
    if view.running and view.running.is_partial:
        # That is what held the model down, so there is no cool-down to wait for.
        view.running.made_under = occupant.key
        if not view.observation.reading:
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
    _follow_returns(view)
    outcome = _for_a_growing_program(view) or _for_a_spill(view) or _for_the_holds(view)
    return outcome or Outcome(records=(DueBack(hold),) if (hold := _due_back(view)) else ())


def _models_first(
    view: MachineView, may_leave: Callable[[Occupant], bool], short_bytes: int, why: str
) -> Outcome | None:
    """Ollama's models are known and leave at once, so the other tenants are asked only if that is not enough."""
    movable = [each for each in (*view.models(), *view.other_tenants()) if not each.is_pinned and may_leave(each)]
    if outcome := _send_away(view, movable, short_bytes, why):
        return outcome
    return None if view.observation.survey or view.valves.observe_only else Outcome((AskTenants(),))


def _for_the_holds(view: MachineView) -> Outcome | None:
    if not (short_bytes := short_of_holds_bytes(view)):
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
    return max(lately, default=0) - view.left_bytes()[number] > noise_bytes((card,))


def _is_pushed_over_the_brim(view: MachineView, number: int, card: Card, occupant: Occupant) -> bool:
    """Whether other programs have grown since it came. One that overfills the card by itself would only come back."""
    placement, lefts = view.placement_of(occupant), view.left_bytes()
    if not occupant.may_be_on(number):
        return False
    if placement and len(placement.left_bytes) == len(lefts):
        return placement.left_bytes[number] - lefts[number] > noise_bytes((card,))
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
    if not is_filling_up(trusted, card.free_bytes, view.now, _leaving_seconds(view)):
        if earlier and pace > _STARTING_BYTES_PER_SECOND:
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


def return_owner(server: str, model: str) -> str:
    return f"return {server} {model}"


def _owe_a_return(view: MachineView, model: Occupant, row: Resident, is_away: bool) -> None:
    """Its hold has a size while it is away. `left_bytes` is what other programs left when it was loaded, or before."""
    owner, placement = return_owner(model.tenant, model.model), view.placement_of(model)
    seen_bytes = view.most_left_lately(LATELY_SECONDS) if is_away else sum(view.left_bytes())
    hold = Hold(
        kind=HoldKind.RETURN,
        since=view.now,
        until=max(row.expires_at, view.ledger.holds[owner].until if is_away and owner in view.ledger.holds else 0),
        size_bytes=model.most_bytes if is_away else 0,
        left_bytes=sum(placement.left_bytes) if placement else seen_bytes,
        place=model.tenant,
        model=model.model,
        context=0 if placement else row.context,
    )
    add_hold(view.ledger, owner, hold)


def _follow_returns(view: MachineView) -> None:
    """A model that is whole is owed nothing, and nor is one that somebody else has unloaded."""
    holds, listed = view.ledger.holds, set()
    for model in view.models():
        listed.add(owner := return_owner(model.tenant, model.model))
        row, hold = model.row, holds.get(owner)
        if not row or model.is_busy or row.expires_at <= view.now:
            continue
        missing_bytes, placement = row.size_bytes - row.vram_bytes, view.placement_of(model)
        # Nobody sends the filter a message for another client's model, so only the watcher can raise that.
        was_squeezed = not placement and not model.is_pinned and view.free_bytes < missing_bytes + GIB
        was_squeezed &= view.others_bytes > CALM_RANGE_BYTES
        if not missing_bytes:
            holds.pop(owner, None)
        elif hold and not hold.size_bytes and (placement.made_at <= hold.since if placement else hold.context):
            hold.until = row.expires_at
        elif hold or was_squeezed:
            _owe_a_return(view, model, row, is_away=False)
    # A model is not listed while a request loads it anew.
    at_rest = view.observation.listings.keys() - {hold.place for hold in holds_of(view.ledger, *OF_A_REQUEST).values()}
    for owner, hold in holds_of(view.ledger, HoldKind.RETURN).items():
        has_gone = owner not in listed and hold.place in at_rest
        if has_gone and (not hold.size_bytes or view.now - hold.since > _LONGEST_ABSENCE_SECONDS):
            del holds[owner]


def _due_back(view: MachineView) -> Hold | None:
    """Of the models whose memory has been free for the cool-down, the largest. The last used may only write titles."""
    ledger, since = view.ledger, view.now - view.valves.cooldown_seconds
    owed = [hold for hold in holds_of(ledger, HoldKind.RETURN).values() if hold.until > view.now + _LEAST_STAY_SECONDS]
    is_wanted_by_others = holds_of(ledger, HoldKind.GROWTH, *OF_A_PROGRAM, *OF_A_REQUEST)
    if not owed or is_wanted_by_others or ledger.handed_over_at > min(since, view.now - STEADY_SECONDS):
        return None
    paces = (growth_in(series, view.now).bytes_per_second for series in ledger.series.values())
    if any(pace > _STARTING_BYTES_PER_SECOND for pace in paces) or not (free_bytes := view.free_through(since)):
        return None
    # A load hides any growth, so the next one waits until that could be seen again. A waiting request has no hold.
    asked_at = (state.used_at for server in ledger.servers.values() for state in server.models.values())
    if max([0, *asked_at, *(model.used_at for model in view.models())]) > view.now - STEADY_SECONDS:
        return None
    if not (due := [hold for hold in owed if _is_due(view, hold, sum(free_bytes))]):
        return None
    # If it fails to come back, the next try is a cool-down later.
    ledger.handed_over_at = view.now
    sizes = {(model.tenant, model.model): model.row.size_bytes for model in view.models() if model.row}
    return max(due, key=lambda hold: hold.size_bytes or sizes.get((hold.place, hold.model), 0))


def _is_due(view: MachineView, hold: Hold, free_bytes: int) -> bool:
    given_back_bytes = sum(view.left_bytes()) - (view.free_bytes - free_bytes) - hold.left_bytes
    itself = next((each for each in view.models() if (each.tenant, each.model) == (hold.place, hold.model)), None)
    others = [model for model in view.models() if model.most_bytes and model != itself]
    if hold.place not in view.observation.listings:
        return False
    if itself:
        placement = view.placement_of(itself)
        has_made_do = placement is not None and bool(placement.made_under)
        return not (others or hold.size_bytes) and (has_made_do or given_back_bytes > CALM_RANGE_BYTES)
    # It must take nothing from a model that somebody has turned to since.
    if any(model.used_at > hold.since and not model.is_pinned for model in view.models()):
        return False
    has_its_room = given_back_bytes >= -WAVER_BYTES and free_bytes >= hold.size_bytes - DRIVER_CONTEXT_BYTES
    return has_its_room or (not others and free_bytes >= hold.size_bytes + GIB)


def options_to_return_with(view: ModelView, hold: Hold) -> RunnerOptions:
    placement = view.state.placement
    if hold.context or not placement:
        return {"num_ctx": hold.context} if hold.context and not view.observation.model.embeds else {}
    return placement.options | ({} if placement.ceiling is None else {"num_gpu": placement.ceiling})
