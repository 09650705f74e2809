"""What an admin can send in a chat to set memory aside, or to see the status. The command sends the same words."""

import re
from dataclasses import dataclass

from gpu_scaler.core.state import WHOLE_CARD_BYTES
from gpu_scaler.core.typed_values import parse_seconds
from vram_estimator.units import InputError, parse_size

BY_HAND = "release"
# An answer to an order begins with one of these.
DONE, REFUSED = "GPU Scaler: ", "GPU Scaler did nothing: "
_USUAL_SECONDS = 2 * 3600
_ORDER = re.compile(r"\s*/?gpu[-_ ]?scaler\s+(release|resume)\b(.{0,200}?)\s*", re.I | re.S)
# Phones turn two hyphens into a dash.
_FLAG = re.compile(r"(?:^|\s)[-\u2013\u2014]{0,2}(for|vram|owner)[\s=]+", re.I)
_STATUS = re.compile(r"\s*/?gpu[-_ ]?scaler(?:\s+status(\s+[-\u2013\u2014]{0,2}(?:since|json)\b.{0,60}?)?)?\s*", re.I)
_JSON_FLAG = re.compile(r"\s[-\u2013\u2014]{0,2}json\b", re.I)


@dataclass(frozen=True)
class Order:
    releases: bool
    owner: str = BY_HAND
    size_bytes: int = WHOLE_CARD_BYTES
    seconds: float = _USUAL_SECONDS


def is_an_order(text: str) -> bool:
    return bool(_ORDER.fullmatch(text[:1000]))


def parse_order(text: str) -> Order:
    match = _ORDER.fullmatch(text)
    before, *rest = _FLAG.split(match[2] if match else text[:200])
    if not match or before.strip():
        raise InputError(
            f"{before.strip()[:40]!r} is not understood; write it like gpu-scaler release --for 2h --vram 8GB"
        )
    flags = {name.lower(): value.strip() for name, value in zip(rest[::2], rest[1::2], strict=True)}
    return Order(
        releases=match[1].lower() == "release",
        owner=f"run {flags['owner'][:32]}" if "owner" in flags else BY_HAND,
        size_bytes=parse_size(flags["vram"]) if "vram" in flags else WHOLE_CARD_BYTES,
        seconds=parse_seconds(flags["for"]) if "for" in flags else _USUAL_SECONDS,
    )


@dataclass(frozen=True)
class StatusRequest:
    # How much of the history is to be listed. None for the latest decisions alone.
    seconds: float | None = None
    as_json: bool = False


def is_a_status_request(text: str) -> bool:
    return bool(_STATUS.fullmatch(text[:1000]))


def parse_status_request(text: str) -> StatusRequest:
    match = _STATUS.fullmatch(text[:1000])
    flags = match[1] or "" if match else ""
    rest, json_flags = _JSON_FLAG.subn("", flags)
    since = re.sub(r"^\W*since[\s=]*", "", rest, flags=re.I).strip()
    return StatusRequest(parse_seconds(since) if since else None, json_flags > 0)
