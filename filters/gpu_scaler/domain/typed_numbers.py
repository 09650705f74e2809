"""Numbers in valves, as people type them. What is not understood is passed on for the valve's type to refuse."""

import re

from vram_estimator.units import InputError

# With three digits after it, a comma may as well mark thousands.
_DECIMAL = r"\s*(\d{1,9}(?:\.\d{1,9}|,\d{1,2})?|\.\d{1,9})\s*"
_LONGEST_SECONDS = 7 * 86400
_SECONDS_IN = {"s|secs?|seconds?|": 1, "m|mins?|minutes?": 60, "h|hrs?|hours?": 3600, "d|days?": 86400}


def _number_before(units: str, value: object) -> float | None:
    match = re.fullmatch(rf"{_DECIMAL}(?:{units})\s*", value[:64], re.I) if isinstance(value, str) else None
    return float(match[1].replace(",", ".")) if match else None


def as_percent(value: object) -> object:
    number = _number_before("%?", value)
    return value if number is None else number


def as_share(value: object) -> object:
    """For a percentage that cannot be below 1, so that 0.8 can only mean 80."""
    number = as_percent(value)
    if isinstance(number, float) and 0 < number < 1 and "%" not in str(value):
        return round(100 * number, 6)
    return number


def as_seconds(value: object) -> object:
    for units, seconds in _SECONDS_IN.items():
        if (number := _number_before(units, value)) is not None:
            return number * seconds
    return value


def parse_seconds(text: str) -> float:
    seconds = as_seconds(text)
    if not isinstance(seconds, float) or not 0 < seconds <= _LONGEST_SECONDS:
        raise InputError(f"{text[:40]!r} is not a time of up to a week; write it like 90m or 2h")
    return seconds
