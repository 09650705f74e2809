"""Unified memory, for which the system's free RAM is the reading."""

import platform

import psutil

from gpu_scaler.core.memory.cards import Card
from gpu_scaler.sensors.sensor import Sensor


def ram_as_a_card(card_id: str, index: str, name: str) -> Card:
    ram = psutil.virtual_memory()
    return Card(card_id, index, name, ram.total, ram.available, is_the_ram=True)


class AppleSensor(Sensor):
    def read(self) -> list[Card]:
        is_apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
        return [ram_as_a_card("apple", "0", "Apple silicon")] if is_apple_silicon else []
