"""The wrapper around the function through which Open WebUI sends every request to Ollama.

It is installed once and outlives updates of the filter, so it holds no Filter and does as little as it can.
The contract, whose version is in the name CONTRACT:

    await getattr(filter, CONTRACT)(send, arguments, valves, attached, turn)

`send(**arguments)` is the original call. `turn` is what `inlet` left for this task, if anything. Without
it, `valves` are the saved ones and `attached` the base models that the filter is for (None for all).
A wrapper keeps the routes that it was installed with, so a newly protected route needs a new version.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.routes import protected_route
from gpu_scaler.openwebui.host import active_filter, ollama_router

CONTRACT = "gpu_scaler_send_v1"
_STOP_ATTRIBUTE = "gpu_scaler_stop"
_LEAVE_ATTRIBUTE = "gpu_scaler_leave"
_SENDERS = ("send_request", "send_post_request")

# (the Filter whose inlet ran in this task, its turn)
Handover = ContextVar[tuple[Any, Any] | None]


def _wrap(send: Callable[..., Awaitable[Any]], handover: Handover) -> Callable[..., Awaitable[Any]]:
    names = list(inspect.signature(send).parameters)

    @functools.wraps(send)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if protected_route(str(arguments.get("url"))):
            # An inlet that has just run proves that the filter is active, which saves reading the database.
            if handed := handover.get():
                return await getattr(handed[0], CONTRACT)(send, arguments, None, None, handed[1])
            found = None
            with failing_open("cannot look up the filter"):
                found = await active_filter(CONTRACT)
                if not found and (leave := getattr(ollama_router(), _LEAVE_ATTRIBUTE, None)):
                    await leave()
            if found:
                return await getattr(found[0], CONTRACT)(send, arguments, found[1], found[2], None)
        return await send(*args, **kwargs)

    return wrapper


def install_wrapper() -> Handover | None:
    """None if this Open WebUI has no sender that is known."""
    router = ollama_router()
    for name in _SENDERS:
        send = getattr(router, name, None)
        if send and {"url", "payload", "stream"} <= inspect.signature(send).parameters.keys():
            # Kept on the router, where it survives this module and any wrapper that others put around ours.
            if not hasattr(router, CONTRACT):
                handover: Handover = ContextVar(CONTRACT, default=None)
                setattr(router, name, _wrap(send, handover))
                setattr(router, CONTRACT, handover)
            return getattr(router, CONTRACT)  # type: ignore[no-any-return]
    return None


def take_over(stop: Callable[[], None], leave: Callable[[], Awaitable[None]]) -> None:
    """Stops the background work of the version that ran before, since Open WebUI keeps its code alive.

    `leave` is called before each request that finds the filter switched off.
    """
    router = ollama_router()
    getattr(router, _STOP_ATTRIBUTE, lambda: None)()
    setattr(router, _STOP_ATTRIBUTE, stop)
    setattr(router, _LEAVE_ATTRIBUTE, leave)
