"""The tensors of one batch, in the order in which the engines up to Ollama 0.30.0 make and drop them.

An operation that works in place (a norm's scale, a softmax, a residual sum) takes no memory and is
not written. A block that was left in RAM is still computed on the card: each matrix is copied in just
before its product, and so is the block's cache. Inputs arrive with the next such copy and stay to the end.
"""

from dataclasses import replace
from typing import NamedTuple

from vram_estimator.cache import attended_cells, cache_halves
from vram_estimator.heap import NOTHING, Heap, Span
from vram_estimator.profile import Attention, Block, Profile
from vram_estimator.settings import Run
from vram_estimator.units import round_up


class Carried(NamedTuple):
    """All that one block leaves to the next."""

    holes: tuple[Span, ...] = ()
    top: int = 0
    stream: Span = NOTHING
    positions: Span = NOTHING
    indexes: tuple[Span, ...] = ()
    # For full and for sliding attention. Flash attention first casts each to half its size.
    masks: tuple[Span, Span] = (NOTHING, NOTHING)
    cast: tuple[bool, bool] = (False, False)
    per_layer: Span = NOTHING


class Place(NamedTuple):
    in_ram: bool
    experts_in_ram: bool
    # The card's own blocks come next, so their inputs arrive during this one.
    hands_over: bool
    last: bool
    # The size of each cache in RAM that a block on the card reads. These arrive with the inputs.
    borrowed_bytes: int = 0


def _copied(size_bytes: int, is_in_ram: bool) -> int:
    """What a weight takes of the buffer. One that is on the card is used where it lies."""
    return size_bytes if is_in_ram else 0


class Graph:
    def __init__(self, profile: Profile, run: Run, carried: Carried) -> None:
        self.profile, self.run, self.heap = profile, run, Heap(carried.holes, carried.top)
        self.stream, self.positions, self.indexes = carried.stream, carried.positions, carried.indexes
        self.masks, self.cast = list(carried.masks), list(carried.cast)
        self.per_layer = carried.per_layer
        self._own = run.engine.traits.has_own_graph
        self._tokens = run.batch if self._own else round_up(run.batch, run.slots)
        # Bytes for one number per token, and for one vector of the model's width per token.
        self._row = 4 * self._tokens
        self._wide = self._row * profile.width

    @property
    def carried(self) -> Carried:
        masks, cast = (self.masks[0], self.masks[1]), (self.cast[0], self.cast[1])
        return Carried(
            tuple(self.heap.holes),
            self.heap.top,
            self.stream,
            self.positions,
            self.indexes,
            masks,
            cast,
            self.per_layer,
        )

    def _product(self, copied_bytes: int, size: int, *done: Span) -> Span:
        matrix, result = self.heap.take(copied_bytes), self.heap.take(size)
        self.heap.give(matrix, *done)
        return result

    def _positions(self) -> None:
        if self.positions == NOTHING:
            self.positions = self.heap.take(self._row)

    def _mask(self, sliding: bool, cast_already: bool = False) -> None:
        if self.masks[sliding] == NOTHING and not (self._own and self.profile.encoder):
            size = self._row * attended_cells(self.profile, self.run, sliding)
            self.cast[sliding] = cast_already and self.run.flash
            self.masks[sliding] = self.heap.take(size // 2 if self.cast[sliding] else size)

    def inputs(self, after_ram: bool = False, borrowed_bytes: int = 0) -> None:
        """Those that blocks on the card need."""
        take = self.heap.take
        self._positions()
        indexes = []
        for attention in self.profile.attention_kinds:
            # Without flash attention, llama.cpp stores values transposed, with an index for every number.
            per_token = 1 if self.run.flash else attention.kv_heads * attention.value_size
            if not self.profile.encoder:
                indexes += [take(self._row)] if self._own else [take(2 * self._row), take(2 * self._row * per_token)]
            self._mask(attention.sliding, after_ram and self.run.blas)
        self.indexes = (*indexes, take(borrowed_bytes), take(4 * self.run.slots if self._own else self._row))

    def start(self, on_card: bool, output_in_ram: bool) -> None:
        heap, profile = self.heap, self.profile
        self.stream = heap.take(self._wide)
        if on_card:
            self.inputs()
        if profile.per_layer_width:
            size = self._row * profile.per_layer_width
            looked_up = heap.take(size)
            copied = self._own and output_in_ram and not on_card
            self.per_layer = self._product(_copied(profile.per_layer_matrix_bytes, copied), size, looked_up)
        if profile.encoder:
            heap.give(heap.take(2 * self._wide))
        elif profile.tower and self._own:
            # The picture's embeddings are copied into the first stream, which is then never freed.
            heap.give(heap.take(self._wide * 256 // self._tokens))
            self.stream = NOTHING
        if profile.traits.streams > 1:
            self.stream = self._product(0, profile.traits.streams * self._wide, self.stream)

    def _project(self, block: Block, attention: Attention, normed: Span, place: Place) -> tuple[Span, Span]:
        """The query, and whatever else must outlive the attention. Keys and values go into the cache."""
        heap, row = self.heap, self._row
        query_size = row * attention.heads * attention.key_size
        if place.in_ram and self.run.blas:
            heap.give(normed)
            normed = NOTHING
        matrix = heap.take(_copied(block.attention_matrices[0], place.in_ram))
        if not (attention.normed or attention.biased):
            self._positions()
        query = heap.take(max(query_size, row * block.query_width))
        heap.give(matrix)
        if attention.biased:
            bias = heap.take(_copied(4 * block.query_width, place.in_ram))
            self._positions()
            heap.give(bias)
        if row * block.query_width > query_size or attention.latent:
            heap.give(normed)
            return self._cut_apart(block, attention, query)
        return self._beside_keys_and_values(block, attention, normed, query, place)

    def _head_sizes(self, attention: Attention) -> tuple[int, int, int]:
        """The bytes of a batch's queries, keys and values."""
        per_size = self._row * attention.kv_heads
        query_size = self._row * attention.heads * attention.key_size
        return query_size, per_size * attention.key_size, per_size * attention.value_size

    def _cut_apart(self, block: Block, attention: Attention, whole: Span) -> tuple[Span, Span]:
        """A fused or gated projection, which the query and the key are copied out of."""
        heap, (query_size, key_size, value_size) = self.heap, self._head_sizes(attention)
        query, key = heap.take(query_size), heap.take(key_size)
        if self.profile.encoder:
            return query, self._product(0, key_size + value_size, whole, key)
        gate = heap.take(query_size) if block.attention_matrices[1] else NOTHING
        heap.give(whole, key)
        self._positions()
        return query, gate

    def _beside_keys_and_values(
        self, block: Block, attention: Attention, normed: Span, query: Span, place: Place
    ) -> tuple[Span, Span]:
        query_size, key_size, value_size = self._head_sizes(attention)
        key_matrix, value_matrix = (_copied(size, place.in_ram) for size in block.attention_matrices[1:3])
        if self.profile.encoder:
            transposed_copies = 0 if self.run.flash else 1 if self._own else 2
            return query, self._product(value_matrix, key_size + value_size * (1 + transposed_copies))
        # Nothing works in place on a reshaped tensor, so the norm or RoPE that follows makes a new one.
        if not attention.owns_cache:
            self.heap.give(normed)
            return self._product(0, query_size, query), NOTHING
        query = self._product(0, query_size, query)
        self._positions()
        if self._own or self.profile.window_tokens:
            key = self._product(0, key_size, self._product(key_matrix, key_size))
            value = self._product(value_matrix, value_size, normed)
        else:
            value = self._product(value_matrix, value_size)
            key = self._product(0, key_size, self._product(key_matrix, key_size, normed))
        self.heap.give(key, value)
        return query, NOTHING

    def _attend(self, block: Block, attention: Attention, normed: Span, place: Place) -> Span:
        heap, row = self.heap, self._row
        query, kept = self._project(block, attention, normed, place)
        if place.last:
            heap.give(self.positions, *self.indexes[:-1])
        mixed_size = row * attention.heads * attention.value_size
        key_cache, value_cache = cache_halves(self.profile, self.run, attention) if place.in_ram else (0, 0)
        if self.run.flash:
            self._mask(attention.sliding)
            keys, values = heap.take(key_cache), heap.take(value_cache)
            if not self.cast[attention.sliding]:
                start, end = mask = self.masks[attention.sliding]
                self.masks[attention.sliding] = self._product(0, (end - start) // 2, mask)
                self.cast[attention.sliding] = True
            mixed = self._product(0, mixed_size, query, keys, values)
        else:
            scores_size = row * attention.heads * attended_cells(self.profile, self.run, attention.sliding)
            keys = heap.take(key_cache)
            # Sinks are weights, so in RAM they start a new round of copies between the scores and the softmax.
            scores = self._product(0, scores_size, query, keys) if attention.sinks and place.in_ram else NOTHING
            self._mask(attention.sliding)
            values = heap.take(value_cache)
            if scores == NOTHING:
                scores = self._product(0, scores_size, query, keys)
            mixed = self._product(0, mixed_size, scores, values)
            mixed = self._product(0, mixed_size, mixed)
        if place.last:
            heap.give(*self.masks)
        if place.in_ram and self.run.blas:
            heap.give(mixed)
            mixed = NOTHING
        return self._product(_copied(block.attention_matrices[3], place.in_ram), self._wide, mixed, kept)

    def _recur(self, block: Block, normed: Span, place: Place) -> Span:
        size = self._row * block.recurrent_width
        projected = self._product(_copied(block.attention_matrices[0], place.in_ram), size)
        work = self._product(
            0, int(size * (self.run.engine.traits.recurrent_copies - 1)) + 8 * block.state_size, projected
        )
        mixed = self._product(0, size // 2, work, normed)
        return self._product(_copied(block.attention_matrices[3], place.in_ram), self._wide, mixed)

    def _shared_expert(self, block: Block, place: Place, *done: Span) -> Span:
        size = 0 if place.in_ram and self.run.blas else self._row * block.shared_width
        halves = self.heap.take(size), self._product(0, size, *done)
        return self._product(0, self._wide, self._product(0, size, *halves))

    def _feed_forward(self, block: Block, normed: Span, place: Place) -> Span:
        heap = self.heap
        shared, source, shared_last = NOTHING, normed, bool(block.shared_width)
        routing = heap.take(2 * self._row * block.experts)
        if block.experts_used == 1:
            # Llama 4 weights a copy of the expert's input, instead of its output.
            if self._own and shared_last:
                shared, shared_last = self._shared_expert(block, place), False
            source = self._product(0, self._wide, routing, NOTHING if shared_last else normed)
            routing = NOTHING
        hidden = self._hidden_layer(block, place, done=NOTHING if shared_last and source == normed else source)
        # The inputs of the card's blocks arrive with this block's last weight.
        has_later_weights = bool(self.profile.traits.norms_after or shared_last or self.profile.encoder)
        out = self._down(block, place, hidden, hands_over=place.hands_over and not has_later_weights)
        heap.give(routing)
        out = self._summed_experts(block, out, shared)
        if shared_last:
            heap.give(self._shared_expert(block, place, normed))
        self._hand_over(place, when=has_later_weights)
        return out

    def _hand_over(self, place: Place, when: bool = True) -> None:
        if place.hands_over and when:
            self.inputs(True, place.borrowed_bytes)

    def _feed_forward_copies(self, block: Block, place: Place) -> tuple[int, ...]:
        is_in_ram = place.in_ram or (place.experts_in_ram and block.experts_used > 0)
        return tuple(_copied(size, is_in_ram) for size in block.feed_forward_matrices)

    def _hidden_layer(self, block: Block, place: Place, done: Span) -> Span:
        size, (gate_matrix, up_matrix, _) = self._row * block.hidden_width, self._feed_forward_copies(block, place)
        if not block.feed_forward_matrices[0]:
            up = self._product(up_matrix, 2 * size if block.fused_gate else size, done)
            return self._product(0, size, up) if block.fused_gate else up
        gate, up = self._product(gate_matrix, size), self._product(up_matrix, size, done)
        if self._own and block.experts_used == 1:
            self.heap.give(up)
            return gate
        return self._product(0, size, up, gate)

    def _down(self, block: Block, place: Place, hidden: Span, hands_over: bool) -> Span:
        matrix = self.heap.take(self._feed_forward_copies(block, place)[2])
        self._hand_over(place, when=hands_over and not block.biased_down)
        out = self.heap.take(self._wide * max(1, block.experts_used))
        self.heap.give(matrix, hidden)
        self._hand_over(place, when=hands_over and block.biased_down)
        return out

    def _summed_experts(self, block: Block, out: Span, shared: Span) -> Span:
        if shared != NOTHING:
            self.heap.give(out)
            return shared
        return self._product(0, self._wide, out) if block.experts_used > 1 else out

    def _beside_blas(self, block: Block, place: Place) -> None:
        """A BLAS library takes the plain products of a block in RAM, and its attention. Experts still come over."""
        heap = self.heap
        if block.experts_used:
            out = heap.take(self._wide)
            heap.give(self.stream)
            self.stream, out = out, self._feed_forward(block, heap.take(self._wide), place)
        else:
            out = heap.take(self._wide)
            self._hand_over(place)
        heap.give(self.stream)
        self.stream = out

    def block(self, block: Block, place: Place) -> None:
        if place.in_ram and self.run.blas:
            # Biases and sinks draw the attention back onto the card.
            if not (block.attention and block.attention.sinks):
                return self._beside_blas(block, place)
            block = replace(block, attention_matrices=(0, 0, 0, 0))
        fed = self._in_streams(block, place) if self.profile.traits.streams > 1 else self._in_one_stream(block, place)
        if fed is not None:
            if self.profile.traits.sums_into_stream or (self._own and block.experts_used == 1):
                self.stream, fed = fed, self.stream
            self.heap.give(self.stream)
            self.stream = fed
        return None

    def _mix(self, block: Block, place: Place) -> Span:
        normed = NOTHING if self.profile.encoder else self.heap.take(self._wide)
        if block.attention:
            return self._attend(block, block.attention, normed, place)
        return self._recur(block, normed, place) if block.state_size else normed

    def _in_one_stream(self, block: Block, place: Place) -> Span | None:
        """The result of the feed-forward layer. None if that is too small to matter."""
        out = self._mix(block, place)
        if place.last and not self.profile.encoder:
            # Only the tokens that need logits go on: the last of each slot in Ollama's engine, and all in llama.cpp.
            if self._own:
                return None
            out = self._product(0, self._wide, out)
            self.stream = self._product(0, self._wide, self.stream, *self.indexes[-1:])
        self.heap.give(self.stream)
        self.stream = out
        return self._feed_forward(block, self.heap.take(self._wide), place)

    def _in_streams(self, block: Block, place: Place) -> Span:
        """Gemma 3n predicts its parallel streams before the block and corrects them after it."""
        heap, size = self.heap, self.profile.traits.streams * self._wide
        self.stream, side = self._product(0, size, heap.take(size), self.stream), heap.take(2 * self._wide)
        out = self._mix(block, place)
        fed = self._feed_forward(block, heap.take(self._wide), place)
        heap.give(out, side)
        return self._product(0, size, heap.take(size), fed)

    def output(self, in_ram: bool) -> None:
        if self.profile.encoder or self._own or (in_ram and self.run.blas):
            return
        self.heap.give(self.per_layer)
        if self.profile.traits.streams > 1:
            others = self.heap.take((self.profile.traits.streams - 1) * self._wide)
            self.stream = self._product(0, self._wide, self.stream, others)
        self._product(_copied(self.profile.output_matrix_bytes, in_ram), self._row * self.profile.vocabulary)
