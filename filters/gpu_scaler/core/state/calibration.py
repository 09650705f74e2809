"""Learning from a load: how it lies, which hidden server settings explain it, and what is left over."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.state.ledger import Calibration
from vram_estimator.launch import batches_for_context
from vram_estimator.listing import NO_CLUES, USUAL_OVERHEAD_BYTES, Clues, Load
from vram_estimator.pricing import Pricing
from vram_estimator.scheduler import Scheduler
from vram_estimator.units import MIB

_CACHES = ((None, "f16"), (False, "f16"), (True, "f16"), (True, "q8_0"), (True, "q4_0"))
_HIDDEN_SETTINGS = ("flash_attention", "kv_cache_type", "parallel", "cpu_expert_blocks")
_SLOTS = (1, 2, 3, 4, 6, 8)
# A card whose use changed by less than this has no part of the model.
_UNUSED_CARD_BYTES = 32 * MIB
_ROUNDING_BYTES = MIB // 2
# A hole in the compute buffer can put the estimate this far off, however small the model is.
_USUAL_ERROR_BYTES = 16 * MIB


@dataclass(frozen=True)
class _Explanation:
    pricing: Pricing
    load: Load
    # With the part of the sensor's change that it does not account for.
    misfit_bytes: int


def _explain(pricing: Pricing, resident: Resident, clues: Clues) -> _Explanation:
    load = Scheduler(pricing).load_behind(resident.size_bytes, resident.vram_bytes, clues)
    misfit = load.misfit_bytes
    if taken := clues.cards_bytes:
        rest = sum(taken) - load.gpu_bytes
        misfit += max(0, -rest, rest - max(1, sum(map(bool, taken))) * USUAL_OVERHEAD_BYTES)
    return _Explanation(pricing, load, misfit)


def _other_settings(pricing: Pricing, resident: Resident, batch_was_set: bool) -> Iterator[Pricing]:
    for slots, (flash, kv) in product(_SLOTS, _CACHES):
        settings = replace(pricing.settings, flash_attention=flash, kv_cache_type=kv, parallel=slots)
        yield from _with_possible_batches(Pricing(pricing.profile, settings), batch_was_set)
    # LLAMA_ARG_CPU_MOE and LLAMA_ARG_N_CPU_MOE keep the experts of all blocks, or of the first few, in RAM. Under a
    # partial count, one of these would explain any error by chance.
    is_telling = Scheduler(pricing).offloads_experts and resident.vram_bytes >= resident.size_bytes
    for blocks in range(len(pricing.profile.blocks) + 1 if is_telling else 0):
        settings = replace(pricing.settings, cpu_expert_blocks=blocks)
        yield from _with_possible_batches(Pricing(pricing.profile, settings), batch_was_set)


def _with_possible_batches(pricing: Pricing, batch_was_set: bool) -> list[Pricing]:
    ollama_picks = pricing.run.engine.traits.picks_batch and not (batch_was_set or pricing.profile.embeds)
    if not ollama_picks:
        return [pricing]
    return [Pricing(pricing.profile, replace(pricing.settings, batch=n)) for n in batches_for_context(pricing.run)]


def _as_believed(pricing: Pricing, resident: Resident, clues: Clues, batch_was_set: bool) -> _Explanation:
    explanations = (_explain(each, resident, clues) for each in _with_possible_batches(pricing, batch_was_set))
    return min(explanations, key=lambda found: found.misfit_bytes)


@lru_cache(maxsize=16)
def _recognised(pricing: Pricing, sizes: Resident, clues: Clues) -> Load:
    return _as_believed(pricing, sizes, clues, bool(pricing.settings.batch)).load


def recognise(pricing: Pricing, resident: Resident, clues: Clues = NO_CLUES) -> Load:
    """How a listed model lies, under the server settings believed so far."""
    return _recognised(pricing, Resident("", "", resident.size_bytes, resident.vram_bytes), clues)


def _best_explanation(pricing: Pricing, resident: Resident, clues: Clues, batch_was_set: bool) -> _Explanation:
    """The settings believed so far stand unless they are clearly wrong and others are clearly right."""
    best = _as_believed(pricing, resident, clues, batch_was_set)
    enough = resident.size_bytes // 100
    if best.misfit_bytes <= max(enough, _USUAL_ERROR_BYTES):
        return best
    others = [_explain(each, resident, clues) for each in _other_settings(pricing, resident, batch_was_set)]
    least = min(other.misfit_bytes for other in others)
    # llama-server's figures are exact, and among so many settings some come near them by chance.
    exact = pricing.run.engine.traits.lists_exact_sizes
    if least >= best.misfit_bytes // 2 or (exact and least > enough // 2):
        return best
    # Of those that are as good, the first has the fewest slots and the most usual cache.
    return next(other for other in others if other.misfit_bytes <= least + (_ROUNDING_BYTES if exact else enough // 4))


def calibrate(
    pricing: Pricing,
    resident: Resident,
    num_gpu: int | None,
    taken: tuple[int, ...],
    expected_layers: int = 0,
    batch_was_set: bool = False,
) -> tuple[Calibration, Load]:
    """`taken` is the sensor's change per card, or empty if it is unknown."""
    on_cards = tuple(size if size > _UNUSED_CARD_BYTES else 0 for size in taken)
    clues = Clues(num_gpu or 0, num_gpu is None, expected_layers, on_cards)
    # Where files are loaded that cannot be seen, whatever does not add up is put down to those. And experts can be
    # split in so many ways that wrong settings would explain them too.
    has_split_experts = (
        Scheduler(pricing).offloads_experts and not num_gpu and resident.vram_bytes < resident.size_bytes
    )
    if has_split_experts and pricing.settings.cpu_expert_blocks:
        # llama-server splits them only if it has not been told where they go.
        pricing = Pricing(pricing.profile, replace(pricing.settings, cpu_expert_blocks=0))
    explain = _as_believed if pricing.profile.has_unseen_files or has_split_experts else _best_explanation
    found = explain(pricing, resident, clues, batch_was_set)

    load, overhead = found.load, None
    if taken and load.layers:
        rest = (sum(taken) - load.gpu_bytes) // max(1, sum(map(bool, on_cards)))
        # Past these bounds, another program changed its use during the load.
        if -load.gpu_bytes // 10 <= rest <= USUAL_OVERHEAD_BYTES + load.gpu_bytes // 5:
            overhead = rest
    hidden = {name: getattr(found.pricing.settings, name) for name in _HIDDEN_SETTINGS}
    return Calibration(**hidden, overhead_bytes=overhead), load
