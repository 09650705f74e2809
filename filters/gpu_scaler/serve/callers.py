"""Who is asking, by what a client sends anyway."""

import re
from dataclasses import replace

from aiohttp import web

from gpu_scaler.core.queue.clients import Caller, name_for
from gpu_scaler.core.settings.priorities import PRIORITY_HEADER, parse_priority
from gpu_scaler.serve.station import THE_FUNCTION, Station

# An Open WebUI with no function can be told to send the last.
_SIGNS = ("User-Agent", "Authorization", "X-Api-Key", "X-Forwarded-For", "X-OpenWebUI-User-Id")
_LONGEST_LABEL = 40


def client_name(request: web.BaseRequest) -> str:
    return name_for(request.remote, *map(request.headers.get, _SIGNS))


def _label_of(request: web.BaseRequest) -> str:
    """The program that its user agent begins with, or else its address."""
    program = re.split(r"[/\s]", request.headers.get("User-Agent", "").strip(), maxsplit=1)[0]
    return "".join(filter(str.isprintable, program))[:_LONGEST_LABEL].lower() or request.remote or "a client"


def caller_for(request: web.BaseRequest, model: str, station: Station, by_the_function: Caller | None) -> Caller:
    """A choice on the page goes before the header, and that before the settings. Raises InputError for a bad header."""
    if by_the_function:
        station.has_the_function_asked = True
        caller, labels = replace(by_the_function, label=THE_FUNCTION), []
    else:
        station.note_client(label := _label_of(request))
        caller = Caller(client_name(request), label=label).stated(station.choices.priorities.get(label))
        labels = [request.remote or "", request.headers.get("User-Agent", "")]
    text = request.headers.get(PRIORITY_HEADER)
    return caller.stated(parse_priority(text) if text else None).under(station.valves.typed.priorities, model, labels)
