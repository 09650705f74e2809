"""What Ollama's scheduler believes a load needs, as opposed to what the load takes.

That belief decides how many layers Ollama places by itself, when it evicts another model, what
/api/ps reports, and which explicit counts send it into an endless loop. For its own engine it
measures. For the llama.cpp runner it guesses the compute buffer, usually far too high.
"""

from collections.abc import Sequence
from functools import cache, cached_property

from vram_estimator.launch import evicts_others, only_card
from vram_estimator.listing import NO_CLUES, Clues, Listing, Load
from vram_estimator.pricing import Pricing
from vram_estimator.units import GIB

# Before 0.30, Ollama bisects on float32 for the factor by which the layers overfill what is spare.
# From 16 up, neighbouring floats are further apart than its stopping distance, and it never stops.
_HANG_FACTOR = 16
_DRIFT_BYTES = 24 << 20
_DEFAULT_FIT_TARGET_BYTES = GIB


class Scheduler:
    def __init__(self, pricing: Pricing, reserve_bytes: int | None = None) -> None:
        """`reserve_bytes` is OLLAMA_GPU_OVERHEAD before 0.30, and LLAMA_ARG_FIT_TARGET from then on. None is unset."""
        self.pricing = pricing
        self._guess = pricing.guess
        # An own fit tries one count after another, and each lays out a compute buffer.
        self._pricing_holds_back = cache(pricing.held_back_bytes)
        self._engine = pricing.run.engine.traits
        unset_bytes = _DEFAULT_FIT_TARGET_BYTES if self._engine.fits_itself else 0
        self.reserve_bytes = unset_bytes if reserve_bytes is None else reserve_bytes

    @property
    def offloads_experts(self) -> bool:
        """llama-server's own fit moves experts to RAM before layers, which no count can."""
        return self._engine.offloads_experts and self.pricing.profile.has_experts

    @property
    def fits_itself_better(self) -> bool:
        """It also keeps a vision tower on the card."""
        return self.offloads_experts or self.pricing.tower_if_whole.weights_bytes > 0

    def _held_back_bytes(self, layers: int) -> int:
        return self._pricing_holds_back(layers) + self.reserve_bytes

    def _usable(self, free_bytes: Sequence[int]) -> Sequence[int]:
        several = self._engine.fits_itself and len(free_bytes) > 1
        card = only_card(self.pricing.profile, self.pricing.run, free_bytes) if several else None
        return free_bytes if card is None else [free_bytes[card]]

    def accepts(self, layers: int, free_bytes: Sequence[int]) -> bool:
        """Whether it thinks that this many layers fit."""
        needed = self.pricing.layer_bytes(layers)
        if needed > sum(free_bytes):
            return False
        held_back = self._held_back_bytes(layers)
        return needed <= sum(max(0, free - held_back) for free in self._usable(free_bytes))

    def spares_others(self, layers: int, free_bytes: Sequence[int]) -> bool:
        """Whether this count loads without evicting other models. Sending none is like asking for all."""
        if not self._engine.fits_itself:
            return self.accepts(layers, free_bytes)
        return layers < self.pricing.total_layers or not evicts_others(
            self.pricing.profile, self.pricing.run, free_bytes
        )

    def own_fit(self, free_bytes: Sequence[int]) -> int:
        """The layers that it places when no num_gpu is sent. For experts in RAM, as many as take that memory."""
        return next(n for n in range(self.pricing.total_layers, -1, -1) if not n or self.accepts(n, free_bytes))

    def room_behind(self, layers: int) -> int:
        """The least free memory in which it places this many layers on one card."""
        return self._held_back_bytes(layers) + self.pricing.layer_bytes(layers)

    def reserve_behind(self, layers: int, free_bytes: int) -> int:
        """The largest reserve under which it places this many layers on one card."""
        return max(0, free_bytes - self.pricing.held_back_bytes(layers) - self.pricing.layer_bytes(layers))

    def obeys(self, layers: int, free_bytes: Sequence[int], live: bool = True) -> bool:
        """Whether an explicit count is loaded as asked, rather than hanging Ollama or coming out as 0.

        A `live` figure for the free memory may be a little out of date by the time that Ollama looks.
        """
        if not layers or self._engine.fits_itself:
            return True
        # It lays the count out with the output layer among them first, and with the buffer of that layout.
        whole = self.pricing.total_layers
        layers = min(layers, whole)
        held_back = max(self._held_back_bytes(layers), self._held_back_bytes(whole)) + live * _DRIFT_BYTES
        output = self.pricing.layer_bytes(whole) - self.pricing.layer_bytes(whole - 1)
        needed = max(self.pricing.layer_bytes(layers), output + self.pricing.layer_bytes(layers - 1))
        return needed <= (_HANG_FACTOR - (4 if live else 0.5)) * sum(max(0, free - held_back) for free in free_bytes)

    @cached_property
    def _listing(self) -> Listing:
        return Listing(self.pricing)

    def reported(self, layers: int) -> tuple[int, int]:
        """`size` and `size_vram` as /api/ps gives them, on one card."""
        if self._engine.lists_exact_sizes:
            return self._listing.line(layers) if layers else (self.pricing.estimate(0).ram_bytes, 0)
        found = self.pricing.estimate(layers)
        if self._guess:
            whole = layers == self.pricing.total_layers
            buffer = self._guess[not whole] if layers else 0
            everything = self.pricing.layer_bytes(self.pricing.total_layers)
            return everything + buffer, self.pricing.layer_bytes(layers) + buffer
        size = found.gpu_bytes + found.ram_bytes
        return size, found.gpu_bytes if layers < self.pricing.total_layers else size

    def load_behind(self, size_bytes: int, vram_bytes: int, clues: Clues = NO_CLUES) -> Load:
        """The load behind a line of /api/ps, which gives no layer count."""
        if self._engine.lists_exact_sizes:
            return self._listing.load_behind(size_bytes, vram_bytes, clues)
        layers = self._nearest_count(size_bytes, vram_bytes)
        if clues.count and layers:
            layers = min(clues.count, self.pricing.total_layers)
        size, vram = self.reported(layers)
        # Each further card has a compute buffer, which /api/ps adds in.
        further = max(0, sum(map(bool, clues.cards_bytes)) - 1) * (vram - self.pricing.layer_bytes(layers))
        misfit = abs(vram + further - vram_bytes) + abs(size + further - size_bytes)
        return Load(layers, self.pricing.estimate(layers, clues.cards_bytes).gpu_bytes, misfit)

    def _nearest_count(self, size_bytes: int, vram_bytes: int) -> int:
        whole = self.pricing.total_layers
        if not vram_bytes or vram_bytes >= size_bytes:
            return whole if vram_bytes else 0
        if self._guess:
            # The guessed buffer is in both figures, so their difference is just the layers in RAM.
            on_gpu = self.pricing.layer_bytes(whole) - (size_bytes - vram_bytes)
            return min(range(whole), key=lambda n: abs(self.pricing.layer_bytes(n) - on_gpu))
        on_gpu = vram_bytes - self.pricing.estimate(whole // 2 or 1).compute_bytes
        return min(range(whole), key=lambda n: abs(self.pricing.layer_bytes(n) - on_gpu))
