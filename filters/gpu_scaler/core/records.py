"""What happened, as values. The status line, the log and the report's history all print these."""

from dataclasses import dataclass
from enum import Enum, auto

from gpu_scaler.core.decision import Action, Decision, layers_in_words
from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.state import Cause, Lesson, Placement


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
        if decision.action is Action.EVICT:
            text = f"{decision.reason} ({decision.model})"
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
    model: str
    reason: str
    only_observed: bool = False
    audience = Audience.HISTORY

    def __str__(self) -> str:
        return f"{'Observed only. ' if self.only_observed else ''}{self.reason}: unloading an idle model ({self.model})"


@dataclass(frozen=True)
class Noted:
    text: str
    audience = Audience.HISTORY

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Leads:
    """This worker's keeper is the one in charge."""

    # A model that is to be loaded again, if any.
    due_back: str = ""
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


_Told = SentAway | Noted | Leads | Decided | Loaded | SentAgain | Followed | GaveUp | Taught | PinBlocked
Record = _Told | Settled | SetAside | AttemptFailed | Waited | Replied
