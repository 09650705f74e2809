"""Seeded traces, each played in memory with no filter and with default valves."""

from collections import Counter

from bench.tables import print_table
from differential.players import NoFilter, WithFilter
from differential.traces import trace_for
from differential.verdict import harms, stayed_calm

HARMS = ("extra load", "extra eviction", "lost layer", "lost reply", "does not settle")


def run(_, arguments):
    counts, first = Counter(), arguments.seed * 1_000_000
    for seed in range(first, first + arguments.traces):
        trace = trace_for(seed)
        plain, filtered = NoFilter(trace).play(), WithFilter(trace).play()
        if found := harms(trace, plain, filtered):
            print(f"trace {seed}: {', '.join(found)}", flush=True)
        counts.update(found)
        counts["calm"] += stayed_calm(trace, plain)
        counts["lost with none"] += sum(not turn.is_whole for turn in plain)
        counts["lost with it"] += sum(not turn.is_whole for turn in filtered)
    head = ("Traces", "Calm", *map(str.capitalize, HARMS), "Replies lost: no filter", "GPU Scaler")
    print_table(
        head, [(arguments.traces, *(counts[key] for key in ("calm", *HARMS, "lost with none", "lost with it")))]
    )
