"""What was decided and what happened, as values. The status line, the log and the history all print these."""

from dataclasses import dataclass
from enum import Enum, auto

from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.ledger import UNSIZED_LAYERS, Cause, Hold, Lesson, Placement
from gpu_scaler.core.observation import Occupant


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
    # No retry can help, so pass Ollama's error on.
    GIVE_UP = auto()


@dataclass(frozen=True)
class Decision:
    """What a rule proposes, and what comes of that once it is stabilised and limited."""

    action: Action
    layers: int = 0
    num_gpu: int | None = None
    cause: Cause = Cause.OLLAMA
    # Why, without the outcome. Empty for a load that is not worth a word.
    reason: str = ""
    occupant: Occupant | None = None
    # If the retry works, the conversation has learned how much room it needs.
    teaches: bool = False
    # It keeps the placement only because this is a bad moment for a raise.
    defers_raise: bool = False
    # The owner of the hold that it gives way to.
    made_under: str = ""


def layers_in_words(layers: int, total_layers: int, layers_without_experts: int = 0) -> str:
    if layers_without_experts:
        return f"{layers_in_words(layers_without_experts, total_layers)}, with experts in RAM"
    if not layers:
        return "running on the CPU"
    if total_layers == UNSIZED_LAYERS:
        return "letting Ollama fit the model again"
    return f"running {'all' if layers >= total_layers else f'{layers} of'} {total_layers} layers on the GPU"


def _leaving(occupant: Occupant) -> str:
    if occupant.model:
        return f"unloading an idle model ({occupant.label})"
    return f"asking {occupant.label} for its memory"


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
    total_layers: int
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
        decision = self.decision
        if decision.occupant:
            text = f"{decision.reason}: {_leaving(decision.occupant)}"
        elif decision.action is Action.REFUSE:
            text = decision.reason
        else:
            text = f"{decision.reason or 'As asked'}: {layers_in_words(decision.layers, self.total_layers)}"
        return f"Observed only. {text}" if self.only_observed else text


@dataclass(frozen=True)
class Explanation:
    reason: str = ""
    remedy: str = ""
    # Stands for a placement with fewer layers than the request could have. Empty for any other.
    slowness: str = ""


@dataclass(frozen=True)
class Loaded:
    """A placement as it turned out."""

    placement: Placement
    explanation: Explanation
    audience: Audience

    def __str__(self) -> str:
        placement, reason, remedy = self.placement, self.explanation.reason, self.explanation.remedy
        said = layers_in_words(placement.layers, placement.total_layers, placement.layers_without_experts)
        line = f"{reason}: {said}" if reason else said[0].upper() + said[1:]
        return f"{line}. {remedy}" if remedy else line


@dataclass(frozen=True)
class SentAgain:
    what_happened: str
    audience = Audience.ADMIN

    def __str__(self) -> str:
        return f"{self.what_happened}, so the request is sent again"


@dataclass(frozen=True)
class Followed:
    audience = Audience.DEVELOPER

    def __str__(self) -> str:
        return "following the step that another request took after the same failure"


@dataclass(frozen=True)
class GaveUp:
    retries: int
    kind: FailureKind
    audience = Audience.ADMIN

    def __str__(self) -> str:
        return f"giving up after {self.retries} retries ({self.kind})"


@dataclass(frozen=True)
class Taught:
    lesson: Lesson
    audience = Audience.DEVELOPER

    def __str__(self) -> str:
        return f"a conversation that failed works with {self.lesson.layers} layers"


@dataclass(frozen=True)
class PinBlocked:
    obstacle: str
    # The caller passes it on as a fault, which is not logged each time that it recurs.
    audience = Audience.DEVELOPER

    def __str__(self) -> str:
        return self.obstacle


@dataclass(frozen=True)
class SentAway:
    occupant: Occupant
    reason: str
    only_observed: bool = False
    audience = Audience.HISTORY

    def __str__(self) -> str:
        return f"{'Observed only. ' if self.only_observed else ''}{self.reason}: {_leaving(self.occupant)}"


@dataclass(frozen=True)
class Noted:
    text: str
    audience = Audience.HISTORY

    def __str__(self) -> str:
        return self.text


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
    """A load has been seen to work. This and the next four are for the history and the metrics."""

    placement: Placement
    audience = Audience.NOBODY

    @property
    def cause(self) -> str:
        return "request" if self.placement.cause in (Cause.OLLAMA, Cause.USER) else self.placement.cause.value

    def __str__(self) -> str:
        placement = self.placement
        said = layers_in_words(placement.layers, placement.total_layers, placement.layers_without_experts)
        return f"Loaded, {said}" if placement.is_sized else "Loaded"


@dataclass(frozen=True)
class SetAside:
    reason: str
    audience = Audience.NOBODY

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True)
class AttemptFailed:
    """It has the kind alone, since Ollama's error may quote the reply."""

    kind: str
    is_retried: bool
    audience = Audience.NOBODY

    def __str__(self) -> str:
        return (
            f"A request failed ({self.kind.replace('_', ' ')}), and {'was retried' if self.is_retried else 'was lost'}"
        )


@dataclass(frozen=True)
class Waited:
    """From a request's arrival to its first words."""

    seconds: float
    for_a_load: bool
    audience = Audience.NOBODY


@dataclass(frozen=True)
class Replied:
    placement: Placement
    tokens: int
    writing_seconds: float
    # It is whole although an attempt failed.
    was_saved: bool
    audience = Audience.NOBODY


_Told = SentAway | Noted | Decided | Loaded | SentAgain | Followed | GaveUp | Taught | PinBlocked
Record = _Told | DueBack | NoLongerPinned | Settled | SetAside | AttemptFailed | Waited | Replied


def server_concerned(record: Record, otherwise: str) -> str:
    """The Ollama in whose history it belongs."""
    return record.occupant.tenant if isinstance(record, SentAway) and record.occupant.row else otherwise
