"""The planner: list the plans, strike out those that break a constraint, price the rest, and take the cheapest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from gpu_scaler.core.planner.candidates import candidates, unchanged
from gpu_scaler.core.planner.constraints import FOR_A_WAIT, LEAST_SHARE, LIMITS, RESTRAINTS, Constraint
from gpu_scaler.core.planner.contexts import asks_for_ever_more, context_to_grow_to, options_to_try
from gpu_scaler.core.planner.price import seconds_of
from gpu_scaler.core.planner.situation import Plan, Situation, Way


class Weighed(NamedTuple):
    plan: Plan
    # What strikes it out, if anything does.
    objection: Constraint | None
    seconds: float


@dataclass(frozen=True)
class Choice:
    situation: Situation
    # The first is the plan that changes nothing.
    weighed: list[Weighed]

    @property
    def unchanged(self) -> Weighed:
        return self.weighed[0]

    @cached_property
    def ranking(self) -> list[Weighed]:
        """The cheapest first, whether or not it is struck out. A tie goes to the plan that was listed first."""
        return sorted(self.weighed, key=lambda each: round(each.seconds, 3))

    @property
    def best(self) -> Weighed | None:
        """None if every plan is struck out."""
        return next((each for each in self.ranking if not each.objection), None)


def _objection(situation: Situation, constraints: Sequence[Constraint], plan: Plan) -> Constraint | None:
    return next((each for each in constraints if not each.is_met(situation, plan)), None)


def _is_possible(situation: Situation, plan: Plan) -> bool:
    """A plan below the least share is listed all the same, since the refusal says how many layers do fit."""
    return _objection(situation, LIMITS, plan) in (None, LEAST_SHARE)


def _weighed(situation: Situation, plan: Plan) -> Weighed:
    constraints = FOR_A_WAIT if plan.awaited else LIMITS if situation.must_change else (*LIMITS, *RESTRAINTS)
    return Weighed(plan, _objection(situation, constraints, plan), seconds_of(situation, plan))


def _is_simply_too_large(situation: Situation, plan: Plan) -> bool:
    """It lies alone on a quiet card, with no other context to try, so the restraints would strike out every plan."""
    sizing, memory = plan.sizing, plan.memory
    if not (
        plan.way is Way.KEEP
        and plan.layers < situation.allowed_layers
        and situation.has_a_reading
        and sizing
        and memory
    ):
        return False
    has_a_choice = situation.neighbours or situation.awaited or len(list(options_to_try(situation))) > 1
    return situation.is_quiet and not has_a_choice and not situation.is_far_more(sizing.own_fit(memory), plan.layers)


def _cannot_be_bettered(situation: Situation, plan: Plan) -> bool:
    """Most requests end here, and cost no search."""
    should_spare_others = situation.is_small_job or situation.is_behind_a_person
    takes_from_others = (plan.displaced and should_spare_others) or plan.spilled_bytes()
    is_whole = plan.layers >= situation.allowed_layers
    if plan.sizing and context_to_grow_to(situation) > plan.sizing.context:
        return False
    return (
        bool(situation.setback)
        or _is_simply_too_large(situation, plan)
        or (is_whole and not takes_from_others and not asks_for_ever_more(situation))
    )


def choose(situation: Situation) -> Choice:
    situation.unchanged = unchanged(situation)
    objection = _objection(situation, LIMITS, situation.unchanged)
    situation.must_change = objection is not None
    is_settled = not objection and _cannot_be_bettered(situation, situation.unchanged)
    # Nobody reads the price of a model that simply stays.
    stays = is_settled and situation.unchanged.way is Way.KEEP
    weighed = [Weighed(situation.unchanged, objection, 0 if stays else seconds_of(situation, situation.unchanged))]
    if not is_settled:
        weighed += [_weighed(situation, plan) for plan in candidates(situation, partial(_is_possible, situation))]
    if situation.is_in_ram_anyway and all(each.objection for each in weighed):
        # Neither an unload nor a shorter context helps, and there is no CPU to retreat to.
        situation.must_change, weighed[0] = False, weighed[0]._replace(objection=None)
    return Choice(situation, weighed)
