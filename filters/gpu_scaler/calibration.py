"""Learning from a load: which hidden server settings explain it, and what is left over. No I/O."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from gpu_scaler.ollama import Resident
from gpu_scaler.state import Calibration
from vram_estimator.pricing import Pricing
from vram_estimator.scheduler import Scheduler
from vram_estimator.settings import Engine, Settings
from vram_estimator.units import MIB

_CACHES = ((None, "f16"), (False, "f16"), (True, "f16"), (True, "q8_0"), (True, "q4_0"))
_BATCHES = (512, 1024, 2048, 256)
_SLOTS = (1, 2, 3, 4, 6, 8)
# What a driver's context and its pool can account for, per card.
_USUAL_OVERHEAD_BYTES = 512 * MIB


def seen_layers(scheduler: Scheduler, resident: Resident, num_gpu: int | None) -> int:
    shown = scheduler.layers_shown_by(resident.size_bytes, resident.vram_bytes)
    return min(num_gpu, scheduler.pricing.total_layers) if num_gpu and shown else shown


def _misfit_bytes(pricing: Pricing, resident: Resident, num_gpu: int | None, taken: tuple[int, ...]) -> int:
    scheduler = Scheduler(pricing)
    layers = seen_layers(scheduler, resident, num_gpu)
    size, vram = scheduler.reported(layers)
    cards = max(1, sum(size_bytes > 32 * MIB for size_bytes in taken))
    # Each further card has a compute buffer, which /api/ps adds in.
    further = (cards - 1) * (vram - pricing.layer_bytes(layers))
    misfit = abs(vram + further - resident.vram_bytes) + abs(size + further - resident.size_bytes)
    if taken:
        rest = sum(taken) - pricing.estimate(layers, taken).gpu_bytes
        misfit += max(0, -rest, rest - cards * _USUAL_OVERHEAD_BYTES)
    return misfit


def _guesses(pricing: Pricing) -> Iterator[Iterator[Pricing]]:
    """First other batches alone, which Ollama picks for each load from 0.30 on. Then other settings too."""
    given = pricing.settings
    picks_batch = pricing.run.engine is Engine.LLAMA_SERVER and given.batch == Settings.batch
    batches = _BATCHES if picks_batch else (given.batch,)
    yield (Pricing(pricing.profile, replace(given, batch=batch)) for batch in batches[1:])
    yield (
        Pricing(pricing.profile, replace(given, batch=batch, flash_attention=flash, kv_cache_type=kv, parallel=slots))
        for slots, (flash, kv), batch in product(_SLOTS, _CACHES, batches)
    )


def calibrate(
    pricing: Pricing, resident: Resident, num_gpu: int | None, taken: tuple[int, ...]
) -> tuple[Calibration, int]:
    """Also the layers on the GPU. `taken` is the sensor's change per card, or empty if it is unknown."""
    enough = resident.size_bytes // 100
    misfit = _misfit_bytes(pricing, resident, num_gpu, taken)
    # With experts left in RAM, or a tower kept on the card, no layer count describes the load.
    by_layers = num_gpu is not None or resident.vram_bytes >= resident.size_bytes
    by_layers |= not Scheduler(pricing).fits_itself_better
    if misfit > enough and by_layers:
        for guesses in _guesses(pricing):
            scored = [(_misfit_bytes(guess, resident, num_gpu, taken), guess) for guess in guesses]
            least = min((score for score, _ in scored), default=misfit)
            if misfit > enough and least < misfit // 2:
                misfit, pricing = next(pair for pair in scored if pair[0] <= least + enough // 4)

    layers, overhead = seen_layers(Scheduler(pricing), resident, num_gpu), None
    if taken and layers and by_layers:
        found = pricing.estimate(layers, taken)
        rest = (sum(taken) - found.gpu_bytes) // sum(bool(card.gpu_bytes) for card in found.cards)
        # Past these bounds, another program changed its use during the load.
        if -found.gpu_bytes // 10 <= rest <= _USUAL_OVERHEAD_BYTES + found.gpu_bytes // 5:
            overhead = rest
    settings = pricing.settings
    hidden = {name: getattr(settings, name) for name in ("flash_attention", "kv_cache_type", "parallel")}
    return Calibration(**hidden, overhead_bytes=overhead), layers
