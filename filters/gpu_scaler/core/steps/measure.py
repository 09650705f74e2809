"""What a load turned out to be, and what is learned from it and from its replies.

`measure`, `probed_load` and the first `running_placement` take up to seconds, so they run in a thread, on a copy.
"""

from dataclasses import replace

from gpu_scaler.core.memory.cards import Memory, Reading, noise_bytes, spread
from gpu_scaler.core.memory.model import Resident, RunnerOptions, Sizing
from gpu_scaler.core.memory.series import WAVER_BYTES
from gpu_scaler.core.state.calibration import calibrate, recognise
from gpu_scaler.core.state.holds import OF_A_PROGRAM, OF_A_REQUEST, end_hold, end_loads, holds_of
from gpu_scaler.core.state.keep_alive import FOR_EVER, has_a_pins_stay, is_kept_for_ever
from gpu_scaler.core.state.ledger import (
    MOST_DOUBLINGS,
    UNSIZED_LAYERS,
    Calibration,
    Cause,
    ModelState,
    Placement,
)
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.events import Finished, FirstToken, Measurement, Outcome
from gpu_scaler.core.steps.learn import on_timed_reply
from gpu_scaler.core.steps.records import Settled, Taught
from gpu_scaler.core.steps.trust import begin_trial
from vram_estimator.listing import Clues, Load

_NO_STAY_SECONDS = 900


def _unsized_load(resident: Resident) -> Load:
    return Load(UNSIZED_LAYERS if resident.vram_bytes else 0, resident.vram_bytes)


def running_placement(view: ModelView, resident: Resident) -> Placement:
    """The stored one if that is what Ollama lists. Otherwise one is made of the load that somebody else caused."""
    known = view.running
    header_became_readable = bool(known and not known.is_sized and view.description.profile)
    return known if known and not header_became_readable else _adopted(view, resident)


def _likely_options(view: ModelView, resident: Resident) -> RunnerOptions:
    """If the load has this request's context, its other options are taken to be the same too."""
    options = view.asked_options
    sizing = view.sizing(options)
    asked_context = sizing.context if sizing else options.get("num_ctx", resident.context)
    is_like_this_request = resident.context in (0, asked_context)
    return options if is_like_this_request else view.description.options | {"num_ctx": resident.context}


def _adopted(view: ModelView, resident: Resident) -> Placement:
    options, last, reading = _likely_options(view, resident), view.state.placement, view.reading
    sizing = view.sizing(options)
    load = recognise(sizing.pricing, resident) if sizing else _unsized_load(resident)
    memory = Memory.of(reading, sizing.held_bytes(load) if sizing else ()) if reading else None
    return Placement(
        epoch=(last.epoch if last else 0) + 1,
        options=options,
        num_gpu=None,
        layers=load.layers,
        layers_without_experts=load.layers_without_experts,
        total_layers=sizing.total_layers if sizing else UNSIZED_LAYERS,
        context=resident.context or view.context_of(options),
        cause=Cause.OLLAMA,
        made_at=view.now,
        settled_at=view.observation.at,
        reported_vram_bytes=resident.vram_bytes,
        held_bytes=memory.own_bytes if memory else (),
        room_bytes=memory.room_bytes if memory else (),
        neighbour_bytes=view.neighbour_bytes,
        left_bytes=view.left_beside(memory.own_bytes) if memory else (),
    )


def _taken_bytes(view: ModelView, placement: Placement) -> tuple[int, ...]:
    """The sensor's change per card since the placement was made; empty if that says nothing about this model."""
    reading = view.reading or ()
    is_undisturbed = placement.neighbour_bytes == view.neighbour_bytes and not _has_company(view)
    if not (placement.room_measured and is_undisturbed and len(reading) == len(placement.room_bytes)):
        return ()
    return tuple(max(0, room - card.free_bytes) for room, card in zip(placement.room_bytes, reading, strict=True))


def measure(view: ModelView, sent_under: Placement) -> Measurement | None:
    """None if the model is not listed, or another request has measured or replaced the placement."""
    placement, resident = view.in_force(sent_under), view.resident
    if not placement or placement.settled_at is not None or not resident:
        return None
    if not (sizing := view.sizing(placement.options | ({"num_ctx": resident.context} if resident.context else {}))):
        return Measurement(_unsized_load(resident))
    _reopen_hidden_cards(view, placement)
    batch_was_set = "num_batch" in placement.load_options
    # A reading that has stopped at full would make the load look smaller than /api/ps says.
    taken = () if view.observation.is_overflowing else _taken_bytes(view, placement)
    # A first load is planned before its draft model's size is known.
    is_better_known = sizing.pricing.settings.draft_bytes and placement.num_gpu is None and placement.room_bytes
    expected = sizing.scheduler.own_fit(placement.room_bytes) if is_better_known else placement.layers
    calibration, load = calibrate(sizing.pricing, resident, placement.num_gpu, taken, expected, batch_was_set)
    return Measurement(load, calibration)


def probed_load(view: ModelView, placement: Placement) -> Load | None:
    """What Ollama has just placed by itself. None if that cannot be seen."""
    sizing = view.sizing(placement.options)
    return recognise(sizing.pricing, view.resident, Clues(own_fit=True)) if sizing and view.resident else None


def _has_company(view: ModelView) -> bool:
    """Whether anything else has been told that it may take memory now."""
    return bool(view.other_loads()) or any(hold.size_bytes for hold in holds_of(view.ledger, *OF_A_PROGRAM).values())


def on_first_token(view: ModelView, event: FirstToken) -> Outcome:
    if not (placement := view.in_force(event.placement)):
        return Outcome()
    if not (event.measurement and view.resident and placement.settled_at is None):
        return Outcome(placement=placement if placement.settled_at else None)
    _settle(view, placement, view.resident, event.measurement)
    return Outcome(records=(Settled(placement),), placement=placement)


def _settle(view: ModelView, placement: Placement, resident: Resident, measurement: Measurement) -> None:
    state = view.state
    end_loads(view.ledger, view.request.server, view.key)
    _reopen_hidden_cards(view, placement)
    if measurement.calibration:
        _keep_calibration(view, measurement.calibration)
    if resident.context and "num_ctx" not in placement.options:
        state.default_context = resident.context
    # A pin that is loaded anew is sent its long stay, which says nothing of Ollama's own.
    if not (view.request.asks_for_a_keep_alive or has_a_pins_stay(resident, view.valves.pins, view.now)):
        note_usual_stay(view, resident)
    state.draft_bytes = view.draft_bytes(placement.options) or state.draft_bytes
    load = measurement.load
    if placement.is_grown and not placement.strikes and (load.layers_without_experts or load.layers) < placement.layers:
        state.costly_context, state.costly_at = placement.context, view.now
    placement.layers, placement.layers_without_experts = load.layers, load.layers_without_experts
    state.most_layers = max(state.most_layers, placement.layers)
    placement.context = resident.context or placement.context
    placement.settled_at, placement.reported_vram_bytes = view.now, resident.vram_bytes
    sizing = view.sizing(placement.options)
    if sizing and placement.num_gpu is None and placement.layers:
        room_bytes = sizing.scheduler.room_behind(placement.layers)
        state.most_room_bytes = max(state.most_room_bytes, room_bytes)
        if placement.is_partial or room_bytes > state.tight_room_bytes + WAVER_BYTES:
            state.tight_room_bytes = room_bytes if placement.is_partial else 0
    if sizing and (reading := view.reading):
        taken = _taken_bytes(view, placement)
        begin_trial(view, (resident.vram_bytes, load.gpu_bytes), sum(taken) if taken else None)
        _note_footprint(view, placement, sizing, reading, measurement)
    if placement.num_gpu is None and placement.neighbour_bytes:
        # Whether Ollama pushed out more than this model's own size to load it.
        state.displaces = placement.neighbour_bytes - view.neighbour_bytes > resident.vram_bytes
    placement.neighbour_bytes = view.neighbour_bytes
    if placement.cause is Cause.RAISE and placement.layers <= placement.earlier_layers:
        state.wasted_raises += 1
        placement.reason, placement.announced = "", True
    elif placement.cause is Cause.RAISE or not placement.is_partial:
        state.wasted_raises = min(state.wasted_raises, MOST_DOUBLINGS) if placement.cause is Cause.RAISE else 0


def note_usual_stay(view: ModelView, row: Resident) -> None:
    """For a model that has just been loaded with no keep-alive."""
    seconds = round(row.expires_at - view.observation.at)
    if seconds > 0:
        view.server.usual_keep_seconds = FOR_EVER if is_kept_for_ever(row, view.now) else seconds
        view.server.no_stay_until = 0
    # A model that is being evicted looks the same. So does every one once the filter sends 0 itself, so this lapses.
    is_alone = holds_of(view.ledger, *OF_A_REQUEST).keys() <= {view.request.id}
    if row.expires_at and not seconds and is_alone and not view.server.keeps_no_model(view.now):
        view.server.no_stay_until = view.now + _NO_STAY_SECONDS


def _keep_calibration(view: ModelView, learned: Calibration) -> None:
    earlier, kept = view.state.calibration, learned.model_copy(update={"valves": view.valves.hidden_settings})
    if kept.overhead_bytes is None and earlier:
        kept.overhead_bytes = earlier.overhead_bytes
    view.state.calibration = kept


def _by_card(view: ModelView, reading: Reading, held_bytes: tuple[int, ...]) -> tuple[int, ...]:
    """Where a load lies is best seen at once, before other models come. A stale reading cannot tell."""
    cards = zip(reading, view.shares_bytes(view.other_models()), strict=True)
    unexplained = [max(0, card.total_bytes - card.free_bytes - share) for card, share in cards]
    shows_the_load = sum(unexplained) > sum(held_bytes) // 2
    return spread(sum(held_bytes), unexplained) if shows_the_load else held_bytes


def _note_footprint(
    view: ModelView, placement: Placement, sizing: Sizing, reading: Reading, measurement: Measurement
) -> None:
    taken, calibration = _taken_bytes(view, placement), measurement.calibration
    is_explained = calibration is not None and calibration.overhead_bytes is not None
    # With no layer on it, a card may still hold a compute buffer.
    is_only_a_buffer = not placement.layers and sum(taken) <= placement.reported_vram_bytes + sizing.overhead_bytes
    is_trusted = is_explained or (bool(taken) and is_only_a_buffer)
    # An exporter's reading may still be from before the load, so what the model holds is not cut down to it.
    placement.held_bytes = taken if is_trusted else _by_card(view, reading, sizing.held_bytes(measurement.load))
    placement.room_measured = is_trusted
    memory = Memory.of(reading, placement.held_bytes)
    placement.may_spill &= placement.is_partial or view.request.pictures > 0
    placement.has_overflowed = (
        memory.is_overflowing and memory.is_full and placement.layers > 0 and not placement.may_spill
    )
    if is_trusted:
        _note_cards_used(view.state, placement, sizing, memory)
        _note_reserve(view, placement, sizing, memory)
    room_bytes, left_bytes = memory.room_bytes, view.left_beside(memory.own_bytes)
    if taken and not is_trusted:
        # If another program grew during the load, the earlier figures stay, so that the next request notices.
        room_bytes = tuple(map(max, placement.room_bytes, room_bytes))
        left_bytes = tuple(map(max, placement.left_bytes, left_bytes))
    placement.room_bytes, placement.left_bytes = room_bytes, left_bytes


def _note_reserve(view: ModelView, placement: Placement, sizing: Sizing, memory: Memory) -> None:
    """An own fit that is well off the expected one shows that Ollama was told to leave another amount free."""
    sees_one_card_as_we_do = len(memory.cards) == 1 and not memory.cards[0].hides_other_programs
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


def _note_cards_used(state: ModelState, placement: Placement, sizing: Sizing, memory: Memory) -> None:
    """A sensor also sees cards that are hidden from Ollama, which would rather use any card than the CPU."""
    fitted_partly = placement.num_gpu is None and placement.is_partial and len(memory.cards) > 1
    verdicts = {
        card.id: held > memory.noise_bytes
        for card, held, room in zip(memory.cards, memory.own_bytes, memory.room_bytes, strict=True)
        if held > memory.noise_bytes or (fitted_partly and sizing.scheduler.own_fit([room]) > 1)
    }
    # If it passes over all of them, it has lost the GPU.
    if any((state.cards_used | verdicts).get(card.id, True) for card in memory.cards):
        state.cards_used |= verdicts


def _reopen_hidden_cards(view: ModelView, placement: Placement) -> None:
    """Forgets the verdict on a card that filled up during the load while the others took too little for the model."""
    reading, resident, rooms = view.observation.reading or (), view.resident, list(placement.room_bytes)
    if not (resident and len(reading) == len(rooms) == len(placement.left_bytes)):
        return
    taken_bytes = sum(max(0, room - card.free_bytes) for room, card in zip(rooms, reading, strict=True))
    lefts_now = view.left_beside([0] * len(reading))
    for index, card in enumerate(reading):
        filled_bytes = placement.left_bytes[index] - lefts_now[index]
        is_hidden = not view.state.cards_used.get(card.id, True)
        if is_hidden and filled_bytes > noise_bytes(reading) and taken_bytes < resident.vram_bytes:
            del view.state.cards_used[card.id]
            rooms[index] = card.free_bytes + filled_bytes
    placement.room_bytes = tuple(rooms)


def on_finished(view: ModelView, event: Finished) -> Outcome:
    """If its request had failed before, this is the count that works for its conversation."""
    end_hold(view.ledger, event.request.id, view.now)
    view.state.is_stay_shortened = False
    if not (placement := view.in_force(event.placement)):
        return Outcome()
    placement.strikes = 0
    outcome = on_timed_reply(view, placement, event.timing) if event.timing else Outcome()
    if not (event.request.has_failed and (lesson := view.learn_from(placement))):
        return outcome
    return replace(outcome, records=(*outcome.records, Taught(lesson)))
