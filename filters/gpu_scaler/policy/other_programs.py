"""How far other programs have certainly moved. A sensor gives one figure for them and Ollama's models together."""

from collections.abc import Sequence

from gpu_scaler.core.cards import Memory
from gpu_scaler.core.state import Baseline, Placement
from gpu_scaler.policy.facts import Facts, Neighbour
from vram_estimator.units import MIB

# A desktop strays up to about 400 MiB from where it was, and that means nothing.
WAVER_BYTES = 448 * MIB
# So two moments of a calm day can be this far apart.
CALM_RANGE_BYTES = 800 * MIB


def baseline_beside(neighbours: Sequence[Neighbour], room_bytes: tuple[int, ...]) -> Baseline:
    return Baseline(
        room_bytes=room_bytes,
        least_model_bytes=sum(other.least_bytes for other in neighbours),
        most_model_bytes=sum(other.most_bytes for other in neighbours),
    )


def baseline_of(placement: Placement) -> Baseline:
    """An older worker's placement has none of its own."""
    return placement.baseline or Baseline(room_bytes=placement.room_bytes, most_model_bytes=placement.neighbour_bytes)


def growth_per_card(facts: Facts, since: Baseline, memory: Memory) -> list[int]:
    """Empty if the baseline has no reading of these cards."""
    if len(since.room_bytes) != len(memory.cards):
        return []
    are_the_same_models = facts.neighbour_bytes == since.most_model_bytes
    model_growth_bytes = 0 if are_the_same_models else facts.neighbour_bytes - since.least_model_bytes
    if len(memory.cards) > 1:
        # There is no telling which card a model left.
        model_growth_bytes = max(0, model_growth_bytes)
    rooms = zip(since.room_bytes, memory.room_bytes, strict=True)
    return [then - now - model_growth_bytes - facts.claimed_bytes for then, now in rooms]


def growth_bytes(facts: Facts, since: Baseline, memory: Memory) -> int:
    """On the cards that the model is on, or on any if it is on none."""
    is_on_no_card = not any(memory.own_bytes)
    cards = zip(growth_per_card(facts, since, memory), memory.own_bytes, strict=False)
    return max((growth for growth, own in cards if own or is_on_no_card), default=0)


def has_grown(facts: Facts, placement: Placement, memory: Memory) -> bool:
    """Whether another program holds any more than when the placement was made."""
    return growth_bytes(facts, baseline_of(placement), memory) > memory.noise_bytes


def freed_bytes(facts: Facts, placement: Placement, memory: Memory) -> int:
    """What other programs have given back since the placement was made."""
    are_the_same_models = facts.neighbour_bytes == placement.neighbour_bytes
    left_with_models_bytes = 0 if are_the_same_models else placement.neighbour_bytes - facts.least_neighbour_bytes
    return sum(memory.room_bytes) - sum(placement.room_bytes) - left_with_models_bytes
