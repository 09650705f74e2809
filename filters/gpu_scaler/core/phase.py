"""Where a model stands. The phase is not stored: it follows from the stored fields and /api/ps."""

from enum import Enum, auto

from gpu_scaler.core.model import Resident
from gpu_scaler.core.state import Placement, ServerState

# /api/ps may waver by this share of a figure for one and the same load.
_SIZE_SLACK_DIVISOR = 200


class Phase(Enum):
    ABSENT = auto()
    # Another request is unloading the model or probing for its new placement.
    PREPARING = auto()
    # Another request has been sent under a new placement, and has not had its first token.
    LOADING = auto()
    SERVING = auto()
    # Every retry failed. The next request starts afresh.
    BROKEN = auto()


def phase_of(server: ServerState, key: str, resident: Resident | None, asker: str) -> Phase:
    """As the request `asker` finds it, which has nothing to wait for in what it is doing itself."""
    state = server.models[key]
    placement, others = state.placement, state.leases.keys() - {asker}
    if not placement:
        return Phase.SERVING if resident else Phase.ABSENT
    if placement.prepared_by in others:
        return Phase.PREPARING
    if placement.broken:
        # After a crash, /api/ps still lists the dead model.
        was_loaded_since = resident and resident.vram_bytes != placement.reported_vram_bytes
        return Phase.SERVING if was_loaded_since else Phase.BROKEN
    loaders = others & server.claims.keys() if placement.is_claimed else others
    if placement.settled_at is None and loaders:
        return Phase.LOADING
    return Phase.SERVING if resident else Phase.ABSENT


def is_same_load(placement: Placement | None, resident: Resident | None) -> bool:
    """Whether what Ollama lists is what the placement was measured as."""
    if not placement or not resident or placement.settled_at is None or placement.broken:
        return False
    same_size = abs(resident.vram_bytes - placement.reported_vram_bytes) <= resident.vram_bytes // _SIZE_SLACK_DIVISOR
    return same_size and resident.context in (0, placement.context)
