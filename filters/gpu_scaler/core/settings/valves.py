"""The settings that admins and users see. Their names and meanings are part of the public surface."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from gpu_scaler.core.memory.model import USUAL_LIMIT_PERCENT
from gpu_scaler.core.settings.names import keys_meant_by, model_key, with_logins_escaped
from gpu_scaler.core.settings.priorities import Priority, parse_priorities
from gpu_scaler.core.settings.typed_values import (
    ADVANCED,
    LenientValves,
    Source,
    as_percent,
    as_seconds,
    as_share,
    parse_card_size,
    parse_sources,
)
from vram_estimator.units import MIB, parse_size, parse_tokens

NO_SERVER = "none"
_SWITCH_WORDS = {"1": "on", "true": "on", "0": "off", "false": "off", "": "auto"}


def _number(default: float, limits: tuple[int, int], title: str, description: str) -> Any:
    """The admin page shows neither the default nor the range by itself."""
    told = f"{description} Default {default}, from {limits[0]} to {limits[1]}."
    return Field(default=default, ge=limits[0], le=limits[1], title=title, description=told)


def _parse_fit_target(text: str) -> int:
    """llama-server reads plain numbers as MiB, one for each card. The largest stands for all."""
    if re.fullmatch(r"\d{1,7}(\s*[,/]\s*\d{1,7})*", text):
        return max(map(int, re.findall(r"\d+", text))) * MIB
    return parse_size(text)


def _parse_image_server(text: str) -> tuple[str, ...]:
    return (NO_SERVER,) if text.lower() == NO_SERVER else keys_meant_by(text)


def _parse_servers(text: str) -> tuple[tuple[str, ...], ...]:
    return tuple(map(keys_meant_by, re.findall(r"[^\s,;>]+", with_logins_escaped(text))))


_PARSERS: dict[str, Callable[[str], Any]] = {
    "gpu_sources": parse_sources,
    "vram_size": parse_card_size,
    "default_context": parse_tokens,
    "gpu_overhead": parse_size,
    "fit_target": _parse_fit_target,
    "image_server": _parse_image_server,
    "preferred_servers": _parse_servers,
    "priorities": parse_priorities,
}


class TypedValves(NamedTuple):
    sources: dict[str, Source]
    vram_bytes: int
    default_context: int
    gpu_overhead_bytes: int | None
    fit_target_bytes: int | None
    # The keys that it may stand for, or NO_SERVER. Empty if addresses are to tell.
    image_server: tuple[str, ...]
    # In order, each with the keys that it may stand for.
    preferred_servers: tuple[tuple[str, ...], ...]
    priorities: tuple[tuple[str, Priority], ...]

    @property
    def server_ranks(self) -> dict[str, int]:
        return {key: rank for rank, keys in reversed(list(enumerate(self.preferred_servers))) for key in keys}

    @property
    def named_servers(self) -> list[tuple[str, tuple[str, ...]]]:
        """For each Ollama that a valve names: that valve, and the keys that the address may stand for."""
        by_valve = {
            "gpu_sources": dict.fromkeys(source.servers for source in self.sources.values()),
            "image_server": {self.image_server} - {(), (NO_SERVER,)},
            "preferred_servers": self.preferred_servers,
        }
        return [(valve, keys) for valve, addresses in by_valve.items() for keys in addresses]


@lru_cache(maxsize=4)
def _typed(*texts: str) -> TypedValves:
    """Every decision asks for these many times."""
    parsed = {name: parse(text) for (name, parse), text in zip(_PARSERS.items(), texts, strict=True) if text}
    return TypedValves(
        sources=parsed.get("gpu_sources") or {},
        vram_bytes=parsed.get("vram_size") or 0,
        default_context=parsed.get("default_context") or 0,
        gpu_overhead_bytes=parsed.get("gpu_overhead"),
        fit_target_bytes=parsed.get("fit_target"),
        image_server=parsed.get("image_server") or (),
        preferred_servers=parsed.get("preferred_servers") or (),
        priorities=parsed.get("priorities") or (),
    )


class AdminValves(LenientValves):
    gpu_sources: str = Field(
        default="",
        title="GPU sources",
        description="**No valve needs tuning.** Send `gpu-scaler status` in a chat, and it names any that you need. "
        "This one is for an Open WebUI that cannot see Ollama's GPU, as in Docker, and is not connected through "
        "`gpu-scaler serve`. Name a GPU metrics exporter for each server: "
        "`http://gpu-box:11434 = http://gpu-box:9835`. Add `cards 0,1` to count only some cards. In place "
        "of the exporter you can write `local`, `none` or a size. Separate servers with `;`.",
    )
    vram_size: str = Field(
        default="",
        title="GPU memory size",
        description="Only where there is no GPU reading: the card's size, such as `8GB`. It lets a model that was "
        "loaded beside a game get back onto the GPU.",
    )
    image_server: str = Field(
        default="",
        title="Ollama beside the image generator",
        description="Only if their addresses do not tell that they share a machine: that Ollama's address. Write "
        "`none` if they look as if they do, but do not.",
    )
    pinned_models: str = Field(
        default="",
        max_length=2000,
        title="Pinned models",
        description="Models to keep loaded and leave room for, separated by commas. For example your embedding model: "
        "`nomic-embed-text`.",
    )
    preferred_servers: str = Field(
        default="",
        max_length=4000,
        title="Preferred servers",
        description="Ollama addresses, best first and separated by commas, such as `http://desktop:11434`. Chats go to "
        "the first that is on and has room.",
    )
    scaling_start: float = _number(
        default=USUAL_LIMIT_PERCENT,
        limits=(1, 100),
        title=f"{ADVANCED}Memory limit (%)",
        description="When other programs fill the GPU, move layers to the CPU to stay under this share of its memory.",
    )
    tolerance: float = _number(
        default=10,
        limits=(0, 100),
        title=f"{ADVANCED}Tolerance (points)",
        description="A model that runs well may stay this far above the limit until other programs grow "
        "dangerously. 0 makes the limit strict.",
    )
    scaling_step: int = _number(
        default=3,
        limits=(1, 100),
        title=f"{ADVANCED}Smallest step (layers)",
        description="Every change reloads the model, so move at least this many layers at a time.",
    )
    cooldown_seconds: float = _number(
        default=120,
        limits=(0, 86400),
        title=f"{ADVANCED}Cool-down (seconds)",
        description="How long memory must stay free before layers go back to the GPU.",
    )
    max_retries: int = _number(
        default=3,
        limits=(0, 10),
        title=f"{ADVANCED}Retries",
        description="How often a failed reply is tried again, with fewer layers each time. The last try uses only the "
        "CPU.",
    )
    conversation_idle_seconds: float = _number(
        default=900,
        limits=(0, 86400),
        title=f"{ADVANCED}A chat is idle after (seconds)",
        description="Until then, a chat that needs fewer layers or a longer context keeps them.",
    )
    min_gpu_percent: float = _number(
        default=0,
        limits=(0, 100),
        title=f"{ADVANCED}Least share on the GPU (%)",
        description="With fewer of a model's layers on the GPU than this, tell the user that the GPU is busy instead "
        "of answering slowly. 0 always answers.",
    )
    unload_idle_models: bool = Field(
        default=True,
        title=f"{ADVANCED}Unload idle models first",
        description="Make room by unloading the least recently used models before giving up layers. Turn it off if "
        "other programs share this Ollama. On by default.",
    )
    share_gpu: bool = Field(
        default=True,
        title=f"{ADVANCED}Share the GPU",
        description="Unload idle models for a game, an image or another model server, bring them back afterwards, and "
        "keep titles and embeddings from pushing out a model in use. On by default.",
    )
    seek_more_layers: bool = Field(
        default=False,
        title=f"{ADVANCED}Spend reloads on more layers",
        description="On a quiet card too, reload a model or unload an idle one where that puts more layers on the GPU "
        "than Ollama would. It gains most on Ollama before 0.30. Off by default.",
    )
    grow_context: bool = Field(
        default=False,
        title=f"{ADVANCED}Fit the context to the chat",
        description="Start with a context that keeps the whole model on the GPU, and lengthen it as a chat grows. A "
        "context length that somebody set is left alone. Off by default.",
    )
    flexible_context: bool = Field(
        default=True,
        title=f"{ADVANCED}Adapt the context",
        description="Where nobody has set a context, lengthen it for a long chat, as far as that costs no layers. "
        "Where the context that was asked for would cost layers or a reload, use another that holds the chat. On by "
        "default.",
    )
    priorities: str = Field(
        default="",
        max_length=4000,
        title=f"{ADVANCED}Priorities",
        description="Only if a client is taken for what it is not: `bot@example.com = background; llama3.2:1b = "
        "person`. Name a user's e-mail address, a program, an address or a model. People go before background work.",
    )
    route_requests: bool = Field(
        default=True,
        title=f"{ADVANCED}Choose the server",
        description="With a model on several Ollama servers, send each request where it will be answered soonest, and "
        "carry on elsewhere if a server fails. When off, Open WebUI picks one at random. On by default.",
    )
    flash_attention: Literal["auto", "on", "off"] = Field(
        default="auto",
        title=f"{ADVANCED}Ollama's flash attention",
        description="What `OLLAMA_FLASH_ATTENTION` is set to; auto if it is not set. This and the next five describe "
        "your server and do not change it. A wrong value in the first four is corrected after a model's first load.",
    )
    kv_cache_type: Literal["f16", "q8_0", "q4_0"] = Field(
        default="f16", title=f"{ADVANCED}Ollama's KV cache type", description="What `OLLAMA_KV_CACHE_TYPE` is set to."
    )
    parallel_slots: int = _number(
        default=1,
        limits=(1, 256),
        title=f"{ADVANCED}Ollama's parallel slots",
        description="What `OLLAMA_NUM_PARALLEL` is set to.",
    )
    default_context: str = Field(
        default="",
        title=f"{ADVANCED}Ollama's default context",
        description="What `OLLAMA_CONTEXT_LENGTH` is set to, such as `32k`. Empty if it is not set.",
    )
    gpu_overhead: str = Field(
        default="",
        title=f"{ADVANCED}Ollama's GPU overhead",
        description="What `OLLAMA_GPU_OVERHEAD` is set to, in bytes or such as `2GB`. Empty if it is not set. Only "
        "Ollama before 0.30 uses it.",
    )
    fit_target: str = Field(
        default="",
        title=f"{ADVANCED}Ollama's fit target",
        description="What `LLAMA_ARG_FIT_TARGET` is set to, in MiB or such as `2GB`. Empty if it is not set. Only "
        "Ollama 0.30 and later uses it.",
    )
    observe_only: bool = Field(
        default=False,
        title=f"{ADVANCED}Observe only",
        description="Change nothing and retry nothing, but log what would be done. An admin can read the log by "
        "sending `gpu-scaler status` in a chat.",
    )
    intercept_requests: bool = Field(
        default=True,
        title=f"{ADVANCED}Intercept requests to Ollama",
        description="Acts on the calls that pass through five private functions of Open WebUI, to retry within the "
        "same stream and to cover titles, API clients, documents and images. When off, those functions stay wrapped "
        "but pass every call on, and only the public filter hooks are used, which recover less. On by default.",
    )
    priority: int = Field(
        default=100,
        title=f"{ADVANCED}Priority",
        description="Filters run from low to high. Keep this one after any that set options. Default 100.",
    )

    @field_validator("flash_attention", "kv_cache_type", mode="before")
    @classmethod
    def _as_typed(cls, value: object) -> str:
        word = str(value).strip().lower()
        return _SWITCH_WORDS.get(word, word)

    _read_share = field_validator("scaling_start", mode="before")(as_share)
    _read_percent = field_validator("tolerance", "min_gpu_percent", mode="before")(as_percent)
    _read_seconds = field_validator("cooldown_seconds", "conversation_idle_seconds", mode="before")(as_seconds)

    @field_validator("pinned_models", *_PARSERS, mode="before")
    @classmethod
    def _as_text(cls, value: object, info: ValidationInfo) -> str:
        text = "" if value is None else str(value).strip()
        if text and info.field_name in _PARSERS:
            _PARSERS[info.field_name](text)
        return text

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> Self:
        """Open WebUI saves a valve that was set back to its default as null."""
        return cls(**{name: value for name, value in saved.items() if value is not None})

    @property
    def typed(self) -> TypedValves:
        return _typed(*attrgetter(*_PARSERS)(self))

    @property
    def pins(self) -> list[str]:
        return [model_key(name) for name in re.findall(r"[^\s,;]+", self.pinned_models)]

    @property
    def hidden_settings(self) -> str:
        """The valves that a calibration corrects."""
        return f"{self.flash_attention} {self.kv_cache_type} {self.parallel_slots}"

    @property
    def chooses_servers(self) -> bool:
        return self.route_requests and not self.observe_only

    @property
    def tolerated_percent(self) -> float:
        return min(100, self.scaling_start + self.tolerance)


class PersonalValves(BaseModel):
    show_status: bool = Field(
        default=True,
        title="Show GPU status lines",
        description="Say in the chat when a model moves between GPU and CPU.",
    )
