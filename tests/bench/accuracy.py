"""The estimator's error against recorded or fresh loads."""

import json
import math
import statistics
from collections import defaultdict
from functools import cache
from pathlib import Path

from bench import real_gpus
from bench.loads import LLAMA_SERVER, on_later_ollama, on_llama_server, on_ollama
from bench.tables import print_table
from rig import hollow, install
from rig.card import GIB, MIB
from rig.shapes import HELD_OUT, LATER_HELD_OUT, OLDER_SHAPES, SHAPES
from vram_estimator import Settings, profile_from_show
from vram_estimator.answers import as_launched
from vram_estimator.pricing import Pricing

RECORD = Path(__file__).parents[1] / "data/loads.jsonl"
LATER_RECORD = RECORD.with_name("loads-later.jsonl")
ROOMY_CARD = 256 * GIB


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
        predicted_tokens=load.get("drafted") or 0,
        under_ollama=load["version"] != LLAMA_SERVER,
    )
    profile = profile_of(load["shape"])
    return Pricing(profile, as_launched(profile, settings, [ROOMY_CARD]))


def recorded_loads(files=(RECORD, LATER_RECORD)):
    loads = []
    for file in files:
        columns, *rows = map(json.loads, file.read_text().splitlines())
        loads += [dict(zip(columns, row, strict=True)) for row in rows]
    return loads


def record(loads, file):
    file.write_text("".join(json.dumps(row) + "\n" for row in [list(loads[0]), *(list(x.values()) for x in loads)]))


def engine_of(load, run):
    if load["version"] == LLAMA_SERVER:
        return "llama-server b9222"
    return f"Ollama {load['version']}" if run.few_logits else str(run.engine)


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
    held_out = HELD_OUT | LATER_HELD_OUT
    shapes = errors_by(
        loads, lambda load, run: (engine_of(load, run), "held out" if load["shape"] in held_out else "tuned on")
    )
    print_table(("Engine", "Shapes", *figures), rows(shapes))
    architectures = errors_by(loads, lambda load, run: (SHAPES[load["shape"]].arch, engine_of(load, run)))
    print_table(("Architecture", "Engine", *figures), rows(architectures))


def fresh_loads(folder, names, seed):
    if install.USES_LLAMA_SERVER:
        return list(on_later_ollama(folder, names, seed, 3))
    older = [name for name in names if name in OLDER_SHAPES]
    return [load for name in older for on in (on_ollama, on_llama_server) for load in on(folder, name, seed, 3)]


def run(folder, arguments):
    if arguments.fresh is None and not arguments.record:
        report(recorded_loads())
        real_gpus.report()
        return
    names, file = arguments.fresh or list(SHAPES), LATER_RECORD if install.USES_LLAMA_SERVER else RECORD
    fresh = fresh_loads(folder, names, arguments.seed)
    if arguments.record:
        measured_again = {(load["shape"], load["version"]) for load in fresh}
        kept = [load for load in recorded_loads([file]) if (load["shape"], load["version"]) not in measured_again]
        record(kept + fresh, file)
    report(fresh)
