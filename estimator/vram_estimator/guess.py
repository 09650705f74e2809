"""Ollama's guess at the llama.cpp runner's compute buffer. It is usually far too high, and it steers the layout."""

from vram_estimator.profile import Profile
from vram_estimator.settings import Run


def guessed_buffers(profile: Profile, run: Run, cache_bytes: int) -> tuple[int, int]:
    """For a whole model, and for a partly offloaded one."""
    row, width, cells = 4 * run.batch, profile.width, run.context * run.slots
    attentions = [block.attention for block in profile.blocks if block.attention]
    heads = max((a.heads for a in attentions), default=1)
    kv_heads = max((a.kv_heads for a in attentions), default=1)
    key_size = max((a.key_size for a in attentions), default=0)
    scores, logits = row * cells * (heads + 1), row * (width + profile.vocabulary)
    # The output matrix is taken to be Q6_K, and the query matrix Q4_K.
    output, query = logits + width * profile.vocabulary * 105 // 128, width * heads * key_size * 9 // 16
    keys = 4 * cells * key_size * kv_heads
    stream, queries = row * width, row * heads * key_size
    experts = 3 * profile.blocks[0].feed_forward_matrices[1] if profile.blocks[0].experts_used else 0
    # Activations beside the scores in a whole model, and further bytes in a partial one.
    whole, extra = {
        "llama": (4 * stream, query + keys - 2 * stream),
        "qwen2": (2 * stream, 4 * width * cells),
        "gemma": (2 * stream + 2 * queries, 32 * key_size * cells + query),
        "deepseek2": (3 * stream + 2 * queries, keys + query - stream),
        "other": (4 * stream, 4 * width * cells + query),
    }.get(profile.traits.guess_family, (-1, 0))
    if whole < 0:
        by_cache = heads // kv_heads * cache_bytes // 6
        return by_cache, by_cache
    partial = max(output + stream * (profile.traits.guess_family == "llama"), scores + whole + extra)
    return max(logits, scores + whole), max(partial, experts + 4 * stream if experts else 0)
