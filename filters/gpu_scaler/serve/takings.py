"""What each running game holds of the cards. No I/O, and no clock.

The driver's figure for a game's own processes goes first. Where it gives none, what the cards have lost
since the games began, but for what the tenants keep, is put down to the game that started last.
"""

import math
from collections.abc import Mapping

from gpu_scaler.core.memory.series import STEADY_SECONDS
from gpu_scaler.core.state.holders import Programs
from gpu_scaler.core.state.holds import holds_of
from gpu_scaler.core.state.ledger import HoldKind
from gpu_scaler.core.state.view import MachineView
from gpu_scaler.core.steps.preempt import WATCH_OWNER
from gpu_scaler.serve.needs import LEAST_GAME_BYTES, MOST_GAME_BYTES, Run

# Free memory lags behind the exit of a process.
_FREEING_SECONDS = 2
# With less than this free beside a model, a game may have made do with less than it wanted.
_CROWDED_BYTES = LEAST_GAME_BYTES


def _kept_bytes(view: MachineView) -> int:
    return sum(each.kept_bytes for each in view.ledger.tenants.values())


def _total_bytes(view: MachineView) -> int:
    return sum(card.total_bytes for card in view.observation.reading or ())


def _beside_the_tenants(view: MachineView, left_bytes: int) -> int:
    """What other programs hold. A tenant may have let go unseen, so it is never less than they have ever held."""
    least_bytes = _total_bytes(view) - max(left_bytes, view.most_left_lately(math.inf))
    return max(least_bytes, _total_bytes(view) - left_bytes - _kept_bytes(view))


def _unlisted_bytes(view: MachineView, programs: Programs) -> int:
    return _total_bytes(view) - view.free_bytes - sum(sum(on_a_card.values()) for on_a_card in programs.values())


def _by_name(programs: Programs, name: str) -> int:
    return sum(on_a_card.get(name, 0) for on_a_card in programs.values())


class Takings:
    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}
        # What programs that are neither games nor tenants hold, and when that was last known.
        self._others_bytes, self._measured_at = 0, -math.inf
        self._ended_at = -math.inf
        # What Ollama last listed, and when that last fell.
        self._listed_bytes, self._unloaded_at = 0, -math.inf

    def end(self, name: str, now: float) -> Run:
        if (run := self.runs.pop(name)).held_bytes >= LEAST_GAME_BYTES:
            self._ended_at = now
        return run

    def _growing(self, now: float) -> list[str]:
        """Those that may be taking memory, the latest to start first."""
        names = (name for name, run in self.runs.items() if run.may_take_memory(now))
        return sorted(names, key=lambda name: -self.runs[name].started_at)

    def shares(self, view: MachineView, programs: Programs, now: float) -> Mapping[str, int]:
        """By name. `programs` has each game's processes under that name, where the driver tells of them."""
        told = {name: size for name in self.runs if (size := _by_name(programs, name))}
        untold = [name for name in self._growing(now) if name not in told]
        shares = {name: self.runs[name].held_bytes for name in untold}
        if untold and not holds_of(view.ledger, HoldKind.JOB) and now - self._measured_at < STEADY_SECONDS:
            lost_bytes = _beside_the_tenants(view, sum(view.left_bytes())) - self._others_bytes - sum(told.values())
            spare_bytes = max(0, min(lost_bytes, _unlisted_bytes(view, programs)))
            for name in reversed(untold):
                shares[name] = spare_bytes if name == untold[0] else min(shares[name], spare_bytes)
                spare_bytes -= shares[name]
        return shares | told

    def measure(self, view: MachineView, programs: Programs, now: float) -> None:
        if view.observation.listed_bytes < self._listed_bytes:
            self._unloaded_at = now
        self._listed_bytes = view.observation.listed_bytes
        if not view.observation.reading or view.has_caught_a_load or now - self._ended_at < _FREEING_SECONDS:
            return
        has_a_job = bool(holds_of(view.ledger, HoldKind.JOB))
        # A model leaves Ollama's list before it leaves the card, and its memory would pass for a program's meanwhile.
        is_freeing = now - self._unloaded_at < _FREEING_SECONDS
        growing = [name for name in self._growing(now) if not _by_name(programs, name)]
        if not has_a_job:
            self._follow_the_others(view, now)
        for name, size_bytes in self.shares(view, programs, now).items():
            run = self.runs[name]
            has_grown = size_bytes >= run.peak_bytes + LEAST_GAME_BYTES
            is_in_doubt = (has_grown and len(growing) > 1) or (has_a_job and run.is_starting(now))
            run.is_singled_out &= not (name in growing and is_in_doubt)
            run.was_crowded |= view.free_bytes < _CROWDED_BYTES and any(model.most_bytes for model in view.models())
            run.most_bytes = min(MOST_GAME_BYTES, max(card.total_bytes for card in view.observation.reading))
            run.note(min(size_bytes, run.held_bytes) if is_freeing and name in growing else size_bytes, now)
        if not (has_a_job or is_freeing):
            self._follow_the_resting(view, programs, now)
        if not growing:
            # Whatever else has come is no game's, so the next one is measured from its own start.
            self._measured_at = -math.inf

    def _follow_the_resting(self, view: MachineView, programs: Programs, now: float) -> None:
        untold = [run for name, run in self.runs.items() if not _by_name(programs, name)]
        unnamed_bytes = min(_beside_the_tenants(view, sum(view.left_bytes())), _unlisted_bytes(view, programs))
        for run in untold:
            if not run.may_take_memory(now):
                run.note_unnamed(max(0, unnamed_bytes - sum(each.held_bytes for each in untold)))

    def _follow_the_others(self, view: MachineView, now: float) -> None:
        """A game is found a moment after it has started, so the first look goes back a little."""
        held_bytes = _beside_the_tenants(view, sum(view.left_bytes()))
        if now - self._measured_at >= STEADY_SECONDS:
            # With nobody watching, the last point of the series may be hours old.
            is_followed = WATCH_OWNER in view.ledger.holds
            before_bytes = (
                _beside_the_tenants(view, view.most_left_lately(STEADY_SECONDS)) if is_followed else held_bytes
            )
            games_bytes = sum(run.held_bytes for run in self.runs.values())
            self._others_bytes = max(0, min(before_bytes, held_bytes) - games_bytes)
        elif not _kept_bytes(view):
            self._others_bytes = min(self._others_bytes, held_bytes)
        self._measured_at = now
