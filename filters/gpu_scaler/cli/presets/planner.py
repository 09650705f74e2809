"""Chooses one model's launch settings. No I/O.

In order of preference: the whole model on the GPU, with the longest context that allows; then experts in
RAM; then whole layers in RAM. Speculative decoding, a larger batch and the prompt cache get only what is left over.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vram_estimator.pricing import Estimate, Pricing
from vram_estimator.profile import Profile
from vram_estimator.settings import NEWEST_OLLAMA, Settings
from vram_estimator.units import GIB, InputError, format_size

USEFUL_CONTEXT = 8192
_SHORTEST_CONTEXT = 2048
# Beyond this, more context would push out experts that nearly every chat would miss.
_EXPERTS_CONTEXT = 32768
PREDICTED_TOKENS = 3
_USUAL_PROMPT_CACHE_BYTES = 8 * GIB
# A preset does not know its llama-server, so it must fit the builds in these versions of Ollama. The oldest reserves
# logits for a whole batch, and the others room to convert a quantised cache. Those two leave other holes.
_BUILDS = ("0.30.0", "0.32.15", NEWEST_OLLAMA)
# The architectures whose prediction blocks llama-server can draft with.
_PREDICTING = ("qwen35", "qwen35moe")


@dataclass(frozen=True)
class Budget:
    vram_bytes: Sequence[int]
    ram_bytes: int
    # The context that every model is to have, as far as it was trained for it. 0 is the longest that fits.
    context: int = 0


@dataclass(frozen=True)
class Plan:
    settings: Settings
    estimate: Estimate
    drafts: bool = False
    # The RAM in which llama-server may keep earlier prompts.
    prompt_cache_bytes: int = 0


def _contexts(profile: Profile, budget: Budget, longest: int, shortest: int) -> list[int]:
    if budget.context:
        return [min(budget.context, profile.trained_context or budget.context)]
    top = min(longest, profile.trained_context or _EXPERTS_CONTEXT)
    return [top, *(rung for rung in (1 << power for power in range(24, 8, -1)) if shortest <= rung < top)]


def _cache_types(profile: Profile) -> tuple[str, ...]:
    """A quantised cache is stored in blocks of 32 numbers, which a head must fill."""
    sizes = [size for kind in profile.attention_kinds for size in (kind.key_size, kind.value_size)]
    return ("f16", "q8_0") if sizes and not profile.encoder and not any(size % 32 for size in sizes) else ("f16",)


def _settings(profile: Profile, context: int, cache: str, batch: int = 512) -> Settings:
    # An embedding model must take its whole input in one batch.
    batch = context if profile.embeds else min(batch, context)
    return Settings(context=context, batch=batch, kv_cache_type=cache, flash_attention=True, blas=False)


def _within(
    profile: Profile, settings: Settings, budget: Budget, layers: int, draft: Profile | None = None
) -> Plan | None:
    pricings = [Pricing(profile, replace(settings, ollama_version=version), draft) for version in _BUILDS]
    rooms = budget.vram_bytes or [0]
    # One split must suit both builds, so try the one that each would get.
    for split in dict.fromkeys(
        tuple(card.layers for card in pricing.packed(layers, rooms).cards) for pricing in pricings
    ):
        estimates = [pricing.estimate(layers, split) for pricing in pricings]
        if all(_holds(found, rooms, budget.ram_bytes) for found in estimates):
            spare_bytes = budget.ram_bytes - max(found.ram_bytes for found in estimates)
            largest = max(estimates, key=lambda found: found.gpu_bytes)
            return Plan(settings, largest, draft is not None, min(spare_bytes, _USUAL_PROMPT_CACHE_BYTES))
    return None


def _holds(found: Estimate, vram_bytes: Sequence[int], ram_bytes: int) -> bool:
    cards_hold = all(card.gpu_bytes <= room for card, room in zip(found.cards, vram_bytes, strict=True))
    return cards_hold and found.ram_bytes <= ram_bytes


def _candidates(profile: Profile, budget: Budget) -> Iterator[Plan | None]:
    whole, blocks, caches = profile.total_layers, len(profile.blocks), _cache_types(profile)
    for context in _contexts(profile, budget, USEFUL_CONTEXT if profile.embeds else 1 << 24, USEFUL_CONTEXT):
        for cache in caches:
            yield _within(profile, _settings(profile, context, cache), budget, whole)
    yield _within(profile, _settings(profile, context, caches[-1], batch=256), budget, whole)

    for context in _contexts(profile, budget, _EXPERTS_CONTEXT, USEFUL_CONTEXT) if profile.has_experts else ():
        settings = _settings(profile, context, caches[-1])
        yield from (
            _within(profile, replace(settings, cpu_expert_blocks=n), budget, whole) for n in range(1, blocks + 1)
        )

    for context in _contexts(profile, budget, USEFUL_CONTEXT, _SHORTEST_CONTEXT):
        for cpu_expert_blocks in (blocks, 0) if profile.has_experts else (0,):
            settings = replace(_settings(profile, context, caches[-1]), cpu_expert_blocks=cpu_expert_blocks)
            # No split holds more than one card of their joint size.
            most = Pricing(profile, settings).fit([sum(budget.vram_bytes)], steady=False).layers
            yield from (_within(profile, settings, budget, layers) for layers in range(most, 0, -1))
        yield _within(profile, settings, budget, 0)


def _can_draft(profile: Profile, draft: Profile) -> bool:
    """llama.cpp allows the two vocabularies to differ by 128 tokens. A draft must be much smaller to pay."""
    smaller = 2 * sum(b.weights_bytes for b in draft.blocks) < sum(b.weights_bytes for b in profile.blocks)
    recurrent = any(block.state_size for block in profile.blocks)
    return smaller and abs(profile.vocabulary - draft.vocabulary) <= 128 and not recurrent


def _with_speculation(profile: Profile, budget: Budget, plan: Plan, draft: Profile | None) -> Plan | None:
    layers = plan.estimate.layers
    # llama-server turns speculative decoding off for a model with a projector.
    if profile.projector:
        return None
    if profile.prediction_blocks and profile.architecture in _PREDICTING:
        return _within(profile, replace(plan.settings, predicted_tokens=PREDICTED_TOKENS), budget, layers)
    return _within(profile, plan.settings, budget, layers, draft) if draft and _can_draft(profile, draft) else None


def plan_model(profile: Profile, budget: Budget, draft: Profile | None = None) -> Plan:
    plan = next(filter(None, _candidates(profile, budget)), None)
    if not plan:
        context = _contexts(profile, budget, USEFUL_CONTEXT, _SHORTEST_CONTEXT)[-1]
        least = Pricing(profile, _settings(profile, context, _cache_types(profile)[-1])).estimate(0)
        raise InputError(
            f"it needs {format_size(least.ram_bytes)} even with a context of {context}, and there is "
            f"{format_size(sum(budget.vram_bytes))} of GPU memory and {format_size(budget.ram_bytes)} of RAM. "
            "Use a smaller quantisation"
        )
    layers = plan.estimate.layers
    if profile.embeds or layers < profile.total_layers:
        return plan
    plan = _with_speculation(profile, budget, plan, draft) or plan
    larger = replace(plan.settings, batch=min(1024, plan.settings.context))
    return _within(profile, larger, budget, layers, draft if plan.drafts else None) or plan
