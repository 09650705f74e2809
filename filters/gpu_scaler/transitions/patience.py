"""The wait before a raise, which doubles each time that a raise turns out not to have been worth it."""

from gpu_scaler.domain.state import Cause, ModelState, Placement
from gpu_scaler.policy.facts import Facts

MAX_DOUBLINGS = 4
# For a model that was never seen to do better, which may simply be too large for the card.
MAX_HOPELESS_DOUBLINGS = 8


def note_step_down(facts: Facts, before: Placement) -> None:
    state, did_not_last = facts.state, facts.is_recent(before)
    if before.cause is Cause.RAISE and did_not_last:
        state.doublings = max(state.doublings, min(MAX_DOUBLINGS, state.doublings + 1))
    elif before.cause not in (Cause.FAILURE, Cause.PRESSURE) and not did_not_last:
        state.doublings = 0


def is_fruitless_raise(placement: Placement) -> bool:
    return placement.cause is Cause.RAISE and placement.layers <= placement.earlier_layers


def note_measured_layers(state: ModelState, placement: Placement) -> None:
    has_done_better = placement.layers < state.best_layers
    if is_fruitless_raise(placement):
        state.doublings = min(MAX_DOUBLINGS if has_done_better else MAX_HOPELESS_DOUBLINGS, state.doublings + 1)
    elif placement.earlier_layers < 0 and has_done_better:
        state.doublings = min(state.doublings, MAX_DOUBLINGS)
    state.best_layers = max(state.best_layers, placement.layers)
