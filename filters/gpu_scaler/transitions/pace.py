"""Learning how fast a server loads and runs a model."""

from gpu_scaler.core.events import Timing
from gpu_scaler.core.request import Role
from gpu_scaler.core.state import Pace, Placement
from gpu_scaler.transitions.model_view import ModelView

# The first token comes with the prompt, so a very short reply says little of the rate.
_LEAST_TIMED_TOKENS = 4


def _averaged(earlier: float, latest: float) -> float:
    return round(earlier * 0.7 + latest * 0.3 if earlier else latest, 6)


def note_pace(view: ModelView, placement: Placement, timing: Timing) -> None:
    pace = view.state.pace = view.state.pace or Pace()
    began_at = view.now - timing.writing_seconds - timing.prompt_seconds
    waited_for_the_load = placement.is_claimed and placement.made_at < began_at <= (placement.settled_at or 0)
    if waited_for_the_load:
        pace.load_seconds = _averaged(pace.load_seconds, began_at - placement.made_at)
    if timing.tokens >= _LEAST_TIMED_TOKENS:
        comparable_seconds = pace.token_seconds if pace.share == placement.share else 0
        pace.token_seconds = _averaged(comparable_seconds, timing.writing_seconds / timing.tokens)
        pace.share = placement.share
    if view.request.role is Role.CHAT:
        pace.reply_tokens = _averaged(pace.reply_tokens, timing.tokens)
