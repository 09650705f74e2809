"""What is remembered. These are the stored formats: they hold no chat text and no keys.

Within one `format`, a field may only be added, and with a default. Fields from a later release are kept.
"""

from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, ConfigDict

from gpu_scaler.core.memory.model import Resident, RunnerOptions

# A model whose header cannot be read is stored as having one layer, which is on the GPU or not.
UNSIZED_LAYERS = 1
# The size of a hold on all that there is.
WHOLE_CARD_BYTES = 1 << 50
MOST_DOUBLINGS = 4


class Stored(BaseModel):
    model_config = ConfigDict(extra="allow")


class Document(Stored):
    format: Literal[1] = 1


def doubled(seconds: float, times: int) -> float:
    return seconds * (1 << min(times, MOST_DOUBLINGS))


def averaged(earlier: float, latest: float) -> float:
    return round(earlier * 0.7 + latest * 0.3 if earlier else latest, 6)


class Backoff(Stored):
    """Something has failed, and is left alone for a while. If it fails again, that while is twice as long."""

    since: float = 0
    seconds: float = 0
    strikes: int = 0

    def holds_back(self, now: float) -> bool:
        return abs(now - self.since) < self.seconds

    def strike(self, now: float, first_seconds: float) -> None:
        """Failures that come together count once."""
        if not self.holds_back(now):
            self.since, self.seconds, self.strikes = now, doubled(first_seconds, self.strikes), self.strikes + 1


class HoldKind(StrEnum):
    # A request is running on a model.
    USE = "use"
    # A request is unloading its model, or probing, for a new placement. Others wait.
    PREPARE = "prepare"
    # A request is loading its model, which /api/ps lists only afterwards.
    LOAD = "load"
    # An admin, or `gpu-scaler run`, has set memory aside.
    ORDER = "order"
    # A tenant has a job to do.
    JOB = "job"
    # A program is filling a card, and there is no telling where it will stop.
    GROWTH = "growth"
    # A model has had to leave or to make do, and is owed its place for as long as Ollama would have kept it.
    RETURN = "return"
    # One worker watches the cards for all.
    WATCH = "watch"


class Hold(Stored):
    """Something that is promised to its owner until a time. An owner that lives on renews it."""

    kind: HoldKind
    since: float
    until: float
    # What has to be free for it.
    size_bytes: int = 0
    # What other programs left of the cards when it was made, or 0 if unknown. What has gone since counts as its own.
    left_bytes: int = 0
    # The Ollama or other tenant that it is for, and the model there. Or a growing program's card, or a worker.
    place: str = ""
    model: str = ""
    # Unless it is for one of Ollama's models: what it is for, in words that users are shown.
    purpose: str = ""
    # For the return of a model that another client loaded, of whose options only this is known.
    context: int = 0
    # The name of the game that it is for, and what that was measured to hold when this was made.
    program: str = ""
    taken_bytes: int = 0
    # A job that was ordered through us starts once it has room. A game, or a job from anywhere else, is under way.
    can_wait: bool = False


class Cause(StrEnum):
    OLLAMA = "ollama"
    USER = "user"
    PRESSURE = "pressure"
    LESSON = "lesson"
    FAILURE = "failure"
    RAISE = "raise"
    # The filter's limit was lifted because the layers did not fit in RAM.
    LIFTED = "lifted"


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
    cpu_expert_blocks: int = 0
    overhead_bytes: int | None = None
    # The valves that it corrects; it is void once they change.
    valves: str = ""


def is_the_load(row: Resident, vram_bytes: int, context: int) -> bool:
    """/api/ps may waver by half a percent."""
    return abs(row.vram_bytes - vram_bytes) <= row.vram_bytes // 200 and row.context in (0, context)


class Placement(Stored):
    """How a model lies on the cards, for every conversation."""

    # What was decided, in place.py

    # Counts a model's placements, so that a request can tell whether its own is still in force.
    epoch: int
    options: RunnerOptions
    # Those that its request came with, if that was seen.
    asked_options: RunnerOptions | None = None
    # What is sent. None leaves the count to Ollama.
    num_gpu: int | None
    # The num_gpu of the request that it was made for.
    ceiling: int | None = None
    # The num_batch that is sent to keep Ollama from picking a larger one.
    held_batch: int | None = None
    # What is on the GPU: expected at first, then as seen. With experts in RAM, as many as would take that memory.
    layers: int
    total_layers: int
    context: int
    cause: Cause
    reason: str = ""
    made_at: float
    # Of the placement that it replaced while loaded; -1 if there was none.
    earlier_layers: int = -1
    # What the model had before it first had to step down: its layers, and its room.
    calm_layers: int = 0
    calm_room_bytes: int = 0
    # What the pinned models held that were not expected to leave for it. None if there were none.
    spared_pin_bytes: int | None = None
    # It is over the brim on purpose, since that is quicker than any count that would fit.
    may_spill: bool = False
    # Its context is longer than Ollama's default, because a prompt needed that.
    is_grown: bool = False

    # What it came to, in measure.py

    # When it was first seen to work.
    settled_at: float | None = None
    # What /api/ps said, by which the same load is known again.
    reported_vram_bytes: int = 0
    # With experts in RAM, the layers that are on the GPU but for those. Otherwise 0.
    layers_without_experts: int = 0
    # Per card: what it takes, what it could take if the card were filled to the brim, and what other programs left.
    held_bytes: tuple[int, ...] = ()
    room_bytes: tuple[int, ...] = ()
    left_bytes: tuple[int, ...] = ()
    # Whether `room_bytes` was read off the card, with no estimate in it.
    room_measured: bool = False
    # What other models held, at most.
    neighbour_bytes: int = 0
    # It filled a card as it loaded, or a slow reply showed it to spill, and that was not meant.
    has_overflowed: bool = False
    written_tokens: int = 0

    # What failed before it, in recover.py

    # Placements that failed in a row, and the layers of the first of them.
    strikes: int = 0
    first_failed_layers: int = 0
    # Those failures were not down to another program, so it teaches a lesson if it works.
    teaches: bool = False
    # Nothing worked, so the next request starts afresh.
    broken: bool = False

    # Who has heard of it, in tell.py

    # Whether a user has been told of the move that made it, or there is nothing to tell.
    announced: bool = True
    # Whether the log has what it came to, or needs nothing on it.
    is_logged: bool = False
    # Why Ollama's own fit left layers in RAM, as the log has it.
    slow_because: str = ""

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

    def is_listed_as(self, row: Resident | None) -> bool:
        """Whether that is the load that it was measured as."""
        if not row or self.settled_at is None or self.broken:
            return False
        return is_the_load(row, self.reported_vram_bytes, self.context)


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
    # By layers, the best of its replies: how many times longer a token took than it would on a usual machine.
    records: dict[str, float] = {}
    # How many times slower than its record it once was for another cause than a spill.
    unexplained_slowdown: float = 0


def slowdown_in_words(times: float) -> str:
    return f"A reply took {times:.0f} times as long as usual, as when GPU memory spills"


class SlowReply(Stored):
    """With no reading, it suggests that the model has spilled. Fewer layers are tried, and kept if they help."""

    # Until then, the model gets no more than `layers`.
    until: float
    token_seconds: float
    # How many times longer that is than the placement's record.
    slowdown: float
    layers: int
    # How often in a row that has happened. Each time doubles the wait before more layers are tried again.
    times: int = 1
    # None until a reply has been timed with that count.
    has_helped: bool | None = None

    @property
    def in_words(self) -> str:
        return slowdown_in_words(self.slowdown)


class ModelState(Stored):
    """Names that share their files share this too. It is kept under the first of them that was used."""

    digest: str = ""
    names: list[str] = []
    placement: Placement | None = None
    calibration: Calibration | None = None
    pace: Pace | None = None
    slow_reply: SlowReply | None = None
    # Raises that gained nothing or did not last. Each doubles the wait before the next.
    wasted_raises: int = 0
    # The most free memory that one of its loads shows Ollama to have found.
    most_room_bytes: int = 0
    # What Ollama had free when it last left some of it in RAM. 0 once a load has shown that there is more.
    tight_room_bytes: int = 0
    # The most layers that one of its loads has had.
    most_layers: int = 0
    default_context: int = 0
    # The longest context that a chat has needed lately, and when.
    context_in_use: int = 0
    context_used_at: float = 0
    # A grown context that turned out to cost layers or too much RAM, and when.
    costly_context: int = 0
    costly_at: float = 0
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
    # It was brought back for the rest of its stay, and Ollama would go on using that shorter keep-alive.
    is_stay_shortened: bool = False
    demands: dict[str, Demand] = {}

    @property
    def is_only_a_helper(self) -> bool:
        """It has been asked for titles or embeddings, and never by a chat."""
        return bool(self.names) and not self.context_in_use


class Note(Stored):
    at: float
    model: str
    text: str


class WeighedPlan(Stored):
    """A plan as `gpu-scaler why` shows it."""

    what: str
    seconds: float
    # The constraint that struck it out, in words. Empty if none did.
    objection: str = ""
    is_taken: bool = False


class Weighing(Stored):
    """The few best plans of one decision, the cheapest first."""

    at: float
    plans: list[WeighedPlan]


class ServerState(Stored):
    """One Ollama."""

    models: dict[str, ModelState] = {}
    notes: list[Note] = []
    # By model, the last decision at which there was anything to weigh. The latest is last.
    weighings: dict[str, Weighing] = {}
    # The latest reloads for a client that asked for other options. The text names those.
    option_changes: list[Note] = []
    # The latest requests that lost text to their context. The text says how much, and what to do.
    cuts: list[Note] = []
    # By model, the size on the GPU and the context of each load that the history has, and when that last changed.
    listed: dict[str, tuple[int, int]] | None = None
    listed_at: float = 0
    # When a model last left because the filter asked it to.
    unloaded_at: float = 0
    # Its own keep-alive, as loads that asked for none have shown it. -1 is for ever.
    usual_keep_seconds: int = 300
    # Until then, its own keep-alive is taken to be 0.
    no_stay_until: float = 0
    # The models that are kept for longer than that because they are pinned, or were.
    long_stays: list[str] = []
    # How sure it is that OLLAMA_MAX_LOADED_MODELS is 1, from loads that pushed out a pin which had room. 1 is sure.
    one_model_evidence: float = 0
    # How long an idle model takes to leave. This and the next three are 0 until they have been seen.
    unload_seconds: float = 0
    # How many times longer than on a usual machine a token's work takes on the GPU and in RAM, and a prompt takes.
    gpu_slowness: float = 0
    ram_slowness: float = 0
    reading_slowness: float = 0

    def keeps_no_model(self, now: float) -> bool:
        return now < self.no_stay_until

    def state_of(self, row: Resident) -> ModelState:
        """One that is stored nowhere, for a model that only other clients have used."""
        known = (state for state in self.models.values() if not row.names.isdisjoint(state.names))
        return next(known, None) or ModelState()

    def placement_of(self, row: Resident) -> Placement | None:
        """None if the load that Ollama lists is not the one that is known here."""
        placement = self.state_of(row).placement
        return placement if placement and placement.is_listed_as(row) else None

    def share_on_the_gpu(self, row: Resident) -> float:
        placement = self.placement_of(row)
        return placement.share if placement and placement.is_sized else min(1, row.vram_bytes / max(1, row.size_bytes))


class TenantState(Stored):
    """A tenant other than Ollama, or one of its models. What it holds is judged by the cards."""

    # The most that a job has needed, with earlier jobs counting for less. 0 before the first.
    need_bytes: int = 0
    # What it kept after its last job. 0 once it has let go.
    kept_bytes: int = 0
    # How long a job takes.
    job_seconds: float = 0
    used_at: float = 0
    # It fitted itself into what was free, and may have wanted more. With no sensor: it has cost a model layers.
    was_squeezed: bool = False
    # Its last job came from its own page, where more are likely to follow unannounced.
    has_its_own_users: bool = False
    # When it last let go, its mark then, and what other programs then left. 0 if it has had a job since.
    emptied_at: float = 0
    emptied_mark: str = ""
    emptied_left_bytes: int = 0


class SensorTrial(Stored):
    """A load, with which the sensor is to be compared once it has had the time to show it."""

    due_at: float
    # What /api/ps listed for all models together afterwards, and the least that they hold if that is right.
    listed_bytes: int
    least_used_bytes: int
    # The bounds of what may be free. None if something else may have moved during the load.
    free_bytes: tuple[int, int] | None


class SensorRecord(Stored):
    trial: SensorTrial | None = None
    # How many loads in a row it has disagreed with, and the latest in words.
    disagreements: int = 0
    words: str = ""
    set_aside: Backoff = Backoff()


class Ledger(Stored):
    """The cards that one sensor reads, and everything that lives on them."""

    format: Literal[2] = 2
    # By address.
    servers: dict[str, ServerState] = {}
    # By `Occupant.key`.
    tenants: dict[str, TenantState] = {}
    # By owner. The owner of a use or a load is a request.
    holds: dict[str, Hold] = {}
    # By card, (since when, what other programs have left of it), oldest first.
    series: dict[str, list[tuple[float, int]]] = {}
    # The `left_bytes` of orders that ran out while their program may still be running.
    lapsed: dict[str, int] = {}
    # When a program's hold last ended, or a model was last sent away.
    handed_over_at: float = 0
    # When memory was last known to be given back for good: a program's hold ended, or a tenant let go.
    vacated_at: float = 0
    # When anything last had to leave for another program.
    sent_away_at: float = 0
    # How far a worker's clock was found to lag behind the stored times, and when that was last seen.
    clock_lag_seconds: float = 0
    clock_lagged_at: float = 0
    sensor: SensorRecord = SensorRecord()


class ConversationState(Document):
    lesson: Lesson | None = None
    # The rung that its prompts have needed, and Ollama's token count over ours.
    context: int = 0
    token_ratio: float = 1.0
    # Whether that ratio has been seen.
    is_counted: bool = False
    # The slow placement that its user was last told of. Empty if the model was last known to run at full speed.
    told: str = ""
    # How many messages the user had sent by then, or 0 if unknown.
    told_at_message: int = 0


class Ticket(Stored):
    """A request has been sent to a server, and other workers may not have seen it there yet."""

    server: str
    model: str
    # A title is too short to be worth avoiding.
    is_chat: bool
    taken_at: float


class Queueing(Stored):
    """How long a model's chats have had to wait in all, since it was last loaded on another server."""

    seconds: float
    last_at: float


class FleetState(Document):
    """What the workers have to agree on in choosing a server. It does not grow with the number of servers."""

    # By request.
    tickets: dict[str, Ticket] = {}
    # By server, or by server and model: until when it gets no requests.
    rests: dict[str, Backoff] = {}
    # By the host's name for the model.
    queueing: dict[str, Queueing] = {}


class HomeState(Document):
    """The server that has a conversation's prompt cache for one model."""

    server: str = ""
