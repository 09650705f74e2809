"""Whether another program is about to fill the card, by how the free memory has fallen in the last seconds."""

from collections.abc import Sequence
from itertools import pairwise

from gpu_scaler.policy.other_programs import CALM_RANGE_BYTES, WAVER_BYTES
from vram_estimator.units import MIB

# Free memory has to fall this often within this time. One jump, however large, says nothing of what comes next.
_LEAST_FALLS, STEADY_SECONDS = 3, 4
_LEAST_FALL_BYTES, _MOST_RISE_BYTES = 4 * MIB, 64 * MIB
# A model leaves if the card would be full this soon, or sooner still for growth that may yet be a desktop's.
_HORIZON_SECONDS, _LAST_MOMENT_SECONDS = 8, 2
_LEAST_FREE_BYTES, _AMPLE_BYTES = 512 * MIB, 4096 * MIB


def bytes_taken_per_second(free_lately: Sequence[tuple[float, int]]) -> float:
    """0 unless the fall is steady. `free_lately` has (time, bytes free), oldest first."""
    recent = [sample for sample in free_lately if sample[0] >= free_lately[-1][0] - STEADY_SECONDS]
    changes = [(at, earlier - later) for (_, earlier), (at, later) in pairwise(recent)]
    falls = [(at, size) for at, size in changes if size >= _LEAST_FALL_BYTES]
    if len(falls) < _LEAST_FALLS or any(size < -_MOST_RISE_BYTES for _, size in changes):
        return 0
    # There is one fall more than there are pauses between them. The largest is left out, since it may be a jump.
    sizes = sorted(size for _, size in falls)
    return sum(sizes[:-1]) / max(0.1, falls[-1][0] - falls[0][0])


def room_ahead_bytes(bytes_per_second: float) -> int:
    """What has to be free for a program that is growing this fast."""
    return int(min(_AMPLE_BYTES, max(_LEAST_FREE_BYTES, bytes_per_second * _HORIZON_SECONDS)))


def is_filling_up(free_lately: Sequence[tuple[float, int]]) -> bool:
    if not (bytes_per_second := bytes_taken_per_second(free_lately)):
        return False
    free_bytes = free_lately[-1][1]
    growth_bytes = max(free for _, free in free_lately) - free_bytes
    if growth_bytes > CALM_RANGE_BYTES:
        return free_bytes < room_ahead_bytes(bytes_per_second)
    return growth_bytes > WAVER_BYTES and free_bytes < min(_LEAST_FREE_BYTES, bytes_per_second * _LAST_MOMENT_SECONDS)
