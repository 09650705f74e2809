"""A server's history and metrics. A request only leaves a note here, and the store is written in the background."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from gpu_scaler.background import in_the_background
from gpu_scaler.core.state.history import (
    CRASH,
    DECISION,
    HAND_OVER,
    HOUR_SECONDS,
    HOURS_KEPT,
    LOAD,
    WEEK_SECONDS,
    Entry,
    Hour,
    Rate,
    Snapshot,
    Waits,
    add_to_hour,
    hour_of,
)
from gpu_scaler.core.state.ledger import Cause, Placement
from gpu_scaler.core.state.observation import Observation
from gpu_scaler.core.steps.records import (
    AttemptFailed,
    Audience,
    Cut,
    HandedOver,
    JobFailed,
    Noted,
    OrderEnded,
    Queued,
    Record,
    Replied,
    SeenLoaded,
    SetAside,
    Settled,
    Waited,
)
from gpu_scaler.faults import failing_open
from gpu_scaler.store import Store
from vram_estimator.units import MIB

_WAIT_BOUNDS_SECONDS = (0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 40, 80)


class Metrics:
    """Through the OpenTelemetry meter provider that Open WebUI sets up. With none, they cost next to nothing."""

    def __init__(self, meter: Any) -> None:
        self._memory = meter.create_gauge("gpu_scaler.memory", "By", "A card's memory, by who holds it")
        self._layers = meter.create_gauge("gpu_scaler.layers", "{layer}", "A model's layers on the GPU")
        self._loads = meter.create_counter("gpu_scaler.loads", "{load}", "Loads of a model")
        self._retries = meter.create_counter("gpu_scaler.retries", "{retry}", "Failed attempts that were retried")
        self._saved = meter.create_counter("gpu_scaler.replies_saved", "{reply}", "Whole replies after a failure")
        self._cuts = meter.create_counter("gpu_scaler.cuts", "{request}", "Requests that lost text to their context")
        self._wait = meter.create_histogram(
            "gpu_scaler.wait",
            "s",
            "From a request to its first words",
            explicit_bucket_boundaries_advisory=_WAIT_BOUNDS_SECONDS,
        )
        self._queued = meter.create_histogram(
            "gpu_scaler.queued", "s", "Waiting in line", explicit_bucket_boundaries_advisory=_WAIT_BOUNDS_SECONDS
        )
        self._yields = meter.create_counter("gpu_scaler.yields", "{reply}", "Replies that stopped to make way")
        # By server and model, of those that are loaded.
        self._placements: dict[str, dict[str, Placement]] = {}

    def count(self, server: str, model: str, record: Record) -> None:
        about = {"server": server, "model": model}
        match record:
            case Settled():
                cause = record.placement.cause
                self._loads.add(1, about | {"cause": "request" if cause in (Cause.OLLAMA, Cause.USER) else cause.value})
                self._placements.setdefault(server, {})[model] = record.placement
                self._layers.set(record.placement.layers, about)
            case AttemptFailed(is_retried=True):
                self._retries.add(1, about | {"failure": record.kind})
            case Replied(was_saved=True):
                self._saved.add(1, about)
            case Cut():
                self._cuts.add(1, about | {"by": "reply" if record.by_the_reply else "prompt"})
            case Queued():
                self._queued.record(
                    record.seconds, about | {"class": "person" if record.is_a_persons else "background"}
                )
                if record.yields:
                    self._yields.add(record.yields, about)
            case Waited():
                self._wait.record(record.seconds, about | {"for_a_load": record.for_a_load})

    def show(self, server: str, snapshot: Snapshot) -> None:
        """A gauge is exported only if it has been set since the last export."""
        placements = self._placements.get(server, {})
        for model, placement in list(placements.items()):
            has_left = model not in snapshot.on_gpu and snapshot.at > (placement.settled_at or 0)
            self._layers.set(0 if has_left else placement.layers, {"server": server, "model": model})
            if has_left:
                del placements[model]
        for card in snapshot.cards:
            held_mib = {"models": sum(card.models_mib.values()), "generator": card.generator_mib}
            # With no reading, a card has no index, and nothing is known of the rest of it.
            if card.index:
                other_mib = card.unnamed_mib + sum(card.programs_mib.values())
                held_mib |= {"other": other_mib, "free": card.total_mib - card.used_mib}
            for holder, mib in held_mib.items():
                self._memory.set(mib * MIB, {"server": server, "card": card.index, "holder": holder})


_WRITE_SECONDS = 5
# A snapshot is taken this often while nothing changes, and at most this often while something does.
_UNCHANGED_SECONDS, _CHANGING_SECONDS = 25, 1
_CHANGE_BYTES = 256 * MIB
_TEXT_CHARACTERS, _NOTICEABLE_SECONDS = 300, 2
# These are in the history, though in no log.
_EVENTS = (Settled, SeenLoaded, SetAside, OrderEnded, AttemptFailed, JobFailed)

# For a look: who holds the cards. None if a load was under way, whose memory would pass for another program's.
TakeSnapshot = Callable[[Observation], Awaitable[Snapshot | None]]


def _has_changed(earlier: Observation, later: Observation) -> bool:
    def models(observation: Observation) -> set[tuple[str, int]]:
        return {(row.name, row.vram_bytes) for rows in observation.listings.values() for row in rows}

    def free_bytes(observation: Observation) -> int:
        return sum(card.free_bytes for card in observation.reading or ())

    return models(earlier) != models(later) or abs(free_bytes(earlier) - free_bytes(later)) >= _CHANGE_BYTES


def _entry_for(model: str, record: Record, now: float) -> Entry | None:
    entry = Entry(at=round(now, 1), kind=DECISION, model=model, text=str(record)[:_TEXT_CHARACTERS])
    match record:
        case Settled():
            entry.kind = LOAD
        case SeenLoaded():
            entry.kind, entry.model = LOAD, record.model
        case HandedOver():
            entry.kind = HAND_OVER
        case AttemptFailed():
            entry.kind = CRASH if record.is_a_first_crash and not record.is_a_task else DECISION
            entry.is_a_loss = not (record.is_retried or record.is_handed_back or record.is_a_task)
        case JobFailed():
            entry.is_a_loss = True
        case OrderEnded():
            entry.at, entry.model = round(record.at, 1), ""
    # An earlier entry would take the place of the present hour's document.
    return entry if entry.at > now - WEEK_SECONDS + HOUR_SECONDS else None


def _rate_of(model: str, reply: Replied) -> Rate:
    layers, total_layers = reply.placement.layers, reply.placement.total_layers
    return Rate(
        model=model,
        layers=layers,
        total_layers=total_layers,
        replies=1,
        tokens=reply.tokens,
        seconds=reply.writing_seconds,
    )


class Journal:
    def __init__(self, server_key: str, store: Store, metrics: Metrics | None) -> None:
        self._server_key, self._store, self._metrics = server_key, store, metrics
        self.take_snapshot: TakeSnapshot | None = None
        self._unwritten: dict[int, Hour] = {}
        self._last_seen = Observation(at=0)
        self._latest: Snapshot | None = None
        self._taking: asyncio.Task[None] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._is_stopped = False
        # None until the server has been asked.
        self._is_up: bool | None = None

    def _key(self, hour: int) -> str:
        return f"history {self._server_key} {hour % HOURS_KEPT}"

    def _news_at(self, at: float) -> Hour:
        if not self._is_stopped and (not self._writing or self._writing.done()):
            self._writing = in_the_background(self._keep_writing())
        number = hour_of(at)
        return self._unwritten.get(number) or self._unwritten.setdefault(number, Hour(number=number))

    def note(self, model: str, record: Record) -> None:
        with failing_open("cannot keep the history"):
            now = time.time()
            is_an_event = record.audience is Audience.HISTORY or isinstance(record, _EVENTS)
            if isinstance(record, Queued) and (record.seconds >= _NOTICEABLE_SECONDS or record.yields):
                is_an_event, seconds = True, round(record.seconds, 1)
                waits = Waits(
                    are_of_people=record.is_a_persons, requests=1, longest_seconds=seconds, last_at=round(now, 1)
                )
                self._news_at(now).waits.append(waits)
            if is_an_event and (entry := _entry_for(model, record, now)):
                self._news_at(entry.at).entries.append(entry)
            if isinstance(record, Replied) and record.is_for_a_chat and record.tokens and record.placement.is_sized:
                self._news_at(now).rates.append(_rate_of(model, record))
            if self._metrics:
                self._metrics.count(self._server_key, model, record)

    def note_whether_up(self, is_up: bool) -> None:
        was_up, self._is_up = self._is_up, is_up
        if was_up in (None, is_up):
            return
        self.note("", Noted("Ollama answers again" if is_up else "Ollama stopped answering"))
        if not is_up:
            # The last snapshot would keep its models on the chart.
            self._latest, self._last_seen = Snapshot(at=round(time.time(), 1), cards=[]), Observation(at=0)
            self._news_at(self._latest.at).snapshots.append(self._latest)

    def see(self, observation: Observation) -> None:
        seconds = abs(observation.at - self._last_seen.at)
        is_due = seconds >= _UNCHANGED_SECONDS or (
            seconds >= _CHANGING_SECONDS and _has_changed(self._last_seen, observation)
        )
        if is_due and not self._is_stopped and (not self._taking or self._taking.done()):
            self._last_seen, self._taking = observation, in_the_background(self._take_snapshot(observation))

    async def _take_snapshot(self, observation: Observation) -> None:
        with failing_open("cannot keep the history"):
            if self.take_snapshot and (snapshot := await self.take_snapshot(observation)):
                self._latest = snapshot
                self._news_at(observation.at).snapshots.append(snapshot)
            else:
                # Whatever is seen next is a change.
                self._last_seen = Observation(at=observation.at)

    async def _keep_writing(self) -> None:
        """Until there is no news, and the latest snapshot is too old to stand for the present."""
        while True:
            await asyncio.sleep(_WRITE_SECONDS)
            await self._write()
            latest = self._latest
            if not (latest and abs(time.time() - latest.at) < 2 * _UNCHANGED_SECONDS):
                if not self._unwritten:
                    return
            elif self._metrics:
                self._metrics.show(self._server_key, latest)

    async def _write(self) -> None:
        unwritten, self._unwritten = self._unwritten, {}
        with failing_open("cannot write the history"):
            for number, news in unwritten.items():
                await self._store.update(self._key(number), Hour, partial(add_to_hour, news=news))

    async def flush(self) -> None:
        if self._taking:
            await asyncio.wait([self._taking])
        await self._write()

    async def read(self, start: float, take: Callable[[Hour], None]) -> bool:
        """`take` gets each hour, oldest first and in a thread. Returns whether the store gave all of them."""
        await self.flush()
        last = hour_of(time.time())
        numbers = range(max(hour_of(start), last - HOURS_KEPT + 1), last + 1)
        keys = [self._key(number) for number in numbers]
        return await self._store.scan(keys, Hour, lambda hour: take(hour) if hour.number in numbers else None)

    def stop(self) -> None:
        """What has been noted is still written."""
        self._is_stopped, self._latest = True, None
