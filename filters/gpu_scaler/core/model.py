"""A model as Ollama describes and lists it, and the options that decide how it is loaded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpu_scaler.core.sizing import Sizing
from vram_estimator.engines import Engine, EngineTraits, engine_for
from vram_estimator.pricing import Pricing
from vram_estimator.profile import Profile
from vram_estimator.settings import Settings, parse_version

RunnerOptions = dict[str, int | bool]
# A change to any of these reloads the model, as does one to num_gpu.
RUNNER_OPTIONS = ("num_ctx", "num_batch", "main_gpu", "use_mmap", "num_thread", "draft_num_predict")
# /api/show prints a Modelfile's large numbers like 1.024e+06.
_NUMBER = r"\s*-?\d{1,9}(\.\d{0,20})?([eE]\+?\d{1,2})?\s*"
_MAX_SIZINGS = 16
# (first version, how often a token may follow itself before Ollama stops the reply)
_REPEAT_LIMITS = (((0, 40), 100), ((0,), 30))


def whole_number(value: object) -> int | None:
    if isinstance(value, int | float | str) and re.fullmatch(_NUMBER, str(value)):
        number = float(value)
        return int(number) if number.is_integer() and abs(number) < 1e9 else None
    return None


def _option_value(value: object) -> int | bool | None:
    return {"true": True, "false": False}.get(str(value).strip().lower(), whole_number(value))


def runner_options(options: Mapping[str, Any]) -> RunnerOptions:
    typed = {name: _option_value(options.get(name)) for name in RUNNER_OPTIONS}
    return {name: value for name, value in typed.items() if value is not None}


def layer_ceiling(options: Mapping[str, Any]) -> int | None:
    count = whole_number(options.get("num_gpu"))
    return count if count is not None and count >= 0 else None


def reloading_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The runner options and num_gpu, as they were given."""
    return {name: options[name] for name in (*RUNNER_OPTIONS, "num_gpu") if options.get(name) is not None}


@dataclass(frozen=True)
class Resident:
    """A line of /api/ps."""

    name: str
    digest: str
    size_bytes: int
    vram_bytes: int
    # 0 where Ollama is too old to say.
    context: int = 0
    expires_at: float = 0.0
    # Ollama runs one copy of a model's files, whatever names they have, and lists it under the name that loaded it.
    twins: frozenset[str] = frozenset()

    @property
    def names(self) -> frozenset[str]:
        return self.twins | {self.name}


@dataclass(frozen=True)
class Description:
    """What /api/show says."""

    profile: Profile | None = None
    # The Modelfile's own runner options, and its num_gpu.
    options: RunnerOptions = field(default_factory=dict)
    ceiling: int | None = None
    # It runs in Ollama's cloud or on MLX, where num_gpu means nothing.
    foreign: bool = False
    # Its template may close a trailing assistant message, so that the model starts a new answer.
    may_close_turn: bool = True
    # From 0.30 on, llama-server may apply the template in the GGUF file, and then says a trailing message again.
    uses_own_template: bool = False
    # The values that it names for `think`: a switch, efforts, or both.
    thinking_settings: tuple[bool | str, ...] = ()
    # Stands for the files that are loaded: weights, projectors, adapters and draft. Empty if they are not named.
    files: str = ""


@dataclass
class Model:
    # Changes when the model does. Empty if that is not known.
    digest: str = ""
    ollama_version: str = ""
    description: Description = field(default_factory=Description)
    missing: bool = False
    _sizings: dict[tuple[Settings, int | None, int | None], Sizing] = field(default_factory=dict)

    @property
    def engine(self) -> EngineTraits:
        profile = self.description.profile
        return (engine_for(profile, parse_version(self.ollama_version)) if profile else Engine.LLAMA_RUNNER).traits

    @property
    def repeat_limit(self) -> int:
        version = parse_version(self.ollama_version) if self.ollama_version else (0,)
        return next(limit for since, limit in _REPEAT_LIMITS if version >= since)

    @property
    def embeds(self) -> bool:
        return bool(self.description.profile and self.description.profile.embeds)

    def sizing(self, settings: Settings, overhead_bytes: int | None, reserve_bytes: int | None) -> Sizing | None:
        """Kept, since a sizing remembers the figures that it has worked out."""
        key = settings, overhead_bytes, reserve_bytes
        if not (sizing := self._sizings.get(key)) and self.description.profile:
            if len(self._sizings) >= _MAX_SIZINGS:
                self._sizings.clear()
            sizing = Sizing(Pricing(self.description.profile, settings), overhead_bytes, reserve_bytes)
            self._sizings[key] = sizing
        return sizing
