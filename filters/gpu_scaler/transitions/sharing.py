"""Giving the card to other programs."""

from collections.abc import Mapping, Sequence

from gpu_scaler.core.effects import Evict, Wait
from gpu_scaler.core.events import GeneratorFreed, ImageDrawn, RoomWanted, Watched
from gpu_scaler.core.outcome import Outcome
from gpu_scaler.core.records import Leads, Noted, SentAway
from gpu_scaler.core.state import Leader, ServerState
from gpu_scaler.policy.facts import Neighbour
from gpu_scaler.policy.growth import STEADY_SECONDS, bytes_taken_per_second, is_filling_up, room_ahead_bytes
from gpu_scaler.policy.making_do import claim_reason
from gpu_scaler.transitions.cards import Cards
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.neighbours import state_of
from gpu_scaler.transitions.returning import due_back
from gpu_scaler.transitions.steadiness import note_reading
from vram_estimator.units import MIB

IMAGE = "an image"
# A generator that holds less has nothing loaded.
LEAST_CHECKPOINT_BYTES = 256 * MIB
LEAD_SECONDS = 12
# A program has finished starting once it has grown more slowly than this for this long.
_STARTING_BYTES_PER_SECOND, _GROWTH_PAUSE_SECONDS = 32 * MIB, 8


def _next_to_leave(idle: Sequence[Neighbour], short_bytes: int) -> Neighbour:
    """The least recently used of those that would make the room alone, or else the largest.

    With another model loaded, Ollama 0.30 and later unload nothing else for 5 s, so the first choice has to count.
    """
    models = [model for model in idle if not model.pinned] or idle
    enough = [model for model in models if model.least_bytes >= short_bytes]
    return min(enough, key=lambda model: model.used_at) if enough else max(models, key=lambda model: model.least_bytes)


def _send_away(
    cards: Cards, then: RoomWanted | Watched, why: str, models: Sequence[Neighbour], short_bytes: int
) -> Outcome | None:
    """One of those that are idle, if there is one."""
    idle = [model for model in models if not model.busy]
    if not idle or not cards.valves.unload_idle_models:
        return None
    name = _next_to_leave(idle, short_bytes).name
    if cards.valves.observe_only:
        return Outcome(records=(SentAway(name, why, only_observed=True),))
    row = next(row for row in cards.observation.residents if row.name == name)
    state = state_of(cards.server, row)
    state.sent_away_until, state.sent_away_at = row.expires_at, cards.now
    cards.server.handed_over_at = cards.now
    return Outcome((Evict(name, then=then),), (SentAway(name, why),))


def on_room_wanted(cards: Cards, event: RoomWanted) -> Outcome:
    may_wait = cards.valves.unload_idle_models and cards.now < event.patient_until
    if cards.is_loading and may_wait:
        return Outcome((Wait(then=event),))
    if not (purpose := cards.short_for):
        return Outcome()
    movable = [model for model in cards.holders if event.moves_pins or not model.pinned]
    if outcome := _send_away(cards, event, claim_reason(purpose), movable, cards.short_of_claims_bytes):
        return outcome
    will_leave_later = any(model.busy for model in movable)
    return Outcome((Wait(then=event),)) if will_leave_later and may_wait else Outcome()


def on_watched(cards: Cards, event: Watched) -> Outcome:
    if not _takes_the_lead(cards.server, event.request.id, cards.now):
        return Outcome()
    note_reading(cards.server, cards.observation.reading, cards.now)
    wanted_free, purpose = _cards_filling_up(cards, event), cards.short_for
    in_the_way = [
        model
        for model in cards.holders
        if not model.pinned and (purpose or any(cards.may_hold(model.name, card) for card in wanted_free))
    ]
    why = claim_reason(purpose) if purpose else "Another program is filling the GPU"
    # The samples are no longer true once a model has gone, but the program goes on growing.
    then = Watched(event.request, wanted_free=tuple(wanted_free.items()))
    short_bytes = max(cards.short_of_claims_bytes, _short_of(cards, wanted_free))
    outcome = _send_away(cards, then, why, in_the_way, short_bytes) or Outcome()
    return Outcome(outcome.effects, (*outcome.records, Leads(_name_to_bring_back(cards, event))))


def _short_of(cards: Cards, wanted_free: Mapping[int, int]) -> int:
    reading = enumerate(cards.observation.reading or ())
    return sum(wanted_free[number] - card.free_bytes for number, card in reading if number in wanted_free)


def _cards_filling_up(cards: Cards, event: Watched) -> dict[int, int]:
    """By a card's place in the reading, the bytes that have to be free on it."""
    free_bytes = {number: card.free_bytes for number, card in enumerate(cards.observation.reading or ())}
    still_short = {card: wanted for card, wanted in event.wanted_free if free_bytes.get(card, wanted) < wanted}
    return still_short | {
        card: room_ahead_bytes(bytes_taken_per_second(samples))
        for card, samples in enumerate(event.free_lately)
        if _note_growth(cards, card, samples)
    }


def _name_to_bring_back(cards: Cards, event: Watched) -> str:
    may_be_starting = any(bytes_taken_per_second(each) > _STARTING_BYTES_PER_SECOND for each in event.free_lately)
    is_too_soon_to_tell = cards.now - _last_moved_a_model_at(cards.server) < STEADY_SECONDS
    if may_be_starting or is_too_soon_to_tell or not (name := due_back(cards)):
        return ""
    # If it fails to come back, the next try is a cool-down later.
    cards.server.handed_over_at = cards.now
    return name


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


def _last_moved_a_model_at(server: ServerState) -> float:
    placed_at = (state.placement.settled_at or 0 for state in server.models.values() if state.placement)
    return max([server.handed_over_at, *placed_at])


def _may_be_wanted(cards: Cards, card: int) -> bool:
    """A game on a card of its own holds up no chat."""
    return not cards.holders or any(cards.may_hold(model.name, card) for model in cards.holders)


def _note_growth(cards: Cards, card: int, samples: Sequence[tuple[float, int]]) -> bool:
    """Whether another program is filling the card. For a load or an image there was known to be room."""
    server = cards.server
    if cards.is_loading or any(claim.purpose == IMAGE for claim in server.claims.values()):
        return False
    since = _last_moved_a_model_at(server)
    free_lately = [sample for sample in samples if sample[0] > since]
    is_filling = is_filling_up(free_lately)
    goes_on = server.growing_until > cards.now and bytes_taken_per_second(free_lately) > _STARTING_BYTES_PER_SECOND
    if (is_filling or goes_on) and _may_be_wanted(cards, card) and not cards.valves.observe_only:
        server.growing_until = cards.now + _GROWTH_PAUSE_SECONDS
    return is_filling


def on_generator_freed(view: ModelView, event: GeneratorFreed) -> Outcome:
    """If the generator is what held the model down, there is no cool-down to wait for."""
    server = view.server
    server.generator_bytes = 0
    if event.freed_bytes < LEAST_CHECKPOINT_BYTES:
        return Outcome()
    if server.image_bytes:
        # That was measured too low if a job from the generator's own page had loaded the weights already.
        server.image_bytes = max(server.image_bytes, event.freed_bytes)
    if placement := view.state.placement:
        placement.is_makeshift = True
    return Outcome(records=(Noted("The idle image generator gave its memory back"),))


def note_image(server: ServerState, event: ImageDrawn) -> None:
    """One large image does not set the claim for ever."""
    server.image_bytes = max(event.need_bytes, server.image_bytes * 19 // 20)
    server.generator_bytes = event.kept_bytes
