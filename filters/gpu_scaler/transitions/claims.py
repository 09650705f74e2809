"""Memory that is promised and not yet taken. /api/ps lists a model only once it has loaded, so a load needs a claim."""

from collections.abc import Sequence

from gpu_scaler.core.events import Claimed
from gpu_scaler.core.observation import Observation
from gpu_scaler.core.sizing import DRIVER_CONTEXT_BYTES
from gpu_scaler.core.state import Claim, ServerState
from gpu_scaler.transitions.leases import LEASE_SECONDS, MAX_LEASES
from gpu_scaler.transitions.model_view import ModelView


def left_by_other_programs(observation: Observation, without: str = "") -> int:
    """What is free or held by listed models, but for `without`. Loading and unloading those does not change it."""
    if not observation.reading:
        return 0
    rows = (row for row in observation.residents if row.vram_bytes and without not in row.names)
    listed_bytes = sum(row.vram_bytes + DRIVER_CONTEXT_BYTES for row in rows)
    return sum(card.free_bytes for card in observation.reading) + listed_bytes


def is_loading(server: ServerState) -> bool:
    return any(claim.model and claim.size_bytes for claim in server.claims.values())


def _add_claim(server: ServerState, owner: str, claim: Claim) -> None:
    """Requests that wait for a load must not crowd out a game."""
    most_claims = MAX_LEASES if claim.purpose else MAX_LEASES // 2
    if owner in server.claims or len(server.claims) < most_claims:
        server.claims[owner] = claim


def claim_memory(server: ServerState, event: Claimed, observation: Observation, now: float) -> None:
    """Claiming again prolongs a claim, and what its owner has taken since the first time still counts."""
    earlier = server.claims.get(event.owner)
    claim = Claim(
        size_bytes=event.size_bytes,
        expires_at=now + (event.seconds or LEASE_SECONDS),
        room_bytes=earlier.room_bytes if earlier else left_by_other_programs(observation),
        purpose=event.purpose,
    )
    _add_claim(server, event.owner, claim)


def purpose_of(claims: Sequence[Claim], observation: Observation) -> str:
    """Of the claims that are not for a load, if they have still to be taken up."""
    outside = [claim for claim in claims if claim.purpose]
    return outside[0].purpose if unmet_bytes(outside, observation) else ""


def claim_load(view: ModelView, size_bytes: int, own_bytes: int = 0) -> None:
    """It replaces the claims for the model's earlier placement. `own_bytes` is what that one gives back."""
    end_load_claims(view)
    room_bytes = left_by_other_programs(view.observation, without=view.request.model) + own_bytes
    claim = Claim(size_bytes=size_bytes, expires_at=view.now + LEASE_SECONDS, model=view.key, room_bytes=room_bytes)
    _add_claim(view.server, view.request.id, claim)


def join_load(view: ModelView) -> None:
    """The load goes on for this request even if the one that began it is stopped."""
    if claim := next((claim for claim in view.server.claims.values() if claim.model == view.key), None):
        _add_claim(view.server, view.request.id, claim.model_copy(update={"expires_at": view.now + LEASE_SECONDS}))


def end_load_claims(view: ModelView) -> None:
    view.server.claims = {owner: claim for owner, claim in view.server.claims.items() if claim.model != view.key}


def claims_of_others(view: ModelView) -> list[Claim]:
    """One for each other model that is loading, and every claim that is not for a model."""
    listed = {name for row in view.observation.residents for name in row.names}
    arrived = {key for key, state in view.server.models.items() if not listed.isdisjoint([key, *state.names])}
    by_holder = {claim.model or owner: claim for owner, claim in view.server.claims.items() if claim.size_bytes}
    return [claim for claim in by_holder.values() if claim.model != view.key and claim.model not in arrived]


def unmet_bytes(claims: Sequence[Claim], observation: Observation) -> int:
    """The part of the claims that is still free on the cards."""
    left_bytes = left_by_other_programs(observation)
    taken_bytes = max([0, *(claim.room_bytes - left_bytes for claim in claims)])
    return max(0, sum(claim.size_bytes for claim in claims) - taken_bytes)
