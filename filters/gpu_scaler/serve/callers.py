"""Who is asking, by what a client sends anyway."""

from aiohttp import web

from gpu_scaler.core.queue.clients import Caller, name_for
from gpu_scaler.core.settings.priorities import PRIORITY_HEADER, parse_priority
from gpu_scaler.core.settings.valves import AdminValves

# An Open WebUI with no function can be told to send the last.
_SIGNS = ("User-Agent", "Authorization", "X-Api-Key", "X-Forwarded-For", "X-OpenWebUI-User-Id")


def client_name(request: web.BaseRequest) -> str:
    return name_for(request.remote, *(request.headers.get(name) for name in _SIGNS))


def caller_for(request: web.BaseRequest, model: str, valves: AdminValves, by_the_function: Caller | None) -> Caller:
    """Raises InputError for a bad header."""
    caller, text = by_the_function or Caller(client_name(request)), request.headers.get(PRIORITY_HEADER)
    labels = [] if by_the_function else [request.remote or "", request.headers.get("User-Agent", "")]
    return caller.stated(parse_priority(text) if text else None).under(valves.typed.priorities, model, labels)
