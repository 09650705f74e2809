"""Keeps a request's lease and claim alive for as long as it runs."""

import asyncio
from collections.abc import Awaitable, Callable

from gpu_scaler.faults import failing_open
from gpu_scaler.transitions.leases import LEASE_SECONDS

# Two hours, after which a request is taken to have been lost track of.
_MAX_RENEWALS = 720


class Lease:
    def __init__(self, renew: Callable[[], Awaitable[object]]) -> None:
        self._renew = renew
        self._renewing: asyncio.Task[None] | None = None

    @property
    def is_held(self) -> bool:
        return self._renewing is not None

    def hold(self) -> None:
        self._renewing = self._renewing or asyncio.create_task(self._keep_renewing())

    def drop(self) -> None:
        if self._renewing:
            self._renewing.cancel()
        self._renewing = None

    async def _keep_renewing(self) -> None:
        for _ in range(_MAX_RENEWALS):
            await asyncio.sleep(LEASE_SECONDS / 3)
            with failing_open("cannot renew a lease"):
                await self._renew()
