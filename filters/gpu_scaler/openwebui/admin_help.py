"""What only an admin is shown in a chat: mistakes in the valves, the status report, and answers to orders."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from gpu_scaler.core.history import HOUR_SECONDS, HOURS_KEPT
from gpu_scaler.core.orders import (
    BY_HAND,
    HERE,
    REFUSED,
    Order,
    StatusRequest,
    is_a_status_request,
    is_an_order,
    parse_order,
    parse_status_request,
)
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.faults import failing_open, warn_once_in_a_while
from gpu_scaler.openwebui.chat_turn import ChatTurn
from gpu_scaler.openwebui.host import is_admin, user_by_id
from gpu_scaler.openwebui.settings import connected_servers
from gpu_scaler.page.page import status_page
from gpu_scaler.page.text import chat_report, printable, report_as_json
from gpu_scaler.service.machine import Server
from gpu_scaler.service.orders import obey
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.service.status import full_report, valve_problems
from vram_estimator.units import InputError

_CHECK_AGAIN_SECONDS = 60
ShowPage = Callable[[str], Awaitable[None]]


async def _servers(runtime: Runtime, valves: AdminValves, request: Any, user: Any) -> list[Server]:
    return [runtime.server(valves, each.url, each.headers) for each in await connected_servers(request, user)]


async def answer_to_an_admin(runtime: Runtime, body: Mapping[str, Any], turn: ChatTurn, request: Any) -> str:
    """Empty for a message that is meant for the model."""
    asked = (body.get("messages") or [{}])[-1].get("content")
    is_for_us = isinstance(asked, str) and (is_a_status_request(asked) or is_an_order(asked))
    if not (is_for_us and await is_admin(turn.user_id)):
        return ""
    show_page = turn.show_page if turn.emit else None
    return await answer_to(runtime, str(asked), turn.valves, request, await user_by_id(turn.user_id), show_page)


async def answer_to(
    runtime: Runtime, words: str, valves: AdminValves, request: Any, user: Any, show_page: ShowPage | None = None
) -> str:
    await runtime.watcher.refresh()
    servers = await _servers(runtime, valves, request, user)
    try:
        if is_a_status_request(words):
            return await _report_for(runtime, valves, servers, parse_status_request(words), show_page)
        return printable(await obey(_with_its_sender(parse_order(words), request), valves, servers, runtime.store))
    except InputError as error:
        return printable(f"{REFUSED}{error}")


def _with_its_sender(order: Order, request: Any) -> Order:
    """An earlier `gpu-scaler run` does not say where it is, so its address has to."""
    address = getattr(getattr(request, "client", None), "host", "")
    if order.owner == BY_HAND or order.signs or not address:
        return order
    return replace(order, signs=frozenset({HERE if address in ("127.0.0.1", "::1") else address}))


async def _report_for(
    runtime: Runtime, valves: AdminValves, servers: list[Server], asked: StatusRequest, show_page: ShowPage | None
) -> str:
    show_page = None if asked.as_json else show_page
    seconds = asked.seconds or (HOURS_KEPT * HOUR_SECONDS if show_page else HOUR_SECONDS)
    report = await full_report(servers, valves, runtime.store, seconds)
    if asked.as_json:
        return json.dumps(await asyncio.to_thread(report_as_json, report))
    if show_page:
        with failing_open("cannot draw the status page, so there is only its text"):
            await show_page(await asyncio.to_thread(status_page, report))
    return chat_report(report, with_history=asked.seconds is not None)


class ValveWatch:
    """Checking takes calls to Ollama, so valves that were found sound are not checked again."""

    def __init__(self) -> None:
        self._checked: object = None
        self._checked_at = 0.0
        self._problems: list[str] = []

    async def name_mistakes(self, runtime: Runtime, turn: ChatTurn, request: Any) -> None:
        valves = turn.valves
        may_be_mended = self._problems and time.monotonic() - self._checked_at > _CHECK_AGAIN_SECONDS
        if valves != self._checked or may_be_mended:
            self._checked, self._checked_at = valves, time.monotonic()
            names_something = valves.pins or valves.typed.sources or valves.typed.preferred_servers
            servers = (
                await _servers(runtime, valves, request, await user_by_id(turn.user_id)) if names_something else []
            )
            self._problems = await valve_problems(valves, servers)
        for problem in self._problems:
            warn_once_in_a_while(problem, problem)
            if await is_admin(turn.user_id):
                await turn.tell(f"GPU Scaler: {problem}")
