"""Telling people from background work: by what is stated, by what is known, and otherwise by what a client does."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

from gpu_scaler.core.settings.names import model_key
from gpu_scaler.core.settings.priorities import Priority

# Nobody has more than this many questions out at once, or asks again this soon after each answer for long.
_MOST_OUT = 4
_PAUSE_SECONDS, _LEAST_LOOP_REPLIES, _LEAST_LOOP_SECONDS = 3, 3, 5
_HALF_LIFE_SECONDS = 60


@dataclass(frozen=True)
class Caller:
    # It stands for all that tells one client from another, and gives none of that away.
    name: str
    priority: Priority = Priority.PERSON
    # Otherwise its behaviour can show it to be a batch.
    is_known: bool = False
    # By a header or a setting, which nothing else overrules.
    is_stated: bool = False
    # What the page of `serve` calls it.
    label: str = ""

    def stated(self, priority: Priority | None) -> "Caller":
        """A title stays behind its chat."""
        if priority is None or self.is_stated or (priority is Priority.PERSON and self.priority is Priority.TASK):
            return self
        return replace(self, priority=priority, is_known=True, is_stated=True)

    def under(self, rules: Iterable[tuple[str, Priority]], model: str, labels: Iterable[str]) -> "Caller":
        """A rule for the client goes before one for the model. It names a label, or a program in a user agent."""
        words = {word for label in labels for word in (label.lower(), *label.lower().replace("/", " ").split())}
        matches = [priority for name, priority in rules if name in words]
        matches += [priority for name, priority in rules if model_key(name) == model_key(model)]
        return self.stated(next(iter(matches), None))


def name_for(*signs: object) -> str:
    return hashlib.sha256(repr(signs).encode()).hexdigest()[:16]


@dataclass
class Habits:
    """What one client has lately done with one model."""

    # When it was last answered, or began to wait.
    served_at: float
    out: int = 0
    usual_seconds: float = 0
    _used_seconds: float = 0
    _used_at: float = 0
    # Since it last paused: its whole replies, their seconds, and the seconds between them.
    _replies: int = 0
    _busy_seconds: float = 0
    _idle_seconds: float = 0
    _has_flooded: bool = False

    @property
    def is_a_batch(self) -> bool:
        is_looping = self._replies >= _LEAST_LOOP_REPLIES and self._busy_seconds >= _LEAST_LOOP_SECONDS
        return self._has_flooded or (is_looping and self._busy_seconds > self._idle_seconds)

    def used_seconds(self, now: float) -> float:
        """Of the card, with earlier ones counting for less."""
        return self._used_seconds * float(0.5 ** (max(0, now - self._used_at) / _HALF_LIFE_SECONDS))

    def note_request(self, now: float) -> None:
        if not self.out:
            self._idle_seconds += now - self.served_at
            if now - self.served_at > _PAUSE_SECONDS:
                self._replies, self._busy_seconds, self._idle_seconds, self._has_flooded = 0, 0, 0, False
            self.served_at = now
        self.out += 1
        # A person's requests pile up too, if they are kept waiting.
        self._has_flooded |= self.out > _MOST_OUT and now - self.served_at < _PAUSE_SECONDS

    def note_use(self, seconds: float, load_seconds: float, is_whole: bool, now: float) -> None:
        """A request that is given up is no part of a loop: autocomplete and impatient people do that."""
        self._used_seconds, self._used_at = self.used_seconds(now) + seconds, now
        if is_whole:
            self._replies, self._busy_seconds = self._replies + 1, self._busy_seconds + seconds
            reply_seconds = max(0, seconds - load_seconds)
            self.usual_seconds = 0.7 * (self.usual_seconds or reply_seconds) + 0.3 * reply_seconds
