"""What a model may have of the cards under one reading. Each figure is worked out once, when it is first needed."""

from dataclasses import dataclass
from functools import cached_property

from gpu_scaler.core.cards import Memory
from gpu_scaler.core.sizing import Sizing
from gpu_scaler.core.state import Lesson
from gpu_scaler.core.valves import AdminValves


@dataclass(frozen=True, kw_only=True)
class Room:
    sizing: Sizing
    memory: Memory
    valves: AdminValves
    # All layers, or the user's num_gpu.
    allowed_layers: int
    lessons: tuple[Lesson, ...]
    # Ollama must be given no cause to evict another model.
    spares_others: bool
    # With experts in RAM, Ollama's own fit puts every layer on the GPU, and so passes the user's num_gpu.
    ceiling_binds_experts: bool

    def _layers_for(self, lesson: Lesson) -> int:
        spare_bytes = sum(self.memory.unclaimed_bytes) - lesson.free_bytes
        change_bytes = abs(spare_bytes - sum(self.sizing.need_bytes(lesson.layers)))
        is_as_it_was = change_bytes <= 2 * self.memory.noise_bytes
        return lesson.layers if is_as_it_was else self.sizing.most_within(spare_bytes)

    @cached_property
    def cap(self) -> int:
        """The most layers that the user's num_gpu and every lesson allow."""
        return min([self.allowed_layers, *map(self._layers_for, self.lessons)])

    @cached_property
    def own_fit(self) -> int:
        """The layers that Ollama places when it is sent no count."""
        return self.sizing.own_fit(self.memory)

    @cached_property
    def under_limit(self) -> int:
        """The most layers that fit under the admin's memory limit."""
        return self.sizing.most_under(self.memory, self.valves.scaling_start)

    @cached_property
    def best_count(self) -> int:
        """The most layers that the filter would ask for."""
        return self.lowered_to_safe(min(self.under_limit, self.cap))

    def lowered_to_safe(self, layers: int) -> int:
        return self.sizing.most_safe(layers, self.memory, self.spares_others)

    def is_safe(self, layers: int) -> bool:
        return self.sizing.safe(layers, self.memory, self.spares_others)

    def fits_under_limit(self, layers: int) -> bool:
        return self.sizing.fits(layers, self.memory, self.valves.scaling_start)

    @property
    def _tolerated_percent(self) -> float:
        return min(self.valves.tolerated_percent, max(self.memory.spill_percent, self.valves.scaling_start))

    def tolerates(self, layers: int) -> bool:
        """Whether they fit under the limit plus the tolerance."""
        percent = self._tolerated_percent
        return self.sizing.fits(layers, self.memory, percent, hopeful=percent >= 100)

    @property
    def tolerates_own_fit(self) -> bool:
        percent = self._tolerated_percent
        return self.sizing.own_fit_stays_under(self.memory, percent, hopeful=percent >= 100)

    @cached_property
    def allows_own_fit(self) -> bool:
        return self.own_fit <= self.cap and not self.ceiling_binds_experts and self.tolerates_own_fit

    def makes_ollama_evict(self, layers: int) -> bool:
        return self.sizing.makes_ollama_evict(layers, self.memory)

    @property
    def own_fit_evicts(self) -> bool:
        """Left to itself, Ollama evicts every other model before it leaves a layer on the CPU."""
        return self.makes_ollama_evict(self.sizing.total_layers)
