"""An attempt has failed: the request is sent again, planned again with that failure in mind, or given up.

Failures under one placement count as one step, whichever workers they are in.
"""

from enum import Enum, auto

from gpu_scaler.core.errors import FailureKind, Symptom
from gpu_scaler.core.planner.choice import choose
from gpu_scaler.core.planner.reasons import refusal
from gpu_scaler.core.planner.situation import Setback, Situation
from gpu_scaler.core.state.holds import end_loads
from gpu_scaler.core.state.ledger import Cause, Placement
from gpu_scaler.core.state.observation import Observation, Request
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.admit import check_in
from gpu_scaler.core.steps.events import Failed, Outcome, Requested, Wait
from gpu_scaler.core.steps.place import carry_out
from gpu_scaler.core.steps.records import Audience, Followed, GaveUp, Noted


def on_failed(view: ModelView, event: Failed) -> Outcome:
    check_in(view)
    last, asks_again = view.state.placement, (Wait(Requested(event.request, view.now)),)
    if last and last.epoch != event.placement.epoch and not last.broken:
        follows = Followed("following the step that another request took after the same failure", Audience.DEVELOPER)
        return Outcome(asks_again, (follows,)) if view.valves.max_retries else _given_up(event)
    if what_happened := _accident(view, event):
        record = Noted(f"{what_happened}, so the request is sent again", Audience.ADMIN)
        return Outcome(asks_again, (record,)) if event.retry < view.valves.max_retries else _given_up(event)
    return _placed_again(view, event)


def _placed_again(view: ModelView, event: Failed) -> Outcome:
    failed = view.in_force(event.placement) or event.placement.model_copy()
    is_about_the_gpu = event.failure.kind is not FailureKind.SYSTEM_MEMORY
    if failed.cause is Cause.USER and is_about_the_gpu:
        view.state.failed_ceiling = failed.layers
    survivor = failed if event.failure.symptom is Symptom.SILENCE and failed.is_listed_as(view.resident) else None
    kind, has_a_retry = event.failure.kind, event.retry < view.valves.max_retries
    situation = Situation(view, failed.options, survivor, view.ceiling, Setback(failed, kind, event.retry, view.valves))
    choice = choose(situation) if has_a_retry and kind is not FailureKind.UNRELATED else None
    if not (choice and choice.best):
        _leave_behind(view, failed, is_broken=survivor is None)
    if not (choice and (choice.best or refusal(choice))):
        return _given_up(event)
    outcome = carry_out(choice)
    if (placement := outcome.placement) and is_about_the_gpu:
        _count_strike(placement, failed)
        placement.teaches = choice.best is not choice.unchanged and _is_unexplained(situation, failed)
    return outcome


def _is_unexplained(situation: Situation, failed: Placement) -> bool:
    """The card had room for it, and no other program is to blame. An own fit of no layers shows that it was full."""
    sizing, memory = situation.sizing, situation.memory
    if not (situation.has_a_reading and sizing and memory and failed.layers):
        return False
    was_squeezed = situation.has_grown(failed) and not sizing.fits(failed.layers, memory, situation.limit_percent)
    return sizing.fits(failed.layers, memory, 100, hopeful=True) and not was_squeezed


def _accident(view: ModelView, event: Failed) -> str:
    """Empty for a failure that may be the placement's fault."""
    failure, is_first = event.failure, event.retry == 0
    # If the model is gone time after time, its load may be what takes Ollama down.
    if failure.in_transit and (view.resident is not None or is_first):
        return "the connection to Ollama broke"
    is_a_first_kill = failure.symptom is Symptom.KILLED and failure.kind is FailureKind.SYSTEM_MEMORY and is_first
    # Under the filter's own count, the retry is better spent on lifting that.
    return "the runner was killed" if is_a_first_kill and not event.placement.is_lowered else ""


def _given_up(event: Failed) -> Outcome:
    return Outcome(records=(GaveUp(f"giving up after {event.retry} retries ({event.failure.kind})", Audience.ADMIN),))


def _leave_behind(view: ModelView, failed: Placement, is_broken: bool) -> None:
    failed.broken = is_broken
    end_loads(view.ledger, view.request.server, view.key)
    failed.reported_vram_bytes = view.resident.vram_bytes if view.resident else 0
    view.state.placement = failed


def _count_strike(placement: Placement, failed: Placement) -> None:
    placement.strikes = failed.strikes + 1
    placement.first_failed_layers = failed.first_failed_layers if failed.strikes else failed.layers
    if not placement.reason:
        # It repeats the failed placement, whose status line may still be owed.
        placement.reason, placement.announced = failed.reason, failed.announced


class Silence(Enum):
    ASK_AGAIN = auto()
    ACCEPT = auto()
    CRASH = auto()


def judge_silence(request: Request, observation: Observation, earlier_silences: int, has_tools: bool) -> Silence:
    """For a reply that Ollama ends in good order, but with neither a last line nor an error.

    It does that when llama-server reports an error, and before 0.40 when a token comes 30 times in a row, which cannot
    be seen inside a tool call. The runner lives on in both cases, so at first only a fuller card moves layers.
    """
    if not observation.row_of(request.server, request.model):
        return Silence.CRASH
    may_ask_again = earlier_silences == 0 and request.valves.max_retries > 0
    if has_tools:
        return Silence.ASK_AGAIN if may_ask_again else Silence.ACCEPT
    return Silence.ASK_AGAIN if may_ask_again and observation.reading else Silence.CRASH
