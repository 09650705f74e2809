"""The two questions that the library answers."""

from collections.abc import Sequence
from dataclasses import replace

from vram_estimator.launch import picked_batch
from vram_estimator.pricing import Estimate, Pricing
from vram_estimator.profile import Profile
from vram_estimator.scheduler import Scheduler
from vram_estimator.settings import Settings, resolve
from vram_estimator.units import InputError


def as_launched(profile: Profile, settings: Settings, vram_bytes: Sequence[int]) -> Settings:
    """With the batch that Ollama picks for this much free memory, if the batch is left to it."""
    run = resolve(profile, settings)
    if not run.engine.traits.picks_batch:
        return settings
    if run.main_gpu is not None and vram_bytes and run.main_gpu >= len(vram_bytes):
        raise InputError(f"main_gpu is {run.main_gpu}, but the cards are numbered 0 to {len(vram_bytes) - 1}")
    if settings.batch or profile.embeds:
        return settings
    return replace(settings, batch=picked_batch(profile, run, vram_bytes))


def estimate(
    profile: Profile, settings: Settings, layers: int, vram_bytes: Sequence[int] = (), *, draft: Profile | None = None
) -> Estimate:
    """What the model takes with `num_gpu=layers`: on one card, or split over cards with `vram_bytes` free."""
    return Pricing(profile, as_launched(profile, settings, vram_bytes), draft).estimate(layers, vram_bytes)


def fit(profile: Profile, settings: Settings, vram_bytes: Sequence[int], *, draft: Profile | None = None) -> Estimate:
    """The most layers that the engine will load into `vram_bytes`, which has one figure per card."""
    pricing = Pricing(profile, as_launched(profile, settings, vram_bytes), draft)
    found, scheduler = pricing.fit(vram_bytes), Scheduler(pricing)
    layers = next(n for n in range(found.layers, -1, -1) if scheduler.obeys(n, vram_bytes, live=False))
    return found if layers == found.layers else pricing.estimate(layers, vram_bytes)
