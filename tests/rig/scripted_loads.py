"""How the scripted Ollama loads a model: as the real one was recorded to, or else as the estimator says."""

import json
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from bench.accuracy import profile_of
from rig.install import BUILT_OLLAMA
from vram_estimator import Settings
from vram_estimator.answers import as_launched
from vram_estimator.listing import Listing
from vram_estimator.pricing import Pricing
from vram_estimator.scheduler import Scheduler

DATA = Path(__file__).parents[1] / "data"
ANSWERS_BY_VERSION = json.loads((DATA / "answers.json").read_text())
ANSWERS = ANSWERS_BY_VERSION[BUILT_OLLAMA]
OWN_FITS = [json.loads(line) for line in (DATA / "own-fits.jsonl").read_text().splitlines()]


@dataclass(frozen=True)
class Loaded:
    layers: int
    experts_in_ram: bool
    gpu_bytes: int
    size: int
    size_vram: int


def recorded_fit(shape, context, free_bytes):
    for row in OWN_FITS:
        if (row["shape"], row["context"], row["free_bytes"]) == (shape, context, free_bytes):
            return Loaded(*(row[field] for field in Loaded.__annotations__))
    return None


@lru_cache(maxsize=4096)
def _lighter_load(pricing, blocks):
    lighter, whole = Pricing(pricing.profile, replace(pricing.settings, cpu_expert_blocks=blocks)), pricing.total_layers
    listing = Listing(lighter)
    return Loaded(whole, True, lighter.estimate(whole).gpu_bytes, listing.line(whole - 1)[0], listing.line(whole)[1])


def _with_experts_in_ram(pricing, room_bytes):
    loads = (_lighter_load(pricing, blocks) for blocks in range(1, len(pricing.profile.blocks) + 1))
    return next((loaded for loaded in loads if loaded.gpu_bytes <= room_bytes), None)


def _pricing(shape, version, options, free_bytes):
    profile, context = profile_of(shape), options.get("num_ctx", 4096)
    settings = Settings(context=context, batch=options.get("num_batch"), ollama_version=version, under_ollama=True)
    return Pricing(profile, as_launched(profile, settings, [free_bytes]))


def evicts_others(shape, version, options, free_bytes):
    pricing, count = _pricing(shape, version, options, free_bytes), options.get("num_gpu", -1)
    layers = count if 0 <= count < pricing.total_layers else pricing.total_layers
    return layers > 0 and not Scheduler(pricing).spares_others(layers, [free_bytes])


def load_under(scheduler, count, seen_free_bytes):
    pricing = scheduler.pricing
    found = pricing.estimate(scheduler.own_fit([seen_free_bytes]) if count < 0 else count)
    moves_experts = count < 0 and scheduler.offloads_experts and found.layers < found.total_layers
    if moves_experts and (loaded := _with_experts_in_ram(pricing, seen_free_bytes - scheduler.reserve_bytes)):
        return loaded
    return Loaded(found.layers, False, found.gpu_bytes, *scheduler.reported(found.layers))


def computed_load(shape, version, options, seen_free_bytes, reserve_bytes=None):
    scheduler = Scheduler(_pricing(shape, version, options, seen_free_bytes), reserve_bytes)
    return load_under(scheduler, options.get("num_gpu", -1), seen_free_bytes)
