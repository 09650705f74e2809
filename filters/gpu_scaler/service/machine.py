"""One machine's cards: their ledger, and what can be seen and done there besides chat."""

import asyncio
import hashlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

import httpx

from gpu_scaler.core.cards import Reading
from gpu_scaler.core.ledger import Backoff, Ledger
from gpu_scaler.core.migration import ServerDocument, ledger_from, move_in, move_out
from gpu_scaler.core.model import Model, Resident
from gpu_scaler.core.names import server_key
from gpu_scaler.core.observation import Observation, Occupant, Survey
from gpu_scaler.core.sizing import DRIVER_CONTEXT_BYTES
from gpu_scaler.core.typed_values import LOCAL, Source
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.core.view import LEAST_TENANT_BYTES
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.catalog import Catalog
from gpu_scaler.ollama.client import OllamaClient
from gpu_scaler.sensors.choice import are_on_one_machine
from gpu_scaler.sensors.sampler import Sampler
from gpu_scaler.service.journal import Journal
from gpu_scaler.store import Store
from gpu_scaler.tenants.tenant import Holdings, Tenant

ResultT = TypeVar("ResultT")
# The watcher lists the models every 2 s.
_RECENT_SECONDS = 4
# After a tenant has not answered, or has not let go, nobody waits for it again for this long.
_SILENT_SECONDS, _STUBBORN_SECONDS = 1, 60
_LOOK_SECONDS, _SETTLING_SECONDS, _FIRST_SIGN_SECONDS, _FREEING_SECONDS = 0.1, 0.3, 2, 15

FindTenants = Callable[[AdminValves], Awaitable[Sequence[Tenant]]]


def ledger_key(server: str, source: Source) -> str:
    """Servers that are read by one sensor share a ledger. With no sensor, nothing tells that two share a card."""
    if source.sensor in ("", LOCAL):
        name = source.sensor or server
    else:
        # A query may choose the machine, and may hold a token.
        query = urlsplit(source.sensor).query
        name = server_key(source.sensor) + (f" {hashlib.sha256(query.encode()).hexdigest()[:6]}" if query else "")
    return " ".join(["ledger", name, *sorted(source.cards)])


class Server(NamedTuple):
    """One Ollama, reached with one user's headers."""

    key: str
    client: OllamaClient
    catalog: Catalog
    journal: Journal
    machine: "Machine"
    # With no reading: the card's size as the admin gave it.
    vram_bytes: int

    def shares_a_machine_with(self, tenant: Tenant) -> bool:
        return tenant.beside == self.key if tenant.beside else are_on_one_machine(tenant.key, self.key)

    async def unload(self, model: str, seconds: float) -> bool:
        with failing_open(f"cannot unload {model!r} on {self.key}"):
            return await self.client.unload(model, seconds)
        return False


class Machine:
    def __init__(self, key: str, source: Source, sampler: Sampler | None, store: Store, find: FindTenants) -> None:
        self.key, self.source, self.sampler, self.store, self._find_tenants = key, source, sampler, store, find
        # Those that the host is connected to.
        self.servers: dict[str, Server] = {}
        self.last_seen = Observation(at=0)
        # Set by any look that finds a model.
        self.has_a_model = asyncio.Event()
        # The tasks that keep this worker's holds alive.
        self.renewals: set[asyncio.Task[None]] = set()
        self._moved_in: set[str] = set()
        self._tenants: dict[str, Tenant] = {}
        self._rests: dict[str, Backoff] = defaultdict(Backoff)

    async def update(self, server: Server, change: Callable[[Ledger], ResultT]) -> ResultT:
        """`change` edits the ledger in place, and runs again if another worker wrote first."""
        keys = {server.key, *self.servers}

        def once_all_are_in(ledger: Ledger) -> tuple[ResultT] | None:
            self._moved_in &= ledger.servers.keys()
            return (change(ledger),) if keys <= self._moved_in else None

        while not (result := await self.store.update(self.key, Ledger, once_all_are_in)):
            for key in keys - self._moved_in:
                await self._move_in(key)
        return result[0]

    async def ledger(self, server: Server) -> Ledger:
        """A copy, for work that is too slow to be done within an update."""
        return await self.update(server, lambda ledger: ledger)

    async def _move_in(self, key: str) -> None:
        """The server's document in format 1 names the ledger that it was last in, if any."""
        store, document_key = self.store, f"server {key}"
        document, earlier = await store.read(document_key, ServerDocument), Ledger()
        with failing_open(f"cannot read the earlier state of {key}"):
            earlier = await store.read(document.ledger, Ledger) if document.ledger else ledger_from(document, key)
        has_moved, orders = document.ledger not in ("", self.key), document.orders()

        def take_over(ledger: Ledger) -> None:
            if has_moved or key not in ledger.servers:
                move_in(ledger, earlier, key)
            ledger.holds = orders | ledger.holds

        def point_here(document: ServerDocument) -> None:
            # An order that stayed behind would come back after it has been ended.
            document.claims = {owner: claim for owner, claim in document.claims.items() if owner not in orders}
            document.ledger = self.key

        await store.update(self.key, Ledger, take_over)
        await store.update(document_key, ServerDocument, point_here)
        if has_moved:
            await store.update(document.ledger, Ledger, partial(move_out, key=key))
        self._moved_in.add(key)

    async def _listing_of(self, server: Server, is_asked: bool) -> list[Resident] | None:
        """A server that hangs must not hold up the chats of the one beside it."""
        if is_asked or not self._is_resting(server.key):
            started = time.monotonic()
            with failing_open(f"no list of loaded models from {server.key}"):
                residents = await server.client.residents()
                self._rests.pop(server.key, None)
                return residents
            if time.monotonic() - started >= _SILENT_SECONDS:
                self._rests[server.key].strike(time.monotonic(), _RECENT_SECONDS)
        return None

    async def _reading(self, is_wanted: bool, steady: bool) -> Reading | None:
        if not (self.sampler and is_wanted):
            return None
        return await (self.sampler.read_when_steady() if steady else self.sampler.read())

    async def look(self, server: Server, model: str = "", steady: bool = False, reads: bool = True) -> Observation:
        """`steady` is for just after an unload or a crash. With no `model`, it looks at the cards alone."""
        at, servers = time.time(), self.servers | {server.key: server}
        listing = asyncio.gather(*(self._listing_of(each, each is server) for each in servers.values()))
        answers, reading = await asyncio.gather(listing, self._reading(reads, steady))
        listings = {key: rows for key, rows in zip(servers, answers, strict=True) if rows is not None}
        if not listings or (model and server.key not in listings):
            self.last_seen = Observation(at=at)
            # A reading means nothing without knowing how much of it is the model's own.
            return Observation(at=at, model=server.catalog.last_known(model))
        seen = Observation(at=at, listings=listings, reading=reading, vram_bytes=0 if reading else server.vram_bytes)
        self.last_seen = seen = await self._described(seen, server, model)
        if any(listings.values()):
            self.has_a_model.set()
        for key in listings if reads else ():
            servers[key].journal.see(seen)
        return seen

    async def _described(self, seen: Observation, server: Server, model: str) -> Observation:
        if (residents := seen.listings.get(server.key)) is None:
            return seen
        facts = await server.catalog.model(server.client, model, residents) if model else Model()
        residents = await server.catalog.with_twins(server.client, model, residents)
        return replace(seen, model=facts, listings={**seen.listings, server.key: residents})

    async def glance(self, server: Server, model: str) -> Observation:
        """A look that spares the call to /api/ps: a model that is whole cannot move without the reading showing it."""
        at, seen = time.time(), self.last_seen
        row = seen.row_of(server.key, model) if 0 <= at - seen.at < _RECENT_SECONDS else None
        is_staying = row is not None and row.expires_at > at + _RECENT_SECONDS and 0 < row.size_bytes == row.vram_bytes
        if is_staying and seen.reading and self.sampler and await self.sampler.read() == seen.reading:
            return await self._described(replace(seen, at=at), server, model)
        return await self.look(server, model)

    def _is_resting(self, key: str) -> bool:
        return key in self._rests and self._rests[key].holds_back(time.monotonic())

    async def tenants(self, server: Server, valves: AdminValves) -> list[Tenant]:
        """Those other than Ollama, as the host's settings have them now."""
        found: Sequence[Tenant] = ()
        with failing_open("cannot find the other programs on the card"):
            found = await self._find_tenants(valves) if valves.share_gpu else ()
        servers = (server, *self.servers.values())
        self._tenants = {each.key: each for each in found if any(s.shares_a_machine_with(each) for s in servers)}
        return list(self._tenants.values())

    async def ask(self, tenant: Tenant, question: Callable[[], Awaitable[ResultT]]) -> ResultT | None:
        """None if it does not answer. One that is not running is usual, and no fault."""
        if self._is_resting(tenant.key):
            return None
        with failing_open(f"cannot ask {tenant.label} at {tenant.key}"), suppress(httpx.ConnectError):
            answer = await question()
            self._rests.pop(tenant.key, None)
            return answer
        self._rests[tenant.key].strike(time.monotonic(), _SILENT_SECONDS)
        return None

    async def survey(self, tenants: Sequence[Tenant]) -> Survey:
        surveys = await asyncio.gather(*(self.ask(tenant, partial(_survey_of, tenant)) for tenant in tenants))
        occupants = tuple(occupant for each in surveys if each for occupant in each.occupants)
        return Survey(occupants=occupants, card=next((each.card for each in surveys if each and each.card), None))

    async def have_let_go(self, server: Server, occupant: Occupant) -> int | None:
        """What the cards gain by it. None if it keeps its memory."""
        if tenant := self._tenants.get(occupant.tenant):
            with failing_open(f"cannot free the memory of {tenant.label} at {tenant.key}"):
                return await _have_let_go(tenant, occupant.model, server)
            self._rests[tenant.key].strike(time.monotonic(), _STUBBORN_SECONDS)
        return None


async def _survey_of(tenant: Tenant) -> Survey:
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
    return Survey(occupants=tuple(occupants), card=holdings.card if occupants else None)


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


async def sight_of(tenant: Tenant, model: str, server: Server) -> Sight:
    observation, holdings = await asyncio.gather(server.machine.look(server), _holdings_if_it_answers(tenant, model))
    rows = (row for listing in observation.listings.values() for row in listing if row.vram_bytes)
    listed_bytes = sum(row.vram_bytes + DRIVER_CONTEXT_BYTES for row in rows)
    readings = observation.reading, (holdings.card,) if holdings.card else None
    left = [sum(card.free_bytes for card in cards) + listed_bytes if cards else None for cards in readings]
    others = (sum(card.total_bytes - card.free_bytes for card in cards) - listed_bytes for cards in readings if cards)
    # An Ollama that gives no list of its models may be holding anything.
    return Sight(
        tuple(left) if observation.listings else (None, None), next(others, 0), holdings.counted_bytes.get(model)
    )


async def _have_let_go(tenant: Tenant, model: str, server: Server) -> int:
    """It waits until the cards have stopped emptying, or have shown no sign of it."""
    before = await sight_of(tenant, model, server)
    await tenant.let_go(model)
    started = time.monotonic()
    settled_bytes, done_at = 0, started + _FIRST_SIGN_SECONDS
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        sight, now = await sight_of(tenant, model, server), time.monotonic()
        gain_bytes = sight.gain_since(before)
        if sight.counted_bytes is None:
            return LEAST_TENANT_BYTES if gain_bytes is None else gain_bytes
        if (gain_bytes or 0) >= settled_bytes + LEAST_TENANT_BYTES:
            settled_bytes, done_at = gain_bytes or 0, now + _SETTLING_SECONDS
        # PyTorch takes seconds to copy weights back to RAM, and gives up nothing until the end.
        admits_to_more = bool(model) or sight.counted_bytes > max(LEAST_TENANT_BYTES, (before.counted_bytes or 0) // 4)
        if now >= done_at and not admits_to_more:
            return gain_bytes or 0
        if now > started + _FREEING_SECONDS or (not model and await tenant.is_working(model)):
            raise TimeoutError("it still holds its memory")
