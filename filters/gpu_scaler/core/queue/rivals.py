"""What the line asks of the planner."""

from gpu_scaler.core.planner.choice import choose
from gpu_scaler.core.planner.costs import Costs
from gpu_scaler.core.planner.situation import Situation
from gpu_scaler.core.queue.line import Model, Pace
from gpu_scaler.core.state.holds import OF_A_REQUEST, holds_of
from gpu_scaler.core.state.ledger import Placement
from gpu_scaler.core.state.view import ModelView


def rivals_of(view: ModelView) -> set[Model]:
    """The models that would leave for this one if they were idle. It takes their requests out of the view's ledger."""
    for owner in holds_of(view.ledger, *OF_A_REQUEST):
        del view.ledger.holds[owner]
    best = choose(Situation(view, view.asked_options, None, view.ceiling)).best
    leaving = [*best.plan.leavers, *best.plan.displaced] if best else []
    leaving += view.neighbours() if view.server.one_model_evidence >= 1 else []
    return {(model.tenant, name) for model in leaving if model.row for name in model.row.names}


def pace_of(view: ModelView, placement: Placement) -> Pace:
    if not (sizing := view.sizing(placement.options)):
        return Pace(view.valves.parallel_slots)
    costs = Costs(view, sizing)
    reading_seconds = costs.reading_seconds(placement.layers, placement.num_gpu) / max(1, view.request.prompt_tokens)
    return Pace(sizing.pricing.settings.parallel, costs.load_seconds, reading_seconds)
