"""The models that Ollama lists, with what the state knows of them."""

from gpu_scaler.core.model import Resident
from gpu_scaler.core.observation import Observation
from gpu_scaler.core.phase import is_same_load
from gpu_scaler.core.sizing import DRIVER_CONTEXT_BYTES
from gpu_scaler.core.state import ModelState, Placement, ServerState
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.policy.facts import Neighbour

_CLOCK_SLACK_SECONDS = 5
_USUAL_KEEP_ALIVE_SECONDS = 300


def state_of(server: ServerState, row: Resident) -> ModelState:
    """One that is stored nowhere, for a model that only other clients have used."""
    return next((state for state in server.models.values() if row.names & set(state.names)), ModelState())


def placement_of(server: ServerState, row: Resident) -> Placement | None:
    """None if the load that Ollama lists is not the one that the state knows."""
    placement = state_of(server, row).placement
    return placement if is_same_load(placement, row) else None


def as_neighbour(
    server: ServerState, observation: Observation, valves: AdminValves, now: float, row: Resident
) -> Neighbour:
    state, known = state_of(server, row), placement_of(server, row)
    least = sum(known.held_bytes) if known and known.held_bytes else row.vram_bytes * 2 // 3
    # Other clients use models too. Ollama's usual keep-alive dates their last request.
    used_by_others_at = row.expires_at - _USUAL_KEEP_ALIVE_SECONDS
    return Neighbour(
        name=row.name,
        least_bytes=least,
        most_bytes=max(least, row.vram_bytes + DRIVER_CONTEXT_BYTES) if row.vram_bytes else 0,
        pinned=not row.names.isdisjoint(valves.pins),
        busy=_is_busy(row, state, observation, now),
        used_at=max(state.used_at, used_by_others_at if used_by_others_at <= now else 0),
        is_partial=row.vram_bytes < row.size_bytes,
        size_bytes=row.size_bytes,
    )


def _is_busy(row: Resident, state: ModelState, observation: Observation, now: float) -> bool:
    # Only a request that is still running keeps a model past its time.
    overstays = row.name in observation.stayed or 0 < row.expires_at < now - _CLOCK_SLACK_SECONDS
    return overstays or any(until > now for until in state.leases.values())
