"""Giving the card to other programs, and taking it back."""

from dataclasses import dataclass

from gpu_scaler.domain.effects import Evict, Wait
from gpu_scaler.domain.events import GeneratorFreed, Returned, RoomWanted, Watched
from gpu_scaler.domain.observation import Observation
from gpu_scaler.domain.outcome import Outcome
from gpu_scaler.domain.records import Leads, Noted, SentAway
from gpu_scaler.domain.state import Leader, ModelState, ServerState
from gpu_scaler.domain.valves import AdminValves
from gpu_scaler.policy.facts import Neighbour
from gpu_scaler.policy.growth import is_filling_up
from gpu_scaler.policy.making_do import claim_reason
from gpu_scaler.policy.other_programs import WAVER_BYTES
from gpu_scaler.transitions.claims import purpose_of, unmet_bytes
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.neighbours import as_neighbour, state_of
from gpu_scaler.transitions.steadiness import note_reading
from vram_estimator.units import GIB

IMAGE = "an image"
LEAD_SECONDS = 12
# A model with less than this left of its stay is not worth loading again.
_LEAST_STAY_SECONDS = 10


@dataclass(frozen=True)
class Cards:
    """A server's state and one look at it, with no model in mind."""

    server: ServerState
    observation: Observation
    valves: AdminValves
    now: float

    @property
    def holders(self) -> list[Neighbour]:
        rows = (row for row in self.observation.residents if row.vram_bytes)
        return [as_neighbour(self.server, self.observation, self.valves, self.now, row) for row in rows]

    @property
    def is_loading(self) -> bool:
        return any(claim.model and claim.size_bytes for claim in self.server.claims.values())

    @property
    def short_for(self) -> str:
        """What the claims are for, if less is free than they have still to take."""
        claims = [claim for claim in self.server.claims.values() if claim.purpose]
        free_bytes = sum(card.free_bytes for card in self.observation.reading or ())
        return purpose_of(claims, self.observation) if unmet_bytes(claims, self.observation) > free_bytes else ""


def _send_away(cards: Cards, event: RoomWanted | Watched, why: str, moves_pins: bool = False) -> Outcome | None:
    """The least recently used of the idle models, if there is one."""
    idle = [model for model in cards.holders if not model.busy and (moves_pins or not model.pinned)]
    if not idle or not cards.valves.unload_idle_models:
        return None
    name = min(idle, key=lambda model: (model.pinned, model.used_at)).name
    if cards.valves.observe_only:
        return Outcome(records=(SentAway(name, why, only_observed=True),))
    row = next(row for row in cards.observation.residents if row.name == name)
    state_of(cards.server, row).sent_away_until, cards.server.handed_over_at = row.expires_at, cards.now
    # What the keeper saw before is no longer true once the model has gone.
    then = Watched(event.request) if isinstance(event, Watched) else event
    return Outcome((Evict(name, then=then),), (SentAway(name, why),))


def on_room_wanted(cards: Cards, event: RoomWanted) -> Outcome:
    may_wait = cards.valves.unload_idle_models and cards.now < event.patient_until
    if cards.is_loading and may_wait:
        return Outcome((Wait(then=event),))
    if not (purpose := cards.short_for):
        return Outcome()
    if outcome := _send_away(cards, event, claim_reason(purpose), event.moves_pins):
        return outcome
    will_leave_later = any(model.busy and (event.moves_pins or not model.pinned) for model in cards.holders)
    return Outcome((Wait(then=event),)) if will_leave_later and may_wait else Outcome()


def on_watched(cards: Cards, event: Watched) -> Outcome:
    if not _takes_the_lead(cards.server, event.request.id, cards.now):
        return Outcome()
    note_reading(cards.server, cards.observation.reading, cards.now)
    why = claim_reason(cards.short_for) if cards.short_for else ""
    if not why and _is_another_program_growing(cards, event):
        why = "Another program is filling the GPU"
    outcome = (_send_away(cards, event, why) if why else None) or Outcome()
    away = [state for state in cards.server.models.values() if _is_away(cards, state)]
    due = tuple(state.names[-1] for state in away if _may_return(cards, state))
    return Outcome(outcome.effects, (*outcome.records, Leads(due[:1])))


def has_work_ahead(server: ServerState, now: float) -> bool:
    """Whether a keeper has to stay awake although no model is on the GPU."""
    return any(state.leases or state.sent_away_until > now for state in server.models.values())


def _takes_the_lead(server: ServerState, name: str, now: float) -> bool:
    leader = server.keeper
    if leader and leader.name != name and leader.until > now:
        return False
    if not leader or leader.name != name or leader.until - now < LEAD_SECONDS * 2 / 3:
        server.keeper = Leader(name=name, until=now + LEAD_SECONDS)
    return True


def _is_another_program_growing(cards: Cards, event: Watched) -> bool:
    """What a load or an image takes is no news, since there was known to be room for it."""
    server = cards.server
    if cards.is_loading or any(claim.purpose == IMAGE for claim in server.claims.values()):
        return False
    placed_at = (state.placement.settled_at or 0 for state in server.models.values() if state.placement)
    since = max(server.handed_over_at, *placed_at, 0)
    return is_filling_up([sample for sample in event.free_lately if sample[0] > since])


def _is_away(cards: Cards, state: ModelState) -> bool:
    is_listed = any(cards.observation.row_of(name) for name in state.names)
    return bool(state.names) and not is_listed and state.sent_away_until - cards.now > _LEAST_STAY_SECONDS


def _may_return(cards: Cards, state: ModelState) -> bool:
    """Once the room that it had has been free for the cool-down, and no other model has taken its place."""
    server, reading, placement = cards.server, cards.observation.reading, state.placement
    since = cards.now - cards.valves.cooldown_seconds
    if not (reading and placement) or server.claims or server.handed_over_at > since:
        return False
    if cards.observation.history.unbroken_since > since:
        return False
    fullest, _ = cards.observation.history.extremes_since(since, reading)
    need_bytes = sum(placement.room_bytes) - WAVER_BYTES
    if not placement.is_partial and not cards.holders:
        need_bytes = min(need_bytes, sum(placement.held_bytes) + GIB)
    return sum(card.free_bytes for card in fullest) >= max(need_bytes, sum(placement.held_bytes))


def on_returned(view: ModelView, event: Returned) -> Outcome:
    if placement := view.state.placement:
        placement.usual_keep_seconds = event.usual_keep_seconds
    return Outcome(records=(Noted("GPU memory is free again: the model was loaded for the next message"),))


def on_generator_freed(view: ModelView, _: GeneratorFreed) -> Outcome:
    """If the generator is what held the model down, there is no cool-down to wait for."""
    if placement := view.state.placement:
        placement.is_makeshift = True
    return Outcome(records=(Noted("The idle image generator gave its memory back"),))


def note_image_need(server: ServerState, need_bytes: int) -> None:
    """One large image does not set the claim for ever."""
    server.image_bytes = max(need_bytes, server.image_bytes * 19 // 20)
