"""The calls of sensors/nvml.py through NVIDIA's own binding, which keeps up with the driver's changes."""

from typing import Any

import pynvml

from gpu_scaler.sensors.nvml import Nvml, NvmlCode, NvmlError, NvmlHandle


def _call(name: str, *arguments: object) -> Any:
    try:
        return getattr(pynvml, name)(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            raise OSError("the driver is not installed") from error
        is_lacking = error.value == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
        raise NvmlError(NvmlCode.NOT_SUPPORTED if is_lacking else error.value, str(error)) from error


class PyNvml(Nvml):
    def __init__(self) -> None:
        """The library is opened by `start`."""

    def start(self) -> None:
        _call("nvmlInit")

    def shut_down(self) -> None:
        try:
            _call("nvmlShutdown")
        except NvmlError:
            return

    def shut_down_fully(self) -> None:
        """Nothing else in this process starts it."""
        self.shut_down()

    def device_count(self) -> int:
        return int(_call("nvmlDeviceGetCount"))

    def device(self, index: int) -> NvmlHandle:
        return _call("nvmlDeviceGetHandleByIndex", index)  # type: ignore[no-any-return]

    def uuid(self, device: NvmlHandle) -> str:
        return str(_call("nvmlDeviceGetUUID", device))

    def name(self, device: NvmlHandle) -> str:
        return str(_call("nvmlDeviceGetName", device))

    def driver_model(self, device: NvmlHandle) -> int:
        return int(_call("nvmlDeviceGetCurrentDriverModel", device))

    def total_and_free_bytes(self, device: NvmlHandle) -> tuple[int, int]:
        memory = _call("nvmlDeviceGetMemoryInfo", device)
        return memory.total, memory.free

    def processes(self, device: NvmlHandle) -> dict[int, int]:
        lists = (_call(f"nvmlDeviceGet{kind}RunningProcesses", device) for kind in ("Compute", "Graphics"))
        return {row.pid: row.usedGpuMemory for rows in lists for row in rows if row.usedGpuMemory is not None}

    def process_path(self, pid: int) -> str:
        return str(_call("nvmlSystemGetProcessName", pid))

    def _is_split(self, device: NvmlHandle) -> bool:
        try:
            return bool(_call("nvmlDeviceGetMigMode", device)[0])
        except NvmlError:
            return False

    def _most_instances(self, device: NvmlHandle) -> int:
        return int(_call("nvmlDeviceGetMaxMigDeviceCount", device))

    def _instance(self, device: NvmlHandle, index: int) -> NvmlHandle:
        return _call("nvmlDeviceGetMigDeviceHandleByIndex", device, index)  # type: ignore[no-any-return]
