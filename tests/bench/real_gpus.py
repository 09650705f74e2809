"""The estimate beside the buffer sizes in public logs of real GPUs."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bench.tables import print_table
from rig import hollow
from rig.card import GIB, MIB
from rig.shapes import NEMOTRON_NANO, SHAPES, Shape, nemotron
from vram_estimator import Settings, estimate, profile_from_show
from vram_estimator.settings import resolve

LOGS = json.loads((Path(__file__).parents[1] / "data/real-gpus.json").read_text())
LOGGED_SHAPES = SHAPES | {
    "gpt-oss-120b": replace(SHAPES["gpt-oss-20b"], arch="gptoss", blocks=36, experts=128),
    "qwen3-32b": Shape("qwen3", 64, 5120, 25600, 64, 8, 128, 151936, 131072),
    "qwen3.5-4b": replace(SHAPES["qwen3.5-9b"], width=2560, feed_forward=9216, tied=True),
    "nemotron-30b-a3b-mtp": replace(
        SHAPES["nemotron-30b-a3b"],
        blocks=53,
        keys=nemotron(NEMOTRON_NANO + "P", 2, 1856, 4096) | {"nextn_predict_layers": 1},
    ),
}


class Comparison(NamedTuple):
    logged_mib: float
    error_mib: float
    cautious: bool


def compare(log):
    """The logged files are not quantised like the hollow shapes, so the weights are taken as logged."""
    profile = profile_from_show(hollow.show(LOGGED_SHAPES[log["shape"]]))
    # The logs that name no Ollama are of a llama-server from before 0.40.
    settings = Settings(**{"ollama_version": "0.32.15"} | log["settings"])
    found, logged = estimate(profile, settings, log["layers"], [n * GIB for n in log.get("cards", ())]), log["mib"]
    buffers_mib = logged["kv"] + logged["compute"]
    error_mib = (found.kv_bytes + found.compute_bytes) / MIB - buffers_mib
    weights_mib = logged["weights"] or found.weights_bytes / MIB
    return Comparison(weights_mib + buffers_mib, error_mib, not resolve(profile, settings).measured)


def report():
    rows = []
    for log in LOGS:
        logged_mib, error_mib, cautious = compare(log)
        cache = log["settings"].get("kv_cache_type", "f16")
        error = f"{round(error_mib):+d} ({100 * error_mib / logged_mib:+.1f}%){', cautious' if cautious else ''}"
        rows.append(
            (
                log["model"],
                log["gpu"],
                f"{log['settings']['context']}, {cache}",
                log["layers"],
                round(logged_mib),
                error,
            )
        )
    print_table(("Model", "GPU", "Context, cache", "Layers", "Logged MiB", "Error in MiB"), rows)
