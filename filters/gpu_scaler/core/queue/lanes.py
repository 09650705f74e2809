"""What stands in the line: a lane for each model, and in that each client's turns. line.py has the rules."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gpu_scaler.core.queue.clients import Caller, Habits
from gpu_scaler.core.settings.priorities import Priority

PATIENCE_SECONDS = 120
# A client in a loop asks again within this time, so its model is not pushed out in between.
_LONGEST_LINGER_SECONDS = 3
# A reply that its client has not read on for this long may have ended in Ollama.
STALLED_SECONDS = 2
FORGOTTEN_SECONDS = 600

# A server, and a model there.
Model = tuple[str, str]


class Resumption(Enum):
    """What becomes of a reply that is stopped."""

    # Its client has seen nothing.
    STARTS_AGAIN = auto()
    GOES_ON = auto()
    # Its thought begins afresh, which only a game is worth.
    THINKS_AGAIN = auto()
    IS_LOST = auto()


class Pace(NamedTuple):
    """What the planner knows of a model."""

    slots: int = 1
    load_seconds: float = 5
    # To read one token of a prompt.
    reading_seconds: float = 0.001


class Stage(Enum):
    WAITING = auto()
    PLANNED = auto()
    SENT = auto()
    # It has been told to stop, and will wait again.
    RECALLED = auto()


@dataclass(eq=False)
class Lane:
    """The work for one model."""

    model: Model
    pace: Pace = field(default_factory=Pace)
    # Stands for the load that `pace` was worked out for.
    paced_for: object = None
    # The most replies that have been seen to run at once.
    seen_slots: int = 1
    # In the order in which they were let in.
    turns: list["Turn"] = field(default_factory=list)
    clients: dict[str, "Client"] = field(default_factory=dict)
    # The models that have to leave for it, and when that was found.
    rivals: frozenset[Model] = frozenset()
    rivals_at: float = 0
    # With no reading, those that it was seen to take turns with.
    seen_rivals: frozenset[Model] = frozenset()
    # When its last turn ended, and that turn's class.
    ended_at: float = -FORGOTTEN_SECONDS
    last_priority: Priority = Priority.BATCH
    loaded_at: float = -FORGOTTEN_SECONDS
    # A stream was hung up on, and no reply has begun since. Now and then Ollama never frees such a slot.
    may_be_wedged: bool = False
    rests_until: float = 0

    @property
    def slots(self) -> int:
        return max(self.pace.slots, self.seen_slots)

    def heads(self) -> list["Turn"]:
        return [client.waiting[0] for client in self.clients.values() if client.waiting]

    def present(self, now: float) -> list["Turn"]:
        """Those that hold a slot or are next for one."""
        return [turn for turn in self.turns if turn.read_at is None or now - turn.read_at < STALLED_SECONDS]

    def best_priority(self, now: float) -> Priority | None:
        """Of the work that it has or is about to get. None if there is none."""
        is_lingering = now - self.ended_at < min(_LONGEST_LINGER_SECONDS, self.pace.load_seconds)
        work = [*self.present(now), *(head for head in self.heads() if head.rests_until <= now)]
        return min([*(turn.priority for turn in work), *[self.last_priority] * is_lingering], default=None)


@dataclass(eq=False)
class Client:
    habits: Habits
    waiting: deque["Turn"] = field(default_factory=deque)


@dataclass(eq=False)
class Turn:
    """One request, from its arrival to its end."""

    id: str
    caller: Caller
    lane: Lane
    client: Client
    number: int
    # Since when it has been waiting, and how long it had waited before that.
    waits_since: float
    waited_seconds: float = 0
    # The part of this wait that its own plan took.
    planned_seconds: float = 0
    stage: Stage = Stage.WAITING
    rests_until: float = 0
    # It rests because another model is to be loaded first, and no longer than that takes.
    awaits_a_load: bool = False
    admitted_at: float = 0
    was_overdue: bool = False
    # When it is taken to have got a slot, and when its first and its latest words came.
    started_at: float | None = None
    spoke_at: float | None = None
    heard_at: float = 0
    # When its client last took a line, if that has not asked for the next.
    read_at: float | None = None
    is_loading: bool = False
    # No reading tells whether its model fits beside the others.
    loads_blindly: bool = False
    yields: int = 0
    prompt_tokens: int = 0
    lines: int = 0
    # 0 unless the reply is likely to reach its limit.
    expected_lines: int = 0
    # How long it may write with nothing to be heard, as a whole answer or a tool call does.
    silent_seconds: float = 0
    resumption: Callable[[], Resumption] = lambda: Resumption.STARTS_AGAIN

    @property
    def priority(self) -> Priority:
        is_a_batch = not self.caller.is_known and self.client.habits.is_a_batch
        return Priority.BATCH if is_a_batch else self.caller.priority

    @property
    def is_harmless_to_stop(self) -> bool:
        return self.resumption() in (Resumption.STARTS_AGAIN, Resumption.GOES_ON)

    def is_overdue(self, now: float) -> bool:
        if self.stage is not Stage.WAITING:
            return self.was_overdue
        has_the_card = any(turn.client is self.client for turn in self.lane.turns)
        return now - self.client.habits.served_at >= PATIENCE_SECONDS and not has_the_card

    def rank(self, now: float) -> tuple[int, float, int]:
        if self.is_overdue(now):
            return -1, self.client.habits.served_at, self.number
        running = (now - turn.started_at for turn in self.lane.turns if turn.client is self.client and turn.started_at)
        return self.priority, self.client.habits.used_seconds(now) + sum(running), self.number

    def seconds_left(self, now: float) -> float:
        """A reply that has run longer than its client's usual ones is taken to be half done."""
        seconds = now - (self.spoke_at or self.started_at or now)
        by_its_limit = seconds * (self.expected_lines - self.lines) / self.lines / 2 if self.lines > 1 else 0
        return max(self.client.habits.usual_seconds - seconds, seconds, by_its_limit)

    def seconds_to_resume(self, now: float) -> float:
        if self.resumption() is Resumption.STARTS_AGAIN:
            return now - (self.started_at or now)
        return (self.prompt_tokens + self.lines) * self.lane.pace.reading_seconds
