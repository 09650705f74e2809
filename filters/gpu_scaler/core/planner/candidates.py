"""The plans worth weighing: for each way to clear the card and each context, a few ways to place the layers."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from gpu_scaler.core.memory.series import CALM_RANGE_BYTES
from gpu_scaler.core.planner.constraints import grows_for_free
from gpu_scaler.core.planner.contexts import context_to_grow_to, longer_contexts, options_to_try, with_context
from gpu_scaler.core.planner.situation import LONGEST_WAIT_SECONDS, Plan, Situation, Way
from gpu_scaler.core.state.ledger import Cause
from gpu_scaler.core.state.observation import Occupant
from gpu_scaler.core.state.view import next_to_leave
from vram_estimator.units import GIB

# What a small card has free beside a desktop.
_LEAST_USUAL_ROOM_BYTES = 3 * GIB
_MOST_LEAVERS = 4
# That a model gets its layers back once the program that it made way for has ended.
_RETURN_CHANCE = 0.9

IsPossible = Callable[[Plan], bool]


def unchanged(situation: Situation, start: Plan | None = None) -> Plan:
    """What happens if the filter does nothing, or nothing more than `start`."""
    start = replace(start or _with_nobody_gone(situation), is_unchanged=True)
    if setback := situation.setback:
        failed = setback.placement
        way = Way.OWN_FIT if failed.num_gpu is None else Way.COUNT
        return replace(start, way=way, layers=failed.layers, num_gpu=failed.num_gpu)
    if kept := situation.kept:
        return replace(start, way=Way.KEEP, layers=kept.layers, num_gpu=kept.num_gpu)
    return _load(situation, start, situation.ceiling)


def candidates(situation: Situation, is_possible: IsPossible) -> Iterator[Plan]:
    """All but the unchanged plan. Those that change less come first, and so win a tie."""
    for start in _starts(situation):
        if start.leavers and (situation.kept or situation.setback):
            yield unchanged(situation, start)
        for options in options_to_try(situation):
            sized = replace(start, options=options, sizing=situation.view.sizing(options))
            loads = (_by_the_reading if situation.has_a_reading else _with_no_reading)(situation, sized, is_possible)
            yield from (plans := list(loads))
            is_whole = (plan.layers >= situation.allowed_layers and is_possible(plan) for plan in plans)
            if options != situation.options and any(is_whole):
                break
        if context_to_grow_to(situation):
            yield from _with_more_context(situation, start, is_possible)
    if awaited := situation.awaited:
        yield replace(_with_nobody_gone(situation), way=Way.OWN_FIT, layers=awaited.layers, awaited=awaited)


# Who leaves


def _with_nobody_gone(situation: Situation) -> Plan:
    return Plan(way=Way.KEEP, options=situation.options, sizing=situation.sizing, memory=situation.memory)


def _starts(situation: Situation) -> Iterator[Plan]:
    """With nobody gone, and then with one more gone each time."""
    yield (start := _with_nobody_gone(situation))
    for leaver in _in_leaving_order(situation)[:_MOST_LEAVERS]:
        yield (start := replace(_without(situation, start, leaver), leavers=(*start.leavers, leaver)))


def _in_leaving_order(situation: Situation) -> list[Occupant]:
    view, sizing, memory, valves = situation.view, situation.sizing, situation.memory, situation.valves
    # A tenant that goes on working under an order may be what the order is for.
    tenants = [] if situation.waiting_programs else view.other_tenants()
    others = [*view.other_models(), *tenants] if valves.share_gpu else situation.neighbours
    rest = [other for other in others if not other.is_pinned and other.key not in view.observation.asked_to_leave]
    need_bytes = sum(sizing.need_bytes(situation.allowed_layers)) if sizing else 0
    short_bytes = need_bytes - sum(memory.budget_bytes(valves.scaling_start)) if memory else 0
    order: list[Occupant] = []
    while leaver := next_to_leave(rest, short_bytes - sum(each.least_bytes for each in order), valves):
        order.append(leaver)
        rest.remove(leaver)
    # For a load, Ollama too waits until a model has ended its reply. But it would evict an idle pin first.
    needs_a_load = not (situation.loaded or situation.setback or situation.is_background_work)
    may_wait = valves.unload_idle_models and needs_a_load and situation.waited_seconds < LONGEST_WAIT_SECONDS
    return order + [other for other in rest if may_wait and other.most_bytes and other in situation.neighbours]


def _without(situation: Situation, plan: Plan, other: Occupant) -> Plan:
    """What another tenant holds is known only once it has let go, so it may be all that other programs do."""
    if not (plan.memory and situation.has_a_reading):
        return plan
    is_the_first_tenant = not other.row and all(leaver.row for leaver in plan.leavers)
    size_bytes = other.least_bytes if other.row else situation.others_bytes if is_the_first_tenant else 0
    listed_bytes = other.row.vram_bytes if other.row and other in situation.neighbours else 0
    return replace(plan, memory=plan.memory.after_freeing(size_bytes, listed_bytes))


def _staying(situation: Situation, plan: Plan) -> list[Occupant]:
    """In the order in which Ollama evicts them. It takes an idle pin before a busy model, and any may become busy."""
    staying = (other for other in situation.neighbours if other not in (*plan.leavers, *plan.displaced))
    return sorted(staying, key=lambda other: (not other.is_pinned, other.is_busy, other.row and other.row.expires_at))


def _after_ollamas_evictions(situation: Situation, plan: Plan, layers: int) -> Plan:
    staying = _staying(situation, plan)
    must_be_sure = any(other.is_pinned for other in staying)
    for other in staying:
        if not (layers and plan.sizing and plan.memory) or plan.sizing.spares_others(layers, plan.memory, must_be_sure):
            break
        plan = replace(_without(situation, plan, other), displaced=(*plan.displaced, other))
    return plan


# How the layers are placed


def _load(situation: Situation, start: Plan, num_gpu: int | None) -> Plan:
    """With no num_gpu, Ollama evicts every other model before it leaves a layer on the CPU."""
    asked = situation.total_layers if num_gpu is None else min(num_gpu, situation.total_layers)
    plan = replace(start, way=Way.OWN_FIT if num_gpu is None else Way.COUNT, num_gpu=num_gpu, layers=asked)
    if not situation.has_a_reading:
        return _with_guessed_layers(situation, plan)
    plan = _after_ollamas_evictions(situation, plan, asked)
    return _as_ollama_fits_it(situation, plan) if num_gpu is None else plan


def _chance_of_a_try(situation: Situation) -> float:
    """Each one that has gained nothing makes the next less likely to."""
    return 2 / (2 + situation.state.wasted_raises) ** 2


def _as_ollama_fits_it(situation: Situation, plan: Plan) -> Plan:
    """An estimate that was too hopeful for the loaded model will be so again, whatever the context."""
    kept, sizing, memory = situation.kept, situation.sizing, situation.memory
    assert plan.sizing and plan.memory and sizing and memory
    layers = plan.sizing.own_fit(plan.memory)
    is_comparable = kept and kept.num_gpu is None and kept.neighbour_bytes == situation.view.neighbour_bytes
    if not (kept and is_comparable and len(kept.room_bytes) == len(memory.cards)):
        return replace(plan, layers=layers)
    missing_layers = sizing.own_fit(memory.with_room(kept.room_bytes)) - kept.layers
    if situation.is_far_more(kept.layers + missing_layers, kept.layers):
        # Ollama may have lost sight of the card then.
        return replace(plan, layers=layers, chance=_chance_of_a_try(situation))
    if missing_layers <= 0:
        return replace(plan, layers=layers)
    in_less_room = plan.memory.with_room([room * 9 // 10 for room in plan.memory.room_bytes])
    has_room_to_spare = plan.sizing.own_fit(in_less_room) == layers
    return replace(plan, layers=layers if has_room_to_spare else max(0, layers - missing_layers))


def _by_the_reading(situation: Situation, start: Plan, is_possible: IsPossible) -> Iterator[Plan]:
    yield _load(situation, start, situation.ceiling)
    if situation.ceiling is not None:
        yield _load(situation, start, None)
    yield from _highest_count(situation, start, start, lambda plan: not plan.displaced and is_possible(plan))
    if (staying := _staying(situation, start)) and not any(other.is_pinned for other in staying):
        alone = _after_ollamas_evictions(situation, start, situation.total_layers)
        yield from _highest_count(situation, start, alone, is_possible) if alone.displaced else ()
    yield _load(situation, start, 0)


def _highest_count(situation: Situation, start: Plan, at_best: Plan, is_possible: IsPossible) -> Iterator[Plan]:
    """The highest count that is possible, if there is one."""
    sizing, memory = at_best.sizing, at_best.memory
    assert sizing and memory
    most = min(situation.allowed_layers, sizing.most_under(memory, situation.limit_percent))
    # A count that costs flash attention takes far more than the one above it.
    plans = (_load(situation, start, count) for count in range(most, 0, -1) if not sizing.pricing.loses_flash(count))
    if plan := next(filter(is_possible, plans), None):
        yield plan


def _with_no_reading(situation: Situation, start: Plan, is_possible: IsPossible) -> Iterator[Plan]:
    if not situation.kept or start.options != situation.options:
        yield _load(situation, start, situation.ceiling)
    if situation.ceiling is not None or situation.must_change or situation.kept:
        # No count hangs llama-server, and where a spill is the trouble, a probe would spill too.
        sends_the_count = situation.state.slow_reply and start.sizing and start.sizing.engine.fits_itself
        for count in range(situation.allowed_layers, 0, -1):
            way = Way.COUNT if sends_the_count and situation.must_change and not situation.setback else Way.PROBE
            if is_possible(
                plan := _with_guessed_layers(situation, replace(start, way=way, num_gpu=count, layers=count))
            ):
                yield plan
                break
    yield _load(situation, start, 0)


# How far the context grows


def _load_at(situation: Situation, start: Plan, num_gpu: int | None, context: int) -> Plan:
    options = with_context(situation, context)
    return _load(situation, replace(start, options=options, sizing=situation.view.sizing(options)), num_gpu)


def _with_more_context(situation: Situation, start: Plan, is_possible: IsPossible) -> Iterator[Plan]:
    """For each way to load the model, the longest that is possible: beside the other models, and at their expense.

    Where RAM or an unread card would have to hold it, no more is taken than is needed.
    """
    whole = [situation.allowed_layers] if situation.has_a_reading else []
    for num_gpu in dict.fromkeys([situation.ceiling, *whole, 0]):
        contexts = longer_contexts(
            situation, situation.has_a_reading and num_gpu != 0 and not situation.offloads_experts
        )
        load = partial(_load_at, situation, start, num_gpu)
        yield from _longest(contexts, load, lambda plan: is_possible(plan) and not plan.displaced)
        yield from _longest(contexts, load, is_possible) if _staying(situation, start) else ()


def _longest(contexts: range, load: Callable[[int], Plan], is_possible: IsPossible) -> Iterator[Plan]:
    if contexts and is_possible(plan := load(contexts[-1])):
        yield plan
    elif count := bisect_left(contexts, True, key=lambda context: not is_possible(load(context))):
        yield load(contexts[count - 1])


def could_grow(situation: Situation) -> bool:
    """Whether a reply that outgrew its context would find one that is a quarter longer, or as long as can be."""
    sizing, trained = situation.sizing, situation.sizing.pricing.profile.trained_context if situation.sizing else 0
    if not (sizing and situation.view.may_grow) or sizing.context >= trained or situation.is_background_work:
        return False
    context = min(trained, sizing.context * 5 // 4)
    plans = (_load_at(situation, _with_nobody_gone(situation), num_gpu, context) for num_gpu in (situation.ceiling, 0))
    return not situation.view.has_cost_layers(context) and any(grows_for_free(situation, plan) for plan in plans)


# What is believed with no reading


def _with_guessed_layers(situation: Situation, plan: Plan) -> Plan:
    if not (plan.layers and plan.sizing):
        return plan
    at_most = min(plan.layers, plan.sizing.own_fit(plan.memory)) if plan.memory else plan.layers
    plan = replace(plan, displaced=_likely_to_be_displaced(situation, plan))
    has_made_room = any(not leaver.row for leaver in plan.leavers) or situation.view.observation.asked_to_leave
    if has_made_room or situation.must_change or plan.way is Way.COUNT:
        return replace(plan, layers=at_most if plan.way is not Way.COUNT else plan.layers)
    if situation.kept and plan.options == situation.options:
        layers = min(at_most, _hoped_layers(situation))
        chance = _RETURN_CHANCE if _has_made_way_for_what_is_over(situation) else _chance_of_a_try(situation)
        return replace(plan, layers=layers, chance=chance)
    return replace(plan, layers=min(at_most, _layers_in_the_known_room(situation, plan)))


def _has_made_way_for_what_is_over(situation: Situation) -> bool:
    kept, state = situation.kept, situation.state
    assert kept
    has_had_more = kept.cause is Cause.PRESSURE and state.most_layers > kept.layers
    return has_had_more and situation.view.has_been_vacated_since(kept) and not state.wasted_raises


def _layers_in_the_known_room(situation: Situation, plan: Plan) -> int:
    view, running, room_bytes = situation.view, situation.running, situation.state.tight_room_bytes
    assert plan.sizing
    if surveyed_bytes := view.left_as_far_as_seen():
        return min(plan.sizing.scheduler.own_fit([surveyed_bytes]), plan.layers)
    if any(view.tenant_state(tenant.key).was_squeezed for tenant in view.other_tenants()):
        return 0
    if running and running.is_partial and (running.is_lowered or not running.layers or not room_bytes):
        return running.layers
    return plan.sizing.scheduler.own_fit([room_bytes]) if room_bytes else plan.layers


def _hoped_layers(situation: Situation) -> int:
    """Most models that are partly in RAM are simply too large, so it takes a sign that there has been more room."""
    kept, sizing, state = situation.kept, situation.sizing, situation.state
    assert kept and sizing
    is_nearly_back = kept.cause is Cause.RAISE and 0 < kept.calm_layers - kept.layers < situation.valves.scaling_step
    if situation.memory or (kept.is_lowered and not is_nearly_back):
        return situation.allowed_layers
    # Ollama keeps back more for some models than for others, and estimates differ in their errors.
    seen_bytes = max(state.most_room_bytes, situation.view.most_room_of_others * 3 // 4) - CALM_RANGE_BYTES
    card_bytes = max(seen_bytes, 0 if kept.layers else _LEAST_USUAL_ROOM_BYTES)
    room_bytes = card_bytes - max(kept.neighbour_bytes, situation.view.neighbour_bytes)
    return situation.allowed_layers if sizing.scheduler.own_fit([max(0, room_bytes)]) > kept.layers else kept.layers


def _likely_to_be_displaced(situation: Situation, plan: Plan) -> tuple[Occupant, ...]:
    """A model may be on the CPU because its user wants it there, which says nothing of the card."""
    on_the_gpu = tuple(other for other in _staying(situation, plan) if other.most_bytes and not other.is_pinned)
    is_card_full = any(other.row and other.row.vram_bytes < other.row.size_bytes for other in on_the_gpu)
    if plan.sizing and plan.memory and not is_card_full:
        free_bytes = max(0, sum(plan.memory.room_bytes) - sum(other.most_bytes for other in on_the_gpu))
        is_card_full = not plan.sizing.scheduler.spares_others(situation.total_layers, [free_bytes])
    return on_the_gpu if is_card_full or situation.state.displaces else ()
