"""When each pinned model is next seen to. core/steps/pins.py decides how it is loaded."""

import asyncio
import math
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field

from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.state.holds import OF_A_PROGRAM, holds_of
from gpu_scaler.core.state.keep_alive import needs_renewal
from gpu_scaler.core.state.ledger import Backoff, HoldKind
from gpu_scaler.core.state.observation import Observation, Request
from gpu_scaler.core.steps.events import PinDue
from gpu_scaler.core.steps.records import PinBlocked
from gpu_scaler.faults import failing_open, note_mended, report_fault
from gpu_scaler.service.executor import Executor, Tell
from gpu_scaler.service.machine import Server

_TRY_AGAIN_SECONDS, _PUSHED_OUT_SECONDS = 120, 600
_RETURN_SECONDS = 3


@dataclass
class _PinHistory:
    """Of one pin on one server, in this worker."""

    is_on_its_way: bool = False
    # After it could not be loaded.
    backoff: Backoff = field(default_factory=Backoff)
    loaded_at: float = -math.inf
    # The model beside which it was last loaded into what was left, if any.
    squeezed_by: str = ""

    def may_spread_out(self, server: str, name: str, asked: str, observation: Observation) -> bool:
        """It is partly in RAM for the sake of a model that has left since, and is not about to come back."""
        row = observation.row_of(server, name)
        has_left = self.squeezed_by not in ("", asked) and not observation.row_of(server, self.squeezed_by)
        return has_left and row is not None and row.vram_bytes < row.size_bytes


class Pins:
    """Of all servers."""

    def __init__(self) -> None:
        self._histories: dict[tuple[str, str], _PinHistory] = defaultdict(_PinHistory)
        # By server. A request that comes while a pin is on its way has to be placed beside it too.
        self._loading: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def _due(self, request: Request, server: Server, observation: Observation) -> list[str]:
        now, pins = time.time(), request.valves.pins

        def is_due(name: str) -> bool:
            history, row = self._histories[server.key, name], observation.row_of(server.key, name)
            if name == request.model or history.is_on_its_way or history.backoff.holds_back(time.monotonic()):
                return False
            is_kept = row is not None and not needs_renewal(row, observation.listings[server.key], pins, now)
            return not is_kept or history.may_spread_out(server.key, name, request.model, observation)

        return list(filter(is_due, pins)) if server.key in observation.listings else []

    async def load_due(self, request: Request, server: Server, observation: Observation, tell: Tell | None) -> bool:
        """Before a request is placed. Returns whether there was anything to do."""
        loading = self._loading[server.key]
        has_to_wait = loading.locked()
        if not (has_to_wait or self._due(request, server, observation)):
            return False
        holds = holds_of(await server.machine.ledger(server), HoldKind.GROWTH, *OF_A_PROGRAM)
        if any(hold.until > time.time() for hold in holds.values()):
            return False
        async with loading:
            observation = await server.machine.look(server, request.model) if has_to_wait else observation
            has_acted = has_to_wait
            for name in self._due(request, server, observation):
                obstacle = await self._see_to(name, request, server, observation, may_evict=True)
                has_acted |= obstacle is not None
                if obstacle and tell:
                    await tell(obstacle)
        return has_acted

    async def load_beside(self, request: Request, server: Server, observation: Observation) -> None:
        """While its model answers. Ollama may hold a load back until that reply has been read, so the wait is short."""

        async def load_all(names: list[str]) -> None:
            with failing_open("cannot bring back a pinned model"):
                for name in names:
                    await self._see_to(name, request, server, observation, may_evict=False)

        if due := self._due(request, server, observation):
            await asyncio.wait([server.machine.keep(load_all(due))], timeout=_RETURN_SECONDS)

    async def _see_to(
        self, name: str, chat: Request, server: Server, observation: Observation, may_evict: bool
    ) -> str | None:
        """Loads the pin or renews its stay. It returns what `_load` does."""
        history, subject = self._histories[server.key, name], f"pinned model {name!r} on {server.key}"
        history.is_on_its_way = True
        try:
            obstacle = await self._load(name, chat, server, observation, may_evict)
        finally:
            history.is_on_its_way = False
        if obstacle:
            history.backoff.strike(time.monotonic(), _TRY_AGAIN_SECONDS)
            report_fault(subject, obstacle, "Unpin it, in the valve 'Pinned models' or with gpu-scaler unpin.")
        elif obstacle is not None:
            history.loaded_at, history.backoff = time.monotonic(), Backoff()
            note_mended(subject)
        return obstacle

    async def _load(
        self, name: str, chat: Request, server: Server, observation: Observation, may_evict: bool
    ) -> str | None:
        """What stands in the way, if anything. None if this server lacks the model, which another one may have."""
        history, is_loaded = self._histories[server.key, name], observation.row_of(server.key, name) is not None
        if not is_loaded and await server.catalog.lacks(server.client, name):
            return None
        executor = Executor.for_the_cards(uuid.uuid4().hex[:12], chat.valves, server, name)
        await executor.look()
        was_pushed_out = not is_loaded and time.monotonic() - history.loaded_at < _PUSHED_OUT_SECONDS
        if was_pushed_out and not observation.reading:
            # With no reading, room cannot be left for it, and it and the chat model would push each other out in turn.
            cause = "does not fit beside the other models, or OLLAMA_MAX_LOADED_MODELS is too low"
            return f"Pinned model {name} {cause}. Unpin it, or set a GPU source"
        spreads_out = may_evict and history.may_spread_out(server.key, name, chat.model, observation)
        if spreads_out or not is_loaded:
            history.squeezed_by = "" if may_evict else chat.model
        return await _play_pin(executor, PinDue(executor.request, may_evict, spreads_out))


async def _play_pin(executor: Executor, event: PinDue) -> str:
    executor.keep_holding()
    try:
        records = await executor.play(event)
    except UpstreamError as error:
        return f"Pinned model {event.request.model} does not load: {error.failure.text[:200]}"
    finally:
        await asyncio.shield(executor.release())
    return next((record.text for record in records if isinstance(record, PinBlocked)), "")
