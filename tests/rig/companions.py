"""Hollow files that go with a model: a vision projector and a LoRA adapter."""

from rig.hollow import write_header
from rig.shapes import tower
from rig.tensors import F16, F32, biases, matrix, norms


def write_projector(s, path):
    """Gemma 3's SigLIP tower, as llama.cpp stores it."""
    width, inner, blocks = 1152, 4304, 27
    keys = tower(blocks, width, inner, 896) | {
        "has_vision_encoder": True,
        "projector_type": "gemma3",
        "use_gelu": True,
        "vision.projection_dim": s.width,
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.image_mean": [0.5] * 3,
        "vision.image_std": [0.5] * 3,
    }
    table = [matrix("v.patch_embd", 14, 14, 3, width, kind=F32), matrix("v.position_embd", width, 4096, kind=F32)]
    table += [matrix("mm.input_projection", s.width, width, kind=F16), *norms(width, "mm.soft_emb_norm", "v.post_ln")]
    table += biases(width, "v.patch_embd", "v.post_ln")
    for index in range(blocks):
        at = f"v.blk.{index}."
        linear = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "out")}
        for name, dims in (linear | {"ffn_up": (width, inner), "ffn_down": (inner, width)}).items():
            table += [matrix(at + name, *dims, kind=F16), *biases(dims[1], at + name)]
        table += [*norms(width, at + "ln1", at + "ln2"), *biases(width, at + "ln1", at + "ln2")]
    return write_header(path, "clip", {f"clip.{key}": value for key, value in keys.items()}, table)


def write_adapter(s, path, rank=64):
    table = []
    for index in range(s.blocks):
        for name, outputs in (("attn_q", s.heads * s.head_size), ("attn_v", s.kv_heads * s.head_size)):
            at = f"blk.{index}.{name}.weight"
            table += [(f"{at}.lora_a", (s.width, rank), F32), (f"{at}.lora_b", (rank, outputs), F32)]
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 16.0}
    return write_header(path, s.arch, keys, table)
