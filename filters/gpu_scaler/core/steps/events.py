"""All that can happen on a machine, and all that a step can ask for. service/executor.py does that."""

from dataclasses import dataclass

from gpu_scaler.core.errors import Failure
from gpu_scaler.core.memory.model import RunnerOptions
from gpu_scaler.core.planner.advice import Explanation
from gpu_scaler.core.state.holds import LEASE_SECONDS
from gpu_scaler.core.state.ledger import Calibration, HoldKind, Placement
from gpu_scaler.core.state.observation import Occupant, Request
from gpu_scaler.core.steps.records import Record
from vram_estimator.listing import Load

# An idle model leaves /api/ps at once. One that is still listed after this long is answering another client.
# The only thing that a request is put off for with no limit.
A_GAMES_END = "a game to end"
IDLE_UNLOAD_SECONDS = 1.0
# After an unload, Ollama waits up to this long to see the memory come back, and unloads nothing else meanwhile.
MEMORY_RETURN_SECONDS = 5.0


@dataclass(frozen=True)
class Event:
    request: Request


@dataclass(frozen=True)
class Requested(Event):
    """A request is about to be sent."""

    # When it first asked. It asks again after each wait or eviction.
    since: float
    # Its user has been told what it is waiting for.
    is_explained: bool = False


@dataclass(frozen=True)
class Prepared(Event):
    """The model was unloaded for a placement."""

    placement: Placement
    # After a probe, what Ollama placed by itself. None if that could not be seen.
    fitted: Load | None = None


@dataclass(frozen=True)
class Measurement:
    """What a load turned out to be. It takes too long to work out for an update of the store, so it is done before."""

    load: Load
    calibration: Calibration | None = None


@dataclass(frozen=True)
class FirstToken(Event):
    """The first words have come, so the model is loaded and has read the prompt."""

    placement: Placement
    measurement: Measurement | None = None


@dataclass(frozen=True)
class Explained(Event):
    """It has been worked out what people should know of a placement. That too is slow, and is done before."""

    placement: Placement
    explanation: Explanation
    # What this request's user was last told of. None if there is no user who can be shown a status line.
    told: str | None = None


@dataclass(frozen=True)
class Failed(Event):
    placement: Placement
    failure: Failure
    # How many retries of this request went before.
    retry: int = 0


@dataclass(frozen=True)
class Overgrown(Event):
    """A grown context has failed for lack of RAM."""


@dataclass(frozen=True)
class Truncated(Event):
    """A prompt, or a prompt and its reply, have more tokens than the context."""

    context: int
    tokens: int
    is_counted: bool = True
    by_the_reply: bool = False


@dataclass(frozen=True)
class Timing:
    """As Ollama gives it with a reply's last line."""

    prompt_seconds: float
    writing_seconds: float
    tokens: int
    prompt_tokens: int = 0

    @property
    def token_seconds(self) -> float:
        return self.writing_seconds / self.tokens


@dataclass(frozen=True)
class Finished(Event):
    """A reply is whole."""

    placement: Placement
    timing: Timing | None = None


@dataclass(frozen=True)
class Arrived(Event):
    """A conversation has come to this server from another."""

    left: str
    reason: str


@dataclass(frozen=True)
class PinDue(Event):
    """A pinned model has to be loaded, or its stay renewed."""

    # Otherwise it takes only what is left beside the models that are there.
    may_evict: bool
    # It is loaded in part, and is to be loaded again now that there is more room.
    spreads_out: bool = False


@dataclass(frozen=True)
class PinLoaded(Event):
    """A pinned model has been loaded with Ollama's own keep-alive."""

    options: RunnerOptions
    # Those that were loaded before it.
    other_pins: frozenset[str]


@dataclass(frozen=True)
class Unpinned(Event):
    """A model that is kept for long is no longer pinned."""


@dataclass(frozen=True)
class Returned(Event):
    """A model has been loaded again, and is to stay until then."""

    until: float


@dataclass(frozen=True)
class Claimed(Event):
    """Memory is promised to something other than one of Ollama's models."""

    kind: HoldKind
    size_bytes: int
    purpose: str
    seconds: float = LEASE_SECONDS
    # The tenant whose job it is, and its model.
    tenant: str = ""
    model: str = ""
    # Its owner is one run of one program, unlike an admin's release, which begins afresh each time.
    is_one_program: bool = False
    # That program is running already, and so holds some of that memory.
    is_running: bool = False
    # The game's name, and what it has been measured to hold of that memory.
    program: str = ""
    taken_bytes: int | None = None
    can_wait: bool = False


@dataclass(frozen=True)
class RoomWanted(Event):
    """The holds of other programs are to be made good."""

    # Until then, it waits for whatever is busy.
    patient_until: float
    moves_pins: bool = False
    # Otherwise only models leave. A tenant that goes on working under an order may be what the order is for.
    is_news: bool = True


@dataclass(frozen=True)
class Watched(Event):
    """A worker has looked at the cards by itself. Its request's id names it."""


@dataclass(frozen=True)
class Reported(Event):
    """The status has been asked for, so the history has to be up to date."""


@dataclass(frozen=True)
class Left(Event):
    """An occupant was asked to leave, and has."""

    occupant: Occupant
    # What the cards gained by it.
    freed_bytes: int
    # How long that took, or 0 if it was not timed.
    seconds: float = 0


@dataclass(frozen=True)
class JobMeasured(Event):
    """A tenant's job has shown what it takes."""

    key: str
    need_bytes: int
    # What the tenant still holds afterwards.
    kept_bytes: int
    was_squeezed: bool = False
    was_ordered_elsewhere: bool = False


@dataclass(frozen=True)
class Renewed(Event):
    """The owner of a hold is still alive."""


@dataclass(frozen=True)
class Released(Event):
    """The owner gives back its hold. For a request: it failed, was stopped, or only loaded a model."""


@dataclass(frozen=True)
class Wait:
    """Pause, look again, and play the event again, or else this one."""

    then: Event | None = None


@dataclass(frozen=True)
class AskTenants:
    """Make a survey, and play the event again."""


@dataclass(frozen=True)
class Evict:
    """Have an occupant leave, and look again."""

    occupant: Occupant
    # How long to wait for it.
    unload_seconds: float = IDLE_UNLOAD_SECONDS
    # Then play the event again.
    decides_again: bool = True


@dataclass(frozen=True)
class Interrupt:
    """Have these requests stop and wait in line again, as far as they can and that is worth it."""

    request_ids: frozenset[str]
    # How long the job takes that wants their memory. None for a game or a release.
    job_seconds: float | None


@dataclass(frozen=True)
class Defer:
    """Have the request wait in line again, and rest a while."""

    # It follows "waits for".
    what: str


@dataclass(frozen=True)
class Prepare:
    """Unload the request's own model. `Prepared` follows."""

    placement: Placement
    # How long to wait for it to leave.
    unload_seconds: float
    # Then have Ollama fit it by itself.
    probes: bool = False
    # If that runs out of memory, a count is still worth sending.
    probe_may_fail: bool = False


@dataclass(frozen=True)
class Preload:
    """Load the request's model with no prompt. If it is loaded already, this only sets its keep-alive."""

    options: RunnerOptions
    keep_alive: str | int | None = None
    then: Event | None = None


@dataclass(frozen=True)
class BringBackPins:
    """Load the pins that are due into what the request's model has left."""


@dataclass(frozen=True)
class Refuse:
    """End the request with this message."""

    reason: str


Effect = Wait | AskTenants | Evict | Interrupt | Defer | Prepare | Preload | BringBackPins | Refuse


@dataclass(frozen=True)
class Outcome:
    """What one step gives back, besides the change to the ledger."""

    effects: tuple[Effect, ...] = ()
    records: tuple[Record, ...] = ()
    # What the request is to be sent under, once the effects are done. None leaves that as it was.
    placement: Placement | None = None
    # The keep-alive to send with that if the request has none, where Ollama would not use its own.
    keep_alive: int | None = None
