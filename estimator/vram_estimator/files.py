"""Profiles from files: GGUF, or a saved reply of /api/show."""

import json
from collections.abc import Iterable
from pathlib import Path

from vram_estimator.gguf_file import read_header
from vram_estimator.header import header_from_show
from vram_estimator.profile import Profile, profile_from_header, projector_from_show
from vram_estimator.units import InputError

MAX_SHOW_BYTES = 32 << 20


def _saved_reply(path: Path) -> object:
    try:
        if path.stat().st_size > MAX_SHOW_BYTES:
            raise InputError(f"it is not a GGUF file, and too large for a reply of /api/show ({MAX_SHOW_BYTES} bytes)")
        return json.loads(path.read_bytes())
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: it is not a GGUF file, nor JSON from /api/show ({error})") from None


def profile_from_file(
    path: str | Path, *, projector: str | Path | None = None, adapters: Iterable[str | Path] = ()
) -> Profile:
    """The profile of a GGUF file, of any part of a split one, or of a saved /api/show reply."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if is_gguf:
        header, beside = read_header(path), None
    else:
        reply = _saved_reply(path)
        header, beside = header_from_show(reply), projector_from_show(reply)
    beside = read_header(Path(projector)) if projector else beside
    return profile_from_header(header, beside, [read_header(Path(adapter)) for adapter in adapters])
