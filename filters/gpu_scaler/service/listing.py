"""Asking an Ollama which models it has loaded, and when not to.

Before 0.32.4, /api/ps reads Ollama's table of models without a lock, and Ollama exits if a model is put in or taken out
just then. So such a version is not asked while one of our requests is loading a model, nor as a model's time runs out.
`OllamaClient.unload` sees to the moment of an unload. What other clients load and unload cannot be foreseen.
"""

import asyncio
import time
from collections.abc import Sequence

from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.state.holds import LOADING, OF_A_REQUEST, holds_of
from gpu_scaler.core.state.ledger import HoldKind, Ledger
from gpu_scaler.ollama.client import QUICK_SECONDS, OllamaClient

# A model is put into the table this soon after a load has begun, and is out of it this soon after its time.
_ARRIVING_SECONDS, _LEAVING_SECONDS = 5, 1
# For a question that is on its way.
_ASKING_SECONDS = 0.1
_PATIENT_SECONDS = 3 * QUICK_SECONDS


class OldListing(list[Resident]):
    """It stands in for an answer, at a moment when Ollama must not be asked."""


class Listing:
    """Of one server."""

    def __init__(self, key: str) -> None:
        self._key, self._answered_at = key, 0.0
        # None until it has answered, and once it has failed to.
        self.latest: Sequence[Resident] | None = None

    def _is_overdue(self, row: Resident) -> bool:
        """It leaves when its request ends, as under `keep_alive: 0`."""
        return 0 < row.expires_at <= self._answered_at

    def has_to_do(self, ledger: Ledger, asker: str, is_awaited: bool) -> bool:
        """Whether the latest answer has to do. A request that is loading a model knows when that has arrived."""
        own = {owner: hold for owner, hold in holds_of(ledger, *OF_A_REQUEST).items() if hold.place == self._key}
        loads = {owner: hold for owner, hold in own.items() if hold.kind in LOADING}
        if self.latest is None or asker in loads:
            return False
        if is_awaited:
            return any(time.time() - hold.since < _ARRIVING_SECONDS for hold in loads.values())
        return bool(loads) or (bool(own) and any(map(self._is_overdue, self.latest)))

    def without_reloads(self, ledger: Ledger) -> OldListing:
        """The latest answer, but for the models that Ollama has since taken out to load them anew."""
        server, loads = ledger.servers[self._key], holds_of(ledger, HoldKind.LOAD).values()

        def is_reloading(row: Resident) -> bool:
            own = (each for each in loads if each.place == self._key and each.model in server.models)
            starts = (each.since for each in own if server.models[each.model] is server.state_of(row))
            return min(starts, default=0) >= self._answered_at

        return OldListing(row for row in self.latest or () if not is_reloading(row))

    async def let_models_leave(self, ledger: Ledger, is_awaited: bool) -> None:
        server, rows = ledger.servers[self._key], self.latest or ()
        times = [row.expires_at for row in rows if not self._is_overdue(row)]
        times += [server.state_of(row).used_at for row in rows if self._is_overdue(row) and not is_awaited]
        waits = (at + _LEAVING_SECONDS - time.time() for at in times if at < time.time() + _ASKING_SECONDS)
        if (seconds := max(waits, default=0)) > 0:
            await asyncio.sleep(seconds)

    async def ask(self, client: OllamaClient, is_awaited: bool) -> list[Resident]:
        """What makes room cannot do without the list, and so waits longer for a server that is slow but there."""
        try:
            rows = await (client.residents() if is_awaited else _patiently(client))
        except Exception:
            self.latest = None
            raise
        self.latest, self._answered_at = rows, time.time()
        return rows


async def _patiently(client: OllamaClient) -> list[Resident]:
    asking = asyncio.create_task(client.residents(_PATIENT_SECONDS))
    try:
        await asyncio.wait([asking], timeout=QUICK_SECONDS / 2)
        if asking.done() or await client.answers(QUICK_SECONDS / 2) or asking.done():
            return await asking
        raise TimeoutError(f"Ollama did not answer in {QUICK_SECONDS:g} s")
    finally:
        asking.cancel()
