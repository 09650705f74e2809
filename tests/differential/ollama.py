"""An Ollama with several models, in memory. It loads, evicts, crashes and hangs by the rules of the real one."""

import math
from copy import copy
from dataclasses import dataclass, replace
from functools import cache

from gpu_scaler.domain.model import Resident
from gpu_scaler.domain.ollama_errors import UpstreamError, failure_from
from rig import hollow
from rig.scripted import OUT_OF_MEMORY
from rig.scripted_loads import Loaded, load_under
from rig.shapes import SHAPES
from vram_estimator import Settings, profile_from_show
from vram_estimator.answers import as_launched
from vram_estimator.pricing import Pricing
from vram_estimator.scheduler import Scheduler

_KEEP_SECONDS, _FOR_EVER_SECONDS = 300, 9e9
_MAX_LOADED_MODELS = 3


class HangError(Exception):
    """The count sends Ollama into its endless loop."""


@dataclass
class Runner:
    loaded: Loaded
    context: int
    num_gpu: int | None
    batch: int | None
    expires_at: float = math.inf


@cache
def _true_profile(name, error):
    shape = SHAPES[name]
    widths = {key: round(getattr(shape, key) * (1 + error) / 256) * 256 for key in ("feed_forward", "expert_width")}
    return profile_from_show(hollow.show(replace(shape, **widths) if error else shape))


@cache
def _scheduler(shape, error, settings):
    return Scheduler(Pricing(_true_profile(shape, error), settings))


class OllamaInMemory:
    def __init__(self, trace):
        self._trace, self.runners = trace, {}
        self.now, self.other_bytes = 1000.0, 0
        self.loads = self.evictions = self.failures = 0

    @property
    def free_bytes(self):
        held = (runner.loaded.gpu_bytes for runner in self.runners.values())
        held_bytes = sum(size + self._trace.driver_bytes for size in held if size)
        return max(0, self._trace.total_bytes - self.other_bytes - held_bytes)

    def wait(self, seconds):
        self.now += seconds
        self.runners = {name: runner for name, runner in self.runners.items() if runner.expires_at > self.now}

    def residents(self):
        return [
            Resident(name, name, runner.loaded.size, runner.loaded.size_vram, runner.context, runner.expires_at)
            for name, runner in self.runners.items()
        ]

    def unload(self, name):
        self.runners.pop(name, None)

    def evict(self, name):
        self.evictions += 1
        self.unload(name)

    def _believed_free_bytes(self):
        listed_bytes = sum(runner.loaded.size_vram for runner in self.runners.values())
        return max(0, min(self.free_bytes, self._trace.total_bytes - listed_bytes))

    def _scheduler_for(self, model, batch):
        trace = self._trace
        settings = Settings(
            context=model.context,
            batch=batch,
            parallel=trace.slots,
            kv_cache_type=trace.cache_type,
            flash_attention=None if trace.cache_type == "f16" else True,
            ollama_version=trace.version,
            under_ollama=True,
        )
        launched = as_launched(_true_profile(model.shape, model.error), settings, [self._believed_free_bytes()])
        return _scheduler(model.shape, model.error, launched)

    def _has_to_evict(self, model, num_gpu, batch):
        scheduler = self._scheduler_for(model, batch)
        layers = min(scheduler.pricing.total_layers, math.inf if num_gpu is None else num_gpu)
        is_crowded = layers and not scheduler.spares_others(layers, [self._believed_free_bytes()])
        return len(self.runners) >= _MAX_LOADED_MODELS or is_crowded

    def _load(self, model, num_gpu, batch):
        self.unload(model.name)
        while self.runners and self._has_to_evict(model, num_gpu, batch):
            self.evict(min(self.runners))
        self.loads += 1
        scheduler, free_bytes = self._scheduler_for(model, batch), self.free_bytes
        if num_gpu and not scheduler.obeys(num_gpu, [free_bytes], live=False):
            if scheduler.reserve_behind(0, free_bytes):
                raise HangError
            loaded = load_under(scheduler, 0, free_bytes)
        else:
            loaded = load_under(scheduler, -1 if num_gpu is None else num_gpu, free_bytes)
        if loaded.gpu_bytes and loaded.gpu_bytes + self._trace.driver_bytes > free_bytes:
            raise self.crash(model)
        self.runners[model.name] = Runner(loaded, model.context, num_gpu, batch)

    def load(self, model, num_gpu=None, batch=None):
        runner = self.runners.get(model.name)
        if not (runner and num_gpu in (None, runner.num_gpu) and batch == runner.batch):
            self._load(model, num_gpu, batch)
        runner = self.runners[model.name]
        runner.expires_at = self.now + (_FOR_EVER_SECONDS if self._trace.keeps_for_ever else _KEEP_SECONDS)
        return runner.loaded

    def crash(self, model):
        """From 0.30 on, running out of memory unloads every model."""
        self.failures += 1
        takes_all_down = self._scheduler_for(model, None).pricing.run.engine.traits.fits_itself
        for name in list(self.runners) if takes_all_down else [model.name]:
            self.unload(name)
        return UpstreamError(failure_from(OUT_OF_MEMORY))

    def compute(self, model, is_card_full=False):
        lacks_memory = is_card_full or self.free_bytes < self._trace.scratch_bytes
        if self.runners[model.name].loaded.gpu_bytes and lacks_memory:
            raise self.crash(model)

    def would_fail(self, model):
        """If the request came as it is now."""
        twin = copy(self)
        twin.runners = {name: copy(runner) for name, runner in self.runners.items()}
        try:
            twin.load(model, model.num_gpu)
            twin.compute(model)
        except (UpstreamError, HangError):
            return True
        return False
