"""Which server a request goes to: each is forecast, constraints strike some out, and the cheapest of the rest wins.

Of equal servers the first does, so that all workers choose the same.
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

# A chat leaves its server only for one that takes this share of the time or less.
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


def _spares_a_small_job_its_load(needs: RequestNeeds, forecasts: Sequence[Forecast]) -> list[Forecast]:
    return [each for each in forecasts if not needs.is_chat and (not each.needs_load or each.candidate.is_on_its_way)]


def _is_the_first_preferred(needs: RequestNeeds, forecasts: Sequence[Forecast]) -> list[Forecast]:
    """Of those that hold the model as well as any other."""
    enough_share, home = max(each.share for each in forecasts) - _SAME_SHARE, _home_among(needs, forecasts)
    preferred = [each for each in forecasts if needs.is_chat and each.candidate.rank is not None]
    ready = [each for each in preferred if _is_ready(needs, each, enough_share, home)]
    return sorted(ready, key=lambda each: each.candidate.rank or 0)[:1]


# Each gives the servers that meet it, and why one of them is chosen. One that no server meets is passed over.
_CONSTRAINTS = ((_spares_a_small_job_its_load, "it costs no load"), (_is_the_first_preferred, "it is preferred"))


def choose_server(needs: RequestNeeds, candidates: Sequence[Candidate]) -> Choice | None:
    """None if no server answers. One that is resting is left out, unless all the others are too."""
    answering = [candidate for candidate in candidates if candidate.summary.answers]
    if not (usable := [candidate for candidate in answering if not candidate.is_resting] or answering):
        return None
    usual, reason = usual_pace(needs, candidates), ""
    forecasts = [forecast(needs, candidate, usual) for candidate in usable]
    home = _home_among(needs, forecasts)
    for those_that_meet_it, why in _CONSTRAINTS:
        if possible := those_that_meet_it(needs, forecasts):
            forecasts, reason = possible, why
    queue_seconds = min((each.queue_seconds for each in forecasts if not each.needs_load), default=0)
    chosen = min(forecasts, key=lambda each: _seconds_of(needs, each, home, queue_seconds))
    reason = reason or _why_there(needs, chosen, home, queue_seconds)
    return Choice(chosen.candidate.key, reason, chosen.share, chosen.needs_load, chosen.queue_seconds)


def _home_among(needs: RequestNeeds, forecasts: Sequence[Forecast]) -> Forecast | None:
    return next((each for each in forecasts if needs.is_chat and each.candidate.key == needs.home), None)


def _seconds_of(needs: RequestNeeds, there: Forecast, home: Forecast | None, queue_seconds: float) -> float:
    """`queue_seconds` is the shortest queue where the model is loaded. It is paid each time, and a load once."""
    is_spare = there.needs_load and not (there.candidate.queue or pushes_out_a_model(needs, there.candidate))
    if needs.is_chat and is_spare and queue_seconds and needs.queued_seconds + queue_seconds > there.load_seconds:
        return there.seconds - there.load_seconds
    return there.seconds if there is home or not home else there.seconds / _WORTH_MOVING


def _is_ready(needs: RequestNeeds, preferred: Forecast, enough_share: float, home: Forecast | None) -> bool:
    """A lull in a game must not draw a conversation back."""
    lasting_bytes = preferred.candidate.summary.lasting_room_bytes
    draws_it_away = home is not None and home is not preferred and preferred.needs_load
    may_be_a_lull = lasting_bytes is not None and share_in(needs, lasting_bytes) < enough_share
    is_crowded = preferred.queue_seconds > preferred.load_seconds
    return preferred.share >= enough_share and not is_crowded and not (draws_it_away and may_be_a_lull)


def _why_there(needs: RequestNeeds, chosen: Forecast, home: Forecast | None, queue_seconds: float) -> str:
    if chosen is home:
        return "the conversation is there"
    if needs.is_chat and needs.home and not home:
        return "the other server is not available"
    if home and chosen.share > home.share + _SAME_SHARE:
        return "more of the model fits on its GPU"
    if chosen.queue_seconds < (home.queue_seconds if home else queue_seconds):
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
