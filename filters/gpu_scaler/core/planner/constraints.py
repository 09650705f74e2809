"""What strikes a plan out. Each constraint is one predicate and one line of a table, and knows no other.

LIMITS hold for every plan. RESTRAINTS hold only while changing nothing is possible too: they keep the filter from
reloading for too little, or too soon. A request that waits is planned afresh, so only FOR_A_WAIT holds for that plan.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.memory.cards import Card
from gpu_scaler.core.memory.series import CALM_RANGE_BYTES, WAVER_BYTES, has_spilled
from gpu_scaler.core.planner.situation import LONGEST_WAIT_SECONDS, Plan, Setback, Situation, Way
from gpu_scaler.core.state.ledger import Cause, HoldKind, Lesson
from gpu_scaler.core.state.observation import Leeway
from gpu_scaler.core.state.view import LESSON_SECONDS
from vram_estimator.units import MIB

# What a computation may take besides the buffers that were reserved for it.
_MOST_COMPUTING_BYTES = 128 * MIB
_LEAST_ROOM_TO_START_BYTES = 256 * MIB
# With this much to spare, a failure may be chance. Ollama does not always say that a runner died for lack of memory,
# so ruling that out takes more.
_PLENTY_BYTES, _BEYOND_DOUBT_BYTES = 1536 * MIB, 2048 * MIB
# A user's count is tried as it is if the estimate, never checked against a load, is all that speaks against it.
_DOUBT_PERCENT = 10
# A reload holds up every request behind it. But a queue may never drain.
_BUSY_COOLDOWNS, _LEAST_BUSY_SECONDS = 5, 10
# It takes a moment for a promise to cover again what its program has let go of.
_PROMISE_SECONDS = 5


class Constraint(NamedTuple):
    is_met: Callable[[Situation, Plan], bool]
    # Why a plan is struck out. `s` stands for the situation.
    words: str
    # Of the placement that is made because this has struck out the unchanged plan.
    cause: Cause = Cause.PRESSURE

    def in_words(self, situation: Situation) -> str:
        return self.words.format(s=situation)


# What the user and the admin ask for


def _keeps_to_the_ceiling(situation: Situation, plan: Plan) -> bool:
    return situation.layers_on_the_gpu(plan) <= situation.allowed_layers


def _has_the_least_share(situation: Situation, plan: Plan) -> bool:
    """On a retry, only a step down by the filter is refused."""
    makes_way = situation.is_small_job and bool(situation.neighbours or situation.waiting_programs)
    is_no_step = situation.setback is not None and (plan.is_unchanged or plan.way is Way.OWN_FIT)
    may_find_more_room = any(other.most_bytes > other.least_bytes for other in (*plan.leavers, *plan.displaced))
    return makes_way or is_no_step or may_find_more_room or not situation.are_too_few(situation.most_layers_of(plan))


def grows_for_free(situation: Situation, plan: Plan) -> bool:
    """Whether the model has as many layers as it would with the context that was asked for. A retry keeps its own."""
    if plan.way is Way.KEEP or situation.setback or not (situation.is_grown(plan) and plan.sizing):
        return True
    if not (usual := situation.view.sizing(situation.view.asked_options)):
        return True
    memory, running = plan.memory, situation.running
    allowed, is_read = situation.allowed_layers, situation.has_a_reading
    if plan.num_gpu is not None and is_read and memory:
        return plan.layers >= min(allowed, usual.own_fit(memory), usual.most_under(memory, situation.limit_percent))
    if plan.num_gpu == 0:
        return not allowed or bool(situation.waiting_programs) or bool(running and not running.layers)
    rooms = [usual.room_that_ollama_sees(memory)] if memory else []
    # With no reading, a whole model gets a try, unless one has just gone wrong.
    is_known_to_be_tight = not running or running.is_partial or situation.view.has_a_costly_context
    if not is_read and is_known_to_be_tight and situation.state.tight_room_bytes:
        rooms.append((situation.state.tight_room_bytes,))
    kept = ((plan.sizing.layers_kept(room), usual.layers_kept(room)) for room in rooms)
    return plan.layers > 0 and all(min(allowed, ours) >= min(allowed, its) for ours, its in kept)


def _leaves_the_pins(situation: Situation, plan: Plan) -> bool:
    """Ollama offloads experts only after evicting every other model. Small pins fit into its reserve afterwards."""
    if not (pins := [other for other in plan.displaced if other.is_pinned]) or situation.lacks_ram:
        return True
    is_expert_offload = plan.way is Way.OWN_FIT and situation.offloads_experts and plan.layers < situation.total_layers
    reserve_bytes = plan.sizing.scheduler.reserve_bytes if plan.sizing and is_expert_offload else -1
    return sum(pin.most_bytes for pin in pins) <= reserve_bytes


def _needs_no_reply_to_end(situation: Situation, plan: Plan) -> bool:
    """Ollama would wait for that however long it takes. Where the filter has the model leave, the wait is bounded."""
    return plan.is_unchanged or not (situation.has_a_reading and any(other.is_busy for other in plan.displaced))


def _fits_beside_the_holds(situation: Situation, plan: Plan) -> bool:
    """Another model's load moves no model that is loaded. With no reading, even a probe would take the memory."""
    # Where Ollama's own fit is expected to place nothing, it still computes on the card, and may find room after all.
    layers = max(situation.most_layers_of(plan), 1 if plan.way is Way.OWN_FIT else 0)
    if not (situation.waiting_programs and layers):
        return True
    if not (situation.has_a_reading and plan.sizing and plan.memory):
        return False
    if plan.way is Way.KEEP:
        return sum(card.free_bytes for card in plan.memory.cards) >= plan.memory.claimed_bytes
    # A fit that missed by a hair would have to be undone at once.
    doubt_bytes = plan.memory.noise_bytes if plan.way is Way.OWN_FIT and plan.layers < situation.total_layers else 0
    memory = replace(plan.memory, claimed_bytes=plan.memory.claimed_bytes + doubt_bytes)
    return not plan.sizing.excess_bytes(layers, plan.num_gpu, memory, 100)


def _does_what_no_count_can(situation: Situation, plan: Plan) -> bool:
    """Ollama's own fit moves experts before layers, keeps a vision tower on the card, and fills each of two cards."""
    is_better = bool(plan.sizing and plan.sizing.scheduler.fits_itself_better) or situation.has_several_cards
    return plan.way is Way.OWN_FIT and plan.layers > 0 and is_better


def _may_use_the_tolerance(situation: Situation, plan: Plan) -> bool:
    """Going back above the limit is for when the program that forced a step has gone, and not for when it dips."""
    if situation.is_small_job and plan.memory and not plan.memory.fails_when_full:
        # Ollama keeps no reserve on such a card, and a title is not worth a spill at another program's first step.
        return False
    running, room_bytes = situation.running, sum(plan.memory.room_bytes) if plan.memory else 0
    is_contested = situation.stepping_down_from or (running and room_bytes + CALM_RANGE_BYTES < running.calm_room_bytes)
    is_not_ours = plan.way is Way.OWN_FIT or situation.is_as_asked(plan)
    return plan.is_unchanged or _does_what_no_count_can(situation, plan) or (is_not_ours and not is_contested)


def _keeps_under_the_limit(situation: Situation, plan: Plan) -> bool:
    sizing, memory, tolerated = plan.sizing, plan.memory, situation.valves.tolerated_percent
    if not (sizing and memory and plan.layers) or (tolerated >= 100 and not situation.has_a_reading):
        return True
    if plan.way is Way.KEEP:
        was_lifted = situation.kept is not None and situation.kept.cause is Cause.LIFTED
        return was_lifted or situation.has_a_reading or sizing.fits(plan.layers, memory, tolerated)
    if situation.may_spill(plan):
        return True
    if situation.lacks_ram or not _may_use_the_tolerance(situation, plan):
        return not sizing.excess_bytes(plan.layers, plan.num_gpu, memory, situation.limit_percent)
    # Where a card spills, no retry corrects a hope that was too bold.
    may_hope = tolerated >= 100 and memory.fails_when_full
    is_hopeful = may_hope and not (plan.way is Way.COUNT and _has_failed_before(situation, plan))
    fits = not sizing.excess_bytes(plan.layers, plan.num_gpu, memory, tolerated, is_hopeful)
    return fits or (plan.way is Way.COUNT and is_hopeful and _is_worth_a_try(situation, plan))


def _has_failed_before(situation: Situation, plan: Plan) -> bool:
    failed_ceiling = situation.state.failed_ceiling
    return failed_ceiling is not None and plan.layers >= failed_ceiling


def _is_worth_a_try(situation: Situation, plan: Plan) -> bool:
    sizing, memory = plan.sizing, plan.memory
    assert sizing and memory
    least_need_bytes = sizing.pricing.estimate(plan.layers).gpu_bytes * (100 - _DOUBT_PERCENT) // 100
    return not sizing.measured and least_need_bytes <= sum(memory.unclaimed_bytes)


# What the card and Ollama can bear


def _is_not_under_pressure(situation: Situation, plan: Plan) -> bool:
    """A crash costs little more than the move that would prevent it, so only one that is likely is prevented."""
    kept, memory, valves = situation.kept, plan.memory, situation.valves
    if not (plan.way is Way.KEEP and situation.has_a_reading and memory and kept and kept.layers):
        return True
    if kept.cause is Cause.LIFTED or memory.used_percent <= valves.scaling_start:
        return True
    has_grown_much = situation.growth_bytes(kept) > CALM_RANGE_BYTES
    if memory.is_overflowing and kept.may_spill:
        return situation.may_spill(plan) and not situation.has_grown(kept)
    if memory.is_overflowing and (has_spilled(memory.is_full, situation.growth_bytes(kept)) or kept.has_overflowed):
        return False
    is_squeezed = memory.headroom_bytes(100) < _MOST_COMPUTING_BYTES and has_grown_much
    is_filled = memory.is_full and situation.has_grown(kept)
    return memory.used_percent <= valves.tolerated_percent and not (is_squeezed or is_filled)


def _moves_no_layer_in_vain(situation: Situation, plan: Plan) -> bool:
    if plan.is_unchanged or not situation.is_in_ram_anyway:
        return True
    return situation.is_as_asked(plan) and plan.layers >= min(situation.allowed_layers, situation.unchanged.layers)


def _can_start(situation: Situation, plan: Plan) -> bool:
    """llama-server's own fit computes on the card even with no layer there, and fails if it has no room for that."""
    if not (plan.way is Way.OWN_FIT and situation.has_a_reading and plan.sizing and plan.memory):
        return True
    return not plan.sizing.engine.fits_itself or max(plan.memory.room_bytes) >= _LEAST_ROOM_TO_START_BYTES


def _cannot_hang_ollama(situation: Situation, plan: Plan) -> bool:
    """With no reading, a user's count is probed for if it has failed, was lowered, or passes the stated size."""
    if not (plan.way is Way.COUNT and plan.layers and plan.sizing):
        return True
    if situation.has_a_reading and plan.memory:
        return plan.sizing.scheduler.obeys(plan.layers, plan.memory.sure_room_bytes)
    last, loaded = situation.state.placement, situation.loaded
    if not situation.is_as_asked(plan) or (loaded and plan.layers < loaded.layers):
        return True
    was_lowered = bool(last and last.room_bytes and last.cause is not Cause.USER and last.layers < plan.layers)
    is_too_large = plan.memory is not None and plan.sizing.own_fit(plan.memory) < plan.layers
    return not (_has_failed_before(situation, plan) or was_lowered or is_too_large)


def _fits_beside_other_models(situation: Situation, plan: Plan) -> bool:
    """From 0.30 on, Ollama evicts nothing for a partial count. With no reading, an idle model may be in its way."""
    sizing, is_partial = plan.sizing, plan.way is Way.COUNT and 0 < plan.layers < situation.total_layers
    if situation.has_a_reading or situation.loaded or not (is_partial and sizing and sizing.engine.fits_itself):
        return True
    idle = (other for other in situation.neighbours if not (other.is_busy or other.is_pinned or other in plan.leavers))
    fits_in_the_reserve = sum(sizing.need_bytes(plan.layers)) <= sizing.scheduler.reserve_bytes + CALM_RANGE_BYTES
    is_ours = not situation.is_as_asked(plan)
    in_the_way = [other for other in idle if other.most_bytes and (is_ours or other in plan.displaced)]
    return fits_in_the_reserve or not (in_the_way and situation.valves.unload_idle_models)


# What earlier loads and replies have shown


def _keeps_to_the_lessons(situation: Situation, plan: Plan) -> bool:
    """Those of all active conversations. A retry goes by its own failure, and a lack of RAM goes before them."""
    sizing, memory, state = plan.sizing, plan.memory, situation.state
    was_lifted = plan.way is Way.KEEP and situation.kept is not None and situation.kept.cause is Cause.LIFTED
    if not (situation.has_a_reading and sizing and memory) or situation.setback or was_lifted:
        return True

    def holds(lesson: Lesson) -> bool:
        is_for_this_context = situation.view.request.leeway is Leeway.ANY or lesson.context == sizing.context
        is_fresh = abs(situation.now - lesson.learned_at) < LESSON_SECONDS
        return is_for_this_context and is_fresh and lesson.digest == state.digest

    def most_layers(lesson: Lesson) -> int:
        spare_bytes = sum(memory.room_bytes if plan.way is Way.KEEP else memory.unclaimed_bytes) - lesson.free_bytes
        is_as_it_was = abs(spare_bytes - sum(sizing.need_bytes(lesson.layers))) <= 2 * memory.noise_bytes
        return lesson.layers if is_as_it_was else sizing.most_within(spare_bytes)

    lessons = (demand.lesson for demand in state.demands.values() if demand.lesson)
    return all(plan.layers <= most_layers(lesson) for lesson in lessons if holds(lesson))


def _keeps_to_a_step_that_worked(situation: Situation, plan: Plan) -> bool:
    """With no reading, that stands in for a lesson while it is recent."""
    last = situation.state.placement
    if situation.has_a_reading or situation.loaded or situation.setback or not (last and situation.is_recent(last)):
        return True
    has_worked = last.cause is Cause.FAILURE and last.num_gpu is not None and not last.broken
    return not has_worked or situation.most_layers_of(plan) <= last.layers


def _heeds_a_slow_reply(situation: Situation, plan: Plan) -> bool:
    slow = situation.state.slow_reply
    if situation.has_a_reading or not slow or slow.has_helped is False or situation.now >= slow.until:
        return True
    return situation.most_layers_of(plan) <= slow.layers


def _left_free(situation: Situation, plan: Plan, layers: int, enough_bytes: Callable[[Card], int]) -> bool:
    sizing, memory = situation.sizing, plan.memory
    if not (situation.has_a_reading and sizing and memory and sizing.fits(layers, memory, situation.limit_percent)):
        return False
    cards = zip(memory.cards, memory.room_bytes, sizing.need_bytes(layers, memory), strict=True)
    # With no layer placed, any card may have been asked for a buffer.
    return all(free - need >= enough_bytes(card) for card, free, need in cards if need or not layers)


def _may_have_been_chance(situation: Situation, plan: Plan, setback: Setback) -> bool:
    """Another program may have filled the card for a moment, and runners crash for other causes too."""
    failed, has_a_retry_to_spare = setback.placement, situation.valves.max_retries > 1
    if failed.num_gpu == 0:
        return not setback.number
    is_roomy = _left_free(
        situation, plan, setback.first_failed_layers, lambda c: min(_PLENTY_BYTES, c.total_bytes // 2)
    )
    if setback.kind is FailureKind.GPU_MEMORY:
        return is_roomy and setback.is_first
    is_new_to_this_request = has_a_retry_to_spare and not (setback.retries and failed.strikes)
    is_under_the_limit = _left_free(situation, plan, failed.layers, lambda _: 0)
    return (is_roomy and is_new_to_this_request) or (is_under_the_limit and setback.is_first)


def _can_mend_the_failure(situation: Situation, plan: Plan) -> bool:
    if not (setback := situation.setback):
        return True
    failed = setback.placement
    if situation.lacks_ram:
        is_our_count = failed.num_gpu is not None and failed.cause not in (Cause.USER, Cause.LIFTED)
        return is_our_count and situation.most_layers_of(plan) > failed.layers and plan.options == failed.options
    if plan.is_unchanged:
        return _may_have_been_chance(situation, plan, setback)
    had_room = _left_free(situation, plan, setback.first_failed_layers, lambda _: _BEYOND_DOUBT_BYTES)
    is_memory_ruled_out = had_room and setback.kind is FailureKind.RUNNER_CRASH and setback.number and not plan.leavers
    # Less context is a remedy only where the reading shows that another program has taken the memory.
    is_a_remedy = plan.options == failed.options or (not failed.strikes and situation.has_grown(failed))
    return is_a_remedy and failed.num_gpu != 0 and not is_memory_ruled_out


def _steps_down(situation: Situation, plan: Plan) -> bool:
    """By a step at least, and further with each retry. Ollama's own fit may adapt to a program that has grown."""
    earlier, setback = situation.stepping_down_from, situation.setback
    if not earlier or plan.way is Way.KEEP or (setback and plan.is_unchanged):
        return True
    has_a_new_cause = situation.has_grown(earlier) and not earlier.has_overflowed
    if setback:
        has_a_new_cause = setback.is_first and (has_a_new_cause or not situation.has_a_reading)
    if has_a_new_cause and _does_what_no_count_can(situation, plan) and not plan.is_unchanged:
        return True
    most = setback.most_layers if setback else max(0, earlier.layers - situation.valves.scaling_step)
    as_it_was = situation.view.sizing(earlier.options)
    if situation.view.reuses(earlier, plan.options) or not (plan.sizing and as_it_was):
        return situation.most_layers_of(plan) <= most and not (setback and plan.way is Way.OWN_FIT)
    return sum(plan.sizing.need_bytes(situation.most_layers_of(plan))) <= sum(as_it_was.need_bytes(most))


LEAST_SHARE = Constraint(_has_the_least_share, "The admin asks for {s.valves.min_gpu_percent:g}% of the layers")
MEMORY_LIMIT = Constraint(_keeps_under_the_limit, "Keeping GPU memory under {s.valves.scaling_start:g}%")
HANG = Constraint(_cannot_hang_ollama, "The GPU has no room for that many layers")
LESSON_WORDS = "This model ran out of GPU memory earlier"
LIMITS = (
    Constraint(_keeps_to_the_ceiling, "num_gpu is {s.ceiling}", Cause.USER),
    Constraint(_can_mend_the_failure, "It would fail as before", Cause.FAILURE),
    Constraint(_moves_no_layer_in_vain, "A layer on the CPU frees nothing, since the GPU's memory is the RAM"),
    Constraint(_fits_beside_the_holds, "GPU memory is set aside for {s.waiting_for}"),
    Constraint(_is_not_under_pressure, "GPU memory is {s.memory.used_percent:.0f}% full"),
    Constraint(_steps_down, "GPU memory was full"),
    Constraint(_heeds_a_slow_reply, "{s.state.slow_reply.in_words}"),
    Constraint(_keeps_to_a_step_that_worked, LESSON_WORDS, Cause.FAILURE),
    Constraint(_keeps_to_the_lessons, LESSON_WORDS, Cause.LESSON),
    Constraint(grows_for_free, "A longer context would cost layers"),
    Constraint(_leaves_the_pins, "Leaving room for {s.staying_models}"),
    Constraint(_needs_no_reply_to_end, "Another model is answering"),
    Constraint(_can_start, "Other programs have filled the GPU"),
    MEMORY_LIMIT,
    HANG,
    Constraint(_fits_beside_other_models, "Another model is using the GPU"),
    LEAST_SHARE,
)


# Restraints


def _gains_a_step(situation: Situation, plan: Plan) -> bool:
    unchanged, layers = situation.unchanged, situation.unchanged.layers
    is_a_gain = (
        plan.layers - layers >= situation.valves.scaling_step or layers < plan.layers == situation.allowed_layers
    )
    spares_a_model = len(plan.displaced) + len(plan.leavers) < len(unchanged.displaced)
    has_more_context = situation.is_grown(plan) and plan.options != unchanged.options
    is_for_another_end = (
        plan.layers < layers or layers >= situation.allowed_layers or spares_a_model or has_more_context
    )
    return is_a_gain or is_for_another_end


def _is_no_bolder_than_ollama(situation: Situation, plan: Plan) -> bool:
    """A fuller card leaves less for whatever starts next, so only an admin can ask for that."""
    is_our_count = plan.way is Way.COUNT and not situation.is_as_asked(plan)
    is_a_first_load = not (situation.kept or situation.may_outdo_ollama)
    return not (is_our_count and is_a_first_load and plan.layers > situation.unchanged.layers)


def _leaves_a_quiet_card_to_ollama(situation: Situation, plan: Plan) -> bool:
    unchanged = situation.unchanged
    makes_way = situation.is_small_job and any(map(situation.view.is_in_use, situation.neighbours))
    makes_way |= situation.is_behind_a_person and any(other.is_busy for other in unchanged.displaced)
    if not situation.is_quiet or plan.chance < 1 or (makes_way and plan.layers <= unchanged.layers):
        return True
    is_beyond_ollama = plan.options != unchanged.options or bool(plan.leavers)
    evicts_for_ollama = any(leaver in situation.neighbours for leaver in plan.leavers)
    has_a_cause = situation.is_far_more(plan.layers, unchanged.layers) or (is_beyond_ollama and not evicts_for_ollama)
    return has_a_cause and (situation.is_as_asked(plan) or plan.way is not Way.COUNT)


def _has_cooled_down(situation: Situation, plan: Plan) -> bool:
    """What is known to have ended needs no wait. Otherwise the memory must have been free for the whole cool-down."""
    kept, view, seconds, unchanged = situation.kept, situation.view, situation.cooldown_seconds, situation.unchanged
    if not kept or plan.layers <= unchanged.layers:
        return True
    has_ended = view.has_been_vacated_since(kept) and view.ledger.vacated_at > situation.now - seconds
    if has_ended or view.observation.asked_to_leave or any(not leaver.row for leaver in plan.leavers):
        return True
    if _has_made_do_beside_a_promise(situation):
        return _has_room_lasted(situation, plan, situation.now - min(seconds, _PROMISE_SECONDS))
    if (view.fellow_holds() and not view.request.is_a_batch) or view.other_loads():
        seconds = max(_LEAST_BUSY_SECONDS, _BUSY_COOLDOWNS * seconds)
    elif kept.cause is Cause.PRESSURE or plan.leavers or plan.options != unchanged.options:
        # The reading alone tells when the cause of these is over.
        since = situation.now - seconds
        return _has_room_lasted(situation, plan, max(since, kept.made_at) if kept.cause is Cause.PRESSURE else since)
    return situation.now - kept.made_at >= seconds and _has_room_lasted(situation, plan, situation.now - seconds)


def _has_made_do_beside_a_promise(situation: Situation) -> bool:
    """A program that has been promised less since then is still protected by that promise."""
    kept, promises = situation.kept, situation.waiting_programs.values()
    assert kept
    is_for_a_promise = any(hold.kind is HoldKind.ORDER and hold.since <= kept.made_at for hold in promises)
    is_first_raise = kept.cause is Cause.PRESSURE and not situation.state.wasted_raises
    return situation.has_a_reading and is_for_a_promise and is_first_raise


def _has_room_lasted(situation: Situation, plan: Plan, since: float) -> bool:
    sizing, memory, kept = plan.sizing, plan.memory, situation.kept
    assert kept
    if not (situation.has_a_reading and sizing and memory):
        # One missed reading does not undo what was decided with a sensor.
        return not kept.room_bytes or situation.now - (situation.state.blind_since or 0) >= situation.cooldown_seconds
    if not (lasting_bytes := situation.view.free_through(since)):
        return situation.growth_bytes(kept) >= -WAVER_BYTES
    passing = [card.free_bytes - free for card, free in zip(situation.view.reading or (), lasting_bytes, strict=True)]
    at_its_fullest = memory.with_room(
        [max(0, room - n) for room, n in zip(memory.unclaimed_bytes, passing, strict=True)]
    )
    would_have_fitted = (
        sizing.fits(plan.layers, at_its_fullest, situation.limit_percent) and plan.options == situation.options
    )
    return sum(passing) <= WAVER_BYTES or would_have_fitted


def _is_over_soon(situation: Situation, plan: Plan) -> bool:
    return not plan.awaited or situation.awaited_seconds + plan.awaited.seconds_left < LONGEST_WAIT_SECONDS


RESTRAINTS = (
    Constraint(_gains_a_step, "It gains less than a step of {s.valves.scaling_step} layers"),
    Constraint(_is_no_bolder_than_ollama, "The valve 'Spend reloads on more layers' is off"),
    Constraint(_leaves_a_quiet_card_to_ollama, "A quiet card is left to Ollama"),
    Constraint(_has_cooled_down, "The cool-down before a raise is not over"),
)
FOR_A_WAIT = (Constraint(_is_over_soon, f"No request waits for over {LONGEST_WAIT_SECONDS} s"),)


def is_at_ease(situation: Situation) -> bool:
    """Whether the model is loaded whole, and no other program presses on it."""
    whole = situation.kept is not None and situation.kept.layers >= situation.allowed_layers
    return whole and _is_not_under_pressure(situation, situation.unchanged)
