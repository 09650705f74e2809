"""gpu-scaler serve: listening, dealing requests out, and stopping."""

import asyncio
import errno
import gc
import logging
import secrets
import signal
import socket
import sys
import time
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web

from gpu_scaler.addresses import is_this_machine
from gpu_scaler.core.settings.names import server_key
from gpu_scaler.faults import failing_open, log
from gpu_scaler.ollama.client import PROTOCOL, PROTOCOL_HEADER
from gpu_scaler.ollama.routes import COUNT_TOKENS, ROUTES
from gpu_scaler.ollama.wire import as_listed
from gpu_scaler.serve.access import is_loopback
from gpu_scaler.serve.control import Control, Handler
from gpu_scaler.serve.files import keep_failure, leave_address, log_file, own_key, take_address_back
from gpu_scaler.serve.games import GameWatch
from gpu_scaler.serve.placing import answer_for_a_model
from gpu_scaler.serve.settings import ServeSettings, SettingsSource
from gpu_scaler.serve.station import Station
from gpu_scaler.serve.upstream import VIA, Upstream, error_response
from gpu_scaler.service.protocol import OWN_PATH
from gpu_scaler.service.queue import Queue
from vram_estimator.units import MIB, InputError

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

# How long running replies may go on once it has been told to stop.
PARTING_SECONDS = 600
_LAST_CALL_SECONDS = 10
_MOST_KNOCKING = 1024
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_EVERYWHERE = ("0.0.0.0", "::")
_ROUTES = {route.path: route for route in (*ROUTES, COUNT_TOKENS)}
_OWN_UPSTREAM = "is gpu-scaler serve, and not Ollama. Give Ollama's own address with --ollama"
_MEND_THE_FOLDER = "Free some space on that disk or mend the folder's permissions, and restart gpu-scaler serve."
_MOST_HEADER_BYTES = 1 << 16


class _Running:
    """The requests under way. aiohttp's own way to stop reads no more of them, and so would stall an upload."""

    def __init__(self) -> None:
        self._count, self._is_parting = 0, False

    @web.middleware
    async def counted(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._count += 1
        try:
            response = await handler(request)
        finally:
            self._count -= 1
        if self._is_parting:
            response.force_close()
        return response

    async def let_end(self, queue: Queue) -> None:
        """Requests that wait are served too, or are told that they will not be."""
        self._is_parting, deadline = True, time.monotonic() + PARTING_SECONDS
        while self._count and time.monotonic() < deadline:
            queue.turn_away(only_for_a_game=time.monotonic() < deadline - _LAST_CALL_SECONDS)
            await asyncio.sleep(0.05)


async def _stand_in_listing(station: Station) -> dict[str, Any] | None:
    """The function does not know the moments at which Ollama must not be asked."""
    with failing_open("cannot tell whether Ollama may be asked for its models"):
        rows = await (server := station.server()).machine.stand_in_listing(server, "", is_awaited=True)
        return None if rows is None else {"models": [as_listed(row) for row in rows]}
    return None


def _application(station: Station, upstream: Upstream, control: Control, running: _Running) -> web.Application:
    async def for_ollama(request: web.Request) -> web.StreamResponse:
        if any(VIA in via for via in request.headers.getall("Via", ())):
            return error_response(request.path, 508, f"{server_key(upstream.url)} {_OWN_UPSTREAM}")
        if request.method == "POST" and (route := _ROUTES.get(request.path)):
            return await answer_for_a_model(request, route, station, upstream)
        is_the_functions_listing = request.path == "/api/ps" and PROTOCOL_HEADER in request.headers
        if (
            is_the_functions_listing
            and (listing := await _stand_in_listing(station))
            and await upstream.accepts(request)
        ):
            return web.json_response(listing)
        return await upstream.pass_on(request)

    async def sign(request: web.Request, response: web.StreamResponse) -> None:
        """To any other client it looks as Ollama does."""
        if "aiohttp" in response.headers.get("Server", ""):
            del response.headers["Server"]
        if PROTOCOL_HEADER in request.headers:
            response.headers[PROTOCOL_HEADER] = PROTOCOL

    application = web.Application(middlewares=[running.counted])
    application.add_routes([*control.routes(), web.route("*", "/{path:(?s:.*)}", for_ollama)])
    application.on_response_prepare.append(sign)
    return application


def hosts_of(settings: ServeSettings) -> list[str]:
    """The commands on this machine reach it on loopback, whatever else it listens on."""
    host = settings.host
    return [host] if host in ("0.0.0.0", "127.0.0.1", "localhost") else ["127.0.0.1", host]


def refuse_to_be_own_upstream(settings: ServeSettings) -> None:
    """By the addresses alone. One that leads back here in a roundabout way is found out once it answers."""
    ollama = urlsplit(key := server_key(settings.ollama_url))
    is_listened_on = is_loopback(ollama.hostname) or ollama.hostname == settings.host
    if ollama.port == settings.port and (is_listened_on or (settings.host in _EVERYWHERE and is_this_machine(key))):
        raise InputError(f"{key} would be gpu-scaler serve itself. Give Ollama's own address with --ollama")


async def _listen(runner: web.AppRunner, settings: ServeSettings) -> None:
    for host in hosts_of(settings):
        try:
            await web.TCPSite(runner, host, settings.port, backlog=_MOST_KNOCKING).start()
        except OSError as error:
            cause = "no such host" if isinstance(error, socket.gaierror) else str(error.strerror).rpartition(": ")[2]
            cause = "address already in use" if error.errno == errno.EADDRINUSE else cause
            raise InputError(
                f"cannot listen on {host}:{settings.port}: {cause}. Choose another with --listen"
            ) from None


async def _until_stopped(is_stopping: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()

    def stop(number: int, _: object) -> None:
        # A second signal ends it at once.
        signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(is_stopping.set)

    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), stop)
    await is_stopping.wait()


def _key() -> str:
    with failing_open("cannot keep its key, so only programs on this machine are let in", remedy=_MEND_THE_FOLDER):
        return own_key()
    return secrets.token_urlsafe(32)


async def _serve(settings: ServeSettings, source: SettingsSource) -> None:
    station, key, running = Station(settings), _key(), _Running()
    upstream, control = Upstream(settings.ollama_url, key, 2 * station.intake.requests), Control(station, key)
    runner = web.AppRunner(
        _application(station, upstream, control, running),
        access_log=None,
        handler_cancellation=True,
        auto_decompress=False,
        shutdown_timeout=1,
        max_line_size=_MOST_HEADER_BYTES,
        max_field_size=_MOST_HEADER_BYTES,
    )
    await runner.setup()
    await station.open()
    tasks = [asyncio.create_task(station.follow(source))]
    try:
        await _listen(runner, settings)
        if await station.server().client.is_serve():
            raise InputError(f"{server_key(settings.ollama_url)} {_OWN_UPSTREAM}")
        await station.start()
        station.runtime.games = watch = GameWatch(station)
        tasks.append(asyncio.create_task(watch.run()))
        await watch.first_scan()
        url = f"http://127.0.0.1:{settings.port}"
        with failing_open("cannot leave its address, so the commands may not find it", remedy=_MEND_THE_FOLDER):
            leave_address(settings.port)
        keep_failure("serve", "")
        log.info("GPU Scaler stands in for Ollama (%s) at %s", server_key(settings.ollama_url), url)
        log.info("Its status page is %s%s", url, OWN_PATH)
        try:
            await _until_stopped(control.is_stopping)
        finally:
            # Once the port is free, the address may be a successor's.
            take_address_back(settings.port)
        log.info("GPU Scaler stops once the running replies have ended")
        for site in runner.sites:
            await site.stop()
        await running.let_end(station.server().machine.queue)
    finally:
        await runner.cleanup()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await station.stop()
        await upstream.session.close()


def _log_handler() -> logging.Handler:
    has_no_console = Path(sys.executable).stem.lower() == "pythonw"
    with suppress(OSError):
        if has_no_console:
            return RotatingFileHandler(log_file(), "a", MIB, 1, "utf-8")
    return logging.StreamHandler()


def serve(source: SettingsSource) -> None:
    refuse_to_be_own_upstream(settings := source.read())
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X", handlers=[_log_handler()])
    log.setLevel(logging.INFO)
    # Its errors quote what a client has sent.
    logging.getLogger("aiohttp.server").addFilter(lambda record: "BadHttp" not in repr(record.exc_info))
    # Each collection would go through all that was imported, and through every request that waits.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_serve(settings, source))
