"""The least and the most that was free on each card, over any stretch of time up to now."""

import math
from collections import defaultdict, deque
from dataclasses import replace

from gpu_scaler.core.cards import Reading

_MAX_STEPS = 1024


class History:
    def __init__(self) -> None:
        # Per card and sign, (time, free bytes times the sign), rising: all that the minimum of any stretch needs.
        self._steps: dict[tuple[str, int], deque[tuple[float, int]]] = defaultdict(lambda: deque(maxlen=_MAX_STEPS))
        # From this time on, the readings followed each other closely enough to show any program that came and went.
        self.unbroken_since = math.inf
        self._latest_at: float | None = None

    def add(self, at: float, reading: Reading, longest_gap_seconds: float = math.inf) -> None:
        if self._latest_at is not None and at < self._latest_at:
            # The clock was set back.
            self._steps.clear()
        if self._latest_at is None or not 0 <= at - self._latest_at <= longest_gap_seconds:
            self.unbroken_since = at
        self._latest_at = at
        for card in reading:
            for sign in (1, -1):
                steps = self._steps[card.id, sign]
                while steps and steps[-1][1] >= sign * card.free_bytes:
                    steps.pop()
                steps.append((at, sign * card.free_bytes))

    def extremes_since(self, start: float, latest: Reading) -> tuple[Reading, Reading]:
        """The cards at their fullest, and at their emptiest."""

        def extreme(sign: int) -> Reading:
            cards = []
            for card in latest:
                now = sign * card.free_bytes
                then = next((free for at, free in self._steps.get((card.id, sign), ()) if at >= start), now)
                cards.append(replace(card, free_bytes=sign * min(now, then)))
            return tuple(cards)

        return extreme(1), extreme(-1)
