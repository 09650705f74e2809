"""The service as `serve` runs it: one Ollama, this machine's sensors, and settings that Open WebUI may add to."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import httpx

from gpu_scaler.addresses import is_this_machine
from gpu_scaler.core.settings.names import server_key, web_address
from gpu_scaler.core.settings.priorities import Priority
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.holds import OF_A_REQUEST, holds_of
from gpu_scaler.core.state.ledger import Document, HoldKind, Ledger
from gpu_scaler.core.steps.commands import Order, OrderResult
from gpu_scaler.faults import log
from gpu_scaler.page.report import Problem, Report
from gpu_scaler.sensors.local import LocalSensor
from gpu_scaler.sensors.nvidia import NvidiaSensor
from gpu_scaler.serve.files import state_file
from gpu_scaler.serve.intake import Intake, most_requests
from gpu_scaler.serve.metrics import PrometheusMeter
from gpu_scaler.serve.nvml import PyNvml
from gpu_scaler.serve.settings import ServeSettings, SettingsSource, tenant_kinds, valves_from, with_settings_for_valves
from gpu_scaler.serve.storing import WrittenBehind
from gpu_scaler.serve.upstream import VIA
from gpu_scaler.service.findings import missing_pin
from gpu_scaler.service.machine import Server
from gpu_scaler.service.orders import obey
from gpu_scaler.service.protocol import SharedSettings, TenantAddress
from gpu_scaler.service.runtime import Connected, Host, Runtime
from gpu_scaler.tenants.tenant import Tenant
from vram_estimator.units import InputError

_SHARED_KEY, _CHOICES_KEY = "valves of Open WebUI", "choices"
_MOST_CLIENTS = 12
# The label of all requests that come through the function.
THE_FUNCTION = "Open WebUI"
_NEEDS_A_RESTART = Problem("A new listen or ollama_url in serve.toml is not in force yet", "Restart gpu-scaler serve.")


class _SharedValves(Document):
    """They hold for direct clients too, also while Open WebUI is down."""

    valves: dict[str, Any] = {}  # noqa: RUF012
    cards: tuple[str, ...] = ()


class Choices(Document):
    """What was chosen with the page's buttons, or with their commands."""

    pins: tuple[str, ...] = ()
    not_games: tuple[str, ...] = ()
    # By a client's label.
    priorities: dict[str, Priority] = {}  # noqa: RUF012

    def is_no_game(self, name: str) -> bool:
        return name.lower() in map(str.lower, self.not_games)


class Station:
    runtime: Runtime

    def __init__(self, settings: ServeSettings) -> None:
        self.settings, self.meter = settings, PrometheusMeter()
        self._key, self._kinds = server_key(settings.ollama_url), tenant_kinds()
        self.backend, self._shared = WrittenBehind(state_file(self._key)), SharedSettings()
        self.choices, self.intake = Choices(), Intake(most_requests())
        self.valves = self._valves_in_force()
        # What is wrong with serve.toml as it is now.
        self.problem: Problem | None = None
        # The labels of the latest clients.
        self.clients: dict[str, None] = {}
        self.has_the_function_asked = False
        # Set when the settings or the choices have changed.
        self.has_changed = asyncio.Event()

    async def open(self) -> None:
        host = Host(self._deployment, self._tenants, lambda: self.meter, LocalSensor(NvidiaSensor(PyNvml)))
        self.runtime = await Runtime.start(self.backend, host=host)
        stored = await self.runtime.store.read(_SHARED_KEY, _SharedValves)
        self._shared = SharedSettings(stored.valves, stored.cards)
        self.choices = await self.runtime.store.read(_CHOICES_KEY, Choices)
        self.valves = self._valves_in_force()

    async def start(self) -> None:
        """Once it has its port, and so is known not to be a second copy."""
        await (server := self.server()).machine.update(server, _end_holds_of_an_earlier_run)
        await self.runtime.watcher.refresh()

    async def stop(self) -> None:
        await self.server().journal.flush()
        self.runtime.stop()
        await self.backend.rest()

    @property
    def valves_as_set(self) -> AdminValves:
        """Without the choices."""
        shared = self._shared
        cards = {"gpu_sources": f"{self._key} = local cards {','.join(shared.cards)}"} if shared.cards else {}
        return valves_from(dict(self.settings.valves) | dict(shared.valves) | cards)

    def _valves_in_force(self) -> AdminValves:
        valves = self.valves_as_set
        valves.pinned_models = ", ".join(dict.fromkeys([*valves.pins, *self.choices.pins]))
        return valves

    async def _apply(self) -> bool:
        """Whether all is on disk."""
        self.valves = self._valves_in_force()
        self.has_changed.set()
        is_written = await self.backend.write()
        await self.runtime.watcher.refresh()
        return is_written

    async def take(self, shared: SharedSettings) -> None:
        def keep(stored: _SharedValves) -> None:
            stored.valves = {name: value for name, value in self.valves_as_set.changed.items() if name in shared.valves}
            stored.cards = shared.cards

        if shared != self._shared:
            self._shared = shared
            self.valves = self._valves_in_force()
            await self.runtime.store.update(_SHARED_KEY, _SharedValves, keep)
            await self._apply()

    async def choose(self, change: Callable[[Choices], None]) -> bool:
        """Whether that will outlast a restart."""

        def changed(stored: Choices) -> Choices:
            change(stored)
            return stored

        self.choices = await self.runtime.store.update(_CHOICES_KEY, Choices, changed)
        return await self._apply()

    async def obey(self, order: Order) -> OrderResult:
        result = await obey(order, self.valves, [self.server()])
        notes = result.notes if await self.backend.write() else (*result.notes, "a restart of serve would undo this.")
        return replace(result, refusal=self.in_its_words(result.refusal), notes=notes)

    async def follow(self, source: SettingsSource) -> None:
        """Takes the settings again whenever their file changes."""
        async for _ in source.changes():
            try:
                new, old = await asyncio.to_thread(source.read), self.settings
            except InputError as error:
                self.problem = Problem(f"The last good settings stay, since {error}", "Correct the file.", True)
            else:
                self.settings = replace(new, ollama_url=old.ollama_url, host=old.host, port=old.port)
                self.problem = None if self.settings == new else _NEEDS_A_RESTART
                await self._apply()
            log.info("GPU Scaler: %s", self.problem.text if self.problem else "the settings were read again")

    def note_client(self, label: str) -> None:
        self.clients.pop(label, None)
        self.clients[label] = None
        if len(self.clients) > _MOST_CLIENTS:
            del self.clients[next(iter(self.clients))]

    def in_its_words(self, text: str) -> str:
        """A valve that is set in Open WebUI overrules the file, and so keeps its name."""
        return with_settings_for_valves(text, but_for=self._shared.valves)

    @property
    def running_games(self) -> list[str]:
        return sorted(set(self.runtime.games.names_by_process.values())) if self.runtime.games else []

    def as_it_tells(self, report: Report, is_for_open_webui: bool) -> Report:
        """With its own findings, and in its reader's words."""
        lost_pins = [name for name in self.choices.pins if missing_pin(name) in report.valve_mistakes]
        # The function checks its own pins, which may be on another server.
        mistakes = () if "pinned_models" in self._shared.valves else report.valve_mistakes
        findings = [
            *filter(None, [self.problem]),
            *(Problem(f"{name} is pinned, but Ollama lacks it", f"Run: gpu-scaler unpin {name}") for name in lost_pins),
            *report.weaknesses,
        ]
        words = str if is_for_open_webui else self.in_its_words
        return replace(
            report,
            valve_mistakes=[self.in_its_words(text) for text in mistakes if text not in map(missing_pin, lost_pins)],
            weaknesses=[replace(each, text=words(each.text), remedy=words(each.remedy)) for each in findings],
            settings="the function's valves, or else in serve.toml" if self._shared.valves else "serve.toml",
        )

    def server(self, authorization: str | None = None) -> Server:
        headers = {"Via": VIA} | ({"Authorization": authorization} if authorization else {})
        return self.runtime.server(self.valves, self.settings.ollama_url, headers)

    async def _deployment(self) -> tuple[AdminValves, Sequence[Connected]]:
        return self.valves, [Connected(self.settings.ollama_url, {"Via": VIA})]

    def tenant_at(self, address: TenantAddress) -> Tenant | None:
        """None for a kind that only a later release knows."""
        if not (kind := self._kinds.get(address.kind.lower())):
            return None
        tenant = kind(self.runtime.http, address.url, address.authorization)
        tenant.beside = (self._key,)
        return tenant

    async def _tenants(self, http: httpx.AsyncClient, valves: AdminValves) -> Sequence[Tenant]:
        tenants = filter(None, map(self.tenant_at, (*self.settings.tenants, *self._shared.tenants)))
        return list({_place_of(tenant): tenant for tenant in tenants}.values())


def as_seen_from_here(address: TenantAddress, own_address: str) -> TenantAddress:
    """A container's name for this machine, such as host.docker.internal, leads to where its own requests come in."""
    url = httpx.URL(web_address(address.url))
    is_to_be_renamed = address.is_on_your_machine and url.scheme == "http" and url.host.endswith(".internal")
    return replace(address, url=str(url.copy_with(host=own_address))) if is_to_be_renamed else address


def _place_of(tenant: Tenant) -> object:
    """This machine has several addresses."""
    return (type(tenant), urlsplit(tenant.key).port) if is_this_machine(tenant.key) else tenant.key


def _end_holds_of_an_earlier_run(ledger: Ledger) -> None:
    """Its requests and jobs have ended with it. Orders and games go on."""
    for owner in holds_of(ledger, HoldKind.WATCH, HoldKind.JOB, *OF_A_REQUEST):
        del ledger.holds[owner]
