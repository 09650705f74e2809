"""What a request wants of a model. It holds no chat text."""

from dataclasses import dataclass, field
from enum import Enum, auto

from gpu_scaler.core.model import Description, RunnerOptions
from gpu_scaler.core.state import Lesson
from gpu_scaler.core.valves import AdminValves


class Role(Enum):
    CHAT = auto()
    # A background task that goes before its chat, and has been given the chat's options.
    LEADING_TASK = auto()
    # One that follows its chat on the same model.
    TRAILING_TASK = auto()
    # One that belongs to no chat on this model.
    LONE_TASK = auto()
    EMBEDDING = auto()


@dataclass(frozen=True, kw_only=True)
class Request:
    id: str
    model: str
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
    has_failed: bool = False

    def ceiling_under(self, description: Description) -> int | None:
        """The user's num_gpu, or else the Modelfile's."""
        return description.ceiling if self.ceiling is None else self.ceiling
