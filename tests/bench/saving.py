"""How long Open WebUI formats the function when it is saved in the editor. Meanwhile it serves nobody."""

import gzip
import time
from pathlib import Path

from bench.tables import print_table
from gpu_scaler.cli.webui import FUNCTION_FILE
from rig.scripted import ScriptedOllama
from rig.webui import OpenWebUI

AS_PLAIN_CODE = Path(__file__).parents[1] / "data/function-4a905f1.py.gz"


def _seconds(webui, source):
    started = time.perf_counter()
    webui.call("/api/v1/utils/code/format", {"code": source})
    return time.perf_counter() - started


def run(folder, arguments):
    sources = {"Plain code": gzip.decompress(AS_PLAIN_CODE.read_bytes()).decode()}
    sources["Modules as text"] = FUNCTION_FILE.read_text()
    with ScriptedOllama() as ollama, OpenWebUI(folder, ollama.url) as webui:
        seconds = {name: sorted(_seconds(webui, source) for _ in range(3))[1] for name, source in sources.items()}
    slowest = max(seconds.values())
    rows = [
        (name, f"{len(sources[name]) // 1000} kB", f"{s:.2f}", f"1/{slowest / s:.0f}") for name, s in seconds.items()
    ]
    print_table(("Function", "Size", "Seconds", "Ratio"), rows)
