"""An attempt failed. Failures under one placement count as one step, whichever workers they come from."""

from gpu_scaler.core.decision import Action
from gpu_scaler.core.effects import Wait
from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.events import Failed, Requested
from gpu_scaler.core.outcome import Outcome
from gpu_scaler.core.phase import is_same_load
from gpu_scaler.core.records import Followed, GaveUp, SentAgain
from gpu_scaler.core.state import Cause, Placement
from gpu_scaler.policy.decide import decide
from gpu_scaler.policy.facts import FailedAttempt
from gpu_scaler.transitions.gathering import gather_facts
from gpu_scaler.transitions.leases import check_in
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.placing import carry_out
from gpu_scaler.transitions.wanted_options import own_ceiling


def on_failed(view: ModelView, event: Failed) -> Outcome:
    check_in(view)
    if _another_has_stepped(view, event.placement):
        follows = Outcome((Wait(then=Requested(event.request, view.now)),), (Followed(),))
        return follows if view.valves.max_retries else _given_up(event)
    if what_happened := _accident(view, event):
        asks_again = Outcome((Wait(then=Requested(event.request, view.now)),), (SentAgain(what_happened),))
        return asks_again if event.retry < view.valves.max_retries else _given_up(event)
    return _placed_again(view, event)


def _placed_again(view: ModelView, event: Failed) -> Outcome:
    failed = view.in_force(event.placement) or event.placement.model_copy()
    is_about_the_gpu = event.kind is not FailureKind.SYSTEM_MEMORY
    if failed.cause is Cause.USER and is_about_the_gpu:
        view.state.failed_ceiling = failed.layers
    survivor = failed if event.was_silent and is_same_load(failed, view.resident) else None
    attempt = FailedAttempt(failed, event.kind, event.retry)
    facts = gather_facts(view, failed.options, survivor, own_ceiling(view), attempt)
    decision = decide(facts)
    if decision.action in (Action.GIVE_UP, Action.REFUSE):
        _leave_behind(view, failed, is_broken=survivor is None)
    if decision.action is Action.GIVE_UP:
        return _given_up(event)
    outcome = carry_out(view, event, facts, failed.options, decision)
    if outcome.placement and is_about_the_gpu:
        _count_strike(outcome.placement, failed)
    return outcome


def _another_has_stepped(view: ModelView, failed: Placement) -> bool:
    last = view.state.placement
    return last is not None and last.epoch != failed.epoch and not last.broken


def _accident(view: ModelView, event: Failed) -> str:
    """Empty for a failure that may be the placement's fault."""
    # If the model is gone time after time, its load may be what takes Ollama down.
    if event.in_transit and (view.resident is not None or event.retry == 0):
        return "the connection to Ollama broke"
    is_a_first_kill = event.was_killed and event.kind is FailureKind.SYSTEM_MEMORY and event.retry == 0
    # Under the filter's own count, the retry is better spent on lifting that.
    return "the runner was killed" if is_a_first_kill and not event.placement.is_lowered else ""


def _given_up(event: Failed) -> Outcome:
    return Outcome(records=(GaveUp(event.retry, event.kind),))


def _leave_behind(view: ModelView, failed: Placement, is_broken: bool) -> None:
    failed.broken, failed.prepared_by = is_broken, ""
    failed.reported_vram_bytes = view.resident.vram_bytes if view.resident else 0
    view.state.placement = failed


def _count_strike(placement: Placement, failed: Placement) -> None:
    placement.strikes = failed.strikes + 1
    placement.first_failed_layers = failed.first_failed_layers if failed.strikes else failed.layers
    if not placement.reason:
        # It repeats the failed placement, whose status line may still be owed.
        placement.reason, placement.announced = failed.reason, failed.announced
