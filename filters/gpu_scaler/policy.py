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

from gpu_scaler.memory import Memory
from gpu_scaler.scene import Action, Decision, Scene, wait_seconds
from gpu_scaler.sizing import Sizing
from gpu_scaler.state import Cause, Placement

# On Windows a card this full has begun to spill into shared memory.
_SPILL_PERCENT = 97
# A second step down that is small, or soon after the first, leaves this much room. Or every new peak would reload.
_GROWTH_POINTS = 2
_LESSON_REASON = "This model ran out of GPU memory earlier"


def decide(scene: Scene) -> Decision:
    decision = _sighted(scene, scene.sizing, scene.memory) if scene.sizing and scene.memory else _blind(scene)
    return refusal(scene, decision) or decision


def refusal(scene: Scene, decision: Decision) -> Decision | None:
    if decision.action is Action.EVICT or not _too_few(scene, decision.layers):
        return None
    reason = (
        f"The GPU is busy: only {decision.layers} of this model's {scene.total_layers} layers fit on it, and the "
        f"admin asks for at least {scene.valves.min_gpu_percent:g}%. Try again later, or choose a smaller model."
    )
    return Decision(Action.REFUSE, decision.layers, reason=reason)


def _too_few(scene: Scene, layers: int) -> bool:
    return layers < scene.allowed_layers and 100 * layers < scene.valves.min_gpu_percent * scene.total_layers


def _keep(loaded: Placement) -> Decision:
    return Decision(Action.KEEP, loaded.layers, loaded.num_gpu, loaded.cause)


def _as_asked(scene: Scene) -> Decision:
    cause = Cause.OLLAMA if scene.ceiling is None else Cause.USER
    return Decision(Action.LOAD, scene.allowed_layers, scene.ceiling, cause)


def _user_changed_count(scene: Scene, loaded: Placement) -> bool:
    if scene.ceiling is None:
        return False
    return scene.allowed_layers < loaded.layers or (
        loaded.cause is Cause.USER and scene.allowed_layers > (loaded.num_gpu or 0)
    )


def _has_waited(scene: Scene, loaded: Placement) -> bool:
    return scene.may_raise and scene.now - loaded.made_at >= wait_seconds(scene.valves, scene.state)


def _worthwhile(scene: Scene, layers: int, target: int) -> bool:
    step = max(scene.valves.scaling_step, scene.total_layers // 20)
    return target - layers >= step or layers < target == scene.allowed_layers


def _limit(scene: Scene) -> str:
    return f"Keeping GPU memory under {scene.valves.scaling_start:g}%"


def lesson_cap(scene: Scene, sizing: Sizing, memory: Memory) -> int:
    """The most layers that leave as much free as every lesson asks for."""
    caps = [sizing.total_layers]
    for lesson in scene.lessons:
        spare = sum(memory.room_bytes) - lesson.free_bytes
        unchanged = abs(spare - sum(sizing.need_bytes(lesson.layers))) <= 2 * memory.noise_bytes
        caps.append(lesson.layers if unchanged else sizing.most_within(spare))
    return min(caps)


def has_grown(scene: Scene, placement: Placement, memory: Memory) -> bool:
    """Whether another program holds more than when the placement was made. Ollama's other models do not count."""
    allowance = max(0, scene.neighbour_bytes - placement.neighbour_bytes) + scene.arriving_bytes + memory.noise_bytes
    rooms = zip(memory.room_bytes, placement.room_bytes or placement.late_room_bytes, memory.own_bytes, strict=False)
    return any(now + allowance < then for now, then, own in rooms if own or not any(memory.own_bytes))


def under_pressure(scene: Scene, loaded: Placement, memory: Memory) -> bool:
    used = memory.used_percent
    if not loaded.layers or loaded.cause is Cause.LIFTED or used <= scene.valves.scaling_start:
        return False
    spilling = used >= _SPILL_PERCENT and any(card.spills for card in memory.cards)
    return used > scene.valves.tolerated_percent or spilling or has_grown(scene, loaded, memory)


def eviction(scene: Scene, why: str) -> Decision | None:
    idle = [n for n in scene.neighbours if n.most_bytes and not (n.pinned or n.busy)]
    if not idle or not scene.valves.unload_idle_models:
        return None
    oldest = min(idle, key=lambda neighbour: neighbour.used_at)
    return Decision(Action.EVICT, model=oldest.name, reason=f"{why}: unloading an idle model")


def _sighted(scene: Scene, sizing: Sizing, memory: Memory) -> Decision:
    loaded = scene.loaded
    if not loaded or _user_changed_count(scene, loaded):
        decision = _fresh(scene, sizing, memory)
        return replace(decision, action=Action.REFIT) if loaded and _is_left_to_ollama(decision) else decision

    valves, cap = scene.valves, min(scene.allowed_layers, lesson_cap(scene, sizing, memory))
    a_step_down = min(cap, loaded.layers - valves.scaling_step)
    if under_pressure(scene, loaded, memory):
        why = f"GPU memory is {memory.used_percent:.0f}% full"
        if evict := eviction(scene, why):
            return evict
        if scene.prefers_own_fit and has_grown(scene, loaded, memory):
            own = sizing.own_fit(memory)
            if own <= cap and sizing.own_fit_stays_under(memory, valves.tolerated_percent):
                return Decision(Action.REFIT, own, None, Cause.PRESSURE, why)
        creeping = memory.used_percent <= valves.scaling_start + _GROWTH_POINTS
        recent = scene.now - loaded.made_at < wait_seconds(valves, scene.state)
        limit = valves.scaling_start - _GROWTH_POINTS * (loaded.cause is Cause.PRESSURE and (creeping or recent))
        layers = sizing.most(memory, limit, a_step_down, scene.beside_pins)
        return Decision(Action.LOAD, layers, layers, Cause.PRESSURE, why)
    if cap < loaded.layers and loaded.cause is not Cause.LIFTED:
        layers = sizing.most(memory, valves.scaling_start, a_step_down, scene.beside_pins)
        return eviction(scene, _LESSON_REASON) or Decision(Action.LOAD, layers, layers, Cause.LESSON, _LESSON_REASON)

    if _too_few(scene, loaded.layers):
        return _raise(scene, sizing, memory, loaded) or _keep(loaded)
    if loaded.layers < scene.allowed_layers and _has_waited(scene, loaded):
        return _raise(scene, sizing, scene.expected or memory, loaded) or _keep(loaded)
    return _keep(loaded)


def _is_left_to_ollama(decision: Decision) -> bool:
    return decision.action is Action.LOAD and decision.num_gpu is None


def _tolerated_percent(scene: Scene, memory: Memory) -> float:
    if any(card.spills for card in memory.cards):
        return min(scene.valves.tolerated_percent, max(_SPILL_PERCENT, scene.valves.scaling_start))
    return scene.valves.tolerated_percent


def _tolerated(scene: Scene, sizing: Sizing, memory: Memory, layers: int) -> bool:
    percent = _tolerated_percent(scene, memory)
    return sizing.fits(layers, memory, percent, hopeful=percent >= 100)


def may_leave_to_ollama(scene: Scene, sizing: Sizing, memory: Memory, cap: int) -> bool:
    """Whether its own fit keeps to the cap, and to the limit with its tolerance."""
    percent = _tolerated_percent(scene, memory)
    within_cap = sizing.own_fit(memory) <= cap and not scene.ceiling_binds_experts
    return within_cap and sizing.own_fit_stays_under(memory, percent, hopeful=percent >= 100)


def _own_fit_evicts(sizing: Sizing, memory: Memory) -> bool:
    """Left to itself, Ollama evicts every other model before it leaves a layer on the CPU."""
    return sizing.makes_ollama_evict(sizing.total_layers, memory)


def _fresh(scene: Scene, sizing: Sizing, memory: Memory) -> Decision:
    """A load is due anyway, so any count is free."""
    wanted = min(scene.allowed_layers, lesson_cap(scene, sizing, memory))
    # Ollama evicts by its own reckoning and in its own order, so forestall that as well.
    crowded = wanted < scene.allowed_layers or not _tolerated(scene, sizing, memory, wanted)
    crowded |= sizing.makes_ollama_evict(wanted, memory)
    # From 0.30 on, it leaves layers in RAM for the sake of its reserve while it thinks that all would fit.
    left_short = scene.ceiling is None and sizing.own_fit(memory) < wanted
    crowded |= left_short and not sizing.fits(wanted, memory, scene.valves.scaling_start)
    if scene.allowed_layers and crowded and (evict := eviction(scene, "Making room on the GPU")):
        return evict
    if scene.pins_can_return and sizing.own_fit(memory) < sizing.total_layers:
        alone = memory.after_freeing(sum(neighbour.least_bytes for neighbour in scene.neighbours))
        if may_leave_to_ollama(scene, sizing, alone, wanted):
            return Decision(Action.LOAD, sizing.own_fit(alone), None, Cause.OLLAMA)
    if not crowded:
        return _placed(scene, sizing, memory, completes_own_fit=bool(scene.neighbours) and left_short)
    decision = _placed(scene, sizing, memory.after_freeing(scene.evictable_bytes))
    if not (scene.evictable_bytes and decision.num_gpu):
        return decision
    # From 0.30 on, Ollama evicts nothing for a partial count, so that has to fit beside the other models.
    evicts_nothing = not sizing.makes_ollama_evict(decision.layers, memory)
    if evicts_nothing and not _tolerated(scene, sizing, memory, decision.layers):
        layers = sizing.most(memory, scene.valves.scaling_start, decision.layers, beside_pins=True)
        return Decision(Action.LOAD, layers, layers, Cause.PRESSURE, "Another model is using the GPU")
    return decision


def _placed(scene: Scene, sizing: Sizing, memory: Memory, completes_own_fit: bool = False) -> Decision:
    """`completes_own_fit` prefers all layers, if they fit, to an own fit that leaves some in RAM."""
    cap = min(scene.allowed_layers, lesson_cap(scene, sizing, memory))
    asked_is_fine = scene.ceiling is not None and cap == scene.allowed_layers and _tolerated(scene, sizing, memory, cap)
    if asked_is_fine and sizing.safe(cap, memory, scene.beside_pins):
        return _as_asked(scene)
    own = sizing.own_fit(memory)
    best = sizing.most(memory, scene.valves.scaling_start, cap, scene.beside_pins)
    may_leave = may_leave_to_ollama(scene, sizing, memory, cap)
    overruled = "" if scene.ceiling is None else f"The GPU has no room for num_gpu {scene.ceiling}"
    if may_leave and scene.beside_pins and _own_fit_evicts(sizing, memory):
        layers = sizing.most_safe(min(own, sizing.total_layers - 1), memory, beside_pins=True)
        return Decision(Action.LOAD, layers, layers, Cause.PRESSURE, "Leaving room for pinned models")
    outdoes = (
        sizing.measured and not scene.evictable_bytes and not scene.prefers_own_fit and _worthwhile(scene, own, best)
    )
    outdoes |= completes_own_fit and best == sizing.total_layers
    nearer_to_users_count = bool(overruled) and best > own and not scene.prefers_own_fit
    if may_leave and not outdoes and not nearer_to_users_count:
        return Decision(Action.LOAD, own, None, Cause.OLLAMA, overruled)
    if may_leave and not overruled:
        return Decision(Action.LOAD, best, best, Cause.RAISE, f"More layers fit than the {own} that Ollama would place")
    if cap < scene.allowed_layers and best == cap:
        return Decision(Action.LOAD, best, best, Cause.LESSON, _LESSON_REASON)
    why = overruled or _limit(scene)
    return Decision(Action.LOAD, best, best, Cause.PRESSURE, why)


def _raise(scene: Scene, sizing: Sizing, memory: Memory, loaded: Placement) -> Decision | None:
    room = sum(memory.room_bytes)
    cap = min(scene.allowed_layers, lesson_cap(scene, sizing, memory))
    best = sizing.most(memory, scene.valves.scaling_start, cap, scene.beside_pins)
    freed = room > sum(loaded.room_bytes) + memory.noise_bytes
    can_better_own_fit = sizing.measured and not sizing.scheduler.runs_llama_server
    if not (freed or can_better_own_fit or loaded.num_gpu is not None):
        return None
    why = "GPU memory is free again" if freed else "More of this model fits on the GPU"
    if freed or loaded.num_gpu is not None:
        own = sizing.own_fit(memory)
        # Going back above the limit is for when the program that forced the step has gone, not for when it dips.
        calm = room + memory.noise_bytes >= loaded.calm_room_bytes
        allowed = (own <= best or calm) and may_leave_to_ollama(scene, sizing, memory, cap)
        only_pins_that_return = scene.pins_can_return and all(neighbour.pinned for neighbour in scene.neighbours)
        evicts = bool(scene.neighbours) and _own_fit_evicts(sizing, memory) and not only_pins_that_return
        preferred = own >= best or scene.prefers_own_fit
        if allowed and preferred and not evicts and _worthwhile(scene, loaded.layers, own):
            return Decision(Action.REFIT, own, None, Cause.RAISE, why)
    if scene.has_untried_card or (scene.prefers_own_fit and loaded.num_gpu is None and best < sizing.total_layers):
        return None
    if scene.neighbours:
        best = sizing.most(memory, scene.valves.scaling_start, cap, beside_pins=True)
    return Decision(Action.LOAD, best, best, Cause.RAISE, why) if _worthwhile(scene, loaded.layers, best) else None


def _blind(scene: Scene) -> Decision:
    sizing, card, loaded, last = scene.sizing, scene.assumed, scene.loaded, scene.state.placement
    cap = hoped = scene.allowed_layers
    too_many = False
    if sizing and card:
        hoped = min(cap, sizing.own_fit(card))
        if not _tolerated(scene, sizing, card, hoped):
            cap = hoped = sizing.most(card, scene.valves.scaling_start, cap)
            too_many = not loaded or not _tolerated(scene, sizing, card, loaded.layers)
    if too_many and not (loaded and (loaded.cause is Cause.LIFTED or loaded.layers <= cap)):
        return probe(scene, cap, Cause.PRESSURE, _limit(scene))

    if loaded and not _user_changed_count(scene, loaded):
        # One missed reading must not undo what was decided with a sensor.
        blind_seconds = scene.now - (scene.state.blind_since or 0)
        lasting = not loaded.room_bytes or blind_seconds >= wait_seconds(scene.valves, scene.state)
        if lasting and _has_waited(scene, loaded) and _worthwhile(scene, loaded.layers, hoped):
            return probe(scene, cap, Cause.RAISE, "GPU memory is free again")
        return _keep(loaded)
    stepped = last and last.cause is Cause.FAILURE and last.num_gpu is not None and not last.broken
    if last and stepped and last.layers < cap and scene.now - last.made_at < wait_seconds(scene.valves, scene.state):
        return probe(scene, last.layers, Cause.FAILURE, _LESSON_REASON)
    doubted = scene.state.failed_ceiling is not None and cap >= scene.state.failed_ceiling
    doubted |= bool(last and last.room_bytes and last.cause is not Cause.USER and last.layers < cap)
    if scene.ceiling and (doubted or hoped < cap) and not (loaded and cap < loaded.layers):
        return probe(scene, cap, Cause.OLLAMA, "")
    return _as_asked(scene)


def probe(scene: Scene, cap: int, cause: Cause, why: str) -> Decision:
    if cap <= 0:
        return Decision(Action.LOAD, 0, 0, cause, why)
    return Decision(Action.PROBE if scene.sizing else Action.REFIT, cap, None, cause, why)
