"""Any maker's cards on Windows: their names and sizes from DXGI, and their use from the performance counters."""

import ctypes
import re
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from gpu_scaler.core.memory.cards import Card, SensorError, looks_integrated, without_carve_outs
from gpu_scaler.sensors.sensor import Names, Sensor, by_program
from vram_estimator.hardware import rated_card

_FACTORY = uuid.UUID("770aae78-f26f-4dba-a829-253c83d1b387")
# Places in the tables of methods of IUnknown, IDXGIFactory1 and IDXGIAdapter1.
_RELEASE, _ENUM_ADAPTERS, _GET_DESCRIPTION = 2, 12, 10
_IS_SOFTWARE = 2
_OF_CARDS, _OF_PROCESSES = r"\GPU Adapter Memory(*)\Dedicated Usage", r"\GPU Process Memory(*)\Dedicated Usage"
_INSTANCE = re.compile(r"(?:pid_(\d+)_)?luid_0x([0-9a-f]{8})_0x([0-9a-f]{8})", re.IGNORECASE)
_AS_64_BITS, _MORE_DATA, _GOOD_STATUSES = 0x400, 0x800007D2, (0, 1)
# The firmware can set any amount of RAM aside for these, which Ollama passes over.
_AMD_PROCESSOR = re.compile(r"Radeon(?:\(TM\))? (?:\d{3}M|Graphics|(?:RX )?Vega \d+ Graphics)")


class _Adapter(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_wchar * 128),
        ("vendor", ctypes.c_uint32),
        ("device", ctypes.c_uint32),
        ("subsystem_and_revision", ctypes.c_uint32 * 2),
        ("own_bytes", ctypes.c_size_t),
        ("reserved_ram_bytes", ctypes.c_size_t),
        ("shared_bytes", ctypes.c_size_t),
        # Its id until the next start of Windows, the low half first.
        ("luid", ctypes.c_uint32 * 2),
        ("flags", ctypes.c_uint32),
    )


class _Instance(ctypes.Structure):
    _fields_ = (("name", ctypes.c_wchar_p), ("status", ctypes.c_uint32), ("value", ctypes.c_int64))


def _method(interface: ctypes.c_void_p, place: int, *arguments: Any) -> int:
    methods = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))).contents
    signature = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, *map(type, arguments))
    return int(signature(methods[place])(interface, *arguments))


def _adapters() -> Iterator[_Adapter]:
    """Raises OSError anywhere but on Windows."""
    factory, adapter = ctypes.c_void_p(), ctypes.c_void_p()
    if ctypes.CDLL("dxgi.dll").CreateDXGIFactory1(_FACTORY.bytes_le, ctypes.byref(factory)):
        return
    for number in count():
        if _method(factory, _ENUM_ADAPTERS, ctypes.c_uint32(number), ctypes.pointer(adapter)):
            break
        if not _method(adapter, _GET_DESCRIPTION, ctypes.pointer(description := _Adapter())):
            yield description
        _method(adapter, _RELEASE)
    _method(factory, _RELEASE)


def _is_a_card(adapter: _Adapter) -> bool:
    seems_integrated = looks_integrated(adapter.own_bytes, adapter.shared_bytes, "") and not rated_card(adapter.name)
    return not (adapter.flags & _IS_SOFTWARE or seems_integrated or _AMD_PROCESSOR.search(adapter.name))


class _Counter:
    """Windows translates the names of counters, so it is added by its English one."""

    def __init__(self, path: str) -> None:
        self._library, self._query, self._counter = ctypes.CDLL("pdh.dll"), ctypes.c_void_p(), ctypes.c_void_p()
        self._check(self._library.PdhOpenQueryW(None, None, ctypes.byref(self._query)))
        self._check(self._library.PdhAddEnglishCounterW(self._query, path, None, ctypes.byref(self._counter)))

    def _check(self, status: int) -> None:
        if status:
            self.close()
            raise SensorError(f"Windows' counters of GPU memory cannot be read (error 0x{status & 0xFFFFFFFF:08X})")

    def _instances(self) -> list[tuple[str, int]]:
        """The first call gets the size of the answer. A process that has just ended has a bad status."""
        self._check(self._library.PdhCollectQueryData(self._query))
        fetch, size, number = self._library.PdhGetFormattedCounterArrayW, ctypes.c_uint32(), ctypes.c_uint32()
        sizes = (self._counter, _AS_64_BITS, ctypes.byref(size), ctypes.byref(number))
        if (status := fetch(*sizes, None)) & 0xFFFFFFFF != _MORE_DATA:
            self._check(status)
            return []
        self._check(fetch(*sizes, answer := ctypes.create_string_buffer(size.value)))
        instances = (_Instance * number.value).from_buffer(answer)
        return [(each.name, each.value) for each in instances if each.status in _GOOD_STATUSES]

    def read(self) -> Iterator[tuple[tuple[int, ...], int, int]]:
        """An adapter's `luid`, a process's id or 0, and bytes."""
        for name, size_bytes in self._instances():
            if found := _INSTANCE.match(name):
                yield (int(found[3], 16), int(found[2], 16)), int(found[1] or 0), size_bytes

    def close(self) -> None:
        if self._query:
            self._library.PdhCloseQuery(self._query)
        self._query = ctypes.c_void_p()


class WindowsSensor(Sensor):
    def __init__(self) -> None:
        # By `luid`. They are listed again after a rest or an error.
        self._adapters: dict[tuple[int, ...], _Adapter] | None = None
        self._counters: dict[str, _Counter] = {}
        self._ids: dict[tuple[int, ...], str] = {}

    def _read(self, path: str) -> list[tuple[tuple[int, ...], int, int]]:
        try:
            self._counters[path] = self._counters.get(path) or _Counter(path)
            return list(self._counters[path].read())
        except SensorError:
            self.close()
            raise

    def read(self) -> list[Card]:
        """A remote desktop or a virtual screen lists a card once more, and that has no counter."""
        if self._adapters is None:
            try:
                self._adapters = {tuple(each.luid): each for each in _adapters() if _is_a_card(each)}
            except OSError:
                self._adapters = {}
        adapters, used, cards = self._adapters, Counter[tuple[int, ...]](), []
        for luid, _, size_bytes in self._read(_OF_CARDS) if adapters else ():
            used[luid] += size_bytes
        self._ids = {}
        for number, (luid, each) in enumerate((luid, each) for luid, each in adapters.items() if luid in used):
            self._ids[luid], free_bytes = f"{each.vendor:04x}-{each.device:04x}-{number}", each.own_bytes - used[luid]
            cards.append(Card(self._ids[luid], str(number), each.name, each.own_bytes, max(0, free_bytes), True, True))
        if adapters and not cards:
            # A driver's update gives a card another `luid`.
            self.close()
        return without_carve_outs(cards)

    def programs(self, names: Names) -> Mapping[str, Mapping[str, int]]:
        held = self._read(_OF_PROCESSES) if self._ids else ()
        return by_program(((self._ids[luid], pid, size) for luid, pid, size in held if luid in self._ids), names)

    def close(self) -> None:
        for counter in self._counters.values():
            counter.close()
        self._adapters, self._counters = None, {}
