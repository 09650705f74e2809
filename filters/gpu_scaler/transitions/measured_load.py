"""What is recorded once a placement has begun to answer. No I/O."""

from gpu_scaler.domain.memory import Memory
from gpu_scaler.domain.sizing import Sizing
from gpu_scaler.domain.state import Calibration, Cause, ModelState, Placement
from gpu_scaler.policy.facts import outcome
from gpu_scaler.transitions.admission import MAX_DOUBLINGS
from gpu_scaler.transitions.model_view import ModelView, hidden_settings
from vram_estimator.listing import Load

# For a model that was never seen to do better, which may simply be too large for the card.
MAX_HOPELESS_DOUBLINGS = 8


def settle(view: ModelView, placement: Placement, learned: Calibration | None, load: Load, advice: str) -> str:
    """The placement has begun to answer: record what it really took. Returns a note if the count is news."""
    state, resident, reading = view.state, view.resident, view.observation.reading
    if not resident:
        return ""
    layers, state.arriving_bytes = load.layers, 0
    measured = learned is not None and learned.overhead_bytes is not None
    if learned:
        if not measured and state.calibration:
            learned.overhead_bytes = state.calibration.overhead_bytes
        learned.valves, state.calibration = hidden_settings(view.valves), learned
    if resident.context and "num_ctx" not in placement.options:
        state.default_context = resident.context
    placement.layers, placement.context = layers, resident.context or placement.context
    placement.layers_without_experts = load.layers_without_experts
    placement.settled_at, placement.reported_vram_bytes = view.now, resident.vram_bytes
    if reading and (sizing := view.sizing(placement.options)):
        taken = taken_bytes(view, placement)
        # With no layer on it, a card may still hold a compute buffer.
        trusted = measured or (bool(taken) and not layers and sum(taken) <= resident.vram_bytes + sizing.overhead_bytes)
        held = taken if trusted else sizing.held_bytes(load)
        memory = Memory.of(reading, held)
        # If another program grew during the load, the earlier room stays, so that the next request notices.
        if trusted or not taken:
            placement.room_bytes = memory.room_bytes
        # An exporter's reading may still be from before the load, and then does not bound what the model holds.
        placement.held_bytes, placement.room_measured = held, trusted
        if trusted:
            _note_cards(state, placement, sizing, memory)
            _note_reserve(view, placement, sizing, memory)
    placement.neighbour_bytes = sum(neighbour.most_bytes for neighbour in view.neighbours())

    if placement.cause is Cause.RAISE and layers <= placement.earlier_layers:
        most = MAX_DOUBLINGS if layers < state.best_layers else MAX_HOPELESS_DOUBLINGS
        state.doublings, placement.announced = min(most, state.doublings + 1), True
        if layers < placement.earlier_layers:
            placement.reason, placement.announced = "Other programs hold more GPU memory", False
    elif placement.earlier_layers < 0 and layers < state.best_layers:
        state.doublings = min(state.doublings, MAX_DOUBLINGS)
    state.best_layers = max(state.best_layers, layers)
    if load.layers_without_experts and placement.cause is Cause.OLLAMA and not placement.reason:
        placement.announced = False
    news = placement.num_gpu is None and not placement.announced
    if advice and advice != state.advice:
        placement.advice, placement.announced = advice, False
        state.advice = advice
    return view.note(status_line(placement)) if news or placement.advice else ""


def _note_cards(state: ModelState, placement: Placement, sizing: Sizing, memory: Memory) -> None:
    """A sensor also sees cards that are hidden from Ollama. It would rather use any card than the CPU."""
    fitted_partly = placement.num_gpu is None and placement.layers < placement.total_layers
    for card, held, room in zip(memory.cards, memory.own_bytes, memory.room_bytes, strict=True):
        if held > memory.noise_bytes:
            state.cards_used[card.id] = True
        elif fitted_partly and len(memory.cards) > 1 and sizing.scheduler.own_fit([room]) > 1:
            state.cards_used.setdefault(card.id, False)


def _note_reserve(view: ModelView, placement: Placement, sizing: Sizing, memory: Memory) -> None:
    """An own fit that is well off the expected one shows that Ollama was told to leave another amount free."""
    sees_one_card_as_we_do = len(memory.cards) == 1 and not memory.cards[0].rocm
    if placement.num_gpu is not None or not placement.layers or not sees_one_card_as_we_do:
        return
    surplus_layers = placement.layers - sizing.own_fit(memory)
    # Beside other models, Ollama may go by its own figures for those, and place fewer for that reason.
    leaves_more = surplus_layers < -1 and not view.neighbours()
    if leaves_more or (surplus_layers > 1 and placement.layers < placement.total_layers):
        view.state.reserve_bytes = sizing.scheduler.reserve_behind(placement.layers, memory.room_bytes[0])
    elif surplus_layers > 1:
        # The whole model fitted, which shows only that the reserve is smaller than was thought.
        view.state.reserve_bytes = None


def taken_bytes(view: ModelView, placement: Placement) -> tuple[int, ...]:
    """The sensor's change per card since the placement was made; empty if that says nothing about this model."""
    reading = view.observation.reading or ()
    undisturbed = placement.neighbour_bytes == sum(neighbour.most_bytes for neighbour in view.neighbours())
    undisturbed &= not view.arriving_bytes()
    if not (placement.room_measured and undisturbed and len(reading) == len(placement.room_bytes)):
        return ()
    return tuple(max(0, room - card.free_bytes) for room, card in zip(placement.room_bytes, reading, strict=True))


def status_line(placement: Placement) -> str:
    said = outcome(placement.layers, placement.total_layers, placement.layers_without_experts)
    line = f"{placement.reason}: {said}" if placement.reason else said[0].upper() + said[1:]
    return f"{line}. {placement.advice}" if placement.advice else line
