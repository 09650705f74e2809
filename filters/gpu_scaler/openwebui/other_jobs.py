"""What Open WebUI does on the GPU without its sender: embedding documents, ordering images, asking other servers."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import httpx

from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.observation import Role
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.routes import EMBED, Attempt
from gpu_scaler.ollama.wire import ReplyLine
from gpu_scaler.openwebui.call import failure_of_the_host
from gpu_scaler.openwebui.callers import indexer_for
from gpu_scaler.openwebui.chat_turn import ChatTurn
from gpu_scaler.openwebui.host import http_error, image_settings
from gpu_scaler.openwebui.settings import generator_for, servers_for, swapper_for
from gpu_scaler.service.deferring import DeferredTurn, share_settings
from gpu_scaler.service.job import Job
from gpu_scaler.service.machine import Server
from gpu_scaler.service.placer import Origin
from gpu_scaler.service.protocol import SET_ASIDE, WHERE_THE_KEY_IS
from gpu_scaler.service.retry import DROPPED, begun_or_failed, whole_reply
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.service.turns import Turn
from gpu_scaler.tenants.tenant import Tenant

Original = Callable[..., Awaitable[Any]]
_LACKS_DOCUMENTS = "Your documents could not be searched, so this answer does not use them"
_IMAGE_RAN_OUT = "An image failed: the GPU ran out of memory. Close other programs, or ask for a smaller image"
_IMAGE_GOT_NO_ROOM = (
    "An image failed: the GPU ran out of memory. The key for gpu-scaler serve is wrong or missing, so no room was "
    f"made. Ask an admin to mend that. {WHERE_THE_KEY_IS}"
)
_IMAGE_WAS_REFUSED = "An image failed: the generator's key or login is wrong. An admin can correct it under Images"
_IMAGE_FAILED = "An image failed: the generator is not running, or its log says why"


async def draw(
    runtime: Runtime,
    valves: AdminValves,
    order: Original,
    arguments: Mapping[str, Any],
    chat: ChatTurn | None,
    edits: bool,
) -> Any:
    """Open WebUI takes a ComfyUI job that gave no image for a success, so that is made an error."""
    generator = turn = mark = None
    servers: list[Server] = []
    with failing_open("cannot prepare for an image, so it is ordered as it came"):
        if valves.share_gpu and (generator := generator_for(runtime.http, valves, await image_settings(), edits)):
            turn = await _turn_for(runtime, valves, servers := await servers_for(runtime, valves), generator)
            with suppress(OSError, httpx.HTTPError):
                mark = await generator.mark()
    drawing = turn.draw(partial(order, **arguments)) if turn else order(**arguments)
    if not generator or valves.observe_only:
        return await drawing
    try:
        images = await drawing
    except Exception as error:
        if (cause := await _explain_a_failed_image(generator, mark, servers, chat)) is _IMAGE_FAILED:
            # Open WebUI's own error may say more.
            raise
        raise http_error(400, cause) from error
    if not images:
        raise http_error(400, await _explain_a_failed_image(generator, mark, servers, chat))
    return images


async def _explain_a_failed_image(
    generator: Tenant, mark: str | None, servers: list[Server], chat: ChatTurn | None
) -> str:
    if await generator.has_run_out(mark):
        lacks_a_key = any(each.client.identity.refuses_the_key for each in servers if generator.is_beside(each.key))
        text = _IMAGE_GOT_NO_ROOM if lacks_a_key else _IMAGE_RAN_OUT
    else:
        text = _IMAGE_WAS_REFUSED if generator.refuses_the_key else _IMAGE_FAILED
    if chat:
        await chat.warn(text)
    return text


async def _turn_for(
    runtime: Runtime, valves: AdminValves, servers: list[Server], tenant: Tenant, model: str = ""
) -> Turn | DeferredTurn:
    for server in servers:
        await runtime.watcher.watch(server)
        if tenant.is_beside(server.key) and await server.client.is_serve() and await share_settings(server, valves):
            return DeferredTurn(tenant, server, model)
    return Turn(tenant, valves, servers, model)


async def chat_elsewhere(runtime: Runtime, valves: AdminValves, ask: Original, arguments: Mapping[str, Any]) -> Any:
    """A chat or a task for an OpenAI connection. It takes a turn if that is a tenant, and otherwise just passes."""
    found = None
    with failing_open("cannot tell what an OpenAI connection is"):
        found = await swapper_for(runtime.http, arguments["form_data"]["model"]) if valves.share_gpu else None
    if not found:
        return await ask(**arguments)
    turn, refused, is_streaming = None, "", False
    try:
        with failing_open("cannot make room for a chat with another model server"):
            turn = await _turn_for(runtime, valves, await servers_for(runtime, valves), *found)
            async with runtime.turns_beginning[found[0].key]:
                refused = await _refusal_of(turn)
        if refused:
            raise http_error(503, refused)
        response = await ask(**arguments)
        if turn and (is_streaming := hasattr(response, "body_iterator")):
            response.body_iterator = _ending_the_turn(response.body_iterator, turn)
            # A stream that is dropped before its first chunk runs none of its code.
            weakref.finalize(
                response.body_iterator, asyncio.get_running_loop().call_soon_threadsafe, turn.end
            ).atexit = False
        return response
    finally:
        if turn and not is_streaming:
            turn.end()


async def _refusal_of(turn: Turn | DeferredTurn) -> str:
    """Empty once the chat may begin."""
    try:
        await turn.begin_chat()
    except UpstreamError as error:
        if error.failure.status != SET_ASIDE:
            raise
        return error.failure.text
    return ""


async def _ending_the_turn(chunks: Any, turn: Turn | DeferredTurn) -> AsyncGenerator[bytes, None]:
    try:
        async for chunk in chunks:
            yield chunk
    finally:
        turn.end()
        if hasattr(chunks, "aclose"):
            await chunks.aclose()


async def embed(
    runtime: Runtime, valves: AdminValves, ask: Original, arguments: Mapping[str, Any], turn: ChatTurn | None
) -> Any:
    """An upload's chunks take turns, so that later ones can earn the card. A chat's question goes ahead of them."""
    async with nullcontext() if turn or valves.observe_only else runtime.chunks_under_way:
        return await _embed(runtime, valves, ask, arguments, turn)


async def _embed(
    runtime: Runtime, valves: AdminValves, ask: Original, arguments: Mapping[str, Any], turn: ChatTurn | None
) -> Any:
    async def make_job() -> Job:
        headers = {"Authorization": f"Bearer {key}"} if (key := arguments.get("key")) else {}
        origin = Origin(conversation="documents", is_chat=False, role=Role.EMBEDDING, takes_options=False)
        origin = replace(
            origin, caller=indexer_for(valves, arguments["model"], arguments.get("user"), turn is not None)
        )
        return runtime.job(
            valves, runtime.server(valves, arguments["url"], headers), {"model": arguments["model"]}, origin
        )

    async def send(_: Attempt) -> dict[str, Any]:
        if job:
            await job.preload()
        try:
            vectors = await ask(**arguments)
        except Exception as error:
            raise UpstreamError(failure_of_the_host(error)) from error
        # Older versions log the error, and give nothing.
        if vectors is None:
            raise UpstreamError(DROPPED)
        return {"embeddings": vectors}

    job, failure = await begun_or_failed(make_job)
    try:
        answer = await (whole_reply(job, EMBED, send, failure) if job else send(Attempt(EMBED, {})))
        if job:
            job.end(ReplyLine())
        return answer["embeddings"]
    except UpstreamError as error:
        if turn and not valves.observe_only:
            await turn.warn(f"{_LACKS_DOCUMENTS}: {error.failure.text[:200]}")
        raise
    finally:
        if job:
            job.end()
