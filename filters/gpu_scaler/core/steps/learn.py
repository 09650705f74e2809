"""What a reply's timing teaches: the server's speeds, and a spill that no reading shows.

On Windows nothing crashes, so no retry ever corrects a mistake. A reply far slower than its placement's record does,
and the model leaves at once. With no sensor it comes back with fewer layers, and keeps to those if they help.
"""

import math

from gpu_scaler.core.memory.model import Sizing
from gpu_scaler.core.planner.costs import CHAT_TOKENS, USUAL_SPEEDS, Costs, speeds_of, traffic_under
from gpu_scaler.core.planner.reasons import NO_FASTER
from gpu_scaler.core.state.ledger import Pace, Placement, SlowReply, averaged, doubled, slowdown_in_words
from gpu_scaler.core.state.observation import Role
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.events import Evict, Outcome, Timing
from gpu_scaler.core.steps.records import Action, Decided, Decision, Noted
from vram_estimator.speed import Traffic

# A game that only shares the card's time can make a reply twice as slow.
_FAR_SLOWER, _FASTER = 2.5, 0.95
# A reply that has lost less may just have met a hiccup.
_LEAST_LOST_SECONDS = 1
# The first token comes with the prompt, so a very short reply says little of the rate. So does a short prompt.
_LEAST_TIMED_TOKENS, _LEAST_TIMED_PROMPT_TOKENS = 4, 512
# A record wears off, since a machine can change.
_RECORD_WEAR, _MOST_RECORDS = 1.02, 8


def on_timed_reply(view: ModelView, placement: Placement, timing: Timing) -> Outcome:
    """A reply that may have spilled teaches nothing of the machine's speeds."""
    pace = view.state.pace = view.state.pace or Pace()
    sizing = view.sizing(placement.options)
    # Replies that run together slow each other. A title that follows this one has only just begun.
    had_company = any(hold.since < view.now - _LEAST_LOST_SECONDS for hold in view.fellow_holds())
    slowdown = _slowdown_of(pace, sizing, placement, timing) if sizing and not had_company else None
    records = _judge_the_step(view, pace, placement, timing) if slowdown else ()
    if sizing and slowdown and _suggests_a_spill(pace, placement, timing, slowdown):
        if view.reading:
            is_worth_a_move = _blame_the_spill(view, pace, placement, slowdown)
        else:
            is_worth_a_move = _plan_a_step(view, sizing, placement, timing, slowdown)
        return _leave_at_once(view, slowdown) if is_worth_a_move else Outcome()
    if view.reading and not placement.may_spill:
        pace.unexplained_slowdown = 0
    if not view.observation.is_overflowing:
        _learn_from_a_reply(view, pace, placement, timing)
    if slowdown and (slow := view.state.slow_reply) and placement.layers > slow.layers:
        view.state.slow_reply = None
    return Outcome(records=records)


def _suggests_a_spill(pace: Pace, placement: Placement, timing: Timing, slowdown: float) -> bool:
    is_far_slower = slowdown > max(_FAR_SLOWER, 1.5 * pace.unexplained_slowdown)
    return is_far_slower and placement.layers > 0 and timing.writing_seconds * (1 - 1 / slowdown) > _LEAST_LOST_SECONDS


def _judge_the_step(view: ModelView, pace: Pace, placement: Placement, timing: Timing) -> tuple[Noted, ...]:
    slow = view.state.slow_reply
    if not slow or slow.has_helped is not None or placement.layers > slow.layers or not placement.layers:
        return ()
    slow.has_helped = timing.token_seconds < _FASTER * slow.token_seconds
    if slow.has_helped:
        slow.until = view.now + doubled(view.valves.cooldown_seconds, slow.times)
        return (Noted("Fewer layers were faster, so the model keeps to them for now"),)
    pace.unexplained_slowdown = slow.slowdown
    return (Noted(f"{NO_FASTER}, so the next request undoes that step"),)


def _blame_the_spill(view: ModelView, pace: Pace, placement: Placement, slowdown: float) -> bool:
    """For a model that lies past the brim. The slowdown counts as unexplained until a reading has led to a count."""
    if not (placement.may_spill or view.observation.is_overflowing):
        return False
    placement.has_overflowed, placement.may_spill, pace.unexplained_slowdown = not placement.may_spill, False, slowdown
    return True


def _leave_at_once(view: ModelView, slowdown: float) -> Outcome:
    """Its next request would reload it anyway."""
    itself = view.itself
    if not (itself and view.valves.unload_idle_models) or itself.is_pinned or view.fellow_holds():
        return Outcome()
    leaving = Decision(Action.EVICT, reason=slowdown_in_words(slowdown), occupant=itself)
    record = Decided(leaving, only_observed=view.valves.observe_only)
    return Outcome((Evict(itself, decides_again=False),), (record,))


def _plan_a_step(view: ModelView, sizing: Sizing, placement: Placement, timing: Timing, slowdown: float) -> bool:
    """The time that was lost tells how much has spilled. The step may have to be undone, so it repays two moves."""
    costs, lying = Costs(view, sizing), (placement.layers, placement.num_gpu)
    spilled_share = (slowdown - 1) * costs.token_seconds(*lying) / costs.spill_seconds(*lying)
    left_bytes = int(sum(sizing.need_bytes(placement.layers)) * (1 - spilled_share))
    least_layers = math.ceil(view.valves.min_gpu_percent * sizing.total_layers / 100)
    # With even one layer there, the card still reads the prompt.
    layers = max(1, least_layers, min(sizing.most_within(left_bytes), placement.layers - view.valves.scaling_step))
    if layers >= placement.layers:
        return False
    saved_seconds = CHAT_TOKENS * (timing.token_seconds - costs.token_seconds(layers, layers))
    # Until the server's RAM has been timed, only a try can tell. But expert offload is not given up on a guess.
    is_worth_a_try = not (view.server.ram_slowness or placement.layers_without_experts)
    if saved_seconds <= 2 * costs.move_seconds(layers, layers) and not is_worth_a_try:
        return False
    earlier = view.state.slow_reply
    view.state.slow_reply = SlowReply(
        until=view.now + view.valves.conversation_idle_seconds,
        token_seconds=timing.token_seconds,
        slowdown=slowdown,
        layers=layers,
        times=earlier.times + 1 if earlier else 1,
    )
    return True


def _traffic_of_a_reply(sizing: Sizing, placement: Placement, timing: Timing) -> Traffic:
    return traffic_under(sizing, placement.layers, placement.num_gpu, timing.prompt_tokens + timing.tokens // 2)


def _slowdown_of(pace: Pace, sizing: Sizing, placement: Placement, timing: Timing) -> float | None:
    """How many times longer its tokens took than the record for these layers, which this updates. None if untimed."""
    if timing.tokens < _LEAST_TIMED_TOKENS or not timing.writing_seconds or placement.settled_at is None:
        return None
    slowness = timing.token_seconds / USUAL_SPEEDS.token_seconds(_traffic_of_a_reply(sizing, placement, timing))
    record = pace.records.pop(key := str(placement.layers), slowness)
    pace.records = dict(list(pace.records.items())[1 - _MOST_RECORDS :]) | {key: min(slowness, record * _RECORD_WEAR)}
    return slowness / record


def _learn_from_a_reply(view: ModelView, pace: Pace, placement: Placement, timing: Timing) -> None:
    server = view.server
    placement.written_tokens += timing.tokens
    began_at = view.now - timing.writing_seconds - timing.prompt_seconds
    waited_for_the_load = placement.made_at < began_at <= (placement.settled_at or 0)
    if waited_for_the_load:
        pace.load_seconds = averaged(pace.load_seconds, began_at - placement.made_at)
    if view.request.role is Role.CHAT:
        pace.reply_tokens = averaged(pace.reply_tokens, timing.tokens)
    if timing.tokens < _LEAST_TIMED_TOKENS:
        return
    comparable_seconds = pace.token_seconds if pace.share == placement.share else 0
    pace.token_seconds = averaged(comparable_seconds, timing.token_seconds)
    pace.share = placement.share
    # Replies that run together slow each other, and a load that was never seen may have lain otherwise.
    if not (sizing := view.sizing(placement.options)) or view.fellow_holds() or placement.settled_at is None:
        return
    _learn_a_rate(view, _traffic_of_a_reply(sizing, placement, timing), timing.token_seconds)
    if waited_for_the_load and placement.layers and timing.prompt_tokens >= _LEAST_TIMED_PROMPT_TOKENS:
        speeds = speeds_of(server, view.observation.reading)
        traffic = traffic_under(sizing, placement.layers, placement.num_gpu, timing.prompt_tokens // 2)
        expected_seconds = speeds.reading_seconds(traffic, timing.prompt_tokens, sizing.pricing.run.batch)
        slowness = speeds.reading_factor * timing.prompt_seconds / expected_seconds
        server.reading_slowness = averaged(server.reading_slowness, slowness)


def _learn_a_rate(view: ModelView, traffic: Traffic, token_seconds: float) -> None:
    """A model that is partly in RAM spends most of its time there, so it teaches the speed of that."""
    server = view.server
    if not traffic.ram_bytes:
        server.gpu_slowness = averaged(server.gpu_slowness, token_seconds / USUAL_SPEEDS.gpu_seconds(traffic))
        return
    speeds = speeds_of(server, view.observation.reading)
    if speeds.ram_seconds(traffic) > speeds.gpu_seconds(traffic) / 2:
        ram_seconds = max(token_seconds / 3, token_seconds - speeds.gpu_seconds(traffic))
        server.ram_slowness = averaged(server.ram_slowness, ram_seconds / USUAL_SPEEDS.ram_seconds(traffic))
