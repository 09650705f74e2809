"""The wait before a raise, which doubles each time that a raise turns out not to have been worth it."""

from gpu_scaler.domain.state import Cause, ModelState, Placement
from gpu_scaler.policy.facts import Facts

MAX_DOUBLINGS = 4


def note_step_down(facts: Facts, before: Placement) -> None:
    state, did_not_last = facts.state, facts.is_recent(before)
    if before.cause is Cause.RAISE and did_not_last:
        state.doublings = min(MAX_DOUBLINGS, state.doublings + 1)
    elif before.cause not in (Cause.FAILURE, Cause.PRESSURE) and not did_not_last:
        state.doublings = 0


def is_fruitless_raise(placement: Placement) -> bool:
    return placement.cause is Cause.RAISE and placement.layers <= placement.earlier_layers


def note_measured_layers(state: ModelState, placement: Placement) -> None:
    if is_fruitless_raise(placement):
        state.doublings, state.fruitless_raises = min(MAX_DOUBLINGS, state.doublings + 1), state.fruitless_raises + 1
    elif placement.earlier_layers >= 0 or not placement.is_partial:
        state.fruitless_raises = 0
