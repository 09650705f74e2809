"""The one way in which a ledger changes: an event goes in, effects and records come out."""

from dataclasses import replace

from gpu_scaler.core.state.holds import end_hold, expire, follow_the_clock, holds_of, renew
from gpu_scaler.core.state.ledger import HoldKind, Ledger, Note
from gpu_scaler.core.state.observation import Observation
from gpu_scaler.core.state.view import MachineView, ModelView
from gpu_scaler.core.steps.admit import on_requested
from gpu_scaler.core.steps.events import (
    Arrived,
    Claimed,
    Event,
    Explained,
    Failed,
    Finished,
    FirstToken,
    JobMeasured,
    Left,
    Outcome,
    Overgrown,
    PinDue,
    PinLoaded,
    Prepared,
    Released,
    Renewed,
    Reported,
    Requested,
    Returned,
    RoomWanted,
    Truncated,
    Unpinned,
    Watched,
)
from gpu_scaler.core.steps.loads import note_own_load, other_loads
from gpu_scaler.core.steps.measure import on_finished, on_first_token
from gpu_scaler.core.steps.pins import (
    former_pins,
    note_long_stays,
    on_pin_due,
    on_pin_loaded,
    on_returned,
    on_unpinned,
    pin_care_after_load,
)
from gpu_scaler.core.steps.place import on_prepared
from gpu_scaler.core.steps.preempt import (
    keep_watch,
    on_claimed,
    on_job_measured,
    on_left,
    on_room_wanted,
    order_ended,
    takes_the_lead,
)
from gpu_scaler.core.steps.records import Audience, Decided, Noted, Record, server_concerned
from gpu_scaler.core.steps.recover import on_failed
from gpu_scaler.core.steps.tell import on_explained, on_truncated
from gpu_scaler.core.steps.trust import judge_the_sensor

MAX_NOTES = 20
# In place of a model's name, for what concerns them all.
THE_CARDS = "the GPU"


def step(ledger: Ledger, observation: Observation, event: Event, now: float) -> Outcome:
    """Edits `ledger` in place. It runs again if another worker wrote first, so it must change nothing else."""
    follow_the_clock(ledger, now)
    request = event.request
    if isinstance(event, Renewed):
        renew(ledger, request.id, now)
    orders = holds_of(ledger, HoldKind.ORDER)
    expire(ledger, now)
    view = (ModelView if request.model else MachineView)(ledger, observation, request, now)
    loads = other_loads(view) if isinstance(event, Requested | Watched | RoomWanted | Reported) else []
    outcome = _dispatch(view, event)
    judge_the_sensor(view)
    ended = (order_ended(hold, min(now, hold.until)) for owner, hold in orders.items() if owner not in ledger.holds)
    records = (*loads, *ended, *(record for record in outcome.records if _note(view, record)))
    return outcome if records == outcome.records else replace(outcome, records=records)


def _dispatch(view: MachineView, event: Event) -> Outcome:
    match view, event:
        case ModelView(), Requested():
            note_long_stays(view)
            return on_requested(view, event)
        case ModelView(), Prepared():
            return on_prepared(view, event)
        case ModelView(), FirstToken():
            return _on_first_token(view, event)
        case ModelView(), Explained():
            return on_explained(view, event)
        case ModelView(), Failed():
            return on_failed(view, event)
        case ModelView(), Overgrown():
            view.state.costly_context, view.state.costly_at = view.asked_context + 1, view.now
        case ModelView(), Truncated():
            return on_truncated(view, event)
        case ModelView(), Finished():
            return on_finished(view, event)
        case ModelView(), PinDue():
            return on_pin_due(view, event)
        case ModelView(), PinLoaded():
            return on_pin_loaded(view, event)
        case ModelView(), Unpinned():
            return on_unpinned(view)
        case ModelView(), Returned():
            return on_returned(view, event)
        case _, Arrived():
            return Outcome(records=(Noted(f"A conversation came here from {event.left}: {event.reason}"),))
        case _, Claimed():
            return on_claimed(view, event)
        case _, RoomWanted():
            return on_room_wanted(view, event)
        case _, Watched():
            return _on_watched(view)
        case _, Left():
            return on_left(view, event)
        case _, JobMeasured():
            return on_job_measured(view, event)
        case _, Released():
            end_hold(view.ledger, event.request.id, view.now)
    return Outcome()


def _on_first_token(view: ModelView, event: FirstToken) -> Outcome:
    note_long_stays(view)
    outcome = on_first_token(view, event)
    settled = outcome.placement if outcome.records else None
    if not settled:
        return outcome
    note_own_load(view)
    return replace(outcome, effects=pin_care_after_load(view, settled))


def _on_watched(view: MachineView) -> Outcome:
    if not takes_the_lead(view):
        return Outcome()
    view.note_reading()
    note_long_stays(view)
    outcome = keep_watch(view) if view.valves.share_gpu and view.observation.reading else Outcome()
    return replace(outcome, records=(*outcome.records, *former_pins(view)))


def _note(view: MachineView, record: Record) -> bool:
    """Keeps the latest decisions. False for one that is only observed, and so would come again with every message."""
    if record.audience is not Audience.HISTORY:
        return True
    server = view.ledger.servers[server_concerned(record, view.request.server)]
    note = Note(at=view.now, model=view.request.model or THE_CARDS, text=str(record))
    is_the_last = bool(server.notes) and (server.notes[-1].model, server.notes[-1].text) == (note.model, note.text)
    if is_the_last and isinstance(record, Decided) and record.only_observed:
        return False
    server.notes = [*server.notes[1 - MAX_NOTES :], note]
    return True
