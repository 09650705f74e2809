"""What Ollama decides, from 0.30 on, before it starts llama-server: the cards, the batch, and whom to evict.

It goes by a rough guess at the model's size, which is usually far too high for a sliding window or a quantised cache.
"""

from collections.abc import Sequence

from vram_estimator.profile import Profile
from vram_estimator.settings import DEFAULT_BATCH, Run
from vram_estimator.units import GIB, MIB

# A model is taken to fit if the guess is within this share of what is free.
_FITTING_SHARE = 0.8
# batch -> (contexts above this may get it, the share of what is free that the guess may be, bytes added to the guess)
_LARGER_BATCHES = {2048: (32768, 0.6, 2 * GIB), 1024: (4096, 0.75, 768 * MIB)}
# Without flash attention, a long context on a CUDA card with this little free gets a small batch.
_SMALL_BATCH, _SMALL_CARD_BYTES, _SHORT_CONTEXT = 256, 8 * GIB, 4096


def _guessed_bytes(profile: Profile, run: Run) -> int:
    """The file, and an f16 cache for every block."""
    heads = max((attention.heads for attention in profile.attention_kinds), default=0)
    head_size = profile.width // heads if heads else 0
    return profile.file_bytes + 4 * len(profile.blocks) * profile.least_kv_heads * head_size * run.context * run.slots


def only_card(profile: Profile, run: Run, free_bytes: Sequence[int]) -> int | None:
    """The card that gets the whole load, or None if llama-server is given all of them."""
    if run.main_gpu is not None and run.main_gpu < len(free_bytes):
        return run.main_gpu
    roomiest = max(range(len(free_bytes)), key=free_bytes.__getitem__)
    fits_there = _guessed_bytes(profile, run) <= _FITTING_SHARE * free_bytes[roomiest]
    return roomiest if run.under_ollama and fits_there else None


def _usable_bytes(profile: Profile, run: Run, free_bytes: Sequence[int]) -> Sequence[int]:
    card = only_card(profile, run, free_bytes) if free_bytes else None
    return free_bytes if card is None else [free_bytes[card]]


def picked_batch(profile: Profile, run: Run, free_bytes: Sequence[int]) -> int:
    """For a chat model with no num_batch. Told of no free memory, Ollama takes the largest that the context allows."""
    usable, context = _usable_bytes(profile, run, free_bytes), run.context * run.slots
    if run.flash_forbidden:
        cramped = context > _SHORT_CONTEXT and any(0 < free <= _SMALL_CARD_BYTES for free in usable)
        return _SMALL_BATCH if cramped else DEFAULT_BATCH
    guess, free = _guessed_bytes(profile, run), sum(usable)
    for batch, (longer_than, share, surcharge) in _LARGER_BATCHES.items():
        has_room = guess <= share * free and guess + surcharge <= _FITTING_SHARE * free
        if context > longer_than and (has_room or not free):
            return batch
    return DEFAULT_BATCH


def batches_for_context(run: Run) -> tuple[int, ...]:
    """Those that Ollama may have picked, the usual one first. A short context always gets that."""
    is_short = run.context * run.slots <= _SHORT_CONTEXT
    return (DEFAULT_BATCH,) if is_short else (DEFAULT_BATCH, *sorted(_LARGER_BATCHES), _SMALL_BATCH)


def evicts_others(profile: Profile, run: Run, free_bytes: Sequence[int]) -> bool:
    """Whether a load with no count, or with all layers, makes Ollama unload another model first."""
    surcharges = (size for batch, (_, _, size) in _LARGER_BATCHES.items() if run.batch >= batch and not profile.embeds)
    return _guessed_bytes(profile, run) + next(surcharges, 0) > _FITTING_SHARE * sum(
        _usable_bytes(profile, run, free_bytes)
    )
