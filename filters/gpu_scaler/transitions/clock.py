"""The clock can be set back. A stored time that then lies ahead would make every wait that much longer."""

from gpu_scaler.core.state import ModelState, Placement, ServerState
from gpu_scaler.transitions.leases import LEASE_SECONDS

# The workers' clocks may differ by this much.
_SLACK_SECONDS = 2


def _moved_back(at: float | None, seconds: float) -> float | None:
    return None if at is None else at - seconds


def _move_placement_back(placement: Placement, seconds: float) -> None:
    placement.made_at -= seconds
    placement.settled_at = _moved_back(placement.settled_at, seconds)
    placement.raise_due_since = _moved_back(placement.raise_due_since, seconds)


def _move_model_back(state: ModelState, seconds: float) -> None:
    state.used_at, state.blind_since = state.used_at - seconds, _moved_back(state.blind_since, seconds)
    state.in_demand_since -= seconds
    for demand in state.demands.values():
        demand.seen_at -= seconds
    if state.placement:
        _move_placement_back(state.placement, seconds)


def _latest_time(server: ServerState) -> float:
    settled = (state.placement.settled_at or 0 for state in server.models.values() if state.placement)
    return max(server.unloaded_at, *settled, *(state.used_at for state in server.models.values()), 0)


def follow_the_clock(server: ServerState, now: float) -> None:
    """Moves all stored times back together, so that the latest of them has only just passed."""
    seconds = _latest_time(server) - now + _SLACK_SECONDS
    if seconds <= 2 * _SLACK_SECONDS:
        return
    server.unloaded_at -= seconds
    server.handed_over_at -= seconds
    server.keeper, server.growing_until = None, 0
    for note in server.notes:
        note.at -= seconds
    for claim in server.claims.values():
        claim.expires_at = claim.expires_at - seconds if claim.purpose else min(claim.expires_at, now + LEASE_SECONDS)
    for state in server.models.values():
        state.leases = {owner: min(until, now + LEASE_SECONDS) for owner, until in state.leases.items()}
        _move_model_back(state, seconds)
