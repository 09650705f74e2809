"""The operations of one batch in llama-server, from Ollama 0.30.1 on, as GGML_SCHED_DEBUG=2 prints them.

Operations whose results are tiny are left out, unless they have a weight and so may begin a split.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vram_estimator.cache import ROTATION_SIZE, attended_cells, cache_halves, rotation_sizes
from vram_estimator.profile import Attention, Block, Profile, Recurrence
from vram_estimator.settings import KV_CACHE_TYPES, Run
from vram_estimator.tape import LASTING_TENSORS, NO_TENSOR, Recorder, Tape, TensorId
from vram_estimator.units import round_up

# The lasting tensors. From _MASK on there are two of each: for the full cache, and for the sliding one.
STREAM, SIDE_INPUT, _EMBEDDINGS, _POSITIONS, _OUTPUT_ROWS, _ROPE_FACTORS = range(6)
_MASK, _KEY_ROTATION, _VALUE_ROTATION, _KEY_INDEXES, _VALUE_INDEXES = range(6, 16, 2)
_MIXED_INPUT = 16
_BORROWED = range(17, LASTING_TENSORS)
# Over several cards, llama.cpp overlaps batches, and keeps this many copies of each input.
_PIPELINE_COPIES = 4


class GraphStep(NamedTuple):
    tape: Tape
    # (a result, the lasting tensor that it becomes)
    becomes: tuple[tuple[TensorId, TensorId], ...]


class Onward(NamedTuple):
    """What later blocks on the card need from RAM, and that arrives with this step's last split."""

    attentions: tuple[Attention, ...]
    # A copy of the keys and one of the values for each of those blocks that reads a cache in RAM.
    borrowed_bytes: tuple[int, ...] = ()
    # Which tokens get logits.
    has_output_rows: bool = True


class ServerGraph:
    """Records one step: the start, a block, or the output."""

    def __init__(self, profile: Profile, run: Run, in_ram: bool = False, experts_in_ram: bool = False) -> None:
        self._profile, self._run = profile, run
        self._in_ram, self._experts_in_ram = in_ram, in_ram or experts_in_ram
        self._recorder = Recorder(splits_at_every_weight=run.mixes_inputs)
        self._op = self._recorder.run
        self._first = False
        self._copied_rotations: list[TensorId] = []
        self._becomes: dict[TensorId, TensorId] = {}
        # Bytes for one number per token, and for one vector of the model's width per token.
        self._row = 4 * round_up(run.batch, run.slots)
        self._wide = self._row * profile.width

    def _step(self, stream: TensorId, onward: Onward | None, replaced: Sequence[TensorId] = (STREAM,)) -> GraphStep:
        if onward:
            self._recorder.copy_in(self._card_inputs(onward))
        becomes = self._becomes | ({} if stream == NO_TENSOR else {stream: STREAM})
        return GraphStep(
            self._recorder.tape(list(becomes), [*replaced, *self._copied_rotations]), tuple(becomes.items())
        )

    # Inputs

    def _positions(self) -> Tape:
        return [(_POSITIONS, self._row * self._profile.positions_per_token)]

    def _mask(self, attention: Attention) -> Tape:
        size = self._row * attended_cells(self._profile, self._run, attention.sliding)
        return [(_MASK + attention.sliding, size // 2 if self._run.flash else size)]

    def _side_input(self) -> Tape:
        return [(SIDE_INPUT, self._row * self._profile.per_layer_width)]

    def _rotations(self, attention: Attention) -> tuple[Tape, Tape]:
        """For queries and keys, and for values."""
        for_keys, for_values = rotation_sizes(self._profile, self._run, attention)
        if not for_keys:
            return [], []
        return [(_KEY_ROTATION + attention.sliding, for_keys)], [(_VALUE_ROTATION + attention.sliding, for_values)]

    def _card_inputs(self, onward: Onward) -> Tape:
        inputs = list(self._positions()) if onward.attentions else []
        for attention in onward.attentions:
            # Without flash attention, values are stored transposed, with an index for every number.
            value_indexes = 1 if self._run.flash or attention.latent else attention.kv_heads * attention.value_size
            for_keys, for_values = self._rotations(attention)
            inputs += [] if self._run.mixes_inputs else [*for_keys, *for_values]
            if not self._profile.encoder:
                inputs.append((_KEY_INDEXES + attention.sliding, 2 * self._row))
                inputs.append((_VALUE_INDEXES + attention.sliding, 2 * self._row * value_indexes))
            inputs += self._mask(attention)
        borrowed = zip(_BORROWED, onward.borrowed_bytes, strict=False)
        output_rows = [(_OUTPUT_ROWS, 4 * self._run.outputs)] if onward.has_output_rows else []
        return [*inputs, *borrowed, *output_rows]

    def pipeline_bytes(self, onward: Onward) -> int:
        """What the further copies of a card's inputs add. None of them is ever given back."""
        inputs_bytes = sum(size for _, size in self._card_inputs(onward))
        return (_PIPELINE_COPIES - 1) * inputs_bytes + _PIPELINE_COPIES * self._wide

    # Small operations

    def _times(self, matrix_bytes: int, size_bytes: int, *sources: TensorId) -> TensorId:
        return self._op(size_bytes, *sources, weight_bytes=matrix_bytes if self._in_ram else 0)

    def _weighted(self, tensor: TensorId, numbers: int = 0) -> TensorId:
        """Scaled or shifted, in place, by a vector of the model's weights."""
        return self._times(4 * (numbers or self._profile.width), 0, tensor)

    def _normed(self, tensor: TensorId) -> TensorId:
        return self._weighted(self._op(self._wide, tensor))

    def _rotated(self, tensor: TensorId, size_bytes: int, rotation: Tape) -> TensorId:
        if not rotation:
            return tensor
        if not self._run.mixes_inputs:
            return self._op(size_bytes, tensor, inputs=rotation)
        if not self._in_ram:
            return self._op(size_bytes, tensor)
        # The block's own matrix is copied in for its first use, and stays until its last.
        self._recorder.meet_shared_weight(copied_already=False)
        self._copied_rotations.append(matrix := rotation[0][0])
        return self._op(size_bytes, tensor, matrix, inputs=rotation)

    # Attention

    def _rope(self, size_bytes: int, tensor: TensorId, attention: Attention) -> TensorId:
        if not (self._in_ram and self._profile.has_rope_factors and not attention.sliding):
            return self._op(size_bytes, tensor, inputs=self._positions())
        self._recorder.meet_shared_weight(copied_already=not self._first)
        return self._op(size_bytes, tensor, inputs=[*self._positions(), (_ROPE_FACTORS, 2 * attention.key_size)])

    def _headed(self, projected: TensorId, size_bytes: int, attention: Attention) -> TensorId:
        """A query or key after its bias, norm, RoPE and rotation. Nothing works in place on a reshaped tensor."""
        if attention.biased:
            self._weighted(projected, size_bytes // self._row)
        if not self._profile.traits.uses_rope:
            return projected
        if attention.normed and self._profile.traits.norms_only_after:
            # OLMo norms the projection before it is cut into heads.
            placed = self._rope(size_bytes, self._weighted(projected, size_bytes // self._row), attention)
        elif attention.normed:
            normed = self._weighted(self._op(size_bytes, projected), attention.key_size)
            placed = self._rope(0, normed, attention)
        else:
            placed = self._rope(size_bytes, projected, attention)
        return self._rotated(placed, size_bytes, self._rotations(attention)[0])

    def _keys_and_values(self, block: Block, attention: Attention, source: TensorId, fused: bool) -> list[TensorId]:
        """`source` is the block's input, or a `fused` projection that holds them already."""
        key_size, value_size = (self._row * attention.kv_heads * n for n in (attention.key_size, attention.value_size))
        _, key_matrix, value_matrix, _ = block.attention_matrices

        def keys() -> TensorId:
            return self._headed(source if fused else self._times(key_matrix, key_size, source), key_size, attention)

        def values() -> TensorId:
            projected = source if fused else self._times(value_matrix, value_size, source)
            if attention.biased:
                self._weighted(projected, value_size // self._row)
            if self._profile.traits.norms_values:
                projected = self._op(value_size, projected)
            return self._rotated(projected, value_size, self._rotations(attention)[1])

        keys_first = self._profile.window_tokens or self._profile.encoder
        return [keys(), values()] if keys_first else [values(), keys()]

    def _compressed(self, block: Block, attention: Attention, normed: TensorId) -> tuple[TensorId, list[TensorId]]:
        """DeepSeek's queries, and what goes into its cache. A latent cache takes keys and values as compressed."""
        row, query_size = self._row, self._row * attention.heads * attention.key_size
        for_keys, for_values = self._rotations(attention)
        query_matrix, key_matrix, expanding_matrix, _ = block.compression_matrices
        source = normed
        if size := row * block.compressed_query_width:
            source = self._weighted(self._op(size, self._times(query_matrix, size, normed)), size // row)
        query = self._times(block.attention_matrices[0], row * block.query_width, source)
        if attention.latent:
            absorbed = self._times(expanding_matrix, row * attention.heads * attention.value_size, query)
            placed = self._op(row * attention.heads * ROTATION_SIZE, query, inputs=self._positions())
            query = self._op(query_size, absorbed, placed)
        else:
            query = self._rotated(self._op(query_size, query, inputs=self._positions()), query_size, for_keys)
        both = self._times(key_matrix, row * attention.compressed_size, normed)
        numbers = max(1, attention.compressed_size - ROTATION_SIZE)
        compressed = self._weighted(self._op(row * numbers, both), numbers)
        if attention.latent:
            return query, [self._op(row * attention.key_size, compressed, self._op(row * ROTATION_SIZE, both))]
        value_size = row * attention.kv_heads * attention.value_size
        expanded = self._times(expanding_matrix, 2 * value_size, compressed)
        values = self._rotated(self._op(value_size, expanded), value_size, for_values)
        placed = self._op(row * attention.heads * ROTATION_SIZE, self._op(row * ROTATION_SIZE, both))
        return query, [values, self._rotated(self._op(query_size, expanded, placed), query_size, for_keys)]

    def _converted_bytes(self, attention: Attention) -> int:
        """CUDA's flash attention reads f16, so its result has room for a converted copy of a quantised cache."""
        if not self._run.converts_cache or self._run.kv_cache_type == "f16":
            return 0
        keys, values = cache_halves(self._profile, self._run, attention)
        if attention.latent and self._in_ram:
            values = keys * attention.value_size // attention.key_size
        return (keys + values) * KV_CACHE_TYPES["f16"] // KV_CACHE_TYPES[self._run.kv_cache_type]

    def _without_a_cache(self, *keys_and_values: TensorId, size_bytes: int) -> list[TensorId]:
        """Flash attention wants them in f16. Without it, only the values are copied, to be transposed."""
        padded = (self._op(size_bytes, each) if self._run.mixes_inputs else each for each in keys_and_values)
        if self._run.flash:
            return [self._op(size_bytes // 2, each) for each in padded]
        keys, values = padded
        return [keys, self._op(size_bytes, values)]

    def _mixed(self, attention: Attention, query: TensorId, fresh: list[TensorId]) -> TensorId:
        """Attention itself. `fresh` are this batch's keys and values."""
        mixed_size = self._row * attention.heads * attention.value_size
        keys_bytes = values_bytes = 0
        uncached: list[TensorId] = []
        if self._profile.encoder:
            uncached = self._without_a_cache(*fresh, size_bytes=mixed_size)
        elif self._in_ram:
            self._recorder.run_on_cpu(query, *fresh)
            keys_bytes, values_bytes = cache_halves(self._profile, self._run, attention)
            if attention.latent:
                # The values are a view of the keys, which spans nearly all of them.
                values_bytes = keys_bytes
            elif not self._run.flash and self._run.slots == 1:
                # The padding of transposed values is not copied.
                values_bytes = keys_bytes * attention.value_size // attention.key_size
        else:
            self._op(0, query, *fresh)
        mask = self._mask(attention)
        if self._run.flash:
            size = mixed_size + self._converted_bytes(attention)
            mixed = self._op(size, query, *uncached, copies=(keys_bytes, values_bytes), inputs=mask)
            return self._rotated(mixed, mixed_size, self._rotations(attention)[1])
        scores_size = self._row * attention.heads * attended_cells(self._profile, self._run, attention.sliding)
        scores = self._op(scores_size, query, *uncached[:1], copies=(keys_bytes,))
        sinks_bytes = 4 * attention.heads if attention.sinks and self._in_ram else 0
        self._op(0, scores, inputs=mask, weight_bytes=sinks_bytes)
        return self._op(mixed_size, self._op(mixed_size, scores, *uncached[1:], copies=(values_bytes,)))

    def _attend(self, block: Block, attention: Attention, normed: TensorId) -> TensorId:
        query_size = self._row * attention.heads * attention.key_size
        projected_size = max(query_size, self._row * block.query_width)
        # A wider projection also holds the keys and values, or else a gate for the result.
        gated = projected_size > query_size and block.attention_matrices[1] > 0
        fused = projected_size > query_size and not gated
        if attention.compressed_size:
            query, fresh = self._compressed(block, attention, normed)
            projected = NO_TENSOR
        else:
            projected = self._times(block.attention_matrices[0], projected_size, normed)
            if normed == STREAM:
                # With no norm before it, the first block's query matrix is copied in ahead of the embeddings.
                self._recorder.copy_in([(STREAM, self._wide)])
            query = self._headed(projected, query_size, attention)
            source = projected if fused else normed
            fresh = self._keys_and_values(block, attention, source, fused) if attention.owns_cache else []
        mixed = self._mixed(attention, query, fresh)
        if gated:
            mixed = self._op(0, self._op(query_size, projected), mixed)
        if attention.latent:
            size = self._row * block.mixed_width
            mixed = self._op(size, self._times(block.compression_matrices[3], size, mixed))
        return self._times(block.attention_matrices[3], self._wide, mixed)

    # Recurrent blocks

    def _with_earlier_tokens(self, block: Block, projected: TensorId, earlier: TensorId) -> TensorId:
        """The input of the convolution. Its end is stored for the next batch."""
        earlier_bytes = 4 * block.window_state_size * self._run.slots
        size = self._row * block.recurrent_width + earlier_bytes
        joined = self._op(size, projected, earlier, copies=(earlier_bytes if self._in_ram else 0,))
        self._store_state(joined)
        return joined

    def _convolved(self, block: Block, joined: TensorId) -> TensorId:
        return self._times(
            4 * (block.window_state_size + block.recurrent_width), self._row * block.recurrent_width, joined
        )

    def _stored_state(self, numbers: int) -> TensorId:
        """A block on the card reads its state into the buffer. That of a block in RAM arrives with a split."""
        return NO_TENSOR if self._in_ram else self._op(4 * numbers * self._run.slots)

    def _store_state(self, tensor: TensorId) -> None:
        if self._in_ram:
            self._recorder.run_on_cpu(tensor)

    def _delta_net(self, block: Block, normed: TensorId, joined: TensorId) -> TensorId:
        mixed_size, matrix_size = self._row * block.mixed_width, block.state_size - block.window_state_size
        state_bytes = 4 * matrix_size * self._run.slots
        state = self._stored_state(matrix_size)
        convolved = self._convolved(block, joined)
        half_of_the_rest = (self._row * block.recurrent_width - mixed_size) // 2
        query, key = self._op(half_of_the_rest, convolved), self._op(half_of_the_rest, convolved)
        # How fast each head forgets, and how fast it learns.
        heads = max(1, block.mixed_width**2 // max(1, matrix_size))
        rates = [self._times(heads * self._profile.width * 9 // 16, self._row * heads, normed) for _ in range(2)]
        # A state is kept for each drafted token, to go back to if the token is rejected.
        size = mixed_size + state_bytes * (1 + self._run.drafted_tokens)
        scanned = self._op(size, query, key, convolved, state, *rates, copies=(state_bytes if self._in_ram else 0,))
        self._store_state(scanned)
        mixed = self._weighted(self._op(mixed_size, scanned), block.mixed_width // heads)
        gate = self._times(block.gate_matrix_bytes, mixed_size, normed)
        return self._op(0, mixed, self._op(mixed_size, gate))

    def _mamba(self, block: Block, projected: TensorId, joined: TensorId) -> TensorId:
        mixed_size = self._row * block.mixed_width
        convolved = self._weighted(self._convolved(block, joined), block.recurrent_width)
        if self._in_ram:
            # The scan itself stays on the CPU. Its result is copied in with a small weight, and is added to in place.
            self._recorder.run_on_cpu(convolved)
            scanned = self._times(4, mixed_size)
        else:
            state_bytes = 4 * (block.state_size - block.window_state_size) * self._run.slots
            scanned = self._op(mixed_size + state_bytes, convolved)
        gate, skipped = self._op(mixed_size, projected), self._op(mixed_size, convolved)
        total = self._op(0, scanned, skipped) if self._in_ram else self._op(0, skipped, scanned)
        return self._weighted(self._op(mixed_size, self._op(mixed_size, gate, total)), block.mixed_width)

    def _recur(self, block: Block, normed: TensorId) -> TensorId:
        earlier = self._stored_state(block.window_state_size)
        projected = self._times(block.attention_matrices[0], self._row * block.query_width, normed)
        if block.recurrence is Recurrence.CONVOLUTION:
            gated = self._op(self._row * block.mixed_width, projected)
            mixed = self._op(0, self._convolved(block, self._with_earlier_tokens(block, gated, earlier)), projected)
        elif block.recurrence is Recurrence.MAMBA:
            mixed = self._mamba(block, projected, self._with_earlier_tokens(block, projected, earlier))
        else:
            mixed = self._delta_net(block, normed, self._with_earlier_tokens(block, projected, earlier))
        return self._times(block.attention_matrices[3], self._wide, mixed)

    # Feed-forward

    def _hidden_layer(
        self, matrices: Sequence[int], in_ram: bool, size_bytes: int, fused: bool, source: TensorId, result_bytes: int
    ) -> TensorId:
        gate_matrix, up_matrix, down_matrix = matrices if in_ram else (0, 0, 0)
        if matrices[0]:
            gate = self._op(size_bytes, source, weight_bytes=gate_matrix)
            hidden = self._op(size_bytes, gate, self._op(size_bytes, source, weight_bytes=up_matrix))
        elif fused:
            hidden = self._op(size_bytes, self._op(2 * size_bytes, source, weight_bytes=up_matrix))
        else:
            hidden = self._op(size_bytes, source, weight_bytes=up_matrix)
        return self._op(result_bytes, hidden, weight_bytes=down_matrix)

    def _feed_forward(self, block: Block, normed: TensorId) -> TensorId:
        matrices, size = block.feed_forward_matrices, self._row * block.hidden_width
        if not block.experts_used:
            return self._hidden_layer(matrices, self._in_ram, size, block.fused_gate, normed, self._wide)
        scores = self._times(4 * self._profile.width * block.experts, self._row * block.experts, normed)
        chosen = self._op(self._row * block.experts, scores)
        shares = self._op(self._row * block.experts_used, scores, chosen)
        # Llama 4 weights a copy of the expert's input, instead of its output.
        source = self._op(self._wide, normed) if block.experts_used == 1 else normed
        each = self._hidden_layer(
            matrices, self._experts_in_ram, size, block.fused_gate, source, self._wide * block.experts_used
        )
        self._op(0, each, chosen, shares)
        if block.biased_down:
            self._weighted(each, self._profile.width * block.experts)
        summed = self._op(self._wide, each)
        if block.shared_width:
            shared_size = self._row * block.shared_width
            self._op(
                0,
                summed,
                self._hidden_layer(block.shared_matrices, self._in_ram, shared_size, False, normed, self._wide),
            )
        return summed

    # Steps

    def _mix_inputs(self) -> None:
        """While only tokens come, nothing reads this branch's result, and so it is never given back."""
        # An embedding for each block is first scaled by a weight, which keeps the branch before it on the CPU too.
        if self._run.mixes_inputs and not (self._profile.per_layer_width and self._in_ram):
            given, tokens, places = map(self._recorder.copy_of, (self._wide, self._wide, 2 * self._row))
            self._becomes[self._op(0, self._op(self._wide, given), tokens, places)] = _MIXED_INPUT

    def start(self, onward: Onward | None) -> GraphStep:
        profile = self._profile
        if profile.deep_stack:
            return self._start_with_a_deep_stack(onward)
        if profile.traits.streams > 1:
            return self._start_in_streams(onward)
        self._mix_inputs()
        if profile.per_layer_width and not self._run.mixes_inputs:
            self._recorder.copy_in(self._side_input())
        if profile.traits.norms_only_after and not onward:
            return self._step(NO_TENSOR, onward)
        self._recorder.copy_in([(STREAM, self._wide)])
        if profile.encoder and not profile.traits.uses_rope:
            # The embeddings of the positions.
            self._op(0, STREAM, self._recorder.copy_of(self._wide))
        if profile.per_layer_width and onward:
            self._recorder.copy_in([*self._card_inputs(onward._replace(has_output_rows=False)), *self._side_input()])
        return self._step(self._normed(STREAM) if profile.encoder else STREAM, onward)

    def _start_in_streams(self, onward: Onward | None) -> GraphStep:
        streams = self._profile.traits.streams
        self._recorder.copy_in([*self._side_input(), (_EMBEDDINGS, self._wide)])
        others = self._op((streams - 1) * self._wide, self._op((streams - 1) * self._wide, _EMBEDDINGS))
        return self._step(self._op(streams * self._wide, others), onward)

    def _start_with_a_deep_stack(self, onward: Onward | None) -> GraphStep:
        """Qwen3-VL widens its input by what a picture adds to each of the first blocks, and keeps it to the end."""
        size = self._wide * (1 + self._profile.deep_stack)
        self._recorder.copy_in([(STREAM, self._wide)])
        self._becomes[self._op(size, STREAM)] = _EMBEDDINGS
        if self._run.mixes_inputs:
            tokens, given, places = map(self._recorder.copy_of, (self._wide, size, 2 * self._row))
            widened = self._op(size, tokens)
            self._becomes[self._op(0, self._op(size, given), widened, places)] = _MIXED_INPUT
        return self._step(NO_TENSOR, onward)

    def _added(self, result: TensorId, stream: TensorId, into_stream: bool = False) -> TensorId:
        traits = self._profile.traits
        if traits.norms_after:
            self._weighted(result)
        total = self._op(0, stream, result) if into_stream else self._op(0, result, stream)
        return self._normed(total) if self._profile.encoder else total

    def _with_side_input(self, stream: TensorId, first: bool) -> TensorId:
        """Gemma's small models add an embedding per block. The first block prepares those of all."""
        profile, side = self._profile, SIDE_INPUT
        if first:
            size = self._row * profile.per_layer_width
            projected = self._times(
                profile.per_layer_matrix_bytes, size, _EMBEDDINGS if profile.traits.streams > 1 else STREAM
            )
            self._recorder.copy_in(self._side_input())
            normed = self._op(size, projected)
            if self._run.mixes_inputs and profile.traits.streams == 1:
                side = self._op(0, normed, SIDE_INPUT)
            else:
                side = self._op(size, self._op(0, self._weighted(normed), SIDE_INPUT))
            self._becomes[side] = SIDE_INPUT
        return self._op(0, stream, self._weighted(self._op(self._wide, side)))

    def _both_halves(self, block: Block, stream: TensorId) -> TensorId:
        """Attention or the recurrence, and then the feed-forward layer. A block may lack either."""
        traits = self._profile.traits
        unnormed = self._profile.encoder or traits.norms_only_after
        if block.attention or block.state_size:
            normed = stream if unnormed else self._normed(stream)
            mixed = self._attend(block, block.attention, normed) if block.attention else self._recur(block, normed)
            # A recurrent block's result is reshaped, and nothing works in place on that.
            stream = self._added(mixed, stream, into_stream=traits.mixes_into_stream or not block.attention)
        if block.hidden_width:
            fed = self._feed_forward(block, stream if unnormed else self._normed(stream))
            stream = self._added(fed, stream, traits.sums_into_stream)
        return stream

    def block(self, block: Block, first: bool = False, onward: Onward | None = None) -> GraphStep:
        profile, traits = self._profile, self._profile.traits
        self._first = first
        stream = predictions = STREAM
        streams_size = traits.streams * self._wide
        if traits.streams > 1:
            # Gemma 3n predicts its parallel streams before the block and corrects them after it.
            predicted = self._op(streams_size, self._op(streams_size, self._op(streams_size, STREAM)))
            stream = predictions = self._op(0, predicted, STREAM)
        stream = self._both_halves(block, stream)
        replaced = [STREAM]
        if traits.streams > 1:
            stream = self._op(0, self._op(streams_size, stream), predictions)
        if profile.per_layer_width:
            stream = self._with_side_input(stream, first)
            replaced += [SIDE_INPUT, _EMBEDDINGS] if first else []
        if traits.streams > 1:
            stream = self._op(streams_size, self._op(streams_size - self._wide, stream), stream)
        return self._step(stream, onward, replaced)

    def pruned_blocks(self, borrowed_bytes: Sequence[int]) -> GraphStep:
        """Their own tensors are tiny, so all that counts is the copies of the caches in RAM that they read."""
        spent = STREAM, _MASK, _MASK + 1
        self._op(0, *spent)
        self._recorder.run_on_cpu()
        self._op(0, copies=borrowed_bytes)
        return self._step(NO_TENSOR, None, spent)

    def start_drafting(self, onward: Onward | None) -> GraphStep:
        """Multi-token prediction has a graph of its own. It joins a token's embedding to the model's last state."""
        self._recorder.copy_in([(STREAM, self._wide), (SIDE_INPUT, self._wide)])
        joined = self._op(2 * self._wide, STREAM, SIDE_INPUT)
        return self._step(self._op(self._wide, joined), onward, (STREAM, SIDE_INPUT))

    def output_bytes(self) -> int:
        """All else has been given back by then, but for the rows that the logits are made from."""
        profile = self._profile
        has_no_logits = profile.encoder or (profile.embeds and self._run.mixes_inputs)
        return 0 if has_no_logits else 4 * self._run.outputs * (profile.vocabulary + 2 * profile.width)
