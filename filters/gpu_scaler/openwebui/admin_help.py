"""What only an admin is shown in a chat: mistakes in the valves, the status report, and answers to orders."""

import asyncio
import re
import time
from collections.abc import Mapping
from typing import Any

from gpu_scaler.domain.orders import REFUSED, is_an_order, parse_order
from gpu_scaler.domain.state import ServerState
from gpu_scaler.faults import recent_faults, warn_once_in_a_while
from gpu_scaler.openwebui.chat_turn import ChatTurn
from gpu_scaler.openwebui.host import is_admin, user_by_id
from gpu_scaler.openwebui.settings import connected_servers
from gpu_scaler.service.making_room import obey
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.service.server import Server
from gpu_scaler.service.status_report import chat_report, printable, survey
from gpu_scaler.service.valve_check import valve_problems
from vram_estimator.units import InputError

_REPORT_REQUEST = re.compile(r"\s*/?gpu[-_ ]?scaler(\s+status)?\s*", re.I)
_CHECK_AGAIN_SECONDS = 60


async def _servers(runtime: Runtime, turn: ChatTurn, request: Any) -> list[Server]:
    servers = await connected_servers(request, await user_by_id(turn.user_id))
    return [runtime.server(turn.valves, each.url, each.headers) for each in servers]


async def answer_to_an_admin(runtime: Runtime, body: Mapping[str, Any], turn: ChatTurn, request: Any) -> str:
    """Empty for a message that is meant for the model."""
    asked = (body.get("messages") or [{}])[-1].get("content")
    is_for_us = isinstance(asked, str) and (_REPORT_REQUEST.fullmatch(asked) or is_an_order(asked))
    if not (is_for_us and await is_admin(turn.user_id)):
        return ""
    if not is_an_order(str(asked)):
        return await _report_for(runtime, turn, request)
    try:
        order = parse_order(str(asked))
    except InputError as error:
        return printable(f"{REFUSED}{error}")
    servers = await _servers(runtime, turn, request)
    answer = await obey(order, turn.valves, servers, runtime.store)
    for server in servers:
        runtime.keepers.wake(turn.valves, server)
    return printable(answer)


async def _report_for(runtime: Runtime, turn: ChatTurn, request: Any) -> str:
    servers = await _servers(runtime, turn, request)
    states = [await runtime.store.read(server.state_key, ServerState) for server in servers]
    reports = await asyncio.gather(*map(survey, servers, [turn.valves] * len(servers), states))
    problems, store = await valve_problems(turn.valves, servers), runtime.store.backend.name
    return chat_report(reports, store, problems, list(recent_faults.values()), time.time())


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
