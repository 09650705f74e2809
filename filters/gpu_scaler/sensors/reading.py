"""What a sensor reports."""

from dataclasses import dataclass

from vram_estimator.units import GIB


@dataclass(frozen=True)
class Card:
    # A UUID, or a name such as card0.
    id: str
    index: str
    name: str
    total_bytes: int
    free_bytes: int
    # Windows moves what does not fit into shared memory, where it is slow, instead of failing.
    spills: bool = False

    @property
    def used_percent(self) -> float:
        return 100 * (1 - self.free_bytes / self.total_bytes)

    def is_called(self, name: str) -> bool:
        """By index, or by UUID or the start of one."""
        name, own = name.lower().removeprefix("gpu-"), self.id.lower().removeprefix("gpu-")
        return name in (self.index, own) or (len(name) >= 8 and own.startswith(name))


Reading = tuple[Card, ...]


class SensorError(Exception):
    """There is no reading, for the reason given."""


def without_carve_outs(cards: list[Card]) -> list[Card]:
    """An AMD processor's own GPU shows up as a card with a little RAM set aside, which Ollama passes over."""
    largest = max((card.total_bytes for card in cards), default=0)
    return [card for card in cards if card.total_bytes > (2 * GIB if largest > 2 * GIB else GIB // 2)]
