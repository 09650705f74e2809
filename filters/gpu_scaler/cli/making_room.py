"""gpu-scaler run, release and resume. A function can have no route of its own, so orders go as chat messages."""

import os
import signal
import subprocess
import sys
import threading
import uuid
from contextlib import suppress

from pydantic import BaseModel, Field

from gpu_scaler.answers import Several
from gpu_scaler.cli.login import KEY_VARIABLE, PASSWORD_VARIABLE, Login, admin_login
from gpu_scaler.cli.webui import WebUI
from gpu_scaler.core.orders import DONE, REFUSED
from gpu_scaler.faults import described
from gpu_scaler.page.text import printable
from vram_estimator.units import InputError

# The claim of `run` outlasts a restart of Open WebUI, and ends this long after `run` is killed.
_CLAIM_SECONDS, _RENEW_SECONDS = 60, 10
_CHECK_SECONDS, _ORDER_SECONDS = 5, 90
_NOT_FOUND, _NOT_EXECUTABLE, _KILLED_BY = 127, 126, 128


class _Model(BaseModel):
    id: str
    owned_by: str | None = None


class _Models(BaseModel):
    data: Several[_Model]


class _Message(BaseModel):
    content: str


class _Choice(BaseModel):
    message: _Message


class _Completion(BaseModel):
    choices: Several[_Choice] = Field(min_length=1)


class Orders:
    def __init__(self, url: str, login: Login | str) -> None:
        self._quick, self._patient = WebUI(url, login, _CHECK_SECONDS), WebUI(url, login, _ORDER_SECONDS)

    def _any_model(self, needs: str) -> str:
        """Raises if the order would reach that model instead of the filter, whose code has to hold `needs`."""
        row = self._quick.installed()
        if not (row and row["is_active"] and row["is_global"] and needs in row["content"]):
            raise InputError(f"GPU Scaler is off, not global or too old; run: gpu-scaler install {self._quick.name}")
        models = self._patient.get("/api/models", _Models).data
        if not (model := next((model.id for model in models if model.owned_by == "ollama"), None)):
            raise InputError(f"Open WebUI at {self._quick.name} has no model from Ollama")
        return model

    def ask(self, words: str, starts: tuple[str, ...], needs: str) -> str:
        """The filter's answer, which holds one of `starts`."""
        body = {"model": self._any_model(needs), "messages": [{"role": "user", "content": f"gpu-scaler {words}"}]}
        try:
            return self._patient.call("POST", "/api/chat/completions", body, _Completion).choices[0].message.content
        except InputError as error:
            # From its hooks alone, the filter can answer only with an error.
            if not any(start in str(error) for start in starts):
                raise
            return str(error)

    def send(self, words: str) -> str:
        answer = self.ask(words, (DONE, REFUSED), needs="def parse_order")
        if DONE not in answer:
            raise InputError(answer.partition(REFUSED)[2] or "the filter did not take the order; see Open WebUI's log")
        return answer.partition(DONE)[2]


def size_flag(size_bytes: int | None) -> str:
    return "" if size_bytes is None else f" --vram {size_bytes}B"


def _warn(error: Exception) -> None:
    cause = described(str(error) if isinstance(error, InputError) else error)
    print(f"gpu-scaler: no GPU memory was set aside: {printable(cause)}", file=sys.stderr)


def _keep_claiming(orders: Orders, words: str, has_ended: threading.Event) -> None:
    while not has_ended.wait(_RENEW_SECONDS):
        with suppress(Exception):
            orders.send(words)


def _exit_status(command: list[str]) -> int:
    without_secrets = {name: os.environ[name] for name in os.environ.keys() - {KEY_VARIABLE, PASSWORD_VARIABLE}}
    try:
        program = subprocess.Popen(command, close_fds=False, env=without_secrets)
    except OSError as error:
        print(f"Error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: program.send_signal(number))
    status = program.wait()
    return status if status >= 0 else _KILLED_BY - status


def run_with_room(url: str, size_bytes: int | None, command: list[str]) -> int:
    """The program runs whatever becomes of the claim."""
    try:
        orders = Orders(url, admin_login(may_ask=False))
    except Exception as error:
        _warn(error)
        return _exit_status(command)
    owner, has_ended = f"--owner {uuid.uuid4().hex[:12]}", threading.Event()
    words = f"release {owner} --for {_CLAIM_SECONDS}s{size_flag(size_bytes)}"
    renewing = threading.Thread(target=_keep_claiming, args=(orders, words, has_ended), daemon=True)
    try:
        orders.send(words)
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
