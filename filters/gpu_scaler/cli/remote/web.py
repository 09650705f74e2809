"""Reading small documents, and the headers of GGUF files, from the web."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar
from urllib.parse import urlsplit

import httpx
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from gpu_scaler.answers import AnswerError, parsed, wait_for_body
from gpu_scaler.transport import blocking_client
from vram_estimator.gguf_file import SPLIT_NAME, header_at_start_of
from vram_estimator.header import Header
from vram_estimator.units import MIB, InputError

MAX_REMOTE_HEADER_BYTES, MAX_DOCUMENT_BYTES, MAX_PARTS = 64 * MIB, 4 * MIB, 64
_SILENCE_SECONDS, _FILE_SECONDS = 15, 300
_RANGE_BYTES = 2 * MIB
ShapeT = TypeVar("ShapeT")


class NotThereError(InputError):
    """The server answered that it has no such thing."""


def public_name(url: str) -> str:
    """Without a password, or a signature in the query."""
    parts = urlsplit(url)
    return f"{parts.netloc.rpartition('@')[2]}{parts.path}"


class Web:
    """One site. `headers` are not sent on to another that it redirects to."""

    def __init__(self, url: str, headers: Mapping[str, str] | None = None) -> None:
        try:
            options = {"headers": {"Accept-Encoding": "identity", **(headers or {})}, "timeout": _SILENCE_SECONDS}
            self._http = blocking_client(url, follow_redirects=True, **options)
        except httpx.InvalidURL as error:
            raise InputError(f"{public_name(url)} is not a web address: {error}") from None

    @contextmanager
    def _asking(self, url: str, headers: Mapping[str, str] | None = None) -> Iterator[httpx.Response]:
        name = public_name(url)
        try:
            with self._http.stream("GET", url, headers=headers) as response:
                if response.status_code in (401, 403):
                    raise InputError(f"{name} does not exist, or needs a login; for Hugging Face, set HF_TOKEN")
                if response.is_error and response.status_code != 416:
                    kind = NotThereError if response.status_code == 404 else InputError
                    raise kind(f"{name} answered with status {response.status_code}")
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise InputError(f"cannot reach {name}: {error or type(error).__name__}") from None

    def document(self, url: str, shape: type[ShapeT], accept: str = "application/json") -> tuple[ShapeT, str]:
        """The JSON, and the address of its next page if it has one."""
        try:
            with self._asking(url, {"Accept": accept}) as response:
                body = wait_for_body(response, _FILE_SECONDS, MAX_DOCUMENT_BYTES)
            return parsed(body, shape), response.links.get("next", {}).get("url", "")
        except AnswerError as error:
            raise InputError(f"the answer of {public_name(url)} {error}") from None

    def _pieces(self, url: str) -> Iterator[bytes]:
        """The file from its start, range after range. A server that knows no ranges sends it all in one."""
        start, deadline = 0, time.monotonic() + _FILE_SECONDS
        while start < MAX_REMOTE_HEADER_BYTES:
            size = max(_RANGE_BYTES, start // 2)
            with self._asking(url, {"Range": f"bytes={start}-{start + size - 1}"}) as response:
                if response.status_code != 206:
                    is_whole = response.is_success and not start
                    yield from _at_most(response, MAX_REMOTE_HEADER_BYTES, deadline) if is_whole else ()
                    return
                piece = b"".join(_at_most(response, size, deadline))
            yield piece
            if len(piece) < size:
                return
            start += size

    def _header_of_one(self, url: str) -> Header:
        name, data = public_name(url), b""
        console = Console(stderr=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(binary_units=True)
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task(f"Reading the header of {name.rpartition('/')[2][:40]}", total=None)
            for piece in self._pieces(url):
                progress.update(task, completed=len(data := data + piece))
                try:
                    if header := header_at_start_of(data):
                        return header
                except InputError as error:
                    raise InputError(f"cannot read {name}: {error}") from None
        limit = f"is past the limit of {MAX_REMOTE_HEADER_BYTES // MIB} MiB"
        raise InputError(f"the header of {name} {limit if len(data) >= MAX_REMOTE_HEADER_BYTES else 'is cut short'}")

    def header(self, url: str) -> Header:
        """Of all parts, if the file is one of several."""
        first, *others = map(self._header_of_one, _parts_of(url))
        if (declared := first.metadata.get("split.count") or 1) != len(others) + 1:
            raise InputError(f"{public_name(url)} is one of {declared} parts, and the others cannot be found")
        tensors = {name: tensor for part in (first, *others) for name, tensor in part.tensors.items()}
        return Header(first.metadata, tensors)


def _parts_of(url: str) -> list[str]:
    parts = urlsplit(url)
    if not (match := SPLIT_NAME.fullmatch(parts.path)):
        return [url]
    stem, _, count, suffix = match.groups()
    if not 0 < int(count) <= MAX_PARTS:
        raise InputError(f"{public_name(url)} has {int(count)} parts; 1 to {MAX_PARTS} are read")
    return [parts._replace(path=f"{stem}-{n:05}-of-{count}{suffix}").geturl() for n in range(1, int(count) + 1)]


def _at_most(response: httpx.Response, size_bytes: int, deadline: float) -> Iterator[bytes]:
    """In pieces of a range's size."""
    piece = bytearray()
    for chunk in response.iter_bytes():
        if time.monotonic() > deadline:
            raise InputError(f"{public_name(str(response.url))} took over {_FILE_SECONDS} s")
        piece += chunk[: size_bytes - len(piece)]
        if len(piece) >= min(size_bytes, _RANGE_BYTES):
            yield bytes(piece)
            if not (size_bytes := size_bytes - len(piece)):
                return
            piece.clear()
    yield bytes(piece)
