"""Valves as people type them. Open WebUI hides why it refuses a value, so a mistake is saved, and reported on use."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, PrivateAttr, ValidationError, model_serializer, model_validator

from gpu_scaler.core.names import quoted, server_key, web_address, with_logins_escaped
from vram_estimator.units import InputError, parse_size

# With three digits after it, a comma may as well mark thousands.
_DECIMAL = r"\s*(\d{1,9}(?:\.\d{1,9}|,\d{1,2})?|\.\d{1,9})\s*"
_LONGEST_SECONDS = 7 * 86400
_SECONDS_IN = {"s|secs?|seconds?|": 1, "m|mins?|minutes?": 60, "h|hrs?|hours?": 3600, "d|days?": 86400}
MAX_SOURCES_CHARACTERS = 8000
LOCAL = "local"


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


@dataclass(frozen=True)
class Source:
    # LOCAL, an exporter's address, or "" for no sensor.
    sensor: str = ""
    cards: tuple[str, ...] = ()
    vram_bytes: int = 0

    def __str__(self) -> str:
        if self.sensor in ("", LOCAL):
            return "this machine's sensors" if self.sensor else "no sensor"
        return f"the exporter at {server_key(self.sensor)}"


def _source(text: str) -> Source:
    sensor, *cards = re.split(r"\s+cards?\s*[=:]?\s*", text.strip(), maxsplit=1, flags=re.I)
    names = tuple(re.findall(r"[^\s,]+", "".join(cards)))
    if sensor.lower() in (LOCAL, "none"):
        return Source(LOCAL if sensor.lower() == LOCAL else "", names)
    if re.fullmatch(r"[\d.,]+\s*[a-z]{0,3}", sensor, re.I):
        return Source(vram_bytes=parse_size(sensor))
    if ":" not in sensor:
        raise InputError(f"{quoted(sensor)} is not an exporter's address, a size like 8GB, local or none")
    address = web_address(sensor)
    return Source(address if urlsplit(address).path else f"{address}/metrics", names)


@lru_cache(maxsize=8)
def parse_sources(text: str) -> dict[str, Source]:
    """Entries like `OLLAMA_URL = SOURCE [cards 0,1]`, separated by semicolons or line breaks."""
    if len(text) > MAX_SOURCES_CHARACTERS:
        raise InputError(f"the list of GPU sources is over {MAX_SOURCES_CHARACTERS} characters long")
    sources = {}
    for number, entry in enumerate(filter(str.strip, re.split(r"[;\n]", with_logins_escaped(text))), 1):
        server, equals, source = entry.partition("=")
        try:
            if not equals or not source.strip():
                raise InputError("write it like http://gpu-box:11434 = http://gpu-box:9835/metrics")
            sources[server_key(server)] = _source(source)
        except InputError as error:
            raise InputError(f"entry {number}: {error}") from None
    return sources


class LenientValves(BaseModel):
    # Valve -> (what was given, what is wrong with it). The valve has its default.
    _refused: dict[str, tuple[Any, str]] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _set_mistakes_aside(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        try:
            return validate(given)
        except ValidationError as error:
            if not isinstance(given, dict):
                raise
            causes = {str(item["loc"][0]): item["msg"] for item in error.errors()}
        valves = validate({name: value for name, value in given.items() if name not in causes})
        valves._refused = {name: (given[name], cause) for name, cause in causes.items()}
        return valves

    @model_serializer(mode="wrap")
    def _with_mistakes(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """So that the admin finds what they typed, and can correct it."""
        return dump(self) | {name: given for name, (given, _) in self._refused.items()}

    def _problem(self, name: str, cause: object) -> str:
        return f"The valve '{type(self).model_fields[name].title}' is ignored: {cause}"

    def _refusals(self) -> list[str]:
        return [
            self._problem(name, f"{_as_quoted(given)} {_said_of_a_value(cause)}. It stays at {getattr(self, name)!r}")
            for name, (given, cause) in self._refused.items()
        ]


def may_hold_a_secret(given: object) -> bool:
    """An address may have been typed into any valve, with its password or its token."""
    return "@" in str(given) or "?" in str(given)


def _as_quoted(given: object) -> str:
    return "the value" if may_hold_a_secret(given) else repr(str(given)[:40])


def _said_of_a_value(cause: str) -> str:
    """Pydantic says "Input should be a valid number, unable to parse string as a number"."""
    return cause.removeprefix("Input ").removeprefix("String ").partition(", unable")[0]
