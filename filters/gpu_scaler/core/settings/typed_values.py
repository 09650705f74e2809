"""Valves as people type them. Open WebUI hides why it refuses a value, so a mistake is saved, and reported on use."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, PrivateAttr, ValidationError, model_serializer, model_validator
from pydantic_core import ErrorDetails

from gpu_scaler.core.settings.names import keys_meant_by, quoted, server_key, web_address, with_logins_escaped
from vram_estimator.units import MIB, InputError, format_size, parse_size

# With three digits after it, a comma may as well mark thousands.
_DECIMAL = r"\s*(\d{1,9}(?:\.\d{1,9}|,\d{1,2})?|\.\d{1,9})\s*"
_LONGEST_SECONDS = 7 * 86400
_SECONDS_IN = {"s|secs?|seconds?|": 1, "m|mins?|minutes?": 60, "h|hrs?|hours?": 3600, "d|days?": 86400}
_TIME_PART = re.compile(r"([\d.,]+\s*[a-z]*)(?:,?\s+and\s|,\s)?\s*", re.I)
_QUOTED = re.compile(r"""(?<!\w)['"].*['"](?!\w)""")
_SMALLEST_CARD_BYTES = 256 * MIB
MAX_SOURCES_CHARACTERS = 8000
LOCAL = "local"
# Open WebUI shows the valves as one list, so only their titles can set them apart.
ADVANCED = "Advanced: "
# Among the saved valves: for each that holds a mistake, the value that it had before.
LAST_GOOD = "last_good"


def _number_before(units: str, value: object) -> float | None:
    match = re.fullmatch(rf"{_DECIMAL}(?:{units})\s*", value[:64], re.I) if isinstance(value, str) else None
    return float(match[1].replace(",", ".")) if match else None


def as_percent(value: object) -> object:
    number = _number_before("%?", value)
    return value if number is None else number


def as_share(value: object) -> object:
    """For a percentage that cannot be below 1, so that 0.8 can only mean 80. So 1.0 is 100, and a plain 1 is not."""
    number, is_a_fraction = as_percent(value), bool(re.search("[.,]", str(value))) and "%" not in str(value)
    return round(100 * number, 6) if isinstance(number, float) and is_a_fraction and 0 < number <= 1 else number


def _seconds_in(part: str) -> float | None:
    numbers = ((_number_before(units, part), seconds) for units, seconds in _SECONDS_IN.items())
    return next((number * seconds for number, seconds in numbers if number is not None), None)


def as_seconds(value: object) -> object:
    """Such as 90, 2m, 1h30m or 1h30. Of several parts, each needs a unit."""
    text = re.sub(r"(h\s*\d\d)$", r"\1m", value[:64].strip(), flags=re.I) if isinstance(value, str) else ""
    parts = _TIME_PART.findall(text)
    lacks_a_unit = len(parts) > 1 and not all(part[-1].isalpha() for part in parts)
    seconds = [each for each in map(_seconds_in, parts) if each is not None]
    is_a_time = parts and len(seconds) == len(parts) and not (lacks_a_unit or _TIME_PART.sub("", text))
    return sum(seconds) if is_a_time else value


def parse_seconds(text: str) -> float:
    seconds, typed = as_seconds(text), text.strip()[:40]
    if not isinstance(seconds, float) or not 0 < seconds <= _LONGEST_SECONDS:
        raise InputError(f"{typed!r} is not a time of up to a week; write it like 90m, 2h or 1h30m")
    if seconds < 60 and not typed[-1].isalpha():
        raise InputError(f"{typed!r} needs a unit, such as {typed}h or {typed}m")
    return seconds


def duration_in_words(seconds: float) -> str:
    if seconds < 120:
        return f"{max(0, seconds):.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{60 * hours + minutes} min" if hours < 3 else f"{hours} h" + (f" {minutes} min" if minutes else "")


def parse_card_size(text: str) -> int:
    if 0 < (size_bytes := parse_size(text)) < _SMALLEST_CARD_BYTES:
        raise InputError(f"{format_size(size_bytes)} is too little for a card; write it like 8GB")
    return size_bytes


@dataclass(frozen=True)
class Source:
    # LOCAL, an exporter's address, or "" for no sensor.
    sensor: str = ""
    cards: tuple[str, ...] = ()
    vram_bytes: int = 0
    # The keys that its Ollama's address may stand for.
    servers: tuple[str, ...] = field(default=(), compare=False)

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
        return Source(vram_bytes=parse_card_size(sensor))
    if ":" not in sensor:
        raise InputError(f"{quoted(sensor)} is not an exporter's address, a size like 8GB, local or none")
    address = web_address(sensor)
    return Source(address if urlsplit(address).path else f"{address}/metrics", names)


@lru_cache(maxsize=8)
def parse_sources(text: str) -> dict[str, Source]:
    """Entries like `OLLAMA_URL = SOURCE [cards 0,1]`, separated by semicolons or line breaks."""
    if len(text) > MAX_SOURCES_CHARACTERS:
        raise InputError(f"the list of GPU sources is over {MAX_SOURCES_CHARACTERS} characters long")
    sources: dict[str, Source] = {}
    for number, entry in enumerate(filter(str.strip, re.split(r"[;\n]", with_logins_escaped(text))), 1):
        server, equals, source = entry.partition("=")
        try:
            if not equals or not source.strip():
                raise InputError("write it like http://gpu-box:11434 = http://gpu-box:9835/metrics")
            keys = keys_meant_by(server)
            found = replace(_source(source), servers=keys)
            sources = dict.fromkeys(keys, found) | sources | {keys[0]: found}
        except InputError as error:
            raise InputError(f"entry {number}: {error}") from None
    return sources


class LenientValves(BaseModel):
    # Valve -> (what was given, what is wrong with it). The valve has its last good value, or else its default.
    _refused: dict[str, tuple[Any, str]] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _set_mistakes_aside(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        try:
            return validate(given)
        except ValidationError as error:
            if not isinstance(given, dict):
                raise
            causes = {str(item["loc"][0]): _cause_of(item) for item in error.errors()}
        sound = {name: value for name, value in given.items() if name not in causes}
        try:
            valves = validate(sound | {name: value for name, value in last_good_in(given).items() if name in causes})
        except ValidationError:
            valves = validate(sound)
        valves._refused = {name: (given[name], cause) for name, cause in causes.items()}
        return valves

    @model_serializer(mode="wrap")
    def _with_mistakes(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """So that the admin finds what they typed, and can correct it."""
        last_good = {name: value for name, value in self.changed.items() if name in self._refused}
        mistakes = {name: given for name, (given, _) in self._refused.items()}
        return _as_saved(dump(self)) | mistakes | ({LAST_GOOD: last_good} if last_good else {})

    @property
    def changed(self) -> dict[str, Any]:
        """The values in force that are not the defaults."""
        return _as_saved({name: value for name, value in self if value != type(self).model_fields[name].default})

    @classmethod
    def title_of(cls, name: str) -> str:
        return str(cls.model_fields[name].title).removeprefix(ADVANCED)

    @classmethod
    def in_words(cls, name: str) -> str:
        """Every message names a valve in this way, so that `serve` can put its own setting there."""
        return f"the valve '{cls.title_of(name)}'"

    @property
    def mistakes(self) -> list[str]:
        return [
            f"The valve '{self.title_of(name)}' is ignored: {cause}. It stays {_state_of(getattr(self, name))}"
            for name, (_, cause) in self._refused.items()
        ]


def last_good_in(saved: dict[str, Any]) -> dict[str, Any]:
    return found if isinstance(found := saved.get(LAST_GOOD), dict) else {}


def _as_saved(values: dict[str, Any]) -> dict[str, Any]:
    """Whole numbers have no decimals, since a limit of 1.0 would be read back as 100."""
    return {name: int(each) if isinstance(each, float) and each.is_integer() else each for name, each in values.items()}


def _may_hold_a_secret(given: object) -> bool:
    """An address may have been typed into any valve, with its password or its token."""
    return "@" in str(given) or "?" in str(given)


def _state_of(value: object) -> str:
    if _may_hold_a_secret(value):
        return "as it was"
    return f"at {value:g}" if isinstance(value, float) else "empty" if value == "" else f"at {value!r:.80}"


def _cause_of(error: ErrorDetails) -> str:
    """Pydantic says "Input should be a valid number, unable to parse string as a number"."""
    given, own_error = error["input"], error.get("ctx", {}).get("error")
    said = error["msg"].removeprefix("Input ").removeprefix("String ").partition(", unable")[0]
    if _may_hold_a_secret(given):
        return _QUOTED.sub("the value", str(own_error)) if own_error else f"the value {said}"
    return str(own_error or f"{str(given)[:40]!r} {said}")
