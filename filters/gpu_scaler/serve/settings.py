"""The settings of `serve`. Flags overrule the environment, and that the file. Open WebUI's valves come on top."""

import asyncio
import difflib
import os
import re
import tomllib
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any
from urllib.parse import urlsplit

import gpu_scaler.tenants
from gpu_scaler.core.settings.names import quoted, web_address
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.ollama.address import LOOPBACK, ollama_address
from gpu_scaler.serve.files import settings_file
from gpu_scaler.service.protocol import TenantAddress
from gpu_scaler.tenants.tenant import Tenant
from vram_estimator.units import MIB, InputError

USUAL_PORT, PREFIX = 11435, "GPU_SCALER_"
_OWN_NAMES = ("ollama_url", "listen", "games", "not_games", "tenants")
NAMES = (*_OWN_NAMES, *AdminValves.model_fields)
_MOST_FILE_BYTES, _LOOK_SECONDS = MIB, 0.5


@dataclass(frozen=True)
class ServeSettings:
    ollama_url: str
    host: str
    port: int
    games: tuple[str, ...] = ()
    not_games: tuple[str, ...] = ()
    tenants: tuple[TenantAddress, ...] = ()
    # As they were written.
    valves: tuple[tuple[str, Any], ...] = ()


def tenant_kinds() -> dict[str, type[Tenant]]:
    """By the name of its class in small letters, so that a new tenant needs no entry here."""
    modules = (import_module(f"gpu_scaler.tenants.{each.name}") for each in iter_modules(gpu_scaler.tenants.__path__))
    classes = (value for module in modules for value in vars(module).values() if isinstance(value, type))
    return {
        kind.__name__.lower(): kind for kind in classes if issubclass(kind, Tenant) and not kind.__abstractmethods__
    }


def _in_the_file(file: Path | None) -> dict[str, Any]:
    path = file or settings_file()
    if not (file or path.exists()):
        return {}
    try:
        if path.stat().st_size > _MOST_FILE_BYTES:
            raise InputError(f"it is over the limit of {_MOST_FILE_BYTES // MIB} MiB")
        written = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, InputError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    settings = {name.strip().lower().replace("-", "_"): value for name, value in written.items()}
    if unknown := [name for name in settings if name not in NAMES]:
        nearest = difflib.get_close_matches(unknown[0], NAMES, n=1)
        raise InputError(f"{path} has no setting {unknown[0][:40]!r}" + "".join(f"; write {n}" for n in nearest))
    return settings


def in_the_environment() -> dict[str, str]:
    return {name: value for name in NAMES if (value := os.environ.get(PREFIX + name.upper(), "").strip())}


def _entries(value: object) -> tuple[str, ...]:
    """A list, a table, or one text with semicolons."""
    if isinstance(value, dict):
        value = [f"{name} = {each}" for name, each in value.items()]
    entries = value if isinstance(value, list) else re.split(r"[;\n]", str(value or ""))
    return tuple(filter(None, (str(entry).strip() for entry in entries)))


def _tenant(entry: str) -> TenantAddress:
    name, _, url = entry.partition("=")
    if (kind := re.sub(r"[\s_-]", "", name.lower())) not in tenant_kinds():
        raise InputError(f"tenants: {quoted(name.strip())} is none of {', '.join(tenant_kinds())}")
    return TenantAddress(kind, web_address(url).removesuffix("/v1"))


def _host_and_port(text: str) -> tuple[str, int]:
    text = text.strip().lower().removeprefix("http://").rstrip("/")
    try:
        parts = urlsplit(f"//:{text}" if text.isdigit() else f"//{text}")
        if not (parts.path or parts.port == 0 or re.search(r"[\s@?#]", text)):
            return parts.hostname or "127.0.0.1", parts.port or USUAL_PORT
    except ValueError:
        pass
    raise InputError(f"cannot listen on {quoted(text)}; write it like 127.0.0.1:{USUAL_PORT}")


def valves_from(given: Mapping[str, Any]) -> AdminValves:
    as_text = {name: ";".join(_entries(value)) for name, value in given.items() if isinstance(value, list | dict)}
    return AdminValves.from_saved({**given, **as_text})


def with_settings_for_valves(text: str, but_for: Collection[str] = (), where: str = " in serve.toml") -> str:
    """For a reader who may have no Open WebUI, and has never seen a valve."""
    names = {AdminValves.title_of(name): name for name in AdminValves.model_fields if name not in but_for}

    def renamed(found: re.Match[str]) -> str:
        return f"setting {names[found[1]]}{where}" if found[1] in names else found[0]

    return re.sub(r"valve '(.+?)'(?!\w)(?: \(\w+\))?", renamed, text)


def read_settings(file: Path | None = None, ollama: str | None = None, listen: str | None = None) -> ServeSettings:
    given = _in_the_file(file) | in_the_environment()
    valves = {name: value for name, value in given.items() if name not in _OWN_NAMES}
    if problems := valves_from(valves).mistakes:
        mistake = with_settings_for_valves(problems[0].split(". It stays")[0].replace(" is ignored", "", 1), where="")
        raise InputError(mistake[0].lower() + mistake[1:])
    host, port = _host_and_port(listen or str(given.get("listen", "")))
    # OLLAMA_HOST may be there to send clients to `serve`.
    usual = LOOPBACK if urlsplit(ollama_address(None)).port == port else None
    return ServeSettings(
        ollama_address(ollama or str(given.get("ollama_url", "")) or usual),
        host,
        port,
        games=_entries(given.get("games")),
        not_games=_entries(given.get("not_games")),
        tenants=tuple(map(_tenant, _entries(given.get("tenants")))),
        valves=tuple(valves.items()),
    )


@dataclass(frozen=True)
class SettingsSource:
    """The flags of `serve`."""

    file: Path | None = None
    ollama: str | None = None
    listen: str | None = None

    def read(self) -> ServeSettings:
        return read_settings(self.file, self.ollama, self.listen)

    def _version(self) -> object:
        with suppress(OSError):
            facts = (self.file or settings_file()).stat()
            return facts.st_mtime_ns, facts.st_size, facts.st_ino
        return None

    async def changes(self) -> AsyncIterator[None]:
        """Each once the file has been still for a moment, since an editor may empty it before it writes."""
        taken = seen = self._version()
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            earlier, seen = seen, self._version()
            if taken != seen == earlier:
                taken = seen
                yield
