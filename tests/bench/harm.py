"""Seeded traces, each played with no filter and with default valves: in memory, or on the real stack."""

from collections import Counter

from bench.tables import print_table
from differential.players import NoFilter, WithFilter
from differential.real import compare, real_trace
from differential.traces import trace_for
from differential.verdict import harms, stayed_calm
from rig.card import Card
from rig.webui import OpenWebUI

HARMS = ("extra load", "extra eviction", "lost layer", "lost reply", "does not settle")
# The rig cannot load a vision tower from inside a weights file, and larger models take too long.
REAL_SHAPES = ("llama-1b", "qwen3-1.7b", "llama-3b", "llama-8b", "qwen3-8b", "gemma3-12b", "qwen3-14b", "gpt-oss-20b")


def _in_memory(seeds):
    for trace in map(trace_for, seeds):
        plain, filtered = NoFilter(trace).play(), WithFilter(trace).play()
        yield trace, plain, filtered, harms(trace, plain, filtered)


def _on_the_real_stack(seeds, folder):
    card = Card(folder / "card")
    with OpenWebUI(folder / "webui", "http://127.0.0.1:1", card) as webui:
        for trace in (real_trace(seed, shapes=REAL_SHAPES) for seed in seeds):
            yield trace, *compare(trace, webui, card, folder / "ollama", folder / "models")


def run(folder, arguments):
    counts, seeds = Counter(), range(first := arguments.seed * 1_000_000, first + arguments.traces)
    for trace, plain, filtered, found in _on_the_real_stack(seeds, folder) if arguments.real else _in_memory(seeds):
        if found:
            print(f"trace {trace.seed}: {', '.join(found)}", flush=True)
        counts.update(found)
        counts["calm"] += stayed_calm(trace, plain)
        counts["lost with none"] += sum(not turn.is_whole for turn in plain)
        counts["lost with it"] += sum(not turn.is_whole for turn in filtered)
    head = ("Traces", "Calm", *map(str.capitalize, HARMS), "Replies lost: no filter", "GPU Scaler")
    figures = (counts[key] for key in ("calm", *HARMS, "lost with none", "lost with it"))
    print_table(head, [(arguments.traces, *figures)])
