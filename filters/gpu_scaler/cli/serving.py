"""The commands' way to a `gpu-scaler serve` on this machine, which needs no key."""

from contextlib import suppress
from typing import TypeVar

import httpx
from pydantic_core import to_jsonable_python

from gpu_scaler.answers import parsed, wait_for_body
from gpu_scaler.core.orders import DONE, REFUSED, parse_order
from gpu_scaler.ollama.client import PROTOCOL, PROTOCOL_HEADER
from gpu_scaler.ollama.wire import ErrorReply
from gpu_scaler.page.report import Report
from gpu_scaler.serve.files import last_address
from gpu_scaler.service.deferring import ROOM_SECONDS
from gpu_scaler.service.protocol import ORDERS, REPORT, OrderAnswer, ReportWanted
from vram_estimator.units import InputError

ShapeT = TypeVar("ShapeT")
_FINDING_SECONDS = 2


class LocalServe:
    def __init__(self, url: str) -> None:
        self.url = url
        self._http = httpx.Client(base_url=url, headers={PROTOCOL_HEADER: PROTOCOL}, trust_env=False, verify=False)

    @staticmethod
    def find() -> "LocalServe | None":
        """None unless one is running."""
        with suppress(httpx.HTTPError, httpx.InvalidURL):
            if url := last_address():
                found = LocalServe(url)
                return (
                    found if PROTOCOL_HEADER in found._http.head("/metrics", timeout=_FINDING_SECONDS).headers else None
                )
        return None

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

    def send(self, words: str, machine: str | None = None, details: str = "") -> str:
        """As `Orders.send` does."""
        answer = self._ask(ORDERS, parse_order(f"gpu-scaler {words}{details}"), OrderAnswer).answer
        if not answer.startswith(DONE):
            raise InputError(answer.removeprefix(REFUSED))
        return answer.removeprefix(DONE)

    def report(self, seconds: float) -> Report:
        return self._ask(REPORT, ReportWanted(seconds), Report)
