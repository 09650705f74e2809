"""What is handed out, tried with the programs that people will use on it."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from gpu_scaler.serve.settings import read_settings, valves_from
from rig import install
from rig.card import GIB, Card
from rig.marks import slow
from rig.process import Server, free_port, wait_for
from rig.scripted import LATER, MODEL, Fault, ScriptedOllama
from rig.serve import COMMAND, Serve

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
SYSTEMD = Path("/lib/systemd/systemd")


def as_root_with(program):
    return pytest.mark.skipif(
        sys.platform != "linux" or os.geteuid() != 0 or not shutil.which(program), reason=f"needs root and {program}"
    )


@pytest.fixture
def scripted(real_stack, tmp_path):
    with ScriptedOllama(Card(tmp_path / "card", 4 * GIB), version=LATER) as server:
        yield server


def run(*words, **options):
    return subprocess.run(
        list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout.strip()


def assert_it_serves(url):
    body = {"model": MODEL, "messages": [{"role": "user", "content": "count 1 3"}], "stream": False}
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        assert http.post("/api/chat", json=body).json()["message"]["content"] == "1 2 3"
        page = http.get("/gpu-scaler").text
    assert f"Unload: {MODEL}" in page and "async function refresh" in page


@pytest.mark.parametrize("source", ["wheel", slow("git")])
def test_installed_outside_the_checkout_it_serves_the_page_and_a_chat(scripted, tmp_path, source):
    if source == "wheel":
        run(*UV, "build", "--wheel", "--out-dir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(*UV, "venv", "--python", sys.executable, environment := tmp_path / "environment")
    run(*UV, "pip", "install", "--python", environment, package)
    serve = Serve(tmp_path / "home", scripted.url)
    serve.command[:3] = [environment / "bin/gpu-scaler"]
    serve.env.pop("PYTHONPATH", None)
    with serve:
        assert_it_serves(serve.url)


def _debian_with_python(folder):
    """It stands in for the official Python image, and trusts the certificates that this machine does."""
    run("mmdebstrap", "--quiet", "--variant=essential", "--include=python3-venv,passwd", "bookworm", folder / "root")
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", folder / "root/etc/certificates.crt")
    (folder / "root/etc/pip.conf").write_text("[global]\ncert = /etc/certificates.crt\n")


@as_root_with("buildah")
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_image_serves_as_an_ordinary_user(scripted, tmp_path):
    storage = ["--root", tmp_path / "images", "--runroot", tmp_path / "running", "--storage-driver", "vfs"]
    buildah, apart = ["buildah", *storage], ["--isolation", "chroot"]
    empty = run(*buildah, "from", "scratch")
    run(*buildah, "add", "--quiet", empty, install.once("debian-python", _debian_with_python) / "root", "/")
    run(*buildah, "config", "--env", "PATH=/usr/sbin:/usr/bin", empty)
    run(*buildah, "commit", "--quiet", "--rm", empty, "base")
    run(*buildah, "build", "--quiet", *apart, "--build-arg", "BASE=localhost/base", "--tag", "scaler", ROOT)
    container, server = run(*buildah, "from", "localhost/scaler"), Server(tmp_path / "home")
    assert run(*buildah, "run", *apart, container, "id", "-u") == "10001"
    settings = [f"--env=GPU_SCALER_OLLAMA_URL={scripted.url}", f"--env=GPU_SCALER_LISTEN=127.0.0.1:{server.port}"]
    # Whatever runs in it ends with its first process.
    own_processes = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    server.command = [*own_processes, *buildah, "run", *apart, *settings, container, "gpu-scaler", "serve"]
    with server:
        assert_it_serves(server.url)
        assert "cannot" not in server.log
    shutil.rmtree(tmp_path / "images")


@contextmanager
def users_systemd(folder):
    """Gives the environment of its user. It wants a cgroup, and a sign that the machine was started by systemd."""
    (runtime := folder / "run").mkdir(parents=True, mode=0o700)
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [Path(path) for _, path, kind, flags, *_ in mounts if kind == "cgroup2" or "name=systemd" in flags]
    groups = [root / f"gpu-scaler-test-{os.getpid()}" for root in roots]
    joining = "".join(f"mkdir {group}; echo $$ >{group}/cgroup.procs; " for group in groups)
    script = f"{joining}mount -t tmpfs none /run/systemd; mkdir /run/systemd/system; exec {SYSTEMD} --user"
    env = {"HOME": str(folder), "XDG_RUNTIME_DIR": str(runtime), "PATH": os.environ["PATH"], "DISPLAY": ":0"}
    env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    Path("/run/systemd").mkdir(exist_ok=True)
    with subprocess.Popen(["unshare", "--mount", "sh", "-ec", script], env=env) as manager:
        try:
            wait_for((runtime / "systemd/private").exists, what="systemd")
            yield env
        finally:
            manager.terminate()
            manager.wait(60)
            for group in groups:
                run("find", group, "-depth", "-type", "d", "-delete")


@as_root_with(SYSTEMD)
def test_real_systemd_starts_it_restarts_it_and_stops_it(scripted, tmp_path_factory):
    port = free_port()
    with users_systemd(tmp_path_factory.mktemp("50% of $HOME")) as env:

        def process():
            return int(run("systemctl", "--user", "show", "--property=MainPID", "--value", "gpu-scaler", env=env))

        assert "is running" in run(*COMMAND, "serve", "--at-login", "--ollama", scripted.url, "--listen", port, env=env)
        assert run("systemctl", "--user", "is-enabled", "gpu-scaler", env=env) == "enabled"
        assert_it_serves(f"http://127.0.0.1:{port}")
        first = wait_for(process)
        os.kill(first, signal.SIGKILL)
        wait_for(lambda: process() not in (0, first), what="the restart")
        assert "has stopped" in run(*COMMAND, "serve", "--not-at-login", env=env) and not process()


def test_promtool_finds_no_fault_with_the_metrics(scripted, tmp_path):
    promtool, scripted.faults = install.debian_program("prometheus", "usr/bin/promtool"), [Fault(tokens=1)]
    with Serve(tmp_path / "home", scripted.url, scripted.card) as serve:
        assert_it_serves(serve.url)
        page = wait_for(lambda: "holder=" in (text := serve.http.get("/metrics").text) and text)
    assert "retries_total" in page
    run(promtool, "check", "metrics", input=page)


def test_actionlint_finds_no_fault_with_the_workflows(real_stack):
    workflows = list(ROOT.glob(".github/workflows/*.yml"))
    assert len(workflows) == 2
    run(install.conda("actionlint", "actionlint") / "bin/actionlint", *workflows)


def test_every_line_of_the_sample_settings_works(tmp_path):
    assert read_settings(ROOT / "serve.toml").valves == ()
    (file := tmp_path / "serve.toml").write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", (ROOT / "serve.toml").read_text()))
    settings = read_settings(file)
    assert settings.games and settings.not_games and settings.tenants
    assert len(valves_from(dict(settings.valves)).typed.priorities) == 2


def test_docker_compose_accepts_the_compose_file(real_stack):
    program = next(install.conda("docker-compose", "docker-compose").rglob("docker-compose"))
    assert "pid: host" in run(program, "config", cwd=ROOT)


def test_the_compose_file_has_serve_read_its_ollamas_card(monkeypatch):
    for name, value in yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["gpu-scaler"][
        "environment"
    ].items():
        monkeypatch.setenv(name, value)
    settings = read_settings(ROOT / "serve.toml")
    assert valves_from(dict(settings.valves)).typed.sources[settings.ollama_url].sensor == "local"


def test_the_help_says_what_it_is_for_and_shows_no_python():
    overview = run(*COMMAND, "--help")
    commands = re.findall(r"(?m)^  ([a-z][a-z-]+)  ", overview)
    assert "share one GPU" in overview and len(commands) > 15
    assert not re.findall(r"<\w.*>|valve", "".join([overview, *(run(*COMMAND, name, "--help") for name in commands)]))
