"""What the policy gives back. The status line, the log and the tests all read this one value."""

from dataclasses import dataclass
from enum import Enum, auto

from gpu_scaler.core.state import UNSIZED_LAYERS, Cause


class Action(Enum):
    KEEP = auto()
    # Send the request with `num_gpu`, which loads or reloads the model.
    LOAD = auto()
    # Unload the model first. A request without num_gpu would take it as it is, and a count is checked once it has gone.
    REFIT = auto()
    # Unload, let Ollama fit the model, and send `layers` only if Ollama placed more than that.
    PROBE = auto()
    # Unload `model`, then decide again from a new reading.
    EVICT = auto()
    # Tell the user that the GPU is busy.
    REFUSE = auto()
    # No retry can help, so pass Ollama's error on.
    GIVE_UP = auto()


@dataclass(frozen=True)
class Decision:
    action: Action
    layers: int = 0
    num_gpu: int | None = None
    cause: Cause = Cause.OLLAMA
    # Why, without the outcome. Empty for a load that is not worth a word.
    reason: str = ""
    model: str = ""
    # If the retry works, the conversation has learned how much room it needs.
    teaches: bool = False
    # It keeps the placement only because this is a bad moment for a raise.
    defers_raise: bool = False
    is_makeshift: bool = False


def layers_in_words(layers: int, total_layers: int, layers_without_experts: int = 0) -> str:
    if layers_without_experts:
        return f"{layers_in_words(layers_without_experts, total_layers)}, with experts in RAM"
    if not layers:
        return "running on the CPU"
    if total_layers == UNSIZED_LAYERS:
        return "letting Ollama fit the model again"
    return f"running {'all' if layers >= total_layers else f'{layers} of'} {total_layers} layers on the GPU"
