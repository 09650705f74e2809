"""Profiles from files: GGUF, or a saved reply of /api/show."""

import json
from collections.abc import Iterable
from pathlib import Path

from vram_estimator.gguf_file import read_header
from vram_estimator.header import Header
from vram_estimator.profile import Profile, profile_from_header, profile_with_companions
from vram_estimator.units import InputError

MAX_SHOW_BYTES = 32 << 20


def _is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _saved_reply(path: Path) -> object:
    try:
        if path.stat().st_size > MAX_SHOW_BYTES:
            raise InputError(f"it is not a GGUF file, and too large for a reply of /api/show ({MAX_SHOW_BYTES} bytes)")
        return json.loads(path.read_bytes())
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: it is not a GGUF file, nor JSON from /api/show ({error})") from None


def _projector_header(path: Path) -> Header:
    header = read_header(path)
    if "token_embd.weight" in header.tensors or header.metadata.get("general.type") == "adapter":
        raise InputError(
            f"{path} is a model or an adapter, not a projector; a projector is usually named mmproj-*.gguf"
        )
    return header


def profile_from_file(
    path: str | Path, *, projector: str | Path | None = None, adapters: Iterable[str | Path] = (), partial: bool = False
) -> Profile:
    """The profile of a GGUF file, of any part of a split one, or of a saved /api/show reply.

    With `partial`, the start of a GGUF file is enough.
    """
    reply = None if (is_gguf := _is_gguf(Path(path))) else _saved_reply(Path(path))
    beside = _projector_header(Path(projector)) if projector else None
    added = [read_header(Path(adapter)) for adapter in adapters]
    if is_gguf:
        return profile_from_header(read_header(Path(path), partial), beside, added)
    return profile_with_companions(reply, beside, added)


def show_reply_in(path: Path) -> object:
    """The saved reply of /api/show, or None for a GGUF file."""
    return None if _is_gguf(path) else _saved_reply(path)
