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

RULES = {
    "Lessons": ("gpu_scaler.policy.room:Room.cap", ", *map(self._layers_for, self.lessons)", ""),
    "88%": ("gpu_scaler.policy.with_sensor:_for_pressure", "if is_further_step else", "if False else"),
    "Swing": ("gpu_scaler.core.cards:Memory.braced_for", "full.free_bytes - margin", "full.free_bytes"),
}


def _costs(seed, rule):
    """From the worst kind to the mildest, so that two traces compare by the first that differs."""
    log.disabled = True
    with changed(*RULES[rule]) if rule else nullcontext():
        played = WithFilter(trace_for(seed)).play()
    counts = totals(played)
    refusals = counts["growing game refused"] + counts["ordered game refused"]
    layers = sum(ask.layers for scene in played for ask in scene.chats)
    return (counts["lost"], counts["crashes"], refusals, counts["loads"]), layers


def run(_, arguments):
    seeds, rows = range(first := arguments.seed * 1_000_000, first + (arguments.traces or 300)), []
    with ProcessPoolExecutor() as pool:
        with_all = list(pool.map(_costs, seeds, repeat(""), chunksize=25))
        for rule in RULES:
            pairs = list(zip(with_all, pool.map(_costs, seeds, repeat(rule), chunksize=25), strict=True))
            upsets = [sum(off[0] > on[0] for on, off in pairs), sum(off[0] < on[0] for on, off in pairs)]
            rows.append(
                (rule, *upsets, sum(off[1] < on[1] for on, off in pairs), sum(off[1] > on[1] for on, off in pairs))
            )
    print_table(("Without", "More upsets", "Fewer upsets", "Fewer layers", "More layers"), rows)
