"""Making a placement of a load that somebody else caused."""

from gpu_scaler.core.cards import Memory
from gpu_scaler.core.model import Resident, RunnerOptions
from gpu_scaler.core.phase import is_same_load
from gpu_scaler.core.state import UNSIZED_LAYERS, Cause, Placement
from gpu_scaler.policy.other_programs import baseline_beside
from gpu_scaler.transitions.calibration import recognise
from gpu_scaler.transitions.model_view import ModelView
from vram_estimator.listing import Load


def unsized_load(resident: Resident) -> Load:
    return Load(UNSIZED_LAYERS if resident.vram_bytes else 0, resident.vram_bytes)


def running_placement(view: ModelView, resident: Resident) -> Placement:
    """The stored one if that is what Ollama lists. Otherwise this takes up to 0.1 s, the first time for a load."""
    last = view.state.placement
    header_became_readable = bool(last and not last.is_sized and view.description.profile)
    return last if last and is_same_load(last, resident) and not header_became_readable else _adopted(view, resident)


def _likely_options(view: ModelView, resident: Resident) -> RunnerOptions:
    """If the load has this request's context, its other options are taken to be the same too."""
    options = view.description.options | view.request.options
    sizing = view.sizing(options)
    asked_context = sizing.context if sizing else options.get("num_ctx", resident.context)
    is_like_this_request = resident.context in (0, asked_context)
    return options if is_like_this_request else view.description.options | {"num_ctx": resident.context}


def _adopted(view: ModelView, resident: Resident) -> Placement:
    options, last, reading = _likely_options(view, resident), view.state.placement, view.reading
    sizing = view.sizing(options)
    load = recognise(sizing.pricing, resident) if sizing else unsized_load(resident)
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
        baseline=baseline_beside(view.neighbours(), memory.room_bytes) if memory else None,
    )
