"""Which other model goes first when memory is short."""

from gpu_scaler.policy.facts import Facts
from gpu_scaler.policy.proposal import Method, Proposal


def eviction(facts: Facts, why: str) -> Proposal | None:
    """The least recently used of the idle models. None if there is none, or the admin forbids it."""
    idle = [other for other in facts.neighbours if other.most_bytes and not (other.pinned or other.busy)]
    if not idle or not facts.valves.unload_idle_models:
        return None
    oldest = min(idle, key=lambda neighbour: neighbour.used_at)
    return Proposal(Method.EVICT, model=oldest.name, reason=f"{why}: unloading an idle model")
