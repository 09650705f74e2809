"""The command and `serve` on Windows Python. The tests of the proxy in tests/serve run there too, with --wine."""

import json
import shutil
import time

import httpx
import pytest

from rig import hollow
from rig.card import GIB, MIB, Card
from rig.process import free_port, wait_for
from rig.scripted import LATER, MODEL, ScriptedOllama
from rig.shapes import SHAPES
from rig.wine import ROOT, WindowsServe, in_windows, python

pytestmark = pytest.mark.wine
HI = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "stream": False}
RUN_KEY = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Run"
READ = """
import sys
from gpu_scaler.sensors.nvidia import NvidiaSensor
from gpu_scaler.serve.nvml import PyNvml
sensor = NvidiaSensor(PyNvml) if sys.argv[1:] else NvidiaSensor()
print([(card.free_bytes >> 30, card.spills) for card in sensor.read()], *sensor.programs({}).values())
"""


@pytest.fixture
def card(tmp_path):
    (card := Card(tmp_path / "card", 4 * GIB)).set(runtime=300 * MIB, windows=1)
    return card


@pytest.fixture
def scripted(card):
    with ScriptedOllama(card, version=LATER) as server:
        yield server


@pytest.fixture
def serve(wine, scripted, tmp_path):
    with WindowsServe(wine, tmp_path / "Zoë's files", scripted.url, scripted.card, cooldown_seconds=1) as server:
        server.http.post("/api/chat", json=HI).raise_for_status()
        yield server


@pytest.mark.timeout(900)
def test_the_tests_that_need_no_card_pass_there(wine):
    files = ("tests/cli", "tests/serve/test_settings.py", "tests/serve/test_games.py")
    ended = wine.run(
        python(), "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files, cwd=ROOT, seconds=800
    )
    assert ended.returncode == 0 and " passed" in ended.stdout, ended.stdout[-6000:] + ended.stderr


@pytest.mark.parametrize("folder", ["windows/system32", "Program Files/NVIDIA Corporation/NVSMI"])
def test_both_bindings_find_the_library_of_a_new_and_an_old_driver(wine, card, folder):
    card.set(other=GIB, game=1)
    (place := wine.drive_c / folder).mkdir(parents=True, exist_ok=True)
    moved = wine.nvml.rename(place / "nvml.dll")
    try:
        ends = [
            wine.run(python(), "-c", READ, *more, env={"VGPU_DIR": in_windows(card.folder)}) for more in ([], ["1"])
        ]
    finally:
        moved.rename(wine.nvml)
    assert [each.stdout.strip() for each in ends] == ["[(3, True)] Counter()"] * 2, ends


def test_a_redirected_estimate_has_its_bars(wine, tmp_path):
    (saved := tmp_path / "Zoë's model.json").write_text(json.dumps(hollow.show(SHAPES["llama-8b"])))
    drawn = wine.gpu_scaler("estimate", in_windows(saved), "--card", "8GB").stdout
    assert "████" in drawn and "?" not in drawn


def test_run_holds_its_claim_until_the_game_that_a_launcher_started_has_ended(wine, serve, scripted, tmp_path):
    game = f"import os, time\nopen({in_windows(tmp_path / 'started')!r}, 'w')\n"
    game += f"while not os.path.exists({in_windows(tmp_path / 'quit')!r}): time.sleep(0.1)"
    launcher = f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {game!r}]); sys.exit(5)"
    words = [python(), "-m", "gpu_scaler", "run", "--", in_windows(python()), "-c", launcher]
    with wine.start(*words, env=serve.env) as run:
        try:
            wait_for((tmp_path / "started").exists, 60)
            time.sleep(2)
            serve.http.post("/api/chat", json=HI)
            assert scripted.loads[-1] == 0
        finally:
            (tmp_path / "quit").touch()
        assert run.wait(30) == 5
    serve.http.post("/api/chat", json=HI)
    assert scripted.loads[-1] != 0


def test_ctrl_c_is_left_to_the_program_and_a_crash_keeps_its_status(wine):
    """Wine has no console to type into, so the signal is raised from within."""
    program = """import signal, sys, threading; from gpu_scaler.cli.launching import run_to_its_end
threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
print(run_to_its_end([sys.executable, '-c', 'import os, time; time.sleep(3); os._exit(-1073741819)']))"""
    ended = wine.run(python(), "-c", program)
    assert (ended.stdout.strip(), ended.stderr) == ("-1073741819", "")


@pytest.mark.parametrize(
    ("folder", "name"),
    [("Program Files (x86)/Steam/steamapps/common/Fox Hunt", "Fox Hunt"), ("Spiele/Owl", "Owl"), ("Alt/Bear", "Bear")],
    ids=["Steam", "listed by Epic", "listed by GOG"],
)
def test_serve_makes_room_for_a_game_in_a_windows_library(wine, scripted, tmp_path, folder, name):
    (manifests := wine.drive_c / "ProgramData/Epic/EpicGamesLauncher/Data/Manifests").mkdir(parents=True, exist_ok=True)
    (manifests / "1.item").write_text(json.dumps({"InstallLocation": r"C:\Spiele\Owl"}))
    wine.run("reg", "add", r"HKLM\SOFTWARE\WOW6432Node\GOG.com\Games\1", "/v", "path", "/d", r"C:\Alt\Bear", "/f")
    (place := wine.drive_c / folder).mkdir(parents=True)
    for file in (python(), *python().parent.glob("*python3*.dll"), *python().parent.glob("[vz]*.dll")):
        shutil.copy(file, place / ("game.exe" if file == python() else file.name))
    with WindowsServe(wine, tmp_path / "home", scripted.url, scripted.card, cooldown_seconds=1) as serve:
        serve.http.post("/api/chat", json=HI)
        game = ["C:\\" + f"{folder}/game.exe".replace("/", "\\"), "-c", "import time; time.sleep(4)"]
        with wine.start(*game, env={"PYTHONHOME": in_windows(python().parent)}):
            wait_for(lambda: f"{name} has started" in serve.log and not scripted.runners, 10)
        wait_for(lambda: f"{name} has ended" in serve.log and scripted.runners)


def test_it_starts_at_login_with_no_console_and_stops_cleanly(wine, scripted):
    port, env = free_port(), {"VGPU_DIR": in_windows(scripted.card.folder)}
    url = f"http://127.0.0.1:{port}"
    at_login = ("serve", "--at-login", "--ollama", scripted.url, "--listen", str(port))
    try:
        for _ in range(2):
            assert "starts at every login" in wine.gpu_scaler(*at_login, env=env).stdout
        entry = wine.run("reg", "query", RUN_KEY, "/v", "GPU Scaler").stdout
        assert rf"pythonw.exe -m gpu_scaler serve --ollama {scripted.url} --listen {port}" in entry
        assert httpx.post(f"{url}/api/chat", json=HI, trust_env=False).is_success
        assert "Simulated GPU" in wine.gpu_scaler("status").stdout
    finally:
        stopped = wine.gpu_scaler("serve", "--not-at-login")
    (state,) = wine.drive_c.glob("users/*/AppData/Local/gpu-scaler")
    assert "has stopped" in stopped.stdout and wine.run("reg", "query", RUN_KEY, "/v", "GPU Scaler").returncode
    assert (state / "serve.log").read_text().count("stops once the running replies") == 2
    assert list(state.glob("*.sqlite3")) and not list(state.glob("*-wal"))
    with pytest.raises(httpx.ConnectError):
        httpx.get(url, trust_env=False)


def test_a_start_at_login_that_fails_says_why(wine, scripted):
    try:
        ended = wine.gpu_scaler("serve", "--at-login", "--ollama", f":{free_port()}", "--listen", str(scripted.port))
        assert ended.returncode == 1 and "cannot listen on" in ended.stderr
        assert "cannot listen on" in wine.gpu_scaler("status", "--ollama", scripted.url).stdout
    finally:
        wine.gpu_scaler("serve", "--not-at-login")


COUNTERS = """
from gpu_scaler.sensors.local import LocalSensor
cards = (sensor := LocalSensor()).read()
print([(card.id[:4], card.free_bytes >> 30, card.spills) for card in cards], *sensor.programs({1: "Fox Hunt"}).values())
"""


@pytest.mark.parametrize(("overrides", "card_id"), [("nvml=", "1002"), ("nvml=n", "GPU-")])
def test_a_german_windows_counts_the_card_and_its_processes(wine, card, overrides, card_id):
    # A card of 4 GiB with an unknown name would be taken for a processor's own GPU.
    card.set(total=8 * GIB, other=GIB, game=1)
    with wine.with_counters(overrides) as env:
        ended = wine.run(python(), "-c", COUNTERS, env=env | {"VGPU_DIR": in_windows(card.folder)})
    assert ended.stdout.strip() == f"[('{card_id}', 7, True)] Counter({{'Fox Hunt': {GIB}}})", ended.stderr
