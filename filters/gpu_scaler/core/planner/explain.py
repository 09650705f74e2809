"""What people are told: why a model is slow or a reply failed, with the numbers and a remedy that works.

The log hears of a placement once, and each conversation once that it slows or that it has stopped slowing.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_scaler.core.errors import EXPLANATIONS, Failure, FailureKind, Symptom
from gpu_scaler.core.memory.cards import Memory
from gpu_scaler.core.memory.context import RUNGS
from gpu_scaler.core.memory.model import Sizing
from gpu_scaler.core.memory.series import CALM_RANGE_BYTES, WAVER_BYTES
from gpu_scaler.core.planner.decide import decide
from gpu_scaler.core.planner.facts import Facts, Room
from gpu_scaler.core.planner.first_load import limit_reason
from gpu_scaler.core.planner.moves import is_far_below_its_fit, most_room_of_others
from gpu_scaler.core.settings.typed_values import duration_in_words
from gpu_scaler.core.state.holds import BY_HAND
from gpu_scaler.core.state.ledger import Cause, Placement
from gpu_scaler.core.state.observation import Role, Survey
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.events import Explained, Outcome
from gpu_scaler.core.steps.preempt import hold_reason
from gpu_scaler.core.steps.records import Audience, Explanation, Noted, layers_in_words
from vram_estimator.settings import Settings
from vram_estimator.units import format_size, parse_size

_SMALLER = "Use a smaller model or context"
_TOO_LARGE = "This model is too large for the GPU"
_NOTICEABLY_SLOWER = 1.15
# On a card that has not been seen calm.
_DESKTOP_BYTES = CALM_RANGE_BYTES // 2


class _Passing(NamedTuple):
    """A cause that will end."""

    reason: str
    # It follows "Slower".
    until: str = "for now"


@dataclass(frozen=True)
class _Hindrance:
    reason: str
    remedy: str
    details: str = ""
    is_about_the_context: bool = False


def _slowness_of(placement: Placement, ceiling: int | None) -> str:
    """A user's own low count is their choice."""
    allowed_layers = placement.total_layers if ceiling is None else min(ceiling, placement.total_layers)
    return f"{placement.layers} layers at {placement.context}" if placement.layers < allowed_layers else ""


def _explain(facts: Facts, placement: Placement) -> Explanation:
    """The reason for a move is given to the first who is told of it. Later on, the cards are looked at again."""
    news = "" if placement.announced else placement.reason
    if not (slowness := _slowness_of(placement, facts.ceiling)):
        return Explanation(news)
    found = _what_holds_it_back(facts, placement)
    # A fresh load that falls short of the user's num_gpu blames that, which may not be the cause.
    blames_the_ceiling = facts.ceiling is not None and placement.earlier_layers < 0 and found.is_about_the_context
    reason = found.reason if blames_the_ceiling else news or found.reason
    return Explanation(reason, found.remedy, slowness, _times_slower(facts, placement), found.details)


def _times_slower(facts: Facts, placement: Placement) -> float:
    if not facts.sizing:
        return 1
    costs = facts.costs
    return costs.token_seconds(placement.layers, placement.num_gpu) / costs.token_seconds(facts.allowed_layers, None)


def _slowdown_in_words(times: float) -> str:
    """Empty for one that nobody would notice."""
    return f", about {round(times, 1 if times < 3 else None):g} times slower" if times >= _NOTICEABLY_SLOWER else ""


def _what_holds_it_back(facts: Facts, placement: Placement) -> _Hindrance:
    if facts.room and _passed_over_the_card(facts.room, placement) and not facts.waiting_for:
        return _Hindrance("Ollama is not using the card", "Restart Ollama")
    passing, later = _what_will_pass(facts, placement), _afterwards(facts, placement)
    layers_later = _layers_for_a_message(later)
    if passing and facts.room and layers_later >= facts.allowed_layers:
        return _Hindrance(passing.reason, f"Slower {passing.until}", "Speed returns by itself")
    has_a_lesson = placement.teaches or placement.cause is Cause.LESSON
    will_gain = passing is not None and layers_later > placement.layers
    only_others_are_to_blame = will_gain and facts.room and _layers_alone(facts.room) >= facts.allowed_layers
    if not (has_a_lesson or only_others_are_to_blame) and (advice := _the_context(facts, later, passing)):
        return advice
    if passing and will_gain:
        return _Hindrance(passing.reason, f"Slower than usual {passing.until}", "Speed returns by itself")
    if not facts.room:
        return _with_no_reading(facts, placement, is_tried_again=layers_later > placement.layers)
    return _Hindrance(placement.reason if has_a_lesson else _what_stays(facts, facts.room, placement), _SMALLER)


def _what_will_pass(facts: Facts, placement: Placement) -> _Passing | None:
    if placement.cause is Cause.USER:
        return _Passing("Another chat set num_gpu")
    if facts.waiting_programs.keys() == {BY_HAND}:
        seconds = facts.waiting_programs[BY_HAND].until - facts.now
        return _Passing(hold_reason(facts.waiting_for), f"for the next {duration_in_words(seconds)}")
    if facts.waiting_programs:
        return _Passing(hold_reason(facts.waiting_for), "while the GPU is reserved")
    if not (room := facts.room):
        # Only an earlier load shows that the model is not simply too large.
        has_had_more = placement.is_lowered and facts.state.most_layers > placement.layers
        return _Passing(placement.reason or "GPU memory is short", "until there is room") if has_had_more else None
    if _has_room_again(facts, room, placement):
        return _Passing("GPU memory was short a moment ago")
    held_bytes = _others_bytes(room) - facts.least_neighbour_bytes
    if held_bytes > CALM_RANGE_BYTES and _layers_alone(room) > placement.layers:
        return _Passing(f"Other programs hold {format_size(held_bytes)} of the GPU", "until other programs let go")
    return None


def _others_bytes(room: Room) -> int:
    return sum(card.total_bytes for card in room.memory.cards) - sum(room.memory.room_bytes)


def _what_stays(facts: Facts, room: Room, placement: Placement) -> str:
    others_bytes = _others_bytes(room)
    if _layers_alone(room) >= facts.allowed_layers:
        if not others_bytes:
            return "GPU memory was short when the model was loaded"
        holders = "models" if 2 * facts.least_neighbour_bytes > others_bytes else "programs"
        return f"Other {holders} hold {format_size(others_bytes)} of the GPU"
    is_strict = facts.valves.tolerated_percent < 100 and placement.cause is Cause.PRESSURE
    return limit_reason(facts) if is_strict else _TOO_LARGE


def _with_no_reading(facts: Facts, placement: Placement, is_tried_again: bool) -> _Hindrance:
    reason = "Ollama found too little free GPU memory"
    if not (placement.layers or facts.state.most_layers or most_room_of_others(facts)):
        return _Hindrance(f"{reason}, or no GPU", _SMALLER)
    if is_tried_again:
        return _Hindrance(reason, "Close other programs, or use a smaller model")
    return _Hindrance(
        reason, _SMALLER, "If other programs hold the GPU, speed may return with the first load after them"
    )


def _afterwards(facts: Facts, placement: Placement) -> Facts:
    """Once every hold has ended, other programs but for a desktop have let go, and the wait before a raise is over."""
    view, ledger = facts.view, facts.view.ledger.model_copy(deep=True)
    ledger.holds, cards = {}, []
    for card, left_bytes in zip(view.observation.reading or (), view.left_bytes(), strict=True):
        least_bytes = card.total_bytes - max([left_bytes, *(left for _, left in ledger.series.get(card.id, ()))])
        left_later_bytes = card.total_bytes - (least_bytes if least_bytes <= CALM_RANGE_BYTES else _DESKTOP_BYTES)
        cards.append(replace(card, free_bytes=card.free_bytes + left_later_bytes - left_bytes))
        ledger.series[card.id] = [(0, left_later_bytes)]
    now = facts.now + facts.wait_seconds + 1
    seen = replace(view.observation, at=now, reading=tuple(cards) or None, survey=Survey())
    later = ModelView(ledger, seen, replace(view.request, role=Role.CHAT), now)
    return Facts(later, placement.options, placement, facts.ceiling)


def _layers_for_a_message(facts: Facts) -> int:
    """A promise is made only if the rules themselves would keep it."""
    decision = decide(facts)
    if decision.occupant and facts.room:
        return _layers_in(facts.room.after_freeing(facts.least_neighbour_bytes))
    return decision.layers


def _has_room_again(facts: Facts, room: Room, placement: Placement) -> bool:
    would_be_raised = placement.is_lowered and facts.is_worthwhile(placement.layers, room.best_count)
    return would_be_raised or is_far_below_its_fit(room, placement)


def _passed_over_the_card(room: Room, placement: Placement) -> bool:
    """It loaded nothing there although the room was there already, as after a suspend or an update of the driver."""
    had_the_room = placement.room_measured and sum(placement.room_bytes) >= sum(room.memory.room_bytes) - WAVER_BYTES
    would_have_some = is_far_below_its_fit(room, placement.model_copy(update={"num_gpu": None}))
    return not placement.layers and placement.num_gpu != 0 and had_the_room and would_have_some


def _within_a_sentence(text: str) -> str:
    return text if text[:2].isupper() else text[0].lower() + text[1:]


def _the_context(facts: Facts, later: Facts, passing: _Passing | None) -> _Hindrance | None:
    """One that would put the model on the cards as they are now, or else as they will be."""
    if not (facts.room and later.room):
        return None
    remedies, rest = [] if facts.waiting_programs else _ways_to_fit(facts, facts.room), ""
    if passing and not remedies:
        remedies, rest = _ways_to_fit(later, later.room), f", but it stays slower {passing.until}"
    if not remedies:
        return None
    whole = facts.room.sizing.pricing.estimate(-1)
    reason = f"The context takes {format_size(whole.kv_bytes)}" if 10 * whole.kv_bytes > whole.gpu_bytes else _TOO_LARGE
    reason += f", and {_within_a_sentence(passing.reason)}" if passing else ""
    layers = "All" if facts.allowed_layers == facts.total_layers else facts.allowed_layers
    details = f"{layers} layers fit with {' or '.join(['that', *remedies[1:]])}{rest}"
    return _Hindrance(reason, f"Use {remedies[0]}", details, is_about_the_context=True)


def _layers_in(room: Room) -> int:
    """What a load would come to there."""
    layers = min(room.own_fit, room.allowed_layers)
    return layers if room.tolerates(layers) else room.best_count


def _layers_alone(room: Room) -> int:
    return _layers_in(replace(room, memory=room.memory.emptied()))


def _remedies(sizing: Sizing, works: Callable[[Sizing], bool]) -> list[str]:
    settings = sizing.pricing.settings

    def works_with(changed: Settings) -> bool:
        return works(sizing.under(changed))

    shorter = (rung for rung in (*reversed(RUNGS), 2048) if rung < sizing.context)
    context = next((rung for rung in shorter if works_with(replace(settings, context=rung))), None)
    kv = next(
        (t for t in ("q8_0", "q4_0") if works_with(replace(settings, kv_cache_type=t, flash_attention=True))), None
    )
    return ([f"a context (num_ctx) of {context}"] if context else []) + ([f"the {kv} KV cache"] if kv else [])


def _ways_to_fit(facts: Facts, room: Room) -> list[str]:
    """Empty if it is not the context that keeps the model off the cards."""
    whole, memory = facts.allowed_layers, room.memory

    def is_placed_whole(other: Sizing) -> bool:
        gets_there = other.own_fit(memory) == whole if facts.ceiling is None else other.safe(whole, memory)
        return gets_there and other.fits(whole, memory, min(facts.valves.tolerated_percent, memory.brim_percent))

    return [] if is_placed_whole(room.sizing) else _remedies(room.sizing, is_placed_whole)


def connection_in_words(failure: Failure, is_to_serve: bool, was_made: bool) -> Failure:
    """In place of the HTTP client's words, which are a dump of its exception."""
    peer = "gpu-scaler serve" if is_to_serve else "Ollama"
    if failure.symptom is Symptom.BAD_CERTIFICATE:
        text = f"{peer} does not answer, since its certificate is not accepted. An admin has to mend that."
    elif failure.unreachable and not was_made:
        text = f"{peer} does not answer. Check that it is running at the connection's address, then ask again."
    else:
        text = f"The connection to {peer} was lost. Check that {peer} is running, then continue the reply or ask again."
    return replace(failure, text=text)


def explained(failure: Failure, sizing: Sizing | None, memory: Memory | None) -> Failure:
    """Ollama's own words, and after them what to do about a loop or a lack of system memory."""
    if failure.model_looped:
        advice = "The model kept repeating itself. Regenerate the reply, or raise its temperature or repeat penalty."
        return replace(failure, text=f"{failure.text}. {advice}")
    if failure.kind is not FailureKind.SYSTEM_MEMORY:
        return failure
    advice = EXPLANATIONS[failure.kind][1]
    if sizing:
        whole = sizing.pricing.estimate(-1)
        needs = (
            f"This model needs {format_size(whole.weights_bytes + whole.ram_bytes)} for its weights and "
            f"{format_size(whole.kv_bytes)} for a {sizing.context}-token context"
        )
        if stated := re.search(r"available \(([\d.]+ [KMGT]iB)\)", failure.text):
            available = parse_size(stated[1]) + (sum(memory.room_bytes) if memory else 0)
            remedies = _remedies(sizing, lambda other: other.pricing.estimate(0).ram_bytes <= available)
            needs += f", and {format_size(available)} of {'GPU memory and RAM' if memory else 'RAM'} is free"
            advice = f"Free some memory, or use {' or '.join(remedies) or 'a smaller quantisation'}."
        advice = f"{needs}. {advice}"
    return replace(failure, text=f"{failure.text.rstrip('.')}. {advice}")


def _is_owed_to_the_log(placement: Placement, slowness: str) -> bool:
    """A count went into the history when it was decided."""
    return placement.num_gpu is None and not placement.is_logged and (bool(slowness) or not placement.announced)


def _is_owed_to_the_user(placement: Placement, slowness: str, told: str | None) -> bool:
    return told is not None and (told != slowness or not placement.announced)


def needs_explaining(placement: Placement, ceiling: int | None, told: str | None) -> bool:
    slowness = _slowness_of(placement, ceiling)
    is_owed = _is_owed_to_the_log(placement, slowness) or _is_owed_to_the_user(placement, slowness, told)
    return is_owed and placement.settled_at is not None


def explanation_of(view: ModelView, placement: Placement) -> Explanation:
    """It takes up to a few tenths of a second, so it runs in a thread, on a copy of the state."""
    return _explain(Facts(view, placement.options, placement, view.ceiling), placement)


def state_in_words(placement: Placement, explanation: Explanation) -> str:
    said = layers_in_words(placement.layers, placement.total_layers, placement.layers_without_experts)
    said += _slowdown_in_words(explanation.times_slower)
    return f"{explanation.reason}: {said}" if explanation.reason else said[0].upper() + said[1:]


def on_explained(view: ModelView, event: Explained) -> Outcome:
    if not (placement := view.in_force(event.placement)):
        return Outcome()
    explanation, records = event.explanation, []
    line = ". ".join(filter(None, (explanation.remedy, state_in_words(placement, explanation), explanation.details)))
    if _is_owed_to_the_log(placement, event.explanation.slowness):
        placement.is_logged = True
        records.append(Noted(line))
    if _is_owed_to_the_user(placement, event.explanation.slowness, event.told):
        placement.announced = True
        records.append(Noted(line, Audience.USER))
    return Outcome(records=tuple(records), placement=placement)
