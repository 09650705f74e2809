"""Seeded traces, each played with no filter and with default valves: in memory, or on the real stack."""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat

from bench.tables import print_table
from differential.players import NoFilter, WithFilter
from differential.real import compare, real_trace
from differential.traces import trace_for
from differential.verdict import HARMS, asks_to_step_in, harms, nothing_fails, totals
from gpu_scaler.faults import log
from rig.card import Card
from rig.webui import OpenWebUI

_FIGURES = {
    "lost": "Replies lost",
    "crashes": "Crashes",
    **{f"{kind} game refused": f"Refused: {kind} games" for kind in ("growing", "sudden", "ordered")},
    "spills": "Replies that spilled",
    "spills while idle": "Pauses that ended in a spill",
    "loads": "Loads",
}


def _summary(trace, plain, filtered, found):
    return trace.seed, nothing_fails(plain) and not asks_to_step_in(trace), totals(plain), totals(filtered), found


def _in_memory(seed, spills):
    log.disabled, trace = True, trace_for(seed, spills=spills)
    plain, filtered = NoFilter(trace).play(), WithFilter(trace).play()
    return _summary(trace, plain, filtered, harms(trace, plain, filtered))


def _summaries(seeds, folder, is_real, spills):
    if not is_real:
        with ProcessPoolExecutor() as pool:
            yield from pool.map(_in_memory, seeds, repeat(spills), chunksize=25)
        return
    card = Card(folder / "card")
    with OpenWebUI(folder / "webui", "http://127.0.0.1:1", card) as webui:
        for trace in (real_trace(seed, spills=spills) for seed in seeds):
            yield _summary(trace, *compare(trace, webui, card, folder / "ollama", folder / "models"))


def _print_waits(waits):
    """Of the traces in which nothing fails with no filter."""
    sums = [sum(theirs for theirs, _ in waits), sum(ours for _, ours in waits)]
    sums += [sum(max(0, sign * (ours - theirs)) for theirs, ours in waits) for sign in (1, -1)]
    heads = (
        "Timed traces",
        "Seconds with no filter",
        "With GPU Scaler",
        "Lost in some",
        "Won in others",
    )
    print_table(heads, [(len(waits), *(f"{each:,.0f}" for each in sums))])


def run(folder, arguments):
    seeds = range(first := arguments.seed * 1_000_000, first + (arguments.traces or 10_000))
    harmed, theirs, ours, waits = Counter(), Counter(), Counter(), []
    for seed, is_timed, plain, filtered, found in _summaries(seeds, folder, arguments.real, arguments.windows):
        if found:
            print(f"trace {seed}: {', '.join(found)}", flush=True)
        harmed.update(found)
        theirs, ours = theirs + plain, ours + filtered
        waits += [(plain["seconds"], filtered["seconds"])] * is_timed
    print_table(("Traces", *map(str.capitalize, HARMS)), [(len(seeds), *map(harmed.__getitem__, HARMS))])
    _print_waits(waits)
    rows = [(name, *(each[key] for key in _FIGURES)) for name, each in (("No filter", theirs), ("GPU Scaler", ours))]
    print_table(("", *_FIGURES.values()), rows)
