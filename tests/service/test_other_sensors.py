"""AMD and Intel on Linux, Windows' counters, unified memory, and several of them in one machine."""

import ctypes
import fcntl
import json
import os
import platform
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from gpu_scaler.core.memory.cards import Card, SensorError, chosen_cards
from gpu_scaler.sensors.amd import AmdSensor
from gpu_scaler.sensors.intel import IntelSensor
from gpu_scaler.sensors.local import LocalSensor
from gpu_scaler.sensors.nvidia import NvidiaSensor
from rig import card as ledger
from rig import install
from rig.card import GIB, MIB
from rig.sysfs import Sysfs
from vram_estimator.hardware import rated_card

PCI_LIST = """1002  Advanced Micro Devices, Inc. [AMD/ATI]
\t73ff  Navi 23 [Radeon RX 6600/6600 XT/6600M]
\t\t1458 2334  A board
# A remark
\t7550  Navi 48
8086  Intel Corporation
\t56a0  DG2 [Arc A770]
\t9999  Something else
"""
GONE = 4194300


def figures(cards):
    return [(card.index, card.total_bytes // MIB, card.free_bytes // MIB) for card in cards]


@pytest.fixture
def machine(tmp_path):
    (machine := Sysfs(tmp_path)).write("usr/share/misc/pci.ids", PCI_LIST)
    return machine


@pytest.fixture
def ram(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=32 * GIB, available=20 * GIB))


def test_amd_skips_connectors_and_integrated_gpus(machine):
    machine.amd("card0", 512 * MIB)
    machine.amd("card1", 16 * GIB, GIB, metrics=1)
    machine.amd("card1-DP-1", 16 * GIB)
    machine.amd("card2", 96 * GIB, metrics=3, device="0x1586")
    machine.amd("card3", 4 * GIB, mem_info_gtt_total=30 * GIB)
    cards = AmdSensor(machine.root).read()
    assert figures(cards) == [("1", 16384, 15360)]
    assert cards[0].hides_other_programs


def test_an_older_amd_card_in_a_machine_with_much_ram_is_still_a_card(machine):
    machine.amd("card0", 4 * GIB, mem_info_gtt_total=15 * GIB)
    assert figures(AmdSensor(machine.root).read()) == [("0", 4096, 4096)]


def test_amd_falls_back_on_the_library_where_sysfs_is_hidden(tmp_path, monkeypatch):
    gpu = SimpleNamespace(
        memory_info={"vram_size": 8 * GIB}, query_vram_usage=lambda: GIB, pci_slot="0000:03:00.0", name=None
    )
    monkeypatch.setitem(sys.modules, "pyamdgpuinfo", SimpleNamespace(detect_gpus=lambda: 1, get_gpu=lambda index: gpu))
    assert figures(AmdSensor(tmp_path).read()) == [("0", 8192, 7168)]


@pytest.mark.parametrize(
    ("device", "revision", "name", "gb_per_second"),
    [
        ("0x744c", "0xc8", "AMD Radeon RX 7900 XTX", 960),
        ("0x744c", "0xcc", "AMD Radeon RX 7900 XT", 800),
        ("0x73ff", "0xc1", "AMD Radeon RX 6600/6600 XT/6600M", None),
        ("0x7550", "0xc0", "AMD Navi 48", None),
        ("0x9999", "0x00", "AMD GPU", None),
    ],
)
def test_an_amd_card_has_its_name_and_a_rating_only_if_that_is_certain(machine, device, revision, name, gb_per_second):
    listed = "1.0.0\n744C,\tC8,\tAMD Radeon RX 7900 XTX\n744C,\tCC,\tAMD Radeon RX 7900 XT"
    machine.write("usr/share/libdrm/amdgpu.ids", listed)
    machine.amd("card0", 20 * GIB, device=device, revision=revision)
    (card,) = AmdSensor(machine.root).read()
    assert card.name == name
    assert (rated.bytes_per_second / 1e9 if (rated := rated_card(card.name)) else None) == gb_per_second


@pytest.mark.parametrize(("device", "expected"), [("0x1586", [("0", 128 << 10, 115 << 10)]), ("0x15bf", [])])
def test_strix_halo_is_the_ram_and_its_carve_out_and_other_processors_are_nothing(machine, ram, device, expected):
    machine.amd("card0", 96 * GIB, GIB, metrics=3, device=device)
    cards = AmdSensor(machine.root).read()
    assert figures(cards) == expected
    assert all(card.is_the_ram for card in cards)


def test_apple_silicon_is_the_ram(monkeypatch, ram):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert LocalSensor().read() == [Card("apple", "0", "Apple silicon", 32 * GIB, 20 * GIB, is_the_ram=True)]


@pytest.mark.parametrize(
    ("driver", "lines"),
    [
        ("amdgpu", "drm-memory-vram:\t{kib} KiB\ndrm-memory-gtt: \t99999 KiB"),
        ("amdgpu", "drm-total-vram:\t99999 MiB\ndrm-resident-vram:\t{mib} MiB\ndrm-memory-vram:\t{kib} KiB"),
        (
            "xe",
            "drm-total-system:\t0\ndrm-total-vram0:\t{kib} KiB\ndrm-shared-vram0:\t16 MiB\ndrm-cycles-rcs:\t28257900",
        ),
        ("i915", "drm-total-system0:\t5 MiB\ndrm-total-local0:\t{bytes}"),
    ],
)
def test_fdinfo_counts_each_client_once_and_passes_over_what_has_ended_or_is_denied(
    machine, monkeypatch, driver, lines
):
    slot = machine.amd("card1", 16 * GIB) if driver == "amdgpu" else machine.intel("card1", driver)

    def client(number, mib, slot=slot):
        sizes = lines.format(mib=mib, kib=mib << 10, bytes=mib << 20)
        return f"drm-driver:\t{driver}\ndrm-pdev:\t{slot}\ndrm-client-id:\t{number}\n{sizes}"

    for pid, descriptor, fdinfo in [
        (10, 3, client(1, 100)),
        (10, 4, client(1, 100)),
        (11, 3, client(1, 100)),
        (11, 4, client(2, 20)),
        (11, 5, client(3, 999, "0000:09:00.0")),
        (11, 6, None),
        (12, 3, client(4, 999)),
        (GONE, 3, client(5, 999)),
        (os.getpid(), 3, client(6, 7)),
    ]:
        machine.opened(pid, descriptor, fdinfo)
    machine.opened(10, 9, client(7, 999), "/tmp/a file")

    def iterdir(folder, real=Path.iterdir):
        if folder.parent.name == "12":
            raise PermissionError
        return real(folder)

    monkeypatch.setattr(Path, "iterdir", iterdir)
    sensor = (AmdSensor if driver == "amdgpu" else IntelSensor)(machine.root)
    held = {"Fox Hunt": 120 * MIB, Path("/proc/self/comm").read_text().strip(): 7 * MIB}
    assert sensor.programs({10: "Fox Hunt", 11: "Fox Hunt", 12: "Secret"}) == {"card1": held}


def kernel(driver, total, used):
    """Its ioctl, by xe_drm.h and i915_drm.h. The system's RAM is a region too."""

    def number(command, size):
        return 3 << 30 | size << 16 | ord("d") << 8 | 0x40 + command

    def xe(_, call, question):
        extensions, query, size, data, *reserved = struct.unpack("QIIQQQ", question)
        assert (call, query, extensions, reserved) == (number(0, 40), 1, 0, [0, 0])
        regions = ((0, 64 * GIB, GIB), (1, total, used))
        answer = struct.pack("II", 2, 0) + b"".join(
            struct.pack("HHI10Q", c, c, 4096, t, u, *[0] * 8) for c, t, u in regions
        )
        assert size in (0, len(answer))
        ctypes.memmove(data, answer, size)
        return struct.pack("QIIQQQ", 0, query, len(answer), data, 0, 0)

    def i915(_, call, question):
        items, flags, address = struct.unpack("IIQ", question)
        query, size, _, data = struct.unpack("QiIQ", ctypes.string_at(address, 24))
        assert (call, items, flags, query) == (number(0x39, 16), 1, 0, 4)
        regions = ((0, 64 * GIB, 64 * GIB), (1, total, total - used))
        answer = struct.pack("4I", 2, 0, 0, 0) + b"".join(
            struct.pack("HHI10Q", c, 0, 0, t, f, *[0] * 8) for c, t, f in regions
        )
        ctypes.memmove(data, answer, size)
        ctypes.memmove(address + 8, struct.pack("i", len(answer)), 4)
        return question

    return {"xe": xe, "i915": i915}[driver]


@pytest.mark.parametrize("driver", ["xe", "i915"])
def test_an_arc_is_read_only_where_the_kernel_tells_its_use(machine, monkeypatch, driver):
    def denied(*_):
        raise PermissionError

    machine.intel("card0", driver, "0000:00:02.0")
    machine.intel("card1", driver)
    readings = []
    for ioctl in (kernel(driver, 16 * GIB, GIB), kernel(driver, 16 * GIB, 0), denied):
        monkeypatch.setattr(fcntl, "ioctl", ioctl)
        readings.append(IntelSensor(machine.root).read())
    assert readings == [[Card("card1", "1", "Intel Arc A770", 16 * GIB, 15 * GIB)], [], []]


def test_a_maker_with_no_card_is_searched_for_one_only_now_and_then_unless_there_is_no_other(monkeypatch):
    nvidia, amd, now = [Card("GPU-a", "0", "RTX", 8 * GIB, GIB)], [], [100]
    monkeypatch.setattr(NvidiaSensor, "read", lambda _: list(nvidia))
    monkeypatch.setattr(AmdSensor, "read", lambda _: list(amd))
    monkeypatch.setattr("gpu_scaler.sensors.local.time", SimpleNamespace(monotonic=lambda: now[0]))
    assert len((sensor := LocalSensor()).read()) == 1
    amd.append(Card("card0", "0", "Radeon", 16 * GIB, GIB))
    assert len(sensor.read()) == 1
    now[0] += 10
    assert len(sensor.read()) == 2
    card = amd.pop()
    nvidia.clear()
    assert sensor.read() == []
    amd.append(card)
    assert sensor.read() == [card]


def test_cards_of_two_makers_are_both_read_and_a_broken_driver_hides_neither(monkeypatch):
    def broken(_):
        raise SensorError("NVML does not start")

    nvidia, amd = Card("GPU-a", "0", "RTX", 8 * GIB, GIB), [Card("card0", "0", "Radeon", 16 * GIB, GIB)]
    monkeypatch.setattr(AmdSensor, "read", lambda _: amd)
    monkeypatch.setattr(NvidiaSensor, "read", lambda _: [nvidia])
    assert [(card.id, card.index) for card in LocalSensor().read()] == [("GPU-a", "0"), ("card0", "1")]
    assert chosen_cards(LocalSensor().read(), ["0"]) == [nvidia]
    for integrated in (Card("card0", "0", "APU", 2 * GIB, 0), Card("card0", "0", "Halo", 64 * GIB, 0, is_the_ram=True)):
        amd[:] = [integrated]
        assert LocalSensor().read() == [nvidia]
    monkeypatch.setattr(NvidiaSensor, "read", broken)
    assert LocalSensor().read() == amd
    amd.clear()
    with pytest.raises(SensorError, match="NVML does not start"):
        LocalSensor().read()


READ_HERE = """
import json, os
from gpu_scaler.sensors.local import LocalSensor, SensorError
try:
    cards, held = (sensor := LocalSensor()).read(), sensor.programs({1: "Fox Hunt"})
    print(json.dumps([[c.id[:4], c.free_bytes >> 30, c.spills, c.hides_other_programs, held.get(c.id)] for c in cards]))
except SensorError as error:
    print(json.dumps(str(error)))
sensor.close()
"""


@pytest.mark.parametrize(
    ("has_nvml", "denial", "expected"),
    [
        (False, 0, [["1002", 5, True, True, {"Fox Hunt": 3 * GIB}]]),
        (True, 0, [["GPU-", 5, True, True, {"Fox Hunt": 3 * GIB}]]),
        (False, 0xC0000BDB, "Windows' counters of GPU memory cannot be read (error 0xC0000BDB)"),
        (True, 0xC0000BDB, [["GPU-", 5, True, True, None]]),
    ],
)
def test_windows_counts_a_card_and_its_processes_also_beside_nvml(real_stack, tmp_path, has_nvml, denial, expected):
    ledger.Card(tmp_path, 8 * GIB).set(other=3 * GIB, game=1, windows=1, denial=denial)
    libraries = f"{install.windows_counters()}:{install.nvml() if has_nvml else tmp_path}"
    env = os.environ | {"LD_LIBRARY_PATH": libraries, "VGPU_DIR": str(tmp_path)}
    assert json.loads(subprocess.check_output([sys.executable, "-c", READ_HERE], env=env)) == expected
