"""What the workers' readings show together. Each keeps its own history, and one that has just started has none."""

from gpu_scaler.core.cards import Reading, noise_bytes
from gpu_scaler.core.effects import Sample
from gpu_scaler.core.state import Placement, ServerState, SteadyReading
from gpu_scaler.transitions.model_view import ModelView

_LEAST_SAMPLING_SECONDS = 3600
_MOST_SAMPLING_SECONDS = 24 * 3600


def _is_as_before(steady: SteadyReading, reading: Reading) -> bool:
    if len(reading) != len(steady.free_bytes):
        return False
    changes = (abs(card.free_bytes - free) for card, free in zip(reading, steady.free_bytes, strict=True))
    return max(changes) <= noise_bytes(reading)


def note_reading(server: ServerState, reading: Reading | None, now: float) -> None:
    steady = server.steady
    if reading and not (steady and steady.since <= now and _is_as_before(steady, reading)):
        server.steady = SteadyReading(since=now, free_bytes=tuple(card.free_bytes for card in reading))


def was_watched_since(view: ModelView, start: float) -> bool:
    """Whether this worker's readings reach back that far, or those of all workers show no change since."""
    steady = view.server.steady
    return view.observation.history.unbroken_since <= start or bool(steady and steady.since <= start)


def sampling_for(view: ModelView, placement: Placement) -> tuple[Sample, ...]:
    """While a model is partly on the CPU and Ollama keeps it, so that a raise can tell a lull from a program's end."""
    if not placement.is_partial:
        return ()
    kept_seconds = view.resident.expires_at - view.now if view.resident else 0
    return (Sample(min(_MOST_SAMPLING_SECONDS, max(_LEAST_SAMPLING_SECONDS, kept_seconds))),)
