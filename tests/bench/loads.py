"""Seeded loads of hollow models on the real engines: the measurements that the estimator is judged by."""

import random
import subprocess
import sys

from rig import hollow, install, oracles
from rig.card import GIB, Card
from rig.shapes import SHAPES

# llama.cpp b9222 stands in for the engine of this version.
LLAMA_SERVER = "0.30.0"
# (flash attention, KV cache type, parallel slots). A quantised cache needs flash attention.
SERVERS = [(None, "f16", 1), (False, "f16", 1), (True, "q8_0", 1), (True, "q4_0", 2), (False, "f16", 3)]
LATER_SERVERS = [(None, "f16", 1), (False, "f16", 1), (True, "q8_0", 1), (True, "q4_0", 2)]
OPTIONS = {"context": "num_ctx", "batch": "num_batch", "layers": "num_gpu", "drafted": "draft_num_predict"}


def cases(name, seed, count):
    shape, rng = SHAPES[name], random.Random(f"{name} {seed}")
    total = shape.blocks + 1
    for index in range(count):
        yield {
            "context": min(shape.context, rng.choice([2048, 4096, 6000, 8192, 16384, 32768])),
            "batch": rng.choice([256, 512, 512, 512, 1024]),
            "layers": [rng.randint(1, total - 2), total, rng.randint(total // 2, total - 1)][index % 3],
        }


def later_cases(name, seed, count):
    shape, rng = SHAPES[name], random.Random(f"later {name} {seed}")
    for case in cases(name, seed, count):
        context = min(shape.context, rng.choice([case["context"]] * 3 + [65536]))
        drafted = rng.choice([None, 2, 4]) if "nextn_predict_layers" in shape.keys else None
        yield case | {"context": context, "batch": rng.choice([case["batch"], None]), "drafted": drafted}


def on_ollama(folder, name, seed, count):
    hollow.install(name, folder / "models")
    for flash, kv, parallel in SERVERS:
        with oracles.hollow_ollama(folder, flash, kv, parallel) as server:
            for case in cases(name, (seed, flash, kv, parallel), count):
                options = {"num_ctx": case["context"], "num_batch": case["batch"], "num_gpu": case["layers"]}
                held = oracles.ollama_load(server, name, options)
                if held:
                    settings = {"flash": flash, "kv": kv, "parallel": parallel, "version": install.PACKAGED_OLLAMA}
                    yield {"shape": name, **settings, **case, "gpu_bytes": held[0]}


def on_later_ollama(folder, names, seed, count):
    """On the Ollama in GPU_SCALER_OLLAMA. Half of the loads leave the batch to it."""
    # llama.cpp refuses a file with the vision tower inside, unless it has Ollama's patch.
    names = [name for name in names if "vision.block_count" not in SHAPES[name].keys]
    for flash, kv, parallel in LATER_SERVERS:
        # With a count given, llama-server's own fit changes nothing, and takes as long as the load.
        with oracles.hollow_ollama(folder, flash, kv, parallel, LLAMA_ARG_FIT="off") as server:
            for name in names:
                hollow.install(name, folder / "models")
                for case in later_cases(name, (seed, flash, kv, parallel), count):
                    options = {option: case[key] for key, option in OPTIONS.items() if case[key] is not None}
                    held, listing = oracles.ollama_load_and_listing(server, name, options | hollow.QUICK_LOAD)
                    if not held:
                        print(f"llama.cpp itself aborts on {name} with {case}", file=sys.stderr)
                        continue
                    settings = {"flash": flash, "kv": kv, "parallel": parallel, "version": server.version}
                    listed = {key: listing[key] for key in ("size", "size_vram")}
                    yield {"shape": name, **settings, **case, "gpu_bytes": held[0], **listed}


def on_llama_server(folder, name, seed, count):
    shape = SHAPES[name]
    if "vision.block_count" in shape.keys:
        return  # llama.cpp refuses a file with the vision tower inside
    weights, card = hollow.install(name, folder / "models"), Card(folder / "llama-card", 256 * GIB)
    for flash, kv, parallel in SERVERS:
        for case in cases(name, (seed, flash, kv, parallel, "llama-server"), count):
            arguments = ["-m", weights, "-c", case["context"] * parallel, "-np", parallel, "-ngl", case["layers"]]
            arguments += ["-b", case["batch"], "-ub", case["batch"], "-ctk", kv, "-ctv", kv]
            arguments += ["-fa", {None: "auto", True: "on", False: "off"}[flash]]
            try:
                (parts,) = oracles.llama_server_load(card, *arguments)
            except subprocess.CalledProcessError:
                print(f"llama.cpp itself aborts on {name} with {case}", file=sys.stderr)
                continue
            settings = {"flash": flash, "kv": kv, "parallel": parallel, "version": LLAMA_SERVER}
            yield {"shape": name, **settings, **case, "gpu_bytes": sum(parts)}
