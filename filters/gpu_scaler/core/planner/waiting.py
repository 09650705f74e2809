"""Waiting for an image to be drawn, or for a program to stop growing, where that is quicker than making do beside it.

If the end cannot be foreseen, a request waits for as long as making do would cost it. So it never loses more than that.
"""

from dataclasses import replace
from typing import NamedTuple

from gpu_scaler.core.planner.facts import Facts
from gpu_scaler.core.state.holds import holds_of
from gpu_scaler.core.state.ledger import HoldKind
from gpu_scaler.core.steps.events import Outcome, Requested, Wait
from gpu_scaler.core.steps.records import Action, Audience, Decision, Noted

# Clients give up on a request that stays silent for much longer.
_LONGEST_WAIT_SECONDS = 60


class _Awaited(NamedTuple):
    line: str
    # 0 if that is not known, or it is overdue.
    seconds_left: float
    # What the model can be expected to get afterwards.
    layers: int


def _awaited(facts: Facts) -> _Awaited | None:
    """An order has no end that is near, and a router keeps the model that it is loading."""
    view, room, whole = facts.view, facts.room, facts.allowed_layers
    if any(hold.kind is HoldKind.ORDER for hold in facts.waiting_programs.values()):
        return None
    jobs = [hold for hold in holds_of(view.ledger, HoldKind.JOB).values() if not hold.model]
    generators = (tenant for tenant in view.other_tenants() if not (tenant.model or view.is_stubborn(tenant)))
    if jobs or any(generator.is_busy for generator in generators):
        ends_at = max((hold.since + view.tenant_state(f"{hold.place} ").job_seconds for hold in jobs), default=0)
        layers = room.sizing.own_fit(room.memory.emptied()) if room else facts.state.most_layers or whole
        return _Awaited("The reply waits for an image to be drawn", max(0, ends_at - view.now), min(whole, layers))
    if room and facts.waiting_programs and (growing := holds_of(view.ledger, HoldKind.GROWTH)):
        seconds_left = max(hold.until for hold in growing.values()) - view.now
        return _Awaited("The reply waits for another program to start", seconds_left, min(whole, room.usual_fit))
    return None


def wait_for_a_hold(facts: Facts, decision: Decision, event: Requested) -> Outcome | None:
    is_slowed = decision.layers < facts.allowed_layers and not decision.occupant
    may_wait = facts.valves.share_gpu and facts.sizing and facts.is_for_a_chat and not facts.is_small_job
    if not (is_slowed and may_wait and (awaited := _awaited(facts))) or awaited.layers <= decision.layers:
        return None
    view, costs, now, later = facts.view, facts.costs, (decision.layers, decision.num_gpu), (awaited.layers, None)
    saved_seconds = costs.reply_seconds(*now) - costs.reply_seconds(*later)
    if decision.action is not Action.KEEP:
        # The load that makes do would be followed by another.
        saved_seconds += costs.move_seconds(*now)
    if view.now - event.since + awaited.seconds_left >= min(_LONGEST_WAIT_SECONDS, saved_seconds):
        return None
    # Its model may have to leave for the very job that it is waiting for.
    view.ledger.holds.pop(view.request.id, None)
    line = Noted(f"{awaited.line}, since it would be slow meanwhile", Audience.USER)
    return Outcome((Wait(replace(event, is_explained=True)),), () if event.is_explained else (line,))
