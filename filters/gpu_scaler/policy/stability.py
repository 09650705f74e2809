"""Down at once, up with patience: every change reloads the model, so a raise has to earn that."""

from gpu_scaler.core.state import Cause, Placement
from gpu_scaler.policy.facts import Facts
from gpu_scaler.policy.limits import Limits
from gpu_scaler.policy.proposal import Method, Proposal, keep_because

# A gain counts from one step, or from this share of a model's layers if that is more.
_LEAST_GAIN_DIVISOR = 20
_PATIENCE_COOLDOWNS = 4
_LEAST_PATIENCE_SECONDS = 10


def is_worthwhile(facts: Facts, limits: Limits, layers: int, target: int) -> bool:
    """Whether going from `layers` to `target` gains a step, or completes the model."""
    least_gain = max(facts.valves.scaling_step, facts.total_layers // _LEAST_GAIN_DIVISOR)
    return target - layers >= least_gain or layers < target == limits.allowed_layers


def _reason_to_wait(facts: Facts, loaded: Placement) -> str:
    if facts.is_recent(loaded):
        return "The wait before a raise is not over"
    if facts.memory:
        return "" if facts.lasting_memory else "The card has not been watched for the whole wait"
    was_placed_by_a_reading = bool(loaded.room_bytes)
    blind_seconds = facts.now - (facts.state.blind_since or 0)
    if was_placed_by_a_reading and blind_seconds < facts.wait_seconds:
        return "One missed reading does not undo what was decided with a sensor"
    return ""


def _is_a_bad_moment(facts: Facts, loaded: Placement) -> bool:
    """A reload holds up every request behind it. But a queue may never drain, so patience has an end."""
    patience_seconds = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_COOLDOWNS * facts.valves.cooldown_seconds)
    is_overdue = loaded.raise_due_since is not None and facts.now - loaded.raise_due_since >= patience_seconds
    return not facts.is_for_a_chat or (facts.is_server_busy and not is_overdue)


def stabilise(facts: Facts, limits: Limits, proposal: Proposal) -> Proposal:
    """Holds back a raise of a loaded model, and says why. Every other proposal passes."""
    loaded = facts.loaded
    if not loaded or proposal.cause is not Cause.RAISE or facts.failed:
        return proposal
    more_is_likely = facts.memory is not None or loaded.cause is Cause.USER
    would_be_refused = more_is_likely and limits.are_too_few(loaded.layers)
    if not would_be_refused and (reason := _reason_to_wait(facts, loaded)):
        return keep_because(reason)
    target = proposal.layers if proposal.expected_layers is None else proposal.expected_layers
    if not is_worthwhile(facts, limits, loaded.layers, target):
        return keep_because("The gain is not worth a reload")
    if not would_be_refused and _is_a_bad_moment(facts, loaded):
        return Proposal(Method.KEEP, reason="A raise waits for a chat that has the model to itself", defers_raise=True)
    return proposal
