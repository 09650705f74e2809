"""Which context a request gets. Context goes before layers, and nothing is ever cut for it.

1. What is loaded serves a request that asks for less, if the model is whole.
2. A request that can be continued may get less than it asks for, though not less than any active chat is using.
   service/shortened.py then sees to it that the context grows back before a prompt or a reply would be cut.
3. Among the contexts that are left, the one that costs the fewest seconds wins, and of equal ones the longest.

With the grow_context valve, and no context set by anybody, the filter climbs a ladder of contexts instead.
"""

from dataclasses import replace
from typing import NamedTuple

from gpu_scaler.core.memory.context import REPLY_TOKENS, choose_context, ladder, next_rung
from gpu_scaler.core.memory.model import RunnerOptions
from gpu_scaler.core.memory.series import WAVER_BYTES
from gpu_scaler.core.planner.decide import decide, held_to_least_share, makes_do_on_purpose
from gpu_scaler.core.planner.facts import Facts
from gpu_scaler.core.planner.moves import is_under_pressure
from gpu_scaler.core.state.ledger import Cause, Placement
from gpu_scaler.core.state.observation import Leeway, Role
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.records import Action, Decision


class Plan(NamedTuple):
    facts: Facts
    decision: Decision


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


def cheapest(plan: Plan) -> Plan:
    """The same plan, or one with another context."""
    facts, decision = plan
    view, running = facts.view, facts.running
    if decision.occupant or _leeway(view) is Leeway.NONE or not facts.sizing or _must_stay(plan):
        return plan
    if makes_do_on_purpose(facts, decision):
        return plan
    asked, profile = asked_context(view), facts.sizing.pricing.profile
    if running and not facts.loaded and running.context < asked and _is_whole(plan):
        # A client that asks for a little more each time would otherwise cause a load each time.
        longer = _plan_for(plan, next_rung(asked - 1, profile.trained_context))
        is_known_to_fit = facts.room is not None and _is_whole(longer) and not longer.decision.occupant
        return longer if is_known_to_fit else plan
    if _is_whole(plan) and facts.sizing.context >= asked:
        return plan
    least_seconds = facts.costs.chat_seconds(facts.allowed_layers, None) + facts.costs.load_seconds
    if (seconds := _seconds_of(plan)) <= least_seconds:
        return plan
    for other in _other_plans(first := plan):
        if _gains_enough(first, other) and (other_seconds := _seconds_of(other)) < seconds:
            plan, seconds = other, other_seconds
    return plan if plan is first else _explained(plan)


def _gains_enough(plan: Plan, other: Plan) -> bool:
    """Giving up a load, or context that may have to be bought back with one, takes a gain of a step."""
    facts, layers = plan.facts, _layers_of(plan)
    if plan.decision.action is Action.KEEP:
        # An estimate that is too hopeful is so for every context, and must not make the others look better.
        return facts.gains_a_step(max(layers, facts.room.usual_fit if facts.room else 0), _layers_of(other))
    is_shorter = bool(facts.sizing and other.facts.sizing and other.facts.sizing.context < facts.sizing.context)
    return not is_shorter or facts.gains_a_step(layers, _layers_of(other))


def _must_stay(plan: Plan) -> bool:
    """A change of context is a reload like a raise, and waits as that does."""
    facts, decision = plan
    if decision.action is not Action.KEEP or not facts.loaded:
        return False
    awaits_a_raise = not _is_whole(plan) and facts.growth_bytes(facts.loaded) < -WAVER_BYTES
    return awaits_a_raise or not facts.is_for_a_chat or bool(facts.view.fellow_holds())


def _plan_for(plan: Plan, context: int) -> Plan:
    view, earlier = plan.facts.view, plan.facts
    facts = Facts(view, _with(view, earlier.options, context), earlier.running, earlier.ceiling)
    decision, room = decide(facts), facts.room
    is_a_step_down = bool(earlier.loaded or earlier.overfilled) and plan.decision.cause is Cause.PRESSURE
    if is_a_step_down and room and not (decision.occupant or facts.prefers_own_fit):
        # As a first load it would be left to Ollama, and so be under pressure again at the program's next step.
        decision = held_to_least_share(facts, facts.count(room, room.best_count, Cause.PRESSURE, plan.decision.reason))
    return Plan(facts, decision)


def _other_plans(plan: Plan) -> list[Plan]:
    """From the longest context down, until a shorter one would gain no layer."""
    view, sizing = plan.facts.view, plan.facts.sizing
    asked, least = asked_context(view), max(_needed_context(view), _context_in_use(view))
    steps = (step for rung in reversed(ladder(asked)) for step in (rung * 3 // 2, rung))
    contexts = [asked, *(step for step in steps if least <= step < asked)]
    shortest, plans = _plan_for(plan, contexts[-1]), []
    most_layers = _layers_of(shortest)
    for context in contexts:
        other = shortest if context == contexts[-1] else _plan_for(plan, context)
        if sizing and context != sizing.context and not other.decision.occupant:
            plans.append(other)
        if _layers_of(other) >= most_layers and not other.decision.occupant:
            break
    return plans


def _layers_of(plan: Plan) -> int:
    """With no reading, they go by the room that Ollama's last partial fit has shown."""
    facts, decision = plan
    if facts.room or decision.action is Action.KEEP or not facts.sizing:
        return decision.layers
    running, assumed = facts.running, facts.assumed_room
    room_bytes = facts.state.tight_room_bytes or (sum(assumed.memory.room_bytes) if assumed else 0)
    shows_no_room = running is not None and running.is_partial and (running.is_lowered or not running.layers)
    if running and (shows_no_room or (running.is_partial and not room_bytes)):
        return min(decision.layers, running.layers)
    return min(decision.layers, facts.sizing.scheduler.own_fit([room_bytes])) if room_bytes else decision.layers


def _is_whole(plan: Plan) -> bool:
    return _layers_of(plan) >= plan.facts.allowed_layers


def _seconds_of(plan: Plan) -> float:
    facts, decision = plan
    costs, lying, view = facts.costs, (_layers_of(plan), decision.num_gpu), facts.view
    seconds = costs.chat_seconds(*lying) + (0 if decision.action is Action.KEEP else costs.move_seconds(*lying))
    if facts.sizing and facts.sizing.context < asked_context(view):
        # A reply that outgrows the context costs a move, and a thought has to begin again.
        spare_tokens = max(1, facts.sizing.context - view.request.prompt_tokens)
        lost_seconds = spare_tokens * costs.token_seconds(*lying) if view.description.thinking_settings else 0
        seconds += min(1, costs.reply_tokens / spare_tokens) ** 2 * (costs.move_seconds(*lying) + lost_seconds)
    return seconds


def _explained(plan: Plan) -> Plan:
    facts, decision = plan
    if decision.reason or not facts.sizing or facts.sizing.context >= asked_context(facts.view):
        return plan
    return Plan(facts, replace(decision, reason=f"The context is {facts.sizing.context} until a chat needs more"))


def _on_the_ladder(
    view: ModelView, options: RunnerOptions, current: Placement | None, ceiling: int | None
) -> RunnerOptions:
    """Adds a num_ctx where the filter chooses the context."""
    profile = view.description.profile
    if "num_ctx" in options or not profile:
        return options
    required = max([view.request.rung, *(demand.context for demand in view.state.demands.values())])
    running = current if current and current.settled_at is not None else None

    def facts_at(context: int) -> Facts:
        return Facts(view, options | {"num_ctx": context}, running, ceiling)

    largest = 0
    if current and current.context >= required and "num_ctx" in current.options:
        context = current.options["num_ctx"]
        if not running or _is_whole_and_at_ease(facts_at(context), running):
            return options | {"num_ctx": context}
        largest = current.context
    rungs = ladder(profile.trained_context)
    return options | {"num_ctx": choose_context(rungs, required, largest, lambda rung: _fits_wholly(facts_at(rung)))}


def _is_whole_and_at_ease(facts: Facts, running: Placement) -> bool:
    return running.layers >= facts.allowed_layers and not is_under_pressure(facts)


def _fits_wholly(facts: Facts) -> bool:
    if not (room := facts.room or facts.assumed_room):
        return False
    whole = facts.allowed_layers
    ollama_agrees = room.sizing.scheduler.accepts(whole, room.memory.sure_room_bytes)
    will_be_placed = ollama_agrees and room.sizing.safe(whole, room.memory, facts.beside_pins)
    return room.fits_under_limit(whole) and (will_be_placed or not whole)
