"""The service as `serve` runs it: one Ollama, this machine's sensors, and settings that Open WebUI may add to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import httpx

from gpu_scaler.addresses import is_this_machine
from gpu_scaler.core.settings.names import server_key, web_address
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.holds import OF_A_REQUEST, holds_of
from gpu_scaler.core.state.ledger import Document, HoldKind, Ledger
from gpu_scaler.sensors.local import LocalSensor
from gpu_scaler.sensors.nvidia import NvidiaSensor
from gpu_scaler.serve.files import state_file
from gpu_scaler.serve.intake import Intake, most_requests
from gpu_scaler.serve.metrics import PrometheusMeter
from gpu_scaler.serve.nvml import PyNvml
from gpu_scaler.serve.settings import ServeSettings, tenant_kinds, valves_from
from gpu_scaler.serve.storing import WrittenBehind
from gpu_scaler.serve.upstream import VIA
from gpu_scaler.service.machine import Server
from gpu_scaler.service.protocol import SharedSettings, TenantAddress
from gpu_scaler.service.runtime import Connected, Host, Runtime
from gpu_scaler.tenants.tenant import Tenant

_SHARED_KEY = "valves of Open WebUI"


class _SharedValves(Document):
    """They hold for direct clients too, also while Open WebUI is down."""

    valves: dict[str, Any] = {}  # noqa: RUF012
    cards: tuple[str, ...] = ()


class Station:
    runtime: Runtime

    def __init__(self, settings: ServeSettings) -> None:
        self.settings, self.meter = settings, PrometheusMeter()
        self._key, self._kinds = server_key(settings.ollama_url), tenant_kinds()
        self.backend, self._shared = WrittenBehind(state_file(self._key)), SharedSettings()
        self.valves, self.intake = self._valves_under(self._shared), Intake(most_requests())

    async def open(self) -> None:
        host = Host(self._deployment, self._tenants, lambda: self.meter, LocalSensor(NvidiaSensor(PyNvml)))
        self.runtime = await Runtime.start(self.backend, host=host)
        stored = await self.runtime.store.read(_SHARED_KEY, _SharedValves)
        self._shared = SharedSettings(stored.valves, stored.cards)
        self.valves = self._valves_under(self._shared)

    async def start(self) -> None:
        """Once it has its port, and so is known not to be a second copy."""
        await (server := self.server()).machine.update(server, _end_holds_of_an_earlier_run)
        await self.runtime.watcher.refresh()

    async def stop(self) -> None:
        await self.server().journal.flush()
        self.runtime.stop()
        await self.backend.rest()

    def _valves_under(self, shared: SharedSettings) -> AdminValves:
        cards = {"gpu_sources": f"{self._key} = local cards {','.join(shared.cards)}"} if shared.cards else {}
        return valves_from(dict(self.settings.valves) | dict(shared.valves) | cards)

    async def take(self, shared: SharedSettings) -> None:
        def keep(stored: _SharedValves) -> None:
            stored.valves = {name: value for name, value in self.valves.changed.items() if name in shared.valves}
            stored.cards = shared.cards

        if shared != self._shared:
            self._shared, self.valves = shared, self._valves_under(shared)
            await self.runtime.store.update(_SHARED_KEY, _SharedValves, keep)
            await self.backend.write()
            await self.runtime.watcher.refresh()

    @property
    def has_the_functions_pins(self) -> bool:
        return "pinned_models" in self._shared.valves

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
