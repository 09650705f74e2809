"""Seeded traces, each played with no filter and with default valves: in memory, or on the real stack."""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from typing import NamedTuple

from bench.tables import print_table
from differential.players import NoFilter, WithFilter
from differential.real import compare, real_trace
from differential.traces import trace_for
from differential.verdict import HARMS, asks_to_step_in, harms, nothing_fails, sudden_refusals, totals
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


class Summary(NamedTuple):
    seed: int
    has_sensor: bool
    is_timed: bool
    theirs: Counter
    ours: Counter
    harms: list[str]
    refusals: list[str]


def _summary(trace, plain, filtered, found):
    is_timed, refusals = nothing_fails(plain) and not asks_to_step_in(trace), sudden_refusals(trace, plain, filtered)
    return Summary(trace.seed, trace.has_sensor, is_timed, totals(plain), totals(filtered), found, refusals)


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
    played = []
    for each in _summaries(seeds, folder, arguments.real, arguments.windows):
        if each.harms:
            print(f"trace {each.seed}: {', '.join(each.harms)}", flush=True)
        played.append(each)
    groups = {
        "With a sensor": [e for e in played if e.has_sensor],
        "With none": [e for e in played if not e.has_sensor],
    }
    print_table(
        ("", "Traces", "Timed", *map(str.capitalize, HARMS)),
        [
            (
                name,
                len(group),
                sum(each.is_timed for each in group),
                *(sum(harm in each.harms for each in group) for harm in HARMS),
            )
            for name, group in groups.items()
        ],
    )
    _print_waits([(each.theirs["seconds"], each.ours["seconds"]) for each in played if each.is_timed])
    causes = Counter(cause for each in played for cause in each.refusals)
    print_table(("A sudden game is refused only with the filter, for", "Times"), causes.most_common())
    theirs, ours = sum((each.theirs for each in played), Counter()), sum((each.ours for each in played), Counter())
    rows = [(name, *(each[key] for key in _FIGURES)) for name, each in (("No filter", theirs), ("GPU Scaler", ours))]
    print_table(("", *_FIGURES.values()), rows)
