"""What only an admin is shown in a chat: mistakes in the valves, the status report, and answers to orders."""

import json
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from gpu_scaler.background import giving_way
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.history import HOUR_SECONDS, WEEK_SECONDS
from gpu_scaler.core.steps.commands import (
    DONE,
    REFUSED,
    USAGE,
    Order,
    StatusRequest,
    WhyRequest,
    answer_in_words,
    parse_message,
)
from gpu_scaler.faults import failing_open, warn_once_in_a_while
from gpu_scaler.openwebui.chat_turn import ChatTurn
from gpu_scaler.openwebui.host import emitter_for, filters_with, is_admin, user_by_id
from gpu_scaler.openwebui.past_orders import ends_with_an_order, has_an_order, order_in, without_orders
from gpu_scaler.openwebui.settings import servers_for
from gpu_scaler.openwebui.wrapper import CONTRACT
from gpu_scaler.page.page import PAGE_DETAILS, status_page
from gpu_scaler.page.text import in_a_chat, printable, report_as_json, report_text, why_text
from gpu_scaler.service.findings import several_copies, valve_problems
from gpu_scaler.service.machine import Server
from gpu_scaler.service.orders import obey, servers_named
from gpu_scaler.service.protocol import MOST_DETAILS, OrderAnswer
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.service.status import full_report
from vram_estimator.units import InputError

_CHECK_AGAIN_SECONDS, _JSON_DETAILS_IN_A_CHAT = 60, 100
_NO_MORE = "\n\nThat is the whole answer."
_NOT_GLOBAL = (
    "GPU Scaler is switched on, but for no model. Make it Global in its ... menu under Admin Panel > Functions."
)
ShowPage = Callable[[str], Awaitable[None]]


async def answer_to_an_admin(runtime: Runtime, body: dict[str, Any], turn: ChatTurn, request: Any) -> str:
    """Empty for a message that is meant for the model, from whose history any orders are then taken out."""
    messages = body.get("messages") or []
    if not (has_an_order(messages) and await is_admin(turn.user_id)):
        return ""
    if not ends_with_an_order(messages):
        body["messages"] = without_orders(messages)
        return ""
    if not (asked := order_in(messages[-1])):
        # Continue was pressed, which must not give the order again.
        return _NO_MORE
    show_page = turn.show_page if turn.emit else None
    # The model would make up an answer.
    answer = f"{REFUSED}it has run into a fault. Open WebUI's log has that."
    with failing_open("cannot answer an admin"):
        answer = await answer_to(runtime, asked, turn.valves, request, await user_by_id(turn.user_id), show_page)
    return answer


async def answer_to(
    runtime: Runtime, words: str, valves: AdminValves, request: Any, user: Any, show_page: ShowPage | None = None
) -> str:
    await runtime.watcher.refresh()
    servers = await servers_for(runtime, valves, request, user)
    try:
        match parse_message(words):
            case StatusRequest() as asked:
                return await _report_for(runtime, valves, servers, asked, show_page)
            case Order() as order:
                result = await obey(order, valves, servers)
                answer = printable(answer_in_words(order, result))
                return to_json(OrderAnswer(answer, result)).decode() if order.as_json else answer
            case WhyRequest(machine):
                shown = servers_named(servers, machine)
                return in_a_chat(why_text(await full_report(servers, valves, runtime.store, 0, shown=shown)))
    except InputError as error:
        return printable(f"{REFUSED}{error}")
    return DONE + USAGE


async def _report_for(
    runtime: Runtime, valves: AdminValves, servers: list[Server], asked: StatusRequest, show_page: ShowPage | None
) -> str:
    if asked.as_json:
        seconds, most = asked.seconds or HOUR_SECONDS, _JSON_DETAILS_IN_A_CHAT if show_page else MOST_DETAILS
    else:
        seconds, most = asked.seconds or (WEEK_SECONDS if show_page else HOUR_SECONDS), PAGE_DETAILS
    report = await full_report(servers, valves, runtime.store, seconds, most, servers_named(servers, asked.machine))
    with failing_open("cannot list the functions"):
        report = replace(report, weaknesses=[*several_copies(await filters_with(CONTRACT)), *report.weaknesses])
    if asked.as_json:
        return await giving_way(lambda: json.dumps(report_as_json(report)))
    with_history, is_short = asked.seconds is not None, False
    if show_page:
        with failing_open("cannot draw the status page, so there is only its text"):
            await show_page(await giving_way(lambda: status_page(report)))
            is_short = not with_history
    return await giving_way(lambda: in_a_chat(report_text(report, with_history, is_short)))


async def say_that_it_is_not_global(metadata: Mapping[str, Any], user: Any) -> None:
    """For a chat that has found the function switched on, but neither Global nor attached to any model."""
    with failing_open("cannot show a warning"):
        is_on_a_page = metadata.get("chat_id") and metadata.get("message_id") and not metadata.get("task")
        if is_on_a_page and getattr(user, "role", "") == "admin":
            emit = await emitter_for(metadata)
            await emit({"type": "notification", "data": {"type": "warning", "content": _NOT_GLOBAL}})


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
            names_something = valves.pins or valves.typed.named_servers
            servers = (
                await servers_for(runtime, valves, request, await user_by_id(turn.user_id)) if names_something else []
            )
            self._problems = await valve_problems(valves, servers)
        for problem in self._problems:
            warn_once_in_a_while(problem, problem)
            if await is_admin(turn.user_id):
                await turn.warn(f"GPU Scaler: {problem}")
