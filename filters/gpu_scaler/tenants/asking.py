"""Asking tenants what they hold and to let go, so that one that is slow or stubborn holds nobody up twice."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import httpx

from gpu_scaler.background import in_the_background
from gpu_scaler.core.memory.series import CALM_RANGE_BYTES
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.ledger import Backoff
from gpu_scaler.core.state.observation import Observation, Occupant, Survey
from gpu_scaler.core.state.view import LEAST_TENANT_BYTES
from gpu_scaler.faults import CHECKED_BY_THE_STATUS, failing_open
from gpu_scaler.tenants.tenant import Holdings, Tenant

ResultT = TypeVar("ResultT")
# One that has not answered is left alone for this many times as long as that took, and at least for a moment.
_SILENCE_FACTOR, _LEAST_SILENT_SECONDS = 5, 0.25
_STUBBORN_SECONDS = 60
_LOOK_SECONDS, _SETTLING_SECONDS, _FIRST_SIGN_SECONDS, _FREEING_SECONDS = 0.1, 0.3, 1, 15
# For a chat, if the tenant admits to a little while other programs hold much. ComfyUI counts only a small pool.
_LATE_SIGN_SECONDS = 12

FindTenants = Callable[[AdminValves], Awaitable[Sequence[Tenant]]]
Look = Callable[[], Awaitable[Observation]]


class Tenants:
    def __init__(self, find: FindTenants) -> None:
        self._find = find
        self._known: dict[str, Tenant] = {}
        self._silent: dict[str, Backoff] = defaultdict(Backoff)
        self._stubborn: dict[str, Backoff] = defaultdict(Backoff)
        self._letting_go: dict[str, asyncio.Task[int | None]] = {}

    async def everywhere(self, valves: AdminValves) -> list[Tenant]:
        with failing_open("cannot find the other programs on the card"):
            self._known = {tenant.key: tenant for tenant in await self._find(valves)} if valves.share_gpu else {}
        return list(self._known.values())

    async def beside(self, servers: Collection[str], valves: AdminValves) -> list[Tenant]:
        return [tenant for tenant in await self.everywhere(valves) if any(map(tenant.is_beside, servers))]

    async def ask(self, tenant: Tenant, question: Callable[[], Awaitable[ResultT]]) -> ResultT | None:
        """None if it does not answer. One that is not running is usual, and no fault."""
        if self._silent[tenant.key].holds_back(started := time.monotonic()):
            return None
        subject = f"cannot ask {tenant.label} at {tenant.key}"
        with failing_open(subject, remedy=CHECKED_BY_THE_STATUS), suppress(httpx.ConnectError):
            answer = await question()
            self._silent.pop(tenant.key, None)
            return answer
        now = time.monotonic()
        self._silent[tenant.key].strike(now, max(_LEAST_SILENT_SECONDS, _SILENCE_FACTOR * (now - started)))
        return None

    async def survey(self, tenants: Sequence[Tenant], listed_bytes: int) -> Survey:
        """`listed_bytes` is what Ollama's models hold."""
        surveys = await asyncio.gather(*(self.ask(each, partial(_survey_of, each, listed_bytes)) for each in tenants))
        occupants = tuple(occupant for each in surveys if each for occupant in each.occupants)
        return Survey(occupants=occupants, card=next((each.card for each in surveys if each and each.card), None))

    async def have_let_go(self, occupant: Occupant, look: Look, patience_seconds: float | None) -> int | None:
        """What the cards gain by it. None if it keeps its memory, or for longer than it is worth waiting."""
        tenant = self._known.get(occupant.tenant)
        if not tenant or self._stubborn[tenant.key].holds_back(time.monotonic()):
            return None
        if not (task := self._letting_go.get(occupant.key)) or task.done():
            task = self._letting_go[occupant.key] = in_the_background(
                self._or_none(tenant, occupant, look, bool(patience_seconds))
            )
        has_refused_before = patience_seconds and self._stubborn[tenant.key].strikes
        await asyncio.wait([task], timeout=0 if has_refused_before else patience_seconds)
        return task.result() if task.done() else None

    async def _or_none(self, tenant: Tenant, occupant: Occupant, look: Look, is_awaited: bool) -> int | None:
        with failing_open(f"cannot free the memory of {tenant.label} at {tenant.key}", remedy="Restart that program."):
            freed_bytes = await _have_let_go(tenant, occupant.model, look, is_awaited)
            self._stubborn.pop(tenant.key, None)
            return freed_bytes
        self._stubborn[tenant.key].strike(time.monotonic(), _STUBBORN_SECONDS)
        return None


async def _survey_of(tenant: Tenant, listed_bytes: int) -> Survey:
    holdings, mark = await tenant.holdings(), ""
    with suppress(OSError, httpx.HTTPError):
        mark = await tenant.mark()
    occupants = [
        Occupant(
            tenant=tenant.key,
            model=model,
            label=f"{model[:100]} in {tenant.label}" if model else tenant.label,
            least_bytes=counted_bytes,
            is_busy=await tenant.is_working(model),
            mark=mark,
        )
        for model, counted_bytes in holdings.counted_bytes.items()
    ]
    return Survey(occupants=tuple(occupants), card=holdings.card_beside(listed_bytes) if occupants else None)


class Sight(NamedTuple):
    """The cards with one tenant in mind. What that holds is judged by them, since its own count may be far too low."""

    # What is free or Ollama's, by the sensor and by the card as the tenant sees it. None where that is unknown.
    left_bytes: tuple[int | None, ...]
    # What other programs hold, the tenant among them, by the first of those that is known.
    others_bytes: int
    # None if it says that it holds nothing of the kind.
    counted_bytes: int | None

    def gain_since(self, earlier: "Sight") -> int | None:
        """Only like is compared with like, since a sensor may see more cards than the tenant does."""
        pairs = zip(self.left_bytes, earlier.left_bytes, strict=True)
        return next((now - then for now, then in pairs if now is not None and then is not None), None)


async def _holdings_if_it_answers(tenant: Tenant, model: str) -> Holdings:
    """One that is loading its weights may be slow to."""
    with suppress(OSError, httpx.HTTPError):
        return await tenant.holdings()
    return Holdings({model: 0})


async def sight_of(tenant: Tenant, model: str, look: Look) -> Sight:
    observation, holdings = await asyncio.gather(look(), _holdings_if_it_answers(tenant, model))
    reading, listed_bytes = observation.reading or (), observation.listed_bytes
    totals = sum(card.total_bytes for card in reading), holdings.card.total_bytes if holdings.card else 0
    spare = sum(card.free_bytes for card in reading) if reading else None, holdings.spare_bytes(listed_bytes)
    lefts = tuple(None if size is None else size + listed_bytes for size in spare)
    others = (total - left for total, left in zip(totals, lefts, strict=True) if left is not None)
    # An Ollama that gives no list of its models may be holding anything.
    return Sight(lefts if observation.listings else (None, None), next(others, 0), holdings.counted_bytes.get(model))


async def _have_let_go(tenant: Tenant, model: str, look: Look, is_awaited: bool) -> int | None:
    """It waits until the cards have stopped emptying, or have shown no sign of it. None if a job has come between."""
    before = await sight_of(tenant, model, look)
    await tenant.let_go(model)
    started = time.monotonic()
    may_be_late = is_awaited and bool(before.counted_bytes) and before.others_bytes > CALM_RANGE_BYTES
    settled_bytes, done_at = 0, started + (_LATE_SIGN_SECONDS if may_be_late else _FIRST_SIGN_SECONDS)
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        sight, now = await sight_of(tenant, model, look), time.monotonic()
        gain_bytes = sight.gain_since(before)
        if sight.counted_bytes is None:
            return LEAST_TENANT_BYTES if gain_bytes is None else gain_bytes
        if (gain_bytes or 0) >= settled_bytes + LEAST_TENANT_BYTES:
            settled_bytes, done_at = gain_bytes or 0, now + _SETTLING_SECONDS
        # PyTorch takes seconds to copy weights back to RAM, and gives up nothing until the end.
        admits_to_more = bool(model) or sight.counted_bytes > max(LEAST_TENANT_BYTES, (before.counted_bytes or 0) // 4)
        if now >= done_at and not admits_to_more:
            return gain_bytes or 0
        if not model and await tenant.is_working(model):
            return None
        if now > started + _FREEING_SECONDS:
            raise TimeoutError("it still holds its memory")
