"""What a game is expected to take, and what is learned from a run of it. No I/O, and no clock.

A program's folder is only a reason to expect something. What it is seen to take overrules that:

- One that is not known gets all that a game could take while it starts. If it has then taken nothing, it gets nothing.
- One that has taken over half of that is past its menu, and gets what it takes as soon as that stays level.
- One that has taken less may still be in its menu, so for ten minutes it keeps two thirds.
- One that has given its memory back, as when only its launcher is left, gets nothing.
- A run that may have ended in the menu is not believed by itself.
"""

import math
from dataclasses import dataclass

from gpu_scaler.core.state.ledger import Document
from gpu_scaler.core.state.view import LEAST_TENANT_BYTES
from vram_estimator.units import GIB

# No game takes more, however large the card is.
MOST_GAME_BYTES = 24 * GIB
# A program that holds less draws no game.
LEAST_GAME_BYTES = LEAST_TENANT_BYTES
_STARTING_SECONDS, _LEVEL_SECONDS, _MENU_SECONDS = 45, 10, 600
_MARGIN_PERCENT = 10
# While memory is set aside, no pin is loaded and no model comes back. A smaller program's margin is not worth that.
_LEAST_LASTING_BYTES = GIB
_RUNS_KEPT, _MOST_GAMES = 3, 1000


class Games(Document):
    """By name, in small letters."""

    # What it is believed to take.
    need_bytes: dict[str, int] = {}  # noqa: RUF012
    # The most that it took in each of its last runs that say something. Version 0.2.0 kept none.
    peaks_bytes: dict[str, list[int]] = {}  # noqa: RUF012


def _with_margin(size_bytes: int) -> int:
    return size_bytes * (100 + _MARGIN_PERCENT) // 100


@dataclass
class Run:
    """Of one game. Its times are on one monotonic clock."""

    # When it began, and when its latest program did. That is long ago for one that ran before `serve`.
    began_at: float
    started_at: float
    need_bytes: int | None = None
    # Whether `need_bytes` rests on runs that are on record, and so may be held to against the evidence for a while.
    is_proven: bool = False
    # All that a game could take of these cards.
    most_bytes: int = MOST_GAME_BYTES
    held_bytes: int = 0
    peak_bytes: int = 0
    grew_at: float = -math.inf
    # Since when it has held little of its peak.
    let_go_at: float = math.inf
    # The least that programs with no name have held since it last seemed to want memory.
    least_unnamed_bytes: float = math.inf
    # Its memory could be told from that of every other program, from its start on.
    is_singled_out: bool = True
    # It had hardly any room beside a model, and may have made do with less than it wanted.
    was_crowded: bool = False

    def note(self, held_bytes: int, now: float) -> None:
        if held_bytes > self.peak_bytes + LEAST_GAME_BYTES // 4:
            self.grew_at = now
        self.held_bytes, self.peak_bytes = held_bytes, max(self.peak_bytes, held_bytes)
        self.let_go_at = min(self.let_go_at, now) if self.has_let_go else math.inf

    def note_unnamed(self, size_bytes: int) -> None:
        """What programs with no name take while it seems to rest may be its own, if it is slow to start."""
        self.least_unnamed_bytes = min(self.least_unnamed_bytes, size_bytes)
        self.is_singled_out &= size_bytes - self.least_unnamed_bytes < _LEAST_LASTING_BYTES

    @property
    def has_let_go(self) -> bool:
        return self.peak_bytes >= LEAST_GAME_BYTES and self.held_bytes < min(self.peak_bytes // 2, _LEAST_LASTING_BYTES)

    def is_starting(self, now: float) -> bool:
        return now - self.started_at < _STARTING_SECONDS

    def may_be_in_its_menu(self, now: float) -> bool:
        return now - self.started_at < _MENU_SECONDS

    @property
    def _is_large(self) -> bool:
        return 2 * self.peak_bytes > self.most_bytes

    def _least_bytes(self, now: float) -> int:
        return LEAST_GAME_BYTES if self.may_be_in_its_menu(now) else _LEAST_LASTING_BYTES

    def may_take_memory(self, now: float) -> bool:
        is_expected = self.is_proven and (self.need_bytes or 0) >= LEAST_GAME_BYTES
        is_slow_to_start = is_expected and self.may_be_in_its_menu(now) and self.peak_bytes < LEAST_GAME_BYTES
        is_playing = self.held_bytes >= self._least_bytes(now) and now - self.let_go_at < _STARTING_SECONDS
        return self.is_starting(now) or is_slow_to_start or is_playing

    def expected_bytes(self, now: float) -> int:
        """In all, with what it holds already. 0 if nothing is to be set aside."""
        if not self.may_take_memory(now):
            return 0
        seen_bytes, is_early = _with_margin(self.peak_bytes), self.may_be_in_its_menu(now)
        if self.need_bytes is not None and self.need_bytes <= self.most_bytes and (self.is_proven or is_early):
            size_bytes = max(seen_bytes, _with_margin(self.need_bytes))
        elif self.is_starting(now) and not (self._is_large and now - self.grew_at >= _LEVEL_SECONDS):
            size_bytes = self.most_bytes
        else:
            size_bytes = max(seen_bytes, self.most_bytes * 2 // 3 if is_early and not self._is_large else 0)
        return size_bytes if size_bytes >= self._least_bytes(now) else 0

    def teach(self, games: Games, name: str, now: float) -> None:
        has_played = now - self.began_at >= _MENU_SECONDS
        # It may have been refused its memory.
        has_failed_to_start = not has_played and self.peak_bytes < min(LEAST_GAME_BYTES, (self.need_bytes or 0) // 2)
        if self.was_crowded or (has_failed_to_start and self.is_singled_out):
            games.need_bytes.pop(name, None)
            games.peaks_bytes.pop(name, None)
        if self.was_crowded or not self.is_singled_out:
            return
        earlier_bytes = games.need_bytes.pop(name, None)
        if self._is_large or has_played:
            peaks = games.peaks_bytes[name] = [*games.peaks_bytes.pop(name, []), self.peak_bytes][-_RUNS_KEPT:]
            bears_it_out = earlier_bytes is not None and earlier_bytes <= _with_margin(self.peak_bytes)
            if self._is_large or len(peaks) > 1 or bears_it_out:
                games.need_bytes[name] = max(peaks)
        elif earlier_bytes is not None:
            games.need_bytes[name] = max(earlier_bytes, self.peak_bytes)
        games.need_bytes = dict(list(games.need_bytes.items())[-_MOST_GAMES:])
        games.peaks_bytes = dict(list(games.peaks_bytes.items())[-_MOST_GAMES:])
