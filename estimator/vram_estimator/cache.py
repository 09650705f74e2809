"""The KV cache and the recurrent state of one block."""

from dataclasses import replace

from vram_estimator.profile import Attention, Block, Profile
from vram_estimator.settings import KV_CACHE_TYPES, Run
from vram_estimator.units import round_up

_CELL_PADDING = 256
# The rotations that precede a quantised cache work on multiples of this many numbers.
ROTATION_SIZE = 64


def attended_cells(profile: Profile, run: Run, sliding: bool) -> int:
    """The cache positions that one token is compared with.

    Ollama's own engine has one cache for all slots. llama.cpp has one for each.
    """
    if profile.encoder:
        return run.batch
    if run.engine.traits.has_own_graph:
        kept = max(profile.window_tokens + (run.slots > 1), profile.traits.kept_window_tokens)
        windowed = sliding and kept < run.context
        return round_up(kept * run.slots + run.batch if windowed else run.context * run.slots, _CELL_PADDING)
    whole = round_up(round_up(run.context * run.slots, _CELL_PADDING) // run.slots, _CELL_PADDING)
    if sliding and run.engine.traits.trims_caches:
        return min(whole, round_up(profile.window_tokens + run.batch, _CELL_PADDING))
    return whole


def cache_halves(profile: Profile, run: Run, attention: Attention) -> tuple[int, int]:
    """The bytes for keys, and for values."""
    if profile.encoder:
        return 0, 0
    engine = run.engine.traits
    cells = attended_cells(profile, run, attention.sliding) * (1 if engine.has_own_graph else run.slots)
    values = attention.kv_heads * attention.value_size
    if attention.latent and engine.trims_caches:
        values = 0
    elif not run.flash and not engine.has_own_graph:
        # llama.cpp then stores values transposed, and pads every block's to the widest.
        values = profile.widest_values
    per_32 = cells * KV_CACHE_TYPES[run.kv_cache_type]
    return per_32 * attention.kv_heads * attention.key_size // 32, per_32 * values // 32


def rotation_sizes(profile: Profile, run: Run, attention: Attention) -> tuple[int, int]:
    """The bytes of the matrix that llama-server turns queries and keys by before a quantised cache, and values."""
    if run.kv_cache_type == "f16" or attention.key_size % ROTATION_SIZE or attention.latent or profile.encoder:
        return 0, 0
    largest_power_of_two = attention.key_size & -attention.key_size
    return 4 * largest_power_of_two**2, 4 * ROTATION_SIZE**2


def _shares_caches(profile: Profile) -> bool:
    last = profile.blocks[-1].attention
    return last is not None and not last.owns_cache


def borrowed_caches(profile: Profile, run: Run, held: range, in_ram: int) -> list[tuple[int, int]]:
    """A block with no cache reads that of the last block of its kind that has one, through a copy of its own."""
    if not (in_ram and _shares_caches(profile)):
        return []
    attentions = {index: block.attention for index, block in enumerate(profile.blocks) if block.attention}
    owners = {attention.sliding: index for index, attention in attentions.items() if attention.owns_cache}
    readers = (attention for index, attention in attentions.items() if index in held and not attention.owns_cache)
    return [cache_halves(profile, run, reader) for reader in readers if owners.get(reader.sliding, 0) < in_ram]


def _cache_bytes(profile: Profile, run: Run, block: Block) -> int:
    # llama-server keeps a state for each drafted token, to go back to if the token is rejected.
    earlier_states = run.engine.traits.state_checkpoints + run.drafted_tokens
    state = 4 * block.state_size * run.slots * (1 + earlier_states)
    if block.attention and block.attention.owns_cache:
        return state + sum(cache_halves(profile, run, block.attention))
    return state


def draft_run(run: Run) -> Run:
    """Multi-token prediction has a context of its own, whose cache is f16 whatever the model's is."""
    return replace(run, kv_cache_type="f16")


def block_cache_bytes(profile: Profile, run: Run) -> list[int]:
    """For each block."""
    by_outline = {first: _cache_bytes(profile, run, profile.blocks[first]) for first in set(profile.outlines)}
    usual = len(profile.blocks) - profile.prediction_blocks
    predicting = [
        _cache_bytes(profile, draft_run(run), block) if run.drafted_tokens else 0 for block in profile.blocks[usual:]
    ]
    return [by_outline[first] for first in profile.outlines[:usual]] + predicting
