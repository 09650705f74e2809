"""Whether a request is about to lose layers, or to push out a model, for lack of memory."""

from dataclasses import replace

from gpu_scaler.core.cards import Card
from gpu_scaler.core.phase import is_same_load
from gpu_scaler.policy.facts import Facts
from gpu_scaler.policy.limits import Limits
from gpu_scaler.policy.with_sensor import under_pressure
from gpu_scaler.transitions.gathering import gather_facts
from gpu_scaler.transitions.leases import check_in
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.wanted_options import wanted_options


def is_short_of_memory(view: ModelView, card: Card | None = None) -> bool:
    """With no reading it goes by `card`, as another program sees that. With neither, a load may always be short.

    It changes the state, so give it a copy.
    """
    check_in(view)
    if card and not view.reading:
        view = ModelView(view.server, replace(view.observation, reading=(card,)), view.request, view.now)
    running = view.state.placement if is_same_load(view.state.placement, view.resident) else None
    options, ceiling = wanted_options(view, running)
    facts = gather_facts(view, options, running, ceiling)
    limits = Limits(facts)
    if facts.is_small_job or not limits.allowed_layers:
        return False
    room = limits.room
    a_lesson_holds_it_down = room is not None and room.cap < limits.allowed_layers
    return a_lesson_holds_it_down or _lacks_room(facts, limits)


def _lacks_room(facts: Facts, limits: Limits) -> bool:
    room = limits.room
    if loaded := facts.loaded:
        is_squeezed = facts.memory is not None and under_pressure(facts, loaded, facts.memory)
        return is_squeezed or loaded.layers < limits.allowed_layers
    return not room or room.own_fit < limits.allowed_layers or not room.tolerates(limits.allowed_layers)
