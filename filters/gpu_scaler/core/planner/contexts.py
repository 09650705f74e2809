"""Which contexts a request may get. service/uncut.py sees to it that nothing is cut for the choice.

What is loaded serves a request that asks for less, if the model is whole. A request that can be continued may get less
than it asks for, though not less than any active chat is using. Where nobody has set a context, a request that outgrows
Ollama's default gets a longer one. With the grow_context valve, the filter climbs a ladder of contexts instead.
"""

from collections.abc import Iterator

from gpu_scaler.core.memory.context import REPLY_TOKENS, choose_context, ladder, next_rung
from gpu_scaler.core.memory.model import RunnerOptions
from gpu_scaler.core.planner.constraints import is_at_ease
from gpu_scaler.core.planner.situation import Situation
from gpu_scaler.core.state.ledger import Placement
from gpu_scaler.core.state.observation import Leeway, Role
from gpu_scaler.core.state.view import ModelView

_CONTEXT_STEP = 1024


def wanted_options(view: ModelView, current: Placement | None) -> tuple[RunnerOptions, int | None]:
    """With the Modelfile's, which differ between names that share a model. A background task borrows those in force."""
    request, modelfile = view.request, view.description.options
    if current and request.role is Role.TRAILING_TASK:
        return modelfile | current.options, current.ceiling
    if current and request.role is Role.LONE_TASK and request.options.get("num_ctx", 0) <= current.context:
        return modelfile | current.options, request.ceiling
    return view.asked_options, view.ceiling


def _leeway(view: ModelView) -> Leeway:
    request, model = view.request, view.observation.model
    if request.rung or model.embeds or not view.description.profile:
        return Leeway.NONE
    if request.leeway is Leeway.ANY and model.can_refuse_to_cut and not (request.has_tools and model.goes_on_raw):
        return Leeway.ANY
    return Leeway.LONGER if request.leeway is not Leeway.NONE and view.is_asked_context_known else Leeway.NONE


def _has_leeway(view: ModelView) -> bool:
    return view.may_grow or _leeway(view) is not Leeway.NONE


def is_shortened(view: ModelView, placement: Placement) -> bool:
    """Whether Ollama might cut what it would have kept under the context that was asked for."""
    may_be_shorter = placement.context < view.asked_context or not view.is_asked_context_known
    return _leeway(view) is Leeway.ANY and "num_ctx" in placement.options and may_be_shorter


def _needed_context(view: ModelView) -> int:
    asked = view.asked_context
    return min(asked, view.request.prompt_tokens + REPLY_TOKENS) if _leeway(view) is Leeway.ANY else asked


def _context_in_use(view: ModelView) -> int:
    has_lapsed = view.now - view.state.context_used_at > view.valves.conversation_idle_seconds
    return 0 if has_lapsed else view.state.context_in_use


def note_context_in_use(view: ModelView) -> None:
    if view.request.role is Role.CHAT and (needed := _needed_context(view)) >= _context_in_use(view):
        view.state.context_in_use, view.state.context_used_at = needed, view.now


def _with(view: ModelView, options: RunnerOptions, context: int) -> RunnerOptions:
    """The context that was asked for is spelled as it was, since a default is Ollama's to choose."""
    others = {name: value for name, value in options.items() if name != "num_ctx"}
    if context != view.asked_context:
        return others | {"num_ctx": context}
    return others | {name: value for name, value in view.asked_options.items() if name == "num_ctx"}


def starting_options(
    view: ModelView, options: RunnerOptions, current: Placement | None, ceiling: int | None
) -> RunnerOptions:
    """Those of the placement in force if its context will do, and otherwise those that were asked for."""
    if view.request.rung:
        return _on_the_ladder(view, options, current, ceiling)
    if not current or not _has_leeway(view):
        return options
    # Ollama's default may well be longer.
    if not (view.is_asked_context_known or current.is_grown) and current.context < view.request.needed_context:
        return options
    if current.context < _needed_context(view):
        return _with(view, options, view.asked_context)
    if view.reuses(current, options):
        return options
    as_loaded = options | {"num_ctx": view.context_of(current.options)}
    is_whole = current.layers >= min(current.total_layers, current.total_layers if ceiling is None else ceiling)
    # No request can take back a context that its Modelfile sets.
    can_be_sent = "num_ctx" in current.options or "num_ctx" not in view.description.options
    has_grown_well = view.may_grow and current.is_grown and not view.has_cost_layers(current.context)
    will_do = view.reuses(current, as_loaded) and (is_whole or has_grown_well or current.context <= view.asked_context)
    return as_loaded if will_do and can_be_sent else options


def asks_for_ever_more(situation: Situation) -> bool:
    """Whether the client has outgrown a context that it asked for, as one does that sets it anew for each request."""
    view, running, sizing = situation.view, situation.running, situation.sizing
    if not (running and sizing and situation.has_a_reading) or situation.loaded or _leeway(view) is Leeway.NONE:
        return False
    asked = view.asked_context
    return running.context < asked < next_rung(asked - 1, sizing.pricing.profile.trained_context)


def context_to_grow_to(situation: Situation) -> int:
    """0 unless the request calls for more than Ollama's default. A guess at its length is no reason for a reload."""
    view, request = situation.view, situation.view.request
    if not view.may_grow or situation.is_background_work or situation.setback:
        return 0
    is_loaded_anyway = not situation.kept or situation.must_change
    guessed_tokens = request.prompt_tokens if is_loaded_anyway and view.is_asked_context_known else 0
    tokens = max(request.needed_context, guessed_tokens)
    return tokens if tokens > view.asked_context else 0


def longer_contexts(situation: Situation, is_lavish: bool) -> range:
    """Above the one that was asked for. Each step costs a load, so a lavish one leaves room for as much again."""
    view, sizing = situation.view, situation.sizing
    assert sizing
    trained, tokens = (
        sizing.pricing.profile.trained_context,
        max(view.request.prompt_tokens, view.request.needed_context),
    )
    wanted = 2 * tokens if is_lavish else tokens + REPLY_TOKENS
    longest = next_rung(wanted - 1, trained) or ladder(trained)[-1]
    if view.has_cost_layers(longest):
        longest = view.state.costly_context * 3 // 4
    return range(longest, view.asked_context, -_CONTEXT_STEP)[::-1]


def with_context(situation: Situation, context: int) -> RunnerOptions:
    return _with(situation.view, situation.options, context)


def options_to_try(situation: Situation) -> Iterator[RunnerOptions]:
    """Those that the request starts with, and then from the longest other context down."""
    view, sizing = situation.view, situation.sizing
    yield situation.options
    if not (sizing and _has_leeway(view)) or (situation.is_background_work and not situation.must_change):
        return
    asked, least = view.asked_context, max(_needed_context(view), _context_in_use(view))
    longer = [next_rung(asked - 1, sizing.pricing.profile.trained_context)] if asks_for_ever_more(situation) else []
    steps = (step for rung in reversed(ladder(asked)) for step in (rung * 3 // 2, rung))
    contexts = (*longer, asked, *(step for step in steps if least <= step < asked))
    yield from (with_context(situation, context) for context in contexts if context != sizing.context)


def _on_the_ladder(
    view: ModelView, options: RunnerOptions, current: Placement | None, ceiling: int | None
) -> RunnerOptions:
    """Adds a num_ctx where the filter chooses the context."""
    profile = view.description.profile
    if "num_ctx" in options or not profile:
        return options
    required = max([view.request.rung, *(demand.context for demand in view.state.demands.values())])
    running = current if current and current.settled_at is not None else None

    def fits_wholly(context: int) -> bool:
        situation = Situation(view, options | {"num_ctx": context}, running, ceiling)
        sizing, memory, whole = situation.sizing, situation.memory, situation.allowed_layers
        if not (sizing and memory and sizing.fits(whole, memory, view.valves.scaling_start)):
            return False
        is_beside_a_pin = situation.has_a_reading and situation.has_a_pin_beside
        spares_pins = not is_beside_a_pin or sizing.spares_others(whole, memory, must_be_sure=True)
        return not whole or (sizing.scheduler.accepts(whole, memory.sure_room_bytes) and spares_pins)

    largest = 0
    if current and current.context >= required and "num_ctx" in current.options:
        context = current.options["num_ctx"]
        if not running or is_at_ease(Situation(view, options | {"num_ctx": context}, running, ceiling)):
            return options | {"num_ctx": context}
        largest = current.context
    rungs = ladder(profile.trained_context)
    return options | {"num_ctx": choose_context(rungs, required, largest, fits_wholly)}
