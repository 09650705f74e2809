"""What Ollama's scheduler believes a load needs, as opposed to what the load takes.

That belief decides how many layers Ollama places by itself, when it evicts another model, what
/api/ps reports, and which explicit counts send it into an endless loop. For its own engine it
measures. For the llama.cpp runner it guesses the compute buffer, usually far too high.
"""

from collections.abc import Sequence

from vram_estimator.pricing import Pricing
from vram_estimator.settings import Engine

# Before 0.30, Ollama bisects on float32 for the factor by which the layers overfill what is spare.
# From 16 up, neighbouring floats are further apart than its stopping distance, and it never stops.
_HANG_FACTOR = 16
_DRIFT_BYTES = 24 << 20
# From 0.30 on, it evicts when its guess at a whole model passes this share of what is free.
_EVICTION_SHARE = 0.8
# (least batch, bytes added to that guess)
_BATCH_SURCHARGES = ((2048, 2 << 30), (1024, 768 << 20))


class Scheduler:
    def __init__(self, pricing: Pricing) -> None:
        self.pricing = pricing
        self._guess = pricing.guess

    @property
    def fits_itself_better(self) -> bool:
        """llama-server's own fit moves experts to RAM before layers, and keeps a vision tower on the card."""
        pricing = self.pricing
        special = pricing.profile.has_experts or pricing.tower_if_whole.weights_bytes > 0
        return pricing.run.engine is Engine.LLAMA_SERVER and special

    def accepts(self, layers: int, free_bytes: Sequence[int]) -> bool:
        """Whether it thinks that this many layers fit."""
        needed = self.pricing.layer_bytes(layers)
        if needed > sum(free_bytes):
            return False
        held_back = self.pricing.held_back_bytes(layers)
        return needed <= sum(max(0, free - held_back) for free in free_bytes)

    def spares_others(self, layers: int, free_bytes: Sequence[int]) -> bool:
        """Whether this count loads without evicting other models. Sending none is like asking for all."""
        profile, run = self.pricing.profile, self.pricing.run
        if run.engine is not Engine.LLAMA_SERVER:
            return self.accepts(layers, free_bytes)
        if layers < self.pricing.total_layers:
            return True
        # It adds to the file's size an f16 cache for every block, whatever the windows and the cache type.
        attentions = [block.attention for block in profile.blocks if block.attention]
        head_size = profile.width // max((attention.heads for attention in attentions), default=1)
        kv_heads = min((attention.kv_heads for attention in attentions), default=0)
        cache = 4 * len(profile.blocks) * kv_heads * head_size * run.context * run.slots
        batch = next((size for least, size in _BATCH_SURCHARGES if run.batch >= least and not profile.embeds), 0)
        return profile.file_bytes + cache + batch <= _EVICTION_SHARE * sum(free_bytes)

    def own_fit(self, free_bytes: Sequence[int]) -> int:
        """The layers that it places when no num_gpu is sent."""
        return next(n for n in range(self.pricing.total_layers, -1, -1) if not n or self.accepts(n, free_bytes))

    def obeys(self, layers: int, free_bytes: Sequence[int], live: bool = True) -> bool:
        """Whether an explicit count is loaded as asked, rather than hanging Ollama or coming out as 0.

        A `live` figure for the free memory may be a little out of date by the time that Ollama looks.
        """
        if not layers or self.pricing.run.engine is Engine.LLAMA_SERVER:
            return True
        # It lays the count out with the output layer among them first, and with the buffer of that layout.
        whole = self.pricing.total_layers
        layers = min(layers, whole)
        held_back = max(self.pricing.held_back_bytes(layers), self.pricing.held_back_bytes(whole)) + live * _DRIFT_BYTES
        output = self.pricing.layer_bytes(whole) - self.pricing.layer_bytes(whole - 1)
        needed = max(self.pricing.layer_bytes(layers), output + self.pricing.layer_bytes(layers - 1))
        return needed <= (_HANG_FACTOR - (4 if live else 0.5)) * sum(max(0, free - held_back) for free in free_bytes)

    def reported(self, layers: int) -> tuple[int, int]:
        """`size` and `size_vram` as /api/ps gives them, on one card."""
        found = self.pricing.estimate(layers)
        if self._guess:
            whole = layers == self.pricing.total_layers
            buffer = self._guess[not whole] if layers else 0
            everything = self.pricing.layer_bytes(self.pricing.total_layers)
            return everything + buffer, self.pricing.layer_bytes(layers) + buffer
        size = found.gpu_bytes + found.ram_bytes
        if layers < self.pricing.total_layers:
            return size, found.gpu_bytes
        if self.pricing.run.engine is not Engine.OLLAMA:
            # Ollama adds up the buffers in llama-server's log, where a tower's weights are not one.
            size = found.gpu_bytes - self.pricing.tower_if_whole.weights_bytes
        return size, size

    def layers_shown_by(self, size_bytes: int, vram_bytes: int) -> int:
        """The layer count behind a line of /api/ps, which does not give one."""
        whole = self.pricing.total_layers
        if not vram_bytes or vram_bytes >= size_bytes:
            return whole if vram_bytes else 0
        if self._guess:
            # The guessed buffer is in both figures, so their difference is just the layers in RAM.
            on_gpu = self.pricing.layer_bytes(whole) - (size_bytes - vram_bytes)
            return min(range(whole), key=lambda n: abs(self.pricing.layer_bytes(n) - on_gpu))
        on_gpu = vram_bytes - self.pricing.estimate(whole // 2 or 1).compute_bytes
        return min(range(whole), key=lambda n: abs(self.pricing.layer_bytes(n) - on_gpu))
