"""Which server a request goes to. The first rule that applies decides.

1. A server that does not answer is left out, and so is one that is resting, unless all the others are too.
2. A task or an embedding goes where the model is loaded or on its way, if it is anywhere.
3. A chat goes to the first preferred server that holds the model as well as any other, and has done so for the
   cool-down, unless the queue there costs more than a load.
4. A chat that would have to queue goes to a spare server, once queues have cost this model's chats more than a load.
5. A chat stays on its conversation's server unless another would take a quarter less time.
6. The shortest expected wait wins. Of equal servers the first does, so that all workers choose the same.
"""

from collections.abc import Sequence

from gpu_scaler.core.forecast import (
    Candidate,
    Choice,
    Forecast,
    RequestNeeds,
    forecast,
    pushes_out_a_model,
    share_in,
    usual_pace,
)

_WORTH_MOVING = 0.75
_SAME_SHARE = 0.02


def choose_server(needs: RequestNeeds, candidates: Sequence[Candidate]) -> Choice | None:
    """None if no server answers."""
    answering = [candidate for candidate in candidates if candidate.summary.answers]
    usable = [candidate for candidate in answering if not candidate.is_resting] or answering
    if not usable:
        return None
    usual = usual_pace(needs, candidates)
    forecasts = [forecast(needs, candidate, usual) for candidate in usable]
    chosen, reason = _for_a_chat(needs, forecasts) if needs.is_chat else _for_a_small_job(forecasts)
    return Choice(chosen.candidate.key, reason, chosen.share, chosen.needs_load, chosen.queue_seconds)


def _soonest(forecasts: Sequence[Forecast]) -> Forecast:
    return min(forecasts, key=lambda each: each.seconds)


def _for_a_small_job(forecasts: Sequence[Forecast]) -> tuple[Forecast, str]:
    if ready := [each for each in forecasts if not each.needs_load or each.candidate.is_on_its_way]:
        return _soonest(ready), "it costs no load"
    return _soonest(forecasts), "it should answer soonest"


def _for_a_chat(needs: RequestNeeds, forecasts: Sequence[Forecast]) -> tuple[Forecast, str]:
    home = next((each for each in forecasts if each.candidate.key == needs.home), None)
    if preferred := _first_preferred(needs, forecasts, home):
        return preferred, "it is preferred"
    soonest = _soonest(forecasts)
    chosen = home if home and soonest.seconds >= home.seconds * _WORTH_MOVING else soonest
    if spare := [each for each in forecasts if _is_worth_spreading(needs, chosen, each)]:
        return _soonest(spare), "its queue is shorter"
    return chosen, "the conversation is there" if chosen is home else _why_not_at_home(needs, chosen, home)


def _first_preferred(needs: RequestNeeds, forecasts: Sequence[Forecast], home: Forecast | None) -> Forecast | None:
    enough_share = max(each.share for each in forecasts) - _SAME_SHARE
    preferred = [each for each in forecasts if each.candidate.rank is not None]
    ready = [each for each in preferred if _is_ready(needs, each, enough_share, home)]
    return min(ready, key=lambda each: each.candidate.rank or 0, default=None)


def _is_worth_spreading(needs: RequestNeeds, chosen: Forecast, other: Forecast) -> bool:
    """A load is paid once, and a queue again and again."""
    is_spare = other.needs_load and not (other.candidate.queue or pushes_out_a_model(needs, other.candidate))
    would_be_sooner = other.seconds - other.load_seconds < chosen.seconds
    has_cost_a_load = needs.queued_seconds + chosen.queue_seconds > other.load_seconds
    return chosen.queue_seconds > 0 and not chosen.needs_load and is_spare and would_be_sooner and has_cost_a_load


def _is_ready(needs: RequestNeeds, preferred: Forecast, enough_share: float, home: Forecast | None) -> bool:
    """A lull in a game must not draw a conversation back."""
    lasting_bytes = preferred.candidate.summary.lasting_room_bytes
    draws_it_away = home is not None and home is not preferred and preferred.needs_load
    may_be_a_lull = lasting_bytes is not None and share_in(needs, lasting_bytes) < enough_share
    is_crowded = preferred.queue_seconds > preferred.load_seconds
    return preferred.share >= enough_share and not is_crowded and not (draws_it_away and may_be_a_lull)


def _why_not_at_home(needs: RequestNeeds, chosen: Forecast, home: Forecast | None) -> str:
    if needs.home and not home:
        return "the other server is not available"
    if home and chosen.share > home.share + _SAME_SHARE:
        return "more of the model fits on its GPU"
    if home and chosen.queue_seconds < home.queue_seconds:
        return "its queue is shorter"
    return "it should answer soonest" if chosen.needs_load else "the model is loaded there"
