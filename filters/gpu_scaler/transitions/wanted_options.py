"""The runner options and the ceiling that a request is placed with, which are not always those that it came with."""

from gpu_scaler.core.context import choose_context, ladder
from gpu_scaler.core.model import RunnerOptions
from gpu_scaler.core.request import Role
from gpu_scaler.core.state import Cause, Placement
from gpu_scaler.policy.facts import Facts
from gpu_scaler.policy.limits import Limits
from gpu_scaler.policy.with_sensor import under_pressure
from gpu_scaler.transitions.gathering import gather_facts
from gpu_scaler.transitions.model_view import ModelView


def own_ceiling(view: ModelView) -> int | None:
    return view.request.ceiling_under(view.description)


def wanted_options(view: ModelView, current: Placement | None) -> tuple[RunnerOptions, int | None]:
    """With the Modelfile's, which differ between names that share a model. A background task borrows those in force."""
    request, modelfile = view.request, view.description.options
    if current and request.role is Role.TRAILING_TASK:
        return modelfile | current.options, current.num_gpu if current.cause is Cause.USER else None
    if current and request.role is Role.LONE_TASK and request.options.get("num_ctx", 0) <= current.context:
        return modelfile | current.options, request.ceiling
    return modelfile | request.options, own_ceiling(view)


def with_context(
    view: ModelView, options: RunnerOptions, current: Placement | None, ceiling: int | None
) -> RunnerOptions:
    """Adds a num_ctx where the filter chooses the context."""
    profile = view.description.profile
    if not view.request.rung or "num_ctx" in options or not profile:
        return options
    required = max([view.request.rung, *(demand.context for demand in view.state.demands.values())])
    running = current if current and current.settled_at is not None else None

    def facts_at(context: int) -> Facts:
        return gather_facts(view, options | {"num_ctx": context}, running, ceiling)

    largest = 0
    if current and current.context >= required and "num_ctx" in current.options:
        context = current.options["num_ctx"]
        if not running or _is_whole_and_at_ease(facts_at(context), running):
            return options | {"num_ctx": context}
        largest = current.context
    rungs = ladder(profile.trained_context)
    return options | {"num_ctx": choose_context(rungs, required, largest, lambda rung: _fits_wholly(facts_at(rung)))}


def _is_whole_and_at_ease(facts: Facts, running: Placement) -> bool:
    is_squeezed = facts.memory is not None and under_pressure(facts, running, facts.memory)
    return running.layers >= Limits(facts).allowed_layers and not is_squeezed


def _fits_wholly(facts: Facts) -> bool:
    limits = Limits(facts)
    if not (room := limits.room or limits.assumed_room):
        return False
    whole = limits.allowed_layers
    ollama_agrees = room.sizing.scheduler.accepts(whole, room.memory.sure_room_bytes)
    will_be_placed = ollama_agrees and room.sizing.safe(whole, room.memory, limits.beside_pins)
    return room.fits_under_limit(whole) and (will_be_placed or not whole)
