"""What to try after a completion failed. No I/O.

GPU memory     Step down, to what a fresh reading allows. Where the reading explains nothing, the steps
               grow, so that the last retry is on the CPU. Where Ollama's own fit beats a count, that comes first.
A crash        The same if memory was tight or unknown. Otherwise once unchanged, and then down.
System memory  Never down. Lift the filter's own limit if there is one.
"""

from gpu_scaler.failures import Kind
from gpu_scaler.policy import eviction, has_grown, may_leave_to_ollama, probe, refusal
from gpu_scaler.scene import Action, Decision, Scene
from gpu_scaler.state import Cause, Placement

_WHAT_HAPPENED = {Kind.GPU_MEMORY: "The GPU ran out of memory", Kind.RUNNER_CRASH: "The model crashed"}


def scheduled_layers(first_failed: int, step: int, retry: int, max_retries: int) -> int:
    """The drop from the first failed count grows geometrically, from one step to everything."""
    if retry >= max_retries - 1 or first_failed <= step:
        return 0
    return first_failed - round(step * float((first_failed / step) ** (retry / (max_retries - 1))))


def _lift(scene: Scene, failed: Placement) -> Decision | None:
    if failed.num_gpu is None or failed.cause in (Cause.USER, Cause.LIFTED) or failed.layers >= scene.allowed_layers:
        return None
    why = "There is too little system memory to keep to the GPU limit"
    if not (scene.sizing and scene.memory):
        return probe(scene, scene.allowed_layers, Cause.LIFTED, why)
    layers = scene.sizing.most(scene.memory, 99, scene.allowed_layers)
    return Decision(Action.LOAD, layers, layers, Cause.LIFTED, why) if layers > failed.layers else None


def after_failure(scene: Scene, failed: Placement, kind: Kind, retry: int) -> Decision | None:
    """None gives up. `retry` counts from 0, and `scene.memory` was read after the runner died."""
    valves, sizing, memory = scene.valves, scene.sizing, scene.memory
    if kind is Kind.SYSTEM_MEMORY:
        return _lift(scene, failed)
    if kind is Kind.UNRELATED:
        return None
    why, retry = _WHAT_HAPPENED[kind], max(retry, failed.strikes)
    unchanged = Decision(Action.LOAD, failed.layers, failed.num_gpu, failed.cause)
    if failed.num_gpu == 0:
        return unchanged if not retry else None

    first = failed.first_failed_layers if failed.strikes else failed.layers
    scheduled = scheduled_layers(first, valves.scaling_step, retry, valves.max_retries)
    cap = min(scheduled, failed.layers - valves.scaling_step, scene.allowed_layers)
    last_chance = retry >= valves.max_retries - 1
    refits_first = scene.prefers_own_fit and not retry and not last_chance
    if not sizing:
        decision = probe(scene, int(not retry and not last_chance), Cause.FAILURE, why)
    elif not memory and refits_first:
        decision = Decision(Action.REFIT, failed.layers, None, Cause.FAILURE, why)
    elif not memory:
        decision = probe(scene, cap, Cause.FAILURE, why)
    else:
        tight = not sizing.fits(failed.layers, memory, valves.scaling_start)
        if tight and (evict := eviction(scene, why)):
            return evict
        explained = not sizing.fits(failed.layers, memory, 100, hopeful=True)
        explained |= tight and has_grown(scene, failed, memory)
        roomy = not tight and (failed.num_gpu is None or sizing.safe(failed.layers, memory))
        if kind is Kind.RUNNER_CRASH and roomy and not retry and not last_chance:
            return unchanged
        grown = has_grown(scene, failed, memory)
        if refits_first and (explained or grown) and may_leave_to_ollama(scene, sizing, memory, scene.allowed_layers):
            return Decision(Action.REFIT, sizing.own_fit(memory), None, Cause.FAILURE, why)
        if explained and not retry:
            cap = min(failed.layers - valves.scaling_step, scene.allowed_layers)
        layers = sizing.most(memory, valves.scaling_start, cap, scene.beside_pins)
        decision = Decision(Action.LOAD, layers, layers, Cause.FAILURE, why, teaches=not explained)
    return refusal(scene, decision) or decision
