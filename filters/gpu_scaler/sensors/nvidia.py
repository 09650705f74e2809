"""NVIDIA cards, through NVML. These calls block."""

import contextlib
import platform
from typing import Any

from gpu_scaler.sensors.reading import Card, SensorError


class NvidiaSensor:
    def __init__(self) -> None:
        self._nvml: Any = None
        self.saw_unified_memory = False
        self._spills = platform.system() == "Windows" or "microsoft" in platform.release().lower()

    def _start(self) -> bool:
        try:
            import pynvml
        except ImportError:
            return False
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
                return False
            raise SensorError(f"NVML does not start: {error}") from error
        self._nvml = pynvml
        return True

    def read(self) -> list[Card]:
        """No cards where there is no driver or no `nvidia-ml-py`, which is usual in a container."""
        if not self._nvml and not self._start():
            return []
        nvml = self._nvml
        try:
            if not (count := nvml.nvmlDeviceGetCount()):
                raise nvml.NVMLError(nvml.NVML_ERROR_GPU_IS_LOST)
            return [card for index in range(count) if (card := self._card(index))]
        except nvml.NVMLError as error:
            # A container can lose its cards after hours. Only a new start finds them again.
            self._nvml = None
            with contextlib.suppress(nvml.NVMLError):
                nvml.nvmlShutdown()
            raise SensorError(f"NVML lost the GPU: {error}") from error

    def _card(self, index: int) -> Card | None:
        nvml = self._nvml
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        except nvml.NVMLError as error:
            # Unified memory (GB10) has no figure of its own, and the parent of MIG instances withholds it.
            if error.value in (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_NO_PERMISSION):
                self.saw_unified_memory |= error.value == nvml.NVML_ERROR_NOT_SUPPORTED
                return None
            raise
        uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
        return Card(str(uuid), str(index), str(name), memory.total, memory.free, self._spills) if memory.total else None
