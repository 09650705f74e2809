"""The dimensions of published models, from which hollow.py makes full-size test models."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Shape:
    arch: str
    blocks: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int
    tied: bool = False
    window: int = 0
    experts: int = 0
    experts_used: int = 8
    expert_width: int = 0
    shared_expert_width: int = 0
    dense_blocks: int = 0
    # Llama 3.1 and later scale RoPE by a tensor.
    rope_factors: bool = False
    # Further metadata, without the architecture's prefix.
    keys: dict = field(default_factory=dict)


def latent(q_rank, key, value):
    return {
        "attention.q_lora_rank": q_rank,
        "attention.kv_lora_rank": 512,
        "attention.key_length": 576,
        "attention.value_length": 512,
        "attention.key_length_mla": key,
        "attention.value_length_mla": value,
        "rope.dimension_count": 64,
        "expert_weights_scale": 1.0,
    }


def delta_net(inner, groups=16):
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": groups,
        "ssm.time_step_rank": inner // 128,
        "ssm.inner_size": inner,
        "full_attention_interval": 4,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
    }


def gemma4(blocks, kv_heads, global_kv_heads, period=6, shared=0, per_layer=0):
    sliding = [(i + 1) % period != 0 for i in range(blocks)]
    return {
        "attention.sliding_window_pattern": sliding,
        "attention.head_count_kv": [kv_heads if local else global_kv_heads for local in sliding],
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": per_layer,
        "rope.dimension_count_swa": 256,
        "final_logit_softcapping": 30.0,
    }


def tower(blocks, width, feed_forward, image, patch=14):
    return {
        "vision.block_count": blocks,
        "vision.embedding_length": width,
        "vision.feed_forward_length": feed_forward,
        "vision.attention.head_count": 16,
        "vision.image_size": image,
        "vision.patch_size": patch,
        "vision.num_channels": 3,
    }


def nemotron(pattern, kv_heads, feed_forward, inner, heads=64):
    """Each block is one of Mamba (M), attention (*) or feed-forward. One for prediction (P) has the last two."""
    return {
        "attention.head_count_kv": [kv_heads * (kind in "*P") for kind in pattern],
        "feed_forward_length": [feed_forward * (kind not in "M*") for kind in pattern],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 8,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": inner,
    }


def lfm2(blocks, attending):
    kv_heads = [8 * (index in attending) for index in range(blocks)]
    return {"attention.head_count_kv": kv_heads, "shortconv.l_cache": 3, "expert_gating_func": 2}


NEMOTRON_NANO = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
QWEN3_VL = {"n_deepstack_layers": 3, "rope.dimension_sections": [24, 20, 20, 0]}
GEMMA3N = {
    "attention.sliding_window_pattern": [(i + 1) % 5 != 0 for i in range(30)],
    "attention.shared_kv_layers": 10,
    "embedding_length_per_layer_input": 256,
    "altup.num_inputs": 4,
    "altup.active_idx": 0,
    "activation_sparsity_scale": [1.64] * 10 + [0.0] * 20,
}
ENCODER = {"pooling_type": 1, "attention.causal": False}

# fmt: off
# The estimator's terms were derived from these.
TUNED = {
    "llama-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072),
    "llama-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, tied=True),
    "mistral-7b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 32768, 32768),
    "ministral-8b": Shape("mistral3", 34, 4096, 14336, 32, 8, 128, 131072, 262144),
    "llama4-small": Shape("llama4", 12, 5120, 16384, 40, 8, 128, 202048, 262144, experts=16, experts_used=1,
                          expert_width=8192, shared_expert_width=8192, keys={"interleave_moe_layer_step": 1}),
    "qwen2-7b": Shape("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 32768),
    "qwen3-8b": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960),
    "qwen3-1.7b": Shape("qwen3", 28, 2048, 6144, 16, 8, 128, 151936, 40960, tied=True),
    "phi3-4b": Shape("phi3", 32, 3072, 8192, 32, 32, 96, 32064, 131072),
    "stablelm-2b": Shape("stablelm", 24, 2048, 5632, 32, 32, 64, 100352, 4096, keys={"rope.dimension_count": 16}),
    "gemma-2b": Shape("gemma", 18, 2048, 16384, 8, 1, 256, 256000, 8192, tied=True),
    "gemma2-9b": Shape("gemma2", 42, 3584, 14336, 16, 8, 256, 256000, 8192, tied=True, window=4096),
    "gemma3-12b": Shape("gemma3", 48, 3840, 15360, 16, 8, 256, 262208, 131072, tied=True, window=1024),
    "gemma3-4b-vision": Shape("gemma3", 34, 2560, 10240, 8, 4, 256, 262208, 131072, tied=True, window=1024,
                              keys=tower(27, 1152, 4304, 896)),
    "gemma3n-e2b": Shape("gemma3n", 30, 2048, 8192, 8, 2, 256, 262144, 32768, tied=True, window=512, keys=GEMMA3N),
    "gemma4-31b": Shape("gemma4", 60, 5376, 21504, 32, 16, 512, 262144, 262144, tied=True, window=1024,
                        keys=gemma4(60, 16, 4)),
    "gemma4-e4b": Shape("gemma4", 42, 2560, 10240, 8, 2, 512, 262144, 131072, tied=True, window=512,
                        keys=gemma4(42, 2, 2, shared=18, per_layer=256)),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 6144, 32, 4, 128, 151936, 40960, experts=128, expert_width=768),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, 131072, window=128, experts=32,
                         experts_used=4, expert_width=2880),
    "glm-4.7-flash": Shape("deepseek2", 47, 2048, 10240, 20, 1, 576, 154880, 202752, experts=64, experts_used=4,
                           expert_width=1536, shared_expert_width=1536, dense_blocks=1, keys=latent(768, 256, 256)),
    "deepseek2-lite": Shape("deepseek2", 27, 2048, 10944, 16, 16, 192, 102400, 163840, experts=64, experts_used=6,
                            expert_width=1408, shared_expert_width=2816, dense_blocks=1,
                            keys={"attention.kv_lora_rank": 512, "attention.value_length": 128,
                                  "rope.dimension_count": 64, "expert_weights_scale": 1.0}),
    "qwen3.5-9b": Shape("qwen35", 32, 4096, 12288, 16, 4, 256, 248320, 262144, keys=delta_net(4096)),
    "qwen3.5-4b-mtp": Shape("qwen35", 33, 2560, 9216, 16, 4, 256, 248320, 262144, tied=True,
                            keys=delta_net(4096) | {"nextn_predict_layers": 1}),
    "qwen3next-small": Shape("qwen3next", 16, 2048, 5120, 16, 2, 256, 151936, 262144, experts=512, experts_used=10,
                             expert_width=512, shared_expert_width=512, keys=delta_net(4096)),
    "bert-large": Shape("bert", 24, 1024, 4096, 16, 16, 64, 30522, 512, tied=True, keys=ENCODER),
    "nomic-embed": Shape("nomic-bert", 12, 768, 3072, 12, 12, 64, 30522, 2048, tied=True, keys=ENCODER),
}

# No term was derived from these.
HELD_OUT = {
    "llama-3b": Shape("llama", 28, 3072, 8192, 24, 8, 128, 128256, 131072, tied=True),
    "llama2-13b": Shape("llama", 40, 5120, 13824, 40, 40, 128, 32000, 16384),
    "mistral-24b": Shape("mistral3", 40, 5120, 32768, 32, 8, 128, 131072, 131072),
    "qwen2-14b": Shape("qwen2", 48, 5120, 13824, 40, 8, 128, 152064, 32768),
    "qwen3-4b": Shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, 40960, tied=True),
    "qwen3-14b": Shape("qwen3", 40, 5120, 17408, 40, 8, 128, 151936, 40960),
    "phi4-14b": Shape("phi3", 40, 5120, 17920, 40, 10, 128, 100352, 16384),
    "gemma2-2b": Shape("gemma2", 26, 2304, 9216, 8, 4, 256, 256000, 8192, tied=True, window=4096),
    "gemma3-27b": Shape("gemma3", 62, 5376, 21504, 32, 16, 128, 262208, 131072, tied=True, window=1024),
    "gemma4-12b": Shape("gemma4", 48, 3840, 15360, 16, 8, 512, 262144, 262144, tied=True, window=1024,
                        keys=gemma4(48, 8, 1)),
    "qwen3moe-wide": Shape("qwen3moe", 12, 4096, 12288, 64, 4, 128, 151936, 40960, experts=128, expert_width=1536),
    "qwen3.5-35b-a3b": Shape("qwen35moe", 40, 2048, 5120, 16, 2, 256, 248320, 262144, experts=256,
                             expert_width=512, shared_expert_width=512, keys=delta_net(4096)),
}

# These are laid out as llama.cpp stores them, and are loaded on Ollama 0.30 and later only.
LATER_TUNED = {
    "llama3.1-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072, rope_factors=True),
    "llama3.2-3b": Shape("llama", 28, 3072, 8192, 24, 8, 128, 128256, 131072, tied=True, rope_factors=True),
    "qwen3-vl-8b": Shape("qwen3vl", 36, 4096, 12288, 32, 8, 128, 151936, 262144, keys=QWEN3_VL),
    "qwen2.5-vl-7b": Shape("qwen2vl", 28, 3584, 18944, 28, 4, 128, 152064, 128000,
                           keys={"rope.dimension_sections": [16, 24, 24, 0]}),
    "qwen3.8-27b-mtp": Shape("qwen35", 65, 5120, 17408, 24, 4, 256, 248320, 262144,
                             keys=delta_net(6144) | {"nextn_predict_layers": 1}),
    "qwen3-embedding": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151669, 32768, tied=True, keys={"pooling_type": 3}),
    "gemma4-26b-a4b": Shape("gemma4", 30, 2816, 2112, 16, 8, 512, 262144, 262144, tied=True, window=1024,
                            experts=128, expert_width=704, keys=gemma4(30, 8, 2)),
    "nemotron-30b-a3b": Shape("nemotron_h_moe", 52, 2688, 1856, 32, 2, 128, 131072, 262144, experts=128,
                              experts_used=6, expert_width=1856, shared_expert_width=3712,
                              keys=nemotron(NEMOTRON_NANO, 2, 1856, 4096)),
    "lfm2-1.2b": Shape("lfm2", 16, 2048, 8192, 32, 8, 64, 65536, 128000, tied=True,
                       keys=lfm2(16, (2, 5, 8, 10, 12, 14))),
    "granite-8b": Shape("granite", 40, 4096, 12800, 32, 8, 128, 100352, 131072, keys={"logit_scale": 16.0}),
    "olmo3-7b": Shape("olmo2", 32, 4096, 11008, 32, 32, 128, 100278, 65536, window=4096),
    "gemma4-e2b": Shape("gemma4", 35, 1536, 6144, 8, 1, 512, 262144, 131072, tied=True, window=512,
                        keys=gemma4(35, 1, 1, period=5, shared=20, per_layer=256)),
    "nemotron-4b": Shape("nemotron_h", 42, 3136, 12544, 40, 8, 128, 131072, 262144,
                         keys=nemotron("M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-", 8, 12544, 7680, 96)),
    "gemma3-1b": Shape("gemma3", 26, 1152, 6912, 4, 1, 256, 262144, 32768, tied=True, window=512),
}
LATER_HELD_OUT = {
    "phi4-mini": Shape("phi3", 32, 3072, 8192, 24, 8, 128, 200064, 131072, tied=True, rope_factors=True),
    "llama3.2-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, tied=True, rope_factors=True),
    "qwen3-vl-30b-a3b": Shape("qwen3vlmoe", 48, 2048, 6144, 32, 4, 128, 151936, 262144, experts=128,
                              expert_width=768, keys=QWEN3_VL),
    "qwen3.6-35b-a3b-mtp": Shape("qwen35moe", 41, 2048, 5120, 16, 2, 256, 248320, 262144, experts=256, expert_width=512,
                                 shared_expert_width=512, keys=delta_net(4096) | {"nextn_predict_layers": 1}),
    "qwen3.5-2b": Shape("qwen35", 24, 2048, 6144, 8, 2, 256, 248320, 262144, tied=True, keys=delta_net(2048)),
    "lfm2-8b-a1b": Shape("lfm2moe", 24, 2048, 7168, 32, 8, 64, 65536, 128000, tied=True, experts=32, experts_used=4,
                         expert_width=1792, dense_blocks=2, keys=lfm2(24, (2, 6, 10, 14, 18, 21))),
}
# fmt: on

OLDER_SHAPES = TUNED | HELD_OUT
SHAPES = OLDER_SHAPES | LATER_TUNED | LATER_HELD_OUT
