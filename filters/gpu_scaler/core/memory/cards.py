"""The cards: what a sensor reports of them, and their memory as one model sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vram_estimator.units import GIB, MIB

# On Windows a card has begun to spill into shared memory once it is this full and has no more than this free.
_SPILL_PERCENT = 97
_SPILL_BYTES = 256 * MIB
# With less than this free, the next computation fails.
_COMPUTING_BYTES = 32 * MIB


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
    # The free memory that a program is told of leaves out games and the desktop, as on Windows and under ROCm.
    hides_other_programs: bool = False
    # Unified memory, where a layer that moves to the CPU frees nothing.
    is_the_ram: bool = False

    @property
    def brim_percent(self) -> float:
        """How full it can be before anything spills or fails."""
        return max(_SPILL_PERCENT, 100 * (1 - _SPILL_BYTES / self.total_bytes)) if self.spills else 100

    @property
    def is_overflowing(self) -> bool:
        """Its reading stops at full, so any amount may have spilled."""
        return self.used_percent > self.brim_percent

    @property
    def is_full(self) -> bool:
        return self.free_bytes < _COMPUTING_BYTES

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


def is_the_ram(reading: Reading | None) -> bool:
    return any(card.is_the_ram for card in reading or ())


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
            f"name it in the valve 'GPU sources', like 'cards {named[0].index}'"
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


def spread(size_bytes: int, weights: Sequence[int]) -> tuple[int, ...]:
    total = sum(weights)
    return tuple(size_bytes * weight // total if total else 0 for weight in weights)


def _less(sizes: Sequence[int], amounts: Sequence[int]) -> tuple[int, ...]:
    return tuple(max(0, size - amount) for size, amount in zip(sizes, amounts, strict=True))


@dataclass(frozen=True)
class Memory:
    cards: Reading
    own_bytes: tuple[int, ...]
    # The part of `own_bytes` that is only a guess at the driver's context.
    doubtful_bytes: int = 0
    # Free now, but promised to a load or a job that has not taken it yet.
    claimed_bytes: int = 0
    # What /api/ps says that Ollama's other models hold, which can be more than they do.
    listed_bytes: int = 0
    # Given back since Ollama's last load, or below 0 if taken. From 0.30 on, it decides whom to evict without that.
    unseen_bytes: int = 0

    @staticmethod
    def of(cards: Reading, held_bytes: Sequence[int] = (), doubtful_bytes: int = 0) -> "Memory":
        """`held_bytes` has one figure per card, or else only their sum is used."""
        used = [card.total_bytes - card.free_bytes for card in cards]
        own = held_bytes if len(held_bytes) == len(cards) else spread(sum(held_bytes), used)
        clipped = tuple(map(min, own, used))
        return Memory(cards, clipped, max(0, min(doubtful_bytes, sum(own)) - (sum(own) - sum(clipped))))

    @property
    def room_bytes(self) -> tuple[int, ...]:
        return tuple(card.free_bytes + own for card, own in zip(self.cards, self.own_bytes, strict=True))

    @property
    def unclaimed_bytes(self) -> tuple[int, ...]:
        """The room that will be left once every claim has been taken up."""
        room = self.room_bytes
        return _less(room, spread(self.claimed_bytes, room)) if self.claimed_bytes else room

    @property
    def sure_room_bytes(self) -> tuple[int, ...]:
        return _less(self.unclaimed_bytes, spread(self.doubtful_bytes, self.own_bytes))

    def as_the_runtime_tells(self, room_bytes: Sequence[int]) -> tuple[int, ...]:
        """CUDA's or ROCm's own figure for this room."""
        cards = zip(self.cards, room_bytes, strict=True)
        return tuple(card.total_bytes if card.hides_other_programs else room for card, room in cards)

    def as_ollama_reckons(self, room_bytes: Sequence[int], asks_the_runtime: bool) -> tuple[int, ...]:
        """When it decides whom to evict, it believes its own figures for the other models if they leave less."""
        listed = spread(self.listed_bytes, [card.total_bytes - card.free_bytes for card in self.cards])
        seen = _less(room_bytes, spread(self.unseen_bytes, room_bytes))
        seen = self.as_the_runtime_tells(seen) if asks_the_runtime else seen
        return tuple(map(min, seen, _less([card.total_bytes for card in self.cards], listed)))

    @property
    def noise_bytes(self) -> int:
        return noise_bytes(self.cards)

    @property
    def brim_percent(self) -> float:
        return min(card.brim_percent for card in self.cards)

    @property
    def fails_when_full(self) -> bool:
        """Otherwise no retry ever corrects a load that is too large."""
        return not any(card.spills for card in self.cards)

    @property
    def is_overflowing(self) -> bool:
        """On a card that the model is on."""
        return any(card.is_overflowing for card, own in zip(self.cards, self.own_bytes, strict=True) if own)

    @property
    def used_percent(self) -> float:
        """Of the fullest card that the model is on, or of the emptiest if it is on none."""
        held = [card.used_percent for card, own in zip(self.cards, self.own_bytes, strict=True) if own]
        return max(held) if held else min(card.used_percent for card in self.cards)

    def headroom_bytes(self, percent: float) -> int:
        """What can still be taken before a card that the model is on passes `percent`."""
        cards = [card for card, own in zip(self.cards, self.own_bytes, strict=True) if own] or self.cards
        return min(card.free_bytes - int(card.total_bytes * (100 - percent) / 100) for card in cards)

    @property
    def is_full(self) -> bool:
        return self.headroom_bytes(100) < _COMPUTING_BYTES

    def budget_bytes(self, percent: float) -> tuple[int, ...]:
        """What the model may take of each card without filling it past `percent`."""
        return _less(self.unclaimed_bytes, [int(card.total_bytes * (100 - percent) / 100) for card in self.cards])

    def after_freeing(self, size_bytes: int, listed_bytes: int = 0) -> "Memory":
        """With something gone that holds this much, and for which /api/ps lists `listed_bytes`."""
        others = [card.total_bytes - room for card, room in zip(self.cards, self.room_bytes, strict=True)]
        freed = spread(min(size_bytes, sum(others)), others)
        cards = (replace(card, free_bytes=card.free_bytes + n) for card, n in zip(self.cards, freed, strict=True))
        return replace(self, cards=tuple(cards), listed_bytes=max(0, self.listed_bytes - listed_bytes))

    def with_room(self, room_bytes: Sequence[int]) -> "Memory":
        return Memory.of(tuple(replace(card, free_bytes=n) for card, n in zip(self.cards, room_bytes, strict=True)))

    def emptied(self) -> "Memory":
        return self.with_room([card.total_bytes for card in self.cards])
