"""A reply is whole. If its request had failed before, this is the count that works for its conversation."""

from gpu_scaler.core.events import Finished
from gpu_scaler.core.outcome import Outcome
from gpu_scaler.core.records import Taught
from gpu_scaler.core.state import Demand, Lesson
from gpu_scaler.transitions.leases import release
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.pace import note_pace


def on_finished(view: ModelView, event: Finished) -> Outcome:
    release(view.server, event.request.id, view.now)
    if not (placement := view.in_force(event.placement)):
        return Outcome()
    placement.strikes = 0
    if event.timing:
        note_pace(view, placement, event.timing)
    if not (event.request.has_failed and placement.teaches and placement.room_bytes and placement.held_bytes):
        return Outcome()
    lesson = Lesson(
        layers=placement.layers,
        free_bytes=sum(placement.room_bytes) - sum(placement.held_bytes),
        context=placement.context,
        digest=view.state.digest,
        learned_at=view.now,
    )
    view.state.demands.setdefault(event.request.conversation, Demand(seen_at=view.now)).lesson = lesson
    return Outcome(records=(Taught(lesson),))
