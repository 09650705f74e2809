"""The first way in: a request on its way through Open WebUI's sender."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from gpu_scaler.core.errors import Failure, UpstreamError
from gpu_scaler.core.memory.context import rough_tokens
from gpu_scaler.core.memory.model import reloading_options
from gpu_scaler.core.settings.names import is_alias_of
from gpu_scaler.core.settings.priorities import PRIORITY_HEADER
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.observation import Role
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.dialects.dialect import error_in_the_protocol_of
from gpu_scaler.ollama.routes import CHAT, Attempt
from gpu_scaler.openwebui.call import Call
from gpu_scaler.openwebui.callers import caller_for
from gpu_scaler.openwebui.chat_turn import ChatTurn, RecentChats, conversation_of
from gpu_scaler.openwebui.host import http_error, json_response, streaming_response
from gpu_scaler.openwebui.past_orders import prompts_of_a_task
from gpu_scaler.openwebui.picks import Pick, fleet_for
from gpu_scaler.service.compatible import CompatibleCall
from gpu_scaler.service.gathering import gathered, is_worth_gathering, unseen_reply
from gpu_scaler.service.job import Job
from gpu_scaler.service.placer import Origin
from gpu_scaler.service.reply import Reply, encode_line, without_prefill
from gpu_scaler.service.retry import as_a_line, begun_or_failed, streamed_reply, whole_reply
from gpu_scaler.service.runtime import Runtime
from vram_estimator.units import InputError

_LINES, _EVENTS = "application/x-ndjson", "text/event-stream"
_NOTHING_TO_ADD = '{"title": "GPU Scaler", "tags": [], "follow_ups": [], "queries": [], "tool_calls": []}'


def _conversation_of(call: Call, turn: ChatTurn | None) -> str:
    user_id = getattr(call.arguments.get("user"), "id", "")
    return turn.conversation if turn else conversation_of(user_id, call.metadata.get("chat_id"))


async def _own_answer(call: Call, turn: ChatTurn | None, recent_chats: RecentChats) -> str:
    """For a message that the filter answers itself, and for that message's title and tags. Otherwise empty."""
    if call.route != CHAT:
        return ""
    if turn and turn.report:
        if not call.is_task:
            turn.chat_options.sent = turn.chat_options.placed = True
        return _NOTHING_TO_ADD if call.is_task else turn.report
    if turn or not (call.is_task and call.metadata.get("user_message_id")):
        return ""
    await recent_chats.wait_for_chat(conversation := _conversation_of(call, None))
    return _NOTHING_TO_ADD if recent_chats.needs_no_model(conversation) else ""


async def _origin_of(call: Call, turn: ChatTurn | None, recent_chats: RecentChats) -> Origin:
    conversation = _conversation_of(call, turn)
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
    if not (chat := recent_chats.find(conversation, call.payload["model"])):
        await recent_chats.wait_for_placement(conversation)
        return Origin(conversation=conversation, role=Role.LONE_TASK)
    role = Role.TRAILING_TASK if chat.sent and turn else Role.LEADING_TASK
    return Origin(conversation=conversation, role=role, borrowed=chat.options)


async def intercept(
    runtime: Runtime,
    valves: AdminValves,
    call: Call,
    turn: ChatTurn | None,
    recent_chats: RecentChats,
    pick: Pick | None,
) -> Any:
    if text := await _own_answer(call, turn, recent_chats):
        return _answer(call, text)
    if call.is_task and (prompts := call.payload.get("messages")):
        call.change(messages=prompts_of_a_task(prompts, call.metadata, call.arguments.get("user")))
    elif turn:
        await turn.repeat_warnings()

    try:
        user, request = call.arguments.get("user"), call.arguments.get("request")
        is_a_chat = turn is not None and turn.emit is not None
        caller = caller_for(
            valves, call.payload["model"], user, request, str(call.metadata.get("task") or ""), is_a_chat
        )
    except InputError as error:
        raise http_error(400, f"{PRIORITY_HEADER}: {error}") from None
    compatible = None if call.route.takes_options else CompatibleCall(Attempt(call.route, call.payload))

    async def make_job() -> Job:
        server = runtime.server(valves, call.base_url, await call.auth_headers())
        origin = replace(
            await _origin_of(call, turn, recent_chats),
            caller=caller,
            takes_options=call.route.takes_options,
            leeway=call.route.leeway,
            prompt_tokens=rough_tokens(len(call.arguments["payload"])),
        )
        origin = await compatible.prepared(origin) if compatible else origin
        payload = compatible.payload if compatible else call.payload
        return runtime.job(
            valves, server, payload, origin, await fleet_for(runtime, valves, call, pick) if pick else None
        )

    try:
        job, failure = await begun_or_failed(make_job)
    finally:
        if turn:
            turn.chat_options.placed = turn.chat_options.sent
    if not job or (job.only_observes and not call.route.takes_options):
        if job:
            job.end()
        return await call.send(**call.arguments)
    try:
        if call.streams:
            return await _streamed(job, call, compatible, turn, failure)
        answer = await _whole(job, call, compatible, failure)
        return json_response(answer, job.headers) if call.goes_to_the_client and job.headers else answer
    except UpstreamError as error:
        if compatible and compatible.is_carried:
            told = error_in_the_protocol_of(call.route.path, error.failure.status, error.failure.text)
            raise http_error(error.failure.status, told["error"]) from None
        raise call.error(error.failure) from None


async def _whole(job: Job, call: Call, compatible: CompatibleCall | None, failure: Failure | None) -> dict[str, Any]:
    try:
        if compatible:
            answer, said = await compatible.whole(job, call.whole, call.lines, failure)
        elif is_worth_gathering(job, call.route):
            lines = streamed_reply(job, call.route, call.lines, unseen_reply(job), failure)
            said = as_a_line(answer := await gathered(lines))
        else:
            said = as_a_line(answer := await whole_reply(job, call.route, call.whole, failure))
        job.end(said)
        with failing_open("cannot take a repeated beginning out of a reply"):
            if call.route == CHAT and (echo := job.echo_of(call.payload)):
                answer["message"]["content"] = without_prefill(said.text, echo)
        return answer
    finally:
        job.end()


async def _streamed(
    job: Job, call: Call, compatible: CompatibleCall | None, turn: ChatTurn | None, failure: Failure | None
) -> Any:
    if compatible:
        lines, content_type = compatible.events(job, call.lines, failure), _EVENTS
    else:
        lines, content_type = streamed_reply(job, call.route, call.lines, Reply(), failure), _LINES
    # Until there is something to show, a failure can still be an HTTP error, as it is without the filter.
    first = await anext(lines, None)
    headers = call.headers_of_serve | job.headers
    return streaming_response(_relay(first, lines, call, None if call.is_task else turn), content_type, headers)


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
