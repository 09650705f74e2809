"""How long models are kept, so that Ollama evicts a pinned one last. It evicts the shortest keep-alive first."""

import re
from collections.abc import Sequence

from gpu_scaler.core.memory.model import Resident

# Not for ever, so that a model leaves by itself if the filter is gone before it can say so.
PIN_SECONDS = 24 * 3600
_RENEW_SECONDS = 12 * 3600
# Ollama's "for ever" is 292 years, and between two such models it picks by their files' names. So beside a pin, an
# unpinned model's "for ever" is 100 years, and the pin gets the real thing.
FOR_EVER = -1
_CENTURY_SECONDS = 100 * 365 * 86400
NEARLY_FOR_EVER = f"{_CENTURY_SECONDS // 3600}h"


def is_kept_for_ever(row: Resident, now: float) -> bool:
    return row.expires_at - now > 2 * _CENTURY_SECONDS


def has_a_pins_stay(row: Resident, pins: Sequence[str], now: float) -> bool:
    return not row.names.isdisjoint(pins) and row.expires_at - now > _RENEW_SECONDS


def keep_alive_until(until: float, now: float) -> int:
    return FOR_EVER if until - now > 2 * _CENTURY_SECONDS else max(1, int(until - now))


def is_no_stay(keep_alive: object) -> bool:
    """Such as 0, "0" and "0s"."""
    return re.fullmatch(r"[0.]+[a-z]{0,2}", str(keep_alive).strip()) is not None


def _longest_seconds(rows: Sequence[Resident], now: float) -> float:
    return max((row.expires_at - now for row in rows), default=0)


def _unpinned(residents: Sequence[Resident], pins: Sequence[str]) -> list[Resident]:
    return [row for row in residents if row.names.isdisjoint(pins)]


def needs_renewal(pin: Resident, residents: Sequence[Resident], pins: Sequence[str], now: float) -> bool:
    to_outlast = max(_RENEW_SECONDS, _longest_seconds(_unpinned(residents, pins), now))
    return pin.expires_at - now <= to_outlast and not is_kept_for_ever(pin, now)


def pin_keep_alive(pin: Resident | None, residents: Sequence[Resident], pins: Sequence[str], now: float) -> str | int:
    """A day, or longer than any other model is kept. A stay that is longer already is not cut short."""
    others_seconds = _longest_seconds(_unpinned(residents, pins), now)
    seconds = max(
        others_seconds + PIN_SECONDS if others_seconds > _RENEW_SECONDS else PIN_SECONDS,
        pin.expires_at - now if pin else 0,
    )
    return FOR_EVER if seconds > _CENTURY_SECONDS / 2 else f"{round(seconds / 3600)}h"


def _row_of(name: str, residents: Sequence[Resident]) -> Resident | None:
    return next((row for row in residents if name in row.names), None)


def keep_alive_to_send(
    asked: object, name: str, residents: Sequence[Resident], pins: Sequence[str], now: float
) -> object:
    """In place of the one that a request `asked` for. A load that asks for none is left to show Ollama's own."""
    row, asks_for_ever = _row_of(name, residents), str(asked).strip().startswith("-")
    if (row.names if row else {name}).isdisjoint(pins):
        return NEARLY_FOR_EVER if pins and asks_for_ever else asked
    if asks_for_ever or (asked is None and not row):
        return asked
    return pin_keep_alive(row, residents, pins, now)


def corrected_keep_alive(name: str, residents: Sequence[Resident], pins: Sequence[str], now: float) -> str | int | None:
    """For a model that has just loaded, if Ollama's own keep-alive puts it in the wrong place in the order."""
    if not (row := _row_of(name, residents)):
        return None
    if row.names.isdisjoint(pins):
        return NEARLY_FOR_EVER if is_kept_for_ever(row, now) else None
    return pin_keep_alive(row, residents, pins, now) if needs_renewal(row, residents, pins, now) else None
