"""The cards' memory as one model sees it: what it holds itself is there to be had."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpu_scaler.domain.reading import Reading, noise_bytes
from vram_estimator.units import MIB

_MOST_SWING_PERCENT = 4
# On Windows a card has begun to spill into shared memory once it is this full and has no more than this free.
_SPILL_PERCENT = 97
_SPILL_BYTES = 256 * MIB
# With less than this free, the next computation fails.
_COMPUTING_BYTES = 32 * MIB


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

    def as_ollama_reckons(self, room_bytes: Sequence[int]) -> tuple[int, ...]:
        """When it decides whom to evict, it believes its own figures for the other models if they leave less."""
        listed = spread(self.listed_bytes, [card.total_bytes - card.free_bytes for card in self.cards])
        return tuple(map(min, room_bytes, _less([card.total_bytes for card in self.cards], listed)))

    @property
    def noise_bytes(self) -> int:
        return noise_bytes(self.cards)

    @property
    def spill_percent(self) -> float:
        """100 where a full card fails instead of spilling."""
        shares = (100 * (1 - _SPILL_BYTES / card.total_bytes) for card in self.cards if card.spills)
        return max(_SPILL_PERCENT, min(shares, default=100))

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

    def after_freeing(self, size_bytes: int) -> "Memory":
        """With the other models gone, which hold this much."""
        others = [card.total_bytes - room for card, room in zip(self.cards, self.room_bytes, strict=True)]
        freed = spread(min(size_bytes, sum(others)), others)
        cards = (replace(card, free_bytes=card.free_bytes + n) for card, n in zip(self.cards, freed, strict=True))
        return replace(self, cards=tuple(cards), listed_bytes=0 if size_bytes else self.listed_bytes)

    def braced_for(self, fullest: Reading, emptiest: Reading) -> "Memory":
        """At their fullest, and a little more if their use swings, since its next peak may be higher."""
        cards = []
        for full, empty in zip(fullest, emptiest, strict=True):
            swing = max(0, empty.free_bytes - full.free_bytes - self.noise_bytes)
            margin = min(swing, full.total_bytes * _MOST_SWING_PERCENT // 100)
            cards.append(replace(full, free_bytes=max(0, full.free_bytes - margin)))
        return replace(self, cards=tuple(cards))

    def emptied(self) -> "Memory":
        return Memory.of(tuple(replace(card, free_bytes=card.total_bytes) for card in self.cards))
