"""Every hollow shape on a quiet card where it fits and on one where it does not, with no filter and with it."""

import json
import random
import re
from pathlib import Path

from bench.accuracy import profile_of
from bench.tables import print_table
from rig import hollow, install, oracles
from rig.card import GIB, MIB, Card
from rig.page import Page
from rig.shapes import SHAPES
from rig.webui import OpenWebUI
from vram_estimator import Settings, estimate

RECORD = Path(__file__).parents[1] / "data/own-fits.jsonl"
DRIVER, DESKTOP = 300 * MIB, 300 * MIB
SAID = re.compile(r"(?:(\d+) of \d+|all (\d+)) layers on the GPU(, with experts in RAM)?")


def chat_shapes():
    """llama.cpp refuses a file with the vision tower inside, unless it has Ollama's patch."""
    return [name for name, s in SHAPES.items() if not {"pooling_type", "vision.block_count"} & set(s.keys)]


def cases(name, seed):
    """(context, the card's size)"""
    rng = random.Random(f"quiet {name} {seed}")
    for share in (rng.uniform(1.2, 2.5), rng.uniform(0.45, 0.85)):
        context = min(SHAPES[name].context, rng.choice([4096, 16384, 65536]))
        whole = estimate(profile_of(name), Settings(context=context), -1).gpu_bytes
        yield context, (int(share * whole) + GIB + DESKTOP) // MIB * MIB


def without_filter(server, name, context):
    options = {"num_ctx": context, "num_predict": 2, "temperature": 0} | hollow.QUICK_LOAD
    body = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "stream": False, "options": options}
    if not server.http.post("/api/chat", json=body).is_success:
        return None
    row = server.resident()[f"{name}:latest"]
    found = {"layers": server.layers, "experts_in_ram": server.experts_in_ram, "gpu_bytes": server.card.held - DRIVER}
    server.unload()
    return found | {"size": row["size"], "size_vram": row["size_vram"]}


def with_filter(webui, server, name, context):
    """Whether both replies were whole, and what the status lines and the report said of the layers."""
    webui.prepare(server.url, cooldown_seconds=0)
    server.mark()
    with Page(webui) as page:
        chat = page.chat(f"{name}:latest", num_ctx=context, **hollow.SHORT_REPLY, **hollow.QUICK_LOAD)
        replies = [chat.ask("Hi") for _ in range(2)]
        report = page.chat(f"{name}:latest").ask("gpu-scaler status").text
    lines = [*(status for reply in replies for status in reply.statuses), report]
    said = {(int(some or every), bool(experts)) for line in lines for some, every, experts in SAID.findall(line)}
    return all(reply.whole for reply in replies), said


def run(folder, arguments):
    if not install.USES_LLAMA_SERVER:
        print("This part is for Ollama 0.30 and later. Set GPU_SCALER_OLLAMA=built.")
        return
    rows, recorded, names = [], [], arguments.fresh or chat_shapes()
    with OpenWebUI(folder / "webui", "http://127.0.0.1:1", Card(folder / "ollama/card")) as webui:
        for name in names:
            hollow.install(name, folder / "models")
            for context, total in cases(name, arguments.seed):
                with oracles.hollow_ollama(folder, total=total) as server:
                    server.card.set(runtime=DRIVER, other=DESKTOP)
                    if not (plain := without_filter(server, name, context)):
                        print(f"With no filter, {name} does not answer at {context} on {total // MIB} MiB.")
                        continue
                    whole, said = with_filter(webui, server, name, context)
                    loads, logged = len(server.loads), (server.layers, server.experts_in_ram)
                recorded.append({"shape": name, "context": context, "free_bytes": total - DESKTOP} | plain)
                rows.append((whole, loads == 1, logged[0] >= plain["layers"], said == {logged}))
                if not all(rows[-1]):
                    print(
                        f"{name} at {context} on {total // MIB} MiB: {loads} loads, {logged}, said {said}",
                        flush=True,
                    )
    head = ("Cases", "Both replies whole", "One load", "At least no filter's layers", "Status agrees with the log")
    print_table(head, [(len(rows), *map(sum, zip(*rows, strict=True)))])
    if arguments.record:
        kept = [row for row in map(json.loads, RECORD.read_text().splitlines()) if row["shape"] not in names]
        RECORD.write_text("".join(json.dumps(row) + "\n" for row in kept + recorded))
