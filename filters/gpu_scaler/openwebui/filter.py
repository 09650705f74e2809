"""What Open WebUI sees."""

import asyncio
import json
import re
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from gpu_scaler.domain.names import is_alias_of
from gpu_scaler.domain.ollama_errors import UpstreamError
from gpu_scaler.domain.state import ServerState
from gpu_scaler.domain.valves import AdminValves, PersonalValves
from gpu_scaler.faults import failing_open, recent_faults, report_fault
from gpu_scaler.ollama.client import RUNNER_OPTIONS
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
from gpu_scaler.openwebui.wrapped_call import Call, intercept, wants_a_reply
from gpu_scaler.openwebui.wrapper import install_wrapper
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.service.status_report import chat_report, survey

_REPORT_REQUEST = re.compile(r"\s*/?gpu[-_ ]?scaler(\s+status)?\s*", re.I)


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
        weakref.finalize(self, runtime.stop).atexit = False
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
        metadata, model, valves = __metadata__ or {}, __model__ or {}, self.valves
        turn, wrapped = None, False
        with failing_open("cannot prepare a request, so it goes through as it came", unless=UpstreamError):
            options = body.get("options") or {}
            runner = {name: options[name] for name in (*RUNNER_OPTIONS, "num_gpu") if name in options}
            on_ollama = model.get("owned_by") == "ollama"
            user_id, chat_id, message_id = (metadata.get(key) or "" for key in ("user_id", "chat_id", "message_id"))
            turn = ChatTurn(
                valves=valves,
                intent=ChatOptions(base_model_id(model), runner, sent=not on_ollama),
                function_id=__id__,
                user_id=user_id,
                chat_id=chat_id,
                message_id=message_id,
                emit=__event_emitter__ if chat_id and message_id else None,
            )
            self._recent_chats.add(turn.conversation, turn.intent)
            if self._handover:
                self._handover.set((self, turn))
                wrapped = on_ollama and valves.intercept_requests
            for problem in valves.typed.problems:
                report_fault(*problem.split(": ", 1))
                if await is_admin(user_id):
                    await turn.tell(f"GPU Scaler: {problem}")
            asked = (body.get("messages") or [{}])[-1].get("content")
            if isinstance(asked, str) and _REPORT_REQUEST.fullmatch(asked) and await is_admin(user_id):
                turn.report = await self._report(valves, __request__, user_id)
            elif on_ollama and not wrapped:
                await self._hooks.before(await self._runtime(), turn, body, __request__)
        if turn and turn.report and not wrapped:
            # Raising is the only way in which a hook can answer in place of the model.
            raise RuntimeError(turn.report)
        return body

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
        runtime = None
        with failing_open("cannot read a request, so it goes through as it came"):
            valves = (
                turn.valves if turn else AdminValves(**{k: v for k, v in (saved_valves or {}).items() if v is not None})
            )
            call = Call(send, arguments, json.loads(arguments["payload"]) if valves.intercept_requests else {})
            # A chat whose model has this filter comes with a turn. Tasks and direct calls go by the base model.
            by_model = not call.metadata or call.metadata.get("task")
            applies = attached is None or (
                by_model and any(is_alias_of(a, call.payload.get("model", "")) for a in attached)
            )
            if applies and wants_a_reply(call.payload):
                runtime = await self._runtime()
        return await (intercept(runtime, valves, call, turn, self._recent_chats) if runtime else send(**arguments))

    async def _report(self, valves: AdminValves, request: Any, user_id: str) -> str:
        runtime, user, surveys = await self._runtime(), await user_by_id(user_id), []
        for connection in await connections():
            if connection.config.get("enable", True):
                server = runtime.server(valves, connection.url, await auth_headers(connection, request, user))
                surveys.append(survey(server, valves, await runtime.store.read(server.state_key, ServerState)))
        reports = await asyncio.gather(*surveys)
        return chat_report(reports, runtime.store.backend.name, list(recent_faults.values()), time.time())
