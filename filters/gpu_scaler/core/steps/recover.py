"""What to try after an attempt failed. Failures under one placement count as one step, whichever workers they are in.

GPU memory     Step down, to what a fresh reading allows. Where the reading explains nothing, the steps
               grow. The last retry is on the CPU. Where Ollama's own fit beats a count, that comes first.
               On a roomy card, the first retry is unchanged.
A crash        The same if memory was tight or unknown. Otherwise once unchanged, and then down. With
               2 GiB to spare, memory is ruled out, and that one retry is all. An only retry is on the CPU.
System memory  Never down. Lift the filter's own limit if there is one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from gpu_scaler.core.errors import FailureKind, Symptom
from gpu_scaler.core.memory.cards import Card
from gpu_scaler.core.planner.decide import held_to_least_share
from gpu_scaler.core.planner.facts import Facts, Room
from gpu_scaler.core.planner.resize import Plan, cheapest
from gpu_scaler.core.state.holds import end_loads
from gpu_scaler.core.state.ledger import UNSIZED_LAYERS, Cause, Placement
from gpu_scaler.core.state.observation import Observation, Request
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.admit import check_in
from gpu_scaler.core.steps.events import Failed, Outcome, Requested, Wait
from gpu_scaler.core.steps.place import carry_out
from gpu_scaler.core.steps.records import Action, Audience, Decision, Followed, GaveUp, Noted
from vram_estimator.units import MIB

_WHAT_HAPPENED = {FailureKind.GPU_MEMORY: "The GPU ran out of memory", FailureKind.RUNNER_CRASH: "The model crashed"}
_LIFTED_PERCENT = 99
_PLENTY_BYTES, _BEYOND_DOUBT_BYTES = 1536 * MIB, 2048 * MIB
_GIVE_UP = Decision(Action.GIVE_UP)


@dataclass(frozen=True)
class _Retry:
    failed: Placement
    kind: FailureKind
    why: str
    # The first of several. The only retry is the last one, and not the first.
    is_first: bool
    # The count for when no reading tells how many layers fit.
    scheduled_layers: int
    # Where this row of failures began.
    first_failed_layers: int


def scheduled_layers(first_failed: int, step: int, retry: int, max_retries: int) -> int:
    """The drop from the first failed count grows geometrically, from one step to everything: 33, 30, 23, 0."""
    if retry >= max_retries - 1 or first_failed <= step:
        return 0
    return first_failed - round(step * float((first_failed / step) ** (retry / (max_retries - 1))))


def _repeat(failed: Placement) -> Decision:
    return Decision(Action.LOAD, failed.layers, failed.num_gpu, failed.cause)


def _after_failure(facts: Facts, failed: Placement, kind: FailureKind, retries: int) -> Decision:
    """The reading in `facts` is from after the runner died."""
    valves = facts.valves
    if kind is FailureKind.UNRELATED or retries >= valves.max_retries:
        return _GIVE_UP
    if kind is FailureKind.SYSTEM_MEMORY:
        return _lift(facts, failed)
    # Other requests may have failed under the placements before this one.
    number = max(retries, failed.strikes)
    if failed.num_gpu == 0:
        return _GIVE_UP if number else _repeat(failed)
    first_failed = failed.first_failed_layers if failed.strikes else failed.layers
    scheduled = scheduled_layers(first_failed, valves.scaling_step, number, valves.max_retries)
    is_first, most_layers = number == 0 and valves.max_retries > 1, failed.layers - valves.scaling_step
    retry = _Retry(failed, kind, _WHAT_HAPPENED[kind], is_first, min(scheduled, most_layers), first_failed)
    if not facts.room:
        return _with_no_reading(facts, retry)
    can_spare_a_retry = valves.max_retries > 1
    if can_spare_a_retry and (proposal := _on_a_roomy_card(facts.room, retry, retries)):
        return proposal
    return _by_the_reading(facts, facts.room, retry)


def _has_left_free(room: Room, retry: _Retry, enough_bytes: Callable[[Card], int]) -> bool:
    layers, memory = retry.first_failed_layers, room.memory
    cards = zip(memory.cards, memory.room_bytes, room.sizing.need_bytes(layers, memory), strict=True)
    # With no layer placed, any card may have been asked for a buffer.
    has_enough = all(free - need >= enough_bytes(card) for card, free, need in cards if need or not layers)
    return has_enough and room.fits_under_limit(layers) and room.sizing.safe(layers, memory)


def _on_a_roomy_card(room: Room, retry: _Retry, retries: int) -> Decision | None:
    if not _has_left_free(room, retry, lambda card: min(_PLENTY_BYTES, card.total_bytes // 2)):
        return None
    repeat = _repeat(retry.failed)
    if retry.kind is FailureKind.GPU_MEMORY:
        # Another program may have filled the card for a moment.
        return repeat if retry.is_first else None
    if not (retries and retry.failed.strikes):
        return repeat
    # Ollama does not always say that a runner died for lack of memory, so giving up takes a wider margin.
    return _GIVE_UP if _has_left_free(room, retry, lambda _: _BEYOND_DOUBT_BYTES) else None


def _lift(facts: Facts, failed: Placement) -> Decision:
    is_our_count = failed.num_gpu is not None and failed.cause not in (Cause.USER, Cause.LIFTED)
    if not is_our_count or failed.layers >= facts.allowed_layers:
        return _GIVE_UP
    why = "There is too little system memory to keep to the GPU limit"
    if not facts.room:
        return facts.probe(facts.allowed_layers, Cause.LIFTED, why)
    room = replace(facts.room, spares_others=False)
    layers = room.lowered_to_safe(min(room.sizing.most_under(room.memory, _LIFTED_PERCENT), facts.allowed_layers))
    return facts.count(room, layers, Cause.LIFTED, why) if layers > failed.layers else _GIVE_UP


def _with_no_reading(facts: Facts, retry: _Retry) -> Decision:
    if facts.waiting_programs:
        layers = 0
    elif not facts.sizing:
        layers = UNSIZED_LAYERS if retry.is_first else 0
    elif retry.is_first and facts.prefers_own_fit and retry.failed.layers <= facts.allowed_layers:
        return Decision(Action.REFIT, retry.failed.layers, None, Cause.FAILURE, retry.why)
    else:
        layers = retry.scheduled_layers
    return held_to_least_share(facts, facts.probe(layers, Cause.FAILURE, retry.why))


def _by_the_reading(facts: Facts, room: Room, retry: _Retry) -> Decision:
    failed = retry.failed
    is_tight = not room.fits_under_limit(failed.layers)
    movable = facts.view.other_models() if facts.valves.share_gpu else facts.neighbours
    if is_tight and not facts.is_small_job and (proposal := facts.eviction(movable, retry.why)):
        return proposal
    another_grew = facts.has_grown(failed)
    is_explained = _has_no_room(room, failed) or (is_tight and another_grew)
    if retry.is_first and not is_tight and _may_be_chance(room, retry):
        return _repeat(failed)
    if (is_explained or another_grew) and _own_fit_comes_first(facts, room, retry):
        return facts.own_fit(room, Cause.FAILURE, retry.why)
    proposal = facts.count(room, min(room.under_limit, retry.scheduled_layers), Cause.FAILURE, retry.why)
    return held_to_least_share(facts, replace(proposal, teaches=not is_explained))


def _has_no_room(room: Room, failed: Placement) -> bool:
    """An own fit of no layers shows that the card was full."""
    return not (failed.layers and room.sizing.fits(failed.layers, room.memory, 100, hopeful=True))


def _may_be_chance(room: Room, retry: _Retry) -> bool:
    is_safe_again = retry.failed.num_gpu is None or room.sizing.safe(retry.failed.layers, room.memory)
    return retry.kind is FailureKind.RUNNER_CRASH and is_safe_again


def _own_fit_comes_first(facts: Facts, room: Room, retry: _Retry) -> bool:
    # An own fit with no layer still puts a buffer on the card, and can fail for that.
    gains_layers = facts.prefers_own_fit and room.own_fit > 0
    return retry.is_first and gains_layers and replace(room, lessons=()).allows_own_fit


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
    facts = Facts(view, failed.options, survivor, view.ceiling, retries=True)
    decision = _after_failure(facts, failed, event.failure.kind, event.retry)
    if decision.action in (Action.GIVE_UP, Action.REFUSE):
        _leave_behind(view, failed, is_broken=survivor is None)
    if decision.action is Action.GIVE_UP:
        return _given_up(event)
    outcome = carry_out(*_with_less_context(facts, failed, decision))
    if outcome.placement and is_about_the_gpu:
        _count_strike(outcome.placement, failed)
    return outcome


def _with_less_context(facts: Facts, failed: Placement, decision: Decision) -> Plan:
    """In place of a first step down, where the reading shows that another program has taken the memory."""
    is_explained = facts.room is not None and facts.has_grown(failed) and decision.cause is Cause.FAILURE
    if failed.strikes or not is_explained:
        return Plan(facts, decision)
    other_facts, other = cheapest(Plan(facts, decision))
    return Plan(other_facts, replace(other, cause=decision.cause, reason=decision.reason))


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
