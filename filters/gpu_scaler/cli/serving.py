"""The commands' way to each `gpu-scaler serve` that this user runs, which needs no key."""

from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import httpx
from pydantic_core import to_jsonable_python

from gpu_scaler.answers import parsed, wait_for_body
from gpu_scaler.core.steps.commands import Order, OrderResult, joined, parse_order
from gpu_scaler.ollama.client import METRICS_PATH, PROTOCOL, PROTOCOL_HEADER
from gpu_scaler.ollama.wire import ErrorReply
from gpu_scaler.page.report import Report
from gpu_scaler.serve.buttons import PRESS_PATH, Press, Pressed
from gpu_scaler.serve.files import addresses
from gpu_scaler.service.deferring import ROOM_SECONDS
from gpu_scaler.service.protocol import ORDERS, REPORT, OrderAnswer, ReportWanted
from vram_estimator.units import InputError

ShapeT = TypeVar("ShapeT")
# Windows takes 2 s to refuse a connection, and a `serve` that runs takes one at once.
_FINDING = httpx.Timeout(2, connect=0.5)


class _Serve:
    def __init__(self, url: str) -> None:
        self.url = url
        self._http = httpx.Client(base_url=url, headers={PROTOCOL_HEADER: PROTOCOL}, trust_env=False, verify=False)

    def is_running(self) -> bool:
        with suppress(httpx.HTTPError, httpx.InvalidURL):
            return PROTOCOL_HEADER in self._http.head(METRICS_PATH, timeout=_FINDING).headers
        return False

    def _ask(self, path: str, message: object, shape: type[ShapeT]) -> ShapeT:
        try:
            with self._http.stream("POST", path, json=to_jsonable_python(message), timeout=ROOM_SECONDS) as response:
                body = wait_for_body(response)
        except httpx.HTTPError as error:
            raise InputError(f"gpu-scaler serve at {self.url} does not answer ({type(error).__name__})") from None
        if response.status_code == httpx.codes.NOT_FOUND:
            raise InputError(f"gpu-scaler serve at {self.url} is of another release. Restart it")
        if not response.is_success:
            raise InputError(f"gpu-scaler serve at {self.url} refused: {parsed(body, ErrorReply).error}")
        return parsed(body, shape)

    def obey(self, order: Order) -> OrderResult:
        return self._ask(ORDERS, order, OrderAnswer).as_a_result

    def press(self, press: Press) -> str:
        return self._ask(PRESS_PATH, press, Pressed).answer

    def report(self, seconds: float) -> Report:
        return self._ask(REPORT, ReportWanted(seconds), Report)


class LocalServe:
    """There is one for each Ollama. They share this machine's cards, so an order goes to all."""

    def __init__(self, serves: list[_Serve]) -> None:
        self._serves, self.url = serves, serves[0].url

    @staticmethod
    def find() -> "LocalServe | None":
        """None unless one is running."""
        running = [serve for serve in map(_Serve, addresses()) if serve.is_running()]
        return LocalServe(running) if running else None

    def send(self, words: str, machine: str | None = None, details: str = "") -> OrderResult:
        """As `Orders.send` does."""
        order = parse_order(f"gpu-scaler {words}{details}")
        if (result := joined([serve.obey(order) for serve in self._serves])).refusal:
            raise InputError(result.refusal)
        return result

    def press(self, press: Press) -> list[str]:
        """The answers. A model may be on just one of them, so it raises only if all refuse."""
        answers, refusals = [], []
        for serve in self._serves:
            try:
                answers.append(serve.press(press))
            except InputError as error:
                refusals.append(error)
        if not answers:
            raise refusals[0]
        return list(dict.fromkeys(answers))

    def report(self, seconds: float) -> Report:
        reports = [serve.report(seconds) for serve in self._serves]
        return replace(
            reports[0],
            servers=[server for report in reports for server in report.servers],
            valve_mistakes=[mistake for report in reports for mistake in report.valve_mistakes],
            weaknesses=[problem for report in reports for problem in report.weaknesses],
            faults=[fault for report in reports for fault in report.faults],
        )
