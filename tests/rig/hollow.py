"""Full-size models that take no disk: true GGUF headers over sparse, all-zero weights.

An engine allocates for one exactly as for a trained model of that shape. Its replies are noise.
"""

import hashlib
import json
import math
import random

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFValueType, GGUFWriter, TokenType

from rig.shapes import SHAPES
from rig.tensors import DELTA_NETS, ENCODERS, tensors

# From 0.30 on, Ollama would have a model that is large for this machine's RAM read in, hole by hole.
QUICK_LOAD = {"use_mmap": True}
# All its tokens are equally likely, and llama-server refuses a reply of random bytes.
SHORT_REPLY = {"max_tokens": 2, "temperature": 0}
# With these it says other tokens than the first, and so is not stopped for repeating itself.
TALKATIVE = {"temperature": 0, "presence_penalty": 1} | QUICK_LOAD


def metadata(s):
    keys = {
        "block_count": s.blocks,
        "context_length": s.context,
        "embedding_length": s.width,
        "feed_forward_length": s.feed_forward,
        "vocab_size": s.vocab,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_size,
        "attention.value_length": s.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.layer_norm_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    if s.window:
        keys["attention.sliding_window"] = s.window
    if s.experts:
        keys |= {"expert_count": s.experts, "expert_used_count": s.experts_used}
        keys |= {"expert_feed_forward_length": s.expert_width, "leading_dense_block_count": s.dense_blocks}
    if s.shared_expert_width:
        keys["expert_shared_feed_forward_length"] = s.shared_expert_width
        keys["expert_shared_count"] = s.shared_expert_width // s.expert_width
    if s.arch in DELTA_NETS:
        keys["rope.mrope_interleaved"] = True
    return {f"{s.arch}.{key}": value for key, value in (keys | s.keys).items()}


def pre_tokenizer(s):
    """Ollama runs deepseek2 on its own engine only with DeepSeek V3's."""
    return "deepseek-v3" if "attention.key_length_mla" in s.keys else "default"


def vocabulary(s):
    """Byte-level BPE, padded to size. Token 0, a greedy reply's only token, is a word."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = ["ok", *map(chr, visible), *(chr(256 + i) for i in range(256 - len(visible))), "<s>", "</s>"]
    types = [TokenType.NORMAL.value] * 257 + [TokenType.CONTROL.value] * 2
    if s.arch in ENCODERS:
        tokens[0] = "[UNK]"
    keys = {
        "model": "bert" if s.arch in ENCODERS else "gpt2",
        "pre": pre_tokenizer(s),
        "tokens": tokens + [f"w{i}" for i in range(len(tokens), s.vocab)],
        "token_type": types + [TokenType.NORMAL.value] * (s.vocab - len(types)),
        "merges": ["o k"],
        "bos_token_id": 257,
        "eos_token_id": 258,
        "token_type_count": 2,
    }
    if s.arch == "gemma3n":
        keys["scores"] = [0.0] * s.vocab
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def write_header(path, arch, keys, table):
    """A GGUF file with this metadata and tensor table, and a hole where the weights belong."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = GGUFWriter(path, arch)
    for key, value in keys.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    weights = 0
    for name, dims, kind in table:
        per_block, block_bytes = GGML_QUANT_SIZES[kind]
        size = math.prod(dims) // per_block * block_bytes
        writer.add_tensor_info(name, dims[::-1], np.dtype(np.float32), size, raw_dtype=kind)
        weights += writer.ggml_pad(size, 32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(writer.ggml_pad(path.stat().st_size, 32) + weights)
    return path


def write_gguf(s, path, keys=None):
    return write_header(
        path, s.arch, {"general.file_type": 15} | metadata(s) | vocabulary(s) | (keys or {}), tensors(s)
    )


def show(s):
    """What /api/show says of such a model: no arrays."""
    info = {key: None if isinstance(value, list) else value for key, value in metadata(s).items()}
    table = [{"name": name, "type": kind.name, "shape": list(dims)} for name, dims, kind in tensors(s)]
    info |= {"general.architecture": s.arch, "tokenizer.ggml.pre": pre_tokenizer(s)}
    return {"model_info": info, "tensors": table}


def blob(models, key):
    return models / "blobs" / f"sha256-{hashlib.sha256(key.encode()).hexdigest()}"


def install(name, models, shape=None, keys=None, **extras):
    """Put the model straight into Ollama's store, since `ollama create` would fill in the holes.

    `extras` are further layers by kind (projector, adapter, template), each a function that writes a given path.
    """

    def layer(media, path):
        return {"mediaType": media, "digest": path.name.replace("-", ":"), "size": path.stat().st_size}

    s = shape or SHAPES[name]
    weights = blob(models, name + repr(s) + repr(keys or ""))
    if not weights.exists():
        write_gguf(s, weights, keys)
    config = json.dumps({"model_format": "gguf", "model_family": s.arch, "model_families": [s.arch]})
    blob(models, config).write_text(config)
    files = {"model": weights} | {kind: write(blob(models, name + kind)) for kind, write in extras.items()}
    manifest = {
        "schemaVersion": 2,
        "config": layer("application/vnd.docker.container.image.v1+json", blob(models, config)),
        "layers": [layer(f"application/vnd.ollama.image.{kind}", path) for kind, path in files.items()],
    }
    tag = models / "manifests/registry.ollama.ai/library" / name / "latest"
    tag.parent.mkdir(parents=True, exist_ok=True)
    tag.write_text(json.dumps(manifest))
    return weights


def install_talkative(name, models, shape=None, **parameters):
    """One that writes replies of any length, whatever client asks."""

    def write(path):
        path.write_text(json.dumps(TALKATIVE | parameters))
        return path

    return install(name, models, SHAPES[shape or name], params=lambda path: write(blob(models, repr(parameters))))


def text_of(tokens, seed=0):
    """A hollow model has a token for each character, and so has a real one for these."""
    return "".join(random.Random(seed).choices("0123456789+-*/=()", k=tokens))


def say(page, model, **params):
    """A whole reply from a hollow model, in a new chat."""
    reply = page.chat(f"{model}:latest", **SHORT_REPLY, **QUICK_LOAD, **params).ask("Hi")
    assert reply.whole, reply.error
    return reply
