"""Loading a model that was sent away, so that the next message waits for no load."""

from collections.abc import Callable, Mapping
from typing import Any

from gpu_scaler.core.state import Cause, ServerState
from gpu_scaler.service.job import Job
from gpu_scaler.service.server import Server
from gpu_scaler.store import Store


async def bring_back(server: Server, store: Store, name: str, job_for: Callable[[Mapping[str, Any]], Job]) -> None:
    """It is placed as its last request was, and stays no longer than Ollama would have kept it."""
    models = (await store.read(server.state_key, ServerState)).models.values()
    state = next(state for state in models if name in state.names)
    if not (placement := state.placement):
        return
    count = {"num_gpu": placement.num_gpu} if placement.cause is Cause.USER else {}
    job = job_for({"model": name, "options": placement.options | count})
    try:
        if not await job.begin() or not job.placement or job.placement.settled_at is not None:
            return
        await job.preload(even_if_plain=True)
        await job.started()
        await job.limit_stay(state.sent_away_until)
    finally:
        job.end()
