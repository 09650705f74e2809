"""What `serve` answers itself: its side of service/protocol.py, the page and the metrics."""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from aiohttp import web
from pydantic_core import to_json

from gpu_scaler.answers import AnswerError, parsed
from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.planner.forecast import for_this_request, summary_of
from gpu_scaler.core.state.history import WEEK_SECONDS
from gpu_scaler.core.state.observation import Role
from gpu_scaler.core.steps.commands import Order, answer_in_words
from gpu_scaler.ollama.client import METRICS_PATH
from gpu_scaler.page.chart import Colours
from gpu_scaler.page.page import PAGE_DETAILS, history_part
from gpu_scaler.page.report import Report
from gpu_scaler.serve.access import has_key, is_from_a_page, is_from_our_page, is_from_this_machine
from gpu_scaler.serve.buttons import PRESS_PATH, Press, Pressed, press
from gpu_scaler.serve.page import PAGE_HEADERS, history_version, live_page, page_asking_for_the_key, parts_of
from gpu_scaler.serve.present import Lookout
from gpu_scaler.serve.station import Station, as_seen_from_here
from gpu_scaler.serve.upstream import error_response
from gpu_scaler.service import protocol
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.protocol import (
    ForecastGiven,
    ForecastWanted,
    JobEnded,
    OrderAnswer,
    ReportWanted,
    SharedSettings,
    TenantAddress,
    TurnWanted,
)
from gpu_scaler.service.status import full_report
from gpu_scaler.service.turns import Turn
from vram_estimator.units import MIB, InputError

MOST_MESSAGE_BYTES = MIB
STOP_PATH = f"{protocol.OWN_PATH}/v1/stop"
_NO_KEY, _WRONG_KEY = "This needs the key of gpu-scaler serve", "The key that was sent to gpu-scaler serve is wrong"
_PAGES = (protocol.OWN_PATH, f"{protocol.OWN_PATH}/")
_NOW_PATH, _HISTORY_PATH = f"{protocol.OWN_PATH}/now", f"{protocol.OWN_PATH}/history"
_FOR_OUR_PAGE = (_NOW_PATH, _HISTORY_PATH, PRESS_PATH)
ShapeT = TypeVar("ShapeT")
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


async def _message_in(request: web.Request, shape: type[ShapeT]) -> ShapeT:
    try:
        return parsed(await request.clone(client_max_size=MOST_MESSAGE_BYTES).read(), shape)
    except web.HTTPRequestEntityTooLarge:
        raise AnswerError(f"is over the limit of {MOST_MESSAGE_BYTES // MIB} MiB") from None


def _as_json(message: object) -> web.Response:
    return web.Response(body=to_json(message), content_type="application/json", headers={"Cache-Control": "no-store"})


def _as_html(page: str, status: int = 200) -> web.Response:
    return web.Response(status=status, text=page, content_type="text/html", headers=PAGE_HEADERS)


def _from_here(request: web.Request, address: TenantAddress) -> TenantAddress:
    return as_seen_from_here(address, request.get_extra_info("sockname", ("127.0.0.1",))[0])


class Control:
    def __init__(self, station: Station, key: str) -> None:
        self._station, self._key = station, key
        self.is_stopping, self._lookout, self._colours = asyncio.Event(), Lookout(station), Colours()
        # By name, how the jobs went that the function has been told to start.
        self._jobs: dict[str, asyncio.Future[bool]] = {}

    def routes(self) -> list[web.RouteDef]:
        pages = {
            **dict.fromkeys(_PAGES, self._page),
            _NOW_PATH: self._now,
            _HISTORY_PATH: self._history,
            METRICS_PATH: self._metrics,
        }
        calls = {
            PRESS_PATH: self._press,
            protocol.HELLO: self._hello,
            protocol.SETTINGS: self._settings,
            protocol.ORDERS: self._order,
            STOP_PATH: self._stop,
            protocol.REPORT: self._report,
            protocol.FORECAST: self._forecast,
            protocol.TURNS: self._turn,
            f"{protocol.TURNS}/{{name}}": self._job_ended,
        }
        return [
            *(web.get(path, partial(self._guarded, handler)) for path, handler in pages.items()),
            *(web.post(path, partial(self._guarded, handler)) for path, handler in calls.items()),
        ]

    async def _guarded(self, handler: Handler, request: web.Request) -> web.StreamResponse:
        is_ours = request.path in _FOR_OUR_PAGE and is_from_our_page(request)
        is_from_another_page = is_from_a_page(request) and not is_ours
        # A form or a script can post anywhere unasked, but not as JSON.
        if is_from_another_page or (request.method == "POST" and request.content_type != "application/json"):
            return error_response(request.path, 403, "A web page may not do this. A program has to send JSON")
        if not (has_key(request, self._key) or is_from_this_machine(request)):
            cause = _WRONG_KEY if "Authorization" in request.headers else _NO_KEY
            if request.path in _PAGES:
                refusal = _as_html(page_asking_for_the_key(cause), 401)
            else:
                refusal = error_response(request.path, 401, f"{cause}. {protocol.WHERE_THE_KEY_IS}")
            refusal.headers["WWW-Authenticate"] = 'Basic realm="GPU Scaler: any name, and its key as the password"'
            return refusal
        try:
            return await handler(request)
        except InputError as error:
            text = f"The request {error}" if type(error) is AnswerError else self._station.in_its_words(str(error))
            return error_response(request.path, 400, text)

    async def _full_report(self, seconds: float, most: int, known_as: str = "") -> Report:
        station, seconds, most = self._station, min(seconds, WEEK_SECONDS), min(most, protocol.MOST_DETAILS)
        report = await full_report(
            [station.server()], station.valves, station.runtime.store, seconds, most, is_serve=True, known_as=known_as
        )
        return station.as_it_tells(report, is_for_open_webui=bool(known_as))

    async def _history_part(self) -> str:
        report = await self._full_report(WEEK_SECONDS, PAGE_DETAILS)
        return await asyncio.to_thread(history_part, report, self._colours)

    async def _page(self, _: web.Request) -> web.Response:
        history, present = await self._history_part(), await self._lookout.present(wakes_the_cards=True)
        parts = parts_of(present, self._station, self._colours)
        return _as_html(live_page(parts, history, history_version(present, self._station)))

    async def _now(self, _: web.Request) -> web.Response:
        present = await self._lookout.present()
        parts = parts_of(present, self._station, self._colours)
        return _as_json({"parts": parts, "history": history_version(present, self._station)})

    async def _history(self, _: web.Request) -> web.Response:
        return _as_json(await self._history_part())

    async def _press(self, request: web.Request) -> web.Response:
        # A tab that is closed must not leave it half done.
        pressing = asyncio.shield(press(self._station, await _message_in(request, Press)))
        return _as_json(Pressed(self._station.in_its_words(await pressing)))

    async def _hello(self, _: web.Request) -> web.Response:
        return _as_json({})

    async def _stop(self, request: web.Request) -> web.Response:
        if not (has_key(request, self._key) and is_from_this_machine(request)):
            return error_response(request.path, 403, "Only its own user on this machine may stop gpu-scaler serve")
        self.is_stopping.set()
        return _as_json({"pid": os.getpid()})

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=self._station.meter.page(), headers={"Content-Type": "text/plain; version=0.0.4"})

    async def _report(self, request: web.Request) -> web.Response:
        wanted = await _message_in(request, ReportWanted)
        if not (wanted.seconds >= 0 and wanted.most > 0):
            raise InputError("a report is for 0 seconds or more, and has room for 1 entry or more")
        return await asyncio.to_thread(
            _as_json, await self._full_report(wanted.seconds, wanted.most, wanted.known_as[:300])
        )

    async def _settings(self, request: web.Request) -> web.Response:
        shared = await _message_in(request, SharedSettings)
        await self._station.take(replace(shared, tenants=tuple(_from_here(request, each) for each in shared.tenants)))
        return _as_json({})

    async def _order(self, request: web.Request) -> web.Response:
        order = await _message_in(request, Order)
        if not 0 < order.seconds <= WEEK_SECONDS or order.size_bytes < 0:
            raise InputError("an order lasts up to a week, and has a size of 0 or more")
        result = await self._station.obey(order)
        return _as_json(OrderAnswer(answer_in_words(order, result), result))

    async def _forecast(self, request: web.Request) -> web.Response:
        wanted = await _message_in(request, ForecastWanted)
        executor = Executor.for_the_cards("", self._station.valves, self._station.server(), wanted.model)
        role = Role.__members__.get(wanted.role, Role.CHAT)
        executor.request = replace(executor.request, options=wanted.options, ceiling=wanted.ceiling, role=role)
        await executor.look(reads=wanted.reads)
        view = await executor.view()
        summary, needs = replace(summary_of(view), answers=view.is_listed), wanted.needs
        if wanted.model and view.is_listed:
            summary, needs = for_this_request(view, summary, needs)
        return _as_json(ForecastGiven(summary, needs))

    async def _turn(self, request: web.Request) -> web.StreamResponse:
        station, wanted = self._station, await _message_in(request, TurnWanted)
        if not (tenant := station.tenant_at(_from_here(request, wanted.tenant))):
            raise InputError("this release of gpu-scaler serve does not know that kind of program. Update it")
        turn = Turn(tenant, station.valves, [station.server()], wanted.model)
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})

        async def have_it_started() -> bool:
            self._jobs[name := uuid.uuid4().hex] = ended = asyncio.Future[bool]()
            try:
                await response.prepare(request)
                await response.write(to_json(name) + b"\n")
                return await ended
            finally:
                del self._jobs[name]

        if not wanted.model:
            await turn.draw(have_it_started)
            return response
        try:
            async with station.runtime.turns_beginning[tenant.key]:
                await turn.begin_chat()
            await have_it_started()
        except UpstreamError as error:
            return error_response(request.path, error.failure.status, error.failure.text)
        finally:
            turn.end()
        return response

    async def _job_ended(self, request: web.Request) -> web.Response:
        ended = await _message_in(request, JobEnded)
        if (job := self._jobs.get(request.match_info["name"])) and not job.done():
            job.set_result(ended.has_worked)
        return _as_json({})
