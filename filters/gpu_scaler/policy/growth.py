"""Whether another program is about to fill the card, by how the free memory has fallen in the last seconds."""

from collections.abc import Sequence
from itertools import pairwise

from gpu_scaler.policy.other_programs import CALM_RANGE_BYTES, WAVER_BYTES
from vram_estimator.units import MIB

# Free memory has to fall twice within this time. One jump, however large, says nothing of what comes next.
_STEADY_SECONDS = 3
_LEAST_FALL_BYTES = 4 * MIB
# A model leaves if the card would be full this soon, or sooner still for growth that may yet be a desktop's.
_HORIZON_SECONDS, _LAST_MOMENT_SECONDS = 8, 2
_LEAST_FREE_BYTES = 512 * MIB


def is_filling_up(free_lately: Sequence[tuple[float, int]]) -> bool:
    """`free_lately` has (time, bytes free), oldest first."""
    if not free_lately:
        return False
    now, free_bytes = free_lately[-1]
    recent = [sample for sample in free_lately if sample[0] >= now - _STEADY_SECONDS]
    changes = [(at, earlier - later) for (_, earlier), (at, later) in pairwise(recent)]
    falls = [(at, size) for at, size in changes if size >= _LEAST_FALL_BYTES]
    if len(falls) < 2 or any(size < -WAVER_BYTES // 8 for _, size in changes):
        return False
    # The first fall may have been a long time in coming.
    bytes_per_second = sum(size for _, size in falls[1:]) / max(0.1, falls[-1][0] - falls[0][0])
    growth_bytes = max(free for _, free in free_lately) - free_bytes
    if growth_bytes > CALM_RANGE_BYTES:
        return free_bytes < max(_LEAST_FREE_BYTES, bytes_per_second * _HORIZON_SECONDS)
    return growth_bytes > WAVER_BYTES and free_bytes < min(_LEAST_FREE_BYTES, bytes_per_second * _LAST_MOMENT_SECONDS)
