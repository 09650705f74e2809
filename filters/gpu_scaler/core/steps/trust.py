"""A wrong reading does more harm than none, so each load puts the sensor to the test of Ollama's own figure.

A sensor that shows far less in use than the models alone hold is set aside at once. One whose change during a load is
far off may have seen another program come or go, so that takes several loads in a row. It gets another chance later.
"""

from gpu_scaler.core.memory.series import CALM_RANGE_BYTES, growth_in
from gpu_scaler.core.state.ledger import Backoff, SensorTrial
from gpu_scaler.core.state.view import MachineView
from vram_estimator.units import MIB, format_size

# /api/ps can be 50% too high, and leaves out the driver's context. A smaller load is lost in a desktop's wavering.
_LEAST_SHARE, _MOST_SHARE, _LEAST_LOAD_BYTES = 0.4, 1.5, 512 * MIB
_MOST_DISAGREEMENTS, _SET_ASIDE_SECONDS = 3, 3600


def _listed_bytes(view: MachineView) -> int:
    return sum(row.vram_bytes for rows in view.observation.listings.values() for row in rows)


def begin_trial(view: MachineView, sizes_bytes: tuple[int, int], taken_bytes: int | None) -> None:
    """The load's size by /api/ps and by the estimate, and by the sensor if nothing else is known to have moved."""
    if not (reading := view.observation.reading) or min(sizes_bytes) < _LEAST_LOAD_BYTES:
        return
    least_bytes, most_bytes = int(min(sizes_bytes) * _LEAST_SHARE), int(max(sizes_bytes) * _MOST_SHARE)
    free_bytes = None
    is_growing = any(growth_in(view.ledger.series.get(card.id, ()), view.now).step_bytes for card in reading)
    if taken_bytes is not None and not is_growing:
        before_bytes = view.free_bytes + taken_bytes
        free_bytes = (before_bytes - most_bytes - CALM_RANGE_BYTES * len(reading), before_bytes - least_bytes)
    view.ledger.sensor.trial = SensorTrial(
        due_at=view.observation.at + view.observation.lag_seconds,
        listed_bytes=_listed_bytes(view),
        least_used_bytes=least_bytes,
        free_bytes=free_bytes,
    )


def judge_the_sensor(view: MachineView) -> None:
    record, seen = view.ledger.sensor, view.observation
    if not ((trial := record.trial) and seen.reading and seen.at >= trial.due_at):
        return
    record.trial = None
    # The reading of a card that spills stops at full.
    is_at_the_brim = any(card.spills and card.is_overflowing for card in seen.reading)
    if _listed_bytes(view) != trial.listed_bytes or is_at_the_brim or view.is_loading:
        return
    used_bytes = sum(card.total_bytes for card in seen.reading) - view.free_bytes
    if used_bytes < trial.least_used_bytes:
        record.disagreements = _MOST_DISAGREEMENTS
        record.words = (
            f"it showed {format_size(used_bytes)} in use while Ollama's models held {format_size(trial.listed_bytes)}"
        )
    elif not trial.free_bytes:
        return
    elif trial.free_bytes[0] <= view.free_bytes <= trial.free_bytes[1]:
        record.disagreements, record.set_aside = 0, Backoff()
    else:
        record.disagreements += 1
        record.words = f"it disagreed with Ollama on the size of {record.disagreements} loads in a row"
    if record.disagreements >= _MOST_DISAGREEMENTS:
        record.set_aside.strike(view.now, _SET_ASIDE_SECONDS)
