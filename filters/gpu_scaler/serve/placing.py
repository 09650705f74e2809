"""A client's request for a model. It is placed, retried and continued by the same service as a chat in Open WebUI."""

import asyncio
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json
from zstandard import ZstdError

from gpu_scaler.answers import AnswerError, pieces_of
from gpu_scaler.background import giving_way
from gpu_scaler.core.errors import (
    BAD_GATEWAY,
    Failure,
    UpstreamError,
    broken_connection,
    failure_from,
    no_connection,
    refusal,
)
from gpu_scaler.core.memory.context import rough_tokens
from gpu_scaler.core.memory.model import reloading_options
from gpu_scaler.core.queue.clients import Caller
from gpu_scaler.core.settings.priorities import PRIORITY_HEADER
from gpu_scaler.core.state.observation import Role
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.dialects.dialect import as_go_writes
from gpu_scaler.ollama.reading import has_more_items, read_request
from gpu_scaler.ollama.routes import ANTHROPIC_MESSAGES, CHAT, COUNT_TOKENS, GENERATE, Attempt, Route
from gpu_scaler.serve.callers import caller_for, client_name
from gpu_scaler.serve.completions import Completion
from gpu_scaler.serve.intake import MOST_BODY_BYTES, MOST_ITEMS
from gpu_scaler.serve.station import Station
from gpu_scaler.serve.upstream import Upstream, error_response, passing_headers, relay
from gpu_scaler.service.compatible import CompatibleCall
from gpu_scaler.service.gathering import gathered, is_worth_gathering, unseen_reply
from gpu_scaler.service.job import Job
from gpu_scaler.service.placer import Origin
from gpu_scaler.service.protocol import HEADERS_FIELD, OWN_FIELD, WARNINGS_FIELD, Asker
from gpu_scaler.service.reply import Reply, encode_line
from gpu_scaler.service.retry import as_a_line, begun_or_failed, streamed_reply, whole_reply
from vram_estimator.units import MIB, InputError

_QUICKLY_PARSED_BYTES = MIB // 4
_OVER_THE_LIMIT = f"The request is over GPU Scaler's limit of {MOST_BODY_BYTES // MIB} MiB or {MOST_ITEMS:,} items"
# Ollama itself has no such route, and clients make do with a guess of their own after this status.
_UNCOUNTED = refusal("The tokens of this request cannot be counted truly", 404)
_LOAD_POLL_SECONDS = 0.1
_ASKER = TypeAdapter(Asker)
_REQUEST_ID = re.compile(r"[0-9a-f]{12}")
_LINES = {"Content-Type": "application/x-ndjson"}
_WHOLE = {"Content-Type": "application/json; charset=utf-8"}
_EVENTS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_NO_TIME = re.compile(r"0[.0]*[a-z]*")


def _only_loads(route: Route, payload: dict[str, Any]) -> bool:
    unloads = _NO_TIME.fullmatch(str(payload.get("keep_alive")))
    is_local = route.wants_a_reply(payload | {route.input_field: "anything"})
    return route.takes_options and is_local and not (payload.get(route.input_field) or unloads)


def _lost(error: Exception) -> UpstreamError:
    if isinstance(error, aiohttp.ClientConnectorError | TimeoutError):
        return UpstreamError(no_connection(str(error)))
    return UpstreamError(broken_connection("The connection to Ollama was lost"))


def _error_in(body: bytes) -> str:
    with suppress(ValueError):
        match from_json(body):
            case {"error": {"message": str(text)}} | {"error": str(text)}:
                return text
    return ""


class PlacedCall:
    def __init__(self, request: web.Request, route: Route, body: bytes, payload: dict[str, Any], to: Upstream) -> None:
        self._request, self._route, self._body, self._payload, self._upstream = request, route, body, payload, to
        self._asker = Asker()
        with suppress(ValidationError):
            self._asker = _ASKER.validate_python(payload.get(OWN_FIELD) or {})
        self._status_lines: list[str] = []
        self._warnings: list[str] = []
        self._compatible = None if route.takes_options else CompatibleCall(Attempt(route, payload))
        self.job: Job | None = None
        # Ollama's latest answer. If that was an error, its words and its body too, to pass on unchanged.
        self._answer: aiohttp.ClientResponse | None = None
        self._error, self._whole_body = "", b""
        self.response: web.StreamResponse | None = None

    async def _tell(self, line: str) -> None:
        """A line that comes before Ollama has been asked says what is being waited for, so it is sent at once."""
        self._status_lines.append(line)
        if self._streams and (self.response is not None or not self._answer):
            await self._write(b"")

    async def _warn(self, line: str) -> None:
        self._warnings.append(line)

    def _own_fields(self) -> dict[str, Any]:
        """The lines that the function has not been sent yet."""
        fields = {OWN_FIELD: self._status_lines} | ({WARNINGS_FIELD: self._warnings} if self._warnings else {})
        self._status_lines, self._warnings = [], []
        return fields if any(fields.values()) else {}

    @property
    def _is_carried(self) -> bool:
        return self._compatible is not None and self._compatible.is_carried

    def _headers(self, of_the_stream: Mapping[str, str]) -> CIMultiDict[str]:
        """Ollama's, and ours. `of_the_stream` say what kind of body it has, if Ollama's do not."""
        headers = passing_headers(self._answer.headers if self._answer else {}, "content-length")
        headers.update({**of_the_stream, **(self.job.headers if self.job else {})})
        return headers

    def _origin(self, caller: Caller) -> Origin:
        """A client that names no conversation has one for all that it sends."""
        asker, request, route = self._asker, self._request, self._route
        return Origin(
            conversation=asker.conversation or f"{request.remote} {request.headers.get('User-Agent')}",
            is_chat=asker.is_chat,
            caller=caller,
            role=Role.EMBEDDING if route.embeds else Role.__members__.get(asker.role, Role.CHAT),
            borrowed=asker.borrowed and reloading_options(asker.borrowed),
            takes_options=route.takes_options,
            leeway=route.leeway,
            prompt_tokens=rough_tokens(len(self._body)),
            is_routed=asker.is_routed,
            tell=self._tell if asker.wants_status_lines and route.takes_options else None,
            warn=self._warn if asker.wants_warnings and route.takes_options else None,
            message_number=asker.message_number,
            request_id=asker.id if _REQUEST_ID.fullmatch(asker.id) else "",
        )

    async def _send(self, attempt: Attempt) -> aiohttp.ClientResponse:
        request, is_as_it_came = self._request, attempt.payload is self._payload
        target = request.rel_url.raw_path_qs if attempt.route == self._route else attempt.route.path
        headers = self._upstream.headers_of(request, "content-length", "accept-encoding")
        body = self._body if is_as_it_came else to_json(attempt.payload)
        self._answer = answer = await self._upstream.send("POST", target, headers, body)
        if answer.status != web.HTTPOk.status_code:
            self._whole_body = await answer.read()
            self._error = _error_in(self._whole_body) or f"{target} was answered with status {answer.status}"
            raise UpstreamError(failure_from(self._error, answer.status))
        return answer

    async def _lines(self, attempt: Attempt) -> AsyncGenerator[bytes, None]:
        try:
            async with await self._send(attempt) as answer:
                chunks = answer.content.iter_any()
                async for piece in pieces_of(chunks, b"\n") if attempt.route.takes_options else chunks:
                    yield piece
        except (aiohttp.ClientError, TimeoutError, AnswerError) as error:
            raise _lost(error) from error

    async def _whole(self, attempt: Attempt) -> dict[str, Any]:
        """Embeddings can be any size, and are left unread."""
        try:
            answer = await self._send(attempt)
            self._whole_body = b"" if self._route.embeds else await answer.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _lost(error) from error
        if error_text := _error_in(self._whole_body):
            self._error = error_text
            raise UpstreamError(failure_from(error_text))
        with suppress(ValueError, TypeError):
            return dict(from_json(self._whole_body))
        return {}

    def _as_ollama_answered(self) -> web.Response:
        assert self._answer
        return web.Response(status=self._answer.status, body=self._whole_body, headers=self._headers({}))

    async def _answer_whole(self, job: Job, failure: Failure | None) -> web.StreamResponse:
        is_gathered = not (self._compatible or self._route.embeds) and is_worth_gathering(job, CHAT)
        if self._compatible:
            answer, last = await self._compatible.whole(job, self._whole, self._lines, failure)
        elif is_gathered:
            last = as_a_line(answer := await gathered(self._native_lines(job, unseen_reply(job), failure)))
        else:
            last = as_a_line(answer := await whole_reply(job, self._route, self._whole, failure))
        if self._route.embeds and self._answer:
            job.end(last)
            self.response = await relay(self._request, self._answer)
            return self.response
        job.end(last)
        own_fields = self._own_fields() | ({HEADERS_FIELD: job.headers} if self._asker.wants_headers else {})
        if own_fields or is_gathered or self._is_carried:
            kind = _WHOLE if not self._compatible else {"Content-Type": "application/json"}
            return web.Response(body=as_go_writes(answer | own_fields).encode(), headers=self._headers(kind))
        return self._as_ollama_answered()

    def _pieces(self, job: Job, failure: Failure | None) -> AsyncGenerator[bytes, None]:
        if self._compatible:
            return self._compatible.events(job, self._lines, failure)
        return self._native_lines(job, Reply(shows_a_prefill=True), failure)

    def _native_lines(self, job: Job, reply: Reply, failure: Failure | None) -> AsyncGenerator[bytes, None]:
        if self._route == GENERATE:
            return Completion(job, self._lines, reply).lines(failure)
        return streamed_reply(job, self._route, self._lines, reply, failure)

    async def _write(self, piece: bytes) -> web.StreamResponse:
        """Until there is something to write, a failure can still be an HTTP error, as it is with Ollama."""
        if self.response is None:
            is_as_ollamas = self._answer and self._answer.ok and not self._is_carried
            kind = {} if is_as_ollamas else _EVENTS if self._compatible else _LINES
            self.response = web.StreamResponse(headers=self._headers(kind))
            await self.response.prepare(self._request)
        if own_fields := self._own_fields():
            piece = encode_line(own_fields) + piece
        await self.response.write(piece)
        return self.response

    async def _answer_in_pieces(self, job: Job, failure: Failure | None) -> web.StreamResponse:
        async with aclosing(self._pieces(job, failure)) as pieces:
            async for piece in pieces:
                await self._write(piece)
        # Its client does not wait while the reply is recorded.
        await (response := await self._write(b"")).write_eof()
        return response

    async def _answer_with(self, failure: Failure) -> web.StreamResponse:
        text = self._upstream.down if failure.unreachable else failure.text
        if self.response is not None:
            return await self._write(
                encode_line({"error": text} | ({"status": BAD_GATEWAY} if failure.in_transit else {}))
            )
        if failure.text == self._error and not self._is_carried:
            return self._as_ollama_answered()
        return error_response(self._route.path, BAD_GATEWAY if failure.in_transit else failure.status, text)

    async def answer(self, station: Station) -> web.StreamResponse | None:
        """None if it is not a request to look after."""
        route, payload = self._route, self._payload
        try:
            caller = caller_for(self._request, payload["model"], station, self._asker.caller)
        except InputError as error:
            return error_response(route.path, 400, f"{PRIORITY_HEADER}: {error}")

        async def make_job() -> Job:
            server = station.server(self._upstream.headers_of(self._request).get("Authorization"))
            origin = self._origin(caller)
            origin = await self._compatible.prepared(origin) if self._compatible else origin
            asked = self._compatible.payload if self._compatible else payload
            return station.runtime.job(station.valves, server, asked, origin)

        job, failure = await begun_or_failed(make_job)
        if not job:
            return None
        self.job = job
        try:
            if job.only_observes and not route.takes_options:
                return None
            return await (self._answer_in_pieces if self._streams else self._answer_whole)(job, failure)
        except UpstreamError as error:
            return await self._answer_with(error.failure)
        finally:
            job.end()
            if self._answer:
                self._answer.release()
            # The job's status lines lead back here, which would keep a large body until garbage is next collected.
            self.job, self._body, self._payload = None, b"", {}

    @property
    def _streams(self) -> bool:
        """Ollama's own routes stream unless they are told not to, and the others only when told to."""
        route, asked = self._route, self._payload.get("stream")
        is_asked_to = asked is True or (asked is None and route.takes_options)
        return route.streams and is_asked_to and bool(self._payload.get(route.input_field))


def _payload_in(body: bytes) -> dict[str, Any]:
    """Empty for one that Ollama cannot read either."""
    if has_more_items(body, MOST_ITEMS):
        raise web.HTTPRequestEntityTooLarge(MOST_BODY_BYTES, len(body))
    with suppress(ValueError, RecursionError):
        return read_request(body)
    return {}


class CountingCall(PlacedCall):
    """For Anthropic's count of a prompt's tokens, which Ollama gives only with a reply or with a refusal."""

    def __init__(self, request: web.Request, route: Route, body: bytes, payload: dict[str, Any], to: Upstream) -> None:
        super().__init__(request, ANTHROPIC_MESSAGES, body, payload | {"max_tokens": 1, "stream": False}, to)

    async def _count(self, attempt: Attempt) -> dict[str, Any]:
        try:
            return await self._whole(replace(attempt, payload={**attempt.payload, "truncate": False}))
        except UpstreamError as error:
            if not error.failure.prompt_too_long:
                raise
            return {"prompt_eval_count": error.failure.tokens}

    async def _answer_whole(self, job: Job, failure: Failure | None) -> web.StreamResponse:
        assert self._compatible
        if not (job.model.can_refuse_to_cut and self._compatible.carry_in_any_case(job)):
            raise UpstreamError(_UNCOUNTED)
        if not (tokens := as_a_line(await whole_reply(job, CHAT, self._count, failure)).prompt_eval_count):
            raise UpstreamError(_UNCOUNTED)
        return web.json_response({"input_tokens": tokens})


async def answer_for_a_model(
    request: web.Request, route: Route, station: Station, upstream: Upstream
) -> web.StreamResponse:
    # Ollama unpacks nothing else, and reads any other body as it comes.
    if is_packed := request.headers.get("Content-Encoding") == "zstd" and route.path.startswith("/v1/"):
        (headers := request.headers.copy()).popall("Content-Encoding")
        headers.popall("Content-Length", None)
        request = request.clone(headers=headers)
    try:
        async with station.intake.body_of(request, is_packed) as body, station.intake.place_for(client_name(request)):
            is_small = len(body) < _QUICKLY_PARSED_BYTES
            payload = _payload_in(body) if is_small else await giving_way(partial(_payload_in, body))
            return await _answer(request, route, body, payload, station, upstream)
    except web.HTTPRequestEntityTooLarge:
        return error_response(route.path, 413, _OVER_THE_LIMIT)
    except ZstdError as error:
        return error_response(route.path, 400, f"The request's body cannot be unpacked: {error}")
    except web.HTTPRequestTimeout:
        return error_response(route.path, 408, "The request's body has stopped coming")


async def _outlasting_a_load(call: PlacedCall, station: Station) -> web.StreamResponse | None:
    """Hanging up would cancel a load, so a client that gives up sooner than that takes would never be answered."""
    answering = asyncio.ensure_future(call.answer(station))
    try:
        return await asyncio.shield(answering)
    except asyncio.CancelledError:
        station.server().machine.keep(_hang_up_once_loaded(call.job, answering))
        raise


async def _hang_up_once_loaded(job: Job | None, answering: asyncio.Future[Any]) -> None:
    with failing_open("cannot follow a load"), suppress(UpstreamError):
        while job and job.is_loading and not await job.is_listed():  # noqa: ASYNC110
            await asyncio.sleep(_LOAD_POLL_SECONDS)
        if job and job.is_loading:
            await job.started()
    answering.cancel()
    await asyncio.gather(answering, return_exceptions=True)


async def _answer(
    request: web.Request, route: Route, body: bytes, payload: dict[str, Any], station: Station, upstream: Upstream
) -> web.StreamResponse:
    call = None
    with failing_open("cannot look after a request, so it goes through as it came"), suppress(ConnectionError):
        if (route.wants_a_reply(payload) or _only_loads(route, payload)) and await upstream.accepts(request):
            call = (CountingCall if route == COUNT_TOKENS else PlacedCall)(request, route, body, payload, upstream)
            if (response := await _outlasting_a_load(call, station)) is not None:
                return response
    if call and call.response is not None:
        if request.transport:
            request.transport.close()
        return call.response
    return await upstream.pass_on(request, body)
