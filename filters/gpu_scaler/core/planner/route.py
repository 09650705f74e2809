"""Which server a request goes to. The first rule that applies decides.

1. A server that does not answer is left out, and so is one that is resting, unless all the others are too.
2. A task or an embedding goes where the model is loaded or on its way, if it is anywhere.
3. A chat goes to the first preferred server that holds the model as well as any other, and has done so for the
   cool-down, unless the queue there costs more than a load.
4. A chat that would have to queue goes to a spare server, once queues have cost this model's chats more than a load.
5. A chat stays on its conversation's server unless another would take a quarter less time.
6. The shortest expected wait wins. Of equal servers the first does, so that all workers choose the same.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu_scaler.core.errors import Failure, FailureKind, Speaker, Symptom
from gpu_scaler.core.planner.forecast import (
    Candidate,
    Choice,
    Forecast,
    RequestNeeds,
    forecast,
    pushes_out_a_model,
    share_in,
    usual_pace,
)
from gpu_scaler.core.state.ledger import Backoff, FleetState, Queueing, Ticket

_WORTH_MOVING = 0.75
_SAME_SHARE = 0.02
# By then, every worker has seen the request's lease on its server.
_TICKET_SECONDS = 15
_MAX_TICKETS = 256
_LEAST_REST_SECONDS = 2
# A failure this long after the last rest has ended starts the count afresh.
_FORGIVEN_SECONDS = 600
# After this long with no queue, a model's count of waiting starts afresh.
_QUEUE_FORGOTTEN_SECONDS = 120
# A wrong key, a model that was deleted, a full queue, and a proxy with nothing behind it.
_SERVERS_OWN_STATUSES = (401, 403, 404, 429, 502, 503, 504)


def choose_server(needs: RequestNeeds, candidates: Sequence[Candidate]) -> Choice | None:
    """None if no server answers."""
    answering = [candidate for candidate in candidates if candidate.summary.answers]
    usable = [candidate for candidate in answering if not candidate.is_resting] or answering
    if not usable:
        return None
    usual = usual_pace(needs, candidates)
    forecasts = [forecast(needs, candidate, usual) for candidate in usable]
    chosen, reason = _for_a_chat(needs, forecasts) if needs.is_chat else _for_a_small_job(forecasts)
    return Choice(chosen.candidate.key, reason, chosen.share, chosen.needs_load, chosen.queue_seconds)


def _soonest(forecasts: Sequence[Forecast]) -> Forecast:
    return min(forecasts, key=lambda each: each.seconds)


def _for_a_small_job(forecasts: Sequence[Forecast]) -> tuple[Forecast, str]:
    if ready := [each for each in forecasts if not each.needs_load or each.candidate.is_on_its_way]:
        return _soonest(ready), "it costs no load"
    return _soonest(forecasts), "it should answer soonest"


def _for_a_chat(needs: RequestNeeds, forecasts: Sequence[Forecast]) -> tuple[Forecast, str]:
    home = next((each for each in forecasts if each.candidate.key == needs.home), None)
    if preferred := _first_preferred(needs, forecasts, home):
        return preferred, "it is preferred"
    soonest = _soonest(forecasts)
    chosen = home if home and soonest.seconds >= home.seconds * _WORTH_MOVING else soonest
    if spare := [each for each in forecasts if _is_worth_spreading(needs, chosen, each)]:
        return _soonest(spare), "its queue is shorter"
    return chosen, "the conversation is there" if chosen is home else _why_not_at_home(needs, chosen, home)


def _first_preferred(needs: RequestNeeds, forecasts: Sequence[Forecast], home: Forecast | None) -> Forecast | None:
    enough_share = max(each.share for each in forecasts) - _SAME_SHARE
    preferred = [each for each in forecasts if each.candidate.rank is not None]
    ready = [each for each in preferred if _is_ready(needs, each, enough_share, home)]
    return min(ready, key=lambda each: each.candidate.rank or 0, default=None)


def _is_worth_spreading(needs: RequestNeeds, chosen: Forecast, other: Forecast) -> bool:
    """A load is paid once, and a queue again and again."""
    is_spare = other.needs_load and not (other.candidate.queue or pushes_out_a_model(needs, other.candidate))
    would_be_sooner = other.seconds - other.load_seconds < chosen.seconds
    has_cost_a_load = needs.queued_seconds + chosen.queue_seconds > other.load_seconds
    return chosen.queue_seconds > 0 and not chosen.needs_load and is_spare and would_be_sooner and has_cost_a_load


def _is_ready(needs: RequestNeeds, preferred: Forecast, enough_share: float, home: Forecast | None) -> bool:
    """A lull in a game must not draw a conversation back."""
    lasting_bytes = preferred.candidate.summary.lasting_room_bytes
    draws_it_away = home is not None and home is not preferred and preferred.needs_load
    may_be_a_lull = lasting_bytes is not None and share_in(needs, lasting_bytes) < enough_share
    is_crowded = preferred.queue_seconds > preferred.load_seconds
    return preferred.share >= enough_share and not is_crowded and not (draws_it_away and may_be_a_lull)


def _why_not_at_home(needs: RequestNeeds, chosen: Forecast, home: Forecast | None) -> str:
    if needs.home and not home:
        return "the other server is not available"
    if home and chosen.share > home.share + _SAME_SHARE:
        return "more of the model fits on its GPU"
    if home and chosen.queue_seconds < home.queue_seconds:
        return "its queue is shorter"
    return "it should answer soonest" if chosen.needs_load else "the model is loaded there"


def _forget_what_is_over(fleet: FleetState, request: str, now: float) -> None:
    tickets = [(owner, ticket) for owner, ticket in fleet.tickets.items() if owner != request]
    fleet.tickets = {owner: t for owner, t in tickets[-_MAX_TICKETS:] if abs(now - t.taken_at) < _TICKET_SECONDS}
    fleet.rests = {key: r for key, r in fleet.rests.items() if abs(now - r.since) < r.seconds + _FORGIVEN_SECONDS}
    fleet.queueing = {name: q for name, q in fleet.queueing.items() if abs(now - q.last_at) < _QUEUE_FORGOTTEN_SECONDS}


def model_on(server: str, model: str) -> str:
    """What a rest is kept under if it is for one model. One for a whole server is kept under that server's key."""
    return f"{server} {model}"


def is_resting(rest: Backoff | None, candidate: Candidate, now: float) -> bool:
    """Until its time is up and it has been seen to answer since."""
    return rest is not None and (rest.holds_back(now) or candidate.summary.seen_at < rest.since)


def _note_traffic(candidate: Candidate, tickets: Mapping[str, Ticket]) -> None:
    requests = candidate.summary.requests
    candidate.queue, candidate.is_on_its_way = len(requests), candidate.model in candidate.summary.loading
    for owner, ticket in tickets.items():
        if ticket.is_chat and owner not in requests:
            candidate.queue += 1
        elif not ticket.is_chat and owner in requests:
            candidate.queue -= 1
        candidate.is_on_its_way |= ticket.model == candidate.model


def book(
    fleet: FleetState, request: str, is_chat: bool, needs: RequestNeeds, candidates: Sequence[Candidate], now: float
) -> Choice | None:
    """Chooses and leaves a ticket in one update, so that requests that come together know of each other."""
    _forget_what_is_over(fleet, request, now)
    by_server: dict[str, dict[str, Ticket]] = {}
    for owner, ticket in fleet.tickets.items():
        by_server.setdefault(ticket.server, {})[owner] = ticket
    for candidate in candidates:
        _note_traffic(candidate, by_server.get(candidate.key, {}))
        rests = (fleet.rests.get(what) for what in (candidate.key, model_on(candidate.key, candidate.model)))
        candidate.is_resting |= any(is_resting(each, candidate, now) for each in rests)
    queueing = fleet.queueing.get(needs.model)
    if choice := choose_server(replace(needs, queued_seconds=queueing.seconds if queueing else 0), candidates):
        model = next(candidate.model for candidate in candidates if candidate.key == choice.key)
        fleet.tickets[request] = Ticket(server=choice.key, model=model, is_chat=is_chat, taken_at=now)
    return choice


def note_queueing(fleet: FleetState, model: str, choice: Choice, now: float) -> None:
    """For a chat's final choice."""
    earlier = fleet.queueing.pop(model, None)
    if not choice.needs_load:
        seconds = choice.queue_seconds + (earlier.seconds if earlier else 0)
        last_at = earlier.last_at if earlier and not choice.queue_seconds else now
        fleet.queueing[model] = Queueing(seconds=round(seconds, 3), last_at=last_at)


def hand_in(fleet: FleetState, request: str) -> None:
    fleet.tickets.pop(request, None)


def rest(fleet: FleetState, what: str, seconds: float, now: float) -> None:
    fleet.rests.setdefault(what, Backoff()).strike(now, max(_LEAST_REST_SECONDS, seconds))


def is_the_servers_fault(failure: Failure, is_loaded: bool, is_last_resort: bool) -> bool:
    """A connection that broke while the server still answers says nothing against it, until it keeps breaking."""
    if failure.status in _SERVERS_OWN_STATUSES:
        return True
    if failure.prompt_too_long or failure.model_looped or failure.speaker is Speaker.MODEL:
        return False
    if failure.in_transit:
        return is_last_resort
    could_not_load = not is_loaded and failure.status >= 500
    return failure.kind is not FailureKind.UNRELATED or could_not_load or failure.symptom is Symptom.UNSUITABLE_DRIVER


def can_be_cured_in_place(failure: Failure) -> bool:
    return failure.may_be_gpu_memory and failure.status not in _SERVERS_OWN_STATUSES


def is_better_elsewhere(share_here: float | None, crashed_share: float, share_there: float) -> bool:
    """After a crash. With no reading, staying means a step down from the share that crashed."""
    return share_there >= crashed_share if share_here is None else share_there > share_here
