"""What was decided and what happened, as values. The status line, the log and the history all print these."""

from dataclasses import dataclass
from enum import Enum, auto

from gpu_scaler.core.planner.reasons import layers_in_words
from gpu_scaler.core.state.ledger import Cause, Hold, Lesson, Placement
from gpu_scaler.core.state.observation import Occupant


class Action(Enum):
    KEEP = auto()
    # Send the request with `num_gpu`, which loads or reloads the model.
    LOAD = auto()
    # Unload the model first. A request without num_gpu would take it as it is, and a count is checked once it has gone.
    REFIT = auto()
    # Unload, let Ollama fit the model, and send `layers` only if Ollama placed more than that.
    PROBE = auto()
    # Have `occupant` leave, then decide again from a new reading.
    EVICT = auto()
    # Tell the user that the GPU is busy.
    REFUSE = auto()


@dataclass(frozen=True)
class Decision:
    """The next thing to do for the plan that was taken."""

    action: Action
    layers: int = 0
    num_gpu: int | None = None
    cause: Cause = Cause.OLLAMA
    # Why, without the outcome. Empty for a load that is not worth a word.
    reason: str = ""
    occupant: Occupant | None = None


class Audience(Enum):
    # It is in no log.
    NOBODY = auto()
    # The log, at debug level.
    DEVELOPER = auto()
    # The log.
    ADMIN = auto()
    # The log, and the recent decisions in the status report.
    HISTORY = auto()
    # The status line of the chat.
    USER = auto()


@dataclass(frozen=True)
class Decided:
    decision: Decision
    total_layers: int = 0
    # Nothing was done about it.
    only_observed: bool = False

    @property
    def audience(self) -> Audience:
        decision = self.decision
        if decision.action is Action.KEEP or not decision.reason:
            return Audience.DEVELOPER
        # What Ollama's own fit comes to is told once it has been measured.
        is_own_fit = decision.num_gpu is None and decision.action not in (Action.EVICT, Action.REFUSE)
        return Audience.DEVELOPER if is_own_fit and not self.only_observed else Audience.HISTORY

    def __str__(self) -> str:
        decision, what = self.decision, layers_in_words(self.decision.layers, self.total_layers)
        if leaving := decision.occupant:
            what = (
                f"unloading an idle model ({leaving.label})" if leaving.model else f"asking {leaving.label} to let go"
            )
        text = decision.reason if decision.action is Action.REFUSE else f"{decision.reason or 'As asked'}: {what}"
        return f"Observed only. {text}" if self.only_observed else text


class SentAway(Decided):
    """An occupant leaves for another program, and not for a request."""


class HandedOver(SentAway):
    """It is the first to leave for that program."""


@dataclass(frozen=True)
class Noted:
    text: str
    audience: Audience = Audience.HISTORY

    def __str__(self) -> str:
        return self.text


class Followed(Noted):
    """A request takes the step that another took after the same failure, and so has used up no retry."""


class GaveUp(Noted):
    """No retry is left, or none can help."""


class PinBlocked(Noted):
    """The caller passes it on as a fault, which is not logged each time that it recurs."""


class SetAside(Noted):
    """A program has been promised memory."""


@dataclass(frozen=True)
class Cut:
    """Text was left out of what a model read."""

    context: int
    # 0 if all that is known is that they are more than the context.
    tokens: int
    is_counted: bool
    by_the_reply: bool
    remedy: str
    audience = Audience.HISTORY

    def __str__(self) -> str:
        what, has = ("The prompt and its reply", "have") if self.by_the_reply else ("The prompt", "has")
        count = f"{'' if self.is_counted else 'about '}{self.tokens:,} tokens" if self.tokens else "more tokens"
        return f"Earlier text was cut. {what} {has} {count}, and the context holds {self.context:,}. {self.remedy}"


@dataclass(frozen=True)
class OrderEnded:
    text: str
    # One that ran out may be noticed much later.
    at: float
    audience = Audience.NOBODY

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Taught:
    lesson: Lesson
    audience = Audience.NOBODY


@dataclass(frozen=True)
class DueBack:
    """For the watcher, as is the next: this model is to be loaded again."""

    hold: Hold
    audience = Audience.NOBODY


@dataclass(frozen=True)
class NoLongerPinned:
    server: str
    model: str
    audience = Audience.NOBODY


@dataclass(frozen=True)
class Settled:
    """A load has been seen to work. This and those below are for the history and the metrics."""

    placement: Placement
    audience = Audience.NOBODY

    def __str__(self) -> str:
        placement = self.placement
        said = layers_in_words(placement.layers, placement.total_layers, placement.layers_without_experts)
        return f"Loaded, {said}" if placement.is_sized else "Loaded"


@dataclass(frozen=True)
class SeenLoaded:
    """A load that answered no request of the filter's: another client's, a pin's or a probe."""

    server: str
    model: str
    audience = Audience.NOBODY

    def __str__(self) -> str:
        return "Loaded"


@dataclass(frozen=True)
class JobFailed:
    # Such as "an image".
    purpose: str
    has_run_out: bool
    audience = Audience.NOBODY

    def __str__(self) -> str:
        return f"{self.purpose.capitalize()} failed{', for lack of GPU memory' if self.has_run_out else ''}"


@dataclass(frozen=True)
class AttemptFailed:
    """It has the kind alone, since Ollama's error may quote the reply."""

    kind: str
    is_retried: bool
    # The runner died or ran out of memory, and for the first time under this request.
    is_a_first_crash: bool = False
    # `serve` has given up, and the function that sent the request may turn to another server.
    is_handed_back: bool = False
    # A title fails with its chat, and nobody misses it.
    is_a_task: bool = False
    audience = Audience.NOBODY

    def __str__(self) -> str:
        outcome = "retried" if self.is_retried else "left to any other server" if self.is_handed_back else "lost"
        what = "background task" if self.is_a_task else "request"
        return f"A {what} failed ({self.kind.replace('_', ' ')}), and was {outcome}"


@dataclass(frozen=True)
class Waited:
    """From a request's arrival to its first words."""

    seconds: float
    for_a_load: bool
    audience = Audience.NOBODY


@dataclass(frozen=True)
class Queued:
    """A request has ended that stood in line."""

    seconds: float
    is_a_persons: bool
    yields: int
    audience = Audience.NOBODY

    def __str__(self) -> str:
        """Entries that say the same are joined, so a batch does not crowd out the rest of the history."""
        said = (
            f"A person waited in line for {self.seconds:.0f} s"
            if self.is_a_persons
            else "Background work waited in line"
        )
        return f"{said}, after making way in mid-reply" if self.yields else said


@dataclass(frozen=True)
class Replied:
    placement: Placement
    tokens: int
    writing_seconds: float
    # It is whole although an attempt failed.
    was_saved: bool
    is_for_a_chat: bool
    audience = Audience.NOBODY


_ForTheHistory = Settled | SeenLoaded | OrderEnded | JobFailed | AttemptFailed | Waited | Queued | Replied
Record = Decided | Noted | Cut | Taught | DueBack | NoLongerPinned | _ForTheHistory


def server_concerned(record: Record, otherwise: str) -> str:
    """The Ollama in whose history it belongs."""
    if isinstance(record, SeenLoaded):
        return record.server
    leaving = record.decision.occupant if isinstance(record, SentAway) else None
    return leaving.tenant if leaving and leaving.row else otherwise
