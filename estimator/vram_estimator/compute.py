"""The compute buffer up to Ollama 0.30.0: the working memory of one batch, found by replaying its allocations.

Most blocks leave the heap as an earlier one did, so each distinct step is replayed only once.
"""

from typing import NamedTuple

from vram_estimator.cache import attended_cells, borrowed_caches
from vram_estimator.graph import Carried, Graph, Place
from vram_estimator.profile import Profile
from vram_estimator.settings import Engine, Run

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
        self._steps: dict[tuple[int, int, bool, bool, bool, bool, int], tuple[int, int, int]] = {}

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
        if run.engine is Engine.OLLAMA or profile.encoder:
            return 4 * run.batch * scores
        logits = 4 * run.batch * profile.vocabulary + output_matrix_in_ram * profile.output_matrix_bytes
        return logits if run.engine is Engine.LLAMA_SERVER else max(logits, 4 * run.batch * scores)

    def on_card(self, held: range, in_ram: int, output_here: bool, output_in_ram: bool) -> Buffer:
        """For a card that holds the blocks `held`, and computes the first `in_ram` blocks as well."""
        profile, run = self._profile, self._run
        count = len(profile.blocks) - profile.prediction_blocks
        graph = Graph(profile, run, Carried())
        graph.start(on_card=not in_ram, output_in_ram=output_in_ram)
        state, peak, live = self._number(graph.carried), graph.heap.peak, graph.heap.live_peak
        borrowed = sum(map(sum, borrowed_caches(profile, run, held, in_ram)[:_MOST_BORROWED_AT_ONCE]))
        for index in (*range(min(in_ram, count)), *range(held.start, min(held.stop, count))):
            copied, experts_copied = index < in_ram, index < self._cpu_expert_blocks
            # Blocks that differ only in how their matrices are quantised are alike while those stay put.
            kind = (profile.kinds if (copied and not run.blas) or experts_copied else profile.outlines)[index]
            if copied and profile.blocks[index].experts_used:
                kind = profile.kinds[index]
            hands_over = index == in_ram - 1 and bool(held)
            key = state, kind, copied, experts_copied, hands_over, index == count - 1, borrowed * hands_over
            if key not in self._steps:
                graph = Graph(profile, run, self._states[state])
                graph.block(profile.blocks[index], Place(*key[2:]))
                self._steps[key] = self._number(graph.carried), graph.heap.peak, graph.heap.live_peak
            state, step_peak, step_live = self._steps[key]
            if step_peak > peak:
                peak = step_peak
            if step_live > live:
                live = step_live
        if output_here or output_in_ram:
            graph = Graph(profile, run, self._states[state])
            graph.output(output_in_ram)
            peak, live = max(peak, graph.heap.peak), max(live, graph.heap.live_peak)
            if profile.tower and run.engine is Engine.OLLAMA:
                picture = profile.tower.compute_bytes(run.flash, output_in_ram)
                peak, live = max(peak, picture), max(live, picture)
        return Buffer(peak, live)

    def drafting_bytes(self, in_ram: bool) -> int:
        """The buffer of multi-token prediction, which is as large as the model's own."""
        return self.on_card(range(len(self._profile.blocks)), 0, True, False).size_bytes

    def pipeline_bytes(self, held: range) -> int:
        """Pipelining over several cards is not priced for these engines."""
        return 0
