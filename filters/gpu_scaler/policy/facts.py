"""What the policy is given, and what it gives back."""

from dataclasses import dataclass
from enum import Enum, auto

from gpu_scaler.domain.memory import Memory
from gpu_scaler.domain.sizing import Sizing
from gpu_scaler.domain.state import Cause, Lesson, ModelState, Placement
from gpu_scaler.domain.valves import AdminValves
from vram_estimator.units import GIB


class Action(Enum):
    KEEP = auto()
    # Send the request with `num_gpu`, which loads or reloads the model.
    LOAD = auto()
    # Unload the model first, since a request without num_gpu takes whatever is loaded.
    REFIT = auto()
    # Unload, let Ollama fit the model, and send `layers` only if Ollama placed more than that.
    PROBE = auto()
    # Unload `model`, then decide again from a new reading.
    EVICT = auto()
    # Another request is preparing the placement.
    WAIT = auto()
    REFUSE = auto()


@dataclass(frozen=True)
class Decision:
    action: Action
    layers: int = 0
    num_gpu: int | None = None
    cause: Cause = Cause.OLLAMA
    # Why, without the outcome. Empty when there is nothing to tell.
    reason: str = ""
    model: str = ""
    teaches: bool = False


@dataclass(frozen=True)
class Neighbour:
    """Another model that Ollama has loaded."""

    name: str
    # At least and at most: /api/ps leaves out the driver's context, and can be half as much again too high.
    least_bytes: int
    most_bytes: int
    pinned: bool = False
    busy: bool = False
    used_at: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Facts:
    now: float
    valves: AdminValves
    state: ModelState
    # None when /api/show could not be read.
    sizing: Sizing | None
    # The placement that is loaded, if the request's runner options would leave it so.
    loaded: Placement | None = None
    # None without a sensor.
    memory: Memory | None = None
    # What a raise must reckon with, going by the readings during its wait.
    expected: Memory | None = None
    # Without a sensor: the card as the admin described it, if nothing but Ollama used it.
    assumed: Memory | None = None
    neighbours: tuple[Neighbour, ...] = ()
    # What Ollama's other models that are still loading will take. /api/ps omits those.
    arriving_bytes: int = 0
    lessons: tuple[Lesson, ...] = ()
    ceiling: int | None = None
    # No other request is using the model, and this one is not a background task.
    may_raise: bool = True

    @property
    def total_layers(self) -> int:
        return self.sizing.total_layers if self.sizing else 1

    @property
    def allowed_layers(self) -> int:
        return self.total_layers if self.ceiling is None else min(self.ceiling, self.total_layers)

    @property
    def beside_pins(self) -> bool:
        return any(neighbour.pinned for neighbour in self.neighbours)

    @property
    def evictable_bytes(self) -> int:
        """What Ollama may free by itself for a load. It would evict a pin too, so beside one it is given no cause."""
        return 0 if self.beside_pins else sum(neighbour.least_bytes for neighbour in self.neighbours)

    @property
    def has_untried_card(self) -> bool:
        """Ollama may not see it, and a count that relied on it could then hang."""
        cards = self.memory.cards if self.memory else ()
        return len(cards) > 1 and any(card.id not in self.state.cards_used and card.free_bytes > GIB for card in cards)

    @property
    def ceiling_binds_experts(self) -> bool:
        """With experts in RAM, Ollama's own fit puts every layer on the GPU, and so passes any ceiling."""
        return bool(self.sizing and self.sizing.scheduler.offloads_experts) and self.allowed_layers < self.total_layers

    @property
    def pins_can_return(self) -> bool:
        """Ollama offloads experts only after evicting every other model. Small pins fit into the reserve afterwards."""
        if not (self.sizing and self.sizing.scheduler.offloads_experts and self.beside_pins):
            return False
        return sum(n.most_bytes for n in self.neighbours if n.pinned) <= self.sizing.scheduler.reserve_bytes

    @property
    def prefers_own_fit(self) -> bool:
        fits_itself_better = bool(self.sizing and self.sizing.scheduler.fits_itself_better)
        spares_pins = not self.beside_pins or self.pins_can_return
        return (fits_itself_better or self.has_untried_card) and spares_pins and not self.ceiling_binds_experts

    @property
    def neighbour_bytes(self) -> int:
        return sum(neighbour.most_bytes for neighbour in self.neighbours)


def wait_seconds(valves: AdminValves, state: ModelState) -> float:
    return float(valves.cooldown_seconds * 2**state.doublings)


def outcome(layers: int, total_layers: int, layers_without_experts: int = 0) -> str:
    if layers_without_experts:
        return f"{outcome(layers_without_experts, total_layers)}, with experts in RAM"
    if not layers:
        return "running on the CPU"
    if total_layers == 1:
        return "letting Ollama fit the model again"
    return f"running {'all' if layers >= total_layers else f'{layers} of'} {total_layers} layers on the GPU"
