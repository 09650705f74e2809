"""What one step gives back, besides the change of state."""

from dataclasses import dataclass

from gpu_scaler.core.effects import Effect
from gpu_scaler.core.records import Record
from gpu_scaler.core.state import Placement


@dataclass(frozen=True)
class Outcome:
    effects: tuple[Effect, ...] = ()
    records: tuple[Record, ...] = ()
    # What the request is to be sent under, once the effects are done. None leaves that as it was.
    placement: Placement | None = None
