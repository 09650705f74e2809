"""What one look at a server, and its stored state, promise the next request."""

from collections.abc import Iterator
from dataclasses import replace

from gpu_scaler.core.decision import Action
from gpu_scaler.core.forecast import LoadedCopy, RequestNeeds, ServerSummary
from gpu_scaler.core.model import Resident
from gpu_scaler.core.phase import is_same_load
from gpu_scaler.core.state import ModelState, Pace, ServerState
from gpu_scaler.policy.decide import decide
from gpu_scaler.policy.with_sensor import under_pressure
from gpu_scaler.transitions.cards import Cards
from gpu_scaler.transitions.claims import left_by_other_programs
from gpu_scaler.transitions.gathering import gather_facts
from gpu_scaler.transitions.leases import expire
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.neighbours import as_neighbour, placement_of
from gpu_scaler.transitions.wanted_options import wanted_options

# With no reading, what a load got is believed for this many cool-downs, or longer if none has ever got more.
_BELIEVED_COOLDOWNS, _NEVER_BETTER_SECONDS = 8, 6 * 3600


def summary_of(cards: Cards) -> ServerSummary:
    """It changes the state, so give it a copy."""
    server, observation = cards.server, cards.observation
    expire(server, cards.now)
    copies = [(row, _copy_of(cards, row)) for row in observation.residents]
    return ServerSummary(
        seen_at=observation.at,
        loaded={name: copy for row, copy in copies for name in row.names},
        loading=_names_loading(server),
        requests=frozenset(request for state in server.models.values() for request in state.leases),
        room_bytes=_room_for_a_model(cards, sum(copy.pinned_bytes for _, copy in copies)),
        in_use_bytes=sum(copy.in_use_bytes for _, copy in copies),
        stated_bytes=observation.vram_bytes,
        earlier_shares={} if observation.reading else dict(_earlier_shares(cards)),
        paces=dict(_paces(cards)),
    )


def _names_loading(server: ServerState) -> frozenset[str]:
    loading = (server.models[claim.model] for claim in server.claims.values() if claim.model in server.models)
    return frozenset(name for state in loading for name in state.names)


def _copy_of(cards: Cards, row: Resident) -> LoadedCopy:
    model = as_neighbour(cards.server, cards.observation, cards.valves, cards.now, row)
    is_in_use = model.busy or model.used_at > cards.now - cards.valves.conversation_idle_seconds
    placement = placement_of(cards.server, row)
    return LoadedCopy(
        share=placement.share if placement and placement.is_sized else min(1, row.vram_bytes / max(1, row.size_bytes)),
        context=row.context,
        pinned_bytes=model.most_bytes if model.pinned else 0,
        in_use_bytes=model.most_bytes if is_in_use and not model.pinned else 0,
        is_squeezed=bool(cards.short_for and row.vram_bytes),
    )


def _room_for_a_model(cards: Cards, pinned_bytes: int) -> int | None:
    claims, promised_bytes = cards.server.claims.values(), cards.promised_bytes
    if not cards.observation.reading:
        return 0 if promised_bytes else None
    if cards.server.growing_until > cards.now:
        return 0
    # A model that is loading is not listed yet, and must not be taken for another program.
    left_bytes = max([left_by_other_programs(cards.observation), *(each.room_bytes for each in claims if each.model)])
    return max(0, left_bytes - pinned_bytes - promised_bytes)


def _paces(cards: Cards) -> Iterator[tuple[str, Pace]]:
    return ((name, state.pace) for state in cards.server.models.values() if state.pace for name in state.names)


def _earlier_shares(cards: Cards) -> Iterator[tuple[str, float]]:
    for state in cards.server.models.values():
        if state.placement and state.placement.settled_at and _is_still_believed(cards, state):
            yield from ((name, state.placement.share) for name in state.names)


def _is_still_believed(cards: Cards, state: ModelState) -> bool:
    placement = state.placement
    has_done_better = placement is not None and state.most_layers > placement.layers
    seconds = _BELIEVED_COOLDOWNS * cards.valves.cooldown_seconds if has_done_better else _NEVER_BETTER_SECONDS
    return cards.now - state.used_at < seconds


def for_this_request(
    view: ModelView, summary: ServerSummary, needs: RequestNeeds
) -> tuple[ServerSummary, RequestNeeds]:
    """Adds what only a look on behalf of the request shows: what the model takes, and whether it can stay as it is."""
    running = view.state.placement if is_same_load(view.state.placement, view.resident) else None
    options, ceiling = wanted_options(view, running)
    facts = gather_facts(view, options, running, ceiling)
    if sizing := facts.sizing:
        layers = sizing.total_layers if ceiling is None else min(ceiling, sizing.total_layers)
        needs = replace(
            needs,
            need_bytes=sizing.pricing.estimate(layers).gpu_bytes,
            reserve_bytes=sizing.scheduler.reserve_bytes,
            context=sizing.context if "num_ctx" in options else 0,
        )
    if running and facts.memory and under_pressure(facts, running, facts.memory):
        decision = decide(facts)
        is_lowered = decision.action is not Action.EVICT and decision.layers < running.layers
        lowered_share = decision.layers / running.total_layers if is_lowered else None
        squeezed = replace(summary.loaded[view.request.model], is_squeezed=True, lowered_share=lowered_share)
        summary = replace(summary, loaded={**summary.loaded, view.request.model: squeezed})
    return summary, needs
