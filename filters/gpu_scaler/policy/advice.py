"""Telling people why a model does not fit, with the numbers and the remedy. No I/O."""

import re
from collections.abc import Callable
from dataclasses import replace

from gpu_scaler.core.cards import Memory
from gpu_scaler.core.context import RUNGS
from gpu_scaler.core.errors import EXPLANATIONS, Failure, FailureKind
from gpu_scaler.core.sizing import Sizing
from vram_estimator.pricing import Pricing
from vram_estimator.settings import Settings
from vram_estimator.units import format_size, parse_size


def _remedies(sizing: Sizing, works: Callable[[Sizing], bool]) -> list[str]:
    settings = sizing.pricing.settings

    def works_with(changed: Settings) -> bool:
        return works(Sizing(Pricing(sizing.pricing.profile, changed), sizing.overhead_bytes))

    shorter = (rung for rung in (*reversed(RUNGS), 2048) if rung < sizing.context)
    context = next((rung for rung in shorter if works_with(replace(settings, context=rung))), None)
    kv = next(
        (t for t in ("q8_0", "q4_0") if works_with(replace(settings, kv_cache_type=t, flash_attention=True))), None
    )
    return ([f"a context (num_ctx) of {context}"] if context else []) + ([f"the {kv} KV cache"] if kv else [])


def context_remedy(sizing: Sizing, memory: Memory, percent: float, ceiling: int | None) -> str:
    """What would put the model on the cards as they are now. Empty if it is not the context that keeps it off."""
    whole = sizing.total_layers if ceiling is None else min(ceiling, sizing.total_layers)

    def is_placed_whole(other: Sizing) -> bool:
        gets_there = other.own_fit(memory) == whole if ceiling is None else other.safe(whole, memory)
        return gets_there and other.fits(whole, memory, percent)

    if is_placed_whole(sizing) or not (remedies := _remedies(sizing, is_placed_whole)):
        return ""
    return f"{'All' if whole == sizing.total_layers else whole} fit with {' or '.join(remedies)}"


def as_a_lost_connection(failure: Failure) -> Failure:
    lead = "The connection to Ollama was lost. Check that Ollama is running, then continue the reply or ask again."
    return replace(failure, text=f"{lead} ({failure.text})")


def explained(failure: Failure, sizing: Sizing | None, memory: Memory | None) -> Failure:
    """Ollama's own words, and after them what to do about a loop or a lack of system memory."""
    if failure.model_looped:
        advice = "The model kept repeating itself. Regenerate the reply, or raise its temperature or repeat penalty."
        return replace(failure, text=f"{failure.text}. {advice}")
    if failure.kind is not FailureKind.SYSTEM_MEMORY:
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
            remedies = _remedies(sizing, lambda other: other.pricing.estimate(0).ram_bytes <= available)
            needs += f", and {format_size(available)} of {'GPU memory and RAM' if memory else 'RAM'} is free"
            advice = f"Free some memory, or use {' or '.join(remedies) or 'a smaller quantisation'}."
        advice = f"{needs}. {advice}"
    return replace(failure, text=f"{failure.text.rstrip('.')}. {advice}")
