"""The few calls of NVIDIA's management library that a reading takes. They block.

The library comes with the driver. Its Python binding does not come with Open WebUI, and a function that
asks for a package cannot be saved where pip is missing, so the library is called directly.
"""

import ctypes
import os
import sys
from enum import IntEnum
from pathlib import Path

NvmlHandle = ctypes.c_void_p
_TEXT_BYTES, _PATH_BYTES, _MOST_PROCESSES = 96, 1024, 512
# Windows and WSL do not tell what a process holds.
_NOT_AVAILABLE = 2**64 - 1
# NVML counts its starts, and lets go of the driver only after as many shutdowns.
_MOST_STARTS = 1000


class NvmlCode(IntEnum):
    SUCCESS = 0
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    DRIVER_NOT_LOADED = 9


class NvmlError(Exception):
    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


class _NvmlMemory(ctypes.Structure):
    _fields_ = (("total", ctypes.c_ulonglong), ("free", ctypes.c_ulonglong), ("used", ctypes.c_ulonglong))


class _NvmlProcess(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("used", ctypes.c_ulonglong), ("instances", ctypes.c_uint * 2))


def _library_name() -> str:
    """Older drivers for Windows keep it in a folder of their own, where the system does not look."""
    if sys.platform != "win32":
        return "libnvidia-ml.so.1"
    usual = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32/nvml.dll")
    older = Path(os.environ.get("PROGRAMFILES", "C:/Program Files"), "NVIDIA Corporation/NVSMI/nvml.dll")
    return str(older) if older.exists() and not usual.exists() else "nvml.dll"


class Nvml:
    def __init__(self) -> None:
        """Raises OSError where the driver is not installed."""
        self._library = ctypes.CDLL(_library_name())
        self._library.nvmlErrorString.restype = ctypes.c_char_p

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise NvmlError(code, self._library.nvmlErrorString(code).decode())

    def _number(self, name: str, *arguments: object) -> int:
        self._call(name, *arguments, ctypes.byref(number := ctypes.c_uint()))
        return number.value

    def _handle(self, name: str, *arguments: object) -> NvmlHandle:
        self._call(name, *arguments, ctypes.byref(handle := NvmlHandle()))
        return handle

    def _text(self, name: str, device: NvmlHandle) -> str:
        self._call(name, device, text := ctypes.create_string_buffer(_TEXT_BYTES), _TEXT_BYTES)
        return text.value.decode(errors="replace")

    def start(self) -> None:
        self._call("nvmlInit_v2")

    def shut_down(self) -> None:
        self._library.nvmlShutdown()

    def shut_down_fully(self) -> None:
        """Also undoes the starts that others in this process left behind, such as an earlier copy of the function."""
        for _ in range(_MOST_STARTS):
            if self._library.nvmlShutdown() != NvmlCode.SUCCESS:
                return

    def device_count(self) -> int:
        return self._number("nvmlDeviceGetCount_v2")

    def device(self, index: int) -> NvmlHandle:
        return self._handle("nvmlDeviceGetHandleByIndex_v2", index)

    def uuid(self, device: NvmlHandle) -> str:
        return self._text("nvmlDeviceGetUUID", device)

    def name(self, device: NvmlHandle) -> str:
        return self._text("nvmlDeviceGetName", device)

    def driver_model(self, device: NvmlHandle) -> int:
        """Only Windows has one."""
        current, pending = ctypes.c_uint(), ctypes.c_uint()
        self._call("nvmlDeviceGetDriverModel", device, ctypes.byref(current), ctypes.byref(pending))
        return current.value

    def total_and_free_bytes(self, device: NvmlHandle) -> tuple[int, int]:
        self._call("nvmlDeviceGetMemoryInfo", device, ctypes.byref(memory := _NvmlMemory()))
        return memory.total, memory.free

    def processes(self, device: NvmlHandle) -> dict[int, int]:
        """Process id -> bytes. A game is in the graphics list, and a process can be in both."""
        held: dict[int, int] = {}
        for kind in ("Compute", "Graphics"):
            rows, count = (_NvmlProcess * _MOST_PROCESSES)(), ctypes.c_uint(_MOST_PROCESSES)
            self._call(f"nvmlDeviceGet{kind}RunningProcesses_v3", device, ctypes.byref(count), rows)
            held |= {row.pid: row.used for row in rows[: count.value] if row.used != _NOT_AVAILABLE}
        return held

    def process_path(self, pid: int) -> str:
        self._call("nvmlSystemGetProcessName", pid, text := ctypes.create_string_buffer(_PATH_BYTES), _PATH_BYTES)
        return text.value.decode(errors="replace")

    def _is_split(self, device: NvmlHandle) -> bool:
        current, pending = ctypes.c_uint(), ctypes.c_uint()
        mig_mode = getattr(self._library, "nvmlDeviceGetMigMode", None)
        return bool(mig_mode and not mig_mode(device, ctypes.byref(current), ctypes.byref(pending)) and current.value)

    def _most_instances(self, device: NvmlHandle) -> int:
        return self._number("nvmlDeviceGetMaxMigDeviceCount", device)

    def _instance(self, device: NvmlHandle, index: int) -> NvmlHandle:
        return self._handle("nvmlDeviceGetMigDeviceHandleByIndex", device, index)

    def mig_instances(self, device: NvmlHandle) -> dict[int, NvmlHandle] | None:
        """By index. None for a card that is not in MIG mode."""
        if not self._is_split(device):
            return None
        instances = {}
        for index in range(self._most_instances(device)):
            try:
                instances[index] = self._instance(device, index)
            except NvmlError as error:
                if error.code != NvmlCode.NOT_FOUND:
                    raise
        return instances
