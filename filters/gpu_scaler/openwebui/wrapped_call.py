"""The first way in: a request on its way through Open WebUI's sender."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from gpu_scaler.domain.names import is_alias_of
from gpu_scaler.domain.ollama_errors import Failure, UpstreamError, failure_from
from gpu_scaler.domain.options import reloading_options
from gpu_scaler.domain.request import Role
from gpu_scaler.domain.valves import AdminValves
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.routes import CHAT, Route
from gpu_scaler.ollama.wire import ReplyLine
from gpu_scaler.openwebui.chat_turn import ChatTurn, RecentChats, conversation_of
from gpu_scaler.openwebui.host import Connection, auth_headers, http_error, streaming_response
from gpu_scaler.service.compatible import CompatibleReply
from gpu_scaler.service.continuation import Attempt
from gpu_scaler.service.job import Job, Origin
from gpu_scaler.service.reply import Reply, encode_line
from gpu_scaler.service.retry import DROPPED, begun_or_failed, streamed_reply, whole_reply
from gpu_scaler.service.runtime import Runtime

_LINES, _EVENTS = "application/x-ndjson", "text/event-stream"


@dataclass
class Call:
    """One call of the sender."""

    send: Callable[..., Awaitable[Any]]
    arguments: dict[str, Any]
    route: Route
    payload: dict[str, Any]
    # The host's own exception for the latest failure, to pass on unchanged.
    raised: Exception | None = None

    @property
    def base_url(self) -> str:
        return str(self.arguments["url"]).removesuffix(self.route.path)

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.arguments.get("metadata") or {}

    @property
    def is_task(self) -> bool:
        """A title, tags or another request that Open WebUI makes by itself."""
        return bool(self.metadata.get("task"))

    def is_for_any_of(self, base_models: list[str]) -> bool:
        """Tasks and direct calls go by their base model. A chat whose model has this filter comes with a turn."""
        goes_by_model = not self.metadata or self.is_task
        return goes_by_model and any(is_alias_of(name, self.payload.get("model", "")) for name in base_models)

    async def auth_headers(self) -> dict[str, str]:
        connection = Connection(self.base_url, self.arguments.get("key"), self.arguments.get("api_config") or {})
        return await auth_headers(connection, self.arguments.get("request"), self.arguments.get("user"))

    @property
    def streams(self) -> bool:
        """Open WebUI relays /api/generate as a stream even when Ollama was asked for one object."""
        return (
            not self.route.embeds
            and bool(self.arguments.get("stream", True))
            and self.payload.get("stream") is not False
        )

    async def _send(self, attempt: Attempt, stream: bool) -> Any:
        changes: dict[str, Any] = {"url": self.base_url + attempt.route.path, "stream": stream}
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
        # An answer on /v1/responses always has this field, and it is null when all is well.
        if not isinstance(answer, dict) or answer.get("error"):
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


async def _origin_of(call: Call, turn: ChatTurn | None, recent_chats: RecentChats) -> Origin:
    user_id = getattr(call.arguments.get("user"), "id", "")
    conversation = turn.conversation if turn else conversation_of(user_id, call.metadata.get("chat_id"))
    if call.route.embeds:
        return Origin(conversation=conversation, is_chat=False, role=Role.EMBEDDING)
    if call.is_task:
        return await _task_origin(call, conversation, turn, recent_chats)
    if not turn or not is_alias_of(turn.chat_options.base_model, call.payload["model"]):
        return Origin(conversation=conversation, is_chat=False)
    # Only now are the model's saved options among them.
    turn.chat_options.options, turn.chat_options.sent = reloading_options(call.payload.get("options") or {}), True
    return turn.origin


async def _task_origin(call: Call, conversation: str, turn: ChatTurn | None, recent_chats: RecentChats) -> Origin:
    if not turn and call.metadata.get("user_message_id"):
        await recent_chats.wait_for_chat(conversation)
    if not (chat := recent_chats.find(conversation, call.payload["model"])):
        await recent_chats.wait_for_placement(conversation)
        return Origin(conversation=conversation, role=Role.LONE_TASK)
    role = Role.TRAILING_TASK if chat.sent and turn else Role.LEADING_TASK
    return Origin(conversation=conversation, role=role, borrowed=chat.options)


async def intercept(
    runtime: Runtime, valves: AdminValves, call: Call, turn: ChatTurn | None, recent_chats: RecentChats
) -> Any:
    if turn and turn.report and not call.is_task and call.route == CHAT:
        turn.chat_options.sent = turn.chat_options.placed = True
        return _answer(call, turn.report)

    async def make_job() -> Job:
        server = runtime.server(valves, call.base_url, await call.auth_headers())
        origin = replace(await _origin_of(call, turn, recent_chats), takes_options=call.route.takes_options)
        # Ollama ignores any options that are sent on such a route.
        payload = call.payload if call.route.takes_options else {"model": call.payload["model"]}
        return runtime.job(valves, server, payload, origin)

    try:
        job, failure = await begun_or_failed(make_job)
    finally:
        if turn:
            turn.chat_options.placed = turn.chat_options.sent
    if not job or not (job.acts or call.route.takes_options):
        if job:
            job.end()
        return await call.send(**call.arguments)
    try:
        return await (_streamed(job, call, turn, failure) if call.streams else _whole(job, call, failure))
    except UpstreamError as error:
        raise call.error(error.failure) from None


async def _whole(job: Job, call: Call, failure: Failure | None) -> dict[str, Any]:
    async def after_a_preload(_: Attempt) -> dict[str, Any]:
        await job.preload()
        return await call.whole(Attempt(call.route, call.payload))

    try:
        answer = await whole_reply(
            job, call.route, call.whole if call.route.takes_options else after_a_preload, failure
        )
        with failing_open("cannot record a reply"):
            job.end(ReplyLine.model_validate(answer))
        return answer
    finally:
        job.end()


async def _streamed(job: Job, call: Call, turn: ChatTurn | None, failure: Failure | None) -> Any:
    if call.route.takes_options:
        lines, content_type = streamed_reply(job, call.route, call.lines, Reply(), failure), _LINES
    else:
        lines, content_type = (
            CompatibleReply(job, Attempt(call.route, call.payload), call.lines).events(failure),
            _EVENTS,
        )
    # Until there is something to show, a failure can still be an HTTP error, as it is without the filter.
    first = await anext(lines, None)
    return streaming_response(_relay(first, lines, call, None if call.is_task else turn), content_type)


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

    return streaming_response(lines(), _LINES) if call.streams else whole
