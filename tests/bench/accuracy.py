"""The estimator's error against recorded or fresh loads."""

import json
import math
import statistics
from collections import defaultdict
from functools import cache
from pathlib import Path

from bench.loads import LLAMA_SERVER, on_llama_server, on_ollama
from bench.tables import print_table
from rig import hollow
from rig.card import MIB
from rig.shapes import HELD_OUT, SHAPES
from vram_estimator import Settings, profile_from_show
from vram_estimator.pricing import Pricing

RECORD = Path(__file__).parents[1] / "data/loads.jsonl"


@cache
def profile_of(name):
    return profile_from_show(hollow.show(SHAPES[name]))


def pricing_for(load):
    settings = Settings(
        context=load["context"],
        batch=load["batch"],
        parallel=load["parallel"],
        flash_attention=load["flash"],
        kv_cache_type=load["kv"],
        ollama_version=load["version"],
    )
    return Pricing(profile_of(load["shape"]), settings)


def recorded_loads():
    columns, *rows = map(json.loads, RECORD.read_text().splitlines())
    return [dict(zip(columns, row, strict=True)) for row in rows]


def record(loads):
    RECORD.write_text("".join(json.dumps(row) + "\n" for row in [list(loads[0]), *(list(x.values()) for x in loads)]))


def errors_by(loads, key):
    """Signed errors in percent, grouped by `key(load, run)`."""
    groups = defaultdict(list)
    for load in loads:
        pricing = pricing_for(load)
        found = pricing.estimate(load["layers"])
        parts = (found.weights_bytes, found.kv_bytes, found.compute_bytes)
        # llama-fit-params rounds each part down to whole MiB.
        estimated = sum(part // MIB * MIB for part in parts) if load["version"] == LLAMA_SERVER else sum(parts)
        groups[key(load, pricing.run)].append(100 * (estimated / load["gpu_bytes"] - 1))
    return groups


def summary(errors):
    """The median and the 95th percentile of the absolute error, and the lowest signed one."""
    sizes = sorted(map(abs, errors))
    return statistics.median(sizes), sizes[math.ceil(0.95 * len(sizes)) - 1], min(errors)


def report(loads):
    def rows(groups):
        return [(*key, len(errors), *(f"{x:.2f}%" for x in summary(errors))) for key, errors in sorted(groups.items())]

    figures = ("Loads", "Median", "95th percentile", "Lowest")
    shapes = errors_by(loads, lambda load, run: (run.engine, "held out" if load["shape"] in HELD_OUT else "tuned on"))
    print_table(("Engine", "Shapes", *figures), rows(shapes))
    print_table(
        ("Architecture", "Engine", *figures),
        rows(errors_by(loads, lambda load, run: (SHAPES[load["shape"]].arch, run.engine))),
    )


def run(folder, arguments):
    loads = recorded_loads()
    if arguments.fresh is not None or arguments.record:
        names = arguments.fresh or list(SHAPES)
        fresh = [
            load
            for name in names
            for on in (on_ollama, on_llama_server)
            for load in on(folder, name, arguments.seed, 3)
        ]
        if arguments.record:
            record([load for load in loads if load["shape"] not in names] + fresh)
        loads = fresh
    report(loads)
