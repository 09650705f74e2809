"""AMD's cards on Linux, through amdgpu's sysfs files, or `pyamdgpuinfo` where those are hidden."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from gpu_scaler.core.memory.cards import Card, looks_integrated, without_carve_outs
from gpu_scaler.sensors.drm import DrmSensor, name_in_the_pci_list, number_in, text_of
from gpu_scaler.sensors.ram import ram_as_a_card
from gpu_scaler.sensors.sensor import Names
from vram_estimator.units import GIB

# Strix Halo is the only processor whose GPU Ollama uses without being told to.
_AMD, _STRIX_HALO = 0x1002, 0x1586
_SIZE_FILE = "mem_info_vram_total"
_PRODUCT_LISTS = ("opt/amdgpu/share/libdrm/amdgpu.ids", "usr/share/libdrm/amdgpu.ids")


class AmdSensor(DrmSensor):
    def __init__(self, root: Path = Path("/")) -> None:
        super().__init__(root)
        self._integrated: dict[Path, bool] = {}

    def _is_integrated(self, device: Path) -> bool:
        """The third byte of gpu_metrics is 1 for a card, and 2 or 3 for a processor that shares its RAM."""
        if device not in self._integrated:
            try:
                self._integrated[device] = (device / "gpu_metrics").read_bytes()[2:3] in (b"\2", b"\3")
            except OSError:
                # Older processors have no such file, and a sleeping card refuses to be read.
                return _seems_an_older_processor(device)
        return self._integrated[device]

    def _card(self, card: str, device: Path) -> Card:
        total, used = (int((device / f"mem_info_vram_{figure}").read_text()) for figure in ("total", "used"))
        name = _product(self._root, number_in(device / "device"), number_in(device / "revision"))
        return Card(card, card.removeprefix("card"), name, total, max(0, total - used), hides_other_programs=True)

    def read(self) -> list[Card]:
        if not (devices := self._devices(_SIZE_FILE)):
            return without_carve_outs(_through_library())
        halos = [card for card, device in devices.items() if number_in(device / "device") == _STRIX_HALO]
        own = (
            self._card(card, each) for card, each in devices.items() if not (card in halos or self._is_integrated(each))
        )
        return without_carve_outs(list(own)) or [_with_the_ram(self._card(card, devices[card])) for card in halos]

    def programs(self, names: Names) -> Mapping[str, Mapping[str, int]]:
        """What a program holds of unified memory is mostly not in the part that is counted here."""
        devices = self._devices(_SIZE_FILE).items()
        return self._programs_on({card: each for card, each in devices if not self._is_integrated(each)}, names)


def _with_the_ram(carve_out: Card) -> Card:
    """What the firmware sets aside for the GPU is missing from the system's RAM."""
    ram = ram_as_a_card(carve_out.id, carve_out.index, carve_out.name)
    return replace(
        ram, total_bytes=ram.total_bytes + carve_out.total_bytes, free_bytes=ram.free_bytes + carve_out.free_bytes
    )


@cache
def _product(root: Path, device: int, revision: int) -> str:
    """Several products share a chip, and only libdrm's list tells them apart."""
    listed = "\n".join(text_of(root / place) for place in _PRODUCT_LISTS)
    found = re.search(rf"(?mi)^{device:04x},\s*{revision:02x},\s*(.+)", listed)
    return found[1] if found else f"AMD {name_in_the_pci_list(root, _AMD, device) or 'GPU'}"


def _seems_an_older_processor(device: Path) -> bool:
    vram, gtt = (number_in(device / f"mem_info_{kind}_total") for kind in ("vram", "gtt"))
    # Cards of that age name no maker of memory chips either, and many have 4 GiB. Ollama draws the same line.
    may_be_a_card = (device / "board_info").exists() or (vram > 2 * GIB and gtt < 4 * vram)
    return not may_be_a_card and looks_integrated(vram, gtt, text_of(device / "mem_info_vram_vendor"))


def _through_library() -> list[Card]:
    try:
        import pyamdgpuinfo

        gpus = [pyamdgpuinfo.get_gpu(index) for index in range(pyamdgpuinfo.detect_gpus())]
    except (ImportError, FileNotFoundError):
        return []
    cards = []
    for index, gpu in enumerate(gpus):
        if total := gpu.memory_info["vram_size"]:
            free = max(0, total - gpu.query_vram_usage())
            card_id, name = gpu.pci_slot or gpu.path, gpu.name or "AMD GPU"
            cards.append(Card(card_id, str(index), name, total, free, hides_other_programs=True))
    return cards
