"""What a load takes and what Ollama lists of it, with no help from the estimator.

Weights are summed from the model's tensors, and the cache from its heads. The rest, mostly a compute buffer, is read
off recorded real loads with no layer, two, all but one, and all. `scripts/bench stand-in --record` makes those.
"""

import json
import math
from dataclasses import replace
from functools import cache
from pathlib import Path

from gguf import GGML_QUANT_SIZES

from rig.shapes import SHAPES
from rig.tensors import ENCODERS, tensors

RECORD = Path(__file__).parents[1] / "data/stand-in.jsonl"
CHAT_SHAPES, EMBEDDER = ("llama-1b", "qwen3-1.7b", "llama-8b", "qwen3-14b", "gpt-oss-20b"), "nomic-embed"
CONTEXTS = dict.fromkeys(CHAT_SHAPES, (4096, 16384)) | {EMBEDDER: (2048,)}
_CACHE_BYTES_PER_VALUE = {"f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}


@cache
def recorded_loads():
    return [json.loads(line) for line in RECORD.read_text().splitlines()]


def runs_llama_server(version):
    return int(version.split(".")[1]) >= 30


@cache
def _tensor_bytes(shape_name, error):
    shape = SHAPES[shape_name]
    widths = {key: round(getattr(shape, key) * (1 + error) / 64) * 64 for key in ("feed_forward", "expert_width")}
    widths = {key: width if shape.experts else round(width / 256) * 256 for key, width in widths.items()}
    table = tensors(replace(shape, **widths) if error else shape)
    return {
        name: math.prod(dims) // GGML_QUANT_SIZES[kind][0] * GGML_QUANT_SIZES[kind][1] for name, dims, kind in table
    }


def _recorded_at(version, shape_name, context, batch):
    """By layers."""
    return {
        load["layers"]: load | {"held": load["held"][0]}
        for load in recorded_loads()
        if (load["use"], load["version"], load["shape"]) == ("size", version, shape_name)
        and (load["options"]["num_ctx"], load["options"]["num_batch"]) == (context, batch)
    }


@cache
class Footprint:
    def __init__(self, version, shape_name, context, batch=512, slots=1, cache_type="f16", error=0):
        """With `error`, its feed-forward blocks are that much wider than its header says."""
        shape, sizes = SHAPES[shape_name], _tensor_bytes(shape_name, error)
        self.shape, self.whole, self.file_bytes = shape, shape.blocks + 1, sum(sizes.values())
        self.embeds = shape.arch in ENCODERS
        blocks, self.expert_bytes = [], 0
        for index in reversed(range(shape.blocks)):
            own = {name: size for name, size in sizes.items() if name.startswith(f"blk.{index}.")}
            tokens = 0 if self.embeds else slots * (shape.window + 512 if shape.window and index % 2 == 0 else context)
            values = 2 * shape.kv_heads * shape.head_size * tokens
            blocks.append(sum(own.values()) + int(values * _CACHE_BYTES_PER_VALUE[cache_type]))
            self.expert_bytes += sum(size for name, size in own.items() if "_exps.weight" in name)
        self.output_bytes = 0 if self.embeds else sizes.get("output.weight", sizes["token_embd.weight"])
        self.first_block_bytes = blocks[-1]
        # In the order in which they move to the card.
        self.layers = [self.output_bytes, *blocks] if runs_llama_server(version) else [*blocks, self.output_bytes]
        # Between two contexts that were recorded, the buffer lies on a straight line.
        least, most = CONTEXTS[shape_name][0], CONTEXTS[shape_name][-1]
        self._longer_share = (context - least) / max(1, most - least)
        self._recorded = [
            _recorded_at(version, shape_name, each, each if self.embeds else 512 if each == least else batch)
            for each in (least, most)
        ]
        self._plain_at = lambda end: Footprint(version, shape_name, (least, most)[end], batch)

        def active_bytes(index):
            own = {name: size for name, size in sizes.items() if name.startswith(f"blk.{index}.")}
            return sum(size * (used_share if "_exps" in name else 1) for name, size in own.items())

        self.used_share = used_share = shape.experts_used / shape.experts if shape.experts else 1
        # What is read for a token.
        self.active_bytes = self.output_bytes + sum(map(active_bytes, range(shape.blocks)))

    @cache  # noqa: B019
    def _beyond(self, figure, count, layers_in):
        def recorded(at):
            short, long = (
                self._recorded[end][at][figure] - sum(self._plain_at(end).layers[: layers_in or at]) for end in (0, 1)
            )
            return short + int((long - short) * self._longer_share)

        if count in (0, self.whole):
            return recorded(count)
        few, many = 2, self.whole - 1
        return recorded(few) + (recorded(many) - recorded(few)) * max(0, count - few) // (many - few)

    def buffer_bytes(self, count):
        """What each card in use holds beside its layers."""
        return self._beyond("held", count, None)

    def listed_buffer_bytes(self, count):
        return self._beyond("size_vram", count, None)

    def listed_size_bytes(self, count):
        return sum(self.layers) + self._beyond("size", count, self.whole)
