"""Each rule switched off in turn. A rule earns its place by the traces that go worse without it."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import repeat

from bench.tables import print_table
from differential.changes import changed, compared
from differential.players import WithFilter
from differential.traces import trace_for
from differential.verdict import totals
from gpu_scaler.faults import log

# name -> (a function in the core, a piece of its text, what that reads with the rule off)
RULES = {
    "A calm load is left to Ollama": ("first_load:fresh_load", "_hands_off(facts, room)", "None"),
    "Idle models leave for a load": ("first_load:_would_gain_by_it", "layers > 0", "layers < 0"),
    "Ollama's stale free figure": ("first_load:_would_be_squeezed_in", "> CALM_RANGE_BYTES", "> 1 << 60"),
    "No own fit on a full card": ("first_load:_cannot_even_start", "< _LEAST_ROOM_TO_START_BYTES", "< 0"),
    "Growth is pressure": ("moves:is_under_pressure", "return is_squeezed or", "return"),
    "A filled card is pressure": ("moves:is_under_pressure", "memory.is_full and", "False and"),
    "Lessons": ("facts:Room.cap", ", *map(self._layers_for, self.lessons)", ""),
    "Own fit only after the program": ("moves:_may_return_to_own_fit", "(has_gone or", "(True or"),
    "Wasted raises double the wait": ("facts:Facts.wait_seconds", "self.state.wasted_raises", "0"),
    "A raise past forgotten models": ("moves:_past_forgotten_models", "(forgotten and", "(False and"),
    "A small job spares a model": ("decide:_beside_a_larger_model", "if facts.loaded or", "if True or"),
    "No wait after a hold": ("decide:_after_making_do", "(loaded and", "(False and"),
    "Models leave for growth": ("series:is_filling_up", "grown_bytes > WAVER_BYTES", "False"),
    "Context goes before layers": ("resize:cheapest", "if decision.occupant or", "if True or"),
    "An unchanged retry on a roomy card": ("recover:_after_failure", "if can_spare_a_retry and", "if False and"),
}


def _change(rule):
    where, old, new = RULES[rule]
    return f"gpu_scaler.core.{where}", old, new


def _costs(seed):
    """The upsets go from the worst kind to the mildest, so that two traces compare by the first that differs."""
    played = WithFilter(trace_for(seed)).play()
    counts = totals(played)
    refusals = counts["growing game refused"] + counts["ordered game refused"]
    layers = sum(ask.layers for scene in played for ask in scene.chats)
    return (counts["lost"], counts["crashes"], refusals, counts["loads"]), layers


def _without_each(seed, rules):
    """By rule, the costs with it and without it. A trace is played again only for the rules that had a say in it."""
    log.disabled, had_a_say, pairs = True, set(), {}
    # The source is looked up by a function's code, so that is done before any is replaced.
    for rule in rules:
        changed(*_change(rule))
    with ExitStack() as stack:
        for rule in rules:
            stack.enter_context(compared(*_change(rule), partial(had_a_say.add, rule)))
        with_all = _costs(seed)
    for rule in had_a_say:
        with changed(*_change(rule)):
            pairs[rule] = with_all, _costs(seed)
    return pairs


def run(_, arguments):
    seeds = range(first := arguments.seed * 1_000_000, first + (arguments.traces or 1000))
    rules, rows = arguments.rules or list(RULES), []
    with ProcessPoolExecutor() as pool:
        played = list(pool.map(_without_each, seeds, repeat(rules), chunksize=25))
    for rule in rules:
        pairs = [each[rule] for each in played if rule in each]
        worse = sum(off[0] > on[0] for on, off in pairs)
        better = sum(off[0] < on[0] for on, off in pairs)
        slower = sum(off[1] < on[1] for on, off in pairs)
        faster = sum(off[1] > on[1] for on, off in pairs)
        rows.append((rule, len(pairs), worse, better, slower, faster))
    print_table(("Without", "Had a say in", "More upsets", "Fewer upsets", "Fewer layers", "More layers"), rows)
