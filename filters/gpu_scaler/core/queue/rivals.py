"""What the line asks of the planner."""

from collections.abc import Collection

from gpu_scaler.core.planner.choice import choose
from gpu_scaler.core.planner.costs import Costs
from gpu_scaler.core.planner.situation import Situation
from gpu_scaler.core.queue.lanes import Model, Pace, Turn
from gpu_scaler.core.state.ledger import Placement
from gpu_scaler.core.state.view import ModelView


def _as_if_idle(view: ModelView, request_ids: Collection[str]) -> None:
    view.ledger.holds = {owner: hold for owner, hold in view.ledger.holds.items() if owner not in request_ids}


def rivals_of(view: ModelView, yielding: Collection[str]) -> set[Model]:
    """The models that have to leave for this one, if the requests that would make way for it are not counted."""
    _as_if_idle(view, yielding)
    best = choose(Situation(view, view.asked_options, None, view.ceiling)).best
    leaving = [*best.plan.leavers, *best.plan.displaced] if best else []
    leaving += view.neighbours() if view.server.one_model_evidence >= 1 else []
    return {(model.tenant, name) for model in leaving if model.row for name in model.row.names}


def seconds_saved_by_moving(view: ModelView, turn: Turn, seconds_so_far: float) -> float:
    """What a reply with few layers gains if it stops, and goes on as it would be placed now."""
    _as_if_idle(view, [each.id for each in turn.lane.turns])
    if not ((placement := view.running) and (sizing := view.sizing(placement.options))):
        return 0
    best = choose(Situation(view, placement.options, placement, view.ceiling)).best
    if (
        not (best and best.plan.sizing)
        or best.plan.layers <= placement.layers
        or best.plan.awaited
        or best.plan.chance < 1
    ):
        return 0
    now, then, plan = Costs(view, sizing), Costs(view, best.plan.sizing), best.plan
    tokens = max((turn.expected_lines or now.reply_tokens) - turn.lines, 0 if turn.expected_lines else turn.lines / 2)
    staying = tokens * now.token_seconds(placement.layers, placement.num_gpu)
    staying += 0 if turn.spoke_at else now.reading_seconds(placement.layers, placement.num_gpu) - seconds_so_far
    return (
        staying - then.move_seconds(plan.layers, plan.num_gpu) - tokens * then.token_seconds(plan.layers, plan.num_gpu)
    )


def pace_of(view: ModelView, placement: Placement) -> Pace:
    if not (sizing := view.sizing(placement.options)):
        return Pace(view.valves.parallel_slots)
    costs = Costs(view, sizing)
    reading_seconds = costs.reading_seconds(placement.layers, placement.num_gpu) / max(1, view.request.prompt_tokens)
    return Pace(sizing.pricing.settings.parallel, costs.load_seconds, reading_seconds)
