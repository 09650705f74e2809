"""What other programs have left of a card over time. It does not move when one of Ollama's models comes or goes.

Each point holds until the next. Growth, lulls and what has been given back are all read off this one series.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from gpu_scaler.core.memory.cards import Card
from vram_estimator.units import MIB

Series = Sequence[tuple[float, int]]

# A desktop strays up to about 400 MiB from where it was, and that means nothing.
WAVER_BYTES = 448 * MIB
# So two moments of a calm day can be this far apart.
CALM_RANGE_BYTES = 800 * MIB
LEAST_MOVE_BYTES = 16 * MIB
_MOST_POINTS, _EXACT_POINTS = 48, 20
# Growth is steady from three falls on. One jump, however large, says nothing of the next.
_LEAST_FALLS, _MOST_RISE_BYTES = 3, 64 * MIB
# They count if they are this recent, or if they keep a rhythm with pauses of up to that.
STEADY_SECONDS, _LONGEST_PAUSE_SECONDS = 4, 10
LATELY_SECONDS = 60
# A program that grows faster than this is still starting.
STARTING_BYTES_PER_SECOND = 32 * MIB
# Room that is made has to last this long, since Ollama may need 5 s between two unloads.
_HORIZON_SECONDS = 8
_LEAST_FREE_BYTES, _AMPLE_BYTES = 512 * MIB, 4096 * MIB


class Growth(NamedTuple):
    bytes_per_second: float = 0
    # What it takes at a time.
    step_bytes: float = 0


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


def growth_in(series: Series, now: float) -> Growth:
    """None to speak of unless the fall is steady."""
    changes = [(at, earlier - later) for (_, earlier), (at, later) in pairwise(series)]
    falls = [(at, size) for at, size in changes if size > 0]
    recent = [fall for fall in falls if fall[0] > now - STEADY_SECONDS]
    if len(falls := recent if len(recent) >= _LEAST_FALLS else falls[-_LEAST_FALLS:]) < _LEAST_FALLS:
        return Growth()
    first_at, last_at = falls[0][0], falls[-1][0]
    pause_seconds = (last_at - first_at) / (len(falls) - 1)
    keeps_its_rhythm = pause_seconds <= _LONGEST_PAUSE_SECONDS and now - last_at <= 1.5 * pause_seconds
    has_risen = any(size < -_MOST_RISE_BYTES for at, size in changes if at > min(first_at, now - STEADY_SECONDS))
    if has_risen or not (falls is recent or keeps_its_rhythm):
        return Growth()
    # There is one fall more than there are pauses between them. The largest is left out, since it may be a jump.
    sizes = sorted(size for _, size in falls)[:-1]
    return Growth(sum(sizes) / max(0.1, last_at - first_at), sum(sizes) / len(sizes))


def room_ahead_bytes(bytes_per_second: float) -> int:
    """What has to be free for a program that is growing this fast."""
    return int(min(_AMPLE_BYTES, max(_LEAST_FREE_BYTES, bytes_per_second * _HORIZON_SECONDS)))


def is_filling_up(series: Series, card: Card, now: float, leaving_seconds: float) -> bool:
    """Whether it would be too late after the program's next step, if making room takes this long."""
    if not (growth := growth_in(series, now)).bytes_per_second:
        return False
    grown_bytes = max(left_since(series, now - LATELY_SECONDS)) - series[-1][1]
    # What may yet be a desktop's wavering gets no more than a little room.
    most_bytes = _AMPLE_BYTES if grown_bytes > CALM_RANGE_BYTES else _LEAST_FREE_BYTES
    needed_bytes = min(most_bytes, growth.step_bytes + growth.bytes_per_second * leaving_seconds)
    # Where nothing fails, there is time to be sure.
    return grown_bytes > (CALM_RANGE_BYTES if card.spills else WAVER_BYTES) and card.free_bytes < needed_bytes


def has_spilled(is_full: bool, grown_bytes: int) -> bool:
    """For a card that is past its brim. What a desktop's wavering puts there costs less than a reload would."""
    return is_full or grown_bytes > CALM_RANGE_BYTES
