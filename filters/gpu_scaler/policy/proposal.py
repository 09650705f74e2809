"""What a rule would like to happen, before it is stabilised and the limits are applied."""

from dataclasses import dataclass
from enum import Enum, auto

from gpu_scaler.core.state import Cause
from gpu_scaler.policy.room import Room


class Method(Enum):
    KEEP = auto()
    # Pass on the user's num_gpu, or none if there is none.
    AS_ASKED = auto()
    # Send what the failed attempt sent.
    REPEAT = auto()
    # Send a num_gpu of `layers`, or less if a limit demands it.
    COUNT = auto()
    # Send no num_gpu. Ollama is expected to place `layers`.
    OWN_FIT = auto()
    # Let Ollama fit the model first, and then send a count only if it placed more than `layers`.
    PROBE = auto()
    # Unload the idle `model`.
    EVICT = auto()
    GIVE_UP = auto()


@dataclass(frozen=True)
class Proposal:
    method: Method
    layers: int = 0
    cause: Cause = Cause.OLLAMA
    reason: str = ""
    # The room that a count has to be safe in.
    room: Room | None = None
    # For a probe, the layers that Ollama is expected to place, if that is less than `layers`.
    expected_layers: int | None = None
    model: str = ""
    teaches: bool = False
    defers_raise: bool = False
    is_makeshift: bool = False


def keep_because(reason: str) -> Proposal:
    return Proposal(Method.KEEP, reason=reason)


def count_in(room: Room, layers: int, cause: Cause, reason: str, teaches: bool = False) -> Proposal:
    return Proposal(Method.COUNT, layers, cause, reason, room, teaches=teaches)


def own_fit_in(room: Room, cause: Cause, reason: str = "") -> Proposal:
    return Proposal(Method.OWN_FIT, room.own_fit, cause, reason, room)
