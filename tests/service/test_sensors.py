import asyncio
import json
import os
import subprocess
import sys

import httpx
import pynvml
import pytest
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from gpu_scaler.addresses import source_for
from gpu_scaler.core.memory.cards import Card, SensorError, chosen_cards
from gpu_scaler.core.settings.typed_values import LOCAL, Source, parse_sources
from gpu_scaler.sensors.exporter import cards_on_page
from gpu_scaler.sensors.nvml import NvmlCode
from gpu_scaler.sensors.sampler import Sampler
from rig import card as ledger
from rig import install
from rig.card import GIB, MIB
from rig.process import Server, wait_for
from rig.sysfs import Sysfs
from vram_estimator import InputError


def figures(cards):
    return [(card.index, card.total_bytes // MIB, card.free_bytes // MIB) for card in cards]


NVML_PROGRAM = """
import json, os, pathlib, pynvml, sys
from gpu_scaler.sensors.nvidia import NvidiaSensor, SensorError
sensor, total_file = NvidiaSensor(), pathlib.Path(os.environ["VGPU_DIR"], "gpu0.total")
def read():
    try:
        return [[card.index, card.total_bytes >> 30, card.free_bytes >> 30] for card in sensor.read()]
    except SensorError as error:
        return str(error)
"""


@pytest.fixture
def with_nvml(real_stack, tmp_path):
    """Runs statements that set `result` in a process whose NVML sees the ledger in `tmp_path`."""

    def run(statements):
        env = os.environ | {"LD_LIBRARY_PATH": str(install.nvml()), "VGPU_DIR": str(tmp_path)}
        program = f"{NVML_PROGRAM}{statements}\nprint(json.dumps(result))"
        return json.loads(subprocess.check_output([sys.executable, "-c", program], env=env))

    return run


def test_nvml_reads_every_card_with_no_package(with_nvml, tmp_path):
    ledger.Card(tmp_path, 8 * GIB).set(other=GIB)
    ledger.Card(tmp_path, 4 * GIB, index=1)
    assert with_nvml("sys.modules['pynvml'] = None; result = read()") == [["0", 8, 7], ["1", 4, 4]]


def test_the_calls_agree_with_nvidias_own_binding(with_nvml, tmp_path):
    ledger.Card(tmp_path, 8 * GIB).set(other=3 * GIB + 1)
    ours, theirs = with_nvml(
        "(card,) = sensor.read(); pynvml.nvmlInit(); device = pynvml.nvmlDeviceGetHandleByIndex(0)\n"
        "memory = pynvml.nvmlDeviceGetMemoryInfo(device)\n"
        "result = [[card.id, card.name, card.total_bytes, card.free_bytes],\n"
        "    [pynvml.nvmlDeviceGetUUID(device), pynvml.nvmlDeviceGetName(device), memory.total, memory.free]]"
    )
    assert ours == theirs
    assert all(code == getattr(pynvml, f"NVML_ERROR_{code.name}") for code in NvmlCode if code)


def test_a_card_that_withholds_its_memory_is_no_reading(with_nvml, tmp_path):
    ledger.Card(tmp_path).set(refusal=NvmlCode.NO_PERMISSION)
    assert with_nvml("result = read()") == []


def test_a_card_with_no_memory_of_its_own_is_read_as_the_ram(with_nvml, tmp_path):
    ledger.Card(tmp_path).set(refusal=NvmlCode.NOT_SUPPORTED)
    read = with_nvml("result = [[card.total_bytes, card.is_the_ram] for card in sensor.read()]")
    assert read == [[os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), True]]


def test_nvml_reads_mig_instances_in_place_of_their_card(with_nvml, tmp_path):
    ledger.Card(tmp_path, 80 * GIB).set(instances=2)
    assert with_nvml("result = read()") == [["0:0", 40, 40], ["0:1", 40, 40]]


def test_a_lost_card_is_found_again_although_an_earlier_copy_left_nvml_started(with_nvml, tmp_path):
    ledger.Card(tmp_path, 8 * GIB)
    lost, found = with_nvml(
        "NvidiaSensor().read(); read(); total_file.rename(away := total_file.with_name('away'))\n"
        "lost = read(); away.rename(total_file); result = [lost, read()]"
    )
    assert "NVML lost the GPU" in lost and found == [["0", 8, 8]]


def test_a_worker_that_stops_shuts_nvml_down(with_nvml, tmp_path):
    ledger.Card(tmp_path, 8 * GIB)
    before, after = with_nvml("""
import asyncio, ctypes, threading
from gpu_scaler.service.runtime import AdminValves, Runtime
from gpu_scaler.store import MemoryBackend
def count():
    return ctypes.CDLL("libnvidia-ml.so.1").nvmlDeviceGetCount_v2(ctypes.byref(ctypes.c_uint()))
async def look():
    runtime = await Runtime.start(MemoryBackend())
    await runtime.server(AdminValves(), "http://localhost:1", {}).machine.sampler.read()
    counted = count()
    runtime.stop()
    return [counted]
result = asyncio.run(look())
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join()
result.append(count())""")
    assert (before, after) == (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_UNINITIALIZED)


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
    assert (card.spills, card.hides_other_programs) == (page is SMI, page is not DCGM)


@pytest.mark.parametrize("name", ['a "b" {c}, d="e"', "back\\slash\\", "显卡 ", "} 5"])
def test_a_page_is_read_as_prometheus_own_library_wrote_it(name):
    registry = CollectorRegistry()
    for figure, mib in (("FREE", 6000), ("USED", 2192)):
        Gauge(f"DCGM_FI_DEV_FB_{figure}", "", ["gpu", "modelName"], registry=registry).labels("1", name).set(mib)
    (card,) = cards_on_page(generate_latest(registry).decode())
    assert (card.name, figures([card])) == (name, [("1", 8192, 6000)])


def drm_page(card, vram_gib, gtt_gib, chips=""):
    sizes = {"vram_size": vram_gib * GIB, "vram_used": vram_gib * GIB * 0.95, "gtt_size": gtt_gib * GIB}
    lines = [f'node_drm_memory_{figure}_bytes{{card="{card}"}} {size:e}' for figure, size in sizes.items()]
    return "\n".join([*lines, f'node_drm_card_info{{card="{card}",memory_vendor="{chips}",vendor="amd"}} 1\n'])


@pytest.mark.parametrize(("vram_gib", "gtt_gib"), [(0.5, 8), (1, 3.5), (2, 7), (4, 14)])
def test_an_apu_on_an_exporters_page_is_not_a_small_full_card(vram_gib, gtt_gib):
    apu = drm_page("card0", vram_gib, gtt_gib)
    with pytest.raises(SensorError, match="only integrated GPUs"):
        cards_on_page(apu)
    assert [card.id for card in cards_on_page(apu + drm_page("card1", 4, 16, "samsung"))] == ["card1"]


def test_mig_instances_are_not_whole_cards():
    instances = cards_on_page(
        "".join(
            f'DCGM_FI_DEV_FB_{figure}{{gpu="0",UUID="GPU-a",GPU_I_ID="{instance}"}} 5000\n'
            for instance in (1, 2)
            for figure in ("FREE", "USED")
        )
    )
    with pytest.raises(SensorError, match=r"only one of the MIG instances 0:1, 0:2.*'cards 0:1'"):
        chosen_cards(instances)
    assert figures(chosen_cards(instances, parse_sources("a:1 = local cards 0:2")["http://a:1"].cards)) == [
        ("0:2", 10000, 5000)
    ]
    assert chosen_cards(instances + cards_on_page(DCGM)) == cards_on_page(DCGM)
    with pytest.raises(SensorError, match="sum of a card's MIG instances"):
        cards_on_page(SMI + 'nvidia_smi_mig_mode_current{uuid="abcdef12-34"} 1')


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
        "https://big:11434": Source(vram_bytes=24 * GIB),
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

    sampler = Sampler(Source("http://localhost:9835/metrics"), sensor)
    assert [await sampler.read() for _ in range(3)] == [None] * 3 and len(asked) == 1
    release.set()
    for _ in range(3):
        await asyncio.sleep(0.01)
        reading = await sampler.read()
    assert reading[0].free_bytes == 4


@pytest.mark.parametrize(("second_hangs", "free_bytes"), [(False, 7), (True, 1)])
async def test_a_reading_that_was_under_way_serves_only_if_no_later_one_comes(second_hangs, free_bytes):
    seen, asked, release = [7, 1], asyncio.Event(), asyncio.Event()

    async def sensor():
        card = Card("a", "0", "GPU", 8, seen.pop())
        asked.set()
        await (asyncio.sleep(10) if second_hangs and not seen else release.wait())
        return [card]

    sampler = Sampler(Source("http://localhost:9835/metrics"), sensor)
    watcher = asyncio.create_task(sampler.read())
    await asked.wait()
    asyncio.get_running_loop().call_soon(release.set)
    chats = await asyncio.gather(*(sampler.read() for _ in range(5)))
    assert [reading[0].free_bytes for reading in (await watcher, *chats)] == [1, *[free_bytes] * 5]


async def test_a_driver_that_is_slow_to_start_is_waited_for():
    card, delays = Card("a", "0", "GPU", 8, 4), [0, 0.7]

    async def sensor():
        await asyncio.sleep(delays.pop())
        return [card]

    sampler = Sampler(Source(LOCAL), sensor)
    assert [await sampler.read(), await sampler.read()] == [(card,)] * 2


def cards_from(exporter, awaited):
    def page():
        return httpx.get(f"{exporter.url}/metrics", trust_env=False).text

    with exporter:
        wait_for(lambda: awaited in page(), 10)
        return cards_on_page(page())


def test_real_nvitop_exporter_is_read(real_stack, tmp_path):
    (card := ledger.Card(tmp_path / "card", 8 * GIB)).set(other=GIB)
    exporter, program = Server(tmp_path), install.program("nvitop-exporter", "1.7.2") / "nvitop-exporter"
    exporter.command = [program, "--hostname", "here", "--bind-address", "127.0.0.1", "--port", exporter.port]
    exporter.env = {"LD_LIBRARY_PATH": install.nvml(), "VGPU_DIR": card.folder}
    assert [(each.name, *figures([each])) for each in cards_from(exporter, "gpu_memory_free_MiB{")] == [
        ("Simulated GPU", ("0", 8192, 7168))
    ]


def test_real_node_exporter_is_read(real_stack, tmp_path):
    machine = Sysfs(tmp_path)
    machine.amd("card0", 512 * MIB, 500 * MIB, mem_info_gtt_total=16 * GIB)
    machine.amd("card1", 16 * GIB, GIB, mem_info_gtt_total=16 * GIB, mem_info_vram_vendor="samsung")
    exporter = Server(tmp_path)
    exporter.command = [install.debian_program("prometheus-node-exporter", "usr/bin/prometheus-node-exporter")]
    exporter.command += ["--collector.disable-defaults", "--collector.drm", f"--path.sysfs={tmp_path}/sys"]
    exporter.command += [f"--web.listen-address=127.0.0.1:{exporter.port}"]
    (card,) = cards_from(exporter, "node_drm_card_info{")
    assert (figures([card]), card.hides_other_programs) == ([("1", 16384, 15360)], True)
