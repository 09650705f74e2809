"""What the status report tells. The text, the page and the JSON all print this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpu_scaler.core.memory.cards import Reading
from gpu_scaler.core.state.history import Entry, Rate, Snapshot, Waits
from gpu_scaler.core.state.ledger import Note, Weighing
from vram_estimator.speed import Speeds

# Holders of memory that have no name of their own.
GENERATOR, UNNAMED = "the image generator", "other programs"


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
class Promise:
    """Memory that is set aside just now."""

    text: str
    # None for one that lasts as long as its program.
    until: float | None = None


@dataclass(frozen=True)
class Waiting:
    """The requests that stand in line for one model."""

    model: str
    requests: int
    of_people: int
    # The longest wait so far.
    seconds: float


@dataclass
class Spell:
    """A stretch of time in which a model was slow, and the most that anything else held meanwhile."""

    model: str
    start: float
    end: float
    least_percent: int = 100
    holder: str = ""
    held_mib: int = 0
    set_aside_for: str = ""
    has_spilled: bool = False
    goes_on: bool = False


@dataclass
class Tally:
    """Entries that are too old to be listed."""

    at: float
    kind: str
    times: int
    is_a_loss: bool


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
    waits: Sequence[Waits] = ()
    earlier: Sequence[Tally] = ()
    spells: Sequence[Spell] = ()
    promises: Sequence[Promise] = ()
    waiting: Sequence[Waiting] = ()
    # Where its cards are read, in words.
    sensor: str = ""
    # By model, the latest last.
    weighings: Mapping[str, Weighing] = field(default_factory=dict)
    # In a report that `serve` has made: its Ollama, by the address that it has there.
    behind: str = ""

    @property
    def events(self) -> list[Tally | Entry]:
        return [*self.earlier, *self.entries]


@dataclass(frozen=True)
class Problem:
    """A finding. The page, the text and `doctor` all list these."""

    text: str
    remedy: str
    # Something is broken or mistyped, and not just less than it could be.
    is_serious: bool = False


@dataclass(frozen=True)
class Report:
    at: float
    # Where its history begins.
    since: float
    servers: Sequence[ServerReport]
    store: str
    valve_mistakes: Sequence[str] = ()
    # All other findings.
    weaknesses: Sequence[Problem] = ()
    # (when, what)
    faults: Sequence[tuple[float, str]] = ()
    # Where the valves are set.
    settings: str = "the function's valves"

    @property
    def problems(self) -> list[Problem]:
        """The serious ones first. The function and a `serve` may have found the same."""
        mistakes = [Problem(text, f"Correct it in {self.settings}.", True) for text in self.valve_mistakes]
        by_text = {problem.text: problem for problem in (*mistakes, *self.weaknesses)}
        return sorted(by_text.values(), key=lambda problem: not problem.is_serious)
