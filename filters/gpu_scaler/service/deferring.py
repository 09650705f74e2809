"""The function's side of the protocol. Where a connection leads to `gpu-scaler serve`, that one decides."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import asdict, replace
from http import HTTPStatus
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from gpu_scaler.addresses import are_on_one_machine
from gpu_scaler.answers import parsed
from gpu_scaler.background import in_the_background
from gpu_scaler.core.errors import Failure, Speaker, UpstreamError
from gpu_scaler.core.planner.forecast import RequestNeeds
from gpu_scaler.core.settings.typed_values import Source
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.observation import Request
from gpu_scaler.core.steps.commands import Order, OrderResult
from gpu_scaler.core.steps.tell import connection_in_words
from gpu_scaler.faults import CHECKED_BY_THE_STATUS, failing_open, note_mended, report_fault
from gpu_scaler.ollama.client import QUICK_SECONDS
from gpu_scaler.page.report import Problem, Report, ServerReport
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.machine import Server
from gpu_scaler.service.placer import RESTART_SECONDS, Asked, Placer
from gpu_scaler.service.protocol import (
    FORECAST,
    HEADERS_FIELD,
    HELLO,
    ORDERS,
    OWN_FIELD,
    OWN_LINE,
    REPORT,
    SETTINGS,
    TURNS,
    WARNINGS_FIELD,
    Asker,
    ForecastGiven,
    ForecastWanted,
    JobEnded,
    OrderAnswer,
    ReportWanted,
    SharedSettings,
    TenantAddress,
    TurnWanted,
)
from gpu_scaler.tenants.tenant import Tenant

ShapeT = TypeVar("ShapeT")
# It keeps no tenant's key on disk, so after a restart it has to hear of them again.
_SHARE_AGAIN_SECONDS = 10
# Making room waits for running replies, and then for a tenant to let go.
ROOM_SECONDS = 90
_SIGN_OF_LIFE_SECONDS = 10
# These concern Open WebUI, or name servers by addresses that only it knows.
_VALVES_KEPT_HERE = {
    *("gpu_sources", "image_server", "route_requests", "preferred_servers", "intercept_requests", "priority")
}


async def ask_serve(
    server: Server, path: str, message: object, shape: type[ShapeT], seconds: float = QUICK_SECONDS
) -> ShapeT:
    """Before a long wait, it has to show that its machine is awake."""
    if seconds > QUICK_SECONDS:
        await server.client.call(HELLO, {})
    return await server.client.ask_for(shape, path, to_jsonable_python(message), seconds)


def _address_of(tenant: Tenant, server: Server) -> TenantAddress:
    is_there = are_on_one_machine(tenant.key, server.key)
    return TenantAddress(type(tenant).__name__, tenant.url, tenant.authorization, is_there)


def _not_taken(server: Server) -> str:
    return f"gpu-scaler serve at {server.key} has not taken the valves"


async def share_settings(server: Server, valves: AdminValves | None) -> bool:
    """Whether it has taken them, for which it may want its key. None takes them back."""
    identity = server.client.identity
    if not identity.speaks_our_protocol:
        cause = "it is of a release that this function does not understand. Update both"
        report_fault(_not_taken(server), cause, CHECKED_BY_THE_STATUS)
        return False
    is_due = identity.valves != valves or time.monotonic() - identity.shared_at >= _SHARE_AGAIN_SECONDS
    if is_due or not identity.sharing:
        identity.valves, identity.shared_at = valves, time.monotonic()
        identity.sharing = in_the_background(_send_settings(server, valves))
    # Others may be waiting for the same answer, so one request's Stop must not cancel it.
    return await asyncio.shield(identity.sharing)


async def _send_settings(server: Server, valves: AdminValves | None) -> bool:
    settings = SharedSettings()
    if valves:
        settings = SharedSettings(
            {name: value for name, value in valves.changed.items() if name not in _VALVES_KEPT_HERE},
            valves.typed.sources.get(server.key, Source()).cards,
            tuple(_address_of(tenant, server) for tenant in await server.tenants(valves)),
        )
    identity = server.client.identity
    try:
        await ask_serve(server, SETTINGS, settings, dict[str, Any])
    except UpstreamError as error:
        identity.sharing, identity.refuses_the_key = None, error.failure.status == HTTPStatus.UNAUTHORIZED
        report_fault(_not_taken(server), error.failure.text, CHECKED_BY_THE_STATUS)
        return False
    identity.refuses_the_key = False
    note_mended(_not_taken(server))
    return True


async def forecast_from(
    server: Server, request: Request, needs: RequestNeeds, reads: bool = True
) -> ForecastGiven | None:
    """None unless the server is a `serve` that gives one."""
    if server.client.identity.is_serve and await share_settings(server, request.valves):
        with failing_open(f"no forecast from {server.key}", remedy=CHECKED_BY_THE_STATUS):
            wanted = ForecastWanted(request.model, request.options, request.ceiling, request.role.name, needs, reads)
            asked_at, given = time.time(), await ask_serve(server, FORECAST, wanted, ForecastGiven, ROOM_SECONDS / 10)
            return replace(given, summary=replace(given.summary, seen_at=asked_at))
    return None


class RemoteController:
    """The `serve` that a connection leads to."""

    def __init__(self, server: Server, valves: AdminValves) -> None:
        self._server, self._valves, self.ledger_name = server, valves, f"serve {server.key}"

    def placer(self, asked: Asked, executor: Executor) -> Placer:
        return RemotePlacer(asked, executor)

    async def take_valves(self) -> None:
        await share_settings(self._server, self._valves)

    async def obey(self, order: Order) -> OrderResult:
        server, its_own = self._server, replace(order, machine="", signs=frozenset())
        await self.take_valves()
        try:
            return (await ask_serve(server, ORDERS, its_own, OrderAnswer, ROOM_SECONDS)).as_a_result
        except UpstreamError as error:
            return OrderResult(f"gpu-scaler serve at {server.key} did not take the order: {error.failure.text[:300]}.")

    async def report(self, wanted: ReportWanted) -> Report:
        server, url = self._server, self._server.key
        try:
            theirs = await ask_serve(server, REPORT, replace(wanted, known_as=url), Report, ROOM_SECONDS / 3)
        except UpstreamError as error:
            cause = error.failure.text[:300]
            remedy = "Start it." if error.failure.in_transit else f"{cause}."
            remedy = remedy if server.client.identity.speaks_our_protocol else "Update both it and the function."
            problem = Problem(f"gpu-scaler serve at {url} gives no report", remedy, True)
            return Report(0, 0, [ServerReport(url, error=cause)], "", weaknesses=[problem])
        mistakes = (Problem(text, f"Correct it in serve.toml on {url}.", True) for text in theirs.valve_mistakes)
        return replace(
            theirs,
            servers=[replace(each, url=url, sensor="gpu-scaler serve") for each in theirs.servers],
            weaknesses=[*theirs.weaknesses, *mistakes],
            faults=[(at, f"gpu-scaler serve at {url}: {text}") for at, text in theirs.faults],
        )

    async def stand_down(self) -> None:
        await share_settings(self._server, None)


class RemotePlacer(Placer):
    """The `serve` places the request and retries it. That leaves this one a broken connection to it."""

    may_go = True
    _failures = 0

    async def place(self) -> None:
        await share_settings(self.server, self._executor.request.valves)

    def placed_payload(self) -> Mapping[str, Any]:
        request, origin, payload = self._executor.request, self._asked.origin, self._asked.payload
        asker = Asker(
            id=request.id,
            conversation=request.conversation,
            is_chat=origin.is_chat,
            role=origin.role.name,
            borrowed=origin.borrowed,
            is_routed=origin.is_routed,
            wants_status_lines=self._executor.tell is not None,
            message_number=origin.message_number,
            caller=origin.caller,
            wants_warnings=self._executor.tell is not None,
            wants_headers=self._executor.tell is None,
        )
        return {**payload, OWN_FIELD: asdict(asker)} if self.server.client.identity.speaks_our_protocol else payload

    async def is_own_line(self, line: bytes) -> bool:
        if is_own := line.startswith(OWN_LINE):
            await self.show_lines_in(json.loads(line))
        return is_own

    async def show_lines_in(self, answer: dict[str, Any]) -> None:
        self.headers = dict(answer.pop(HEADERS_FIELD, self.headers))
        if tell := self._executor.tell:
            with failing_open("cannot show a status line"):
                for line in answer.pop(OWN_FIELD, ()):
                    await tell(str(line))
                for line in answer.pop(WARNINGS_FIELD, ()):
                    await self._asked.warn(str(line))

    async def has_gone(self) -> bool:
        """One that is stopping takes no new connection, but still ends its replies."""
        return self._executor.acts and await self.server.client.hangs(_SIGN_OF_LIFE_SECONDS)

    async def replan(self, failure: Failure) -> bool:
        is_lost = failure.speaker is Speaker.CONNECTION and (self._failures or not failure.unreachable)
        if not (self._executor.acts and is_lost) or self._failures >= self._executor.request.valves.max_retries:
            return False
        self._failures += 1
        return await self.server.client.comes_back(RESTART_SECONDS)

    async def explained(self, failure: Failure) -> Failure:
        """What it reports, it has explained already."""
        if failure.speaker is not Speaker.CONNECTION:
            return failure
        return connection_in_words(failure, is_to_serve=True, was_made=bool(self._failures))


class DeferredTurn:
    """A `Turn` that `serve` keeps. The job itself is still ordered from here."""

    def __init__(self, tenant: Tenant, server: Server, model: str = "") -> None:
        wanted = to_jsonable_python(TurnWanted(_address_of(tenant, server), model))
        self._server, self._lines = server, server.client.lines(TURNS, wanted)

    async def _starts(self) -> AsyncGenerator[str, None]:
        with failing_open(f"cannot have {self._server.key} make room"):
            while line := await asyncio.wait_for(anext(self._lines, b""), ROOM_SECONDS):
                yield parsed(line, str)

    async def draw(self, order: Callable[[], Awaitable[Any]]) -> Any:
        outcomes: list[Any] = []
        async with aclosing(self._lines), aclosing(self._starts()) as starts:
            async for name in starts:
                outcomes += await asyncio.gather(order(), return_exceptions=True)
                has_worked = bool(outcomes[-1]) and not isinstance(outcomes[-1], BaseException)
                try:
                    await ask_serve(self._server, f"{TURNS}/{name}", JobEnded(has_worked), dict[str, Any])
                except UpstreamError:
                    # It is stopping, and waits for this turn to end.
                    break
        if outcomes and isinstance(outcomes[-1], BaseException):
            raise outcomes[-1]
        return outcomes[-1] if outcomes else await order()

    async def begin_chat(self) -> None:
        await asyncio.wait_for(anext(self._lines, None), ROOM_SECONDS)

    def end(self) -> asyncio.Future[Any]:
        return self._server.machine.keep(self._lines.aclose())
