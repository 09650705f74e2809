"""Which contexts a request may get. Nothing is ever cut for another context.

What is loaded serves a request that asks for less, if the model is whole. A request that can be continued may get less
than it asks for, though not less than any active chat is using. service/shortened.py then sees to it that the context
grows back before a prompt or a reply would be cut. With the grow_context valve, and no context set by anybody, the
filter climbs a ladder of contexts instead.
"""

from collections.abc import Iterator

from gpu_scaler.core.memory.context import REPLY_TOKENS, choose_context, ladder, next_rung
from gpu_scaler.core.memory.model import RunnerOptions
from gpu_scaler.core.planner.constraints import is_at_ease
from gpu_scaler.core.planner.situation import Situation
from gpu_scaler.core.state.ledger import Placement
from gpu_scaler.core.state.observation import Leeway, Role
from gpu_scaler.core.state.view import ModelView


def wanted_options(view: ModelView, current: Placement | None) -> tuple[RunnerOptions, int | None]:
    """With the Modelfile's, which differ between names that share a model. A background task borrows those in force."""
    request, modelfile = view.request, view.description.options
    if current and request.role is Role.TRAILING_TASK:
        return modelfile | current.options, current.ceiling
    if current and request.role is Role.LONE_TASK and request.options.get("num_ctx", 0) <= current.context:
        return modelfile | current.options, request.ceiling
    return view.asked_options, view.ceiling


def asked_context(view: ModelView) -> int:
    profile, context = view.description.profile, view.context_of(view.asked_options)
    return min(context, profile.trained_context or context) if profile else context


def _is_asked_context_known(view: ModelView) -> bool:
    """Ollama's default is only a guess until a load has shown it."""
    return "num_ctx" in view.asked_options or bool(view.state.default_context or view.valves.typed.default_context)


def _leeway(view: ModelView) -> Leeway:
    request, model = view.request, view.observation.model
    if request.rung or model.embeds or not view.description.profile:
        return Leeway.NONE
    # Under some templates a reply goes on as raw text, in which Ollama finds no tool call.
    loses_tool_calls = request.has_tools and view.description.may_close_turn and not model.applies_own_template
    if request.leeway is Leeway.ANY and model.can_refuse_to_cut and not loses_tool_calls:
        return Leeway.ANY
    return Leeway.LONGER if request.leeway is not Leeway.NONE and _is_asked_context_known(view) else Leeway.NONE


def is_shortened(view: ModelView, placement: Placement) -> bool:
    """Whether Ollama might cut what it would have kept under the context that was asked for."""
    may_be_shorter = placement.context < asked_context(view) or not _is_asked_context_known(view)
    return _leeway(view) is Leeway.ANY and "num_ctx" in placement.options and may_be_shorter


def _needed_context(view: ModelView) -> int:
    asked = asked_context(view)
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
    if context != asked_context(view):
        return others | {"num_ctx": context}
    return others | {name: value for name, value in view.asked_options.items() if name == "num_ctx"}


def starting_options(
    view: ModelView, options: RunnerOptions, current: Placement | None, ceiling: int | None
) -> RunnerOptions:
    """Those of the placement in force if its context will do, and otherwise those that were asked for."""
    if view.request.rung:
        return _on_the_ladder(view, options, current, ceiling)
    if not current or _leeway(view) is Leeway.NONE:
        return options
    if current.context < _needed_context(view):
        return _with(view, options, asked_context(view))
    if view.reuses(current, options):
        return options
    as_loaded = options | {"num_ctx": view.context_of(current.options)}
    is_whole = current.layers >= min(current.total_layers, current.total_layers if ceiling is None else ceiling)
    # No request can take back a context that its Modelfile sets.
    can_be_sent = "num_ctx" in current.options or "num_ctx" not in view.description.options
    will_do = view.reuses(current, as_loaded) and (is_whole or current.context <= asked_context(view))
    return as_loaded if will_do and can_be_sent else options


def asks_for_ever_more(situation: Situation) -> bool:
    """Whether the client has outgrown a context that it asked for, as one does that sets it anew for each request."""
    view, running, sizing = situation.view, situation.running, situation.sizing
    if not (running and sizing and situation.has_a_reading) or situation.loaded or _leeway(view) is Leeway.NONE:
        return False
    asked = asked_context(view)
    return running.context < asked < next_rung(asked - 1, sizing.pricing.profile.trained_context)


def options_to_try(situation: Situation) -> Iterator[RunnerOptions]:
    """Those that the request starts with, and then from the longest other context down."""
    view, sizing = situation.view, situation.sizing
    yield situation.options
    if not sizing or _leeway(view) is Leeway.NONE or (situation.is_background_work and not situation.must_change):
        return
    asked, least = asked_context(view), max(_needed_context(view), _context_in_use(view))
    longer = [next_rung(asked - 1, sizing.pricing.profile.trained_context)] if asks_for_ever_more(situation) else []
    steps = (step for rung in reversed(ladder(asked)) for step in (rung * 3 // 2, rung))
    contexts = (*longer, asked, *(step for step in steps if least <= step < asked))
    yield from (_with(view, situation.options, context) for context in contexts if context != sizing.context)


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
