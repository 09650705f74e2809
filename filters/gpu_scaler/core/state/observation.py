"""What goes into a step from outside: a request, and one look at a machine. Neither holds chat text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from gpu_scaler.core.memory.cards import Card, Reading
from gpu_scaler.core.memory.model import DRIVER_CONTEXT_BYTES, Description, Model, Resident, RunnerOptions
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.ledger import Lesson


class Role(Enum):
    CHAT = auto()
    # A background task that goes before its chat, and has been given the chat's options.
    LEADING_TASK = auto()
    # One that follows its chat on the same model.
    TRAILING_TASK = auto()
    # One that belongs to no chat on this model.
    LONE_TASK = auto()
    EMBEDDING = auto()


class Leeway(Enum):
    """What context a request may get in place of the one that it asks for."""

    NONE = auto()
    LONGER = auto()
    # A shorter one too, since its reply can go on under another.
    ANY = auto()


@dataclass(frozen=True, kw_only=True)
class Request:
    # It owns the request's hold.
    id: str
    server: str
    # Empty for what concerns no one model.
    model: str = ""
    # As they were when the request came.
    valves: AdminValves
    conversation: str = ""
    options: RunnerOptions = field(default_factory=dict)
    # The user's num_gpu.
    ceiling: int | None = None
    role: Role = Role.CHAT
    lesson: Lesson | None = None
    # The context that the conversation needs; 0 when the filter does not choose its context.
    rung: int = 0
    leeway: Leeway = Leeway.NONE
    # Roughly, and with the reply so far.
    prompt_tokens: int = 0
    # What it has been found to need, since a shorter context did not hold it. 0 until then.
    needed_context: int = 0
    pictures: int = 0
    has_tools: bool = False
    # An attempt has crashed. A lost connection does not count.
    has_failed: bool = False
    asks_for_a_keep_alive: bool = False
    # The watcher is bringing the model back, and nobody is waiting for it.
    is_a_return: bool = False
    # It waits for a game to end, unless its model is whole beside that.
    is_a_batch: bool = False
    # How long it has been put off, in line, for an image or a starting program. None if it stands in no line.
    put_off_seconds: float | None = None

    def options_under(self, description: Description) -> RunnerOptions:
        """The user's, over the Modelfile's."""
        return description.options | self.options

    def ceiling_under(self, description: Description) -> int | None:
        """The user's num_gpu, or else the Modelfile's."""
        return description.ceiling if self.ceiling is None else self.ceiling


@dataclass(frozen=True, kw_only=True)
class Occupant:
    """Something on the cards that can be asked to leave: one of a tenant's models, or a tenant that has none."""

    # The tenant's address. Ollama is a tenant too.
    tenant: str
    model: str = ""
    # What people call it.
    label: str
    # At least and at most, or 0 if unknown. /api/ps leaves out the driver's context, and can be 50% too high.
    least_bytes: int = 0
    most_bytes: int = 0
    # Per card, if that was measured.
    held_bytes: tuple[int, ...] = ()
    is_busy: bool = False
    # How long a person's reply will keep it busy, where the line knows of one.
    persons_seconds: float = 0
    is_pinned: bool = False
    used_at: float = 0
    # Its line of /api/ps, if it is one of Ollama's models.
    row: Resident | None = None
    # For any other: something that changes with each job.
    mark: str = ""

    @property
    def key(self) -> str:
        return f"{self.tenant} {self.model}"

    def may_be_on(self, card: int) -> bool:
        return card >= len(self.held_bytes) or self.held_bytes[card] > 0


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What the tenants other than Ollama have said."""

    occupants: tuple[Occupant, ...] = ()
    # The card as one of them sees it, which stands in for a reading where there is no sensor.
    card: Card | None = None


@dataclass(frozen=True, kw_only=True)
class Observation:
    at: float
    # The model that was asked for.
    model: Model = field(default_factory=Model)
    # /api/ps of each Ollama on these cards that answered.
    listings: Mapping[str, Sequence[Resident]] = field(default_factory=dict)
    # Second names of an Ollama, whose listings are empty here.
    doubles: frozenset[str] = frozenset()
    # A listing is an earlier one, since its Ollama must not be asked while it loads a model.
    has_an_old_listing: bool = False
    reading: Reading | None = None
    # How old the figures of a reading may be.
    lag_seconds: float = 0
    # With no reading: the card's size as the admin gave it.
    vram_bytes: int = 0
    # None until a step asks for it, since it takes calls that most requests can do without.
    survey: Survey | None = None
    # The occupants that this request has asked to leave. One that is still there is answering somebody else.
    asked_to_leave: frozenset[str] = frozenset()
    # By request, the server for which it waits in this worker's line.
    waiting: Mapping[str, str] = field(default_factory=dict)
    # By server and model, how long the people's replies that have left that line will still take.
    persons_seconds: Mapping[tuple[str, str], float] = field(default_factory=dict)

    @property
    def listed_bytes(self) -> int:
        """About what Ollama's models hold."""
        rows = (row for listing in self.listings.values() for row in listing if row.vram_bytes)
        return sum(row.vram_bytes + DRIVER_CONTEXT_BYTES for row in rows)

    @property
    def listed_models(self) -> set[tuple[str, str]]:
        """Each with its server, under all its names."""
        return {(server, name) for server, rows in self.listings.items() for row in rows for name in row.names}

    @property
    def is_overflowing(self) -> bool:
        return any(card.is_overflowing for card in self.reading or ())

    def row_of(self, server: str, model: str) -> Resident | None:
        return next((row for row in self.listings.get(server, ()) if model in row.names), None)
