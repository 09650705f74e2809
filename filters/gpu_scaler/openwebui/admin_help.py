"""What only an admin is shown in a chat: mistakes in the valves, the status report, and answers to orders."""

import asyncio
import json
import time
from collections.abc import Mapping
from typing import Any

from gpu_scaler.core.journal import HOUR_SECONDS, HOURS_KEPT
from gpu_scaler.core.orders import (
    REFUSED,
    StatusRequest,
    is_a_status_request,
    is_an_order,
    parse_order,
    parse_status_request,
)
from gpu_scaler.faults import failing_open, warn_once_in_a_while
from gpu_scaler.openwebui.chat_turn import ChatTurn
from gpu_scaler.openwebui.host import is_admin, user_by_id
from gpu_scaler.openwebui.settings import connected_servers
from gpu_scaler.page.page import status_page
from gpu_scaler.page.text import chat_report, printable, report_as_json
from gpu_scaler.service.making_room import obey
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.service.server import Server
from gpu_scaler.service.status import full_report, valve_problems
from vram_estimator.units import InputError

_CHECK_AGAIN_SECONDS = 60


async def _servers(runtime: Runtime, turn: ChatTurn, request: Any) -> list[Server]:
    servers = await connected_servers(request, await user_by_id(turn.user_id))
    return [runtime.server(turn.valves, each.url, each.headers) for each in servers]


async def answer_to_an_admin(runtime: Runtime, body: Mapping[str, Any], turn: ChatTurn, request: Any) -> str:
    """Empty for a message that is meant for the model."""
    asked = (body.get("messages") or [{}])[-1].get("content")
    if not (
        isinstance(asked, str) and (is_a_status_request(asked) or is_an_order(asked)) and await is_admin(turn.user_id)
    ):
        return ""
    servers = await _servers(runtime, turn, request)
    try:
        if is_a_status_request(asked):
            return await _report_for(runtime, turn, servers, parse_status_request(asked))
        answer = await obey(parse_order(asked), turn.valves, servers, runtime.store)
    except InputError as error:
        return printable(f"{REFUSED}{error}")
    for server in servers:
        runtime.keepers.wake(turn.valves, server)
    return printable(answer)


async def _report_for(runtime: Runtime, turn: ChatTurn, servers: list[Server], asked: StatusRequest) -> str:
    shows_a_page = turn.emit is not None and not asked.as_json
    seconds = asked.seconds or (HOURS_KEPT * HOUR_SECONDS if shows_a_page else HOUR_SECONDS)
    report = await full_report(servers, turn.valves, runtime.store, seconds)
    if asked.as_json:
        return json.dumps(await asyncio.to_thread(report_as_json, report))
    if shows_a_page:
        with failing_open("cannot draw the status page, so there is only its text"):
            await turn.show_page(await asyncio.to_thread(status_page, report))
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
            self._problems = await valve_problems(
                valves, await _servers(runtime, turn, request) if names_something else []
            )
        for problem in self._problems:
            warn_once_in_a_while(problem, problem)
            if await is_admin(turn.user_id):
                await turn.tell(f"GPU Scaler: {problem}")
