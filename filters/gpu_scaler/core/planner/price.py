"""What a plan costs, in the seconds that people wait because of it. The price is the sum of the terms in one table."""

from collections.abc import Callable

from gpu_scaler.core.planner.contexts import asks_for_ever_more, context_to_grow_to
from gpu_scaler.core.planner.costs import CHAT_TOKENS, SMALL_JOB_TOKENS, USUAL_REPLY_TOKENS, Costs
from gpu_scaler.core.planner.situation import Plan, Situation, Way
from gpu_scaler.core.state.ledger import Pace
from gpu_scaler.core.state.observation import Occupant
from vram_estimator.speed import usual_load_seconds
from vram_estimator.units import GIB

# For a model that cannot be estimated: a load, and what it loses on the CPU.
_UNSIZED_LOAD_SECONDS, _UNSIZED_CPU_SECONDS = 5, 100
# Nobody watches a title being written, though the next message may have to wait for it.
_BACKGROUND_WEIGHT = 0.4
# That a model which leaves is wanted again before it would have had to leave anyway.
_RETURN_CHANCE_IN_USE, _RETURN_CHANCE_FORGOTTEN = 0.3, 0.05
# Ollama evicts by a guess of its own, so an eviction that is left to it is less sure than the filter's.
_DISPLACING_SECONDS = 1
_CROWDING_CHANCE = 0.5
_USUAL_TOKEN_SECONDS = 0.03
# That some chat will need more context than a shortened one has.
_OUTGROWING_CHANCE = 0.25
# Text that the model does not read weighs more than any wait: this much for all of it, and as much again for any.
_CUT_SECONDS = 300
# That Ollama cannot see a card which no load has used yet.
_HIDDEN_CARD_CHANCE = 0.25


def tokens_ahead(situation: Situation, costs: Costs) -> float:
    """How far a plan is priced. A placement that has written many tokens will write as many again.

    On a quiet card, this very reply has to repay a change. While something is awaited, or another person is being
    answered, no plan lasts any longer.
    """
    if situation.is_background_work:
        return SMALL_JOB_TOKENS
    if situation.is_behind_a_person:
        return costs.usual_tokens
    is_a_blind_try = situation.kept and not situation.has_a_reading
    if situation.awaited or (situation.is_quiet and not is_a_blind_try):
        return costs.reply_tokens
    return max(CHAT_TOKENS, costs.reply_tokens, situation.kept.written_tokens if situation.kept else 0)


def _waiting(situation: Situation, plan: Plan, _: Costs) -> float:
    """If the end cannot be foreseen, a request waits for as long as the next best plan would cost it.

    A batch that made do would go on doing so afterwards, in the way of people, so it loses nothing by waiting.
    """
    if plan.awaited:
        return 0 if situation.view.request.is_a_batch else situation.awaited_seconds + plan.awaited.seconds_left
    busy = (other for other in (*plan.leavers, *plan.displaced) if other.is_busy)
    return max((_busy_seconds(situation, other) for other in busy), default=0)


def _busy_seconds(situation: Situation, other: Occupant) -> float:
    pace = _pace_of(situation, other)
    usual_seconds = (pace.reply_tokens or USUAL_REPLY_TOKENS) * (pace.token_seconds or _USUAL_TOKEN_SECONDS)
    return max(usual_seconds / 2, other.persons_seconds)


def _expected(situation: Situation, plan: Plan, seconds_under: Callable[[int, int | None], float]) -> float:
    """A try that fails leaves the layers as they were."""
    seconds, kept = seconds_under(plan.layers, None if plan.way is Way.PROBE else plan.num_gpu), situation.kept
    if kept and plan.chance < 1:
        seconds = plan.chance * seconds + (1 - plan.chance) * seconds_under(kept.layers, kept.num_gpu)
    return seconds * (_BACKGROUND_WEIGHT if situation.is_background_work else 1)


def _loading(situation: Situation, plan: Plan, costs: Costs) -> float:
    """A load loses the prompt cache. Where one reply is all that counts, the cache is not relied on."""
    if plan.way is Way.KEEP:
        return _expected(situation, plan, costs.reading_seconds) if situation.is_behind_a_person else 0
    loads = 2 if plan.way is Way.PROBE and plan.num_gpu != situation.allowed_layers else 1
    return loads * costs.load_seconds + _expected(situation, plan, costs.reading_seconds)


def _writing(situation: Situation, plan: Plan, costs: Costs) -> float:
    """Whoever sends a picture is taken to send more."""
    return _expected(situation, plan, costs.reply_seconds) * tokens_ahead(situation, costs) / costs.reply_tokens


def _pace_of(situation: Situation, other: Occupant) -> Pace:
    state = situation.view.ledger.servers[other.tenant].state_of(other.row) if other.row else None
    return (state and state.pace) or Pace()


def _return_seconds(situation: Situation, plan: Plan, other: Occupant) -> float:
    """Where nothing would have had to leave, the filter's own evictions have to repay the worst case."""
    size_bytes = other.row.size_bytes if other.row else other.least_bytes
    is_in_use = situation.view.is_in_use(other)
    chance = _RETURN_CHANCE_IN_USE if is_in_use else _RETURN_CHANCE_FORGOTTEN
    is_of_another_ollama = other.row is not None and other not in situation.neighbours
    must_repay_it = situation.is_small_job or is_of_another_ollama or (situation.is_quiet and other in plan.leavers)
    is_sure = other.is_pinned or (must_repay_it and (is_in_use or not other.row))
    return (1 if is_sure else chance) * (_pace_of(situation, other).load_seconds or usual_load_seconds(size_bytes))


def _returns(situation: Situation, plan: Plan, _: Costs) -> float:
    seconds = sum(_return_seconds(situation, plan, other) for other in (*plan.leavers, *plan.displaced))
    return seconds + _DISPLACING_SECONDS * len(plan.displaced)


def _crowding(situation: Situation, plan: Plan, _: Costs) -> float:
    """A small job that fills what is left of the card may cost a model beside it a load."""
    if not (situation.is_small_job and plan.way is not Way.KEEP and 0 < plan.layers < situation.allowed_layers):
        return 0
    return _CROWDING_CHANCE * max(
        (_return_seconds(situation, plan, other) for other in situation.neighbours), default=0
    )


def _spilling(situation: Situation, plan: Plan, costs: Costs) -> float:
    """Other programs stutter during a spill too, so its seconds count twice."""
    if not (plan.sizing and (spilled_bytes := plan.spilled_bytes())):
        return 0
    share = min(1, spilled_bytes / sum(plan.sizing.need_bytes(plan.layers)))
    return 2 * share * tokens_ahead(situation, costs) * costs.spill_seconds(plan.layers, plan.num_gpu)


def _undoing(situation: Situation, plan: Plan, costs: Costs) -> float:
    """The load that will follow a plan which only makes do, or whose context is outgrown."""
    view, awaited, context = situation.view, situation.awaited, plan.sizing.context if plan.sizing else 0
    if awaited and plan.layers < awaited.layers:
        return costs.move_seconds(awaited.layers, None)
    if situation.is_behind_a_person and plan.way is not Way.KEEP and plan.layers < situation.unchanged.layers:
        return costs.load_seconds
    if context >= view.asked_context or view.request.rung:
        will_ask_for_more = context == view.asked_context and asks_for_ever_more(situation)
        return costs.move_seconds(plan.layers, plan.num_gpu) if will_ask_for_more else 0
    spare_tokens = max(1, context - view.request.prompt_tokens)
    chance = min(1, costs.reply_tokens / spare_tokens) ** 2
    # A thought that outgrows the context has to begin again.
    thought_seconds = spare_tokens * costs.token_seconds(plan.layers, plan.num_gpu)
    lost_seconds = chance * thought_seconds if view.description.thinking_settings else 0
    if plan.way is not Way.KEEP:
        chance = 1 if situation.is_quiet else max(chance, _OUTGROWING_CHANCE)
    return chance * costs.move_seconds(plan.layers, plan.num_gpu) + lost_seconds


def _outgrowing(situation: Situation, plan: Plan, costs: Costs) -> float:
    """A prompt that does not fit is cut. The nearer one comes to that, the sooner its chat costs a further load."""
    tokens, context = context_to_grow_to(situation), plan.sizing.context if plan.sizing else 0
    if plan.awaited or not tokens:
        return 0
    if tokens > context:
        return _CUT_SECONDS * (2 - context / tokens)
    return tokens / context * costs.move_seconds(plan.layers, plan.num_gpu)


def _relying_on_an_untried_card(situation: Situation, plan: Plan, costs: Costs) -> float:
    """A count then fails or hangs, where Ollama's own fit would not."""
    cards, used = plan.memory.cards if plan.memory else (), situation.state.cards_used
    is_untried = len(cards) > 1 and any(card.id not in used and card.free_bytes > GIB for card in cards)
    if not (is_untried and plan.way is Way.COUNT and plan.layers) or situation.is_as_asked(plan):
        return 0
    return _HIDDEN_CARD_CHANCE * (costs.load_seconds + tokens_ahead(situation, costs) * costs.token_seconds(0, 0))


_TERMS = (
    _waiting,
    _loading,
    _writing,
    _returns,
    _crowding,
    _spilling,
    _undoing,
    _outgrowing,
    _relying_on_an_untried_card,
)


def seconds_of(situation: Situation, plan: Plan) -> float:
    if not plan.sizing:
        cpu_seconds = 0 if plan.layers or situation.is_background_work else _UNSIZED_CPU_SECONDS
        load_seconds = 0 if plan.way is Way.KEEP else _UNSIZED_LOAD_SECONDS
        return (load_seconds + len(plan.leavers)) * (1 + situation.state.wasted_raises) ** 2 + cpu_seconds
    costs = Costs(situation.view, plan.sizing)
    return sum(term(situation, plan, costs) for term in _TERMS)
