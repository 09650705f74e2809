"""Every server as it was last seen, so that a request has to look only at the one that it goes to."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import replace

from gpu_scaler.core.forecast import ServerSummary, summary_of
from gpu_scaler.core.view import MachineView

# The first request waits this long at most to hear from the servers.
_FIRST_LOOK_SECONDS = 0.6
_UNSEEN = ServerSummary()


class Summaries:
    def __init__(self) -> None:
        self._summaries: dict[str, ServerSummary] = {}
        self._listing_since: dict[str, float] = {}
        self._waited_for: set[str] = set()

    def summary(self, key: str) -> ServerSummary:
        return self._summaries.get(key, _UNSEEN)

    @property
    def has_seen_several(self) -> bool:
        return len(self._summaries) > 1

    @property
    def has_any_model(self) -> bool:
        return any(summary.loaded or summary.requests for summary in self._summaries.values())

    def listing_since(self, key: str) -> float | None:
        """When it was first seen to list its models after its last silence. None if it has not been."""
        return self._listing_since.get(key)

    def keep_only(self, keys: Collection[str]) -> None:
        self._summaries = {key: summary for key, summary in self._summaries.items() if key in keys}

    async def wait_for(self, keys: Collection[str]) -> None:
        """Once for each server."""
        deadline, new = time.monotonic() + _FIRST_LOOK_SECONDS, set(keys) - self._waited_for
        while new - self._summaries.keys() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self._waited_for |= new

    def note(self, view: MachineView) -> ServerSummary:
        self._summaries[view.request.server] = summary = summary_of(view)
        self._listing_since.setdefault(view.request.server, view.observation.at)
        return summary

    def note_answer(self, key: str, asked_at: float) -> None:
        """It lists nothing, and may want a user's own session. What requests have seen there is all that is known."""
        self._summaries[key] = replace(self.summary(key), seen_at=asked_at, answers=True)

    def note_silence(self, key: str, asked_at: float) -> None:
        """It may have come back while this question was waiting."""
        if not (known := self.summary(key)).seen_at > asked_at:
            self._summaries[key] = ServerSummary(seen_at=asked_at, answers=False, paces=known.paces)
            self._listing_since.pop(key, None)

    def note_end(self, key: str, request: str) -> None:
        if request in (known := self.summary(key)).requests:
            self._summaries[key] = replace(known, requests=known.requests - {request})
