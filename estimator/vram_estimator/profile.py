"""A profile: everything about a model that decides how much memory it takes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from vram_estimator.architectures import ARCHITECTURES, UNKNOWN_ARCHITECTURE, Architecture
from vram_estimator.header import MAX_BLOCKS, Header, Tensor, header_from_show
from vram_estimator.towers import Tower, tower_inside, tower_of_projector
from vram_estimator.units import InputError

_IN_BLOCK = re.compile(r"blk\.(\d{1,9})\.(.+)")
_ABSENT = Tensor((0, 0, 0, 0), 0)


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    sliding: bool
    # False for a block that reads an earlier block's cache.
    owns_cache: bool
    # Latent attention caches one compressed vector, whose start is also the value.
    latent: bool
    sinks: bool
    # Whether queries get a norm, and a bias, before RoPE.
    normed: bool
    biased: bool
    # DeepSeek projects keys and values through a vector of this size. 0 for all others.
    compressed_size: int


class Recurrence(Enum):
    DELTA_NET = auto()
    MAMBA = auto()
    CONVOLUTION = auto()


@dataclass(frozen=True)
class Block:
    weights_bytes: int
    # The part of the weights that is routed experts.
    expert_bytes: int
    attention: Attention | None
    # Numbers that a recurrent block keeps per slot, and the width of its projections.
    state_size: int
    recurrent_width: int
    # The part of the state that is the last few tokens, for the convolution.
    window_state_size: int
    recurrence: Recurrence | None
    # What attention or the recurrence hands to the output matrix.
    mixed_width: int
    # Hidden units at work for one token, over all the experts that it is routed to.
    hidden_width: int
    experts: int
    experts_used: int
    shared_width: int
    # Outputs of the first attention matrix, which may hold keys, values or a gate besides the queries.
    query_width: int
    fused_gate: bool
    biased_down: bool
    # Bytes of (query, key, value, output) and of (gate, up, down).
    attention_matrices: tuple[int, ...]
    feed_forward_matrices: tuple[int, ...]
    # The same three for the shared expert, and the matrix that gates a recurrence's result.
    shared_matrices: tuple[int, ...]
    gate_matrix_bytes: int
    # DeepSeek's: the matrices that compress queries and keys, and those that expand keys and values.
    compression_matrices: tuple[int, ...]
    compressed_query_width: int


@dataclass(frozen=True)
class Profile:
    architecture: str
    traits: Architecture
    blocks: tuple[Block, ...]
    # Blocks for multi-token prediction. They are counted as layers and come last.
    prediction_blocks: int
    width: int
    vocabulary: int
    trained_context: int
    window_tokens: int
    embedding_bytes: int
    output_matrix_bytes: int
    # The output layer's other tensors.
    output_rest_bytes: int
    tied: bool
    # Gemma's small models add an embedding per block: the table, and its width per token.
    per_layer_table_bytes: int
    per_layer_matrix_bytes: int
    per_layer_width: int
    has_rope_factors: bool
    # Models made for pictures place a token along several axes.
    positions_per_token: int
    # Qwen3-VL adds parts of a picture to the stream after this many blocks.
    deep_stack: int
    # The fewest key and value heads that the header gives for any block, and at least 1.
    least_kv_heads: int
    # An encoder keeps no cache and reads its whole input in one batch.
    encoder: bool
    embeds: bool
    # A vision or audio tower stored in the model's own file, and one in a projector file.
    tower: Tower | None
    projector: Tower | None
    exact_sizes: bool
    # An adapter or a draft model is loaded too, of which /api/show gives only the name.
    has_unseen_files: bool = False
    has_unseen_draft: bool = False
    # No tensors were listed, so they were made up from the number of parameters.
    is_guessed: bool = False

    def __post_init__(self) -> None:
        # Worked out once, since every estimate needs them.
        _ = self.kinds, self.outlines, self.attention_kinds

    @cached_property
    def kinds(self) -> tuple[int, ...]:
        """For each block, the index of the first that is the same."""
        firsts: dict[Block, int] = {}
        return tuple(firsts.setdefault(block, index) for index, block in enumerate(self.blocks))

    @cached_property
    def outlines(self) -> tuple[int, ...]:
        """The same, whatever the blocks' quantisation."""
        firsts: dict[Block, int] = {}
        outline = {}
        for kind in dict.fromkeys(self.kinds):
            bare = replace(
                self.blocks[kind],
                weights_bytes=0,
                expert_bytes=0,
                attention_matrices=(),
                feed_forward_matrices=(),
                shared_matrices=(),
                gate_matrix_bytes=0,
            )
            outline[kind] = firsts.setdefault(bare, kind)
        return tuple(outline[kind] for kind in self.kinds)

    @cached_property
    def attention_kinds(self) -> tuple[Attention, ...]:
        """One for each cache: the full one and the sliding one."""
        return tuple({block.attention.sliding: block.attention for block in self.blocks if block.attention}.values())

    @cached_property
    def widest_values(self) -> int:
        return max((b.attention.kv_heads * b.attention.value_size for b in self.blocks if b.attention), default=0)

    @property
    def total_layers(self) -> int:
        return len(self.blocks) + 1

    @property
    def file_bytes(self) -> int:
        tables = self.embedding_bytes + self.per_layer_table_bytes + self.per_layer_matrix_bytes
        output = self.output_rest_bytes + (0 if self.tied else self.output_matrix_bytes)
        tower = self.tower.weights_bytes if self.tower else 0
        return tables + output + tower + sum(block.weights_bytes for block in self.blocks)

    @property
    def has_experts(self) -> bool:
        return any(block.expert_bytes for block in self.blocks)


def _by_block(header: Header) -> dict[int, dict[str, Tensor]]:
    blocks: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in header.tensors.items():
        if match := _IN_BLOCK.fullmatch(name):
            blocks[int(match[1])][match[2].removesuffix(".weight")] = tensor
    return blocks


def _first(tensors: Mapping[str, Tensor], *names: str) -> Tensor:
    return next((tensors[name] for name in names if name in tensors), _ABSENT)


def _total(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.size_bytes for tensor in tensors)


def _slides(header: Header, traits: Architecture, index: int, tensors: Mapping[str, Tensor]) -> bool:
    if not traits.window_period or not header.count("attention.sliding_window", traits.window_tokens):
        return False
    pattern = header.value("attention.sliding_window_pattern")
    if isinstance(pattern, list) and index < len(pattern):
        return bool(pattern[index])
    # /api/show leaves the pattern out, but where sliding blocks have their own head size, that shows it.
    local_size = header.count("attention.key_length_swa")
    if local_size and local_size != header.count("attention.key_length") and "attn_q_norm" in tensors:
        return tensors["attn_q_norm"].shape[0] == local_size
    return (index + 1) % (pattern if type(pattern) is int and pattern > 0 else traits.window_period) != 0


def _head_sizes(header: Header, sliding: bool) -> tuple[int, int]:
    """Of a key, and of a value."""
    usual_size = header.count("embedding_length") // max(1, header.count("attention.head_count"))
    if not header.count("attention.head_count"):
        usual_size = header.count("rope.dimension_count", 128)
    key_size = header.count("attention.key_length", header.count("head_dim", usual_size))
    value_size = header.count("attention.value_length", key_size)
    if sliding:
        key_size = header.count("attention.key_length_swa", key_size)
        value_size = header.count("attention.value_length_swa", key_size if value_size != key_size else value_size)
    return key_size, value_size


def _attention(header: Header, traits: Architecture, index: int, tensors: Mapping[str, Tensor]) -> Attention | None:
    out = _first(tensors, "attn_output", "attn_out")
    if out is _ABSENT and _recurrence(tensors):
        return None
    sliding = _slides(header, traits, index, tensors)
    key_size, value_size = _head_sizes(header, sliding)
    if not min(key_size, value_size):
        return None

    # Per-block head counts are arrays, which /api/show leaves out. The matrices have them too.
    heads = header.count("attention.head_count", out.shape[0] // value_size, index)
    kv_heads = header.count("attention.head_count_kv", heads, index)
    latent = bool(header.count("attention.key_length_mla"))
    if latent:
        kv_heads, value_size = 1, header.count("attention.kv_lora_rank")
        key_size = value_size + header.count("rope.dimension_count")
    elif "attn_k" in tensors:
        kv_heads = tensors["attn_k"].shape[1] // key_size or kv_heads
    elif "attn_qkv" in tensors:
        kv_heads = (tensors["attn_qkv"].shape[1] - heads * key_size) // (key_size + value_size)
    elif tensors and out is _ABSENT and not isinstance(header.value("attention.head_count_kv"), int):
        return None
    if min(heads, kv_heads) <= 0:
        return None
    owns_cache = index < header.count("block_count") - header.count("attention.shared_kv_layers")
    return Attention(
        heads,
        kv_heads,
        key_size,
        value_size,
        sliding,
        owns_cache,
        latent,
        "attn_sinks" in tensors,
        "attn_q_norm" in tensors,
        "attn_q.bias" in tensors,
        _first(tensors, "attn_kv_a_mqa").shape[1],
    )


def _recurrence(tensors: Mapping[str, Tensor]) -> Recurrence | None:
    if "ssm_conv1d" in tensors:
        return Recurrence.MAMBA if "ssm_d" in tensors else Recurrence.DELTA_NET
    return Recurrence.CONVOLUTION if "shortconv.conv" in tensors else None


def _compression_matrices(tensors: Mapping[str, Tensor]) -> tuple[int, ...]:
    names = ["attn_q_a"], ["attn_kv_a_mqa"], ["attn_k_b", "attn_kv_b"], ["attn_v_b"]
    return tuple(_first(tensors, *either).size_bytes for either in names)


def _block(header: Header, traits: Architecture, index: int, tensors: Mapping[str, Tensor], added_bytes: int) -> Block:
    kernel, channels, *_ = _first(tensors, "ssm_conv1d", "shortconv.conv").shape
    state_size = window_state_size = max(0, kernel - 1) * channels
    if "ssm_conv1d" in tensors:
        state_size += header.count("ssm.state_size") * header.count("ssm.inner_size")
    down = _first(tensors, "ffn_down_exps", "ffn_down")
    experts_used = header.count("expert_used_count", 1) if "ffn_down_exps" in tensors else 0
    gate = _first(tensors, "ffn_gate_exps" if experts_used else "ffn_gate")
    up = _first(tensors, "ffn_gate_up_exps", "ffn_up_exps", "ffn_up")
    query, out = (
        _first(tensors, "attn_qkv", "attn_q", "attn_q_b", "ssm_in", "shortconv.in_proj"),
        _first(tensors, "attn_output", "attn_out", "ssm_out", "shortconv.out_proj"),
    )
    shared = [_first(tensors, f"ffn_{part}_shexp", f"ffn_{part}") for part in ("gate", "up", "down")]
    return Block(
        weights_bytes=_total(tensors.values()) + added_bytes,
        expert_bytes=_total(tensor for name, tensor in tensors.items() if "_exps" in name),
        attention=_attention(header, traits, index, tensors),
        state_size=state_size,
        recurrent_width=channels,
        window_state_size=window_state_size,
        recurrence=_recurrence(tensors),
        mixed_width=out.shape[0],
        hidden_width=down.shape[0] * max(1, experts_used),
        experts_used=experts_used,
        experts=down.shape[2] if experts_used else 0,
        shared_width=shared[2].shape[0] if experts_used else 0,
        query_width=query.shape[1],
        fused_gate=up.shape[1] == 2 * down.shape[0],
        biased_down="ffn_down.bias" in tensors or "ffn_down_exps.bias" in tensors,
        attention_matrices=tuple(
            t.size_bytes for t in (query, _first(tensors, "attn_k"), _first(tensors, "attn_v"), out)
        ),
        feed_forward_matrices=(gate.size_bytes, up.size_bytes, down.size_bytes),
        shared_matrices=tuple(tensor.size_bytes for tensor in shared),
        gate_matrix_bytes=_first(tensors, "attn_gate").size_bytes,
        compression_matrices=_compression_matrices(tensors),
        compressed_query_width=_first(tensors, "attn_q_a").shape[1],
    )


def _least_kv_heads(header: Header, blocks: Iterable[Block]) -> int:
    stated = header.value("attention.head_count_kv")
    by_block = (block.attention.kv_heads if block.attention else 0 for block in blocks)
    return max(1, stated if type(stated) is int else min(by_block))


def _blocks_of_a_model(header: Header) -> Mapping[int, Mapping[str, Tensor]]:
    """Raises InputError for the header of anything else."""
    count = header.count("block_count")
    if header.architecture == "clip" or header.metadata.get("general.type") in ("adapter", "mmproj"):
        raise InputError("this is a projector or an adapter, not a model")
    if not header.architecture:
        raise InputError("the model's header names no architecture (general.architecture)")
    if not 0 < count <= MAX_BLOCKS:
        raise InputError(f"the model's header claims {count} blocks; 1 to {MAX_BLOCKS} are supported")
    if not (by_block := _by_block(header)):
        found = "no blk.* tensors" if header.tensors else "no tensors"
        raise InputError(f"the model's header lists {found}, so it has no layers to place. Is it a vocabulary alone?")
    return by_block


def profile_from_header(header: Header, projector: Header | None = None, adapters: Iterable[Header] = ()) -> Profile:
    count, by_block = header.count("block_count"), _blocks_of_a_model(header)
    traits = ARCHITECTURES.get(header.architecture, UNKNOWN_ARCHITECTURE)
    if traits.own_tokenizer and header.metadata.get(*traits.own_tokenizer) != traits.own_tokenizer[1]:
        traits = replace(traits, own_engine_since=None)
    added = [_by_block(adapter) for adapter in adapters]

    def named(*prefixes: str) -> int:
        return _total(tensor for name, tensor in header.tensors.items() if name.startswith(prefixes))

    embedding = _first(header.tensors, "token_embd.weight")
    output = _first(header.tensors, "output.weight", "token_embd.weight")
    blocks = tuple(
        _block(header, traits, i, by_block[i], sum(_total(a[i].values()) for a in added)) for i in range(count)
    )
    return Profile(
        architecture=header.architecture,
        traits=traits,
        blocks=blocks,
        prediction_blocks=min(count - 1, header.count("nextn_predict_layers")),
        width=header.count("embedding_length", embedding.shape[0]),
        vocabulary=output.shape[1],
        trained_context=header.count("context_length"),
        window_tokens=header.count("attention.sliding_window", traits.window_tokens),
        embedding_bytes=named("token_embd", "token_types", "position_embd"),
        output_matrix_bytes=output.size_bytes,
        output_rest_bytes=named("output_norm", "output.bias", "cls", "altup_"),
        tied="output.weight" not in header.tensors,
        per_layer_table_bytes=named("per_layer_token_embd"),
        per_layer_matrix_bytes=named("per_layer_model", "per_layer_proj"),
        per_layer_width=_first(header.tensors, "per_layer_token_embd.weight").shape[0],
        has_rope_factors=named("rope_freqs", "rope_factors") > 0,
        positions_per_token=4 if f"{header.architecture}.rope.dimension_sections" in header.metadata else 1,
        deep_stack=header.count("n_deepstack_layers"),
        least_kv_heads=_least_kv_heads(header, blocks),
        encoder=header.value("attention.causal") is False,
        embeds=header.value("pooling_type") is not None,
        tower=tower_inside(header),
        projector=tower_of_projector(projector) if projector else None,
        exact_sizes=header.exact,
        is_guessed=header.is_guessed,
    )


def _projector_from_show(reply: object) -> Header | None:
    metadata = reply.get("projector_info") if isinstance(reply, dict) else None
    return Header(metadata, {}) if isinstance(metadata, dict) else None


def _unseen_files(reply: object) -> list[str]:
    modelfile = str(reply.get("modelfile", "")) if isinstance(reply, dict) else ""
    return re.findall(r"^(ADAPTER|DRAFT) .*sha256-", modelfile, re.M)


def profile_from_show(reply: object) -> Profile:
    """The profile in a reply of Ollama's /api/show. From Ollama 0.40 on it is a guess, unless the reply is verbose."""
    return profile_with_companions(reply, None, ())


def profile_with_companions(reply: object, projector: Header | None, adapters: Iterable[Header]) -> Profile:
    profile = profile_from_header(header_from_show(reply), projector or _projector_from_show(reply), adapters)
    unseen = _unseen_files(reply)
    return replace(profile, has_unseen_files=True, has_unseen_draft="DRAFT" in unseen) if unseen else profile
