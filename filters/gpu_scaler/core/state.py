"""What is remembered. This is the stored format: it holds no chat text and no keys.

Within one `format`, a field may only be added, and with a default. Fields from a later release are kept.
"""

from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, ConfigDict

from gpu_scaler.core.model import RunnerOptions

# A model whose header cannot be read is stored as having one layer, which is on the GPU or not.
UNSIZED_LAYERS = 1
# The size of a claim on all that there is.
WHOLE_CARD_BYTES = 1 << 50


class Cause(StrEnum):
    OLLAMA = "ollama"
    USER = "user"
    PRESSURE = "pressure"
    LESSON = "lesson"
    FAILURE = "failure"
    RAISE = "raise"
    # The filter's limit was lifted because the layers did not fit in RAM.
    LIFTED = "lifted"


class Stored(BaseModel):
    model_config = ConfigDict(extra="allow")


class Document(Stored):
    format: Literal[1] = 1


class Lesson(Stored):
    """A conversation failed, and then worked with this many layers, which left this much of the card free."""

    layers: int
    free_bytes: int
    context: int
    digest: str
    learned_at: float


class Calibration(Stored):
    """The hidden server settings that explain a measured load best, and the bytes per card still unexplained."""

    flash_attention: bool | None
    kv_cache_type: str
    parallel: int
    overhead_bytes: int | None = None
    # The valves that it corrects; it is void once they change.
    valves: str = ""


class Baseline(Stored):
    """The cards at one moment, to tell later how much other programs have grown."""

    # Per card: what is free, or held by the model that this is about.
    room_bytes: tuple[int, ...]
    # What Ollama's other models held, at least and at most.
    least_model_bytes: int = 0
    most_model_bytes: int = 0


class _Plan(Stored):
    """The part of a placement that is decided."""

    # Counts a model's placements, so that a request can tell whether its own is still in force.
    epoch: int
    options: RunnerOptions
    # What is sent. None leaves the count to Ollama.
    num_gpu: int | None
    # The num_batch that is sent to keep Ollama from picking a larger one.
    held_batch: int | None = None
    # What is on the GPU: expected at first, then as seen. With experts in RAM, as many as would take that memory.
    layers: int
    total_layers: int
    context: int
    cause: Cause
    reason: str = ""
    made_at: float
    # It makes do for the moment, beside a claim or a model in use, and is replaced with no wait once that is over.
    is_makeshift: bool = False


class _Progress(Stored):
    """How far a placement has come. phase.py derives the phase from this."""

    # The request that is unloading or probing for it. Others wait.
    prepared_by: str = ""
    # The requests that load it hold claims. False if an older worker made it, where a lease is all there is to go by.
    is_claimed: bool = False
    # When it was first seen to work.
    settled_at: float | None = None
    # Nothing worked, so the next request starts afresh.
    broken: bool = False
    # Whether a user has been told of the move that made it, or there is nothing to tell.
    announced: bool = True
    # Whether the log has what it came to, or needs nothing on it.
    is_logged: bool = False
    # Since when a raise has lacked nothing but a quiet moment.
    raise_due_since: float | None = None
    # Ollama's own keep-alive, if the keeper has shortened it. Ollama would go on using the shorter one.
    usual_keep_seconds: int = 0
    # An idle model has just been asked to leave, so that this one could stay as it is.
    has_evicted: bool = False


class _Footprint(Stored):
    """What a placement takes, and what the cards looked like around it."""

    # What /api/ps said, by which the same load is known again.
    reported_vram_bytes: int = 0
    # With experts in RAM, the layers that are on the GPU but for those. Otherwise 0.
    layers_without_experts: int = 0
    # Per card: what it takes, and what it could take if the card were filled to the brim.
    held_bytes: tuple[int, ...] = ()
    room_bytes: tuple[int, ...] = ()
    # Whether `room_bytes` was read off the card, with no estimate in it.
    room_measured: bool = False
    # What Ollama's other models held, at most.
    neighbour_bytes: int = 0
    # It is taken anew when other models come or go, since their share is only roughly known.
    baseline: Baseline | None = None
    # Card -> what was free on it, for the cards that Ollama was believed not to use.
    hidden_free_bytes: dict[str, int] = {}


class _Past(Stored):
    """What went before a placement."""

    # The room that the model had before other programs made it step down.
    calm_room_bytes: int = 0
    # And the layers that it had then.
    calm_layers: int = 0
    # Of the placement that it replaced while loaded; -1 if there was none.
    earlier_layers: int = -1
    # Placements that failed in a row before this one, and the layers of the first of them.
    strikes: int = 0
    first_failed_layers: int = 0
    # The failures before it were not down to another program, so it teaches a lesson if it works.
    teaches: bool = False


class Placement(_Past, _Footprint, _Progress, _Plan):
    """How a model lies on the cards, for every conversation. Its four parts are stored as one flat object."""

    @property
    def is_sized(self) -> bool:
        return self.total_layers != UNSIZED_LAYERS

    @property
    def is_partial(self) -> bool:
        return self.layers < self.total_layers

    @property
    def share(self) -> float:
        return self.layers / self.total_layers

    @property
    def is_lowered(self) -> bool:
        """Whether the filter, or another user's count, has a part in its having no more layers."""
        is_a_step_down = self.cause in (Cause.PRESSURE, Cause.LESSON, Cause.FAILURE)
        return is_a_step_down or self.num_gpu is not None or self.layers < self.calm_layers

    @property
    def load_options(self) -> RunnerOptions:
        """With these, a request finds the model as it is placed."""
        return self.options | ({"num_batch": self.held_batch} if self.held_batch else {})


class Demand(Stored):
    """What an active conversation needs of the placement."""

    lesson: Lesson | None = None
    context: int = 0
    seen_at: float


class Pace(Stored):
    """Moving averages of what a model has taken on one server. 0 until it has been seen."""

    load_seconds: float = 0
    token_seconds: float = 0
    # The share of its layers that was on the GPU for `token_seconds`.
    share: float = 1
    reply_tokens: float = 0


class ModelState(Stored):
    """Names that share their files share this too. It is kept under the first of them that was used."""

    digest: str = ""
    names: list[str] = []
    placement: Placement | None = None
    calibration: Calibration | None = None
    pace: Pace | None = None
    # The wait before a raise is the cool-down doubled this many times.
    doublings: int = 0
    # Raises in a row that gained nothing, or did not last.
    fruitless_raises: int = 0
    # The most free memory that one of its loads shows Ollama to have found.
    most_room_bytes: int = 0
    # The most layers that one of its loads has had.
    most_layers: int = 0
    default_context: int = 0
    # What its draft model, if that is a file of its own, was last seen to take.
    draft_bytes: int = 0
    # What Ollama's own fit was seen to leave free, where the valves do not explain it.
    reserve_bytes: int | None = None
    # The user's count that last failed.
    failed_ceiling: int | None = None
    # Card -> whether Ollama uses it, as far as has been seen.
    cards_used: dict[str, bool] = {}
    # Since when requests have had no reading.
    blind_since: float | None = None
    used_at: float = 0
    # Since when it has been asked with hardly a pause.
    in_demand_since: float = 0
    # A load of it was seen to push a larger model out.
    displaces: bool = False
    # When it was unloaded for another program, and until when Ollama would have kept it. 0 once it is whole again.
    sent_away_at: float = 0
    sent_away_until: float = 0
    demands: dict[str, Demand] = {}
    # Requests under way -> when they stop counting, in case their worker died.
    leases: dict[str, float] = {}


class Note(Stored):
    at: float
    model: str
    text: str


class Claim(Stored):
    """Memory that is promised to something that has not taken it yet."""

    size_bytes: int
    expires_at: float
    # For a load, the key of its model.
    model: str = ""
    # What other programs left to Ollama when it was made, or 0 if unknown. What has gone since counts as taken by it.
    room_bytes: int = 0
    # For anything but a load, what it is for, in words that users are shown.
    purpose: str = ""


class Leader(Stored):
    """The worker whose keeper watches the cards."""

    name: str
    until: float


class SteadyReading(Stored):
    """Since this time, no worker has read another amount free."""

    since: float
    free_bytes: tuple[int, ...]


class ServerState(Document):
    models: dict[str, ModelState] = {}
    # By owner. The owner of a load is a request.
    claims: dict[str, Claim] = {}
    steady: SteadyReading | None = None
    # The cards just after the last load.
    baseline: Baseline | None = None
    keeper: Leader | None = None
    # When a claim last ended, or a model was last sent away.
    handed_over_at: float = 0
    # Until then, a program that the keeper has seen growing is taken to want all that is free.
    growing_until: float = 0
    # The most that an image has needed, with earlier images counting for less. 0 before the first.
    image_bytes: int = 0
    # What the generator kept of the cards after the last image. 0 once it has let go.
    generator_bytes: int = 0
    notes: list[Note] = []
    # When a model last left because the filter asked it to.
    unloaded_at: float = 0


class ConversationState(Document):
    lesson: Lesson | None = None
    # The rung that its prompts have needed, and Ollama's token count over ours.
    context: int = 0
    token_ratio: float = 1.0
    # The slow placement that its user was last told of. Empty if the model was last known to run at full speed.
    told: str = ""


class Ticket(Stored):
    """A request has been sent to a server, and other workers may not have seen it there yet."""

    server: str
    model: str
    # A title is too short to be worth avoiding.
    is_chat: bool
    taken_at: float


class Rest(Stored):
    """A server failed, and gets no requests for a while."""

    since: float
    seconds: float
    # Its failures in quick succession.
    strikes: int = 1


class Queueing(Stored):
    """How long a model's chats have had to wait in all, since it was last loaded on another server."""

    seconds: float
    last_at: float


class FleetState(Document):
    """What the workers have to agree on in choosing a server. It does not grow with the number of servers."""

    # By request.
    tickets: dict[str, Ticket] = {}
    # By server.
    rests: dict[str, Rest] = {}
    # By the host's name for the model.
    queueing: dict[str, Queueing] = {}


class HomeState(Document):
    """The server that has a conversation's prompt cache for one model."""

    server: str = ""
