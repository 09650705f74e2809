"""How a pinned model is placed. Pins never yield by themselves, so this is about the other pins and what is left."""

from collections.abc import Sequence

from gpu_scaler.core.cards import Memory
from gpu_scaler.core.sizing import Sizing
from gpu_scaler.policy.facts import Neighbour
from vram_estimator.units import MIB, format_size

# A pin that returns into Ollama's reserve leaves this much of it for the models to compute in.
_WORKING_BYTES = 128 * MIB


def clash_with_other_pins(name: str, sizing: Sizing, memory: Memory, neighbours: Sequence[Neighbour]) -> str:
    """Why loading it would push another pin out. Empty if it would not."""
    names = ", ".join(other.name for other in neighbours if other.pinned)
    room = memory.after_freeing(sum(other.least_bytes for other in neighbours if not other.pinned)).room_bytes
    if not names or sizing.scheduler.spares_others(sizing.total_layers, room):
        return ""
    needs = format_size(sum(sizing.need_bytes(sizing.total_layers)))
    return (
        f"The pinned models do not fit together: {name} needs {needs} and a margin, "
        f"and {format_size(sum(room))} is free beside {names}. Unpin one"
    )


def layers_in_what_is_left(sizing: Sizing, memory: Memory) -> int:
    """For a pin that may evict nothing. It may use Ollama's reserve."""
    percent = 100 - 100 * _WORKING_BYTES / max(card.total_bytes for card in memory.cards)
    plain = Sizing(sizing.pricing)
    return plain.most_safe(plain.most_under(memory, percent), memory, beside_pins=True)
