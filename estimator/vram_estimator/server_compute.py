"""The compute buffer of llama-server from Ollama 0.30.1 on, found by playing the tapes of its steps.

Most blocks leave the heap as an earlier one did, so each distinct step is recorded and played only once.
"""

from collections.abc import Callable, Hashable

from vram_estimator.cache import borrowed_caches
from vram_estimator.compute import Buffer
from vram_estimator.heap import Heap, Span
from vram_estimator.profile import Profile
from vram_estimator.server_graph import GraphStep, Onward, ServerGraph
from vram_estimator.settings import Run
from vram_estimator.tape import TensorId, play

# The heap's holes and top, and where the lasting tensors are.
_HeapState = tuple[tuple[Span, ...], int, tuple[tuple[TensorId, Span], ...]]
_EMPTY_HEAP = 0


class ServerComputeBuffer:
    def __init__(self, profile: Profile, run: Run, cpu_expert_blocks: int = 0) -> None:
        self._profile, self._run, self._cpu_expert_blocks = profile, run, cpu_expert_blocks
        # States are numbered, since they are slow to hash.
        self._states: list[_HeapState] = [((), 0, ())]
        self._numbers: dict[_HeapState, int] = {}
        self._steps: dict[Hashable, GraphStep] = {}
        self._outcomes: dict[tuple[int, Hashable], tuple[int, Buffer]] = {}
        self._layouts: dict[tuple[range, int, bool], Buffer] = {}

    def floor_bytes(self, output_matrix_in_ram: bool) -> int:
        """No layout on one card needs less."""
        return ServerGraph(self._profile, self._run).output_bytes()

    def _advance(self, state: int, name: Hashable, record: Callable[[], GraphStep]) -> tuple[int, Buffer]:
        """The state after the step of this name, and the most that was in use during it."""
        if (state, name) not in self._outcomes:
            step = self._steps[name] = self._steps.get(name) or record()
            holes, top, lasting = self._states[state]
            heap, spans = Heap(holes, top), dict(lasting)
            play(step.tape, heap, spans)
            spans |= {lasting_id: spans.pop(result) for result, lasting_id in step.becomes}
            after = tuple(heap.holes), heap.top, tuple(sorted(spans.items()))
            if after not in self._numbers:
                self._numbers[after] = len(self._states)
                self._states.append(after)
            self._outcomes[state, name] = self._numbers[after], Buffer(heap.peak, heap.live_peak)
        return self._outcomes[state, name]

    def _onward(self, held: range, in_ram: int) -> Onward:
        attentions = (self._profile.blocks[index].attention for index in held)
        one_of_each = {attention.sliding: attention for attention in attentions if attention}
        borrowed = borrowed_caches(self._profile, self._run, held, in_ram)
        return Onward(tuple(one_of_each.values()), tuple(size for halves in borrowed for size in halves))

    def _arrivals(self, held: range, in_ram: int) -> dict[int, Onward]:
        """By the block at whose end they arrive, or -1 for the start. A split runs on until the next weight in RAM."""
        blocks, everything = self._profile.blocks, self._onward(held, in_ram)
        with_experts_in_ram = [
            index for index in held if index < self._cpu_expert_blocks and blocks[index].experts_used
        ]
        if not with_experts_in_ram:
            return {in_ram - 1: everything}

        def split_before(reader: int) -> int:
            return max((index for index in with_experts_in_ram if index < reader), default=in_ram - 1)

        first_readers = {each.sliding: index for index in reversed(held) if (each := blocks[index].attention)}
        arrives = {each: split_before(first_readers[each.sliding]) for each in everything.attentions}
        last = split_before(held[-1])
        return {
            index: Onward(
                tuple(each for each in arrives if arrives[each] == index),
                everything.borrowed_bytes if index == in_ram - 1 else (),
                has_output_rows=index == last,
            )
            for index in (in_ram - 1, *arrives.values(), last)
        }

    def _block(self, state: int, index: int, in_ram: bool, onward: Onward | None) -> tuple[int, Buffer]:
        profile, experts_in_ram = self._profile, index < self._cpu_expert_blocks
        # Blocks that differ only in how their matrices are quantised are alike while those stay put.
        kind = (profile.kinds if in_ram or experts_in_ram else profile.outlines)[index]
        # The first block also prepares or copies in what all blocks share.
        prepares = index == 0 and (profile.per_layer_width > 0 or profile.has_rope_factors)
        return self._advance(
            state,
            (kind, in_ram, experts_in_ram, prepares, onward),
            lambda: ServerGraph(profile, self._run, in_ram, experts_in_ram).block(
                profile.blocks[index], prepares, onward
            ),
        )

    def on_card(self, held: range, in_ram: int, output_here: bool, output_in_ram: bool) -> Buffer:
        """For a card that holds the blocks `held`, and computes the first `in_ram` blocks as well."""
        if (layout := (held, in_ram, output_here)) not in self._layouts:
            self._layouts[layout] = self._laid_out(*layout)
        return self._layouts[layout]

    def _pruning(self, held: range, in_ram: int) -> tuple[int, tuple[int, ...]]:
        """How many blocks run for the whole batch, and the copies of caches in RAM that the others need at once."""
        profile, run = self._profile, self._run
        borrowers = [
            index for index, block in enumerate(profile.blocks) if block.attention and not block.attention.owns_cache
        ]
        if not (borrowers and profile.traits.prunes_borrowers and run.mixes_inputs and in_ram > borrowers[0]):
            return len(profile.blocks), ()
        # With a quantised cache, each begins a split with its rotation, and needs no more than the cache's owner did.
        copies = borrowed_caches(profile, run, held, in_ram) if run.kv_cache_type == "f16" else []
        return borrowers[0], tuple(size for halves in copies for size in halves)

    def _laid_out(self, held: range, in_ram: int, output_here: bool) -> Buffer:
        count = len(self._profile.blocks) - self._profile.prediction_blocks
        held, in_ram = range(held.start, min(held.stop, count)), min(in_ram, count)
        unpruned, late_bytes = self._pruning(held, in_ram)
        held, in_ram = range(min(held.start, unpruned), min(held.stop, unpruned)), min(in_ram, unpruned)
        arrivals, graph = self._arrivals(held, in_ram), ServerGraph(self._profile, self._run, in_ram > 0)
        at_start = arrivals.get(-1)
        state, used = self._advance(_EMPTY_HEAP, ("start", at_start), lambda: graph.start(at_start))
        buffers = [used, Buffer(*[graph.output_bytes() if output_here else 0] * 2)]
        for index in (*range(in_ram), *held):
            state, used = self._block(state, index, index < in_ram, arrivals.get(index))
            buffers.append(used)
        if late_bytes:
            pruned = ServerGraph(self._profile, self._run)
            buffers.append(self._advance(state, late_bytes, lambda: pruned.pruned_blocks(late_bytes))[1])
        return Buffer(*map(max, zip(*buffers, strict=True)))

    def drafting_bytes(self, in_ram: bool) -> int:
        """The buffer of multi-token prediction, which runs the last block alone."""
        last = len(self._profile.blocks) - 1
        onward = None if in_ram else self._onward(range(last, last + 1), 0)
        state, _ = self._advance(
            _EMPTY_HEAP, ("draft", onward), lambda: ServerGraph(self._profile, self._run).start_drafting(onward)
        )
        return self._block(state, last, in_ram, None)[1].size_bytes

    def pipeline_bytes(self, held: range) -> int:
        return ServerGraph(self._profile, self._run).pipeline_bytes(self._onward(held, 0))
