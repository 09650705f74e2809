"""What Open WebUI sees."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from gpu_scaler.background import in_the_background
from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.memory.model import reloading_options
from gpu_scaler.core.settings.valves import AdminValves, PersonalValves
from gpu_scaler.faults import failing_open, report_fault
from gpu_scaler.ollama.reading import read_request
from gpu_scaler.ollama.routes import protected_route
from gpu_scaler.openwebui.admin_help import ValveWatch, answer_to, answer_to_an_admin, say_that_it_is_not_global
from gpu_scaler.openwebui.call import Call
from gpu_scaler.openwebui.chat_turn import ChatOptions, ChatTurn, RecentChats
from gpu_scaler.openwebui.hooks_only import Hooks, place_behind_openai
from gpu_scaler.openwebui.host import (
    Emitter,
    base_model_id,
    certificate_check,
    request_seconds,
    state_backend,
    state_files,
)
from gpu_scaler.openwebui.other_jobs import chat_elsewhere, draw, embed
from gpu_scaler.openwebui.past_orders import prompts_of_a_task
from gpu_scaler.openwebui.picks import ModelListWatch, note_picks, take_pick
from gpu_scaler.openwebui.settings import OPEN_WEBUI, SavedValves
from gpu_scaler.openwebui.wrapped_call import intercept
from gpu_scaler.openwebui.wrapper import (
    EMBEDDER,
    IMAGE_FUNCTIONS,
    OPENAI_CHAT_FUNCTION,
    install_order_route,
    install_wrappers,
    take_over,
)
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.state_file import move_state

_REPORT_SHOWN = "No model was asked: this is GPU Scaler's own answer."


def _continues_a_reply(body: dict[str, Any]) -> bool:
    return bool((body.get("messages") or [{}])[-1].get("role") == "assistant")


def _drop_side_jobs(body: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Open WebUI would go on to draw, search and call tools for a message that no model is going to answer."""
    for name in ("features", "files", "tool_ids", "terminal_id"):
        body.pop(name, None)
    metadata["tool_servers"] = None


async def _answer_by_raising(turn: ChatTurn, body: dict[str, Any]) -> None:
    """Only so can a hook keep the model from answering. An error is shown as plain text, so the report goes first."""
    if not _continues_a_reply(body):
        await turn.show_in_place_of_a_reply(turn.report)
    raise RuntimeError(_REPORT_SHOWN if turn.emit else turn.report)


def _move_state() -> None:
    with failing_open("cannot move the state out of Open WebUI's cache"):
        move_state(*state_files())


def _add_the_route() -> None:
    with failing_open("cannot add a route, so the command cannot send orders or ask for the status"):
        install_order_route()


class Filter:
    Valves = SavedValves
    UserValves = PersonalValves

    def __init__(self) -> None:
        self.valves = AdminValves()
        self._starting: asyncio.Task[Runtime] | None = None
        self._recent_chats, self._hooks = RecentChats(), Hooks()
        self._valve_watch, self._model_list = ValveWatch(), ModelListWatch()
        self._handover = None
        # As soon as the function is saved, and also if it is switched off or the state is now in Redis.
        threading.Thread(target=_move_state).start()
        with failing_open("cannot wrap Open WebUI's sender, so only the hooks are used"):
            self._handover = install_wrappers()
            note_picks()
        _add_the_route()

    async def _runtime(self) -> Runtime:
        """Made on first use: Open WebUI also makes a Filter just to check an update."""
        if not self._starting or (self._starting.done() and self._starting.exception()):
            self._starting = asyncio.create_task(self._start())
        return self._starting.result() if self._starting.done() else await asyncio.shield(self._starting)

    async def _start(self) -> Runtime:
        runtime = await Runtime.start(state_backend(), certificate_check(), request_seconds(), OPEN_WEBUI)
        take_over(runtime.stop, runtime.watcher.leave)
        self._waking = in_the_background(runtime.watcher.refresh())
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
            options = reloading_options(body.get("options") or {})
            chat_options = ChatOptions(base_model_id(model), options, sent=not on_ollama, placed=not on_ollama)
            turn = self._open_turn(chat_options, __metadata__ or {}, __event_emitter__, __id__)
            turn.message_number = sum(message.get("role") == "user" for message in body.get("messages") or ())
            is_wrapped = self._handover is not None and on_ollama and turn.valves.intercept_requests
            await self._before_the_reply(turn, body, __request__)
            turn.report = await answer_to_an_admin(await self._runtime(), body, turn, __request__)
            chat_options.needs_no_model = bool(turn.report)
            if turn.report:
                _drop_side_jobs(body, __metadata__ or {})
            elif not is_wrapped:
                await self._place_from_inlet(turn, body, model, __request__)
        if turn and turn.report and not is_wrapped:
            await _answer_by_raising(turn, body)
        return body

    async def _place_from_inlet(
        self, turn: ChatTurn, body: dict[str, Any], model: dict[str, Any], request: Any
    ) -> None:
        if model.get("owned_by") == "ollama":
            await self._hooks.before(await self._runtime(), turn, body, request)
        elif model.get("owned_by") == "openai":
            await place_behind_openai(await self._runtime(), turn, body, model)

    async def _before_the_reply(self, turn: ChatTurn, body: dict[str, Any], request: Any) -> None:
        # These would otherwise leave the status, although they last.
        _add_the_route()
        if not self._handover:
            report_fault("only the hooks are used", "this Open WebUI has no sender that is known", "Update GPU Scaler.")
        with failing_open("cannot check the valves"):
            await self._valve_watch.name_mistakes(await self._runtime(), turn, request)
        if _continues_a_reply(body):
            await turn.clear_error()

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
        """And this one only while they follow a round after a tool call, or the start of a Continue."""
        return self._hooks.streaming if any(each.needs_the_stream for each in self._hooks.pending.values()) else None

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
        runtime = call = pick = None
        with failing_open("cannot read a request, so it goes through as it came"):
            pick = take_pick()
            valves = turn.valves if turn else SavedValves.from_saved(saved_valves or {})
            if valves.intercept_requests and (route := protected_route(arguments["url"])):
                call = Call(send, arguments, route, read_request(arguments["payload"]))
                if route.wants_a_reply(call.payload) and (attached is None or call.is_for_any_of(attached)):
                    runtime = await self._runtime()
        if attached == []:
            await say_that_it_is_not_global(arguments.get("metadata") or {}, arguments.get("user"))
        if not (runtime and call):
            return await send(**arguments)
        if routes := valves.chooses_servers:
            self._model_list.check_soon(runtime, call)
        return await intercept(runtime, valves, call, turn, self._recent_chats, pick if routes else None)

    async def gpu_scaler_around_v1(
        self,
        name: str,
        function: Callable[..., Awaitable[Any]],
        arguments: dict[str, Any],
        saved_valves: dict[str, Any] | None,
        turn: ChatTurn | None,
    ) -> Any:
        """The other end of the second contract in wrapper.py."""
        runtime = None
        with failing_open("cannot read the valves, so a job goes through as it came"):
            valves = turn.valves if turn else SavedValves.from_saved(saved_valves or {})
            runtime = await self._runtime() if valves.intercept_requests else None
        if runtime and name == EMBEDDER:
            return await embed(runtime, valves, function, arguments, turn)
        if runtime and name in IMAGE_FUNCTIONS:
            return await draw(runtime, valves, function, arguments, turn, edits=name == "image_edits")
        if runtime and name == OPENAI_CHAT_FUNCTION:
            form = arguments.get("form_data", {})
            if (metadata := form.get("metadata") or {}).get("task"):
                form["messages"] = prompts_of_a_task(form.get("messages") or [], metadata, arguments.get("user"))
            elif turn:
                await turn.repeat_warnings()
            return await chat_elsewhere(runtime, valves, function, arguments)
        return await function(**arguments)

    async def gpu_scaler_order_v1(self, words: str, saved_valves: dict[str, Any], request: Any, user: Any) -> str:
        """The other end of the third contract in wrapper.py."""
        return await answer_to(await self._runtime(), words, SavedValves.from_saved(saved_valves), request, user)

    async def gpu_scaler_start_v1(self) -> None:
        """For the event function that `gpu-scaler install` adds, so that the watcher need not wait for a request."""
        with failing_open("cannot start the watcher"):
            await self._runtime()
