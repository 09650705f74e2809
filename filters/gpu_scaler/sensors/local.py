"""This machine's cards, whoever made them, each from the first sensor that reads it."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count

from gpu_scaler.core.memory.cards import Card, SensorError, without_carve_outs
from gpu_scaler.sensors.amd import AmdSensor
from gpu_scaler.sensors.intel import IntelSensor
from gpu_scaler.sensors.nvidia import NvidiaSensor
from gpu_scaler.sensors.ram import AppleSensor
from gpu_scaler.sensors.sensor import Names, Sensor
from gpu_scaler.sensors.windows import WindowsSensor

# Searching for cards that are not there takes longer than reading one that is, and every request waits for a reading.
_SEARCH_SECONDS = 10


class LocalSensor(Sensor):
    def __init__(self, nvidia: NvidiaSensor | None = None) -> None:
        self._sensors = [nvidia or NvidiaSensor(), AmdSensor(), IntelSensor(), WindowsSensor(), AppleSensor()]
        self._one_at_a_time = threading.Lock()
        # For each sensor's own id of a card, the one that it has in a reading. Empty where that is not known.
        self._ids: dict[str, str] = {}
        # For each sensor that has no card, when it last searched for one.
        self._searched_at: dict[Sensor, float] = {}

    def read(self) -> list[Card]:
        """One maker's broken driver hides no other's card. Unified memory is ignored beside a card."""
        cards: list[Card] = []
        errors: list[SensorError] = []
        with self._one_at_a_time:
            self._ids = {}
            for sensor in self._sensors:
                try:
                    cards += self._new_among(self._cards_of(sensor), cards)
                except SensorError as error:
                    errors.append(error)
            if not cards:
                self._searched_at.clear()
        if errors and not cards:
            raise errors[0]
        return [card for card in cards if not card.is_the_ram] or cards

    def _cards_of(self, sensor: Sensor) -> list[Card]:
        now = time.monotonic()
        if sensor in self._searched_at and now - self._searched_at[sensor] < _SEARCH_SECONDS:
            return []
        if not (found := sensor.read()):
            self._searched_at[sensor] = now
        return found

    def _new_among(self, found: list[Card], known: list[Card]) -> list[Card]:
        """Windows counts NVIDIA's cards too, and the two share only their names. Each new one gets a free index."""
        new: list[Card] = []
        for card in found:
            twins = [each.id for each in known if card.spills and each.name == card.name]
            self._ids[card.id] = card.id if not twins else twins[0] if len(twins) == 1 else ""
            if not twins and card in (without_carve_outs([*known, card]) if known else found):
                taken = {each.index for each in (*known, *new)}
                new.append(
                    replace(card, index=next(str(n) for n in count() if str(n) not in taken))
                    if card.index in taken
                    else card
                )
        return new

    def programs(self, names: Names) -> Mapping[str, Mapping[str, int]]:
        found: dict[str, Mapping[str, int]] = {}
        with self._one_at_a_time:
            for sensor in self._sensors if self._ids else ():
                with suppress(SensorError):
                    found |= {
                        self._ids[card]: held
                        for card, held in sensor.programs(names).items()
                        if held and self._ids.get(card)
                    }
        return found

    def close(self) -> None:
        with self._one_at_a_time:
            for sensor in self._sensors:
                sensor.close()
