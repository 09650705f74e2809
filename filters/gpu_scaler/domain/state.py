"""What is remembered. This is the stored format: it holds no chat text and no keys.

Within one `format`, a field may only be added, and with a default. Fields from a later release are kept.
"""

from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, ConfigDict

RunnerOptions = dict[str, int | bool]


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


class Placement(Stored):
    epoch: int
    options: RunnerOptions
    # What is sent. None leaves the count to Ollama.
    num_gpu: int | None
    # The num_batch that is sent to keep Ollama from picking a larger one.
    held_batch: int | None = None
    # What is on the GPU: expected at first, then as seen. With experts in RAM, as many as would take that memory.
    layers: int
    # With experts in RAM, the layers that are on the GPU but for those. Otherwise 0.
    layers_without_experts: int = 0
    total_layers: int
    context: int
    cause: Cause
    reason: str = ""
    made_at: float
    # The request that is unloading or probing for it. Others wait.
    prepared_by: str = ""
    # When it was first seen to work, and what /api/ps said then.
    settled_at: float | None = None
    reported_vram_bytes: int = 0
    advice: str = ""
    announced: bool = True
    # Nothing worked, so the next request starts afresh.
    broken: bool = False
    # Per card: what it takes, and what it could take if the card were filled to the brim.
    held_bytes: tuple[int, ...] = ()
    room_bytes: tuple[int, ...] = ()
    # Whether `room_bytes` was read off the card, with no estimate in it.
    room_measured: bool = False
    # If it was made with no reading: the room at the first one. Growth shows against it, but not what was freed before.
    late_room_bytes: tuple[int, ...] = ()
    neighbour_bytes: int = 0
    # The room that the model had before other programs made it step down.
    calm_room_bytes: int = 0
    # Of the placement that it replaced while loaded; -1 if there was none.
    earlier_layers: int = -1
    # Placements that failed in a row before this one, and the layers of the first of them.
    strikes: int = 0
    first_failed_layers: int = 0
    # The failures before it were not down to another program, so it teaches a lesson if it works.
    teaches: bool = False


class Demand(Stored):
    """What an active conversation needs of the placement."""

    lesson: Lesson | None = None
    context: int = 0
    seen_at: float


class ModelState(Stored):
    """Names that share their files share this too. It is kept under the first of them that was used."""

    digest: str = ""
    names: list[str] = []
    placement: Placement | None = None
    calibration: Calibration | None = None
    # The wait before a raise is the cool-down doubled this many times.
    doublings: int = 0
    best_layers: int = 0
    default_context: int = 0
    # What Ollama's own fit was seen to leave free, where the valves do not explain it.
    reserve_bytes: int | None = None
    # What a load on its way is going to take. It counts for as long as the model has a lease.
    arriving_bytes: int = 0
    failed_ceiling: int | None = None
    advice: str = ""
    # Card -> whether Ollama uses it, as far as has been seen.
    cards_used: dict[str, bool] = {}
    blind_since: float | None = None
    used_at: float = 0
    demands: dict[str, Demand] = {}
    # Requests under way -> when they stop counting, in case their worker died.
    leases: dict[str, float] = {}


class Note(Stored):
    at: float
    model: str
    text: str


class ServerState(Document):
    models: dict[str, ModelState] = {}
    notes: list[Note] = []
    # When a model last left because the filter asked it to.
    unloaded_at: float = 0


class ConversationState(Document):
    lesson: Lesson | None = None
    # The rung that its prompts have needed, and Ollama's token count over ours.
    context: int = 0
    token_ratio: float = 1.0
