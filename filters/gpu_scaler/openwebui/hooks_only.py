"""The second way in, with the public hooks alone: `inlet` loads the model, and `outlet` mends a broken reply."""

import re
import time
import uuid
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from gpu_scaler.domain.ollama_errors import Failure, FailureKind, UpstreamError
from gpu_scaler.ollama.client import RUNNER_OPTIONS
from gpu_scaler.openwebui.chat_turn import ChatTurn
from gpu_scaler.openwebui.host import as_ollama_payload, auth_headers, connections_with, saved_parameters, user_by_id
from gpu_scaler.openwebui.wrapped_call import wants_a_reply
from gpu_scaler.service.continuation import CHAT_PATH, Attempt
from gpu_scaler.service.job import Job, Origin, Silence
from gpu_scaler.service.reply import Reply
from gpu_scaler.service.retry import let_go, streamed_reply, whole_reply
from gpu_scaler.service.runtime import Runtime

_MAX_PENDING = 100
_PENDING_SECONDS = 3600
# Open WebUI drops the words of an error in mid-stream before any hook sees them.
_BROKE_OFF = Failure(FailureKind.RUNNER_CRASH, "The model stopped in mid-reply")


@dataclass
class _Pending:
    job: Job
    turn: ChatTurn
    model: str
    # Open WebUI goes on editing this dictionary until it sends it.
    body: Mapping[str, Any]
    saved: Mapping[str, Any]
    since: float
    rounds: int = 0
    # A round after the first is under way. The message has token counts by then, however this one ends.
    mid_round: bool = False

    def payload(self) -> dict[str, Any]:
        return _ollama_payload(self.body, self.model, self.saved)


def _ollama_payload(body: Mapping[str, Any], model: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    payload = as_ollama_payload(body)
    payload.update(model=model, stream=True)
    wanted = {name: saved[name] for name in (*RUNNER_OPTIONS, "num_gpu") if saved.get(name) is not None}
    payload["options"] = wanted | (payload.get("options") or {})
    if saved.get("system") and not any(message.get("role") == "system" for message in payload["messages"]):
        payload["messages"] = [{"role": "system", "content": saved["system"]}, *payload["messages"]]
    return payload


class Hooks:
    def __init__(self) -> None:
        self.pending: dict[str, _Pending] = {}

    async def before(self, runtime: Runtime, turn: ChatTurn, body: dict[str, Any], request: Any) -> None:
        """Raises UpstreamError if the model cannot be made to run."""
        servers = await connections_with(turn.intent.base_model)
        # With several, Open WebUI picks one at random after the hooks, and one server's count may crash another.
        if len(servers) != 1:
            return
        ((connection, model),) = servers
        saved = await saved_parameters(body["model"])
        payload = _ollama_payload(body, model, saved)
        if not wants_a_reply(payload):
            return
        headers = await auth_headers(connection, request, await user_by_id(turn.user_id))
        origin = Origin(
            conversation=turn.conversation, is_chat=bool(turn.chat_id), tell=turn.tell if turn.emit else None
        )
        job = runtime.job(turn.valves, runtime.server(turn.valves, connection.url, headers), payload, origin)
        try:
            if not await _preload(job):
                return
        finally:
            let_go(job)
        options = job.placed(payload)["options"]
        if options != payload["options"]:
            body["options"] = {**(body.get("options") or {}), "num_gpu": -1, **options}
        if turn.emit and not turn.valves.observe_only:
            now = time.monotonic()
            recent = [item for item in self.pending.items() if now - item[1].since < _PENDING_SECONDS]
            self.pending = dict(recent[1 - _MAX_PENDING :])
            self.pending[turn.message_id] = _Pending(job, turn, model, body, saved, now)

    async def sending(self, body: dict[str, Any], __metadata__: dict[str, Any] | None = None) -> dict[str, Any]:
        if pending := self.pending.get((__metadata__ or {}).get("message_id") or ""):
            pending.body, pending.rounds, pending.mid_round = body, pending.rounds + 1, pending.rounds > 0
        return body

    async def streaming(self, event: dict[str, Any], __metadata__: dict[str, Any] | None = None) -> dict[str, Any]:
        if (pending := self.pending.get((__metadata__ or {}).get("message_id") or "")) and event.get("usage"):
            pending.mid_round = False
        return event

    async def after(self, body: dict[str, Any]) -> None:
        pending = self.pending.pop(body.get("id", ""), None)
        message = next((m for m in body.get("messages") or () if pending and m.get("id") == body["id"]), None)
        # Only Ollama's last line has the token counts.
        if not pending or not message or (message.get("usage") and not pending.mid_round):
            return
        if "output" in message:
            # Open WebUI 0.10 saves it only if it differs from its own, which is the same object.
            message["output"] = deepcopy(message["output"])
        part = _last_text_part(message)
        # After a tool call, `content` is what the earlier rounds said.
        shown = part["text"] if part else "" if pending.mid_round else message.get("content") or ""
        reply, job = Reply(re.sub(r"\s*\S{0,24}\Z", "", shown) if " " in shown[-25:] else shown), pending.job
        job.payload = pending.payload()
        try:
            # A loop inside a tool call looks like a crash from here. Asking again shows which it is.
            asks_again = bool(job.payload.get("tools")) and await job.after_silence() is Silence.ASK_AGAIN
            failure = None if asks_again else _BROKE_OFF
            lines = streamed_reply(
                job, CHAT_PATH, lambda a: job.server.client.lines(a.path, a.payload), reply, failure, asks_again
            )
            async for _ in lines:
                pass
            if reply.calls_tools:
                await pending.turn.show_error(f"{_BROKE_OFF.text}. It went on to call a tool, so ask again.")
        except UpstreamError as error:
            let_go(job)
            await pending.turn.show_error(error.failure.text)
            if len(reply.content) <= len(shown):
                return
        content = message.get("content") or ""
        message["content"] = content.removesuffix(shown if content.endswith(shown) else shown.strip()) + reply.content
        # The page shows `output`, in the versions that have it.
        if part:
            part["text"] = reply.content
        else:
            text = {"type": "output_text", "text": message["content"] if "output" not in message else reply.content}
            item = {"type": "message", "id": f"msg_{uuid.uuid4().hex}", "status": "completed", "role": "assistant"}
            message["output"] = [*message.get("output", ()), item | {"content": [text]}]


def _last_text_part(message: Mapping[str, Any]) -> dict[str, Any] | None:
    last = (message.get("output") or [{}])[-1]
    return last["content"][-1] if last.get("type") == "message" and last.get("content") else None


async def _preload(job: Job) -> bool:
    """No hook runs after an error before the first token, so a new placement must first write one here."""

    async def one_token(attempt: Attempt) -> dict[str, Any]:
        payload = {**attempt.payload, "stream": False, "options": {**attempt.payload["options"], "num_predict": 1}}
        return await job.server.client.call(attempt.path, payload, job.server.client.load_seconds)

    failure = None
    try:
        if not await job.begin():
            return False
    except UpstreamError as error:
        failure = error.failure
    if job.valves.observe_only or (not failure and job.placement and job.placement.settled_at is not None):
        await job.finish(None)
        return True
    try:
        await whole_reply(job, CHAT_PATH, one_token, failure)
    except UpstreamError as error:
        # Anything else is for the real request to run into and report.
        if error.failure.kind is not FailureKind.UNRELATED or error.failure is failure:
            raise
    return True
