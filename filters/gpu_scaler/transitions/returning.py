"""Which model that was sent away for another program is to come back, before anybody asks for it."""

from gpu_scaler.core.events import Returned
from gpu_scaler.core.model import Resident
from gpu_scaler.core.outcome import Outcome
from gpu_scaler.core.phase import is_same_load
from gpu_scaler.core.records import Noted
from gpu_scaler.core.state import ModelState, Placement
from gpu_scaler.policy.other_programs import CALM_RANGE_BYTES, WAVER_BYTES
from gpu_scaler.transitions.cards import Cards
from gpu_scaler.transitions.model_view import ModelView
from vram_estimator.units import GIB

# A model with less than this left of its stay is not worth loading again.
_LEAST_STAY_SECONDS = 10


def due_back(cards: Cards) -> str:
    """The name of the one that was used last. Empty if there is none."""
    away = [state for state in cards.server.models.values() if state.sent_away_at and state.names]
    for state in away:
        if row := cards.observation.row_of(state.names[-1]):
            # A chat has loaded it into what was left, and so has prolonged its stay.
            state.sent_away_until = row.expires_at
    free_bytes = _free_through_the_cool_down(cards) if away else None
    due = [state for state in away if free_bytes is not None and _is_due(cards, state, free_bytes)]
    return max(due, key=lambda state: state.used_at).names[-1] if due else ""


def _free_through_the_cool_down(cards: Cards) -> int | None:
    server, observation, since = cards.server, cards.observation, cards.now - cards.valves.cooldown_seconds
    is_wanted_by_others = server.claims or server.growing_until > cards.now or server.handed_over_at > since
    if is_wanted_by_others or not observation.reading or observation.history.unbroken_since > since:
        return None
    fullest, _ = observation.history.extremes_since(since, observation.reading)
    return sum(card.free_bytes for card in fullest)


def _is_due(cards: Cards, state: ModelState, free_bytes: int) -> bool:
    placement = state.placement
    if not placement or state.leases or state.sent_away_until - cards.now < _LEAST_STAY_SECONDS:
        return False
    if row := cards.observation.row_of(state.names[-1]):
        return _would_gain(cards, placement, row, free_bytes)
    # A later load was ended by somebody else.
    was_sent_away_last = state.sent_away_at >= (placement.settled_at or 0)
    return was_sent_away_last and free_bytes >= _room_to_return_to(cards, placement)


def _would_gain(cards: Cards, placement: Placement, row: Resident, free_bytes: int) -> bool:
    is_alone = all(holder.name == row.name for holder in cards.holders)
    freed_bytes = free_bytes + sum(placement.held_bytes) - sum(placement.room_bytes)
    return is_alone and is_same_load(placement, row) and (placement.is_makeshift or freed_bytes > CALM_RANGE_BYTES)


def _room_to_return_to(cards: Cards, placement: Placement) -> int:
    """The room that it had, so that it pushes out no other model. A whole model that is alone may do with less."""
    held_bytes, had_bytes = sum(placement.held_bytes), sum(placement.room_bytes) - WAVER_BYTES
    is_whole_and_alone = not placement.is_partial and not cards.holders
    return max(held_bytes, min(had_bytes, held_bytes + GIB) if is_whole_and_alone else had_bytes)


def on_returned(view: ModelView, event: Returned) -> Outcome:
    if placement := view.state.placement:
        placement.usual_keep_seconds = event.usual_keep_seconds
    return Outcome(records=(Noted("GPU memory is free again: the model was loaded for the next message"),))
