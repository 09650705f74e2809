"""Where a model's layers go: a rule proposes, a raise is stabilised, and the least share is applied.

These rules hold together. `_propose` shows the order in which they are tried. Rules 1 to 3 need a sensor.

1. A model that has to be loaded anyway is left to Ollama, unless first_load.py finds cause to step in. Then it gets a
   count only if Ollama's own fit would pass a limit, or if more layers are known to fit.
2. A loaded model is not under pressure up to the memory limit. Within the tolerance above it, it is under pressure
   once other programs have left too little to compute in, or once the card begins to spill on Windows.
3. Under pressure, whatever is idle leaves first. Then the model goes, in one reload, to the most layers that fit
   under the limit, and down by at least one step. Where Ollama's own fit beats any count, it gets that instead.
4. A raise needs a gain that repays it, the whole wait, and a chat that has the model to itself or has waited four
   cool-downs for that. With a sensor, the gain must be seen to last through the wait. A model so far down that the
   request would be refused needs no wait.
5. A user's num_gpu is a ceiling. Ollama's own fit may pass it only where /api/show or /api/ps does not answer.
   With a sensor, the lessons of all active conversations are ceilings too, except on a retry.
6. Memory under a hold counts as taken for every count. Another load's moves no loaded model, and a program's does. A
   small job takes only what a larger model in use has left. Such a placement names the hold that it gives way to,
   and is replaced with no wait once that has ended. Before a chat loses layers, other tenants that are idle let go.
7. Without a sensor, the only counts sent unprobed are 0, the user's own, and the one that is in force.
8. A model that Ollama fitted by itself is not raised until other programs have given memory back, unless it is far
   below what fits or the admin seeks more layers. moves.py says what stands in for that with no reading.
9. Fewer layers than the admin's least share mean a refusal. On a retry, only a step down by the filter is refused.
10. A model that was lifted above the limit for lack of RAM stays there under pressure and lessons.

spill.py adds the rules for Windows. resize.py then tries other contexts, and waiting.py a wait. recover.py has
the rules for retries.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.planner.facts import Facts, Room
from gpu_scaler.core.planner.first_load import fresh_load
from gpu_scaler.core.planner.moves import (
    FREE_AGAIN,
    is_under_pressure,
    move_or_keep,
    stabilise,
    step_down,
    without_a_reading,
)
from gpu_scaler.core.planner.spill import OVERFILLED, after_a_slow_reply, or_expert_offload, with_a_true_reading
from gpu_scaler.core.state.ledger import Cause
from gpu_scaler.core.steps.preempt import hold_reason, why_and_until_when
from gpu_scaler.core.steps.records import Action, Decision
from vram_estimator.speed import usual_load_seconds

_BESIDE_A_LARGER_MODEL = "Leaving the GPU to a model that is in use"


def decide(facts: Facts) -> Decision:
    proposal = with_a_true_reading(facts, stabilise(facts, or_expert_offload(facts, _propose(facts))))
    is_final = proposal.occupant or makes_do_on_purpose(facts, proposal)
    return proposal if is_final else held_to_least_share(facts, proposal)


def makes_do_on_purpose(facts: Facts, decision: Decision) -> bool:
    return bool(decision.made_under) and facts.is_small_job


def held_to_least_share(facts: Facts, proposal: Decision) -> Decision:
    if not facts.are_too_few(proposal.layers):
        return proposal
    advice = "Try again later, or choose a smaller model."
    if facts.waiting_programs:
        why, when = why_and_until_when(facts.waiting_programs, facts.now)
        advice = f"{why}. Try again {when}."
    reason = (
        f"The GPU is busy: only {proposal.layers} of this model's {facts.total_layers} layers fit on it, and the "
        f"admin asks for at least {facts.valves.min_gpu_percent:g}%. {advice}"
    )
    return replace(proposal, action=Action.REFUSE, num_gpu=None, reason=reason)


def _propose(facts: Facts) -> Decision:
    proposal = _outside_a_hold(facts) or _beside_a_larger_model(facts) or _after_other_tenants(facts)
    if proposal := proposal or after_a_slow_reply(facts) or _after_making_do(facts):
        return proposal
    user_changed_count = _has_user_changed_count(facts)
    if not facts.room:
        return without_a_reading(facts, user_changed_count)
    if facts.overfilled:
        return step_down(facts, facts.room, facts.overfilled, OVERFILLED)
    if not facts.loaded or user_changed_count:
        return fresh_load(facts, facts.room)
    return move_or_keep(facts, facts.room, facts.loaded)


def _has_user_changed_count(facts: Facts) -> bool:
    loaded = facts.loaded
    if not loaded or facts.ceiling is None:
        return False
    was_raised = loaded.cause is Cause.USER and facts.allowed_layers > (loaded.num_gpu or 0)
    was_never_weighed = loaded.cause is Cause.OLLAMA and not loaded.reason and facts.allowed_layers > loaded.layers
    fits_now = was_never_weighed and facts.room is not None and facts.room.tolerates(facts.allowed_layers)
    return was_raised or fits_now or facts.allowed_layers < loaded.layers


def _outside_a_hold(facts: Facts) -> Decision | None:
    if not facts.waiting_programs:
        return None
    why, room, loaded = hold_reason(facts.waiting_for), facts.room, facts.loaded
    if loaded and not (loaded.layers and facts.view.free_bytes < facts.unmet_hold_bytes):
        return None if room else facts.keep(why)
    if room and room.best_count >= facts.allowed_layers:
        return None
    would_gain_room = room and facts.unmet_hold_bytes < sum(card.total_bytes for card in room.memory.cards)
    if would_gain_room and not facts.is_small_job and (proposal := facts.eviction(facts.view.other_models(), why)):
        return proposal
    # With no reading, even a probe would take the memory for a while.
    proposal = facts.count(room, room.best_count, Cause.PRESSURE, why) if room else facts.probe(0, Cause.PRESSURE, why)
    return replace(proposal, made_under=next(iter(facts.waiting_programs)))


def _beside_a_larger_model(facts: Facts) -> Decision | None:
    """Running a title or an embedding on the CPU costs less than loading a large model again."""
    if facts.loaded or not facts.is_small_job:
        return None
    need_bytes = sum(facts.sizing.need_bytes(facts.total_layers)) if facts.sizing else 0
    in_use = filter(facts.view.is_in_use, facts.neighbours)
    larger = [each.row for each in in_use if each.row and max(each.most_bytes, each.row.size_bytes) > need_bytes]
    if larger and facts.room:
        proposal = _in_what_is_left(facts, facts.room, larger)
    elif _is_known_not_to_fit(facts, larger):
        proposal = facts.probe(0, Cause.PRESSURE, _BESIDE_A_LARGER_MODEL)
    else:
        return None
    return replace(proposal, made_under=facts.view.request.id)


def _in_what_is_left(facts: Facts, room: Room, larger: Sequence[Resident]) -> Decision:
    """The room that it takes may cost a larger model a load, so part of it goes on the GPU only to save more."""
    if room.own_fit and room.allows_own_fit and not room.own_fit_evicts:
        proposal = facts.own_fit(room, Cause.OLLAMA)
    else:
        room = replace(room, spares_others=True)
        proposal = facts.count(room, room.best_count, Cause.PRESSURE, _BESIDE_A_LARGER_MODEL)
    saved_seconds = facts.costs.answer_seconds(0, 0) - facts.costs.answer_seconds(proposal.layers, proposal.num_gpu)
    load_seconds = usual_load_seconds(max(row.size_bytes for row in larger))
    if proposal.layers == facts.allowed_layers or saved_seconds > load_seconds:
        return proposal
    return facts.count(room, 0, Cause.PRESSURE, _BESIDE_A_LARGER_MODEL)


def _is_known_not_to_fit(facts: Facts, larger: Sequence[Resident]) -> bool:
    """A model may be on the CPU because its user wants it there, which says nothing of the card."""
    if not (on_the_gpu := [row for row in larger if row.vram_bytes]):
        return False
    if facts.state.displaces or any(row.vram_bytes < row.size_bytes for row in on_the_gpu):
        return True
    if not (room := facts.assumed_room):
        return False
    free_bytes = max(0, sum(room.memory.room_bytes) - facts.neighbour_bytes)
    return not room.sizing.scheduler.spares_others(facts.total_layers, [free_bytes])


def would_use_more_memory(facts: Facts) -> bool:
    """Whether a chat is about to lose layers that another tenant's memory might save. An unseen load may be."""
    if not (facts.valves.share_gpu and facts.allowed_layers) or facts.is_small_job or facts.waiting_programs:
        return False
    room, whole = facts.surveyed_room, facts.allowed_layers
    if facts.room and facts.room.cap < whole:
        return True
    if facts.loaded:
        return facts.loaded.layers < whole or is_under_pressure(facts)
    if room and room.makes_ollama_evict(whole):
        room = room.after_freeing(facts.evictable_bytes)
    return not room or room.own_fit < whole or not room.tolerates(whole)


def _after_other_tenants(facts: Facts) -> Decision | None:
    """Ollama cannot evict these by itself. What most of them hold is known only once they have let go."""
    view, room = facts.view, facts.surveyed_room
    others = [*(model for model in view.other_models() if model not in facts.neighbours), *view.other_tenants()]
    if not (room or facts.loaded):
        others = [other for other in others if view.tenant_state(other.key).was_squeezed]
    if not (others and would_use_more_memory(facts)):
        return None
    if room and all(other.row for other in others) and not is_under_pressure(facts):
        alone = room.after_freeing(sum(other.least_bytes for other in others) + facts.evictable_bytes)
        layers = facts.loaded.layers if facts.loaded else room.usual_fit
        if not facts.is_worthwhile(layers, min(alone.usual_fit, facts.allowed_layers)):
            return None
    return facts.eviction(others, "Making room on the GPU")


def _after_making_do(facts: Facts) -> Decision | None:
    """The cause was known and is known to be over, so there is nothing to wait for."""
    loaded = facts.loaded
    if not (loaded and loaded.made_under) or facts.waiting_programs or loaded.layers >= facts.allowed_layers:
        return None
    if facts.is_small_job:
        return None if facts.room else facts.keep(_BESIDE_A_LARGER_MODEL)
    if loaded.made_under in facts.view.ledger.holds:
        return None
    if not facts.room:
        return facts.probe(facts.allowed_layers, Cause.OLLAMA, FREE_AGAIN)
    proposal = fresh_load(facts, facts.room)
    if proposal.occupant:
        return proposal
    cause = Cause.OLLAMA if proposal.cause is Cause.RAISE else proposal.cause
    return replace(proposal, cause=cause, reason=FREE_AGAIN) if proposal.layers > loaded.layers else None
