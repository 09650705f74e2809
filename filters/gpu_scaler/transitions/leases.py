"""Who is using a model: the requests under way, and the conversations that are active."""

from gpu_scaler.core.state import Demand, ModelState, Placement, ServerState
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.transitions.model_view import ModelView

# A lease or a claim is renewed for as long as its owner runs, so that one whose worker died is soon forgotten.
LEASE_SECONDS = 30
MAX_MODELS_PER_SERVER = 32
MAX_DEMANDS = 64
MAX_LEASES = 256
_MAX_NAMES = 16
_PAUSE_SECONDS = 2


def hidden_settings(valves: AdminValves) -> str:
    """The valves that a calibration corrects."""
    return f"{valves.flash_attention} {valves.kv_cache_type} {valves.parallel_slots}"


def check_in(view: ModelView) -> None:
    """Counts this request and its conversation as active."""
    _forget_what_is_void(view)
    server, state, request = view.server, view.state, view.request
    for other in server.models.values():
        other.names = [name for name in other.names if name != request.model]
    if view.now - state.used_at > _PAUSE_SECONDS and not state.leases:
        state.in_demand_since = view.now
    state.names, state.used_at = [*state.names[1 - _MAX_NAMES :], request.model], view.now
    state.blind_since = None if view.reading else state.blind_since or view.now
    others = [(owner, until) for owner, until in state.leases.items() if owner != request.id]
    state.leases = dict(others[1 - MAX_LEASES :]) | {request.id: view.now + LEASE_SECONDS}
    # A request that asks again has no load on its way.
    server.claims.pop(request.id, None)
    _note_demand(view)
    for key in sorted(server.models, key=lambda key: -server.models[key].used_at)[MAX_MODELS_PER_SERVER:]:
        del server.models[key]


def _forget_what_is_void(view: ModelView) -> None:
    digest = view.observation.model.digest
    if digest and view.state.digest != digest:
        view.state = view.server.models[view.key] = ModelState(digest=digest, leases=view.state.leases)
    if view.state.calibration and view.state.calibration.valves != hidden_settings(view.valves):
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


def hold_context(view: ModelView, placement: Placement) -> None:
    """The context must not shrink while this conversation is active."""
    if view.request.rung and (demand := view.state.demands.get(view.request.conversation)):
        demand.context = max(demand.context, placement.context)


def renew(server: ServerState, owner: str, now: float) -> None:
    for state in server.models.values():
        if owner in state.leases:
            state.leases[owner] = now + LEASE_SECONDS
    if claim := server.claims.get(owner):
        claim.expires_at = now + LEASE_SECONDS


def release(server: ServerState, owner: str, now: float) -> None:
    if (claim := server.claims.pop(owner, None)) and claim.purpose:
        server.handed_over_at = now
    for state in server.models.values():
        if state.leases.pop(owner, None):
            state.used_at = now
        if state.placement and state.placement.prepared_by == owner:
            state.placement.prepared_by = ""


def expire(server: ServerState, now: float) -> None:
    server.claims = {owner: claim for owner, claim in server.claims.items() if claim.expires_at > now}
    for state in server.models.values():
        state.leases = {owner: until for owner, until in state.leases.items() if until > now}
