"""What a person whose model is slow should expect or do. A promise is made only if the planner itself would keep it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gpu_scaler.core.memory.cards import Memory
from gpu_scaler.core.memory.context import RUNGS
from gpu_scaler.core.memory.model import Sizing
from gpu_scaler.core.memory.series import CALM_RANGE_BYTES, WAVER_BYTES
from gpu_scaler.core.planner.choice import choose
from gpu_scaler.core.planner.constraints import MEMORY_LIMIT
from gpu_scaler.core.planner.costs import Costs
from gpu_scaler.core.planner.reasons import held_by_others, layers_in_words
from gpu_scaler.core.planner.situation import Situation
from gpu_scaler.core.settings.typed_values import duration_in_words
from gpu_scaler.core.state.holds import BY_HAND, hold_reason
from gpu_scaler.core.state.ledger import Cause, Placement
from gpu_scaler.core.state.observation import Leeway, Role, Survey
from gpu_scaler.core.state.view import ModelView
from vram_estimator.units import GIB, format_size

_SMALLER = "Use a smaller model or context"
_TOO_LARGE = "This model is too large for the GPU"
_BY_ITSELF = "Speed returns by itself"
# Nobody notices a reply that loses less than either.
_NOTICEABLY_SLOWER, _NOTICEABLE_SECONDS = 1.15, 1.5
# On a card that has not been seen calm.
_DESKTOP_BYTES = CALM_RANGE_BYTES // 2


@dataclass(frozen=True)
class Explanation:
    reason: str = ""
    # It stands first, since a phone shows only a line's first words.
    remedy: str = ""
    # Stands for a placement with fewer layers than the request could have. Empty for any other.
    slowness: str = ""
    # How many times longer its replies take.
    times_slower: float = 1
    # More on the remedy.
    details: str = ""
    # It asks nothing of anybody.
    is_a_promise: bool = False


class _Passing(NamedTuple):
    """A cause that will end."""

    reason: str
    # It follows "Slower".
    until: str = "for now"


class _Case:
    """A placement that is short of layers: as things are, and as they will be once what can pass has passed."""

    def __init__(self, now: Situation, placement: Placement) -> None:
        self.now, self.placement, self.later = now, placement, _afterwards(now, placement)
        self.layers_later = _layers_for_a_message(self.later)
        self.will_gain = self.layers_later > placement.layers
        self.passing = _what_will_pass(now, placement, self.will_gain)
        self.has_a_lesson = placement.teaches or placement.cause is Cause.LESSON

    @property
    def fits_alone(self) -> bool:
        sizing, memory = self.now.sizing, self.now.memory
        return bool(sizing and memory and _is_placed_whole(self.now, sizing, memory.emptied()))


def _afterwards(situation: Situation, placement: Placement) -> Situation:
    """Once every hold has ended, other programs but for a desktop have let go, and the cool-down is over."""
    view, ledger = situation.view, situation.view.ledger.model_copy(deep=True)
    ledger.holds, cards = {}, []
    ledger.vacated_at = situation.now if situation.waiting_programs else ledger.vacated_at
    for card, left_bytes in zip(view.observation.reading or (), view.left_bytes(), strict=True):
        least_bytes = card.total_bytes - max([left_bytes, *(left for _, left in ledger.series.get(card.id, ()))])
        left_later_bytes = card.total_bytes - (least_bytes if least_bytes <= CALM_RANGE_BYTES else _DESKTOP_BYTES)
        cards.append(replace(card, free_bytes=card.free_bytes + left_later_bytes - left_bytes))
        ledger.series[card.id] = [(0, left_later_bytes)]
    now = situation.now + situation.cooldown_seconds + 1
    seen = replace(view.observation, at=now, reading=tuple(cards) or None, survey=Survey(), asked_to_leave=frozenset())
    later = ModelView(ledger, seen, replace(view.request, role=Role.CHAT, leeway=Leeway.NONE), now)
    later.learn_from(placement)
    return Situation(later, placement.options, placement, situation.ceiling)


def _layers_for_a_message(situation: Situation) -> int:
    best = choose(situation).best
    return best.plan.layers if best else 0


def _what_will_pass(situation: Situation, placement: Placement, will_gain: bool) -> _Passing | None:
    if placement.cause is Cause.USER:
        return _Passing("Another chat set num_gpu")
    if situation.waiting_programs.keys() == {BY_HAND}:
        seconds = situation.waiting_programs[BY_HAND].until - situation.now
        return _Passing(hold_reason(situation.waiting_for), f"for the next {duration_in_words(seconds)}")
    if situation.waiting_programs:
        return _Passing(hold_reason(situation.waiting_for), "while the GPU is reserved")
    if not situation.has_a_reading:
        # Only an earlier load shows that the model is not simply too large.
        has_had_more = placement.is_lowered and situation.state.most_layers > placement.layers
        return _Passing(placement.reason or "GPU memory is short", "until there is room") if has_had_more else None
    if held := held_by_others(situation):
        return _Passing(held, "until other programs let go")
    return _Passing("GPU memory was short a moment ago") if will_gain else None


def _is_placed_whole(situation: Situation, sizing: Sizing, memory: Memory) -> bool:
    whole, percent = situation.allowed_layers, min(situation.valves.tolerated_percent, memory.brim_percent)
    is_placed = (
        sizing.own_fit(memory) == whole if situation.ceiling is None else sizing.most_safe(whole, memory) == whole
    )
    return is_placed and sizing.fits(whole, memory, percent)


def smaller_settings(sizing: Sizing, works: Callable[[Sizing], bool]) -> tuple[int | None, str | None]:
    """The longest context that works, and the best type of KV cache that does."""
    settings = sizing.pricing.settings
    contexts = (rung for rung in (*reversed(RUNGS), 2048) if rung < sizing.context)
    caches = (replace(settings, kv_cache_type=name, flash_attention=True) for name in ("q8_0", "q4_0"))
    return (
        next((context for context in contexts if works(sizing.under(replace(settings, context=context)))), None),
        next((each.kv_cache_type for each in caches if works(sizing.under(each))), None),
    )


def _settings_that_fit(situation: Situation) -> tuple[int | None, str | None]:
    sizing, memory = situation.sizing, situation.memory
    if not (sizing and memory) or situation.waiting_programs or _is_placed_whole(situation, sizing, memory):
        return None, None
    works = partial(_is_placed_whole, situation, memory=memory)
    # With another cache, a context that has been shortened may be given back.
    as_asked = situation.view.sizing(situation.view.asked_options) or sizing
    return smaller_settings(sizing, works)[0], smaller_settings(
        max(sizing, as_asked, key=lambda each: each.context), works
    )[1]


def _within_a_sentence(text: str) -> str:
    return text if text[:2].isupper() else text[0].lower() + text[1:]


# The remedies. The first that applies is told.


def _restart_ollama(case: _Case) -> Explanation | None:
    """It loaded nothing on the card although the room was there, as after a suspend or an update of the driver."""
    placement, sizing, memory = case.placement, case.now.sizing, case.now.memory
    if not (case.now.has_a_reading and sizing and memory) or placement.layers or placement.num_gpu == 0:
        return None
    had_the_room = placement.room_measured and sum(placement.room_bytes) >= sum(memory.room_bytes) - WAVER_BYTES
    would_have_some = sizing.scheduler.own_fit([max(0, max(memory.room_bytes) - GIB)]) > 0
    is_passed_over = had_the_room and would_have_some and not case.now.waiting_for
    return Explanation("Ollama is not using the card", "Restart Ollama") if is_passed_over else None


def _wait_for_full_speed(case: _Case) -> Explanation | None:
    if not (case.passing and case.now.has_a_reading and case.layers_later >= case.now.allowed_layers):
        return None
    return Explanation(case.passing.reason, f"Slower {case.passing.until}", details=_BY_ITSELF, is_a_promise=True)


def _shrink_the_cache(case: _Case) -> Explanation | None:
    """So that the model fits the cards as they are now, or else as they will be."""
    now, passing, rest = case.now, case.passing, ""
    if not (now.has_a_reading and now.sizing) or case.has_a_lesson or (passing and case.will_gain and case.fits_alone):
        return None
    context, cache = _settings_that_fit(now)
    if passing and not (context or cache):
        (context, cache), rest = _settings_that_fit(case.later), f", but it stays slower {passing.until}"
    if not (context or cache):
        return None
    whole = now.sizing.pricing.estimate(-1)
    reason = f"The context takes {format_size(whole.kv_bytes)}" if 10 * whole.kv_bytes > whole.gpu_bytes else _TOO_LARGE
    reason += f", and {_within_a_sentence(passing.reason)}" if passing else ""
    remedy = f"Use a context (num_ctx) of {context}" if context else f"Ask an admin for the {cache} KV cache"
    layers = "All" if now.allowed_layers == now.total_layers else now.allowed_layers
    other_way = f" or the {cache} KV cache" if context and cache else ""
    return Explanation(reason, remedy, details=f"{layers} layers fit with that{other_way}{rest}")


def _wait_for_more_speed(case: _Case) -> Explanation | None:
    if not (case.passing and case.will_gain):
        return None
    return Explanation(
        case.passing.reason, f"Slower than usual {case.passing.until}", details=_BY_ITSELF, is_a_promise=True
    )


def _guess_with_no_reading(case: _Case) -> Explanation | None:
    reason, now = "Ollama found too little free GPU memory", case.now
    if now.has_a_reading:
        return None
    if not (case.placement.layers or now.state.most_layers or now.view.most_room_of_others):
        return Explanation(f"{reason}, or no GPU", _SMALLER)
    if case.will_gain:
        return Explanation(reason, "Close other programs, or use a smaller model")
    details = "If other programs hold the GPU, speed may return with the first load after them"
    return Explanation(reason, _SMALLER, details=details)


def _use_a_smaller_model(case: _Case) -> Explanation:
    now, placement = case.now, case.placement
    if case.has_a_lesson:
        return Explanation(placement.reason, _SMALLER)
    if not case.fits_alone:
        is_strict = now.valves.tolerated_percent < 100 and placement.cause is Cause.PRESSURE
        return Explanation(MEMORY_LIMIT.in_words(now) if is_strict else _TOO_LARGE, _SMALLER)
    size_bytes, holders = max((now.view.neighbour_bytes, "models"), (now.others_bytes, "programs"))
    held = f"Other {holders} hold {format_size(size_bytes)} of the GPU"
    return Explanation(held if size_bytes else "GPU memory was short when the model was loaded", _SMALLER)


_REMEDIES = (
    _restart_ollama,
    _wait_for_full_speed,
    _shrink_the_cache,
    _wait_for_more_speed,
    _guess_with_no_reading,
    _use_a_smaller_model,
)


def slowness_of(placement: Placement, ceiling: int | None) -> str:
    """A user's own low count is their choice."""
    allowed_layers = placement.total_layers if ceiling is None else min(ceiling, placement.total_layers)
    return f"{placement.layers} layers at {placement.context}" if placement.layers < allowed_layers else ""


def explanation_of(view: ModelView, placement: Placement) -> Explanation:
    """It takes up to a few tenths of a second, so it runs in a thread, on a copy of the state.

    The reason for a move is given to the first who is told of it. Later on, the cards are looked at again.
    """
    news, situation = (
        "" if placement.announced else placement.reason,
        Situation(view, placement.options, placement, view.ceiling),
    )
    if not (slowness := slowness_of(placement, view.ceiling)):
        return Explanation(news)
    case = _Case(situation, placement)
    found = next(advice for remedy in _REMEDIES if (advice := remedy(case)))
    # A fresh load that falls short of the user's num_gpu blames that, which may not be the cause.
    blames_the_ceiling = view.ceiling is not None and placement.earlier_layers < 0 and found == _shrink_the_cache(case)
    found = replace(found, reason=found.reason if blames_the_ceiling else news or found.reason, slowness=slowness)
    if not situation.sizing:
        return found
    costs = Costs(view, situation.sizing)
    seconds, least = (
        costs.reply_seconds(placement.layers, placement.num_gpu),
        costs.reply_seconds(situation.allowed_layers, None),
    )
    if seconds < max(least * _NOTICEABLY_SLOWER, least + _NOTICEABLE_SECONDS) and not found.is_a_promise:
        return replace(found, remedy="", details="")
    return replace(found, times_slower=seconds / least)


def state_in_words(placement: Placement, explanation: Explanation) -> str:
    said = layers_in_words(placement.layers, placement.total_layers, placement.layers_without_experts)
    if (times := explanation.times_slower) >= _NOTICEABLY_SLOWER:
        said += f", about {round(times, 1 if times < 3 else None):g} times slower"
    return f"{explanation.reason}: {said}" if explanation.reason else said[0].upper() + said[1:]
