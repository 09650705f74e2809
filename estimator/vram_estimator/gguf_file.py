"""Reads the header of a GGUF file, and of every part of a split one.

`gguf.GGUFReader` makes an array object for each token of the vocabulary, which takes seconds.
This reader steps over them.
"""

import mmap
import re
import stat
import struct
from pathlib import Path
from typing import Any

from vram_estimator.header import MAX_BLOCKS, MAX_TENSORS, Header, Tensor, sized_tensor
from vram_estimator.type_sizes import TYPE_NAMES, VALUE_TYPES
from vram_estimator.units import InputError, round_up

MAX_HEADER_BYTES = 256 << 20
MAX_KEYS = 10_000
MAX_STRINGS = 4_000_000
MAX_TEXT_BYTES = 1 << 16
SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.I)
_SCALARS = {
    VALUE_TYPES[name]: struct.Struct("<" + code)
    for name, code in zip(
        ("UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64", "FLOAT32", "FLOAT64", "BOOL"),
        "BbHhIiQqfd?",
        strict=True,
    )
}
_U32, _U64 = _SCALARS[VALUE_TYPES["UINT32"]], _SCALARS[VALUE_TYPES["UINT64"]]


class _Cursor:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.data, self.at = data, 4
        self.strings_left, self.items_left = MAX_STRINGS, 64 * MAX_BLOCKS

    def scalar(self, layout: struct.Struct) -> Any:
        return layout.unpack_from(self.data, self.skip(layout.size))[0]

    def skip(self, size: int) -> int:
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise struct.error
        return start

    def count(self, what: str, limit: int, layout: struct.Struct = _U64) -> int:
        count: int = self.scalar(layout)
        if count > limit:
            raise InputError(f"its header claims {count} {what}, past the limit of {limit}")
        return count

    def text(self, limit: int = 1 << 30) -> str:
        start = self.skip(self.count("bytes in one string", limit))
        return self.data[start : self.at].decode(errors="replace") if self.at - start <= MAX_TEXT_BYTES else ""

    def value(self) -> Any:
        kind = self.scalar(_U32)
        if kind == VALUE_TYPES["STRING"]:
            return self.text()
        return self.array() if kind == VALUE_TYPES["ARRAY"] else self.scalar(self.layout(kind))

    def array(self) -> list[Any] | None:
        """Arrays with one number per block are read. Others are None, as in /api/show."""
        kind = self.scalar(_U32)
        if kind == VALUE_TYPES["STRING"]:
            count = self.count("strings", self.strings_left)
            self.strings_left -= count
            data, at, length_at = self.data, self.at, _U64.unpack_from
            for _ in range(count):
                at += 8 + length_at(data, at)[0]
            self.skip(at - self.at)
            return None
        layout, count = self.layout(kind), self.count("items in one array", 1 << 28)
        start = self.skip(count * layout.size)
        if count > min(MAX_BLOCKS, self.items_left):
            return None
        self.items_left -= count
        return [item for (item,) in layout.iter_unpack(self.data[start : self.at])]

    @staticmethod
    def layout(kind: int) -> struct.Struct:
        if kind not in _SCALARS:
            raise InputError(f"its header holds a value of unknown type {kind}")
        return _SCALARS[kind]


def _parse(data: mmap.mmap | bytes, file_bytes: int) -> Header:
    """A `file_bytes` of 0 does not check that the weights are all there."""
    cursor = _Cursor(data)
    if (version := cursor.scalar(_U32)) not in (2, 3):
        raise InputError(f"it is GGUF version {version}; little-endian versions 2 and 3 are read")
    tensor_count, key_count = cursor.count("tensors", MAX_TENSORS), cursor.count("metadata keys", MAX_KEYS)
    metadata = {cursor.text(1024): cursor.value() for _ in range(key_count)}
    tensors, last_start = {}, 0
    for _ in range(tensor_count):
        name = cursor.text(256)
        shape = [cursor.scalar(_U64) for _ in range(cursor.count("dimensions in one tensor", 4, _U32))]
        kind, offset = cursor.scalar(_U32), cursor.scalar(_U64)
        # Ollama's first gpt-oss files store MXFP4 under the retired type 4.
        type_name = "MXFP4" if kind == 4 else TYPE_NAMES.get(kind)
        if type_name is None:
            raise InputError(f"tensor {name!r} has the unknown type {kind}; try a newer gguf package")
        tensors[name] = sized_tensor(name, shape, type_name)
        last_start = max(last_start, offset + tensors[name].size_bytes - 128)
    # A file that ends with its header is as good as a whole one here. One that ends in its weights is damaged.
    weights_start = round_up(cursor.at, 32)
    if weights_start < file_bytes < cursor.at + last_start:
        raise InputError(f"it is truncated: {file_bytes} bytes of about {weights_start + last_start}")
    return Header(metadata, tensors)


def header_at_start_of(data: bytes) -> Header | None:
    """None if the header goes on beyond `data`."""
    if not data.startswith(b"GGUF"):
        raise InputError("it is not a GGUF file")
    try:
        return _parse(data, 0)
    except (struct.error, OverflowError):
        return None


def _parse_start_of(descriptor: int, file_bytes: int, partial: bool) -> Header:
    """Mapping the weights too would fail under a cap on address space."""
    with mmap.mmap(descriptor, min(file_bytes, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
        try:
            return _parse(data, 0 if partial else file_bytes)
        except (struct.error, OverflowError):
            if file_bytes > MAX_HEADER_BYTES:
                raise InputError(f"its header is damaged, or past the limit of {MAX_HEADER_BYTES >> 20} MiB") from None
            raise InputError("it is truncated inside its header") from None


def _read_part(path: Path, partial: bool) -> Header:
    try:
        # Opening a FIFO would wait for a writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError("it is not a regular file")
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError("it is not a GGUF file")
            return _parse_start_of(file.fileno(), path.stat().st_size, partial)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from None


def parts_of(path: Path) -> list[Path]:
    """All the files of the model that `path` is a part of."""
    if not (match := SPLIT_NAME.fullmatch(path.name)):
        return [path]
    stem, _, count, suffix = match.groups()
    return [path.with_name(f"{stem}-{n:05}-of-{count}{suffix}") for n in range(1, max(1, int(count)) + 1)]


def read_header(path: Path, partial: bool = False) -> Header:
    """`partial` accepts a file that ends in its weights."""
    parts = parts_of(path)
    for part in parts:
        if len(parts) > 1 and not part.exists():
            raise InputError(f"part {part.name} of this split model is missing")
    first = _read_part(parts[0], partial)
    if (declared := first.metadata.get("split.count") or 1) != len(parts):
        raise InputError(f"{path.name} is one of {declared} parts, which must be named like NAME-00001-of-00002.gguf")
    tensors: dict[str, Tensor] = dict(first.tensors)
    for part in parts[1:]:
        tensors |= _read_part(part, partial).tensors
    return Header(first.metadata, tensors)
