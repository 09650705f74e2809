"""What every sensor of this machine's cards does. Its calls block."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress

import psutil

from gpu_scaler.core.memory.cards import Card

# For the processes that are known by another name than their program's.
Names = Mapping[int, str]


class Sensor:
    def read(self) -> list[Card]:
        """No cards where its driver is missing. Raises SensorError where that is broken."""
        raise NotImplementedError

    def programs(self, names: Names) -> Mapping[str, Mapping[str, int]]:
        """By the id of a card that was last read, what each program holds there, as far as that is known."""
        return {}

    def close(self) -> None:
        """Lets go of the driver until the next reading."""


def by_program(held: Iterable[tuple[str, int, int]], names: Names) -> dict[str, Counter[str]]:
    """From a card's id, a process's id and bytes. A process that has ended or keeps its name secret is left out."""
    found: dict[str, Counter[str]] = {}
    for card, pid, size_bytes in held:
        with suppress(psutil.Error):
            if size_bytes and (name := names.get(pid) or psutil.Process(pid).name()):
                found.setdefault(card, Counter())[name] += size_bytes
    return found
