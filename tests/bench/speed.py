"""The estimator's cost, as ratios to llama-fit-params in the same run."""

import os
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from bench.tables import print_table
from rig import hollow, oracles
from rig.card import GIB, Card
from rig.shapes import SHAPES
from vram_estimator import Settings, fit, profile_from_file

# A child's peak memory starts at its parent's, so a small process goes in between.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def seconds(work, times):
    def once():
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(times))


def run(folder, arguments):
    shape = SHAPES["llama-8b"]
    model, card = hollow.write_gguf(shape, folder / "model.gguf"), Card(folder / "card", 4 * GIB)
    command = [Path(sys.executable).with_name("gpu-scaler"), "estimate", model, "--ctx", "8k", "--vram", "4GB"]
    # An installed package has its bytecode.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    reference = seconds(lambda: oracles.fit_params(card, "-m", model, "-c", 8192), 5)
    profile = profile_from_file(model)
    one_fit = seconds(lambda: fit(profile, Settings(context=8192), [4 * GIB]), 200)
    whole = seconds(lambda: subprocess.run(command, env=env, capture_output=True, check=True), 9)
    peak_mb = int(subprocess.check_output([sys.executable, "-c", PEAK, *command], env=env)) * 1024 / 1e6
    files = [hollow.write_gguf(replace(shape, vocab=512, blocks=n), folder / f"{n}.gguf") for n in (64, 640)]
    small, large = (seconds(lambda f=f: fit(profile_from_file(f), Settings(), [40 * GIB]), 15) for f in files)
    rows = [
        ("llama-fit-params", f"{reference:.2f} s", ""),
        ("A fit from a loaded profile", f"{1000 * one_fit:.2f} ms", f"{reference / one_fit:.0f} times faster"),
        ("The whole command", f"{whole:.2f} s, {peak_mb:.0f} MB", f"{whole / reference:.2f} of its time"),
        (
            "Ten times the tensors",
            f"{1000 * small:.0f} to {1000 * large:.0f} ms",
            f"{large / small:.1f} times the cost",
        ),
    ]
    print_table(("Measure", "Median", "Ratio"), rows)
