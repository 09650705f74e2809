"""What the policy is given."""

from dataclasses import dataclass

from gpu_scaler.core.cards import Memory
from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.sizing import Sizing
from gpu_scaler.core.state import UNSIZED_LAYERS, Baseline, Lesson, ModelState, Placement
from gpu_scaler.core.valves import AdminValves
from vram_estimator.units import GIB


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
    is_partial: bool = False
    # With what it has in system memory.
    size_bytes: int = 0


@dataclass(frozen=True)
class FailedAttempt:
    placement: Placement
    kind: FailureKind
    # How many retries of this request went before it.
    retry: int


@dataclass(frozen=True, kw_only=True)
class Facts:
    now: float
    valves: AdminValves
    state: ModelState
    # None when /api/show could not be read.
    sizing: Sizing | None
    # The placement that is loaded, if the request's runner options would leave it so.
    loaded: Placement | None = None
    failed: FailedAttempt | None = None
    # None without a sensor.
    memory: Memory | None = None
    # The cards at their fullest during the wait before a raise. None if nobody watched them for all of it.
    lasting_memory: Memory | None = None
    # Without a sensor: the card as the admin described it, if nothing but Ollama used it.
    assumed_memory: Memory | None = None
    neighbours: tuple[Neighbour, ...] = ()
    # What others have been promised, and how much of that is still free on the cards.
    claimed_bytes: int = 0
    unmet_claim_bytes: int = 0
    # What a claim that is not for a load, and that has still to be taken up, is for. Empty if there is none.
    claimed_for: str = ""
    lessons: tuple[Lesson, ...] = ()
    # The user's or the Modelfile's num_gpu.
    ceiling: int | None = None
    # The cards just after the server's last load of any model.
    last_load: Baseline | None = None
    # The most free memory that the loads of the server's other models show Ollama to have found.
    others_most_room_bytes: int = 0
    # The request is not a background task that follows its chat, or that has none.
    is_for_a_chat: bool = True
    # It is a title or an embedding, and not part of a long run of those.
    is_small_job: bool = False
    # Another request is using the model, or another model is loading.
    is_server_busy: bool = False

    @property
    def total_layers(self) -> int:
        return self.sizing.total_layers if self.sizing else UNSIZED_LAYERS

    @property
    def wait_seconds(self) -> float:
        return wait_before_raise(self.valves, self.state)

    @property
    def has_untried_card(self) -> bool:
        """Ollama may not see it, and a count that relied on it could then hang."""
        cards = self.memory.cards if self.memory else ()
        return len(cards) > 1 and any(card.id not in self.state.cards_used and card.free_bytes > GIB for card in cards)

    @property
    def neighbour_bytes(self) -> int:
        return sum(neighbour.most_bytes for neighbour in self.neighbours)

    @property
    def least_neighbour_bytes(self) -> int:
        return sum(neighbour.least_bytes for neighbour in self.neighbours)

    def is_recent(self, placement: Placement) -> bool:
        return self.now - placement.made_at < self.wait_seconds


def wait_before_raise(valves: AdminValves, state: ModelState) -> float:
    return float(valves.cooldown_seconds * 2**state.doublings)
