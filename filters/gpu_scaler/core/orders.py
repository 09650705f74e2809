"""What an admin can send in a chat to set memory aside, or to see the status. The command sends the same words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpu_scaler.core.ledger import WHOLE_CARD_BYTES
from gpu_scaler.core.share import short_of_holds_bytes
from gpu_scaler.core.typed_values import parse_seconds
from gpu_scaler.core.view import MachineView
from vram_estimator.units import InputError, format_size, parse_size

BY_HAND = "release"
# In Open WebUI. A key that is limited to some endpoints needs those of the functions anyway.
ORDER_PATH = "/api/v1/functions/gpu-scaler/orders"
# An answer to an order begins with one of these.
DONE, REFUSED = "GPU Scaler: ", "GPU Scaler did nothing: "
# Within an answer, this comes before anything that did not go as asked.
NOTE = "Note: "
# Among the signs of where an order comes from: the machine that Open WebUI runs on.
HERE = "here"
_USUAL_SECONDS = 2 * 3600
_ORDER = re.compile(r"\s*/?gpu[-_ ]?scaler\s+(release|resume)\b(.{0,800}?)\s*", re.I | re.S)
# Phones turn two hyphens into a dash.
_FLAG = re.compile(r"(?:^|\s)[-\u2013\u2014]{0,2}(for|vram|owner|on|from|running)[\s=]+", re.I)
_STATUS = re.compile(r"\s*/?gpu[-_ ]?scaler(?:\s+status(\s+[-\u2013\u2014]{0,2}(?:since|json)\b.{0,60}?)?)?\s*", re.I)
_JSON_FLAG = re.compile(r"\s[-\u2013\u2014]{0,2}json\b", re.I)


@dataclass(frozen=True)
class Order:
    releases: bool
    owner: str = BY_HAND
    size_bytes: int = WHOLE_CARD_BYTES
    seconds: float = _USUAL_SECONDS
    # The machine that it names, or "all".
    machine: str = ""
    # For `run`: the cards, names and addresses of the machine that it comes from, and whether its program has started.
    signs: frozenset[str] = frozenset()
    is_running: bool = False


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
        machine=flags.get("on", ""),
        signs=frozenset(filter(None, flags.get("from", "").lower().split(","))),
        is_running="running" in flags,
    )


def card_sign(card_id: str) -> str:
    """Exporters spell a UUID in several ways. A name such as card0 tells no machine from another."""
    return card_id.lower().removeprefix("gpu-")[:13] if len(card_id) > 30 else ""


def room_in_words(view: MachineView, servers: Sequence[str], order: Order) -> str:
    """After room has been made: what is free now, and who holds the rest."""
    sentences, staying = [], [*(model for model in view.models() if model.most_bytes), *view.other_tenants()]
    for key in dict.fromkeys(servers):
        names = ", ".join(model.label for model in staying if model.tenant == key)
        held = f"still has {names}" if names else "has no model"
        sentences.append(f"{key} {held} on the GPU." if key in view.observation.listings else f"{key} does not answer.")
    reading, short_bytes = view.observation.reading, short_of_holds_bytes(view)
    if reading:
        others_bytes = sum(card.total_bytes for card in reading) - sum(view.left_bytes())
        sentences.append(
            f"{format_size(view.free_bytes)} is free, and other programs hold {format_size(others_bytes)}."
        )
    if short_bytes and staying:
        holders = (
            f"{each.label}{', which is working' if each.is_busy and not view.is_stubborn(each) else ''}"
            for each in staying
        )
        sentences.append(f"{NOTE}memory is still held by {'; '.join(holders)}.")
    elif short_bytes and reading and order.size_bytes < WHOLE_CARD_BYTES:
        sentences.append(f"{NOTE}that is {format_size(short_bytes)} less than was asked for.")
    return " ".join(sentences)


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
