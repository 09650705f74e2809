"""The GPU sources valve: which sensor belongs to which Ollama server."""

import re
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import urlsplit

from gpu_scaler.domain.names import quoted, server_key, web_address, with_logins_escaped
from vram_estimator.units import InputError, parse_size

MAX_SOURCES_CHARACTERS = 8000
LOCAL = "local"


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
