"""What other programs answer. Every body is read through here, up to a limit, and checked against a shape."""

import math
import time
from collections.abc import AsyncGenerator, AsyncIterable
from functools import cache
from typing import Annotated, Any, TypeVar

import httpx
from pydantic import Field, TypeAdapter, ValidationError

from vram_estimator.units import MIB, InputError

# The largest usual answer is a verbose /api/show, at some 15 MiB for the largest vocabularies.
MAX_ANSWER_BYTES = 32 * MIB
# A number of bytes, tokens or nanoseconds. JSON has no limit of its own, and a float has.
Count = Annotated[int, Field(ge=0, lt=1 << 64)]
ShapeT = TypeVar("ShapeT")
# Each item of a list becomes an object or an error, which takes hundreds of times the bytes that it came in.
Several = Annotated[list[ShapeT], Field(max_length=10_000)]
# A verbose /api/show has about half as many for the largest vocabularies.
_MAX_ITEMS = 3_000_000


class AnswerError(InputError):
    """Its words follow a subject, as in "the answer is not JSON". They quote none of the answer."""


def _check_size(body: bytearray, most_bytes: int) -> None:
    if len(body) > most_bytes:
        raise AnswerError(f"is over the limit of {most_bytes // MIB} MiB")


async def read_body(response: httpx.Response, most_bytes: int = MAX_ANSWER_BYTES) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        _check_size(body, most_bytes)
    return bytes(body)


def wait_for_body(response: httpx.Response, seconds: float = math.inf, most_bytes: int = MAX_ANSWER_BYTES) -> bytes:
    """httpx's own time limit starts again with every byte."""
    body, deadline = bytearray(), time.monotonic() + seconds
    for chunk in response.iter_bytes():
        body += chunk
        _check_size(body, most_bytes)
        if time.monotonic() > deadline:
            raise AnswerError(f"took over {seconds:g} s")
    return bytes(body)


async def pieces_of(chunks: AsyncIterable[bytes], ending: bytes) -> AsyncGenerator[bytes, None]:
    """A stream, cut after each `ending`. What is left over is the last piece."""
    rest = bytearray()
    async for chunk in chunks:
        start = max(0, len(rest) - len(ending))
        rest += chunk
        while (found := rest.find(ending, start)) >= 0:
            yield bytes(rest[: found + len(ending)])
            del rest[: found + len(ending)]
            start = 0
        _check_size(rest, MAX_ANSWER_BYTES)
    if rest:
        yield bytes(rest)


@cache
def _adapter(shape: Any) -> TypeAdapter[Any]:
    return TypeAdapter(shape)


def parsed(body: bytes | str, shape: type[ShapeT]) -> ShapeT:
    """Pydantic's parser also refuses JSON that is nested some 200 deep."""
    body = body.encode() if isinstance(body, str) else body
    if sum(map(body.count, (b",", b"{", b"["))) > _MAX_ITEMS:
        raise AnswerError(f"has over {_MAX_ITEMS:,} items")
    try:
        return _adapter(shape).validate_json(body)  # type: ignore[arg-type,no-any-return]
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            raise AnswerError("is not JSON, or is nested too deeply") from None
        field = ".".join(map(str, first["loc"]))[:80]
        raise AnswerError(f"has no usable {field!r}" if field else "is not the kind of JSON expected") from None
