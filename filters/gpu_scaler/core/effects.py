"""All that a transition can ask for. service/executor.py does it, and plays the event that follows."""

from dataclasses import dataclass

from gpu_scaler.core.events import Event
from gpu_scaler.core.model import RunnerOptions
from gpu_scaler.core.state import Placement

# An idle model leaves /api/ps at once. One that is still listed after this long is answering another client.
IDLE_UNLOAD_SECONDS = 1.0


@dataclass(frozen=True)
class Wait:
    """Pause, and look again."""

    then: Event


@dataclass(frozen=True)
class Evict:
    """Unload a model, and look again."""

    model: str
    then: Event


@dataclass(frozen=True)
class Prepare:
    """Unload the request's own model. `Prepared` follows."""

    placement: Placement
    # How long to wait for it to leave.
    unload_seconds: float
    # Then have Ollama fit it by itself.
    probes: bool = False
    # If that runs out of memory, a count is still worth sending.
    probe_may_fail: bool = False


@dataclass(frozen=True)
class Preload:
    """Load the request's model with no prompt. If it is loaded already, this only sets its keep-alive."""

    options: RunnerOptions
    keep_alive: str | int | None = None
    embeds: bool = False
    then: Event | None = None


@dataclass(frozen=True)
class BringBackPins:
    """Load the pins that are due into what the request's model has left."""


@dataclass(frozen=True)
class Sample:
    """Read the cards between chats too, for this long. Each reading is a `Tick`."""

    seconds: float


@dataclass(frozen=True)
class Refuse:
    """End the request with this message."""

    reason: str


Effect = Wait | Evict | Prepare | Preload | BringBackPins | Sample | Refuse
