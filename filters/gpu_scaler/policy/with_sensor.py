"""Where a model's layers go. No I/O, and the clock is an argument.

1. Send no num_gpu without a reason: it switches off Ollama's own fitting.
2. A placement that works is left alone up to the limit plus the tolerance, unless another program has grown.
3. Under pressure, unload idle models first. Then go, in one reload, to the most layers that fit under the
   limit, and down by at least one step.
4. Raise only for a worthwhile gain that lasted through the whole wait, and while the model is idle.
5. A user's num_gpu is a ceiling, and so is the lesson of every active conversation.
6. Without a sensor, never send a count that Ollama has not just placed by itself.
7. From 0.30 on, Ollama's own fit is not bettered by a reload until memory has been freed.
"""

from dataclasses import replace

from gpu_scaler.domain.memory import Memory
from gpu_scaler.domain.sizing import Sizing
from gpu_scaler.domain.state import Cause, Placement
from gpu_scaler.policy.facts import Action, Decision, Facts, wait_seconds

# On Windows a card this full has begun to spill into shared memory.
_SPILL_PERCENT = 97
# A second step down that is small, or soon after the first, leaves this much room. Or every new peak would reload.
_GROWTH_POINTS = 2
_LESSON_REASON = "This model ran out of GPU memory earlier"


def decide(facts: Facts) -> Decision:
    decision = _sighted(facts, facts.sizing, facts.memory) if facts.sizing and facts.memory else _blind(facts)
    return refusal(facts, decision) or decision


def refusal(facts: Facts, decision: Decision) -> Decision | None:
    if decision.action is Action.EVICT or not _too_few(facts, decision.layers):
        return None
    reason = (
        f"The GPU is busy: only {decision.layers} of this model's {facts.total_layers} layers fit on it, and the "
        f"admin asks for at least {facts.valves.min_gpu_percent:g}%. Try again later, or choose a smaller model."
    )
    return Decision(Action.REFUSE, decision.layers, reason=reason)


def _too_few(facts: Facts, layers: int) -> bool:
    return layers < facts.allowed_layers and 100 * layers < facts.valves.min_gpu_percent * facts.total_layers


def _keep(loaded: Placement) -> Decision:
    return Decision(Action.KEEP, loaded.layers, loaded.num_gpu, loaded.cause)


def _as_asked(facts: Facts) -> Decision:
    cause = Cause.OLLAMA if facts.ceiling is None else Cause.USER
    return Decision(Action.LOAD, facts.allowed_layers, facts.ceiling, cause)


def _user_changed_count(facts: Facts, loaded: Placement) -> bool:
    if facts.ceiling is None:
        return False
    return facts.allowed_layers < loaded.layers or (
        loaded.cause is Cause.USER and facts.allowed_layers > (loaded.num_gpu or 0)
    )


def _has_waited(facts: Facts, loaded: Placement) -> bool:
    return facts.may_raise and facts.now - loaded.made_at >= wait_seconds(facts.valves, facts.state)


def _worthwhile(facts: Facts, layers: int, target: int) -> bool:
    step = max(facts.valves.scaling_step, facts.total_layers // 20)
    return target - layers >= step or layers < target == facts.allowed_layers


def _limit(facts: Facts) -> str:
    return f"Keeping GPU memory under {facts.valves.scaling_start:g}%"


def lesson_cap(facts: Facts, sizing: Sizing, memory: Memory) -> int:
    """The most layers that leave as much free as every lesson asks for."""
    caps = [sizing.total_layers]
    for lesson in facts.lessons:
        spare = sum(memory.room_bytes) - lesson.free_bytes
        unchanged = abs(spare - sum(sizing.need_bytes(lesson.layers))) <= 2 * memory.noise_bytes
        caps.append(lesson.layers if unchanged else sizing.most_within(spare))
    return min(caps)


def has_grown(facts: Facts, placement: Placement, memory: Memory) -> bool:
    """Whether another program holds more than when the placement was made. Ollama's other models do not count."""
    allowance = max(0, facts.neighbour_bytes - placement.neighbour_bytes) + facts.arriving_bytes + memory.noise_bytes
    rooms = zip(memory.room_bytes, placement.room_bytes or placement.late_room_bytes, memory.own_bytes, strict=False)
    return any(now + allowance < then for now, then, own in rooms if own or not any(memory.own_bytes))


def under_pressure(facts: Facts, loaded: Placement, memory: Memory) -> bool:
    used = memory.used_percent
    if not loaded.layers or loaded.cause is Cause.LIFTED or used <= facts.valves.scaling_start:
        return False
    spilling = used >= _SPILL_PERCENT and any(card.spills for card in memory.cards)
    return used > facts.valves.tolerated_percent or spilling or has_grown(facts, loaded, memory)


def eviction(facts: Facts, why: str) -> Decision | None:
    idle = [n for n in facts.neighbours if n.most_bytes and not (n.pinned or n.busy)]
    if not idle or not facts.valves.unload_idle_models:
        return None
    oldest = min(idle, key=lambda neighbour: neighbour.used_at)
    return Decision(Action.EVICT, model=oldest.name, reason=f"{why}: unloading an idle model")


def _sighted(facts: Facts, sizing: Sizing, memory: Memory) -> Decision:
    loaded = facts.loaded
    if not loaded or _user_changed_count(facts, loaded):
        decision = _fresh(facts, sizing, memory)
        return replace(decision, action=Action.REFIT) if loaded and _is_left_to_ollama(decision) else decision

    valves, cap = facts.valves, min(facts.allowed_layers, lesson_cap(facts, sizing, memory))
    a_step_down = min(cap, loaded.layers - valves.scaling_step)
    if under_pressure(facts, loaded, memory):
        why = f"GPU memory is {memory.used_percent:.0f}% full"
        if evict := eviction(facts, why):
            return evict
        if facts.prefers_own_fit and has_grown(facts, loaded, memory):
            own = sizing.own_fit(memory)
            if own <= cap and sizing.own_fit_stays_under(memory, valves.tolerated_percent):
                return Decision(Action.REFIT, own, None, Cause.PRESSURE, why)
        creeping = memory.used_percent <= valves.scaling_start + _GROWTH_POINTS
        recent = facts.now - loaded.made_at < wait_seconds(valves, facts.state)
        limit = valves.scaling_start - _GROWTH_POINTS * (loaded.cause is Cause.PRESSURE and (creeping or recent))
        layers = sizing.most(memory, limit, a_step_down, facts.beside_pins)
        return Decision(Action.LOAD, layers, layers, Cause.PRESSURE, why)
    if cap < loaded.layers and loaded.cause is not Cause.LIFTED:
        layers = sizing.most(memory, valves.scaling_start, a_step_down, facts.beside_pins)
        return eviction(facts, _LESSON_REASON) or Decision(Action.LOAD, layers, layers, Cause.LESSON, _LESSON_REASON)

    if _too_few(facts, loaded.layers):
        return _raise(facts, sizing, memory, loaded) or _keep(loaded)
    if loaded.layers < facts.allowed_layers and _has_waited(facts, loaded):
        return _raise(facts, sizing, facts.expected or memory, loaded) or _keep(loaded)
    return _keep(loaded)


def _is_left_to_ollama(decision: Decision) -> bool:
    return decision.action is Action.LOAD and decision.num_gpu is None


def _tolerated_percent(facts: Facts, memory: Memory) -> float:
    if any(card.spills for card in memory.cards):
        return min(facts.valves.tolerated_percent, max(_SPILL_PERCENT, facts.valves.scaling_start))
    return facts.valves.tolerated_percent


def _tolerated(facts: Facts, sizing: Sizing, memory: Memory, layers: int) -> bool:
    percent = _tolerated_percent(facts, memory)
    return sizing.fits(layers, memory, percent, hopeful=percent >= 100)


def may_leave_to_ollama(facts: Facts, sizing: Sizing, memory: Memory, cap: int) -> bool:
    """Whether its own fit keeps to the cap, and to the limit with its tolerance."""
    percent = _tolerated_percent(facts, memory)
    within_cap = sizing.own_fit(memory) <= cap and not facts.ceiling_binds_experts
    return within_cap and sizing.own_fit_stays_under(memory, percent, hopeful=percent >= 100)


def _own_fit_evicts(sizing: Sizing, memory: Memory) -> bool:
    """Left to itself, Ollama evicts every other model before it leaves a layer on the CPU."""
    return sizing.makes_ollama_evict(sizing.total_layers, memory)


def _fresh(facts: Facts, sizing: Sizing, memory: Memory) -> Decision:
    """A load is due anyway, so any count is free."""
    wanted = min(facts.allowed_layers, lesson_cap(facts, sizing, memory))
    # Ollama evicts by its own reckoning and in its own order, so forestall that as well.
    crowded = wanted < facts.allowed_layers or not _tolerated(facts, sizing, memory, wanted)
    crowded |= sizing.makes_ollama_evict(wanted, memory)
    # From 0.30 on, it leaves layers in RAM for the sake of its reserve while it thinks that all would fit.
    left_short = facts.ceiling is None and sizing.own_fit(memory) < wanted
    crowded |= left_short and not sizing.fits(wanted, memory, facts.valves.scaling_start)
    if facts.allowed_layers and crowded and (evict := eviction(facts, "Making room on the GPU")):
        return evict
    if facts.pins_can_return and sizing.own_fit(memory) < sizing.total_layers:
        alone = memory.after_freeing(sum(neighbour.least_bytes for neighbour in facts.neighbours))
        if may_leave_to_ollama(facts, sizing, alone, wanted):
            return Decision(Action.LOAD, sizing.own_fit(alone), None, Cause.OLLAMA)
    if not crowded:
        return _placed(facts, sizing, memory, completes_own_fit=bool(facts.neighbours) and left_short)
    decision = _placed(facts, sizing, memory.after_freeing(facts.evictable_bytes))
    if not (facts.evictable_bytes and decision.num_gpu):
        return decision
    # From 0.30 on, Ollama evicts nothing for a partial count, so that has to fit beside the other models.
    evicts_nothing = not sizing.makes_ollama_evict(decision.layers, memory)
    if evicts_nothing and not _tolerated(facts, sizing, memory, decision.layers):
        layers = sizing.most(memory, facts.valves.scaling_start, decision.layers, beside_pins=True)
        return Decision(Action.LOAD, layers, layers, Cause.PRESSURE, "Another model is using the GPU")
    return decision


def _placed(facts: Facts, sizing: Sizing, memory: Memory, completes_own_fit: bool = False) -> Decision:
    """`completes_own_fit` prefers all layers, if they fit, to an own fit that leaves some in RAM."""
    cap = min(facts.allowed_layers, lesson_cap(facts, sizing, memory))
    asked_is_fine = facts.ceiling is not None and cap == facts.allowed_layers and _tolerated(facts, sizing, memory, cap)
    if asked_is_fine and sizing.safe(cap, memory, facts.beside_pins):
        return _as_asked(facts)
    own = sizing.own_fit(memory)
    best = sizing.most(memory, facts.valves.scaling_start, cap, facts.beside_pins)
    may_leave = may_leave_to_ollama(facts, sizing, memory, cap)
    overruled = "" if facts.ceiling is None else f"The GPU has no room for num_gpu {facts.ceiling}"
    if may_leave and facts.beside_pins and _own_fit_evicts(sizing, memory):
        layers = sizing.most_safe(min(own, sizing.total_layers - 1), memory, beside_pins=True)
        return Decision(Action.LOAD, layers, layers, Cause.PRESSURE, "Leaving room for pinned models")
    outdoes = (
        sizing.measured and not facts.evictable_bytes and not facts.prefers_own_fit and _worthwhile(facts, own, best)
    )
    outdoes |= completes_own_fit and best == sizing.total_layers
    nearer_to_users_count = bool(overruled) and best > own and not facts.prefers_own_fit
    if may_leave and not outdoes and not nearer_to_users_count:
        return Decision(Action.LOAD, own, None, Cause.OLLAMA, overruled)
    if may_leave and not overruled:
        return Decision(Action.LOAD, best, best, Cause.RAISE, f"More layers fit than the {own} that Ollama would place")
    if cap < facts.allowed_layers and best == cap:
        return Decision(Action.LOAD, best, best, Cause.LESSON, _LESSON_REASON)
    why = overruled or _limit(facts)
    return Decision(Action.LOAD, best, best, Cause.PRESSURE, why)


def _raise(facts: Facts, sizing: Sizing, memory: Memory, loaded: Placement) -> Decision | None:
    room = sum(memory.room_bytes)
    cap = min(facts.allowed_layers, lesson_cap(facts, sizing, memory))
    best = sizing.most(memory, facts.valves.scaling_start, cap, facts.beside_pins)
    freed = room > sum(loaded.room_bytes) + memory.noise_bytes
    can_better_own_fit = sizing.measured and not sizing.scheduler.runs_llama_server
    if not (freed or can_better_own_fit or loaded.num_gpu is not None):
        return None
    why = "GPU memory is free again" if freed else "More of this model fits on the GPU"
    if freed or loaded.num_gpu is not None:
        own = sizing.own_fit(memory)
        # Going back above the limit is for when the program that forced the step has gone, not for when it dips.
        calm = room + memory.noise_bytes >= loaded.calm_room_bytes
        allowed = (own <= best or calm) and may_leave_to_ollama(facts, sizing, memory, cap)
        only_pins_that_return = facts.pins_can_return and all(neighbour.pinned for neighbour in facts.neighbours)
        evicts = bool(facts.neighbours) and _own_fit_evicts(sizing, memory) and not only_pins_that_return
        preferred = own >= best or facts.prefers_own_fit
        if allowed and preferred and not evicts and _worthwhile(facts, loaded.layers, own):
            return Decision(Action.REFIT, own, None, Cause.RAISE, why)
    if facts.has_untried_card or (facts.prefers_own_fit and loaded.num_gpu is None and best < sizing.total_layers):
        return None
    if facts.neighbours:
        best = sizing.most(memory, facts.valves.scaling_start, cap, beside_pins=True)
    return Decision(Action.LOAD, best, best, Cause.RAISE, why) if _worthwhile(facts, loaded.layers, best) else None


def _blind(facts: Facts) -> Decision:
    sizing, card, loaded, last = facts.sizing, facts.assumed, facts.loaded, facts.state.placement
    cap = hoped = facts.allowed_layers
    too_many = False
    if sizing and card:
        hoped = min(cap, sizing.own_fit(card))
        if not _tolerated(facts, sizing, card, hoped):
            cap = hoped = sizing.most(card, facts.valves.scaling_start, cap)
            too_many = not loaded or not _tolerated(facts, sizing, card, loaded.layers)
    if too_many and not (loaded and (loaded.cause is Cause.LIFTED or loaded.layers <= cap)):
        return probe(facts, cap, Cause.PRESSURE, _limit(facts))

    if loaded and not _user_changed_count(facts, loaded):
        # One missed reading must not undo what was decided with a sensor.
        blind_seconds = facts.now - (facts.state.blind_since or 0)
        lasting = not loaded.room_bytes or blind_seconds >= wait_seconds(facts.valves, facts.state)
        if lasting and _has_waited(facts, loaded) and _worthwhile(facts, loaded.layers, hoped):
            return probe(facts, cap, Cause.RAISE, "GPU memory is free again")
        return _keep(loaded)
    stepped = last and last.cause is Cause.FAILURE and last.num_gpu is not None and not last.broken
    if last and stepped and last.layers < cap and facts.now - last.made_at < wait_seconds(facts.valves, facts.state):
        return probe(facts, last.layers, Cause.FAILURE, _LESSON_REASON)
    doubted = facts.state.failed_ceiling is not None and cap >= facts.state.failed_ceiling
    doubted |= bool(last and last.room_bytes and last.cause is not Cause.USER and last.layers < cap)
    if facts.ceiling and (doubted or hoped < cap) and not (loaded and cap < loaded.layers):
        return probe(facts, cap, Cause.OLLAMA, "")
    return _as_asked(facts)


def probe(facts: Facts, cap: int, cause: Cause, why: str) -> Decision:
    if cap <= 0:
        return Decision(Action.LOAD, 0, 0, cause, why)
    return Decision(Action.PROBE if facts.sizing else Action.REFIT, cap, None, cause, why)
