"""Takes readings without holding up a chat."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import httpx

from gpu_scaler.background import in_the_background
from gpu_scaler.core.cards import Card, Reading, SensorError, chosen_cards
from gpu_scaler.core.history import History
from gpu_scaler.core.typed_values import LOCAL, Source
from gpu_scaler.faults import failing_open, note_mended, report_fault
from gpu_scaler.sensors.exporter import cards_on_page, fetch_page
from gpu_scaler.sensors.local import LocalSensor

# The longest that a chat waits for a sensor that answered in time before. For any other it does not wait.
_EXPORTER_PATIENCE_SECONDS = 0.5
# The first reading also starts the driver, and any can be held up by Open WebUI's own work.
_LOCAL_PATIENCE_SECONDS = 2.0
_GIVE_UP_SECONDS = 5.0
# The history counts as unbroken across this many intervals with no reading, and in any case across the shortest gap.
_GAP_INTERVALS = 5
_SHORTEST_GAP_SECONDS = 2.0

Sensor = Callable[[], Awaitable[list[Card]]]
Listener = Callable[[Reading], Awaitable[None]]


def sensor_for(source: Source, http: httpx.AsyncClient, local: LocalSensor) -> Sensor:
    async def read() -> list[Card]:
        if source.sensor == LOCAL:
            cards = await asyncio.to_thread(local.read)
        else:
            try:
                async with asyncio.timeout(_GIVE_UP_SECONDS):
                    page = await fetch_page(http, source.sensor)
            except TimeoutError:
                raise SensorError(f"the exporter did not answer in {_GIVE_UP_SECONDS:.0f} s") from None
            cards = await asyncio.to_thread(cards_on_page, page)
        return chosen_cards(cards, source.cards)

    return read


class Sampler:
    def __init__(self, source: Source, sensor: Sensor) -> None:
        self._name, self._sensor = str(source), sensor
        self._patience_seconds = _LOCAL_PATIENCE_SECONDS if source.sensor == LOCAL else _EXPORTER_PATIENCE_SECONDS
        self._asking: asyncio.Task[Reading | Exception] | None = None
        self._slow = False
        self.history = History()
        self._sampling: asyncio.Task[None] | None = None
        # By server, since several may share these cards: (until when, who is told).
        self._listeners: dict[str, tuple[float, Listener]] = {}
        self._interval_seconds, self._is_stopped = 1.0, False

    async def _ask(self) -> Reading | Exception:
        started = time.monotonic()
        try:
            reading = tuple(await self._sensor())
        except Exception as error:
            return error
        finally:
            self._slow = time.monotonic() - started > self._patience_seconds
        self.history.add(time.time(), reading, max(_SHORTEST_GAP_SECONDS, _GAP_INTERVALS * self._interval_seconds))
        return reading

    def _question(self) -> asyncio.Task[Reading | Exception]:
        """One is open at a time, so a driver that hangs ties up one thread."""
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        return self._asking

    async def read(self, patient: bool = False) -> Reading | None:
        asking, patience = self._question(), self._patience_seconds
        await asyncio.wait([asking], timeout=_GIVE_UP_SECONDS + 1 if patient else 0 if self._slow else patience)
        self._slow |= not asking.done()
        answer = asking.result() if asking.done() else SensorError(f"it takes over {patience:g} s to answer")
        if isinstance(answer, Exception):
            report_fault(f"no reading from {self._name}", str(answer) if isinstance(answer, SensorError) else answer)
            return None
        note_mended(f"no reading from {self._name}")
        return answer or None

    async def read_when_steady(self) -> Reading | None:
        """Free memory lags behind the exit of a process."""
        reading = await self.read()
        for _ in range(20 if reading else 0):
            await asyncio.sleep(0.15)
            earlier, reading = reading, await self.read()
            if not (earlier and reading) or sum(c.free_bytes for c in reading) <= sum(c.free_bytes for c in earlier):
                break
        return reading

    def keep_sampling(self, seconds: float, cooldown_seconds: float, server: str, listener: Listener) -> None:
        """Read between chats too, about twenty times in a cool-down, and hand each reading to the listener."""
        until = max(self._listeners.get(server, (0.0,))[0], time.monotonic() + seconds)
        self._listeners[server] = until, listener
        self._interval_seconds = min(5.0, max(0.25, cooldown_seconds / 20))
        if not self._sampling or self._sampling.done():
            self._sampling = in_the_background(self._sample())

    async def _sample(self) -> None:
        while True:
            await asyncio.sleep(self._interval_seconds)
            self._listeners = {server: kept for server, kept in self._listeners.items() if kept[0] > time.monotonic()}
            if self._is_stopped or not self._listeners:
                return
            answer = await self._question()
            if isinstance(answer, Exception):
                continue
            # A machine with no card has nothing to watch.
            if not answer:
                return
            for _, listener in list(self._listeners.values()):
                with failing_open("cannot record a reading"):
                    await listener(answer)

    def rest(self) -> None:
        """Until it is next asked to sample."""
        self._listeners = {}

    def stop(self) -> None:
        """For good, even if a request that is still running asks for more."""
        self._is_stopped = True
