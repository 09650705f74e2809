"""The one way in which the stored state of a server changes: an event goes in, effects and records come out."""

from dataclasses import replace

from gpu_scaler.core.events import (
    Arrived,
    CardEvent,
    Claimed,
    Event,
    Explained,
    Failed,
    Finished,
    FirstToken,
    GeneratorFreed,
    ImageDrawn,
    LoadEvent,
    PinDue,
    PinLoaded,
    Prepared,
    Released,
    Renewed,
    Requested,
    ResidenceEvent,
    Returned,
    ServerEvent,
    Tick,
    Unloaded,
    Watched,
)
from gpu_scaler.core.observation import Observation
from gpu_scaler.core.outcome import Outcome
from gpu_scaler.core.records import Audience, Decided, Noted, Record, SentAway, SetAside
from gpu_scaler.core.state import Note, ServerState
from gpu_scaler.policy.making_do import claim_reason
from gpu_scaler.transitions.admission import on_requested
from gpu_scaler.transitions.cards import Cards
from gpu_scaler.transitions.claims import claim_memory
from gpu_scaler.transitions.clock import follow_the_clock
from gpu_scaler.transitions.completion import on_finished
from gpu_scaler.transitions.leases import expire, release, renew
from gpu_scaler.transitions.measured_load import on_first_token
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.pinning import on_pin_due, on_pin_loaded
from gpu_scaler.transitions.placing import on_prepared
from gpu_scaler.transitions.recovery import on_failed
from gpu_scaler.transitions.returning import on_returned
from gpu_scaler.transitions.sharing import (
    note_image,
    on_generator_freed,
    on_room_wanted,
    on_watched,
)
from gpu_scaler.transitions.steadiness import note_reading
from gpu_scaler.transitions.telling import on_explained

MAX_NOTES = 20
# In place of a model's name, for what concerns them all.
THE_CARDS = "the GPU"


def step(server: ServerState, observation: Observation, event: Event, now: float) -> Outcome:
    """Edits `server` in place. It runs again if another worker wrote first, so it must change nothing else."""
    follow_the_clock(server, now)
    if isinstance(event, ServerEvent):
        records = _news_of(server, event)
        _server_step(server, observation, event, now)
        return Outcome(records=records)
    expire(server, now)
    outcome, model = _request_step(server, observation, event, now), event.request.model or THE_CARDS
    records = tuple(record for record in outcome.records if not _is_seen_again(server, model, record))
    for record in records:
        if record.audience is Audience.HISTORY:
            server.notes = [*server.notes[1 - MAX_NOTES :], Note(at=now, model=model, text=str(record))]
    return replace(outcome, records=records)


def _news_of(server: ServerState, event: ServerEvent) -> tuple[Record, ...]:
    if isinstance(event, Claimed) and event.size_bytes and event.owner not in server.claims:
        return (SetAside(claim_reason(event.purpose)),)
    return ()


def _request_step(
    server: ServerState, observation: Observation, event: LoadEvent | ResidenceEvent | CardEvent, now: float
) -> Outcome:
    if isinstance(event, CardEvent):
        cards = Cards(server, observation, event.request.valves, now)
        return on_watched(cards, event) if isinstance(event, Watched) else on_room_wanted(cards, event)
    view = ModelView(server, observation, event.request, now)
    return _load_step(view, event) if isinstance(event, LoadEvent) else _residence_step(view, event)


def _load_step(view: ModelView, event: LoadEvent) -> Outcome:
    match event:
        case Requested():
            return on_requested(view, event)
        case Prepared():
            return on_prepared(view, event)
        case FirstToken():
            return on_first_token(view, event)
        case Explained():
            return on_explained(view, event)
        case Failed():
            return on_failed(view, event)
        case Finished():
            return on_finished(view, event)


def _residence_step(view: ModelView, event: ResidenceEvent) -> Outcome:
    match event:
        case GeneratorFreed():
            return on_generator_freed(view, event)
        case Returned():
            return on_returned(view, event)
        case Arrived():
            return Outcome(records=(Noted(f"A conversation came here from {event.left}: {event.reason}"),))
        case PinDue():
            return on_pin_due(view, event)
        case PinLoaded():
            return on_pin_loaded(view, event)


def _server_step(server: ServerState, observation: Observation, event: ServerEvent, now: float) -> None:
    match event:
        case Tick():
            expire(server, now)
            note_reading(server, observation.reading, now)
        case Claimed():
            claim_memory(server, event, observation, now)
        case Renewed():
            renew(server, event.owner, now)
        case Released():
            release(server, event.owner, now)
        case ImageDrawn():
            note_image(server, event)
        case Unloaded():
            server.unloaded_at = now


def _is_seen_again(server: ServerState, model: str, record: Record) -> bool:
    """What is only observed stays as it is, and would be noted again with every message."""
    if not (isinstance(record, Decided | SentAway) and record.only_observed and server.notes):
        return False
    return (server.notes[-1].model, server.notes[-1].text) == (model, str(record))
