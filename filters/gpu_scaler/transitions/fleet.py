"""What the workers share in choosing servers: where requests have just been sent, and which servers are resting."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu_scaler.core.forecast import Candidate, Choice, RequestNeeds
from gpu_scaler.core.state import FleetState, Queueing, Rest, Ticket
from gpu_scaler.policy.routing import choose_server

# By then, every worker has seen the request's lease on its server.
_TICKET_SECONDS = 15
_MAX_TICKETS = 256
_LEAST_REST_SECONDS, _MOST_REST_DOUBLINGS = 2, 4
# A failure this long after the last rest has ended starts the count afresh.
_FORGIVEN_SECONDS = 600
# After this long with no queue, a model's count of waiting starts afresh.
_QUEUE_FORGOTTEN_SECONDS = 120


def _forget_what_is_over(fleet: FleetState, request: str, now: float) -> None:
    tickets = [(owner, ticket) for owner, ticket in fleet.tickets.items() if owner != request]
    fleet.tickets = {owner: t for owner, t in tickets[-_MAX_TICKETS:] if abs(now - t.taken_at) < _TICKET_SECONDS}
    fleet.rests = {key: r for key, r in fleet.rests.items() if abs(now - r.since) < r.seconds + _FORGIVEN_SECONDS}
    fleet.queueing = {name: q for name, q in fleet.queueing.items() if abs(now - q.last_at) < _QUEUE_FORGOTTEN_SECONDS}


def model_on(server: str, model: str) -> str:
    """What a rest is kept under if it is for one model. One for a whole server is kept under that server's key."""
    return f"{server} {model}"


def is_resting(rest: Rest | None, candidate: Candidate, now: float) -> bool:
    """Until its time is up and it has been seen to answer since."""
    return rest is not None and (abs(now - rest.since) < rest.seconds or candidate.summary.seen_at < rest.since)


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
        candidate.is_resting = any(is_resting(each, candidate, now) for each in rests)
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
    """Requests that fail together count once. A server that fails again after its rest rests twice as long."""
    earlier = fleet.rests.get(what)
    if earlier and abs(now - earlier.since) < earlier.seconds:
        return
    strikes = earlier.strikes + 1 if earlier else 1
    seconds = max(_LEAST_REST_SECONDS, seconds) * 2 ** min(strikes - 1, _MOST_REST_DOUBLINGS)
    fleet.rests[what] = Rest(since=now, seconds=seconds, strikes=strikes)
