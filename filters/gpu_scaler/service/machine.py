"""One machine's cards: their ledger, and what can be seen and done there besides chat."""

import asyncio
import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from itertools import combinations, islice
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.memory.cards import Reading
from gpu_scaler.core.memory.model import Model, Resident
from gpu_scaler.core.settings.names import server_key
from gpu_scaler.core.settings.typed_values import LOCAL, Source
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.holds import MOST_HOLDS_OF_A_KIND
from gpu_scaler.core.state.ledger import Backoff, Ledger
from gpu_scaler.core.state.migration import ServerDocument, ledger_from, mend, move_in, move_out
from gpu_scaler.core.state.observation import Observation
from gpu_scaler.faults import CHECKED_BY_THE_STATUS, failing_open
from gpu_scaler.ollama.catalog import Catalog
from gpu_scaler.ollama.client import QUICK_SECONDS, OllamaClient
from gpu_scaler.sensors.sampler import Sampler
from gpu_scaler.service.journal import Journal
from gpu_scaler.service.listing import Listing, OldListing
from gpu_scaler.service.queue import Queue
from gpu_scaler.store import Store
from gpu_scaler.tenants.asking import Tenants
from gpu_scaler.tenants.tenant import Tenant

ResultT = TypeVar("ResultT")
# The watcher lists the models every 2 s.
_RECENT_SECONDS = 4
_MOMENT_SECONDS = 0.05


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

    async def tenants(self, valves: AdminValves) -> list[Tenant]:
        """Those other than Ollama, as the host's settings have them now."""
        return await self.machine.tenants.beside([self.key, *self.machine.servers], valves)

    async def unload(self, model: str, seconds: float) -> bool:
        with failing_open(f"cannot unload {model!r} on {self.key}"):
            return await self.client.unload(model, seconds)
        return False


class Machine:
    def __init__(self, key: str, source: Source, sampler: Sampler | None, store: Store, tenants: Tenants) -> None:
        self.key, self.source, self.sampler, self.store, self.tenants = key, source, sampler, store, tenants
        # Those that the host is connected to.
        self.servers: dict[str, Server] = {}
        self.last_seen = Observation(at=0)
        # Set by any look that finds a model, and for one that is about to be loaded.
        self.has_a_model = asyncio.Event()
        self.queue = Queue(lambda: self.last_seen.listed_models)
        # Those that renew or end this worker's holds. The event loop itself holds a task only weakly.
        self.tasks: set[asyncio.Task[None]] = set()
        self._moved_in: set[str] = set()
        # As the ledger last had it.
        self._sensor_set_aside = Backoff()
        self._rests: dict[str, Backoff] = defaultdict(Backoff)
        self._listings: dict[str, Listing] = {}
        # A reading, and when the cards were last found to be so.
        self._confirmed: tuple[Reading, float] = (), 0
        # Pairs of addresses that have been seen to lead to one Ollama.
        self._twins: set[frozenset[str]] = set()

    @property
    def trusts_its_sensor(self) -> bool:
        return not self._sensor_set_aside.holds_back(time.time())

    def keep(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task

    async def update(self, server: Server, change: Callable[[Ledger], ResultT]) -> ResultT:
        """`change` edits the ledger in place, and runs again if another worker wrote first."""
        keys = {server.key, *self.servers}

        def once_all_are_in(ledger: Ledger) -> tuple[ResultT] | None:
            self._moved_in &= ledger.servers.keys()
            result = (change(ledger),) if keys <= self._moved_in else None
            self._sensor_set_aside = ledger.sensor.set_aside
            return result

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
        has_moved = document.ledger not in ("", self.key)

        def take_over(ledger: Ledger) -> None:
            if (has_moved and key in earlier.servers) or key not in ledger.servers:
                move_in(ledger, earlier, key)
            mend(ledger)

        def point_here(document: ServerDocument) -> None:
            document.ledger = self.key

        await store.update(self.key, Ledger, take_over)
        await store.update(document_key, ServerDocument, point_here)
        if has_moved:
            await store.update(document.ledger, Ledger, partial(move_out, key=key))
        self._moved_in.add(key)

    async def stand_in_listing(self, server: Server, asker: str, is_awaited: bool) -> list[Resident] | None:
        """The latest list, at a moment when Ollama must not be asked. Otherwise None, once it may be."""
        listing = self._listings.setdefault(server.key, Listing(server.key))
        if not server.client.identity.lists_unsafely:
            return None
        if listing.has_to_do(ledger := await self.ledger(server), asker, is_awaited):
            return listing.without_reloads(ledger)
        await listing.let_models_leave(ledger, is_awaited)
        return None

    async def residents(self, server: Server, asker: str = "", is_awaited: bool = False) -> list[Resident]:
        """`asker` is a request's id, and `is_awaited` says that a reply waits for this. Raises as the client does."""
        rows = await self.stand_in_listing(server, asker, is_awaited)
        return await self._listings[server.key].ask(server.client, is_awaited) if rows is None else rows

    def _doubles_in(self, listings: dict[str, list[Resident]], asked: str) -> frozenset[str]:
        """One Ollama may be connected under two names, such as localhost and its address in the network.

        Two Ollamas never give the very same times. One may not either, if a request ends between the two answers.
        """
        doubles = set()
        for first, second in combinations(sorted(listings, key=lambda key: key != asked), 2):
            rows, others, pair = listings[first], listings[second], frozenset((first, second))
            if {row.name for row in rows} != {row.name for row in others}:
                continue
            if rows and rows == others and urlsplit(first).port == urlsplit(second).port:
                self._twins.add(pair)
            if rows and pair in self._twins:
                doubles.add(second)
        return frozenset(doubles)

    async def _listing_of(self, server: Server, is_asked: bool, asker: str, is_awaited: bool) -> list[Resident] | None:
        """A server that hangs must not hold up the chats of the one beside it."""
        if is_asked or not self._rests[server.key].holds_back(time.monotonic()):
            started = time.monotonic()
            with failing_open(f"no list of loaded models from {server.key}", remedy=CHECKED_BY_THE_STATUS):
                try:
                    residents = await self.residents(server, asker, is_awaited)
                except UpstreamError as error:
                    # One that is only slow to answer still has its models.
                    if error.failure.unreachable:
                        server.journal.note_whether_up(False)
                    raise
                server.journal.note_whether_up(True)
                self._rests.pop(server.key, None)
                return residents
            if time.monotonic() - started >= QUICK_SECONDS:
                self._rests[server.key].strike(time.monotonic(), _RECENT_SECONDS)
        return None

    async def _reading(self, is_wanted: bool, steady: bool) -> Reading | None:
        if not (self.sampler and is_wanted and self.trusts_its_sensor):
            return None
        return await (self.sampler.read_when_steady() if steady else self.sampler.read())

    async def look(
        self, server: Server, model: str = "", steady: bool = False, reads: bool = True, asker: str = ""
    ) -> Observation:
        """`steady` is for just after an unload or a crash. With no `model`, it looks at the cards alone."""
        at, servers = time.time(), self.servers | {server.key: server}
        listing = asyncio.gather(
            *(self._listing_of(each, each is server, asker, bool(model)) for each in servers.values())
        )
        answers, reading = await asyncio.gather(listing, self._reading(reads, steady))
        listings = {key: rows for key, rows in zip(servers, answers, strict=True) if rows is not None}
        doubles = self._doubles_in(listings, server.key)
        listings |= {key: [] for key in doubles}
        if not listings or (model and server.key not in listings):
            self.last_seen = Observation(at=at)
            # A reading means nothing without knowing how much of it is the model's own.
            return Observation(at=at, model=server.catalog.last_known(model))
        seen = Observation(
            at=at,
            listings=listings,
            doubles=doubles,
            has_an_old_listing=any(isinstance(rows, OldListing) for rows in answers),
            reading=reading,
            lag_seconds=self.sampler.lag_seconds if self.sampler else 0,
            vram_bytes=0 if reading else server.vram_bytes,
            waiting={turn.id: turn.lane.model[0] for turn in islice(self.queue.waiting(), MOST_HOLDS_OF_A_KIND)},
            persons_seconds=self.queue.line.persons_seconds(time.monotonic()),
        )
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

    async def _is_still(self, reading: Reading) -> bool:
        """Requests that leave the line one right after another share a reading."""
        at = time.monotonic()
        if len(self.queue.places) > 1 and self._confirmed[0] is reading and at - self._confirmed[1] < _MOMENT_SECONDS:
            return True
        if is_the_same := await self._reading(True, False) == reading:
            self._confirmed = reading, at
        return is_the_same

    async def glance(self, server: Server, model: str) -> Observation:
        """A look that spares the call to /api/ps: a model that is whole cannot move without the reading showing it."""
        at, seen = time.time(), self.last_seen
        row = seen.row_of(server.key, model) if 0 <= at - seen.at < _RECENT_SECONDS else None
        is_staying = row is not None and row.expires_at > at + _RECENT_SECONDS and 0 < row.size_bytes == row.vram_bytes
        if is_staying and seen.reading and await self._is_still(seen.reading):
            return await self._described(replace(seen, at=at), server, model)
        return await self.look(server, model)
