"""The one interface through which a front door reaches whatever decides for a connection."""

from typing import Protocol

from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.steps.commands import Order, OrderResult
from gpu_scaler.page.report import Report
from gpu_scaler.service.deferring import RemoteController
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.local import LocalController
from gpu_scaler.service.machine import Server
from gpu_scaler.service.placer import Asked, Placer
from gpu_scaler.service.protocol import ReportWanted


class Controller(Protocol):
    @property
    def ledger_name(self) -> str:
        """Controllers with the same name decide for the same cards."""

    def placer(self, asked: Asked, executor: Executor) -> Placer: ...

    async def take_valves(self) -> None:
        """Sees to it that it goes by the valves that it was made with."""

    async def obey(self, order: Order) -> OrderResult: ...

    async def report(self, wanted: ReportWanted) -> Report:
        """It has one server, and the findings about that."""

    async def stand_down(self) -> None:
        """The filter has been switched off."""


def known_controller_of(server: Server, valves: AdminValves, runs_in_serve: bool = False) -> Controller:
    """By the server's last answer."""
    if server.client.identity.is_serve:
        return RemoteController(server, valves)
    return LocalController(server, valves, runs_in_serve)


async def controller_of(
    server: Server, valves: AdminValves, is_needed: bool = False, runs_in_serve: bool = False
) -> Controller:
    await server.client.is_serve(is_needed)
    return known_controller_of(server, valves, runs_in_serve)
