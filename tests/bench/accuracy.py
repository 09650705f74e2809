"""The estimator's error against recorded or fresh loads."""

from functools import cache

from rig import hollow
from rig.shapes import SHAPES
from vram_estimator import Settings, profile_from_show
from vram_estimator.pricing import Pricing


@cache
def profile_of(name):
    return profile_from_show(hollow.show(SHAPES[name]))


def pricing_for(load):
    settings = Settings(
        context=load["context"],
        batch=load["batch"],
        parallel=load["parallel"],
        flash_attention=load["flash"],
        kv_cache_type=load["kv"],
        ollama_version=load["version"],
    )
    return Pricing(profile_of(load["shape"]), settings)
