"""The two questions that the library answers."""

from collections.abc import Sequence

from vram_estimator.pricing import Estimate, Pricing
from vram_estimator.profile import Profile
from vram_estimator.scheduler import Scheduler
from vram_estimator.settings import Settings


def estimate(
    profile: Profile, settings: Settings, layers: int, vram_bytes: Sequence[int] = (), *, draft: Profile | None = None
) -> Estimate:
    """What the model takes with `num_gpu=layers`: on one card, or split over cards with `vram_bytes` free."""
    return Pricing(profile, settings, draft).estimate(layers, vram_bytes)


def fit(profile: Profile, settings: Settings, vram_bytes: Sequence[int], *, draft: Profile | None = None) -> Estimate:
    """The most layers that the engine will load into `vram_bytes`, which has one figure per card."""
    pricing = Pricing(profile, settings, draft)
    found, scheduler = pricing.fit(vram_bytes), Scheduler(pricing)
    layers = next(n for n in range(found.layers, -1, -1) if scheduler.obeys(n, vram_bytes, live=False))
    return found if layers == found.layers else pricing.estimate(layers, vram_bytes)
