"""Loading pinned models, and keeping them last in Ollama's order of eviction."""

from dataclasses import replace

from gpu_scaler.core.cards import Memory
from gpu_scaler.core.effects import BringBackPins, Effect, Evict, Preload
from gpu_scaler.core.events import PinDue, PinLoaded
from gpu_scaler.core.model import RunnerOptions
from gpu_scaler.core.outcome import Outcome
from gpu_scaler.core.phase import is_same_load
from gpu_scaler.core.records import PinBlocked
from gpu_scaler.core.state import Cause, Placement
from gpu_scaler.policy.keep_alive import corrected_keep_alive, needs_renewal, pin_keep_alive
from gpu_scaler.policy.pins import clash_with_other_pins, layers_in_what_is_left
from gpu_scaler.transitions.claims import claim_load
from gpu_scaler.transitions.leases import check_in
from gpu_scaler.transitions.model_view import ModelView

# This takes whatever is loaded, and overrules a Modelfile's count.
_AS_LOADED = {"num_gpu": -1}


def _options_in_force(view: ModelView) -> RunnerOptions:
    """Any others would reload the model."""
    resident, placement = view.resident, view.state.placement
    if placement and not resident:
        return placement.options
    if placement and is_same_load(placement, resident):
        return placement.load_options
    return {"num_ctx": resident.context} if resident and resident.context and not view.observation.model.embeds else {}


def on_pin_due(view: ModelView, event: PinDue) -> Outcome:
    if event.spreads_out:
        return Outcome((Evict(event.request.model, then=replace(event, spreads_out=False)),))
    options, neighbours = _options_in_force(view), view.neighbours()
    loaded = PinLoaded(event.request, options, frozenset(other.name for other in neighbours if other.pinned))
    if view.resident:
        return on_pin_loaded(view, loaded)
    sizing, reading = view.sizing(view.description.options | options), view.reading
    if not event.may_evict:
        layers = layers_in_what_is_left(sizing, Memory.of(reading)) if sizing and reading else 0
        options = options | {"num_gpu": layers}
    elif (
        sizing
        and reading
        and (clash := clash_with_other_pins(view.request.model, sizing, Memory.of(reading), neighbours))
    ):
        return Outcome(records=(PinBlocked(clash),))
    check_in(view)
    claim_load(view, sum(sizing.need_bytes(options.get("num_gpu", -1))) if sizing else 0)
    # With no keep-alive of ours at first, since Ollama's own may be longer.
    return Outcome((Preload(options, embeds=view.observation.model.embeds, then=replace(loaded, options=options)),))


def on_pin_loaded(view: ModelView, event: PinLoaded) -> Outcome:
    pin, residents, pins = view.resident, view.observation.residents, view.valves.pins
    effects: tuple[Effect, ...] = ()
    if not pin or needs_renewal(pin, residents, pins, view.now):
        options = event.options | (_AS_LOADED if pin else {})
        effects = (Preload(options, pin_keep_alive(pin, residents, pins, view.now), view.observation.model.embeds),)
    if view.observation.listed and event.other_pins - {row.name for row in residents}:
        obstacle = (
            f"The pinned models do not fit together: loading {event.request.model} pushed out one of "
            f"{', '.join(sorted(event.other_pins))}. Unpin one"
        )
        return Outcome(effects, (PinBlocked(obstacle),))
    return Outcome(effects)


def pin_care_after_load(view: ModelView, placement: Placement) -> list[Effect]:
    """Gives a model that has just loaded its place in the order of eviction, and brings back pins that made way."""
    observation, pins, profile = view.observation, view.valves.pins, view.description.profile
    effects: list[Effect] = []
    if not pins:
        return effects
    if keep_alive := corrected_keep_alive(view.request.model, observation.residents, pins, view.now):
        effects.append(Preload(placement.load_options | _AS_LOADED, keep_alive))
    offloads_experts = observation.model.engine.offloads_experts and profile and profile.has_experts
    pins_made_way = offloads_experts and placement.num_gpu is None and placement.cause is not Cause.FAILURE
    if (pins_made_way and observation.reading) or all(map(observation.row_of, pins)):
        effects.append(BringBackPins())
    return effects
