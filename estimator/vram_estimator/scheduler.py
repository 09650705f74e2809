"""What Ollama's scheduler believes a load needs, as opposed to what the load takes.

That belief decides how many layers Ollama places by itself, when it evicts another model, what
/api/ps reports, and which explicit counts send it into an endless loop. For its own engine it
measures. For the llama.cpp runner it guesses the compute buffer, usually far too high.
"""

from collections.abc import Sequence

from vram_estimator.pricing import Pricing
from vram_estimator.settings import Engine
from vram_estimator.split import OLLAMA_RESERVE_BYTES

_FIT_MARGIN_BYTES = 1 << 30
# Before 0.30, Ollama bisects on float32 for the factor by which the layers overfill what is spare.
# From 16 up, neighbouring floats are further apart than its stopping distance, and it never stops.
_HANG_FACTOR = 16
_DRIFT_BYTES = 24 << 20


class Scheduler:
    def __init__(self, pricing: Pricing) -> None:
        self.pricing = pricing
        self._guess = self._guessed_buffers() if pricing.run.engine is Engine.LLAMA_RUNNER else None

    def _guessed_buffers(self) -> tuple[int, int]:
        """For a whole model, and for a partly offloaded one."""
        profile, run = self.pricing.profile, self.pricing.run
        row, width, cells = 4 * run.batch, profile.width, run.context * run.slots
        attentions = [block.attention for block in profile.blocks if block.attention]
        heads = max((a.heads for a in attentions), default=1)
        kv_heads = max((a.kv_heads for a in attentions), default=1)
        key_size = max((a.key_size for a in attentions), default=0)
        scores, logits = row * cells * (heads + 1), row * (width + profile.vocabulary)
        # The output matrix is taken to be Q6_K, and the query matrix Q4_K.
        output, query = logits + width * profile.vocabulary * 105 // 128, width * heads * key_size * 9 // 16
        keys = 4 * cells * key_size * kv_heads
        stream, queries = row * width, row * heads * key_size
        experts = 3 * profile.blocks[0].feed_forward_matrices[1] * bool(profile.blocks[0].experts_used)
        # Activations beside the scores in a whole model, and further bytes in a partial one.
        whole, extra = {
            "llama": (4 * stream, query + keys - 2 * stream),
            "qwen2": (2 * stream, 4 * width * cells),
            "gemma": (2 * stream + 2 * queries, 32 * key_size * cells + query),
            "deepseek2": (3 * stream + 2 * queries, keys + query - stream),
            "other": (4 * stream, 4 * width * cells + query),
        }.get(profile.traits.guess_family, (-1, 0))
        if whole < 0:
            by_cache = heads // kv_heads * self.pricing.estimate(-1).kv_bytes // 6
            return by_cache, by_cache
        partial = max(output + stream * (profile.traits.guess_family == "llama"), scores + whole + extra)
        return max(logits, scores + whole), max(partial, experts + 4 * stream if experts else 0)

    def _buffer_bytes(self, layers: int) -> int:
        return max(self._guess) if self._guess else self.pricing.estimate(layers).compute_bytes

    def _held_back_bytes(self, layers: int) -> int:
        """What it subtracts from each card's free memory before it counts layers."""
        if self.pricing.run.engine is Engine.LLAMA_SERVER:
            return _FIT_MARGIN_BYTES + self._buffer_bytes(layers)
        blocks = self.pricing.total_layers - 1
        first_block = self.pricing.layer_bytes(blocks) - self.pricing.layer_bytes(blocks - 1)
        return OLLAMA_RESERVE_BYTES + self._buffer_bytes(layers) + (first_block if self._guess else 0)

    def accepts(self, layers: int, free_bytes: Sequence[int]) -> bool:
        """Whether it thinks that this many layers fit. If not, it evicts other models first."""
        needed = self.pricing.layer_bytes(layers)
        if needed > sum(free_bytes):
            return False
        held_back = self._held_back_bytes(layers)
        return needed <= sum(max(0, free - held_back) for free in free_bytes)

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
        held_back = max(self._held_back_bytes(layers), self._held_back_bytes(whole)) + live * _DRIFT_BYTES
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
        return (size, size) if self.pricing.run.engine is Engine.OLLAMA else (found.gpu_bytes, found.gpu_bytes)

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
