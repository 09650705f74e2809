"""The second way in, with the public hooks alone: `inlet` loads the model, and `outlet` mends a broken reply."""

import asyncio
import json
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpu_scaler.core.errors import Failure, FailureKind, UpstreamError
from gpu_scaler.core.memory.model import reloading_options
from gpu_scaler.core.settings.names import server_key
from gpu_scaler.core.steps.recover import Silence
from gpu_scaler.ollama.reading import read_request
from gpu_scaler.ollama.routes import CHAT, Attempt
from gpu_scaler.ollama.wire import ReplyLine
from gpu_scaler.openwebui.chat_turn import ChatTurn
from gpu_scaler.openwebui.host import (
    as_ollama_payload,
    auth_headers,
    base_model_id,
    connections,
    connections_with,
    openai_connection,
    saved_parameters,
    user_by_id,
)
from gpu_scaler.openwebui.saved_message import SavedMessage
from gpu_scaler.service.job import Job
from gpu_scaler.service.reply import Reply, without_prefill
from gpu_scaler.service.retry import streamed_reply, whole_reply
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
    # What Ollama is about to say again, after a user's Continue.
    echo: str = ""

    @property
    def needs_the_stream(self) -> bool:
        return self.mid_round or bool(self.echo)


def _ollama_payload(body: Mapping[str, Any], model: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    """As Open WebUI is going to send it, with the parameters that are `saved` for the model."""
    payload = read_request(json.dumps(as_ollama_payload(body)))
    payload.update(model=model, stream=True)
    payload["options"] = reloading_options(saved) | (payload.get("options") or {})
    if saved.get("system") and not any(message.get("role") == "system" for message in payload["messages"]):
        payload["messages"] = [{"role": "system", "content": saved["system"]}, *payload["messages"]]
    return payload


class Hooks:
    def __init__(self) -> None:
        self.pending: dict[str, _Pending] = {}

    async def before(self, runtime: Runtime, turn: ChatTurn, body: dict[str, Any], request: Any) -> None:
        """Raises UpstreamError if the model cannot be made to run."""
        servers = await connections_with(turn.chat_options.base_model)
        # With several, Open WebUI picks one at random after the hooks, and one server's count may crash another.
        if len(servers) != 1:
            return
        ((connection, model),) = servers
        saved = await saved_parameters(body["model"])
        payload = _ollama_payload(body, model, saved)
        if not CHAT.wants_a_reply(payload):
            return
        headers = await auth_headers(connection, request, await user_by_id(turn.user_id))
        job = runtime.job(turn.valves, runtime.server(turn.valves, connection.url, headers), payload, turn.origin)
        if not await _place_until_the_task_ends(job):
            return
        _carry_placement(job, body)
        if turn.emit and job.placer.acts:
            now = time.monotonic()
            recent = [item for item in self.pending.items() if now - item[1].since < _PENDING_SECONDS]
            self.pending = dict(recent[1 - _MAX_PENDING :])
            self.pending[turn.message_id] = _Pending(job, turn, model, body, saved, now, echo=job.echo_of(payload))

    async def sending(self, body: dict[str, Any], __metadata__: dict[str, Any] | None = None) -> dict[str, Any]:
        if pending := self.pending.get((__metadata__ or {}).get("message_id") or ""):
            pending.body, pending.rounds, pending.mid_round = body, pending.rounds + 1, pending.rounds > 0
        return body

    async def streaming(self, event: dict[str, Any], __metadata__: dict[str, Any] | None = None) -> dict[str, Any]:
        if not (pending := self.pending.get((__metadata__ or {}).get("message_id") or "")):
            return event
        if event.get("usage"):
            pending.mid_round = False
        match event:
            case {"choices": [{"delta": {"content": str(text)} as delta}]} if text and pending.echo:
                delta["content"], pending.echo = without_prefill(text, pending.echo), ""
        return event

    async def after(self, body: dict[str, Any]) -> None:
        if not (pending := self.pending.pop(body.get("id", ""), None)):
            return
        message = next((message for message in body.get("messages") or () if message.get("id") == body["id"]), None)
        # Only Ollama's last line has the token counts.
        if message and (pending.mid_round or not message.get("usage")):
            await _mend(pending, SavedMessage(message, pending.mid_round))


async def place_behind_openai(
    runtime: Runtime, turn: ChatTurn, body: Mapping[str, Any], model: Mapping[str, Any]
) -> None:
    """For an Ollama that was added as an OpenAI connection. Other providers are not asked whether they are one."""
    connection = await openai_connection(model)
    if not (connection and (url := connection.url.rstrip("/")).endswith("/v1")):
        return
    url, name = url.removesuffix("/v1"), base_model_id(model).removeprefix(f"{connection.config.get('prefix_id')}.")
    is_known = server_key(url) in {*turn.valves.typed.sources, *(server_key(each.url) for each in await connections())}
    if is_known or server_key(url).endswith(":11434") or (model.get("openai") or {}).get("owned_by") == "library":
        server = runtime.server(turn.valves, url, await auth_headers(connection, None, None))
        payload = {"model": name, "messages": _ollama_payload(body, name, {})["messages"], "options": {}}
        await _place_until_the_task_ends(
            runtime.job(turn.valves, server, payload, replace(turn.origin, takes_options=False))
        )


async def _place_until_the_task_ends(job: Job) -> bool:
    """Whether it is a request to look after.

    No hook runs after Stop or an HTTP error, so the lease lasts as long as the task in which Open WebUI answers.
    """
    first_token: ReplyLine | None = None
    if task := asyncio.current_task():
        task.add_done_callback(lambda _: job.end(first_token))
    try:
        if not await job.begin():
            return False
    except UpstreamError as error:
        first_token = await _write_one_token(job, error.failure)
        return True
    is_loaded = job.placement is not None and job.placement.settled_at is not None
    # Open WebUI does not pass `truncate` on, so whether the prompt fits has to be found out here.
    may_be_cut = job.placer.placed_payload().get("truncate") is False
    if job.placer.acts and (may_be_cut or not is_loaded):
        first_token = await _write_one_token(job, None)
    return True


async def _write_one_token(job: Job, failure: Failure | None) -> ReplyLine | None:
    """No hook runs after an error before the first token, so that token is first written here."""

    async def send(attempt: Attempt) -> dict[str, Any]:
        payload = {**attempt.payload, "stream": False, "options": {**attempt.payload["options"], "num_predict": 1}}
        return await job.server.client.call(attempt.route.path, payload, job.server.client.load_seconds)

    try:
        return ReplyLine.model_validate(await whole_reply(job, CHAT, send, failure))
    except UpstreamError as error:
        # Anything else is for the real request to run into and report.
        if error.failure.kind is not FailureKind.UNRELATED or error.failure.unreachable or error.failure is failure:
            raise
    return None


def _carry_placement(job: Job, body: dict[str, Any]) -> None:
    placed = job.placer.placed_payload()
    if placed["options"] != job.payload["options"]:
        # -1 overrules a count among the model's saved parameters.
        body["options"] = {**(body.get("options") or {}), "num_gpu": -1, **placed["options"]}
    if placed.get("keep_alive") != job.payload.get("keep_alive"):
        # Open WebUI takes it from among the options.
        body["options"] = {**(body.get("options") or {}), "keep_alive": placed["keep_alive"]}


def _without_half_a_word(text: str) -> str:
    """Text with no space near its end, such as Chinese, stays whole."""
    return re.sub(r"\s*\S{0,24}\Z", "", text) if " " in text[-25:] else text


async def _mend(pending: _Pending, message: SavedMessage) -> None:
    job, reply = pending.job, Reply(_without_half_a_word(message.text))
    job.payload = _ollama_payload(pending.body, pending.model, pending.saved)
    try:
        # A loop inside a tool call looks like a crash from here. Asking again shows which it is.
        asks_again = job.has_tools and await job.placer.after_silence() is Silence.ASK_AGAIN
        lines = streamed_reply(
            job,
            CHAT,
            lambda attempt: job.server.client.lines(attempt.route.path, attempt.payload),
            reply,
            None if asks_again else _BROKE_OFF,
        )
        async for _ in lines:
            pass
        if reply.calls_tools:
            await pending.turn.show_error(f"{_BROKE_OFF.text}. It went on to call a tool, so ask again.")
    except UpstreamError as error:
        job.end()
        await pending.turn.show_error(error.failure.text)
        if len(reply.content) <= len(message.text):
            return
    message.replace_text(reply.content)
