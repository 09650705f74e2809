"""The wait before a raise, which doubles each time that a raise turns out not to have been worth it."""

from gpu_scaler.core.state import Cause, ModelState, Placement
from gpu_scaler.policy.facts import Facts

MAX_DOUBLINGS = 4


def _count_wasted_raise(state: ModelState) -> None:
    state.doublings, state.fruitless_raises = min(MAX_DOUBLINGS, state.doublings + 1), state.fruitless_raises + 1


def note_step_down(facts: Facts, before: Placement) -> None:
    state, has_lasted = facts.state, not facts.is_recent(before)
    if before.cause is Cause.RAISE and not has_lasted:
        _count_wasted_raise(state)
        return
    was_a_step_down = before.cause in (Cause.FAILURE, Cause.PRESSURE)
    if has_lasted or not was_a_step_down:
        state.fruitless_raises = 0
    if has_lasted and not was_a_step_down:
        state.doublings = 0


def is_fruitless_raise(placement: Placement) -> bool:
    return placement.cause is Cause.RAISE and placement.layers <= placement.earlier_layers


def note_measured_layers(state: ModelState, placement: Placement) -> None:
    if is_fruitless_raise(placement):
        _count_wasted_raise(state)
    elif placement.cause is Cause.RAISE or not placement.is_partial:
        state.fruitless_raises = 0
