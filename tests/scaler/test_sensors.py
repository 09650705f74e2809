import asyncio
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from gpu_scaler.sensors.amd import AmdSensor
from gpu_scaler.sensors.exporter import cards_on_page
from gpu_scaler.sensors.nvidia import NvidiaSensor
from gpu_scaler.sensors.reading import Card, SensorError
from gpu_scaler.sensors.sources import LOCAL, Source, parse_sources, source_for
from gpu_scaler.sensors.watch import Watch
from rig import card as ledger
from rig import install
from rig.card import GIB, MIB
from vram_estimator import InputError


def figures(cards):
    return [(card.index, card.total_bytes // MIB, card.free_bytes // MIB) for card in cards]


def test_nvml_reads_every_card(real_stack, tmp_path):
    ledger.Card(tmp_path, 8 * GIB).set(other=GIB)
    ledger.Card(tmp_path, 4 * GIB, index=1)
    program = (
        "from gpu_scaler.sensors.nvidia import *; print([[c.total_bytes, c.free_bytes] for c in NvidiaSensor().read()])"
    )
    env = os.environ | {"LD_LIBRARY_PATH": str(install.nvml()), "VGPU_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=env)
    assert json.loads(printed) == [[8 * GIB, 7 * GIB], [4 * GIB, 4 * GIB]]


@pytest.mark.parametrize(
    ("code", "unified"), [(pynvml.NVML_ERROR_NOT_SUPPORTED, True), (pynvml.NVML_ERROR_NO_PERMISSION, False)]
)
def test_a_card_that_withholds_its_memory_is_no_reading(monkeypatch, code, unified):
    def refuse(handle):
        raise pynvml.NVMLError(code)

    calls = {
        "Init": lambda: None,
        "DeviceGetCount": lambda: 1,
        "DeviceGetHandleByIndex": int,
        "DeviceGetMemoryInfo": refuse,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    sensor = NvidiaSensor()
    assert (sensor.read(), sensor.saw_unified_memory) == ([], unified)


def amd_card(folder, name, total, used=0, revision=None):
    device = folder / name / "device"
    device.mkdir(parents=True)
    (device / "mem_info_vram_total").write_text(f"{total}\n")
    (device / "mem_info_vram_used").write_text(f"{used}\n")
    if revision:
        (device / "gpu_metrics").write_bytes(bytes([120, 0, revision, 1]))


def test_amd_skips_connectors_and_integrated_gpus(tmp_path):
    amd_card(tmp_path, "card0", 512 * MIB)
    amd_card(tmp_path, "card1", 16 * GIB, GIB, revision=1)
    amd_card(tmp_path, "card1-DP-1", 16 * GIB)
    amd_card(tmp_path, "card2", 96 * GIB, revision=3)
    assert figures(AmdSensor(tmp_path).read()) == [("1", 16384, 15360)]


def test_amd_falls_back_on_the_library_where_sysfs_is_hidden(tmp_path, monkeypatch):
    gpu = SimpleNamespace(
        memory_info={"vram_size": 8 * GIB}, query_vram_usage=lambda: GIB, pci_slot="0000:03:00.0", name=None
    )
    monkeypatch.setitem(sys.modules, "pyamdgpuinfo", SimpleNamespace(detect_gpus=lambda: 1, get_gpu=lambda index: gpu))
    assert figures(AmdSensor(tmp_path).read()) == [("0", 8192, 7168)]


DCGM = """# HELP DCGM_FI_DEV_FB_FREE Free memory.
DCGM_FI_DEV_FB_FREE{gpu="1",UUID="GPU-abcdef12-34",modelName="A \\"big\\" card",pod="a"} 6000
DCGM_FI_DEV_FB_FREE{gpu="1",UUID="GPU-abcdef12-34",modelName="A \\"big\\" card",pod="b"} 6000
DCGM_FI_DEV_FB_USED{gpu="1",UUID="GPU-abcdef12-34",pod="a"} 500
DCGM_FI_DEV_FB_USED{gpu="1",UUID="GPU-abcdef12-34"} 2000
DCGM_FI_DEV_FB_RESERVED{gpu="1",UUID="GPU-abcdef12-34"} 192
DCGM_FI_DEV_FB_USED_PERCENT{gpu="1",UUID="GPU-abcdef12-34"} 0.25
"""
SMI = """nvidia_smi_gpu_info{name="RTX",uuid="abcdef12-34",driver_model_current="WDDM"} 1
nvidia_smi_index{uuid="abcdef12-34"} 1
nvidia_smi_memory_total_bytes{uuid="abcdef12-34"} 8.589934592e+09
nvidia_smi_memory_used_bytes{uuid="abcdef12-34"} 2.097152e+09
nvidia_smi_memory_free_bytes{uuid="abcdef12-34"} 6.291456e+09
"""
NODE = """node_load1 0.5\r
node_drm_memory_vram_size_bytes{card="card0"} 0\r
node_drm_memory_vram_used_bytes{card="card0"} 0\r
node_drm_memory_vram_size_bytes{card="card1"} 8.589934592e+09\r
node_drm_memory_vram_used_bytes{card="card1"} 2.298478592e+09\r
"""


@pytest.mark.parametrize("page", [DCGM, SMI, NODE])
def test_three_exporters_give_the_same_card(page):
    (card,) = cards_on_page(page)
    assert figures([card]) == [("1", 8192, 6000)]
    assert (
        card.is_called("1") and card.is_called("card1" if page is NODE else "GPU-ABCDEF12") and not card.is_called("0")
    )
    assert card.spills == (page is SMI)


@pytest.mark.parametrize(
    ("page", "cause"),
    [("<html>", "no GPU memory metrics"), (SMI.replace("6.291456e+09", "NaN"), "is nan"), (SMI * 500, "over 2000")],
)
def test_a_page_that_gives_no_reading_says_why(page, cause):
    with pytest.raises(SensorError, match=cause):
        cards_on_page(page)


def test_this_machines_cards_are_never_applied_to_another():
    for url in ("http://localhost:11434", "http://127.0.0.2:11434", "http://host.docker.internal:11434"):
        assert source_for(url, {}) == Source(LOCAL)
    for url in ("http://gpu-box.example:11434", "http://ollama:11434", "http://192.0.2.7:11434"):
        assert source_for(url, {}) == Source()


def test_sources_as_people_type_them():
    typed = (
        " HTTP://Box:11434/ = box:9835 Cards=0, 1;\n127.0.0.1:11434=None; https://u:p@big = 24 gb; a:1 = LOCAL card 2;"
    )
    assert parse_sources(typed) == {
        "http://box:11434": Source("http://box:9835/metrics", ("0", "1")),
        "http://localhost:11434": Source(),
        "https://big:443": Source(vram_bytes=24 * GIB),
        "http://a:1": Source(LOCAL, ("2",)),
    }


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("box:11434", "write it like"),
        ("a:1=local;box:x = b:1", "entry 2.*web address"),
        ("a:1 = locl", "locl"),
        ("a" * 9000, "8000"),
    ],
)
def test_a_mistyped_source_is_named(typed, cause):
    with pytest.raises(InputError, match=cause):
        parse_sources(typed)


async def test_a_sensor_that_hangs_is_asked_once_and_used_again_when_it_recovers():
    asked, release = [], asyncio.Event()

    async def sensor():
        asked.append(1)
        await release.wait()
        return [Card("a", "0", "GPU", 8, 4)]

    watch = Watch(Source("http://localhost:9835/metrics"), sensor)
    assert [await watch.read() for _ in range(3)] == [None] * 3 and len(asked) == 1
    release.set()
    for _ in range(3):
        await asyncio.sleep(0.01)
        reading = await watch.read()
    assert reading[0].free_bytes == 4


async def test_a_driver_that_is_slow_to_start_is_waited_for():
    card, delays = Card("a", "0", "GPU", 8, 4), [0, 0.7]

    async def sensor():
        await asyncio.sleep(delays.pop())
        return [card]

    watch = Watch(Source(LOCAL), sensor)
    assert [await watch.read(), await watch.read()] == [(card,)] * 2
