"""What /api/ps says of a load from Ollama 0.30 on, and the load behind such a line.

Ollama adds up the buffers in llama-server's log, but a later line of one kind replaces an earlier one. So it lists
the sliding cache without the full one, and a draft's cache and compute buffer in place of the model's. A draft model
in a file of its own replaces the weights too, and whether all layers are on the GPU. A tower's weights and a cache's
rotations are in no such line. A later Ollama may add up both cache lines, so both ways of counting are accepted.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from vram_estimator.cache import attended_cells
from vram_estimator.pricing import CardShare, Pricing
from vram_estimator.settings import parse_version
from vram_estimator.units import MIB

# Before this version, `size` counts the weights of a partly offloaded model nearly twice, and tells nothing.
_TRUE_SIZE_SINCE = (0, 30, 11)
# `size` also has the file's metadata and the CPU's own buffers, which are known only roughly.
_SIZE_SLACK_BYTES = 32 * MIB
# A count explains a line only by chance if it is not this close.
_EXACT_BYTES = 4 * MIB
# What a driver's context and its pool can account for, per card.
USUAL_OVERHEAD_BYTES = 512 * MIB


@dataclass(frozen=True)
class Load:
    """How a loaded model lies."""

    # With experts in RAM, this is how many whole layers would take as much of the card.
    layers: int
    gpu_bytes: int
    # How far the line is from what such a load should show.
    misfit_bytes: int = 0
    # With experts in RAM, the layers that llama-server counts as offloaded. Otherwise 0.
    layers_without_experts: int = 0


@dataclass(frozen=True)
class Clues:
    """What is known of a load besides its line. Nothing is, for one that somebody else caused."""

    # The num_gpu that was sent, or else whether it is certain that none was.
    count: int = 0
    own_fit: bool = False
    # What its own fit was expected to place.
    expected_layers: int = 0
    # What it took of each card.
    cards_bytes: Sequence[int] = ()


NO_CLUES = Clues()


class Listing:
    def __init__(self, pricing: Pricing) -> None:
        self._pricing = pricing.without_allowances()
        profile, run = pricing.profile, pricing.run
        usual = len(profile.blocks) - profile.prediction_blocks
        # Running totals of each cache line, in the order of the log. Blocks count from the last backwards.
        lines: tuple[list[int], ...] = [], [], []
        for index in reversed(range(len(profile.blocks))):
            attention = profile.blocks[index].attention
            own_line = None if not attention else 2 if index >= usual else int(attention.sliding)
            for number, line in enumerate(lines):
                line.append(pricing.block_caches[index] if number == own_line else 0)
        self._cache_lines = [list(accumulate([0, *line], initial=0)) for line in lines]
        embeddings_bytes = (16 if run.mixes_inputs else 8) * profile.width
        self._host_bytes = run.batch * (
            embeddings_bytes + (2 if run.flash else 4) * attended_cells(profile, run, False)
        )

    def _replaced_cache_bytes(self, start: int, stop: int) -> int:
        """Of the layers on one device, all cache lines but the last."""
        sizes = [size for line in self._cache_lines if (size := line[stop] - line[start])]
        return sum(sizes[:-1])

    def _replaced_bytes(self, layers: int, cards: Sequence[CardShare]) -> int:
        replaced = start = 0
        for card in reversed([card for card in cards if card.layers]):
            replaced += self._replaced_cache_bytes(start, start + card.layers)
            if not start and self._pricing.run.drafted_tokens:
                tower = self._pricing.tower_if_whole.compute_bytes if card.layers == self._pricing.total_layers else 0
                own_buffer = card.compute_bytes - tower - self._pricing.rotation_bytes(card.layers)
                replaced += own_buffer - self._pricing.drafting_bytes(layers)
            start += card.layers
        return replaced

    def line(self, layers: int, cards_bytes: Sequence[int] = (), complete: bool = False) -> tuple[int, int]:
        """`size` and `size_vram` under this count, with the file mapped. `complete` adds up all the log's lines."""
        pricing, whole = self._pricing, self._pricing.total_layers
        if not layers:
            # Its own fit still computes on the card.
            size, vram = self.line(1, cards_bytes, complete)
            return size, vram - pricing.layer_bytes(1)
        found = pricing.estimate(layers, cards_bytes)
        replaced = pricing.rotation_bytes(found.layers) + (0 if complete else self._replaced_bytes(layers, found.cards))
        if layers >= whole:
            return (vram := found.gpu_bytes - replaced - pricing.tower_if_whole.weights_bytes), vram
        replaced_in_ram = 0 if complete else self._replaced_cache_bytes(layers, whole)
        buffers = sum(pricing.block_caches) + found.compute_bytes + self._host_bytes - replaced - replaced_in_ram
        return pricing.profile.file_bytes + buffers, found.gpu_bytes - replaced

    def _size_misfit(self, size_bytes: int, expected_bytes: int, layers: int) -> int:
        profile = self._pricing.profile
        if parse_version(self._pricing.settings.ollama_version) < _TRUE_SIZE_SINCE:
            return 0
        # Without mmap, a tied output matrix is counted a second time.
        unmapped_bytes = expected_bytes + (profile.output_matrix_bytes if profile.tied else 0)
        distance = min(abs(size_bytes - expected_bytes), abs(size_bytes - unmapped_bytes))
        if self._pricing.run.mixes_inputs and size_bytes < expected_bytes:
            # The weights in RAM are mapped range by range, with a line for each, so any part of them may be missing.
            distance -= profile.file_bytes - self._pricing.estimate(layers).weights_bytes
        return max(0, distance - _SIZE_SLACK_BYTES - self._host_bytes)

    def _hole_bytes(self, size_bytes: int, expected_bytes: int, layers: int) -> int:
        """A `size` that is off by a small part of the compute buffer shows a hole in that, which is on the card too."""
        surplus_bytes = size_bytes - expected_bytes
        is_off = self._pricing.profile.exact_sizes and self._size_misfit(size_bytes, expected_bytes, layers) > 0
        return surplus_bytes if is_off and abs(surplus_bytes) < self._pricing.estimate(layers).compute_bytes // 4 else 0

    def _ways_of_counting(self) -> tuple[bool, ...]:
        has_several_lines = sum(line[-1] > 0 for line in self._cache_lines) > 1
        return (False, True) if has_several_lines else (False,)

    def _counts_near(self, vram_bytes: int) -> Iterator[int]:
        """The partial counts that could show this figure. The compute buffer is largest with the fewest layers."""
        pricing = self._pricing
        block_bytes = pricing.layer_bytes(pricing.total_layers) // pricing.total_layers
        least_bytes = vram_bytes - 2 * pricing.estimate(1).compute_bytes - 2 * block_bytes
        for layers in range(pricing.total_layers - 1, -1, -1):
            listed_bytes = pricing.layer_bytes(layers) - self._replaced_cache_bytes(0, layers)
            if listed_bytes <= vram_bytes:
                yield layers
                if pricing.layer_bytes(layers) < least_bytes:
                    return

    def _under_count(
        self, layers: int, size_bytes: int, vram_bytes: int, cards_bytes: Sequence[int], complete: bool
    ) -> Load:
        size, vram = self.line(layers, cards_bytes, complete)
        misfit = abs(vram - vram_bytes) + (self._size_misfit(size_bytes, size, layers) if size > vram else 0)
        unlisted_bytes = self._pricing.estimate(layers, cards_bytes).gpu_bytes - vram if layers else 0
        return Load(layers, vram_bytes + unlisted_bytes, misfit)

    @cached_property
    def _without_experts(self) -> "Listing":
        profile, settings = self._pricing.profile, self._pricing.settings
        return Listing(Pricing(profile, replace(settings, cpu_expert_blocks=len(profile.blocks))))

    def _with_experts_in_ram(
        self, size_bytes: int, vram_bytes: int, cards_bytes: Sequence[int], complete: bool
    ) -> Load:
        """llama-server's own fit places all but the experts first, and fills what is left with those."""
        pricing, dense = self._pricing, self._without_experts
        # Before 0.40 it leaves unused prediction blocks out of its count, and so the first block in RAM.
        counts_every_block = pricing.run.drafted_tokens or pricing.run.mixes_inputs
        most = pricing.total_layers - (0 if counts_every_block else pricing.profile.prediction_blocks)
        # The line of a whole count has no size of its own, and one layer less changes it little.
        lines = {n: dense.line(n, cards_bytes, complete) for n in range(pricing.total_layers, 0, -1)}
        sizes = {n: lines[min(n, pricing.total_layers - 1)][0] for n in lines}
        holes = {n: dense._hole_bytes(size_bytes, sizes[n], n) for n in lines}
        shortfalls = {n: vram_bytes - holes[n] - lines[n][1] for n in range(most, 0, -1)}
        nearest = min(shortfalls, key=lambda n: abs(shortfalls[n]))
        # If not even all the rest fits, no experts are on the card, and some count explains the figure.
        holds_some_experts = shortfalls[most] > 0 and abs(shortfalls[nearest]) > vram_bytes // 500
        offloaded = most if holds_some_experts else nearest
        gpu_bytes = dense._pricing.estimate(offloaded, cards_bytes).gpu_bytes + vram_bytes - lines[offloaded][1]
        worth = min(max(1, pricing.fit([gpu_bytes], steady=False).layers), pricing.total_layers - 1)
        return Load(worth, gpu_bytes, dense._size_misfit(size_bytes, sizes[offloaded], offloaded), offloaded)

    def _closest(self, counts: Sequence[int], size_bytes: int, vram_bytes: int, cards_bytes: Sequence[int]) -> Load:
        loads = (
            self._under_count(layers, size_bytes, vram_bytes, cards_bytes, complete)
            for complete in self._ways_of_counting()
            for layers in counts
        )
        return min(loads, key=lambda load: load.misfit_bytes)

    def load_behind(self, size_bytes: int, vram_bytes: int, clues: Clues) -> Load:
        whole = self._pricing.total_layers
        if not vram_bytes:
            return Load(0, 0)
        if self._pricing.settings.draft_bytes:
            return self._beside_a_draft(clues)
        if vram_bytes >= size_bytes or clues.count:
            layers = whole if vram_bytes >= size_bytes else min(clues.count, whole)
            return self._closest([layers], size_bytes, vram_bytes, clues.cards_bytes)
        return self._behind_a_partial_fit(size_bytes, vram_bytes, clues)

    def _beside_a_draft(self, clues: Clues) -> Load:
        """The line tells nothing of the model, so the clues are all that there is."""
        pricing, whole = self._pricing, self._pricing.total_layers
        layers = min(clues.count or clues.expected_layers or whole, whole)
        if not clues.count and (taken_bytes := sum(clues.cards_bytes)):
            # A recurrent state is in the draft's line too, and so is priced twice.
            twice_bytes = sum(pricing.block_caches) - sum(line[-1] for line in self._cache_lines)
            least = pricing.fit([max(0, taken_bytes - USUAL_OVERHEAD_BYTES)], steady=False).layers
            most = pricing.fit([taken_bytes + twice_bytes + _SIZE_SLACK_BYTES], steady=False).layers
            layers = max(1, least, min(layers, most))
        return Load(layers, pricing.estimate(layers, clues.cards_bytes).gpu_bytes)

    def _likeliest(self, closest: Load, size_bytes: int, vram_bytes: int, clues: Clues) -> Load:
        """Small blocks differ by no more than the error in the compute buffer. A distant count can match by chance."""

        def under(layers: int) -> Load:
            return self._closest([layers], size_bytes, vram_bytes, clues.cards_bytes)

        if (expected := under(clues.expected_layers)).misfit_bytes <= closest.misfit_bytes + _SIZE_SLACK_BYTES:
            return expected
        far_off = (under(layers) for layers in self._counts_near(vram_bytes) if abs(layers - closest.layers) > 2)
        rivals = (each for each in far_off if each.misfit_bytes <= 2 * closest.misfit_bytes)
        return min([closest, *rivals], key=lambda each: abs(each.layers - clues.expected_layers))

    def _behind_a_partial_fit(self, size_bytes: int, vram_bytes: int, clues: Clues) -> Load:
        pricing, whole, cards_bytes = self._pricing, self._pricing.total_layers, clues.cards_bytes
        # Its own fit keeps a tower on the card at any count.
        tower = pricing.tower_if_whole
        size_bytes, vram_bytes = size_bytes - tower.compute_bytes, max(1, vram_bytes - tower.compute_bytes)
        load = self._closest(list(self._counts_near(vram_bytes)), size_bytes, vram_bytes, cards_bytes)
        if load.layers and pricing.profile.has_experts and (clues.own_fit or load.misfit_bytes > _EXACT_BYTES):
            ways = self._ways_of_counting()
            loads = (self._with_experts_in_ram(size_bytes, vram_bytes, cards_bytes, complete) for complete in ways)
            load = min(loads, key=lambda load: load.misfit_bytes)
        elif 0 < clues.expected_layers < whole and load.misfit_bytes > _EXACT_BYTES:
            load = self._likeliest(load, size_bytes, vram_bytes, clues)
        return replace(load, gpu_bytes=load.gpu_bytes + tower.gpu_bytes)
