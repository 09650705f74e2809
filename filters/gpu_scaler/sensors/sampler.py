"""Takes readings without holding up a chat."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Mapping

import httpx

from gpu_scaler.core.memory.cards import Card, Reading, SensorError, chosen_cards
from gpu_scaler.core.settings.typed_values import LOCAL, Source
from gpu_scaler.faults import CHECKED_BY_THE_STATUS, described, note_mended, report_fault
from gpu_scaler.sensors.exporter import cards_on_page, fetch_page
from gpu_scaler.sensors.local import LocalSensor

# The longest that a chat waits for a sensor that answered in time before. For any other it does not wait.
_EXPORTER_PATIENCE_SECONDS = 0.5
# The first reading also starts the driver, and any can be held up by Open WebUI's own work.
_LOCAL_PATIENCE_SECONDS = 2.0
_GIVE_UP_SECONDS = 5.0
# By default, dcgm-exporter reads the cards every 30 s.
_EXPORTER_LAG_SECONDS = 35
# Longer than a round of the watcher.
_REST_AFTER_SECONDS = 3.0

Read = Callable[[], Awaitable[list[Card]]]


class RestingSensor:
    """This machine's sensors, which are closed when nobody has read them for a while, so that a laptop's GPU sleeps."""

    def __init__(self, local: LocalSensor) -> None:
        self._local = local
        self._closing: asyncio.TimerHandle | None = None

    async def read(self) -> list[Card]:
        try:
            return await asyncio.to_thread(self._local.read)
        finally:
            if self._closing:
                self._closing.cancel()
            self._closing = asyncio.get_running_loop().call_later(_REST_AFTER_SECONDS, self.close)

    async def programs(self, names: Mapping[int, str]) -> Mapping[str, Mapping[str, int]]:
        return await asyncio.to_thread(self._local.programs, names)

    def close(self) -> None:
        """In a thread, since the driver may be slow to let go."""
        threading.Thread(target=self._local.close, daemon=True).start()


def sensor_for(source: Source, http: httpx.AsyncClient, local: RestingSensor) -> Read:
    async def read() -> list[Card]:
        if source.sensor == LOCAL:
            cards = await local.read()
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
    def __init__(self, source: Source, sensor: Read) -> None:
        self._name, self._sensor = str(source), sensor
        self._patience_seconds = _LOCAL_PATIENCE_SECONDS if source.sensor == LOCAL else _EXPORTER_PATIENCE_SECONDS
        self.lag_seconds = 0 if source.sensor == LOCAL else _EXPORTER_LAG_SECONDS
        self._asking: asyncio.Task[Reading | Exception] | None = None
        self._slow = False
        # False once the sensor has said that this machine has no card, as it does in most containers.
        self.may_have_cards = True
        # Why the last reading failed, if it did.
        self.error = ""

    async def _ask(self) -> Reading | Exception:
        started = time.monotonic()
        try:
            reading = tuple(await self._sensor())
        except Exception as error:
            return error
        finally:
            self._slow = time.monotonic() - started > self._patience_seconds
        self.may_have_cards = bool(reading)
        return reading

    def _question(self) -> asyncio.Task[Reading | Exception]:
        """One is open at a time, so a driver that hangs ties up one thread."""
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        return self._asking

    async def _freshest_within(self, seconds: float) -> asyncio.Task[Reading | Exception]:
        """A question that is open already may tell of an earlier moment, so it counts only if time runs out."""
        earlier, first, deadline = self._asking, self._question(), time.monotonic() + seconds
        await asyncio.wait([first], timeout=seconds)
        if first is not earlier or not first.done():
            return first
        await asyncio.wait([second := self._question()], timeout=max(0, deadline - time.monotonic()))
        return second if second.done() else first

    async def read(self, patient: bool = False) -> Reading | None:
        patience = self._patience_seconds
        asking = await self._freshest_within(_GIVE_UP_SECONDS + 1 if patient else 0 if self._slow else patience)
        self._slow |= not asking.done()
        answer = asking.result() if asking.done() else SensorError(f"it takes over {patience:g} s to answer")
        if isinstance(answer, Exception):
            cause = str(answer) if isinstance(answer, SensorError) else answer
            self.error = described(cause)[:300]
            report_fault(f"no reading from {self._name}", cause, CHECKED_BY_THE_STATUS)
            return None
        self.error = ""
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
