"""The first way in: a request on its way through Open WebUI's sender."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from gpu_scaler.domain.names import is_alias_of
from gpu_scaler.domain.ollama_errors import Failure, UpstreamError, failure_from
from gpu_scaler.domain.valves import AdminValves
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.client import RUNNER_OPTIONS
from gpu_scaler.openwebui.chat_turn import ChatTurn, RecentChats, conversation_of
from gpu_scaler.openwebui.host import Connection, auth_headers, http_error, streaming_response
from gpu_scaler.service.continuation import CHAT_PATH, GENERATE_PATH, Attempt
from gpu_scaler.service.job import Job, Origin
from gpu_scaler.service.reply import Reply, encode_line
from gpu_scaler.service.retry import DROPPED, let_go, streamed_reply, whole_reply
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.transitions.model_view import Role


@dataclass
class Call:
    """One call of the sender."""

    send: Callable[..., Awaitable[Any]]
    arguments: dict[str, Any]
    payload: dict[str, Any]
    # The host's own exception for the latest failure, to pass on unchanged.
    raised: Exception | None = None

    @property
    def path(self) -> str:
        return CHAT_PATH if self.arguments["url"].endswith(CHAT_PATH) else GENERATE_PATH

    @property
    def base_url(self) -> str:
        return str(self.arguments["url"]).removesuffix(self.path)

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.arguments.get("metadata") or {}

    @property
    def streams(self) -> bool:
        """Open WebUI relays /api/generate as a stream even when Ollama was asked for one object."""
        return bool(self.arguments.get("stream", True)) and self.payload.get("stream") is not False

    async def _send(self, attempt: Attempt, stream: bool) -> Any:
        changes: dict[str, Any] = {"url": self.base_url + attempt.path, "stream": stream}
        if attempt.payload is not self.payload:
            changes["payload"] = json.dumps(attempt.payload)
        if "passthrough" in self.arguments:
            changes["passthrough"] = False
        try:
            return await self.send(**self.arguments | changes)
        except Exception as error:
            self.raised = error
            raise UpstreamError(
                failure_from(getattr(error, "detail", error), getattr(error, "status_code", 500))
            ) from error

    async def whole(self, attempt: Attempt) -> dict[str, Any]:
        answer = await self._send(attempt, stream=False)
        if not isinstance(answer, dict) or "error" in answer:
            raise UpstreamError(failure_from(answer["error"]) if isinstance(answer, dict) else DROPPED)
        return answer

    async def lines(self, attempt: Attempt) -> AsyncGenerator[bytes, None]:
        response = await self._send(attempt, stream=True)
        try:
            async for line in response.body_iterator:
                yield line
        except Exception as error:
            raise UpstreamError(failure_from(f"Ollama: {str(error) or type(error).__name__}")) from error
        finally:
            # Newer versions close the connection with the iterator, and older ones in a background task.
            if hasattr(response.body_iterator, "aclose"):
                await response.body_iterator.aclose()
            if response.background:
                await response.background()

    def error(self, failure: Failure) -> Exception:
        unchanged = self.raised and str(getattr(self.raised, "detail", self.raised)) == failure.text
        return self.raised if self.raised and unchanged else http_error(failure.status, failure.text)


def wants_a_reply(payload: Mapping[str, Any]) -> bool:
    """A request with no messages only loads or unloads a model."""
    cloud = str(payload.get("model")).lower().endswith(("-cloud", ":cloud"))
    return bool(payload.get("messages") or payload.get("prompt")) and not cloud


async def origin_of(call: Call, turn: ChatTurn | None, recent_chats: RecentChats) -> Origin:
    user_id, model = getattr(call.arguments.get("user"), "id", ""), call.payload["model"]
    conversation = turn.conversation if turn else conversation_of(user_id, call.metadata.get("chat_id"))
    if not call.metadata.get("task"):
        if not turn or not is_alias_of(turn.intent.base_model, model):
            return Origin(conversation=conversation, is_chat=False)
        given = call.payload.get("options") or {}
        turn.intent.options = {name: given[name] for name in (*RUNNER_OPTIONS, "num_gpu") if name in given}
        turn.intent.sent = True
        return Origin(conversation=conversation, is_chat=bool(turn.chat_id), tell=turn.tell if turn.emit else None)
    if not turn and call.metadata.get("user_message_id"):
        await recent_chats.wait_for_chat(conversation)
    if not (intent := recent_chats.find(conversation, model)):
        return Origin(conversation=conversation, role=Role.LONE_TASK)
    role = Role.TRAILING_TASK if intent.sent and turn else Role.LEADING_TASK
    return Origin(conversation=conversation, role=role, borrowed=intent.options)


async def intercept(
    runtime: Runtime, valves: AdminValves, call: Call, turn: ChatTurn | None, recent_chats: RecentChats
) -> Any:
    if turn and turn.report and not call.metadata.get("task"):
        turn.intent.sent = True
        return _answer(call, turn.report)
    job: Job | None = None
    begun, failure = False, None
    try:
        with failing_open("cannot place a request, so it goes through as it came", unless=UpstreamError):
            arguments = call.arguments
            connection = Connection(call.base_url, arguments.get("key"), arguments.get("api_config") or {})
            headers = await auth_headers(connection, arguments.get("request"), arguments.get("user"))
            origin = await origin_of(call, turn, recent_chats)
            job = runtime.job(valves, runtime.server(valves, call.base_url, headers), call.payload, origin)
            begun = await job.begin()
    except UpstreamError as error:
        begun, failure = True, error.failure
    finally:
        if job and not begun:
            let_go(job)
    if not job or not begun:
        return await call.send(**call.arguments)

    try:
        if not call.streams:
            return await whole_reply(job, call.path, call.whole, failure)
        lines = streamed_reply(job, call.path, call.lines, Reply(), failure)
        # Until there is something to show, a failure can still be an HTTP error, as it is without the filter.
        first = await anext(lines, None)
    except UpstreamError as error:
        raise call.error(error.failure) from None
    return streaming_response(_relay(first, lines, call, None if call.metadata.get("task") else turn))


async def _relay(
    first: bytes | None, lines: AsyncGenerator[bytes, None], call: Call, turn: ChatTurn | None
) -> AsyncGenerator[bytes, None]:
    async with aclosing(lines):
        if first:
            yield first
        try:
            async for line in lines:
                yield line
        except UpstreamError as error:
            # Raising would lose the text so far, and Open WebUI drops the words of an error line.
            if turn:
                await turn.show_error(error.failure.text)
            yield encode_line(
                {"model": call.payload["model"], "error": error.failure.text, "done": True, "done_reason": "error"}
            )


def _answer(call: Call, text: str) -> Any:
    whole = {"model": call.payload["model"], "message": {"role": "assistant", "content": text}, "done": True}

    async def lines() -> AsyncGenerator[bytes, None]:
        yield encode_line(whole | {"done": False})
        yield encode_line(whole | {"message": {"role": "assistant", "content": ""}, "done_reason": "stop"})

    return streaming_response(lines()) if call.streams else whole
