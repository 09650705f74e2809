"""A request is about to be sent: it waits, joins a load that is under way, or is decided on."""

from dataclasses import replace

from gpu_scaler.core.effects import Wait
from gpu_scaler.core.events import Requested
from gpu_scaler.core.model import RunnerOptions
from gpu_scaler.core.outcome import Outcome
from gpu_scaler.core.phase import Phase, is_same_load
from gpu_scaler.core.records import Decided
from gpu_scaler.core.state import Cause, Placement
from gpu_scaler.policy.decide import decide, unchanged
from gpu_scaler.policy.facts import Facts
from gpu_scaler.transitions.adoption import running_placement
from gpu_scaler.transitions.claims import claims_of_others, join_load
from gpu_scaler.transitions.gathering import gather_facts
from gpu_scaler.transitions.leases import check_in, hold_context
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.placing import carry_out
from gpu_scaler.transitions.steadiness import note_reading
from gpu_scaler.transitions.wanted_options import own_ceiling, wanted_options, with_context

_MAX_WAIT_SECONDS = 300
_LOAD_WAIT_SECONDS = 120
# The workers' clocks may differ, so a reading that seems to be old is not insisted on for long.
_NEWER_READING_SECONDS = 1


def on_requested(view: ModelView, event: Requested) -> Outcome:
    check_in(view)
    note_reading(view.server, view.observation.reading, view.now)
    phase, last, waited_seconds = view.phase, view.state.placement, abs(view.now - event.since)
    if _must_wait_to_look(view, phase, waited_seconds):
        return Outcome((Wait(then=event),))

    loading = running = None
    if phase in (Phase.PREPARING, Phase.LOADING):
        loading = last
    elif last and (kept := _kept_through_a_missed_answer(view, last)):
        return Outcome(placement=kept)
    elif phase is Phase.SERVING and view.resident:
        running = view.state.placement = running_placement(view, view.resident)

    options, ceiling = wanted_options(view, loading or running)
    options = with_context(view, options, loading or running, ceiling)
    if loading and _serves(view, loading, options, ceiling):
        hold_context(view, loading)
        join_load(view)
        return Outcome(placement=loading)
    facts = gather_facts(view, options, running, ceiling)
    if _must_wait_for_a_load(view, facts, loading, waited_seconds):
        return Outcome((Wait(then=event),))
    return _decided(view, event, facts, options)


def _decided(view: ModelView, event: Requested, facts: Facts, options: RunnerOptions) -> Outcome:
    decision = decide(facts)
    if not view.valves.observe_only:
        return carry_out(view, event, facts, options, decision)
    # The state follows what really happens, which is that the request goes through as it came.
    outcome = carry_out(view, event, facts, options, unchanged(facts))
    return replace(outcome, records=(Decided(decision, facts.total_layers, only_observed=True),))


def _serves(view: ModelView, placement: Placement, options: RunnerOptions, ceiling: int | None) -> bool:
    return view.reuses(placement, options) and (ceiling is None or ceiling >= placement.layers)


def _must_wait_to_look(view: ModelView, phase: Phase, waited_seconds: float) -> bool:
    if phase is Phase.PREPARING and waited_seconds < _MAX_WAIT_SECONDS:
        return True
    last = view.state.placement
    looked_before_the_load_ended = last is not None and (last.settled_at or 0) > view.observation.at
    return looked_before_the_load_ended and waited_seconds < _NEWER_READING_SECONDS


def _must_wait_for_a_load(view: ModelView, facts: Facts, loading: Placement | None, waited_seconds: float) -> bool:
    """Ollama loads one model at a time, so waiting costs nothing, and the other load can then be seen as it is."""
    if loading and waited_seconds < _MAX_WAIT_SECONDS and view.now - loading.made_at < _LOAD_WAIT_SECONDS:
        return True
    another_model_loads = view.observation.listed and any(claim.model for claim in claims_of_others(view))
    return another_model_loads and not facts.loaded and waited_seconds < _LOAD_WAIT_SECONDS


def _kept_through_a_missed_answer(view: ModelView, last: Placement) -> Placement | None:
    """/api/ps or /api/show did not answer this time, which is no reason to throw a placement away."""
    listed, has_header = view.observation.listed, view.description.profile is not None
    header_is_missed = not has_header and last.is_sized and is_same_load(last, view.resident)
    if last.broken or (listed and not header_is_missed) or not _would_serve_unseen(view, last):
        return None
    ceiling = own_ceiling(view)
    count_is_needed = last.cause is Cause.USER or (ceiling is not None and ceiling < last.total_layers)
    # With no num_gpu, Ollama uses what is loaded, or else fits the model safely.
    return last if listed or count_is_needed else last.model_copy(update={"num_gpu": None})


def _would_serve_unseen(view: ModelView, last: Placement) -> bool:
    options, ceiling = wanted_options(view, last)
    if not view.description.profile:
        # The Modelfile's options are not known either.
        options = last.options | options
    if view.valves.grow_context and "num_ctx" in last.options and view.request.rung <= last.context:
        options = {"num_ctx": last.options["num_ctx"]} | options
    return _serves(view, last, options, ceiling)
