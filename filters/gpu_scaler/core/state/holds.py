"""Making, renewing and ending holds. Whatever is promised on a machine's cards is one of these."""

from collections.abc import Collection, Mapping

from gpu_scaler.core.settings.typed_values import duration_in_words
from gpu_scaler.core.state.ledger import Hold, HoldKind, Ledger, ModelState

# Most holds are renewed for as long as their owner runs, so that one whose worker died is soon forgotten.
LEASE_SECONDS = 30
MOST_HOLDS_OF_A_KIND = 256
LOADING = (HoldKind.PREPARE, HoldKind.LOAD)
OF_A_REQUEST = (HoldKind.USE, *LOADING)
OF_A_PROGRAM = (HoldKind.ORDER, HoldKind.JOB)
# The owner of an admin's release. It alone has an end that is known, since other orders are renewed.
BY_HAND = "release"
# What memory is set aside for under a release.
AN_ADMIN = "an admin"
_MOST_LAPSED = 16
# The workers' clocks may differ by this much.
_CLOCK_SLACK_SECONDS = 2
# A lag that has not been seen again for this long was a clock that had been set back.
_LAG_KEPT_SECONDS = 600


def hold_reason(purpose: str) -> str:
    return f"GPU memory is set aside for {purpose}"


def why_and_until_when(holds: Mapping[str, Hold], now: float) -> tuple[str, str]:
    """For a refusal. Only an admin's release has an end that is known."""
    if release := holds.get(BY_HAND):
        return hold_reason(release.purpose), f"in {duration_in_words(release.until - now)}"
    return hold_reason(next(iter(holds.values())).purpose), "after that"


def holds_of(ledger: Ledger, *kinds: HoldKind) -> dict[str, Hold]:
    return {owner: hold for owner, hold in ledger.holds.items() if hold.kind in kinds}


def add_hold(ledger: Ledger, owner: str, hold: Hold) -> None:
    """It replaces the owner's earlier one. Each kind has a bound of its own, so no crowd of requests ends an order."""
    ledger.holds.pop(owner, None)
    for oldest in list(holds_of(ledger, hold.kind))[: 1 - MOST_HOLDS_OF_A_KIND]:
        del ledger.holds[oldest]
    ledger.holds[owner] = hold


def renew(ledger: Ledger, owner: str, now: float) -> None:
    if hold := ledger.holds.get(owner):
        hold.until = now + LEASE_SECONDS


def end_hold(ledger: Ledger, owner: str, now: float) -> None:
    ledger.lapsed.pop(owner, None)
    if not (hold := ledger.holds.pop(owner, None)):
        return
    if hold.kind in OF_A_PROGRAM:
        ledger.handed_over_at = ledger.vacated_at = now
    elif (server := ledger.servers.get(hold.place)) and (state := server.models.get(hold.model)):
        state.used_at = now


def end_loads(ledger: Ledger, server: str, model: str) -> None:
    """The requests that were loading this model go on using it."""
    for hold in holds_of(ledger, *LOADING).values():
        if (hold.place, hold.model) == (server, model):
            hold.kind, hold.size_bytes = HoldKind.USE, 0


def expire(ledger: Ledger, now: float) -> None:
    over = {owner: hold.left_bytes for owner, hold in holds_of(ledger, HoldKind.ORDER).items() if hold.until <= now}
    ledger.lapsed = dict(list((ledger.lapsed | over).items())[-_MOST_LAPSED:])
    ledger.vacated_at = max([ledger.vacated_at, *(ledger.holds[owner].until for owner in over)])
    ledger.holds = {owner: hold for owner, hold in ledger.holds.items() if hold.until > now}


def unmet_bytes(holds: Collection[Hold], left_bytes: int | None) -> int:
    """The part of these holds that has still to be taken. With no reading, `left_bytes` is None, and that is all."""
    wanted_bytes = sum(hold.size_bytes for hold in holds)
    if left_bytes is None:
        return wanted_bytes
    measured_bytes = sum(min(hold.taken_bytes, hold.size_bytes) for hold in holds)
    return max(0, wanted_bytes - measured_bytes - max([0, *(hold.left_bytes - left_bytes for hold in holds)]))


def put_down_to_a_game(ledger: Ledger, size_bytes: int) -> None:
    """What a game is measured to have taken is not what any other hold's owner has."""
    for hold in ledger.holds.values():
        if hold.left_bytes:
            hold.left_bytes = max(0, hold.left_bytes - size_bytes)


def _earlier(at: float | None, seconds: float) -> float | None:
    return None if at is None else at - seconds


def _move_model_back(state: ModelState, seconds: float) -> None:
    state.used_at, state.blind_since = state.used_at - seconds, _earlier(state.blind_since, seconds)
    state.in_demand_since -= seconds
    state.context_used_at -= seconds
    if state.slow_reply:
        state.slow_reply.until -= seconds
    for demand in state.demands.values():
        demand.seen_at -= seconds
    if placement := state.placement:
        placement.made_at -= seconds
        placement.settled_at = _earlier(placement.settled_at, seconds)


def _is_a_known_lag(ledger: Ledger, seconds: float, now: float) -> bool:
    is_recent = abs(now - ledger.clock_lagged_at) < _LAG_KEPT_SECONDS
    is_known = is_recent and seconds <= ledger.clock_lag_seconds + _CLOCK_SLACK_SECONDS
    ledger.clock_lag_seconds, ledger.clock_lagged_at = ledger.clock_lag_seconds if is_known else seconds, now
    return is_known


def follow_the_clock(ledger: Ledger, now: float) -> None:
    """If the clock was set back, all stored times move back together, so that no wait becomes longer.

    A worker whose clock is behind another's finds the same lag again and again, and must not move them each time.
    """
    models = [state for server in ledger.servers.values() for state in server.models.values()]
    past = [
        *(state.used_at for state in models),
        *(hold.since for hold in ledger.holds.values()),
        *(points[-1][0] for points in ledger.series.values()),
    ]
    if (seconds := max(past, default=0) - now + _CLOCK_SLACK_SECONDS) <= 2 * _CLOCK_SLACK_SECONDS:
        return
    if _is_a_known_lag(ledger, seconds, now):
        return
    ledger.handed_over_at -= seconds
    ledger.sent_away_at -= seconds
    ledger.vacated_at -= seconds
    ledger.series = {card: [(at - seconds, left) for at, left in points] for card, points in ledger.series.items()}
    for hold in ledger.holds.values():
        hold.since, hold.until = hold.since - seconds, hold.until - seconds
        if hold.kind not in (HoldKind.ORDER, HoldKind.RETURN):
            hold.until = min(hold.until, now + LEASE_SECONDS)
    for server in ledger.servers.values():
        server.unloaded_at -= seconds
        server.listed_at -= seconds
        server.no_stay_until -= seconds
        for note in (*server.notes, *server.option_changes, *server.cuts):
            note.at -= seconds
        for weighing in server.weighings.values():
            weighing.at -= seconds
    for state in models:
        _move_model_back(state, seconds)
