"""Intel's Arc cards on Linux, whose drivers tell of their memory only through an ioctl."""

import ctypes
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gpu_scaler.core.memory.cards import Card
from gpu_scaler.sensors.drm import DrmSensor, name_in_the_pci_list, number_in
from gpu_scaler.sensors.sensor import Names

_INTEL = 0x8086
# The kernel's numbers: each driver's call for queries, its query for regions of memory, and the class of a card's own.
_XE_QUERY, _XE_REGIONS, _I915_QUERY, _I915_REGIONS, _ON_THE_CARD = 0xC0286440, 1, 0xC0106479, 4, 1
# For both drivers: a region's class, its size, and what is used (xe) or free (i915).
_REGION = struct.Struct("=H6xQQ64x")


def _ask(descriptor: int, call: int, question: bytes) -> bytes:
    if sys.platform == "win32":
        raise OSError("Windows has no DRM")
    import fcntl

    return fcntl.ioctl(descriptor, call, question)


def _regions_under_xe(descriptor: int) -> list[tuple[int, int, int]]:
    """Each is its class, its size and what is used. The first question gets the size of the answer."""
    query = struct.Struct("=8xIIQ16x")
    size_bytes = query.unpack(_ask(descriptor, _XE_QUERY, query.pack(_XE_REGIONS, 0, 0)))[1]
    answer = ctypes.create_string_buffer(size_bytes)
    _ask(descriptor, _XE_QUERY, query.pack(_XE_REGIONS, size_bytes, ctypes.addressof(answer)))
    return list(_REGION.iter_unpack(answer.raw[8:]))


def _regions_under_i915(descriptor: int) -> list[tuple[int, int, int]]:
    """It takes a list of items, and puts an error in place of an item's size."""
    item = struct.Struct("=Qi4xQ")

    def ask(size_bytes: int, address: int) -> int:
        items = ctypes.create_string_buffer(item.pack(_I915_REGIONS, size_bytes, address), item.size)
        _ask(descriptor, _I915_QUERY, struct.pack("=I4xQ", 1, ctypes.addressof(items)))
        return max(0, int(item.unpack(items.raw)[1]))

    answer = ctypes.create_string_buffer(ask(0, 0))
    ask(len(answer), ctypes.addressof(answer))
    return [(kind, total, total - free) for kind, total, free in _REGION.iter_unpack(answer.raw[16:])]


_REGIONS_UNDER = {"xe": _regions_under_xe, "i915": _regions_under_i915}


class IntelSensor(DrmSensor):
    def _arcs(self) -> dict[str, Path]:
        """A processor's own GPU is always at this place on the bus, and is not woken to be asked."""
        intels = {card: each for card, each in self._devices("vendor").items() if number_in(each / "vendor") == _INTEL}
        return {card: device for card, device in intels.items() if device.resolve().name != "0000:00:02.0"}

    def _total_and_used_bytes(self, device: Path) -> tuple[int, int]:
        regions: list[tuple[int, int, int]] = []
        ask, node = _REGIONS_UNDER.get((device / "driver").resolve().name), next(device.glob("drm/renderD*"), None)
        if ask and node:
            with suppress(OSError), (self._root / "dev/dri" / node.name).open("rb") as file:
                regions = [region for region in ask(file.fileno()) if region[0] == _ON_THE_CARD]
        return sum(total for _, total, _ in regions), sum(used for _, _, used in regions)

    def read(self) -> list[Card]:
        cards = []
        for card, device in self._arcs().items():
            total, used = self._total_and_used_bytes(device)
            # Most kernels tell an ordinary user that nothing is used, which is never true.
            if used:
                name = name_in_the_pci_list(self._root, _INTEL, number_in(device / "device")) or "Arc"
                cards.append(Card(card, card.removeprefix("card"), f"Intel {name}", total, max(0, total - used)))
        return cards

    def programs(self, names: Names) -> Mapping[str, Mapping[str, int]]:
        return self._programs_on(self._arcs(), names)
