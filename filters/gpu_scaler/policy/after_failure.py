"""What to try after a completion failed. No I/O.

GPU memory     Step down, to what a fresh reading allows. Where the reading explains nothing, the steps
               grow, so that the last retry is on the CPU. Where Ollama's own fit beats a count, that comes first.
A crash        The same if memory was tight or unknown. Otherwise once unchanged, and then down.
System memory  Never down. Lift the filter's own limit if there is one.
"""

from gpu_scaler.domain.ollama_errors import FailureKind
from gpu_scaler.domain.state import Cause, Placement
from gpu_scaler.policy.facts import Action, Decision, Facts
from gpu_scaler.policy.with_sensor import eviction, has_grown, may_leave_to_ollama, probe, refusal

_WHAT_HAPPENED = {FailureKind.GPU_MEMORY: "The GPU ran out of memory", FailureKind.RUNNER_CRASH: "The model crashed"}


def scheduled_layers(first_failed: int, step: int, retry: int, max_retries: int) -> int:
    """The drop from the first failed count grows geometrically, from one step to everything."""
    if retry >= max_retries - 1 or first_failed <= step:
        return 0
    return first_failed - round(step * float((first_failed / step) ** (retry / (max_retries - 1))))


def _lift(facts: Facts, failed: Placement) -> Decision | None:
    if failed.num_gpu is None or failed.cause in (Cause.USER, Cause.LIFTED) or failed.layers >= facts.allowed_layers:
        return None
    why = "There is too little system memory to keep to the GPU limit"
    if not (facts.sizing and facts.memory):
        return probe(facts, facts.allowed_layers, Cause.LIFTED, why)
    layers = facts.sizing.most(facts.memory, 99, facts.allowed_layers)
    return Decision(Action.LOAD, layers, layers, Cause.LIFTED, why) if layers > failed.layers else None


def after_failure(facts: Facts, failed: Placement, kind: FailureKind, retry: int) -> Decision | None:
    """None gives up. `retry` counts from 0, and `facts.memory` was read after the runner died."""
    valves, sizing, memory = facts.valves, facts.sizing, facts.memory
    if kind is FailureKind.SYSTEM_MEMORY:
        return _lift(facts, failed)
    if kind is FailureKind.UNRELATED:
        return None
    why, retry = _WHAT_HAPPENED[kind], max(retry, failed.strikes)
    unchanged = Decision(Action.LOAD, failed.layers, failed.num_gpu, failed.cause)
    if failed.num_gpu == 0:
        return unchanged if not retry else None

    first = failed.first_failed_layers if failed.strikes else failed.layers
    scheduled = scheduled_layers(first, valves.scaling_step, retry, valves.max_retries)
    cap = min(scheduled, failed.layers - valves.scaling_step, facts.allowed_layers)
    last_chance = retry >= valves.max_retries - 1
    refits_first = facts.prefers_own_fit and not retry and not last_chance
    if not sizing:
        decision = probe(facts, int(not retry and not last_chance), Cause.FAILURE, why)
    elif not memory and refits_first:
        decision = Decision(Action.REFIT, failed.layers, None, Cause.FAILURE, why)
    elif not memory:
        decision = probe(facts, cap, Cause.FAILURE, why)
    else:
        tight = not sizing.fits(failed.layers, memory, valves.scaling_start)
        if tight and (evict := eviction(facts, why)):
            return evict
        explained = not sizing.fits(failed.layers, memory, 100, hopeful=True)
        explained |= tight and has_grown(facts, failed, memory)
        roomy = not tight and (failed.num_gpu is None or sizing.safe(failed.layers, memory))
        if kind is FailureKind.RUNNER_CRASH and roomy and not retry and not last_chance:
            return unchanged
        grown = has_grown(facts, failed, memory)
        if refits_first and (explained or grown) and may_leave_to_ollama(facts, sizing, memory, facts.allowed_layers):
            return Decision(Action.REFIT, sizing.own_fit(memory), None, Cause.FAILURE, why)
        if explained and not retry:
            cap = min(failed.layers - valves.scaling_step, facts.allowed_layers)
        layers = sizing.most(memory, valves.scaling_start, cap, facts.beside_pins)
        decision = Decision(Action.LOAD, layers, layers, Cause.FAILURE, why, teaches=not explained)
    return refusal(facts, decision) or decision
