"""Where a model's layers go: work out the limits, propose, stabilise, and apply the limits.

These rules hold together. `_propose` shows the order in which they are tried. Rules 1 to 3 need a sensor.

1. A model that has to be loaded anyway is left to Ollama, unless hands_off.py finds cause to step in. Then it gets a
   count only if Ollama's own fit would pass a limit, or if more layers are known to fit.
2. A loaded model is not under pressure up to the memory limit. Within the tolerance above it, it is under pressure
   once other programs have outgrown a desktop's wavering and as much again would not fit, once they have left nothing
   to compute in, or once the card begins to spill on Windows.
3. Under pressure, idle models are unloaded first. Then the model goes, in one reload, to the most layers that fit
   under the limit, and down by at least one step. Where Ollama's own fit beats any count, it gets that instead.
4. A raise needs a worthwhile gain, the whole wait, and a chat that has the model to itself or has waited four
   cool-downs for that. With a sensor, the gain must be seen to last through the wait. A model so far down that the
   request would be refused needs only the gain, if a sensor shows that, or if it was another user's num_gpu that put
   it there. After three raises that failed, the next needs memory that has come free.
5. A user's num_gpu is a ceiling. Ollama's own fit may pass it only where /api/show or /api/ps does not answer.
   With a sensor, the lessons of all active conversations are ceilings too, except on a retry.
6. Memory that is claimed counts as taken for every count. A claim for another load moves no loaded model. One for
   an image or a program does, and a small job takes only what a larger model in use has left. Those placements are
   replaced with no wait once their cause is over. making_do.py has these rules, which come before all others.
7. Without a sensor, the only counts sent unprobed are 0, the user's own, and the one that is in force.
8. A model that Ollama fitted by itself is not raised until other programs have given back more than they do on a
   calm day, unless the admin seeks more layers. without_sensor.py says what stands in for that with no reading.
9. Fewer layers than the admin's least share mean a refusal. On a retry, only a step down by the filter is refused.
10. A model that was lifted above the limit for lack of RAM stays there under pressure and lessons.

after_failure.py has the rules for retries.
"""

from gpu_scaler.core.decision import Action, Decision
from gpu_scaler.core.state import Cause
from gpu_scaler.policy.after_failure import after_failure
from gpu_scaler.policy.facts import Facts
from gpu_scaler.policy.fresh_load import fresh_load
from gpu_scaler.policy.limits import Limits
from gpu_scaler.policy.making_do import after_making_do, outside_a_claim, the_small_way
from gpu_scaler.policy.proposal import Proposal
from gpu_scaler.policy.stability import stabilise
from gpu_scaler.policy.with_sensor import move_or_keep
from gpu_scaler.policy.without_sensor import blind_proposal


def decide(facts: Facts) -> Decision:
    limits = Limits(facts)
    proposal = _propose(facts, limits)
    proposal = stabilise(facts, limits, proposal)
    return limits.apply(proposal)


def unchanged(facts: Facts) -> Decision:
    """What happens to a request that goes through as it came."""
    if loaded := facts.loaded:
        return Decision(Action.KEEP, loaded.layers, loaded.num_gpu)
    return Decision(Action.LOAD, Limits(facts).allowed_layers, facts.ceiling)


def _propose(facts: Facts, limits: Limits) -> Proposal:
    if facts.failed:
        return after_failure(facts, limits, facts.failed)
    if proposal := outside_a_claim(facts, limits) or the_small_way(facts, limits) or after_making_do(facts, limits):
        return proposal
    user_changed_count = _has_user_changed_count(facts, limits)
    if not limits.room:
        return blind_proposal(facts, limits, user_changed_count)
    if not facts.loaded or user_changed_count:
        return fresh_load(facts, limits, limits.room)
    return move_or_keep(facts, limits, limits.room, facts.loaded)


def _has_user_changed_count(facts: Facts, limits: Limits) -> bool:
    loaded = facts.loaded
    if not loaded or facts.ceiling is None:
        return False
    was_raised = loaded.cause is Cause.USER and limits.allowed_layers > (loaded.num_gpu or 0)
    was_never_weighed = loaded.cause is Cause.OLLAMA and not loaded.reason and limits.allowed_layers > loaded.layers
    fits_now = was_never_weighed and limits.room is not None and limits.room.tolerates(limits.allowed_layers)
    return was_raised or fits_now or limits.allowed_layers < loaded.layers
