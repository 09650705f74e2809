"""What Open WebUI sees."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from gpu_scaler.domain.ollama_errors import UpstreamError
from gpu_scaler.domain.options import reloading_options
from gpu_scaler.domain.state import ServerState
from gpu_scaler.domain.valves import AdminValves, PersonalValves
from gpu_scaler.faults import failing_open, recent_faults, report_fault
from gpu_scaler.ollama.routes import protected_route
from gpu_scaler.openwebui.chat_turn import ChatOptions, ChatTurn, RecentChats
from gpu_scaler.openwebui.hooks_only import Hooks
from gpu_scaler.openwebui.host import (
    Emitter,
    auth_headers,
    base_model_id,
    certificate_check,
    connections,
    is_admin,
    request_seconds,
    state_backend,
    user_by_id,
)
from gpu_scaler.openwebui.wrapped_call import Call, intercept
from gpu_scaler.openwebui.wrapper import install_wrapper, take_over
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.service.status_report import chat_report, survey

_REPORT_REQUEST = re.compile(r"\s*/?gpu[-_ ]?scaler(\s+status)?\s*", re.I)


async def _name_mistyped_valves(turn: ChatTurn) -> None:
    for problem in turn.valves.typed.problems:
        report_fault(*problem.split(": ", 1))
        if await is_admin(turn.user_id):
            await turn.tell(f"GPU Scaler: {problem}")


async def _asks_for_the_report(body: dict[str, Any], turn: ChatTurn) -> bool:
    asked = (body.get("messages") or [{}])[-1].get("content")
    return isinstance(asked, str) and bool(_REPORT_REQUEST.fullmatch(asked)) and await is_admin(turn.user_id)


class Filter:
    Valves = AdminValves
    UserValves = PersonalValves

    def __init__(self) -> None:
        self.valves = AdminValves()
        self._starting: asyncio.Task[Runtime] | None = None
        self._recent_chats, self._hooks = RecentChats(), Hooks()
        self._handover = None
        with failing_open("cannot wrap Open WebUI's sender, so only the hooks are used"):
            self._handover = install_wrapper()
            if not self._handover:
                report_fault("only the hooks are used", "this Open WebUI has no sender that is known")

    async def _runtime(self) -> Runtime:
        """Made on first use: Open WebUI also makes a Filter just to check an update."""
        if not self._starting or (self._starting.done() and self._starting.exception()):
            self._starting = asyncio.create_task(self._start())
        return self._starting.result() if self._starting.done() else await asyncio.shield(self._starting)

    async def _start(self) -> Runtime:
        runtime = await Runtime.start(state_backend(), certificate_check(), request_seconds())
        take_over(runtime.stop)
        return runtime

    async def inlet(
        self,
        body: dict[str, Any],
        __metadata__: dict[str, Any] | None = None,
        __model__: dict[str, Any] | None = None,
        __event_emitter__: Emitter | None = None,
        __request__: Any = None,
        __id__: str = "",
    ) -> dict[str, Any]:
        # Asking for __user__ would make Open WebUI read the user's valves from the database for every message.
        model, turn, is_wrapped = __model__ or {}, None, False
        with failing_open("cannot prepare a request, so it goes through as it came", unless=UpstreamError):
            on_ollama = model.get("owned_by") == "ollama"
            chat_options = ChatOptions(
                base_model_id(model), reloading_options(body.get("options") or {}), not on_ollama
            )
            turn = self._open_turn(chat_options, __metadata__ or {}, __event_emitter__, __id__)
            is_wrapped = self._handover is not None and on_ollama and turn.valves.intercept_requests
            await _name_mistyped_valves(turn)
            if await _asks_for_the_report(body, turn):
                turn.report = await self._report(turn.valves, __request__, turn.user_id)
            elif on_ollama and not is_wrapped:
                await self._hooks.before(await self._runtime(), turn, body, __request__)
        if turn and turn.report and not is_wrapped:
            # Raising is the only way in which a hook can answer in place of the model.
            raise RuntimeError(turn.report)
        return body

    def _open_turn(
        self, chat_options: ChatOptions, metadata: dict[str, Any], emit: Emitter | None, function_id: str
    ) -> ChatTurn:
        """Leaves the turn where the wrapper and the chat's background tasks will find it."""
        user_id, chat_id, message_id = (metadata.get(key) or "" for key in ("user_id", "chat_id", "message_id"))
        turn = ChatTurn(
            valves=self.valves,
            chat_options=chat_options,
            function_id=function_id,
            user_id=user_id,
            chat_id=chat_id,
            message_id=message_id,
            emit=emit if chat_id and message_id else None,
        )
        self._recent_chats.add(turn.conversation, chat_options)
        if self._handover:
            self._handover.set((self, turn))
        return turn

    @property
    def request(self) -> Callable[..., Awaitable[dict[str, Any]]] | None:
        """A hook costs Open WebUI some milliseconds, so this one exists only while the hooks follow a reply."""
        return self._hooks.sending if self._hooks.pending else None

    @property
    def stream(self) -> Callable[..., Awaitable[dict[str, Any]]] | None:
        """And this one only while they follow a round after a tool call."""
        return self._hooks.streaming if any(pending.mid_round for pending in self._hooks.pending.values()) else None

    async def outlet(self, body: dict[str, Any]) -> dict[str, Any]:
        with failing_open("cannot check a reply"):
            await self._hooks.after(body)
        return body

    async def gpu_scaler_send_v1(
        self,
        send: Callable[..., Awaitable[Any]],
        arguments: dict[str, Any],
        saved_valves: dict[str, Any] | None,
        attached: list[str] | None,
        turn: ChatTurn | None,
    ) -> Any:
        """The other end of the contract in wrapper.py."""
        runtime = call = None
        with failing_open("cannot read a request, so it goes through as it came"):
            valves = turn.valves if turn else AdminValves.from_saved(saved_valves or {})
            if valves.intercept_requests and (route := protected_route(arguments["url"])):
                call = Call(send, arguments, route, json.loads(arguments["payload"]))
                if route.wants_a_reply(call.payload) and (attached is None or call.is_for_any_of(attached)):
                    runtime = await self._runtime()
        if runtime and call:
            return await intercept(runtime, valves, call, turn, self._recent_chats)
        return await send(**arguments)

    async def _report(self, valves: AdminValves, request: Any, user_id: str) -> str:
        runtime, user, surveys = await self._runtime(), await user_by_id(user_id), []
        for connection in await connections():
            if connection.config.get("enable", True):
                server = runtime.server(valves, connection.url, await auth_headers(connection, request, user))
                surveys.append(survey(server, valves, await runtime.store.read(server.state_key, ServerState)))
        reports = await asyncio.gather(*surveys)
        return chat_report(reports, runtime.store.backend.name, list(recent_faults.values()), time.time())
