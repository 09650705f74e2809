"""Its settings, its start at login, and the recipes in the manual."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_scaler.serve.at_login import start_at_login, stop_starting_at_login, unit_file
from gpu_scaler.serve.settings import NAMES, read_settings, valves_from
from rig import install
from rig.card import GIB, Card
from vram_estimator.units import InputError

MANUAL = Path(__file__).parents[2] / "docs/serve.md"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("XDG_CONFIG_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("OLLAMA_HOST", raising=False)
    (tmp_path / "gpu-scaler").mkdir()
    return tmp_path


def test_it_needs_no_settings():
    settings = read_settings()
    assert (settings.ollama_url, settings.host, settings.port) == ("http://127.0.0.1:11434", "127.0.0.1", 11435)


def test_an_ollama_host_that_sends_clients_to_serve_is_not_taken_for_ollama(monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", "127.0.0.1:11435")
    assert read_settings().ollama_url == "http://127.0.0.1:11434"
    assert read_settings(listen="11434").ollama_url == "http://127.0.0.1:11435"


@pytest.mark.parametrize("host", ["0.0.0.0", "0.0.0.0:11434", "http://0.0.0.0:11434/", ":11434", "[::]:11434", "::"])
def test_an_ollama_that_listens_everywhere_is_reached_on_loopback(monkeypatch, host):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert read_settings().ollama_url == "http://127.0.0.1:11434"


def test_the_manual_sets_ollama_host_for_one_command_only():
    """Ollama's own app on Windows listens where that variable of the user's says."""
    pages = [page.read_text() for page in (*MANUAL.parent.glob("*.md"), MANUAL.parents[1] / "README.md")]
    assert set(re.findall(r"OLLAMA_HOST=\S*11435( ollama)?", "".join(pages))) == {" ollama"}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("8000", ("127.0.0.1", 8000)),
        (":8000", ("127.0.0.1", 8000)),
        (" HTTP://0.0.0.0:8000/ ", ("0.0.0.0", 8000)),
        ("172.17.0.1", ("172.17.0.1", 11435)),
        ("[::1]:8000", ("::1", 8000)),
    ],
)
def test_addresses_as_people_type_them(typed, meant):
    settings = read_settings(listen=typed)
    assert (settings.host, settings.port) == meant


def test_flags_overrule_the_environment_and_that_the_file(home, monkeypatch):
    written = """Listen = 1\nollama-url = "file:1"\ncooldown_seconds = "5m"\nmax_retries = 1\ngames = ["a", "b; c"]
        pinned_models = ["x", "y:2"]\n[tenants]\nComfyUI = "localhost:8188/"\nllama-swap = "http://localhost:1/v1"\n"""
    (home / "gpu-scaler/serve.toml").write_text(written, encoding="utf-8-sig")
    monkeypatch.setenv("GPU_SCALER_MAX_RETRIES", "2")
    monkeypatch.setenv("GPU_SCALER_LISTEN", "2")
    settings = read_settings(ollama="flag")
    valves = valves_from(dict(settings.valves))
    assert (settings.ollama_url, settings.port, settings.games) == ("http://flag:11434", 2, ("a", "b; c"))
    assert (valves.cooldown_seconds, valves.max_retries, valves.pins) == (300, 2, ["x:latest", "y:2"])
    assert [(each.kind, each.url) for each in settings.tenants] == [
        ("comfyui", "http://localhost:8188"),
        ("llamaswap", "http://localhost:1"),
    ]


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("cooldown = 5", "no setting 'cooldown'; write cooldown_seconds"),
        ("max_retries = 99", "the setting max_retries: '99' should be less than or equal to 10$"),
        ("max_retries = ", "cannot read .*Invalid value"),
        ('listen = "a:b"', "cannot listen on"),
        ('tenants = "blender = localhost:1"', "'blender' is none of .*comfyui"),
        ("#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=["name", "value", "syntax", "address", "tenant", "size"],
)
def test_a_mistake_is_named(home, written, cause):
    (file := home / "own.toml").write_text(written)
    with pytest.raises(InputError, match=cause):
        read_settings(file)


def test_the_manual_names_every_setting_of_its_own():
    assert all(f" `{name}`" in MANUAL.read_text().partition("## Settings")[2] for name in NAMES[:5])


@pytest.fixture
def systemctl(home, monkeypatch):
    """A stand-in that notes its calls."""
    (home / "systemctl").write_text(f'#!/bin/sh\necho "$@" >> {home}/calls\n')
    (home / "loginctl").write_text("#!/bin/sh\necho yes\n")
    for name in ("systemctl", "loginctl"):
        (home / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}{os.pathsep}{os.environ['PATH']}")
    return lambda: (home / "calls").read_text().splitlines()


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")
def test_it_starts_at_login_until_that_is_undone(systemctl, monkeypatch):
    monkeypatch.setenv("GPU_SCALER_GAMES", 'a "b"\n[Service]')
    start_at_login(["--config", "/my files/100%$HOME\\.toml"])
    unit = unit_file().read_text()
    assert '"serve" "--config" "/my files/100%%$$HOME\\x5c.toml"\n' in unit
    assert 'Environment="GPU_SCALER_GAMES=a \\x22b\\x22\\x0a[Service]"\n' in unit
    assert systemctl()[-2:] == ["--user enable gpu-scaler.service", "--user restart gpu-scaler.service"]
    if shutil.which("systemd-analyze"):
        checked = subprocess.run(["systemd-analyze", "verify", unit_file()], capture_output=True, text=True)
        assert checked.returncode == 0 and "gpu-scaler" not in checked.stderr, checked.stderr
    assert stop_starting_at_login() and "--user disable --now gpu-scaler.service" in systemctl()
    assert not unit_file().exists() and not stop_starting_at_login()


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")
@pytest.mark.parametrize(
    ("session", "lingers", "may_change", "said"),
    [
        ("SSH_CONNECTION", "no", True, "lingering is now on"),
        ("SSH_CONNECTION", "no", False, "until you run: sudo loginctl enable-linger"),
        ("SSH_CONNECTION", "yes", True, ""),
        ("WAYLAND_DISPLAY", "no", True, ""),
    ],
)
def test_with_no_desktop_it_outlasts_the_logout(
    systemctl, home, monkeypatch, capsys, session, lingers, may_change, said
):
    cases = f"show-user) echo {lingers};; enable-linger) {f'touch {home}/lingers' if may_change else 'exit 1'};;"
    (home / "loginctl").write_text(f"#!/bin/sh\ncase $2 in {cases} esac\n")
    monkeypatch.delenv("SSH_CONNECTION", raising=False)
    monkeypatch.setenv(session, "1")
    start_at_login([])
    printed = capsys.readouterr().out
    assert said in printed if said else not printed
    assert (home / "lingers").exists() == ("now on" in said)


READ = """
from gpu_scaler.sensors.nvidia import NvidiaSensor
from gpu_scaler.serve.nvml import PyNvml
for sensor in NvidiaSensor(), NvidiaSensor(PyNvml):
    try:
        print(sensor.read(), sensor.programs({}))
    except Exception as error:
        print(type(error).__name__)
    sensor.close()
"""


@pytest.mark.parametrize(
    "state", [{"other": GIB, "game": 1}, {"instances": 2}, {"windows": 1, "game": 1}, {"refusal": 3}, {"refusal": 15}]
)
def test_nvidias_binding_reads_what_the_built_in_one_does(real_stack, tmp_path, state):
    Card(tmp_path, 8 * GIB).set(**state)
    env = os.environ | {"LD_LIBRARY_PATH": str(install.nvml()), "VGPU_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", READ], env=env, text=True)
    # A card that has no memory of its own is read as the RAM, which moves in between.
    own, nvidias = re.sub(r"free_bytes=\d+(?=.*is_the_ram=True)", "", printed).splitlines()
    assert own == nvidias
    assert ("total_bytes" in own) != (state.get("refusal") == 15)
