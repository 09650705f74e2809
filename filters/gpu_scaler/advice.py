"""Telling people why a model does not fit, with the numbers and the remedy. No I/O."""

import re
from dataclasses import replace

from gpu_scaler.failures import EXPLANATIONS, Failure, Kind
from gpu_scaler.memory import Memory
from gpu_scaler.sizing import Sizing
from gpu_scaler.window import RUNGS
from vram_estimator.pricing import Pricing
from vram_estimator.units import format_size, parse_size


def _whole_bytes(sizing: Sizing, **changes: object) -> int:
    pricing = sizing.pricing
    changed = Pricing(pricing.profile, replace(pricing.settings, **changes))  # type: ignore[arg-type]
    return changed.estimate(-1).gpu_bytes + sizing.overhead_bytes


def _remedies(sizing: Sizing, available_bytes: int) -> list[str]:
    shorter = (rung for rung in (*reversed(RUNGS), 2048) if rung < sizing.context)
    context = next((rung for rung in shorter if _whole_bytes(sizing, context=rung) <= available_bytes), None)
    types = ("q8_0", "q4_0")
    kv = next(
        (t for t in types if _whole_bytes(sizing, kv_cache_type=t, flash_attention=True) <= available_bytes), None
    )
    return [*[f"a context of {context}"] * bool(context), *[f"the {kv} KV cache"] * bool(kv)]


def context_advice(sizing: Sizing, memory: Memory, percent: float) -> str:
    """Empty unless the context, rather than the weights or another program, keeps the model off the card."""
    budget = sum(memory.emptied().budget_bytes(percent))
    if _whole_bytes(sizing) <= budget or not (remedies := _remedies(sizing, budget)):
        return ""
    cache = format_size(sizing.pricing.estimate(-1).kv_bytes)
    return f"The {sizing.context}-token context takes {cache}. The model fits the GPU with {' or '.join(remedies)}"


def explained(failure: Failure, sizing: Sizing | None, memory: Memory | None) -> Failure:
    """Ollama's own words, and after them what to do about a lack of system memory."""
    if failure.kind is not Kind.SYSTEM_MEMORY:
        return failure
    advice = EXPLANATIONS[failure.kind][1]
    if sizing:
        whole = sizing.pricing.estimate(-1)
        needs = (
            f"This model needs {format_size(whole.weights_bytes + whole.ram_bytes)} for its weights and "
            f"{format_size(whole.kv_bytes)} for a {sizing.context}-token context"
        )
        if stated := re.search(r"available \(([\d.]+ [KMGT]iB)\)", failure.text):
            available = parse_size(stated[1]) + (sum(memory.room_bytes) if memory else 0)
            remedies = _remedies(sizing, available - whole.ram_bytes) or ["a smaller quantisation"]
            needs += f", and {format_size(available)} of {'GPU memory and RAM' if memory else 'RAM'} is free"
            advice = f"Free some memory, or use {' or '.join(remedies)}."
        advice = f"{needs}. {advice}"
    return replace(failure, text=f"{failure.text.rstrip('.')}. {advice}")
