"""What the function and `gpu-scaler serve` say to each other. The two may be of different releases.

Within one version, only a field with a default may be added, or dropped if the other side never acts on it. That also
holds for the values that these carry.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpu_scaler.core.memory.model import RunnerOptions
from gpu_scaler.core.planner.forecast import RequestNeeds, ServerSummary
from gpu_scaler.core.queue.clients import Caller
from gpu_scaler.core.steps.commands import OrderResult
from gpu_scaler.ollama.client import PROTOCOL

OWN_PATH = "/gpu-scaler"
# A report holds up to this many snapshots and as many entries, over all its servers: about 30 MB.
MOST_DETAILS = 6000
HELLO, SETTINGS, ORDERS, REPORT, FORECAST, TURNS = (
    f"{OWN_PATH}/v{PROTOCOL}/{name}" for name in ("hello", "settings", "orders", "report", "forecast", "turns")
)
# The status of a turn that is refused, since the memory that it needs is set aside.
SET_ASIDE = 409
WHERE_THE_KEY_IS = (
    "Run 'gpu-scaler serve --key' on its machine, and put that into the key field of the Ollama connection"
)
# In a request for a model, this field holds an `Asker`. Ollama ignores it. In a reply it holds status lines, and in
# a streamed one it has lines of its own.
OWN_FIELD = "gpu_scaler"
# Beside that field: the lines that a user who hides status lines is shown too, and the headers for a direct client.
WARNINGS_FIELD, HEADERS_FIELD = "gpu_scaler_warnings", "gpu_scaler_headers"
OWN_LINE = f'{{"{OWN_FIELD}"'.encode()


@dataclass(frozen=True)
class Asker:
    # It owns the request's hold, by which the function knows its own requests in a forecast.
    id: str = ""
    conversation: str = ""
    is_chat: bool = False
    # The name of a `Role`.
    role: str = "CHAT"
    borrowed: Mapping[str, Any] | None = None
    is_routed: bool = False
    wants_status_lines: bool = False
    message_number: int = 0
    wants_warnings: bool = False
    caller: Caller | None = None
    # Open WebUI hands the function a whole answer without its headers.
    wants_headers: bool = False


@dataclass(frozen=True)
class TenantAddress:
    # The name of its class.
    kind: str
    url: str
    authorization: str = field(default="", repr=False)
    # Its address names the machine that `serve` is on, perhaps by a name that only a container knows.
    is_on_your_machine: bool = False


@dataclass(frozen=True)
class SharedSettings:
    # Those that are not at their defaults.
    valves: Mapping[str, Any] = field(default_factory=dict)
    cards: tuple[str, ...] = ()
    tenants: tuple[TenantAddress, ...] = ()


@dataclass(frozen=True)
class OrderAnswer:
    """To an `Order`."""

    # For people.
    answer: str
    result: OrderResult | None = None

    @property
    def as_a_result(self) -> OrderResult:
        return self.result or OrderResult(notes=(f"the other side is of another release, and says: {self.answer}",))


@dataclass(frozen=True)
class ReportWanted:
    """Its answer is a `Report`, with this much of the history."""

    seconds: float = 0
    # The most snapshots, and entries, that it may have.
    most: int = MOST_DETAILS
    # The address under which the one who asks knows the server. Its findings use that.
    known_as: str = ""


@dataclass(frozen=True)
class ForecastWanted:
    # Empty for the server as a whole.
    model: str = ""
    options: RunnerOptions = field(default_factory=dict)
    ceiling: int | None = None
    role: str = "CHAT"
    needs: RequestNeeds = field(default_factory=RequestNeeds)
    # Reading a card keeps it awake.
    reads: bool = True


@dataclass(frozen=True)
class ForecastGiven:
    summary: ServerSummary
    needs: RequestNeeds


@dataclass(frozen=True)
class TurnWanted:
    """Its answer has a line with a name each time that the job may start. The turn ends with the connection."""

    tenant: TenantAddress
    # For a chat with one of the tenant's models. Otherwise it is an image, and how that went is posted under that name.
    model: str = ""


@dataclass(frozen=True)
class JobEnded:
    has_worked: bool
