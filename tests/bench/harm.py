"""Seeded traces, each played with no filter and with default valves: in memory, or on the real stack."""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from bench.tables import print_table
from differential.players import NoFilter, WithFilter
from differential.real import compare, real_trace
from differential.traces import trace_for
from differential.verdict import HARMS, harms, stayed_calm, totals
from gpu_scaler.faults import log
from rig.card import Card
from rig.webui import OpenWebUI

_FIGURES = {
    "lost": "Replies lost",
    "crashes": "Crashes",
    **{f"{kind} game refused": f"Refused: {kind} games" for kind in ("growing", "sudden", "ordered")},
    "loads": "Loads",
}


def _summary(trace, plain, filtered, found):
    return trace.seed, stayed_calm(trace, plain), totals(plain), totals(filtered), found


def _in_memory(seed):
    log.disabled, trace = True, trace_for(seed)
    plain, filtered = NoFilter(trace).play(), WithFilter(trace).play()
    return _summary(trace, plain, filtered, harms(trace, plain, filtered))


def _summaries(seeds, folder, is_real):
    if not is_real:
        with ProcessPoolExecutor() as pool:
            yield from pool.map(_in_memory, seeds, chunksize=50)
        return
    card = Card(folder / "card")
    with OpenWebUI(folder / "webui", "http://127.0.0.1:1", card) as webui:
        for trace in map(real_trace, seeds):
            yield _summary(trace, *compare(trace, webui, card, folder / "ollama", folder / "models"))


def run(folder, arguments):
    seeds = range(first := arguments.seed * 1_000_000, first + (arguments.traces or 10_000))
    harmed, theirs, ours, calm = Counter(), Counter(), Counter(), 0
    for seed, was_calm, plain, filtered, found in _summaries(seeds, folder, arguments.real):
        if found:
            print(f"trace {seed}: {', '.join(found)}", flush=True)
        harmed.update(found)
        theirs, ours, calm = theirs + plain, ours + filtered, calm + was_calm
    print_table(("Traces", "Calm", *map(str.capitalize, HARMS)), [(len(seeds), calm, *map(harmed.__getitem__, HARMS))])
    rows = [(name, *(each[key] for key in _FIGURES)) for name, each in (("No filter", theirs), ("GPU Scaler", ours))]
    print_table(("", *_FIGURES.values()), rows)
