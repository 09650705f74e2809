"""Predicted speeds against published measurements of real GPUs, beside llmfit's."""

import json
import re
import subprocess
from pathlib import Path
from statistics import median

from bench.tables import print_table
from rig import hollow, install
from rig.shapes import SHAPES
from vram_estimator import Settings, profile_from_show
from vram_estimator.hardware import parse_gpu_speed, parse_ram_speed
from vram_estimator.pricing import Pricing
from vram_estimator.speed import Speeds, rate_of, traffic_of

MEASURED = json.loads((Path(__file__).parents[1] / "data/real-speeds.json").read_text())
WHOLE, PARTIAL, EXPERTS = "Wholly on the GPU", "Layers in RAM", "Experts in RAM"
_LLMFIT = "1.1.17"
# By a quantisation's start: what takes the place of a hollow model's Q4_K and Q6_K, and llmfit's nearest name.
_KINDS = {
    "Q4": ("Q4_K", "Q6_K", "Q4_K_M"),
    "IQ4": ("IQ4_XS", "Q5_K", "Q4_0"),
    "Q5": ("Q5_K", "Q6_K", "Q5_K_M"),
    "Q6": ("Q6_K", "Q6_K", "Q6_K"),
    "Q8": ("Q8_0", "Q8_0", "Q8_0"),
    "MXFP4": ("Q4_K", "Q6_K", "MXFP4"),
}


def kind_of(row):
    return EXPERTS if row["cpu_expert_blocks"] else PARTIAL if row["layers"] else WHOLE


def _quantisation(row):
    return _KINDS[re.match(r"(?:UD-)?([A-Z]+\d)", row["quantization"])[1]]


def _speeds(row):
    ram = {"ram_bytes_per_second": parse_ram_speed(row["ram"])} if row["ram"] else {}
    return Speeds(parse_gpu_speed(row["gpu"]), **ram)


def predicted(row):
    """Tokens a second, and the range that `estimate` would give."""
    shown, types = hollow.show(SHAPES[row["shape"]]), dict(zip(("Q4_K", "Q6_K"), _quantisation(row), strict=False))
    shown["tensors"] = [tensor | {"type": types.get(tensor["type"], tensor["type"])} for tensor in shown["tensors"]]
    settings = Settings(context=row["context"] or 4096, cpu_expert_blocks=row["cpu_expert_blocks"])
    pricing = Pricing(profile_from_show(shown), settings)
    layers, speeds = row["layers"] or pricing.total_layers, _speeds(row)
    return 1 / speeds.token_seconds(traffic_of(pricing, layers, row["filled_tokens"])), rate_of(pricing, layers, speeds)


def _by_llmfit(row, folder):
    """It is given the same bandwidths. It takes no count of layers."""
    speeds = _speeds(row)
    machine = {"total_ram_gb": 64, "unified_memory": False, "ddr_bandwidth_gbps": speeds.ram_bytes_per_second / 1e9}
    machine["gpu_memory_bandwidth_gbps"] = speeds.gpu_bytes_per_second / 1e9
    (profile := folder / "machine.json").write_text(
        json.dumps({"schema_version": 1, "name": "machine", "hardware": machine})
    )
    command = [install.program("llmfit", _LLMFIT) / "llmfit", "--no-dashboard", "--json", "--profile", profile, "plan"]
    command += [row["hub"], "--context", str(row["context"] or 4096), "--quant", _quantisation(row)[2]]
    plan = json.loads(subprocess.run(command, env={"HOME": folder}, capture_output=True, check=True).stdout)
    path = "gpu" if kind_of(row) == WHOLE else "cpu_offload"
    return next(each["estimated_tps"] for each in plan["run_paths"] if each["path"] == path)


def run(folder, arguments):
    rows, errors = [], []
    for row in MEASURED:
        true, (ours, rate), theirs = row["tokens_per_second"], predicted(row), _by_llmfit(row, folder)
        rows.append((row["model"], row["gpu"], kind_of(row), true, f"{ours:.1f}", f"{theirs:.1f}"))
        errors.append((kind_of(row), abs(ours / true - 1), abs(theirs / true - 1), rate.least <= true <= rate.most))
    print_table(("Model", "GPU", "Placement", "Measured", "Ours", "llmfit's"), rows)
    groups = {kind: (kind,) for kind in (WHOLE, PARTIAL, EXPERTS)}
    summary = []
    for name, kinds in (groups | {"Partly offloaded": (PARTIAL, EXPERTS), "All": tuple(groups)}).items():
        _, ours, theirs, within = zip(*(each for each in errors if each[0] in kinds), strict=True)
        summary.append((name, len(ours), f"{median(ours):.0%}", f"{median(theirs):.0%}", sum(within)))
    print_table(("", "Measurements", "Our median error", "llmfit's", "Within our range"), summary)
