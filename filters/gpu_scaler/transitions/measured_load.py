"""A placement has begun to answer: record what it really took."""

from gpu_scaler.core.cards import Memory, Reading
from gpu_scaler.core.events import FirstToken, Measurement
from gpu_scaler.core.model import Resident
from gpu_scaler.core.outcome import Outcome
from gpu_scaler.core.records import Settled
from gpu_scaler.core.sizing import Sizing
from gpu_scaler.core.state import Calibration, ModelState, Placement
from gpu_scaler.policy.other_programs import baseline_beside
from gpu_scaler.transitions.claims import end_load_claims
from gpu_scaler.transitions.hidden_cards import note_cards_used, reopen_hidden_cards
from gpu_scaler.transitions.leases import hidden_settings
from gpu_scaler.transitions.measurement import taken_bytes
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.patience import is_fruitless_raise, note_measured_layers
from gpu_scaler.transitions.pinning import pin_care_after_load
from gpu_scaler.transitions.steadiness import sampling_for


def on_first_token(view: ModelView, event: FirstToken) -> Outcome:
    if not (placement := view.in_force(event.placement)):
        return Outcome()
    if not (event.measurement and view.resident and placement.settled_at is None):
        return Outcome(placement=placement if placement.settled_at else None)
    _settle(view, placement, view.resident, event.measurement)
    effects = (*sampling_for(view, placement), *pin_care_after_load(view, placement))
    return Outcome(effects, (Settled(placement),), placement)


def _settle(view: ModelView, placement: Placement, resident: Resident, measurement: Measurement) -> None:
    end_load_claims(view)
    reopen_hidden_cards(view, placement)
    if measurement.calibration:
        _keep_calibration(view, measurement.calibration)
    if resident.context and "num_ctx" not in placement.options:
        view.state.default_context = resident.context
    view.state.draft_bytes = view.draft_bytes(placement.options) or view.state.draft_bytes
    placement.layers = measurement.load.layers
    view.state.most_layers = max(view.state.most_layers, placement.layers)
    placement.layers_without_experts = measurement.load.layers_without_experts
    placement.context = resident.context or placement.context
    placement.settled_at, placement.reported_vram_bytes = view.now, resident.vram_bytes
    if sizing := view.sizing(placement.options):
        _note_room_found(view.state, placement, sizing)
    if sizing and (reading := view.reading):
        _note_footprint(view, placement, sizing, reading, measurement)
        placement.baseline = baseline_beside(view.neighbours(), placement.room_bytes)
        view.server.baseline = baseline_beside(view.all_models(), tuple(card.free_bytes for card in reading))
    _note_displacement(view, placement, resident)
    if not placement.is_partial:
        view.state.sent_away_at = view.state.sent_away_until = 0
    note_measured_layers(view.state, placement)
    if is_fruitless_raise(placement):
        placement.reason, placement.announced = "", True


def _note_displacement(view: ModelView, placement: Placement, resident: Resident) -> None:
    """Whether Ollama pushed out more than this model's own size to load it."""
    if placement.num_gpu is None and placement.neighbour_bytes:
        view.state.displaces = placement.neighbour_bytes - view.neighbour_bytes > resident.vram_bytes
    placement.neighbour_bytes = view.neighbour_bytes


def _note_room_found(state: ModelState, placement: Placement, sizing: Sizing) -> None:
    if placement.num_gpu is None and placement.layers:
        state.most_room_bytes = max(state.most_room_bytes, sizing.scheduler.room_behind(placement.layers))


def _keep_calibration(view: ModelView, learned: Calibration) -> None:
    earlier, kept = view.state.calibration, learned.model_copy(update={"valves": hidden_settings(view.valves)})
    if kept.overhead_bytes is None and earlier:
        kept.overhead_bytes = earlier.overhead_bytes
    view.state.calibration = kept


def _note_footprint(
    view: ModelView, placement: Placement, sizing: Sizing, reading: Reading, measurement: Measurement
) -> None:
    taken, calibration = taken_bytes(view, placement), measurement.calibration
    is_explained = calibration is not None and calibration.overhead_bytes is not None
    # With no layer on it, a card may still hold a compute buffer.
    is_only_a_buffer = not placement.layers and sum(taken) <= placement.reported_vram_bytes + sizing.overhead_bytes
    is_trusted = is_explained or (bool(taken) and is_only_a_buffer)
    # An exporter's reading may still be from before the load, so what the model holds is not cut down to it.
    placement.held_bytes = taken if is_trusted else sizing.held_bytes(measurement.load)
    placement.room_measured = is_trusted
    memory = Memory.of(reading, placement.held_bytes)
    if is_trusted:
        note_cards_used(view.state, placement, sizing, memory)
        _note_reserve(view, placement, sizing, memory)
    if is_trusted or not taken:
        placement.room_bytes = memory.room_bytes
    else:
        # If another program grew during the load, the earlier room stays, so that the next request notices.
        placement.room_bytes = tuple(map(max, placement.room_bytes, memory.room_bytes))


def _note_reserve(view: ModelView, placement: Placement, sizing: Sizing, memory: Memory) -> None:
    """An own fit that is well off the expected one shows that Ollama was told to leave another amount free."""
    sees_one_card_as_we_do = len(memory.cards) == 1 and not memory.cards[0].rocm
    if placement.num_gpu is not None or not placement.layers or not sees_one_card_as_we_do:
        return
    surplus_layers = placement.layers - sizing.own_fit(memory)
    # Beside other models, Ollama may go by its own figures for those, and place fewer for that reason.
    leaves_more = surplus_layers < -1 and not view.neighbours()
    if leaves_more or (surplus_layers > 1 and placement.is_partial):
        view.state.reserve_bytes = sizing.scheduler.reserve_behind(placement.layers, memory.room_bytes[0])
    elif surplus_layers > 1:
        # The whole model fitted, which shows only that the reserve is smaller than was thought.
        view.state.reserve_bytes = None
