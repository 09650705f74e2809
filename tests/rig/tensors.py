"""Which tensors a model of a given shape has: (name, dimensions in GGUF order, type), quantised like Q4_K_M."""

import re

from gguf import GGMLQuantizationType as Type

F32, F16, Q4, Q6 = Type.F32, Type.F16, Type.Q4_K, Type.Q6_K
GEMMAS = ("gemma2", "gemma3", "gemma3n", "gemma4")
DELTA_NETS = ("qwen35", "qwen35moe", "qwen3next")
NEMOTRONS = ("nemotron_h", "nemotron_h_moe")
LFMS = ("lfm2", "lfm2moe")
ENCODERS = ("bert", "nomic-bert")


def matrix(name, *dims, kind=Q4):
    if kind in (Q4, Q6) and dims[0] % 256:
        kind = Type.Q8_0 if dims[0] % 32 == 0 else F16
    return f"{name}.weight", dims, kind


def norms(size, *names):
    return [(f"{name}.weight", (size,), F32) for name in names]


def biases(size, *names):
    return [(f"{name}.bias", (size,), F32) for name in names]


def delta_net(s):
    inner, heads = s.keys["ssm.inner_size"], s.keys["ssm.time_step_rank"]
    channels = inner + 2 * s.keys["ssm.group_count"] * 128
    yield matrix("attn_qkv", s.width, channels)
    yield matrix("attn_gate", s.width, inner)
    yield matrix("ssm_conv1d", 4, channels, kind=F32)
    yield from (("ssm_a", (heads,), F32), *biases(heads, "ssm_dt"), *norms(128, "ssm_norm"))
    if s.arch == "qwen3next":
        yield matrix("ssm_ba", s.width, 2 * heads)
    else:
        yield from (matrix("ssm_alpha", s.width, heads), matrix("ssm_beta", s.width, heads))
    yield matrix("ssm_out", inner, s.width)


def latent_attention(s):
    key, rank = s.keys.get("attention.key_length_mla", s.head_size), s.keys.get("attention.q_lora_rank")
    value = s.keys.get("attention.value_length_mla") or s.keys["attention.value_length"]
    if rank:
        yield from (matrix("attn_q_a", s.width, rank), matrix("attn_q_b", rank, s.heads * key))
        yield from norms(rank, "attn_q_a_norm")
        yield from (matrix("attn_k_b", key - 64, 512, s.heads), matrix("attn_v_b", 512, value, s.heads))
    else:
        yield from (matrix("attn_q", s.width, s.heads * key), matrix("attn_kv_b", 512, s.heads * (key - 64 + value)))
    yield from (matrix("attn_kv_a_mqa", s.width, 576), *norms(512, "attn_kv_a_norm"))
    yield matrix("attn_output", s.heads * value, s.width)


def attention(s, index, wide):
    size, kv_heads = s.head_size, s.kv_heads
    if s.arch == "gemma4":
        size = 256 if s.keys["attention.sliding_window_pattern"][index] else size
        kv_heads = s.keys["attention.head_count_kv"][index]
    q, kv = s.heads * size, kv_heads * size
    if s.arch in ("phi3", "nomic-bert"):
        yield matrix("attn_qkv", s.width, q + 2 * kv)
    else:
        yield matrix("attn_q", s.width, 2 * q if s.arch in DELTA_NETS else q)
        yield from (matrix("attn_k", s.width, kv), matrix("attn_v", s.width, kv, kind=wide))
    yield matrix("attn_output", q, s.width)
    if s.arch in ("qwen2", "qwen2vl", "gpt-oss", "bert"):
        yield from (*biases(q, "attn_q"), *biases(kv, "attn_k", "attn_v"))
    if s.arch in ("gpt-oss", "bert"):
        yield from biases(s.width, "attn_output")
    if s.arch == "gpt-oss":
        yield from norms(s.heads, "attn_sinks")
    if s.arch in ("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", *GEMMAS[1:], *DELTA_NETS, *LFMS):
        yield from norms(size, "attn_q_norm", "attn_k_norm")
    if s.arch == "olmo2":
        yield from (*norms(q, "attn_q_norm"), *norms(kv, "attn_k_norm"))


def short_convolution(s):
    yield matrix("shortconv.conv", 3, s.width, kind=F32)
    yield from (matrix("shortconv.in_proj", s.width, 3 * s.width), matrix("shortconv.out_proj", s.width, s.width))


def mamba(s):
    inner, heads, groups = (s.keys[f"ssm.{key}"] for key in ("inner_size", "time_step_rank", "group_count"))
    channels = inner + 2 * groups * 128
    yield matrix("ssm_in", s.width, inner + channels + heads)
    yield from (matrix("ssm_conv1d", 4, channels, kind=F32), *biases(channels, "ssm_conv1d"), *biases(heads, "ssm_dt"))
    yield from (("ssm_a", (1, heads), F32), ("ssm_d", (1, heads), F32))
    yield from (matrix("ssm_norm", inner // groups, groups, kind=F32), matrix("ssm_out", inner, s.width))


def nemotron_block(s, index, wide):
    yield from norms(s.width, "attn_norm")
    if s.keys["attention.head_count_kv"][index]:
        yield from attention(s, index, wide)
    elif not s.keys["feed_forward_length"][index]:
        yield from mamba(s)
    if s.keys["feed_forward_length"][index]:
        yield from (tensor for tensor in feed_forward(s, index, wide) if not re.match(r"ffn_gate(?!_inp)", tensor[0]))


def gated(width, inner, wide, suffix="", stack=(), kind=Q4):
    yield from (matrix(f"ffn_{part}{suffix}", width, inner, *stack, kind=kind) for part in ("gate", "up"))
    yield matrix(f"ffn_down{suffix}", inner, width, *stack, kind=wide)


def feed_forward(s, index, wide):
    if s.arch in ("phi3", "bert"):
        yield matrix("ffn_up", s.width, s.feed_forward * (2 if s.arch == "phi3" else 1))
        yield matrix("ffn_down", s.feed_forward, s.width, kind=wide)
        if s.arch == "bert":
            yield from (*biases(s.feed_forward, "ffn_up"), *biases(s.width, "ffn_down"))
    elif not s.experts or index < s.dense_blocks:
        yield from gated(s.width, s.feed_forward, wide)
    elif s.arch == "gpt-oss":
        yield from (matrix("ffn_gate_inp", s.width, s.experts, kind=F32), *biases(s.experts, "ffn_gate_inp"))
        for name, dims, kind in gated(s.width, s.expert_width, Type.MXFP4, "_exps", (s.experts,), Type.MXFP4):
            yield from ((name, dims, kind), (name.replace("weight", "bias"), dims[1:], F32))
    elif s.arch == "gemma4":
        yield from gated(s.width, s.feed_forward, wide)
        yield from (matrix("ffn_gate_inp", s.width, s.experts, kind=F32), ("ffn_gate_inp.scale", (s.width,), F32))
        yield matrix("ffn_gate_up_exps", s.width, 2 * s.expert_width, s.experts)
        yield matrix("ffn_down_exps", s.expert_width, s.width, s.experts, kind=Type.Q5_0)
        yield from norms(s.width, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    else:
        yield matrix("ffn_gate_inp", s.width, s.experts, kind=F32)
        if s.arch in (*NEMOTRONS, *LFMS):
            yield from biases(s.experts, "exp_probs_b")
        yield from gated(s.width, s.expert_width, wide, "_exps", (s.experts,))
        if s.shared_expert_width:
            yield from gated(s.width, s.shared_expert_width, wide, "_shexp")
        if s.arch in DELTA_NETS:
            yield from norms(s.width, "ffn_gate_inp_shexp")


def block_extras(s):
    if s.arch in ENCODERS:
        names = ("attn_output_norm", "layer_output_norm")
    elif s.arch == "olmo2":
        names = ("post_attention_norm", "post_ffw_norm")
    else:
        names = ("attn_norm", "post_attention_norm" if s.arch in ("gpt-oss", *DELTA_NETS) else "ffn_norm")
    yield from norms(s.width, *names)
    if s.arch in ("stablelm", *ENCODERS):
        yield from biases(s.width, *names)
    if s.arch in GEMMAS:
        yield from norms(s.width, "post_attention_norm", "post_ffw_norm")
    if per_layer := s.keys.get("embedding_length_per_layer_input"):
        yield from (matrix("inp_gate", s.width, per_layer), matrix("proj", per_layer, s.width))
        yield from norms(s.width, "post_norm")
    if s.arch == "gemma3n":
        yield from norms(s.width, "altup_correct_scale", "altup_router_norm", "laurel_post_norm")
        yield from (matrix("altup_correct_coef", 4, 4, kind=F32), matrix("altup_predict_coef", 4, 16, kind=F32))
        yield matrix("altup_router", s.width, 4, kind=F16)
        yield from (matrix("laurel_l", s.width, 64, kind=F16), matrix("laurel_r", 64, s.width, kind=F16))


def vision_tower(s):
    """SigLIP, as Ollama stores it inside Gemma 3."""
    width, inner, patch = (s.keys[f"vision.{key}"] for key in ("embedding_length", "feed_forward_length", "patch_size"))
    yield from (matrix("v.patch_embedding", patch, patch, 3, width, kind=F16), *biases(width, "v.patch_embedding"))
    yield matrix("v.position_embedding", width, (s.keys["vision.image_size"] // patch) ** 2, kind=F16)
    yield from (*norms(width, "v.post_layernorm", "mm.mm_soft_emb_norm"), *biases(width, "v.post_layernorm"))
    yield matrix("mm.mm_input_projection", s.width, width, kind=F16)
    for index in range(s.keys["vision.block_count"]):
        at = f"v.blk.{index}."
        linear = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "output")}
        for name, dims in (linear | {"mlp.fc1": (width, inner), "mlp.fc2": (inner, width)}).items():
            yield from (matrix(at + name, *dims, kind=F16), *biases(dims[1], at + name))
        for name in ("layer_norm1", "layer_norm2"):
            yield from (*norms(width, at + name), *biases(width, at + name))


def outside_blocks(s):
    yield matrix("token_embd", s.width, s.vocab, kind=Q6 if s.tied else Q4)
    last_norm = "token_embd_norm" if s.arch in (*ENCODERS, *LFMS) else "output_norm"
    yield from norms(s.width, last_norm)
    if s.arch in ("stablelm", *ENCODERS):
        yield from biases(s.width, last_norm)
    if s.arch in ENCODERS:
        yield matrix("token_types", s.width, 2, kind=F32)
    if s.arch == "bert":
        yield matrix("position_embd", s.width, s.context, kind=F32)
    if not s.tied:
        yield matrix("output", s.width, s.vocab, kind=Q6)
    if per_layer := s.keys.get("embedding_length_per_layer_input"):
        yield matrix("per_layer_token_embd", per_layer * s.blocks, s.vocab)
        yield matrix("per_layer_model_proj", s.width, per_layer * s.blocks, kind=F16)
        yield from norms(per_layer, "per_layer_proj_norm")
    if s.arch == "gemma3n":
        yield from (matrix(name, s.width, s.width, 3, kind=F16) for name in ("altup_proj", "altup_unembd_proj"))
    if s.arch == "phi3" and s.rope_factors:
        yield from norms(s.head_size // 2, "rope_factors_long", "rope_factors_short")
    elif s.arch == "gemma4" or s.rope_factors:
        yield from norms(s.head_size // 2, "rope_freqs")
    if "vision.block_count" in s.keys:
        yield from vision_tower(s)


def tensors(s):
    yield from outside_blocks(s)
    for index in range(s.blocks):
        # As in Q4_K_M, blocks differ in size: those near either end and every third are wider.
        edge = index < s.blocks // 8 or index >= 7 * s.blocks // 8
        wide = Q6 if edge or (index - s.blocks // 8) % 3 == 2 else Q4
        predicts = index >= s.blocks - s.keys.get("nextn_predict_layers", 0)
        if s.arch == "deepseek2":
            mixer = latent_attention(s)
        elif s.arch in DELTA_NETS and (index + 1) % 4 and not predicts:
            mixer = delta_net(s)
        elif s.arch in LFMS and not s.keys["attention.head_count_kv"][index]:
            mixer = short_convolution(s)
        else:
            mixer = attention(s, index, wide)
        usual_block = (*mixer, *feed_forward(s, index, wide), *block_extras(s))
        for name, dims, kind in nemotron_block(s, index, wide) if s.arch in NEMOTRONS else usual_block:
            yield f"blk.{index}.{name}", dims, kind
        if predicts:
            at = f"blk.{index}.nextn."
            yield matrix(at + "eh_proj", 2 * s.width, s.width)
            yield from norms(s.width, at + "enorm", at + "hnorm", at + "shared_head_norm")
