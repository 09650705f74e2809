"""What the drivers of Linux's DRM have in common: the cards' folders, their names, and memory by process."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from gpu_scaler.sensors.sensor import Names, Sensor, by_program

_PCI_LISTS = ("usr/share/hwdata/pci.ids", "usr/share/misc/pci.ids")
# A driver may give several figures for one region. The first of these is the nearest to what lies on the card.
_FIGURES = ("resident", "memory", "total")
_ON_THE_CARD = re.compile(r"drm-(resident|memory|total)-((?:vram|local)\d*)")
_UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20}


def text_of(file: Path) -> str:
    """Empty for a file that is missing or may not be read."""
    with suppress(OSError):
        return file.read_text(errors="replace").strip()
    return ""


def number_in(file: Path) -> int:
    return int(text_of(file) or "0", 0)


@cache
def name_in_the_pci_list(root: Path, vendor: int, device: int) -> str:
    """The list names the chip, and the product in brackets."""
    listed = "\n".join(text_of(root / place) for place in _PCI_LISTS)
    found = re.search(rf"(?m)^{vendor:04x} .*\n(?:[\t#].*\n)*?\t{device:04x} +(?:.*\[(.*)\]|(.*))", listed)
    return found[1] or found[2] if found else ""


class DrmSensor(Sensor):
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def _devices(self, vendor_file: str) -> dict[str, Path]:
        """By a name such as card0, those that have this file. A connector, such as card0-DP-1, is no card."""
        folders = (file.parent for file in sorted(self._root.glob(f"sys/class/drm/card*/device/{vendor_file}")))
        return {folder.parent.name: folder for folder in folders if re.fullmatch(r"card\d+", folder.parent.name)}

    def _programs_on(self, devices: Mapping[str, Path], names: Names) -> Mapping[str, Mapping[str, int]]:
        """A client counts once, however many descriptors and processes share it."""
        cards = {folder.resolve().name: card for card, folder in devices.items()}
        clients: dict[tuple[str, str], tuple[str, int, int]] = {}
        for pid, fields in _open_cards(self._root / "proc") if cards else ():
            if card := cards.get(fields.get("drm-pdev", "")):
                clients.setdefault((card, fields.get("drm-client-id", "")), (card, pid, _held_bytes(fields)))
        return by_program(clients.values(), names)


def _open_cards(proc: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Another user's process shows nothing, and any may end or close a file meanwhile."""
    for pid in sorted(int(folder.name) for folder in proc.glob("[0-9]*")):
        descriptors: list[Path] = []
        with suppress(OSError):
            descriptors = list((proc / f"{pid}/fd").iterdir())
        for descriptor in descriptors:
            with suppress(OSError):
                if descriptor.readlink().parent == Path("/dev/dri"):
                    yield (
                        pid,
                        dict(re.findall(r"(?m)^([^:\s]+):\s*(.*)", text_of(proc / f"{pid}/fdinfo/{descriptor.name}"))),
                    )


def _held_bytes(fields: Mapping[str, str]) -> int:
    regions: dict[str, dict[str, int]] = {}
    for name, text in fields.items():
        if (key := _ON_THE_CARD.fullmatch(name)) and (size := re.fullmatch(r"(\d+) *(KiB|MiB|)", text.strip())):
            regions.setdefault(key[2], {})[key[1]] = int(size[1]) * _UNITS[size[2]]
    return sum(sizes[min(sizes, key=_FIGURES.index)] for sizes in regions.values())
