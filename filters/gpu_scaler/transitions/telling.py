"""Who hears of a placement: the log once, and each conversation once that it slows or that it has stopped slowing."""

from gpu_scaler.core.events import Explained
from gpu_scaler.core.outcome import Outcome
from gpu_scaler.core.records import Audience, Explanation, Loaded, Record
from gpu_scaler.core.state import Placement
from gpu_scaler.policy.slowness import explain_placement, slowness_of
from gpu_scaler.transitions.gathering import gather_facts
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.wanted_options import own_ceiling


def _is_owed_to_the_log(placement: Placement, slowness: str) -> bool:
    """A count went into the history when it was decided."""
    return placement.num_gpu is None and not placement.is_logged and (bool(slowness) or not placement.announced)


def _is_owed_to_the_user(placement: Placement, slowness: str, told: str | None) -> bool:
    return told is not None and (told != slowness or not placement.announced)


def needs_explaining(placement: Placement, ceiling: int | None, told: str | None) -> bool:
    slowness = slowness_of(placement, ceiling)
    is_owed = _is_owed_to_the_log(placement, slowness) or _is_owed_to_the_user(placement, slowness, told)
    return is_owed and placement.settled_at is not None


def explanation_of(view: ModelView, placement: Placement) -> Explanation:
    """It takes up to a few tenths of a second, so it runs in a thread, on a copy of the state."""
    return explain_placement(gather_facts(view, placement.options, placement, own_ceiling(view)), placement)


def on_explained(view: ModelView, event: Explained) -> Outcome:
    if not (placement := view.in_force(event.placement)):
        return Outcome()
    records: list[Record] = []
    if _is_owed_to_the_log(placement, event.explanation.slowness):
        placement.is_logged = True
        records.append(Loaded(placement, event.explanation, Audience.HISTORY))
    if _is_owed_to_the_user(placement, event.explanation.slowness, event.told):
        placement.announced = True
        records.append(Loaded(placement, event.explanation, Audience.USER))
    return Outcome(records=tuple(records), placement=placement)
