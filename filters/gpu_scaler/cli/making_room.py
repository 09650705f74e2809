"""gpu-scaler run, release and resume. Orders go to a route that the function adds, or to a `serve`."""

import re
import socket
import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel

from gpu_scaler.addresses import is_this_machine
from gpu_scaler.answers import AnswerError, parsed
from gpu_scaler.cli.launching import run_to_its_end
from gpu_scaler.cli.login import Login, admin_login
from gpu_scaler.cli.serving import LocalServe
from gpu_scaler.cli.webui import RefusedError, WebUI, usual_address
from gpu_scaler.core.memory.cards import SensorError
from gpu_scaler.core.settings.names import server_key
from gpu_scaler.core.state.ledger import WHOLE_CARD_BYTES
from gpu_scaler.core.steps.commands import HERE, ORDER_PATH, OrderResult, card_sign
from gpu_scaler.faults import described
from gpu_scaler.page.text import printable
from gpu_scaler.sensors.local import LocalSensor
from gpu_scaler.serve.files import keep_failure
from gpu_scaler.service.protocol import OrderAnswer
from vram_estimator.units import InputError

ShapeT = TypeVar("ShapeT")
# The claim of `run` outlasts a restart of Open WebUI, and ends this long after `run` is killed.
_CLAIM_SECONDS, _RENEW_SECONDS = 60, 10
_CHECK_SECONDS, _ORDER_SECONDS = 5, 90
_MOST_WORKERS_TRIED = 3
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


class _Answer(BaseModel):
    answer: str


class Orders:
    def __init__(self, url: str, login: Login | str) -> None:
        self.url = url
        self._quick, self._patient = WebUI(url, login, _CHECK_SECONDS), WebUI(url, login, _ORDER_SECONDS)

    def ask(self, words: str, binds_models: bool = False) -> str:
        """A worker has the route once it has loaded the function, which it does to describe the valves."""
        if (row := self._quick.installed()) and row["is_active"] and (row["is_global"] or not binds_models):
            for _ in range(_MOST_WORKERS_TRIED):
                try:
                    return self._patient.call("POST", ORDER_PATH, {"words": f"gpu-scaler {words}"}, _Answer).answer
                except RefusedError as error:
                    if error.status not in (404, 405):
                        raise
                self._patient.get(f"/api/v1/functions/id/{row['id']}/valves/spec", object)
        raise InputError(f"GPU Scaler is off, not Global or too old; run: gpu-scaler install {self._quick.name}")

    def status(self, shape: type[ShapeT], flags: str = "") -> ShapeT:
        try:
            return parsed(self.ask(f"status{flags} --json"), shape)
        except AnswerError as error:
            raise InputError(f"the filter's answer {error}") from None

    def send(self, words: str, machine: str | None = None, details: str = "") -> OrderResult:
        """Raises InputError if nothing was done."""
        words += (f" --on {machine}" if machine else "") + details
        try:
            result = parsed(self.ask(f"{words} --json", binds_models=True), OrderAnswer).as_a_result
        except AnswerError:
            result = OrderAnswer(self.ask(words, binds_models=True)).as_a_result
        if result.refusal:
            raise InputError(result.refusal)
        return result


def size_flag(size_bytes: int | None) -> str:
    return "" if size_bytes in (None, WHOLE_CARD_BYTES) else f" --vram {size_bytes}B"


def _tell(text: str, lead: str = "gpu-scaler") -> None:
    """Steam shows nothing of this, so `gpu-scaler status` does."""
    print(f"{lead}: {printable(text)}", file=sys.stderr)
    keep_failure("run", printable(text))


def _warn(error: Exception) -> None:
    _tell(f"no GPU memory was set aside: {described(str(error) if isinstance(error, InputError) else error)}")


def _signs_of_this_machine(url: str) -> str:
    """By which the filter can tell which Ollama is on it."""
    signs, address = [socket.gethostname().lower()[:64]], urlsplit(server_key(url))
    if is_this_machine(server_key(url)):
        signs.append(HERE)
    # This picks the address that leads to Open WebUI, and sends nothing.
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address.hostname, address.port))
        signs.append(probe.getsockname()[0])
    with suppress(SensorError), closing(LocalSensor()) as sensor:
        signs += [card_sign(card.id) for card in sensor.read()[:16]]
    return ",".join(re.sub(r"[^\w.:-]", "", sign) for sign in signs if sign)


def _keep_claiming(claim: Callable[[], object], has_ended: threading.Event) -> None:
    while not has_ended.wait(_RENEW_SECONDS):
        with suppress(Exception):
            claim()


def _exit_status(command: list[str]) -> int:
    try:
        return run_to_its_end(command)
    except OSError as error:
        _tell(f"cannot run {command[0]}: {error.strerror}", "Error")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE


def orders_for(url: str | None, machine: str | None, may_ask: bool = True) -> Orders | LocalServe:
    """Open WebUI if it or another machine is named, and otherwise a `serve` on this machine, if one is running."""
    serve = None if url or machine else LocalServe.find()
    return serve or Orders(url or usual_address(), admin_login(may_ask))


def run_with_room(url: str | None, size_bytes: int | None, machine: str | None, command: list[str]) -> int:
    """The program runs whatever becomes of the claim."""
    keep_failure("run", "")
    try:
        orders = orders_for(url, machine, may_ask=False)
        details = f" --from {_signs_of_this_machine(orders.url)}" if isinstance(orders, Orders) else ""
    except Exception as error:
        _warn(error)
        return _exit_status(command)
    owner, has_ended = f"--owner {uuid.uuid4().hex[:12]}", threading.Event()
    words = f"release {owner} --for {_CLAIM_SECONDS}s{size_flag(size_bytes)}"
    renew = partial(orders.send, words, machine, f"{details} --running yes")
    renewing = threading.Thread(target=_keep_claiming, args=(renew, has_ended), daemon=True)
    try:
        if (result := orders.send(words, machine, details)).notes:
            _tell(result.details)
    except Exception as error:
        _warn(error)
    renewing.start()
    try:
        return _exit_status(command)
    finally:
        has_ended.set()
        renewing.join(_CHECK_SECONDS)
        with suppress(Exception):
            orders.send(f"resume {owner}")
