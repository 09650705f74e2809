"""This machine's cards, whoever made them. These calls block."""

import platform
import threading
from collections.abc import Mapping

from gpu_scaler.core.memory.cards import Card, SensorError
from gpu_scaler.sensors.amd import AmdSensor
from gpu_scaler.sensors.nvidia import NvidiaSensor


class LocalSensor:
    def __init__(self, nvidia: NvidiaSensor | None = None) -> None:
        self._nvidia, self._amd = nvidia or NvidiaSensor(), AmdSensor()
        self._one_at_a_time = threading.Lock()

    @property
    def saw_unified_memory(self) -> bool:
        is_apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
        return is_apple_silicon or self._nvidia.saw_unified_memory or self._amd.saw_unified_memory

    def read(self) -> list[Card]:
        try:
            with self._one_at_a_time:
                return self._nvidia.read() or self._amd.read()
        except SensorError:
            # A machine with an AMD card may have what is left of an NVIDIA driver.
            if cards := self._amd.read():
                return cards
            raise

    def programs(self, names: Mapping[int, str]) -> Mapping[str, Mapping[str, int]]:
        with self._one_at_a_time:
            return self._nvidia.programs(names)

    def close(self) -> None:
        with self._one_at_a_time:
            self._nvidia.close()
