"""What is asked for, and what Ollama makes of that for a given model."""

import re
from dataclasses import dataclass
from functools import lru_cache

from vram_estimator.engines import Engine, EngineTraits, engine_for
from vram_estimator.profile import Attention, Profile
from vram_estimator.units import InputError

# Bytes for 32 numbers.
KV_CACHE_TYPES = {"f16": 64, "q8_0": 34, "q4_0": 18}
DEFAULT_BATCH = 512
_EMBEDDING_BATCH = 2048
# The latest that was measured. Later ones are priced like it.
NEWEST_OLLAMA = "0.40.4"
# Each Ollama pins a llama.cpp. These are the first that reserve logits for a few tokens instead of the whole batch,
# that reserve room to convert a quantised cache, and that are known to leave unused prediction blocks unloaded.
_FEW_LOGITS_SINCE = (0, 30, 1)
_CONVERTS_CACHE_SINCE = (0, 30, 4)
_SKIPS_PREDICTION_SINCE = (0, 32, 15)
_MIXES_INPUTS_SINCE = (0, 40)

# Left to itself, llama-server turns flash attention off for heads that CUDA has no kernel for. These are the usual
# sizes, and (key size, value size) -> the number of query heads that a key's must be a multiple of.
_FLASH_HEAD_SIZES = (40, 64, 72, 80, 96, 112, 128, 256)
_FLASH_QUERY_GROUPS = {(192, 128): 8, (320, 256): 32, (512, 512): 2, (576, 512): 2}


@lru_cache(maxsize=16)
def parse_version(text: str) -> tuple[int, ...]:
    if not (match := re.fullmatch(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(?:[-+].*)?", text.strip().lower())):
        raise InputError(f"{text[:40]!r} is not an Ollama version; write it like 0.24.0")
    version = tuple(int(part or 0) for part in match.groups())
    # A build from source calls itself 0.0.0.
    return version if any(version) else parse_version(NEWEST_OLLAMA)


@dataclass(frozen=True, kw_only=True)
class Settings:
    # Tokens per slot, like num_ctx.
    context: int = 4096
    # None leaves it to Ollama, like an unset num_batch.
    batch: int | None = DEFAULT_BATCH
    parallel: int = 1
    # None leaves it to the engine, like an unset OLLAMA_FLASH_ATTENTION.
    flash_attention: bool | None = None
    kv_cache_type: str = "f16"
    ollama_version: str = NEWEST_OLLAMA
    # llama-server only: the experts of this many leading blocks stay in RAM, like --n-cpu-moe.
    cpu_expert_blocks: int = 0
    # llama-server only: how many tokens the model's own multi-token prediction blocks draft.
    predicted_tokens: int = 0
    # llama-server only: it is llama.cpp b9222 with a BLAS library, which keeps blocks in RAM out of the card's compute
    # buffer. None means that only for version 0.30.0 outside Ollama, which is how that build is asked for.
    blas: bool | None = None
    # llama-server only: Ollama starts it, and so gives some models one slot, keeps a vision tower in RAM under a
    # partial layer count, and uses one card of several if the model seems to fit there.
    under_ollama: bool = False
    # llama-server only: use this card alone, like Ollama's main_gpu.
    main_gpu: int | None = None
    # llama-server only: what a draft model takes whose header is not known. /api/ps lists it in place of the model.
    draft_bytes: int = 0

    def __post_init__(self) -> None:
        for name, most in (("context", 1 << 24), ("batch", 1 << 20), ("parallel", 256)):
            if getattr(self, name) is not None and not 1 <= getattr(self, name) <= most:
                raise InputError(f"{name} must be from 1 to {most}, not {getattr(self, name)}")
        if self.main_gpu is not None and self.main_gpu < 0:
            raise InputError(f"main_gpu must be a card's number, from 0, not {self.main_gpu}")
        object.__setattr__(self, "kv_cache_type", self.kv_cache_type.strip().lower())
        if self.kv_cache_type not in KV_CACHE_TYPES:
            raise InputError(f"the KV cache type must be f16, q8_0 or q4_0, not {self.kv_cache_type[:40]!r}")
        parse_version(self.ollama_version)


@dataclass(frozen=True)
class Run:
    """The settings in effect."""

    engine: Engine
    context: int
    batch: int
    slots: int
    flash: bool
    kv_cache_type: str
    blas: bool
    # Whether loads of this architecture on this engine were compared with the estimate.
    measured: bool
    # The rest matter to llama-server only.
    under_ollama: bool
    # Ollama turns it off, as opposed to llama-server finding that it cannot be used.
    flash_forbidden: bool
    main_gpu: int | None
    drafted_tokens: int
    # Its graph is that of server_graph.py, which makes logits for `outputs` tokens of a batch.
    few_logits: bool
    outputs: int
    converts_cache: bool
    loads_prediction_blocks: bool
    # A batch may mix tokens with a picture's embeddings, and its graph has a branch for that in any case. The same
    # llama.cpp keeps a quantised cache's rotations as weights of each block, pads an encoder's keys and values, and
    # makes no logits for an embedder.
    mixes_inputs: bool


def _cuda_has_flash_for(attention: Attention) -> bool:
    sizes = attention.key_size, attention.value_size
    if sizes in _FLASH_QUERY_GROUPS:
        return attention.heads // attention.kv_heads % _FLASH_QUERY_GROUPS[sizes] == 0
    return attention.key_size == attention.value_size and attention.key_size in _FLASH_HEAD_SIZES


def _flash(profile: Profile, engine: EngineTraits, asked: bool | None, version: tuple[int, ...]) -> bool:
    if asked is None and version >= _FEW_LOGITS_SINCE:
        return all(map(_cuda_has_flash_for, profile.attention_kinds))
    if engine.fits_itself or (engine.flash_when_unset and asked is None):
        return asked is not False
    uneven = any(block.attention and block.attention.key_size != block.attention.value_size for block in profile.blocks)
    refused = profile.embeds or uneven or profile.traits.flash_refused
    return not refused and (profile.traits.flash_by_default if asked is None else asked)


def _batch(profile: Profile, settings: Settings, engine: EngineTraits, context: int, slots: int) -> int:
    """For a batch that is left to Ollama, what it starts from. launch.py has what it then picks."""
    if engine.picks_batch:
        return min(settings.batch or (_EMBEDDING_BATCH if profile.embeds else DEFAULT_BATCH), context * slots)
    whole_input = profile.encoder or (profile.embeds and not engine.has_own_graph)
    return context if whole_input else min(settings.batch or DEFAULT_BATCH, context)


def _slots(profile: Profile, settings: Settings, engine: EngineTraits) -> int:
    ollama_decides = settings.under_ollama or not engine.fits_itself
    return 1 if ollama_decides and (profile.embeds or profile.traits.single_slot) else settings.parallel


def _uses_blas(settings: Settings, engine: EngineTraits, version: tuple[int, ...]) -> bool:
    stands_for_b9222 = version < _FEW_LOGITS_SINCE and not settings.under_ollama
    return engine.fits_itself and (stands_for_b9222 if settings.blas is None else settings.blas)


def _was_measured(profile: Profile, few_logits: bool, slots: int) -> bool:
    if not few_logits:
        return profile.traits.measured
    # Ollama gives recurrent models one slot, so more have been measured only on the older llama-server.
    recurs_in_slots = slots > 1 and any(block.recurrence for block in profile.blocks)
    return (profile.traits.measured or profile.traits.measured_on_newest) and not recurs_in_slots


def resolve(profile: Profile, settings: Settings) -> Run:
    version = parse_version(settings.ollama_version)
    engine = engine_for(profile, version)
    traits = engine.traits
    context = min(settings.context, profile.trained_context or settings.context)
    flash = _flash(profile, traits, settings.flash_attention, version)
    quantises = flash and (settings.flash_attention or not traits.quantises_only_if_asked)
    slots = _slots(profile, settings, traits)
    batch = _batch(profile, settings, traits, context, slots)
    blas = _uses_blas(settings, traits, version)
    few_logits = version >= _FEW_LOGITS_SINCE and not blas
    drafted_tokens = max(0, settings.predicted_tokens) if traits.drafts and profile.prediction_blocks else 0
    return Run(
        engine=engine,
        context=context,
        batch=batch,
        slots=slots,
        flash=flash,
        kv_cache_type=settings.kv_cache_type if quantises else "f16",
        blas=blas,
        measured=_was_measured(profile, few_logits, slots),
        under_ollama=settings.under_ollama,
        flash_forbidden=settings.flash_attention is False,
        main_gpu=settings.main_gpu,
        drafted_tokens=drafted_tokens,
        few_logits=few_logits,
        outputs=batch if profile.embeds else min(batch, slots * (1 + drafted_tokens)),
        converts_cache=version >= _CONVERTS_CACHE_SINCE,
        loads_prediction_blocks=drafted_tokens > 0 or version < _SKIPS_PREDICTION_SINCE,
        mixes_inputs=few_logits and version >= _MIXES_INPUTS_SINCE,
    )
