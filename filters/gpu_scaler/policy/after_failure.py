"""What to try after a completion failed.

GPU memory     Step down, to what a fresh reading allows. Where the reading explains nothing, the steps
               grow. The last retry is on the CPU. Where Ollama's own fit beats a count, that comes first.
               On a roomy card, the first retry is unchanged.
A crash        The same if memory was tight or unknown. Otherwise once unchanged, and then down. With
               2 GiB to spare, memory is ruled out, and that one retry is all. An only retry is on the CPU.
System memory  Never down. Lift the filter's own limit if there is one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpu_scaler.core.cards import Card
from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.state import UNSIZED_LAYERS, Cause, Placement
from gpu_scaler.policy.eviction import eviction
from gpu_scaler.policy.facts import Facts, FailedAttempt
from gpu_scaler.policy.limits import Limits
from gpu_scaler.policy.other_programs import has_grown
from gpu_scaler.policy.proposal import Method, Proposal, count_in, own_fit_in
from gpu_scaler.policy.room import Room
from vram_estimator.units import MIB

_WHAT_HAPPENED = {FailureKind.GPU_MEMORY: "The GPU ran out of memory", FailureKind.RUNNER_CRASH: "The model crashed"}
_LIFTED_PERCENT = 99
_PLENTY_BYTES, _BEYOND_DOUBT_BYTES = 1536 * MIB, 2048 * MIB
_GIVE_UP = Proposal(Method.GIVE_UP)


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


def after_failure(facts: Facts, limits: Limits, attempt: FailedAttempt) -> Proposal:
    """The reading in `facts` is from after the runner died."""
    valves, failed = facts.valves, attempt.placement
    if attempt.kind is FailureKind.UNRELATED or attempt.retry >= valves.max_retries:
        return _GIVE_UP
    if attempt.kind is FailureKind.SYSTEM_MEMORY:
        return _lift(limits, failed)
    # Other requests may have failed under the placements before this one.
    number = max(attempt.retry, failed.strikes)
    if failed.num_gpu == 0:
        return _GIVE_UP if number else Proposal(Method.REPEAT, cause=failed.cause)
    first_failed = failed.first_failed_layers if failed.strikes else failed.layers
    scheduled = scheduled_layers(first_failed, valves.scaling_step, number, valves.max_retries)
    retry = _Retry(
        failed=failed,
        kind=attempt.kind,
        why=_WHAT_HAPPENED[attempt.kind],
        is_first=number == 0 and valves.max_retries > 1,
        scheduled_layers=min(scheduled, failed.layers - valves.scaling_step),
        first_failed_layers=first_failed,
    )
    if not limits.room:
        return _with_no_reading(facts, limits, retry)
    can_spare_a_retry = valves.max_retries > 1
    if can_spare_a_retry and (proposal := _on_a_roomy_card(limits.room, attempt, retry)):
        return proposal
    return _by_the_reading(facts, limits, limits.room, retry)


def _has_left_free(room: Room, retry: _Retry, enough_bytes: Callable[[Card], int]) -> bool:
    layers, memory = retry.first_failed_layers, room.memory
    cards = zip(memory.cards, memory.room_bytes, room.sizing.need_bytes(layers, memory.room_bytes), strict=True)
    # With no layer placed, any card may have been asked for a buffer.
    has_enough = all(free - need >= enough_bytes(card) for card, free, need in cards if need or not layers)
    return has_enough and room.fits_under_limit(layers) and room.sizing.safe(layers, memory)


def _on_a_roomy_card(room: Room, attempt: FailedAttempt, retry: _Retry) -> Proposal | None:
    if not _has_left_free(room, retry, lambda card: min(_PLENTY_BYTES, card.total_bytes // 2)):
        return None
    repeat = Proposal(Method.REPEAT, cause=retry.failed.cause)
    if attempt.kind is FailureKind.GPU_MEMORY:
        # Another program may have filled the card for a moment.
        return repeat if retry.is_first else None
    if not (attempt.retry and retry.failed.strikes):
        return repeat
    # Ollama does not always say that a runner died for lack of memory, so giving up takes a wider margin.
    return _GIVE_UP if _has_left_free(room, retry, lambda _: _BEYOND_DOUBT_BYTES) else None


def _lift(limits: Limits, failed: Placement) -> Proposal:
    is_our_count = failed.num_gpu is not None and failed.cause not in (Cause.USER, Cause.LIFTED)
    if not is_our_count or failed.layers >= limits.allowed_layers:
        return _GIVE_UP
    why = "There is too little system memory to keep to the GPU limit"
    if not limits.room:
        return Proposal(Method.PROBE, limits.allowed_layers, Cause.LIFTED, why)
    room = replace(limits.room, spares_others=False)
    layers = room.lowered_to_safe(min(room.sizing.most_under(room.memory, _LIFTED_PERCENT), limits.allowed_layers))
    return count_in(room, layers, Cause.LIFTED, why) if layers > failed.layers else _GIVE_UP


def _with_no_reading(facts: Facts, limits: Limits, retry: _Retry) -> Proposal:
    if facts.claimed_for:
        return Proposal(Method.PROBE, 0, Cause.FAILURE, retry.why)
    if not facts.sizing:
        return Proposal(Method.PROBE, UNSIZED_LAYERS if retry.is_first else 0, Cause.FAILURE, retry.why)
    if retry.is_first and limits.prefers_own_fit:
        return Proposal(Method.OWN_FIT, retry.failed.layers, Cause.FAILURE, retry.why)
    return Proposal(Method.PROBE, retry.scheduled_layers, Cause.FAILURE, retry.why)


def _by_the_reading(facts: Facts, limits: Limits, room: Room, retry: _Retry) -> Proposal:
    failed = retry.failed
    is_tight = not room.fits_under_limit(failed.layers)
    if is_tight and not facts.is_small_job and (proposal := eviction(facts, retry.why)):
        return proposal
    another_grew = has_grown(facts, failed, room.memory)
    is_explained = _has_no_room(room, failed) or (is_tight and another_grew)
    if retry.is_first and not is_tight and _may_be_chance(room, retry):
        return Proposal(Method.REPEAT, cause=failed.cause)
    if (is_explained or another_grew) and _own_fit_comes_first(limits, room, retry):
        return own_fit_in(room, Cause.FAILURE, retry.why)
    layers = min(room.under_limit, retry.scheduled_layers)
    return count_in(room, layers, Cause.FAILURE, retry.why, teaches=not is_explained)


def _has_no_room(room: Room, failed: Placement) -> bool:
    """An own fit of no layers shows that the card was full."""
    return not (failed.layers and room.sizing.fits(failed.layers, room.memory, 100, hopeful=True))


def _may_be_chance(room: Room, retry: _Retry) -> bool:
    is_safe_again = retry.failed.num_gpu is None or room.sizing.safe(retry.failed.layers, room.memory)
    return retry.kind is FailureKind.RUNNER_CRASH and is_safe_again


def _own_fit_comes_first(limits: Limits, room: Room, retry: _Retry) -> bool:
    # An own fit with no layer still puts a buffer on the card, and can fail for that.
    gains_layers = limits.prefers_own_fit and room.own_fit > 0
    return retry.is_first and gains_layers and replace(room, lessons=()).allows_own_fit
