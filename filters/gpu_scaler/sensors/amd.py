"""AMD cards, through amdgpu's sysfs files, or `pyamdgpuinfo` where those are hidden. These calls block."""

import re
from pathlib import Path

from gpu_scaler.core.memory.cards import Card, looks_integrated, without_carve_outs
from vram_estimator.units import GIB

DRM_FOLDER = Path("/sys/class/drm")


class AmdSensor:
    def __init__(self, folder: Path = DRM_FOLDER) -> None:
        self._folder = folder
        self._integrated: dict[Path, bool] = {}

    @property
    def saw_unified_memory(self) -> bool:
        return any(self._integrated.values())

    def _is_integrated(self, device: Path) -> bool:
        """The third byte of gpu_metrics is 1 for a card, and 2 or 3 for a processor that shares its RAM."""
        if device not in self._integrated:
            try:
                self._integrated[device] = (device / "gpu_metrics").read_bytes()[2:3] in (b"\2", b"\3")
            except OSError:
                # Older processors have no such file, and a sleeping card refuses to be read.
                return _seems_an_older_processor(device)
        return self._integrated[device]

    def read(self) -> list[Card]:
        sizes = sorted(self._folder.glob("card*/device/mem_info_vram_total"))
        cards = []
        for size in sizes:
            device, name = size.parent, size.parent.parent.name
            if re.fullmatch(r"card\d+", name) and not self._is_integrated(device):
                total, used = int(size.read_text()), int((device / "mem_info_vram_used").read_text())
                cards.append(Card(name, name.removeprefix("card"), "AMD GPU", total, max(0, total - used), rocm=True))
        return without_carve_outs(cards if sizes else _through_library())


def _text_of(file: Path) -> str:
    return file.read_text() if file.exists() else ""


def _seems_an_older_processor(device: Path) -> bool:
    vram, gtt = (int(_text_of(device / f"mem_info_{kind}_total") or 0) for kind in ("vram", "gtt"))
    # Cards of that age name no maker of memory chips either, and many have 4 GiB. Ollama draws the same line.
    may_be_a_card = (device / "board_info").exists() or (vram > 2 * GIB and gtt < 4 * vram)
    return not may_be_a_card and looks_integrated(vram, gtt, _text_of(device / "mem_info_vram_vendor"))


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
            cards.append(Card(gpu.pci_slot or gpu.path, str(index), gpu.name or "AMD GPU", total, free, rocm=True))
    return cards
