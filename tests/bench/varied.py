"""The estimate for shapes that are on no list: a published one with another width, vocabulary or number of experts."""

import random
import tempfile
from dataclasses import replace
from pathlib import Path

from bench.accuracy import summary
from bench.quiet import chat_shapes
from bench.tables import print_table
from rig import hollow, oracles
from rig.shapes import SHAPES
from vram_estimator import Settings, estimate, profile_from_file

LOADS = 250
# llama.cpp wants these as wide as their heads, or of one size.
_FIXED_WIDTH = ("gemma", "gemma2", "gemma3n", "llama4", "qwen2", "qwen2vl", "qwen3vl", "qwen3vlmoe", "lfm2", "lfm2moe")


def varied_shape(rng):
    shapes = [SHAPES[name] for name in chat_shapes() if SHAPES[name].arch != "phi3"]
    shape = rng.choice([*shapes, *(each for each in shapes if each.experts)])

    def near(size, steps):
        return max(1024, 256 * (size // 256 + rng.randint(-steps, steps)))

    changes = {"vocab": rng.choice([8192, 32000]), "experts": shape.experts * rng.choice([2, 3, 4]) // 2}
    if shape.arch not in _FIXED_WIDTH and shape.width != shape.heads * shape.head_size:
        changes["width"] = near(shape.width, 4)
    if "feed_forward_length" not in shape.keys:
        changes["feed_forward"] = near(shape.feed_forward, 8)
    return replace(shape, **changes)


def error_percent(folder, rng):
    shape, (flash, cache) = (
        varied_shape(rng),
        rng.choice([(None, "f16"), (None, "f16"), (False, "f16"), (True, "q8_0")]),
    )
    context, batch = min(shape.context, 4096 << rng.randint(0, 4)), rng.choice([512, 512, 1024, 2048])
    layers, model = (
        rng.choice([99, *rng.choices(range(2, shape.blocks), k=2)]),
        hollow.write_gguf(shape, folder / "m.gguf"),
    )
    flags = (
        "-m",
        model,
        "-c",
        context,
        "-np",
        1,
        "-ngl",
        layers,
        "-b",
        batch,
        "-ub",
        batch,
        "-ctk",
        cache,
        "-ctv",
        cache,
    )
    flags += "-fa", {None: "auto", True: "on", False: "off"}[flash], "-fit", "off", "--no-warmup"
    settings = Settings(context=context, batch=batch, flash_attention=flash, kv_cache_type=cache)
    with oracles.LlamaServer(folder, *flags, built=True) as server:
        return 100 * (estimate(profile_from_file(model), settings, layers).gpu_bytes / server.card.held - 1)


def run(folder, arguments):
    rng, errors = random.Random(f"varied {arguments.seed}"), []
    for _ in range(LOADS):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            errors.append(error_percent(Path(scratch), rng))
    figures = (f"{figure:.2f}%" for figure in (*summary(errors), max(errors)))
    print_table(("Loads", "Median", "95th percentile", "Lowest", "Highest"), [(len(errors), *figures)])
