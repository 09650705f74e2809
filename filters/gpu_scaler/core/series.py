"""What other programs have left of a card over time. It does not move when one of Ollama's models comes or goes.

Each point holds until the next. Growth, lulls and what has been given back are all read off this one series.
"""

from collections.abc import Sequence
from itertools import pairwise

from vram_estimator.units import MIB

Series = Sequence[tuple[float, int]]

# A desktop strays up to about 400 MiB from where it was, and that means nothing.
WAVER_BYTES = 448 * MIB
# So two moments of a calm day can be this far apart.
CALM_RANGE_BYTES = 800 * MIB
LEAST_MOVE_BYTES = 16 * MIB
_MOST_POINTS, _EXACT_POINTS = 48, 20
# Growth is steady if there are this many falls within this time. One jump, however large, says nothing of the next.
_LEAST_FALLS, STEADY_SECONDS, _MOST_RISE_BYTES = 3, 4, 64 * MIB
LATELY_SECONDS = 60
# A model leaves if the card would be full this soon, or sooner still for growth that may yet be a desktop's.
_HORIZON_SECONDS, _LAST_MOMENT_SECONDS = 8, 2
_LEAST_FREE_BYTES, _AMPLE_BYTES = 512 * MIB, 4096 * MIB


def extended(series: Series, at: float, left_bytes: int) -> list[tuple[float, int]]:
    """Older points that are close in time are joined into the lower one, so that no peak of use is lost."""
    points = list(series)
    if not points or (at >= points[-1][0] and abs(left_bytes - points[-1][1]) >= LEAST_MOVE_BYTES):
        points.append((at, left_bytes))
    if len(points) > _MOST_POINTS:
        first = min(range(len(points) - _EXACT_POINTS), key=lambda n: points[n + 2][0] - points[n][0])
        points[first : first + 2] = [(points[first][0], min(points[first][1], points[first + 1][1]))]
    return points


def left_since(series: Series, start: float) -> list[int]:
    """The figures that have held at any time since then."""
    earlier = [left for at, left in series if at <= start]
    return earlier[-1:] + [left for at, left in series if at > start]


def bytes_taken_per_second(series: Series, now: float) -> float:
    """0 unless the fall is steady."""
    changes = [(at, earlier - later) for (_, earlier), (at, later) in pairwise(series) if at > now - STEADY_SECONDS]
    falls = [(at, size) for at, size in changes if size > 0]
    if len(falls) < _LEAST_FALLS or any(size < -_MOST_RISE_BYTES for _, size in changes):
        return 0
    # There is one fall more than there are pauses between them. The largest is left out, since it may be a jump.
    sizes = sorted(size for _, size in falls)
    return sum(sizes[:-1]) / max(0.1, falls[-1][0] - falls[0][0])


def room_ahead_bytes(bytes_per_second: float) -> int:
    """What has to be free for a program that is growing this fast."""
    return int(min(_AMPLE_BYTES, max(_LEAST_FREE_BYTES, bytes_per_second * _HORIZON_SECONDS)))


def is_filling_up(series: Series, free_bytes: int, now: float) -> bool:
    if not (bytes_per_second := bytes_taken_per_second(series, now)):
        return False
    growth_bytes = max(left_since(series, now - LATELY_SECONDS)) - series[-1][1]
    if growth_bytes > CALM_RANGE_BYTES:
        return free_bytes < room_ahead_bytes(bytes_per_second)
    return growth_bytes > WAVER_BYTES and free_bytes < min(_LEAST_FREE_BYTES, bytes_per_second * _LAST_MOMENT_SECONDS)
