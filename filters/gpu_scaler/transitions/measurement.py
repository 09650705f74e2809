"""Finding out how a load lies. These take up to seconds, so they run in a thread, on a copy of the state."""

from gpu_scaler.core.events import Measurement
from gpu_scaler.core.state import Placement
from gpu_scaler.transitions.adoption import unsized_load
from gpu_scaler.transitions.calibration import calibrate, recognise
from gpu_scaler.transitions.claims import claims_of_others
from gpu_scaler.transitions.hidden_cards import reopen_hidden_cards
from gpu_scaler.transitions.model_view import ModelView
from vram_estimator.listing import Clues, Load


def taken_bytes(view: ModelView, placement: Placement) -> tuple[int, ...]:
    """The sensor's change per card since the placement was made; empty if that says nothing about this model."""
    reading = view.reading or ()
    is_undisturbed = placement.neighbour_bytes == view.neighbour_bytes and not claims_of_others(view)
    if not (placement.room_measured and is_undisturbed and len(reading) == len(placement.room_bytes)):
        return ()
    return tuple(max(0, room - card.free_bytes) for room, card in zip(placement.room_bytes, reading, strict=True))


def measure(view: ModelView, sent_under: Placement) -> Measurement | None:
    """None if the model is not listed, or another request has measured or replaced the placement."""
    placement, resident = view.in_force(sent_under), view.resident
    if not placement or placement.settled_at is not None or not resident:
        return None
    if not (sizing := view.sizing(placement.options | ({"num_ctx": resident.context} if resident.context else {}))):
        return Measurement(unsized_load(resident))
    reopen_hidden_cards(view, placement)
    batch_was_set = "num_batch" in placement.load_options
    taken = taken_bytes(view, placement)
    # A first load is planned before its draft model's size is known.
    is_better_known = sizing.pricing.settings.draft_bytes and placement.num_gpu is None and placement.room_bytes
    expected = sizing.scheduler.own_fit(placement.room_bytes) if is_better_known else placement.layers
    calibration, load = calibrate(sizing.pricing, resident, placement.num_gpu, taken, expected, batch_was_set)
    return Measurement(load, calibration)


def probed_load(view: ModelView, placement: Placement) -> Load | None:
    """What Ollama has just placed by itself. None if that cannot be seen."""
    sizing = view.sizing(placement.options)
    return recognise(sizing.pricing, view.resident, Clues(own_fit=True)) if sizing and view.resident else None
