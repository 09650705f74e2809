"""Each rule switched off in turn. A rule earns its place by the traces that go worse without it."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from itertools import repeat

from bench.tables import print_table
from differential.changes import changed
from differential.players import WithFilter
from differential.traces import trace_for
from differential.verdict import totals
from gpu_scaler.faults import log

# name -> (a function in the core, a piece of its text, what that reads with the rule off)
RULES = {
    "A calm load is left to Ollama": ("first_load:fresh_load", "_hands_off(facts, room)", "None"),
    "Idle models leave for a load": ("first_load:_would_gain_by_it", "layers > 0", "layers < 0"),
    "Ollama's stale free figure": ("first_load:_is_ollama_behind_the_times", "> CALM_RANGE_BYTES", "> 1 << 60"),
    "No own fit on a full card": ("first_load:_cannot_even_start", "< _LEAST_ROOM_TO_START_BYTES", "< 0"),
    "Growth is pressure": ("moves:is_under_pressure", "return as_much_again_would_not_fit or", "return"),
    "A filled card is pressure": ("moves:is_under_pressure", "memory.is_full and", "False and"),
    "A second step aims lower": ("moves:_for_pressure", "if is_further_step else", "if False else"),
    "Lessons": ("facts:Room.cap", ", *map(self._layers_for, self.lessons)", ""),
    "Own fit only after the program": ("moves:_may_return_to_own_fit", "(has_gone or", "(True or"),
    "Wasted raises double the wait": ("facts:Facts.wait_seconds", "self.state.wasted_raises", "0"),
    "Failed raises stop": ("moves:_for_a_raise", "if raises_keep_failing and", "if False and"),
    "A raise past forgotten models": ("moves:_past_forgotten_models", "(forgotten and", "(False and"),
    "A small job spares a model": ("decide:_beside_a_larger_model", "if facts.loaded or", "if True or"),
    "No wait after a hold": ("decide:_after_making_do", "(loaded and", "(False and"),
    "Models leave for growth": (
        "series:is_filling_up",
        "return free_bytes < room_ahead_bytes(bytes_per_second)",
        "pass",
    ),
    "And at the last moment": ("series:is_filling_up", "growth_bytes > WAVER_BYTES", "False"),
    "An unchanged retry on a roomy card": ("recover:_after_failure", "if can_spare_a_retry and", "if False and"),
}


def _costs(seed, rule):
    """From the worst kind to the mildest, so that two traces compare by the first that differs."""
    log.disabled = True
    with changed(f"gpu_scaler.core.{RULES[rule][0]}", *RULES[rule][1:]) if rule else nullcontext():
        played = WithFilter(trace_for(seed)).play()
    counts = totals(played)
    refusals = counts["growing game refused"] + counts["ordered game refused"]
    layers = sum(ask.layers for scene in played for ask in scene.chats)
    return (counts["lost"], counts["crashes"], refusals, counts["loads"]), layers


def run(_, arguments):
    seeds, rows = range(first := arguments.seed * 1_000_000, first + (arguments.traces or 300)), []
    with ProcessPoolExecutor() as pool:
        with_all = list(pool.map(_costs, seeds, repeat(""), chunksize=25))
        for rule in arguments.rules or RULES:
            pairs = list(zip(with_all, pool.map(_costs, seeds, repeat(rule), chunksize=25), strict=True))
            upsets = [sum(off[0] > on[0] for on, off in pairs), sum(off[0] < on[0] for on, off in pairs)]
            rows.append(
                (rule, *upsets, sum(off[1] < on[1] for on, off in pairs), sum(off[1] > on[1] for on, off in pairs))
            )
    print_table(("Without", "More upsets", "Fewer upsets", "Fewer layers", "More layers"), rows)
