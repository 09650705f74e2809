"""A model as Ollama describes and lists it."""

from dataclasses import dataclass, field

from gpu_scaler.domain.options import RunnerOptions
from gpu_scaler.domain.sizing import Sizing
from vram_estimator.engines import Engine, EngineTraits, engine_for
from vram_estimator.pricing import Pricing
from vram_estimator.profile import Profile
from vram_estimator.settings import Settings, parse_version

_MAX_SIZINGS = 16
# (first version, how often a token may follow itself before Ollama stops the reply)
_REPEAT_LIMITS = (((0, 40), 100), ((0,), 30))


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
