"""What a sensor reports."""

from collections.abc import Sequence
from dataclasses import dataclass

from vram_estimator.units import GIB, MIB


@dataclass(frozen=True)
class Card:
    # A UUID, or a name such as card0.
    id: str
    # Such as 0. That of a MIG instance has its card's first: 0:1.
    index: str
    name: str
    total_bytes: int
    free_bytes: int
    # Windows moves what does not fit into shared memory, where it is slow, instead of failing.
    spills: bool = False
    # Under ROCm, the free memory that Ollama is told of leaves out games and the desktop.
    rocm: bool = False

    @property
    def is_mig_instance(self) -> bool:
        return ":" in self.index

    @property
    def used_percent(self) -> float:
        return 100 * (1 - self.free_bytes / self.total_bytes)

    def is_called(self, name: str) -> bool:
        """By index, or by UUID or the start of one."""
        name, own = name.lower().removeprefix("gpu-"), self.id.lower().removeprefix("gpu-")
        return name in (self.index, self.index.partition(":")[0], own) or (len(name) >= 8 and own.startswith(name))


Reading = tuple[Card, ...]


def noise_bytes(reading: Reading) -> int:
    """A change in use that means nothing, such as a window being opened."""
    return min(64 * MIB, sum(card.total_bytes for card in reading) // 100)


class SensorError(Exception):
    """There is no reading, for the reason given."""


def _named_cards(cards: list[Card], names: Sequence[str]) -> list[Card]:
    for name in names:
        if not any(card.is_called(name) for card in cards):
            raise SensorError(f"there is no card {name!r}, only {', '.join(card.index for card in cards)}")
    return [card for card in cards if any(map(card.is_called, names))]


def chosen_cards(cards: list[Card], names: Sequence[str] = ()) -> list[Card]:
    """Those that are named, or all. A process has whole cards or one MIG instance, never several instances."""
    named = _named_cards(cards, names) if cards and names else cards
    whole = [card for card in named if not card.is_mig_instance]
    if len(named) > 1 and not whole:
        raise SensorError(
            f"Ollama can use only one of the MIG instances {', '.join(card.index for card in named)}; "
            f"name it in the GPU sources valve, like 'cards {named[0].index}'"
        )
    return whole or named


def looks_integrated(vram_bytes: int, gtt_bytes: int, memory_vendor: str) -> bool:
    """An AMD processor's own GPU has a little RAM set aside, always nearly full, and borrows far more as GTT.

    A small card in a machine with much RAM has such sizes too, but it names the maker of its memory chips.
    """
    has_own_chips = memory_vendor.strip().lower() not in ("", "unknown")
    return not has_own_chips and vram_bytes <= 4 * GIB and gtt_bytes >= 3 * vram_bytes


def without_carve_outs(cards: list[Card]) -> list[Card]:
    """An AMD processor's own GPU shows up as a card with a little RAM set aside, which Ollama passes over."""
    largest = max((card.total_bytes for card in cards), default=0)
    return [card for card in cards if card.total_bytes > (2 * GIB if largest > 2 * GIB else GIB // 2)]
