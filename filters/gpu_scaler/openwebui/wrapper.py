"""The wrappers around the functions through which Open WebUI reaches Ollama and other tenants, and a route for orders.

They are installed once and outlive updates of the filter, so they hold no Filter and do as little as they can.
The contracts, whose versions are in their names:

    await getattr(filter, CONTRACT)(send, arguments, valves, attached, turn)
    await getattr(filter, AROUND_CONTRACT)(name, function, arguments, valves, turn)
    await getattr(filter, ORDER_CONTRACT)(words, valves, request, admin)

`send(**arguments)` or `function(**arguments)` is the original call, and `name` is that function's. `turn` is what
`inlet` left for this task, if anything. Without it, `valves` are the saved ones and `attached` the base models that
the filter is for (None for all).
"""

import asyncio
import functools
import inspect
import math
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from gpu_scaler.core.steps.commands import ORDER_PATH
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.routes import ROUTES
from gpu_scaler.openwebui.host import (
    active_filter,
    add_admin_route,
    http_error,
    is_on_the_main_loop,
    modules_that_hold,
    ollama_router,
)

CONTRACT = "gpu_scaler_send_v1"
_STOP_ATTRIBUTE = "gpu_scaler_stop"
_LEAVE_ATTRIBUTE = "gpu_scaler_leave"
AROUND_CONTRACT = "gpu_scaler_around_v1"
EMBEDDER = "agenerate_ollama_batch_embeddings"
IMAGE_FUNCTIONS = ("image_generations", "image_edits")
OPENAI_CHAT_FUNCTION = "generate_openai_chat_completion"
_WRAPPED = {EMBEDDER, *IMAGE_FUNCTIONS, OPENAI_CHAT_FUNCTION}
ORDER_CONTRACT = "gpu_scaler_order_v1"
_PATHS_ATTRIBUTE = "gpu_scaler_paths"
_SENDERS = ("send_request", "send_post_request")

# (the Filter whose inlet ran in this task, its turn)
Handover = ContextVar[tuple[Any, Any] | None]
HostFunction = Callable[..., Awaitable[Any]]


async def _filter_in_charge(handover: Handover) -> tuple[Any, Any, Any, Any] | None:
    """(the Filter, its saved valves, the models that it is attached to, the turn)"""
    # An inlet that has just run proves that the filter is active, which saves reading the database.
    if handed := handover.get():
        return handed[0], None, None, handed[1]
    with failing_open("cannot look up the filter"):
        if found := await active_filter(CONTRACT):
            return *found, None
        if leave := getattr(ollama_router(), _LEAVE_ATTRIBUTE, None):
            await leave()
    return None


def _wrap_sender(send: HostFunction, handover: Handover) -> HostFunction:
    names = list(inspect.signature(send).parameters)

    @functools.wraps(send)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        is_ours = str(arguments.get("url")).endswith(getattr(ollama_router(), _PATHS_ATTRIBUTE))
        if is_ours and (found := await _filter_in_charge(handover)):
            return await getattr(found[0], CONTRACT)(send, arguments, *found[1:])
        return await send(*args, **kwargs)

    return wrapper


class _SharedLookUp:
    """An upload asks for all its chunks at once, and each look-up reads the whole function from the database."""

    def __init__(self, handover: Handover) -> None:
        self._handover, self._lock = handover, asyncio.Lock()
        self._found: tuple[Any, Any, Any, Any] | None = None
        self._found_at = -math.inf

    async def filter_in_charge(self) -> tuple[Any, Any, Any, Any] | None:
        if self._handover.get():
            return await _filter_in_charge(self._handover)
        asked_at = time.monotonic()
        async with self._lock:
            if self._found_at < asked_at:
                self._found, self._found_at = await _filter_in_charge(self._handover), time.monotonic()
            return self._found


def _wrap_other(name: str, function: HostFunction, handover: Handover) -> HostFunction:
    names, look_up = list(inspect.signature(function).parameters), _SharedLookUp(handover)

    @functools.wraps(function)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        found = await look_up.filter_in_charge() if is_on_the_main_loop() else None
        if found:
            arguments = dict(zip(names, args, strict=False)) | kwargs
            return await getattr(found[0], AROUND_CONTRACT)(name, function, arguments, found[1], found[3])
        return await function(*args, **kwargs)

    return wrapper


def _install_on_sender(router: ModuleType, name: str) -> None:
    # Kept on the router, where it survives this module and any wrapper that others put around ours.
    handover: Handover = ContextVar(CONTRACT, default=None)
    setattr(router, name, _wrap_sender(getattr(router, name), handover))
    setattr(router, CONTRACT, handover)


def _install_on_others(router: ModuleType) -> None:
    wrapped: frozenset[str] = getattr(router, AROUND_CONTRACT, frozenset())
    for name in _WRAPPED - wrapped:
        holders = modules_that_hold(name)
        if holders and inspect.iscoroutinefunction(function := getattr(holders[0], name)):
            wrapper = _wrap_other(name, function, getattr(router, CONTRACT))
            for module in holders:
                setattr(module, name, wrapper)
    setattr(router, AROUND_CONTRACT, wrapped | _WRAPPED)


def install_wrappers() -> Handover | None:
    """None if this Open WebUI has no sender that is known."""
    router = ollama_router()
    for name in _SENDERS:
        send = getattr(router, name, None)
        if send and {"url", "payload", "stream"} <= inspect.signature(send).parameters.keys():
            setattr(router, _PATHS_ATTRIBUTE, tuple(route.path for route in ROUTES))
            if not hasattr(router, CONTRACT):
                _install_on_sender(router, name)
            _install_on_others(router)
            return getattr(router, CONTRACT)  # type: ignore[no-any-return]
    return None


def install_order_route() -> None:
    """A chat needs a model, and listing those waits for every server that sleeps."""

    async def answer(body: dict[str, Any], request: Any, admin: Any) -> dict[str, str]:
        if not (found := await active_filter(ORDER_CONTRACT)):
            raise http_error(404, "GPU Scaler is switched off")
        return {"answer": await getattr(found[0], ORDER_CONTRACT)(str(body.get("words")), found[1], request, admin)}

    if not hasattr(router := ollama_router(), ORDER_CONTRACT):
        add_admin_route(ORDER_PATH, answer)
        setattr(router, ORDER_CONTRACT, True)


def take_over(stop: Callable[[], None], leave: Callable[[], Awaitable[None]]) -> None:
    """Stops the background work of the version that ran before, since Open WebUI keeps its code alive.

    `leave` is called before each request that finds the filter switched off.
    """
    router = ollama_router()
    getattr(router, _STOP_ATTRIBUTE, lambda: None)()
    setattr(router, _STOP_ATTRIBUTE, stop)
    setattr(router, _LEAVE_ATTRIBUTE, leave)
