"""All that can happen to a server's cards. transitions/step.py takes one of these at a time."""

from dataclasses import dataclass

from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.model import RunnerOptions
from gpu_scaler.core.records import Explanation
from gpu_scaler.core.request import Request
from gpu_scaler.core.state import Calibration, Placement
from vram_estimator.listing import Load


@dataclass(frozen=True)
class Requested:
    """A request is about to be sent."""

    request: Request
    # When it first asked. It asks again after each wait or eviction.
    since: float


@dataclass(frozen=True)
class Prepared:
    """The model was unloaded for a placement."""

    request: Request
    placement: Placement
    # After a probe, what Ollama placed by itself. None if that could not be seen.
    fitted: Load | None = None


@dataclass(frozen=True)
class Measurement:
    """What a load turned out to be. It takes too long to work out for an update of the store, so it is done before."""

    load: Load
    calibration: Calibration | None = None


@dataclass(frozen=True)
class FirstToken:
    """The first words have come, so the model is loaded and has read the prompt."""

    request: Request
    placement: Placement
    measurement: Measurement | None = None


@dataclass(frozen=True)
class Explained:
    """It has been worked out what people should know of a placement. That too is slow, and is done before."""

    request: Request
    placement: Placement
    explanation: Explanation
    # What this request's user was last told of. None if there is no user who can be shown a status line.
    told: str | None = None


@dataclass(frozen=True)
class Failed:
    request: Request
    placement: Placement
    kind: FailureKind
    # How many retries of this request went before.
    retry: int = 0
    # The connection failed, which says nothing about the runner.
    in_transit: bool = False
    # The reply just stopped, so the runner may have lived on.
    was_silent: bool = False
    # The runner was killed from outside.
    was_killed: bool = False


@dataclass(frozen=True)
class Timing:
    """As Ollama gives it with a reply's last line."""

    prompt_seconds: float
    writing_seconds: float
    tokens: int


@dataclass(frozen=True)
class Finished:
    """A reply is whole."""

    request: Request
    placement: Placement
    timing: Timing | None = None


@dataclass(frozen=True)
class Arrived:
    """A conversation has come to this server from another."""

    request: Request
    left: str
    reason: str


@dataclass(frozen=True)
class PinDue:
    """A pinned model has to be loaded, or its stay renewed."""

    request: Request
    # Otherwise it takes only what is left beside the models that are there.
    may_evict: bool
    # It is loaded in part, and is to be loaded again now that there is more room.
    spreads_out: bool = False


@dataclass(frozen=True)
class PinLoaded:
    request: Request
    options: RunnerOptions
    # Those that were loaded before it.
    other_pins: frozenset[str]


@dataclass(frozen=True)
class Tick:
    """The sampler took a reading, with no request under way."""


@dataclass(frozen=True)
class Claimed:
    """Memory is promised to something other than a model."""

    owner: str
    size_bytes: int
    purpose: str = "another program"
    # None is as long as a lease.
    seconds: float | None = None


@dataclass(frozen=True)
class RoomWanted:
    """The claims are to be made good. This and `Watched` come with a request that names no model."""

    request: Request
    # Until then, it waits for models that are answering.
    patient_until: float
    moves_pins: bool = False


@dataclass(frozen=True)
class Watched:
    """The keeper has looked at the cards. Its request's id names its worker."""

    request: Request
    # For each card, (time, bytes free) of the last seconds, in which no model has come or gone.
    free_lately: tuple[tuple[tuple[float, int], ...], ...] = ()
    # After a model has left for a growing program: (its card, the bytes that have to be free there).
    wanted_free: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class ImageDrawn:
    need_bytes: int
    # What the generator still holds afterwards.
    kept_bytes: int = 0


@dataclass(frozen=True)
class GeneratorFreed:
    """An image generator was asked for its memory for this request's sake, and holds none now."""

    request: Request
    # What the cards gained by it.
    freed_bytes: int


@dataclass(frozen=True)
class Returned:
    """The keeper has loaded a model again, and has shortened its keep-alive."""

    request: Request
    usual_keep_seconds: int


@dataclass(frozen=True)
class Renewed:
    """The owner of a lease or a claim is still alive."""

    owner: str


@dataclass(frozen=True)
class Released:
    """The owner gives back its lease and its claim. For a request: it failed, was stopped, or only loaded a model."""

    owner: str


@dataclass(frozen=True)
class Unloaded:
    """A model left because the filter asked it to."""


LoadEvent = Requested | Prepared | FirstToken | Explained | Failed | Finished
ResidenceEvent = PinDue | PinLoaded | GeneratorFreed | Returned | Arrived
CardEvent = RoomWanted | Watched
ServerEvent = Tick | Claimed | Renewed | Released | Unloaded | ImageDrawn
Event = LoadEvent | ResidenceEvent | CardEvent | ServerEvent
