"""Loading pinned models, and keeping them last in Ollama's order of eviction. They never yield by themselves."""

from collections.abc import Sequence

from gpu_scaler.core.memory.cards import Memory
from gpu_scaler.core.memory.model import RunnerOptions, Sizing
from gpu_scaler.core.state.keep_alive import corrected_keep_alive, keep_alive_until, needs_renewal, pin_keep_alive
from gpu_scaler.core.state.ledger import Cause, HoldKind, Placement
from gpu_scaler.core.state.observation import Occupant
from gpu_scaler.core.state.view import MachineView, ModelView
from gpu_scaler.core.steps.admit import check_in
from gpu_scaler.core.steps.events import BringBackPins, Effect, Evict, Outcome, PinDue, PinLoaded, Preload, Returned
from gpu_scaler.core.steps.measure import note_usual_stay
from gpu_scaler.core.steps.records import Audience, NoLongerPinned, Noted, PinBlocked
from vram_estimator.units import GIB, MIB, format_size

# This takes whatever is loaded, and overrules a Modelfile's count.
_AS_LOADED = {"num_gpu": -1}
# A pin that returns into Ollama's reserve leaves this much of it for the models to compute in.
_WORKING_BYTES = 128 * MIB


def _options_in_force(view: ModelView) -> RunnerOptions:
    """Any others would reload the model."""
    resident, placement = view.resident, view.state.placement
    if placement and not resident:
        return placement.options
    if view.running:
        return view.running.load_options
    return {"num_ctx": resident.context} if resident and resident.context and not view.observation.model.embeds else {}


def _stay_for(view: ModelView, keep_alive: str | int) -> Preload:
    return Preload(_options_in_force(view) | _AS_LOADED, keep_alive)


def _clash_with_other_pins(name: str, sizing: Sizing, memory: Memory, neighbours: Sequence[Occupant]) -> str:
    """Why loading it would push another pin out. Empty if it would not."""
    names = ", ".join(other.model for other in neighbours if other.is_pinned)
    room = memory.after_freeing(sum(other.least_bytes for other in neighbours if not other.is_pinned)).room_bytes
    if not names or sizing.scheduler.spares_others(sizing.total_layers, room):
        return ""
    needs = format_size(sum(sizing.need_bytes(sizing.total_layers)))
    return (
        f"The pinned models do not fit together: {name} needs {needs} and a margin, "
        f"and {format_size(sum(room))} is free beside {names}. Unpin one"
    )


def _layers_in_what_is_left(sizing: Sizing, memory: Memory) -> int:
    """For a pin that may evict nothing. It may use Ollama's reserve."""
    percent = 100 - 100 * _WORKING_BYTES / max(card.total_bytes for card in memory.cards)
    plain = Sizing(sizing.pricing)
    return plain.most_safe(plain.most_under(memory, percent), memory, beside_pins=True)


def on_pin_due(view: ModelView, event: PinDue) -> Outcome:
    name, residents, pins = view.request.model, view.residents, view.valves.pins
    itself = next((model for model in view.models() if model.row is view.resident), None)
    if itself and event.spreads_out and not view.observation.asked_to_leave:
        return Outcome((Evict(itself),))
    if pin := view.resident:
        is_due = needs_renewal(pin, residents, pins, view.now)
        return Outcome((_stay_for(view, pin_keep_alive(pin, residents, pins, view.now)),) if is_due else ())
    options, neighbours = _options_in_force(view), view.neighbours()
    # A server that has been restarted has no model, and may have other settings.
    if view.server.one_model_evidence >= 1 and len(neighbours) != 1:
        view.server.one_model_evidence = 0
    if view.server.one_model_evidence >= 1:
        obstacle = f"Pinned model {name} cannot stay, since Ollama keeps only one model loaded"
        return Outcome(
            records=(PinBlocked(f"{obstacle}. Raise OLLAMA_MAX_LOADED_MODELS, or unpin it", Audience.DEVELOPER),)
        )
    sizing, memory = view.sizing(view.description.options | options), view.reading and Memory.of(view.reading)
    if not event.may_evict:
        options = options | {"num_gpu": _layers_in_what_is_left(sizing, memory) if sizing and memory else 0}
    elif sizing and memory and (clash := _clash_with_other_pins(name, sizing, memory, neighbours)):
        return Outcome(records=(PinBlocked(clash, Audience.DEVELOPER),))
    check_in(view)
    need_bytes = sum(sizing.need_bytes(options.get("num_gpu", -1))) if sizing else 0
    view.hold(HoldKind.LOAD, need_bytes, sum(view.left_bytes()))
    # With no keep-alive of ours at first, since Ollama's own may be longer.
    other_pins = frozenset(other.model for other in neighbours if other.is_pinned)
    return Outcome((Preload(options, then=PinLoaded(event.request, options, other_pins)),))


def on_pin_loaded(view: ModelView, event: PinLoaded) -> Outcome:
    pin, residents, pins = view.resident, view.residents, view.valves.pins
    effects: tuple[Effect, ...] = ()
    if pin:
        note_usual_stay(view, pin)
    if not pin or needs_renewal(pin, residents, pins, view.now):
        options = event.options | (_AS_LOADED if pin else {})
        effects = (Preload(options, pin_keep_alive(pin, residents, pins, view.now)),)
    if view.is_listed and event.other_pins - {row.name for row in residents}:
        obstacle = (
            f"The pinned models do not fit together: loading {event.request.model} pushed out one of "
            f"{', '.join(sorted(event.other_pins))}. Unpin one"
        )
        return Outcome(effects, (PinBlocked(obstacle, Audience.DEVELOPER),))
    return Outcome(effects)


def _note_a_pin_pushed_out(view: ModelView, placement: Placement) -> None:
    """On a card that is nearly full, an error of the estimate may be to blame, so it has to happen twice in a row."""
    if len(view.residents) > 1:
        view.server.one_model_evidence = 0
    elif placement.spared_pin_bytes is not None and not view.request.has_failed:
        spare_bytes = view.free_bytes - placement.spared_pin_bytes
        had_ample_room = spare_bytes > max(GIB, placement.reported_vram_bytes // 4)
        view.server.one_model_evidence += 1 if had_ample_room else 0.5


def pin_care_after_load(view: ModelView, placement: Placement) -> tuple[Effect, ...]:
    """Gives a model that has just loaded its place in the order of eviction, and brings back pins that made way."""
    observation, pins, profile = view.observation, view.valves.pins, view.description.profile
    effects: list[Effect] = []
    _note_a_pin_pushed_out(view, placement)
    if pins and (keep_alive := corrected_keep_alive(view.request.model, view.residents, pins, view.now)):
        effects.append(_stay_for(view, keep_alive))
    offloads_experts = observation.model.engine.offloads_experts and profile and profile.has_experts
    pins_made_way = offloads_experts and placement.num_gpu is None and placement.cause is not Cause.FAILURE
    are_all_there = all(observation.row_of(view.request.server, pin) for pin in pins)
    if pins and ((pins_made_way and observation.reading) or are_all_there or view.server.one_model_evidence >= 1):
        effects.append(BringBackPins())
    return tuple(effects)


def note_long_stays(view: MachineView) -> None:
    """So that a pin can be given Ollama's usual keep-alive again once it is no longer one."""
    for model in view.models() if view.valves.pins else ():
        stays = view.ledger.servers[model.tenant].long_stays
        if model.is_pinned and model.model not in stays and not view.valves.observe_only:
            stays.append(model.model)


def former_pins(view: MachineView) -> list[NoLongerPinned]:
    """It forgets those that have left."""
    for key, rows in view.observation.listings.items():
        if server := view.ledger.servers.get(key):
            server.long_stays = [name for name in server.long_stays if any(row.name == name for row in rows)]
    unpinned = (model for model in view.models() if not model.is_pinned)
    servers = view.ledger.servers
    return [NoLongerPinned(m.tenant, m.model) for m in unpinned if m.model in servers[m.tenant].long_stays]


def on_unpinned(view: ModelView) -> Outcome:
    view.server.long_stays = [name for name in view.server.long_stays if name != view.request.model]
    return Outcome((_stay_for(view, view.server.usual_keep_seconds),) if view.resident else ())


def on_returned(view: ModelView, event: Returned) -> Outcome:
    """A model that nobody has asked for yet stays no longer than it would have."""
    records = (Noted("GPU memory is free again: the model was loaded for the next message"),)
    if view.fellow_holds() or not view.resident:
        return Outcome(records=records)
    view.state.is_stay_shortened = event.until < view.resident.expires_at
    return Outcome((_stay_for(view, keep_alive_until(event.until, view.now)),), records)
