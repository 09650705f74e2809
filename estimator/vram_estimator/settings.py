"""What is asked for, and what Ollama makes of that for a given model."""

import re
from dataclasses import dataclass
from enum import StrEnum

from vram_estimator.profile import Profile
from vram_estimator.units import InputError

# Bytes for 32 numbers.
KV_CACHE_TYPES = {"f16": 64, "q8_0": 34, "q4_0": 18}
LLAMA_SERVER_SINCE = (0, 30)


class Engine(StrEnum):
    LLAMA_RUNNER = "llama.cpp runner"
    OLLAMA = "Ollama's own engine"
    LLAMA_SERVER = "llama-server"


def parse_version(text: str) -> tuple[int, ...]:
    if not (match := re.fullmatch(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(?:[-+].*)?", text.strip().lower())):
        raise InputError(f"{text[:40]!r} is not an Ollama version; write it like 0.24.0")
    version = tuple(int(part or 0) for part in match.groups())
    # A build from source calls itself 0.0.0.
    return version if any(version) else LLAMA_SERVER_SINCE


@dataclass(frozen=True, kw_only=True)
class Settings:
    # Tokens per slot, like num_ctx.
    context: int = 4096
    batch: int = 512
    parallel: int = 1
    # None leaves it to the engine, like an unset OLLAMA_FLASH_ATTENTION.
    flash_attention: bool | None = None
    kv_cache_type: str = "f16"
    ollama_version: str = "0.30.0"
    # llama-server only: the experts of this many leading blocks stay in RAM, like --n-cpu-moe.
    cpu_expert_blocks: int = 0
    # llama-server only: how many tokens the model's own multi-token prediction blocks draft.
    predicted_tokens: int = 0
    # llama-server only: it was built with a BLAS library, like the build that the estimate is measured against.
    # Without one, blocks left in RAM pass through the card's compute buffer, as they do on the other engines.
    blas: bool = True
    # llama-server only: Ollama starts it, and so gives some models one slot and keeps a vision tower in RAM
    # under a partial layer count.
    under_ollama: bool = False

    def __post_init__(self) -> None:
        for name, most in (("context", 1 << 24), ("batch", 1 << 20), ("parallel", 256)):
            if not 1 <= getattr(self, name) <= most:
                raise InputError(f"{name} must be from 1 to {most}, not {getattr(self, name)}")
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


def _engine(profile: Profile, version: tuple[int, ...]) -> Engine:
    if version >= LLAMA_SERVER_SINCE:
        return Engine.LLAMA_SERVER
    since = profile.traits.own_engine_since
    return Engine.OLLAMA if since and version >= since and not profile.projector else Engine.LLAMA_RUNNER


def _flash(profile: Profile, engine: Engine, asked: bool | None) -> bool:
    if engine is Engine.LLAMA_SERVER or (engine is Engine.LLAMA_RUNNER and asked is None):
        return asked is not False
    uneven = any(block.attention and block.attention.key_size != block.attention.value_size for block in profile.blocks)
    refused = profile.embeds or uneven or profile.traits.flash_refused
    return not refused and (profile.traits.flash_by_default if asked is None else asked)


def resolve(profile: Profile, settings: Settings) -> Run:
    engine = _engine(profile, parse_version(settings.ollama_version))
    context = min(settings.context, profile.trained_context or settings.context)
    flash = _flash(profile, engine, settings.flash_attention)
    # The llama.cpp runner quantises the cache only when flash attention was asked for by name.
    quantises = flash and (engine is not Engine.LLAMA_RUNNER or settings.flash_attention)
    older = engine is not Engine.LLAMA_SERVER
    whole_input = older and (profile.encoder or (profile.embeds and engine is Engine.LLAMA_RUNNER))
    one_slot = (older or settings.under_ollama) and (profile.embeds or profile.traits.single_slot)
    slots = 1 if one_slot else settings.parallel
    return Run(
        engine=engine,
        context=context,
        batch=context if whole_input else min(settings.batch, context * (1 if older else slots)),
        slots=slots,
        flash=flash,
        kv_cache_type=settings.kv_cache_type if quantises else "f16",
        blas=settings.blas and not older,
    )
