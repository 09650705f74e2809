import argparse
import sys
import tempfile
from pathlib import Path

from bench import (
    accuracy,
    answers,
    busy,
    day,
    fits,
    fleet,
    harm,
    memory,
    overhead,
    page,
    quiet,
    real_speeds,
    saving,
    serve,
    speed,
    stand_in,
    status,
    varied,
)
from rig import install
from rig.shapes import SHAPES

PARTS = {
    "day": day,
    "busy": busy,
    "accuracy": accuracy,
    "varied": varied,
    "fits": fits,
    "speed": speed,
    "real-speeds": real_speeds,
    "overhead": overhead,
    "serve": serve,
    "page": page,
    "memory": memory,
    "status": status,
    "quiet": quiet,
    "stand-in": stand_in,
    "harm": harm,
    "fleet": fleet,
    "answers": answers,
    "saving": saving,
}

parser = argparse.ArgumentParser("scripts/bench", description="Prints the figures that tests/bench/README.md explains.")
parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument(
    "--fresh",
    nargs="*",
    metavar="SHAPE",
    help="accuracy, quiet: load these shapes, or all, instead of reading the record",
)
parser.add_argument(
    "--record", action="store_true", help="accuracy, quiet, answers, stand-in: write what was measured to tests/data"
)
parser.add_argument("--traces", type=int, help="harm: how many to play")

parser.add_argument("--real", action="store_true", help="harm: play them on real Open WebUI and real Ollama")
parser.add_argument("--windows", action="store_true", help="day, harm: on a card as Windows runs it")
parser.add_argument("--ways", nargs="*", choices=(*day.WAYS, *busy.WAYS), help="day, busy: play only these")
parser.add_argument("--requests", type=int, default=50_000, help="memory: how many to send")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS) or set(arguments.fresh or ()) - set(SHAPES):
    parser.error(f"unknown: {', '.join(unknown)}")
if reason := install.why_unavailable():
    sys.exit(f"Cannot benchmark: {reason}.")
for name in arguments.parts or PARTS:
    print(f"\n## {name}" + ("" if PARTS[name] is real_speeds else " (simulated card)"), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        PARTS[name].run(Path(folder), arguments)
