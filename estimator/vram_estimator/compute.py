"""The compute buffer up to Ollama 0.30.0: the working memory of one batch, found by replaying its allocations.

Most blocks leave the heap as an earlier one did, so each distinct step is replayed only once.
"""

from typing import NamedTuple

from vram_estimator.cache import attended_cells, borrowed_caches
from vram_estimator.graph import Carried, Graph, Place
from vram_estimator.profile import Profile
from vram_estimator.settings import Run

# ggml copies at most 30 inputs at a time.
_MOST_BORROWED_AT_ONCE = 14


class Buffer(NamedTuple):
    size_bytes: int
    # The same without holes. Unlike the size, it never shrinks as the context grows.
    live_bytes: int


class ComputeBuffer:
    def __init__(self, profile: Profile, run: Run, cpu_expert_blocks: int = 0) -> None:
        self._profile, self._run, self._cpu_expert_blocks = profile, run, cpu_expert_blocks
        # States are numbered, since they are slow to hash.
        self._states: list[Carried] = []
        self._numbers: dict[Carried, int] = {}
        self._steps: dict[tuple[int, int, Place], tuple[int, int, int]] = {}

    def _number(self, carried: Carried) -> int:
        number = self._numbers.setdefault(carried, len(self._states))
        if number == len(self._states):
            self._states.append(carried)
        return number

    def floor_bytes(self, output_matrix_in_ram: bool) -> int:
        """No layout on one card needs less."""
        profile, run = self._profile, self._run
        last = profile.blocks[-1 - profile.prediction_blocks].attention
        scores = last.heads * attended_cells(profile, run, last.sliding) if last and not run.flash else 0
        if run.engine.traits.has_own_graph or profile.encoder:
            return 4 * run.batch * scores
        logits = 4 * run.batch * profile.vocabulary + output_matrix_in_ram * profile.output_matrix_bytes
        return logits if run.engine.traits.output_moves_first else max(logits, 4 * run.batch * scores)

    def on_card(self, held: range, in_ram: int, output_here: bool, output_in_ram: bool) -> Buffer:
        """For a card that holds the blocks `held`, and computes the first `in_ram` blocks as well."""
        profile, run = self._profile, self._run
        count = len(profile.blocks) - profile.prediction_blocks
        graph = Graph(profile, run, Carried())
        graph.start(on_card=not in_ram, output_in_ram=output_in_ram)
        state, peak, live = self._number(graph.carried), graph.heap.peak, graph.heap.live_peak
        borrowed = sum(map(sum, borrowed_caches(profile, run, held, in_ram)[:_MOST_BORROWED_AT_ONCE]))
        for index in (*range(min(in_ram, count)), *range(held.start, min(held.stop, count))):
            hands_over = index == in_ram - 1 and bool(held)
            place = Place(
                index < in_ram,
                index < self._cpu_expert_blocks,
                hands_over,
                index == count - 1,
                borrowed if hands_over else 0,
            )
            state, step_peak, step_live = self._block(state, index, place)
            peak, live = max(peak, step_peak), max(live, step_live)
        if output_here or output_in_ram:
            output = self._output(state, output_in_ram)
            peak, live = max(peak, output.size_bytes), max(live, output.live_bytes)
        return Buffer(peak, live)

    def _block(self, state: int, index: int, place: Place) -> tuple[int, int, int]:
        """The state after it, and the buffer's size and the most that was in use during it."""
        profile, block = self._profile, self._profile.blocks[index]
        # Blocks that differ only in how their matrices are quantised are alike while those stay put.
        copies_matrices = place.experts_in_ram or (place.in_ram and (block.experts_used or not self._run.blas))
        key = state, (profile.kinds if copies_matrices else profile.outlines)[index], place
        if key not in self._steps:
            graph = Graph(profile, self._run, self._states[state])
            graph.block(block, place)
            self._steps[key] = self._number(graph.carried), graph.heap.peak, graph.heap.live_peak
        return self._steps[key]

    def _output(self, state: int, in_ram: bool) -> Buffer:
        profile, run = self._profile, self._run
        graph = Graph(profile, run, self._states[state])
        graph.output(in_ram)
        tower = profile.tower if run.engine.traits.has_own_graph else None
        picture_bytes = tower.compute_bytes(run.flash, in_ram) if tower else 0
        return Buffer(max(graph.heap.peak, picture_bytes), max(graph.heap.live_peak, picture_bytes))

    def drafting_bytes(self, in_ram: bool) -> int:
        """The buffer of multi-token prediction, which is as large as the model's own."""
        return self.on_card(range(len(self._profile.blocks)), 0, True, False).size_bytes

    def pipeline_bytes(self, held: range) -> int:
        """Pipelining over several cards is not priced for these engines."""
        return 0
