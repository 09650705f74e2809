"""A model's metadata and tensor table, checked, whichever source they came from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from vram_estimator.type_sizes import TYPE_SIZES
from vram_estimator.units import InputError, round_up

MAX_BLOCKS = 4096
MAX_TENSORS = 200_000
_TENSOR_ALIGNMENT = 128
# /api/show calls every i-quant "unknown". The file's type tells the largest one that it uses.
_TYPE_BY_FILE_TYPE = {
    **dict.fromkeys((19, 24, 31), "IQ2_XXS"),
    **{20: "IQ2_XS", 30: "IQ4_XS", 36: "TQ1_0", 37: "TQ2_0"},
    **dict.fromkeys((22, 23, 26, 27, 28, 29), "IQ3_S"),
}
_WIDEST_BY_FILE_TYPE = {0: "F32", 1: "F16", 32: "F16", 7: "Q8_0", **dict.fromkeys((8, 9, 16, 17, 18), "Q6_K")}


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    size_bytes: int


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    # False when the size of some tensor is a guess.
    exact: bool = True
    # The whole table is one.
    is_guessed: bool = False

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def value(self, key: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}")

    def count(self, key: str, default: int = 0, block: int | None = None) -> int:
        """A whole number. Where the model has one per block, that of `block`, or else the largest."""
        value = self.value(key)
        if isinstance(value, list) and all(isinstance(item, int) for item in value):
            value = value[block] if block is not None and block < len(value) else max(value, default=None)
        if value is None:
            return default
        if not isinstance(value, int) or not 0 <= value < 1 << 32:
            raise InputError(f"the model's {self.architecture}.{key} is {str(value)[:40]!r}, not a plausible count")
        return value


def sized_tensor(name: str, shape: object, type_name: str) -> Tensor:
    if not isinstance(shape, list | tuple) or len(shape) > 4 or not all(type(n) is int and n >= 0 for n in shape):
        raise InputError(f"tensor {name[:60]!r} has no valid shape")
    elements = math.prod(shape)
    if elements > 1 << 44:
        raise InputError(f"tensor {name[:60]!r} claims over 2^44 elements")
    per_block, block_bytes = TYPE_SIZES[type_name]
    return Tensor((*shape, 1, 1, 1)[:4], round_up(elements * block_bytes // per_block, _TENSOR_ALIGNMENT))


def _guessed_table(header: Header) -> list[dict[str, object]]:
    """For a reply that lists no tensors. The parameters are dealt out evenly over the blocks."""
    parameters, file_type = (header.metadata.get(f"general.{key}") for key in ("parameter_count", "file_type"))
    blocks, width = header.count("block_count"), header.count("embedding_length")
    if not (isinstance(parameters, int) and width and 0 < blocks <= MAX_BLOCKS):
        return []
    kind = _WIDEST_BY_FILE_TYPE.get(file_type if isinstance(file_type, int) else -1, "Q5_K")
    vocabulary = header.count("vocab_size", 152_064)
    per_block = max(0, parameters - width * vocabulary) // blocks
    hidden = min(header.count("feed_forward_length", 4 * width), max(0, parameters) // blocks // width)
    feed_forward = {"ffn_down": [hidden, width]}
    if experts := header.count("expert_count"):
        hidden = min(header.count("expert_feed_forward_length", hidden), per_block // (3 * width * experts))
        feed_forward = {f"ffn_{part}_exps": [width, hidden, experts] for part in ("gate", "up")}
        feed_forward["ffn_down_exps"] = [hidden, width, experts]
    rest = max(0, per_block - sum(map(math.prod, feed_forward.values())))
    shapes = {"token_embd.weight": [width, vocabulary]}
    for index in range(blocks):
        shapes |= {f"blk.{index}.{name}.weight": shape for name, shape in feed_forward.items()}
        shapes[f"blk.{index}.rest"] = [rest]
    return [{"name": name, "type": kind, "shape": shape} for name, shape in shapes.items()]


def header_from_show(reply: object) -> Header:
    if not isinstance(reply, dict) or not isinstance(reply.get("model_info"), dict):
        raise InputError("this is not a reply of Ollama's /api/show: it has no model_info")
    table = reply.get("tensors") or _guessed_table(Header(reply["model_info"], {}))
    if not isinstance(table, list) or not table or not all(isinstance(row, dict) for row in table):
        raise InputError("the /api/show reply lists no tensors, and too little to guess them from")
    if len(table) > MAX_TENSORS:
        raise InputError(f"the /api/show reply lists {len(table)} tensors; the limit is {MAX_TENSORS}")
    file_type = reply["model_info"].get("general.file_type")
    unnamed = _TYPE_BY_FILE_TYPE.get(file_type if isinstance(file_type, int) else -1, "IQ4_NL")
    tensors, exact = {}, bool(reply.get("tensors"))
    for row in table:
        name, kind = str(row.get("name")), str(row.get("type"))
        exact &= kind in TYPE_SIZES
        tensors[name] = sized_tensor(name, row.get("shape"), kind if kind in TYPE_SIZES else unnamed)
    return Header(reply["model_info"], tensors, exact, is_guessed=not reply.get("tensors"))
