"""What Open WebUI does on the GPU without its sender: embedding documents, and ordering images."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from gpu_scaler.core.errors import UpstreamError, failure_from
from gpu_scaler.core.request import Role
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.routes import EMBED
from gpu_scaler.ollama.wire import ReplyLine
from gpu_scaler.openwebui.chat_turn import ChatTurn
from gpu_scaler.openwebui.host import image_settings
from gpu_scaler.openwebui.settings import connected_servers, generator_for
from gpu_scaler.service.continuation import Attempt
from gpu_scaler.service.images import ImageJob
from gpu_scaler.service.job import Job, Origin
from gpu_scaler.service.retry import DROPPED, begun_or_failed, whole_reply
from gpu_scaler.service.runtime import Runtime

Original = Callable[..., Awaitable[Any]]
_LACKS_DOCUMENTS = "Your documents could not be searched, so this answer does not use them"


async def draw(
    runtime: Runtime, valves: AdminValves, order: Original, arguments: Mapping[str, Any], edits: bool
) -> Any:
    job = None
    with failing_open("cannot prepare for an image, so it is ordered as it came"):
        if valves.share_gpu and (generator := generator_for(runtime.http, await image_settings(), edits)):
            servers = [runtime.server(valves, each.url, each.headers) for each in await connected_servers()]
            job = ImageJob(generator, valves, servers, runtime.store)
    return await job.run(partial(order, **arguments)) if job else await order(**arguments)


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
        return runtime.job(
            valves, runtime.server(valves, arguments["url"], headers), {"model": arguments["model"]}, origin
        )

    async def send(_: Attempt) -> dict[str, Any]:
        if job:
            await job.preload()
        try:
            vectors = await ask(**arguments)
        except Exception as error:
            raise UpstreamError(failure_from(error)) from error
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
