"""How each engine deals layers out over several cards."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

# (card, number of layers), for the layers from the last one backwards.
Split = list[tuple[int, int]]


def split_by_share(layers: int, free_bytes: Sequence[int]) -> Split:
    """llama-server: by count, in proportion to free memory, the first layers on the first card."""
    bounds = list(accumulate(free_bytes if any(free_bytes) else [1] * len(free_bytes)))
    owners = [bisect_right(bounds, bounds[-1] * index / layers) for index in range(layers)]
    return [(card, owners.count(card)) for card in reversed(range(len(free_bytes)))]


def _pour(running_bytes: Sequence[int], layers: int, room_bytes: Sequence[float]) -> list[int]:
    counts, done = [], 0
    for room in room_bytes:
        reach = min(layers, bisect_right(running_bytes, running_bytes[done] + room) - 1)
        counts.append(reach - done)
        done = reach
    return counts


def split_by_size(running_bytes: Sequence[int], layers: int, free_bytes: Sequence[int], held_back_bytes: int) -> Split:
    """Ollama before 0.30: the fewest cards that hold the layers, filled evenly, the last layers on the smallest.

    `running_bytes[n]` is the size of the last n layers.
    """
    cards = sorted(range(len(free_bytes)), key=lambda card: -free_bytes[card])
    spare = [max(0, free_bytes[card] - held_back_bytes) for card in cards]
    if not spare[0]:
        return [(cards[0], layers)]
    used = next((n for n in range(1, len(cards)) if sum(_pour(running_bytes, layers, spare[:n][::-1])) == layers), None)
    cards, spare = cards[:used][::-1], spare[:used][::-1]
    too_little, enough = 0.0, running_bytes[layers] / spare[-1] * 1.001
    for _ in range(20):
        fill = (too_little + enough) / 2
        if sum(_pour(running_bytes, layers, [room * fill for room in spare])) == layers:
            enough = fill
        else:
            too_little = fill
    return list(zip(cards, _pour(running_bytes, layers, [room * enough for room in spare]), strict=True))
