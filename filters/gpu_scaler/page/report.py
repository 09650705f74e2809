"""What the status report tells. The text, the page and the JSON all print this."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpu_scaler.core.cards import Reading
from gpu_scaler.core.history import Entry, Rate, Snapshot
from gpu_scaler.core.ledger import Note
from vram_estimator.speed import Speeds


@dataclass(frozen=True)
class LoadedModel:
    name: str
    # None when the model's header cannot be read.
    layers: int | None
    total_layers: int | None
    context: int
    vram_bytes: int
    pinned: bool
    experts_in_ram: bool = False


@dataclass(frozen=True)
class ServerReport:
    url: str
    version: str = ""
    error: str = ""
    cards: Reading = ()
    models: Sequence[LoadedModel] = ()
    notes: Sequence[Note] = ()
    # The card's size as the admin gave it.
    vram_bytes: int = 0
    # None until a reply has been timed.
    speeds: Speeds | None = None
    # The history, oldest first.
    snapshots: Sequence[Snapshot] = ()
    entries: Sequence[Entry] = ()
    rates: Sequence[Rate] = ()


@dataclass(frozen=True)
class Problem:
    text: str
    remedy: str


@dataclass(frozen=True)
class Report:
    at: float
    # Where its history begins.
    since: float
    servers: Sequence[ServerReport]
    store: str
    valve_mistakes: Sequence[str] = ()
    # Valves that switch something off, and servers with no reading or of a version that was not measured.
    weaknesses: Sequence[Problem] = ()
    # (when, what)
    faults: Sequence[tuple[float, str]] = ()

    @property
    def problems(self) -> list[Problem]:
        return [
            *(Problem(text, "Correct it in the function's valves.") for text in self.valve_mistakes),
            *self.weaknesses,
        ]
