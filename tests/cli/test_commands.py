import json
import socket
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from gpu_scaler.cli import checks, machine
from gpu_scaler.cli.app import app
from gpu_scaler.cli.webui import FUNCTION_FILE
from gpu_scaler.sensors.ram import AppleSensor
from rig import hollow
from rig.card import GIB, MIB
from rig.scripted import MODEL, ScriptedOllama
from rig.shapes import SHAPES


def run(*arguments, **env):
    return CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "[bold]llama.json"
    path.write_text(json.dumps(hollow.show(SHAPES["llama-8b"])))
    return path


def test_explain():
    assert json.loads(run("explain", "cudaMalloc failed: out of memory", "--json").output)["kind"] == "gpu_memory"
    assert "system memory" in run("explain", "-1: signal: killed").output


def test_an_estimate_from_a_file_contacts_no_server(saved, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", None)
    flags = ("--ctx", "8K", "--flash-attention", "OFF", "--ollama-version", "v0.24", "--json")
    found = json.loads(run("estimate", saved, "--layers", 99, *flags).output)
    parts = [found[f"{part}_bytes"] for part in ("weights", "kv", "compute")]
    assert [part // MIB for part in parts] == [4403, 1024, 564]
    assert (found["layers"], found["total_layers"], found["gpu_bytes"]) == (33, 33, sum(parts))


def test_several_cards_are_drawn_and_split(saved):
    flags = ("--vram", "6 GB", "--vram", "3gib", "--ctx", "16k")
    assert json.loads(run("estimate", saved, *flags, "--json").output)["tensor_split"] == [22, 11]
    drawn = run("estimate", saved, *flags).output
    assert "[bold]llama.json: 33 of 33 layers" in drawn and "of 3.0 GiB, 11 layers" in drawn and "131072" in drawn


def test_a_name_is_asked_of_ollama_whose_version_picks_the_engine():
    with ScriptedOllama() as server:
        found = json.loads(run("estimate", MODEL, "--vram", "8GB", "--json", OLLAMA_HOST=server.url[7:]).output)
    assert (found["engine"], found["layers"]) == ("llama_runner", 17)


@pytest.mark.parametrize(("system", "layers", "words"), [("Linux", 0, "CPU alone"), ("Darwin", 33, "Unified memory")])
def test_no_card_is_an_answer(saved, monkeypatch, system, layers, words):
    monkeypatch.setattr(machine.LocalSensor, "read", lambda self: AppleSensor().read())
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16 * GIB, available=12 * GIB))
    found = json.loads(run("estimate", saved, "--json").output)
    assert found["layers"] == layers and words in found["notes"][0] and found["ram_bytes"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--vram", "8"], "needs a unit"), (["--ctx", "big"], "--ctx"), (["--flash-attention", "maybe"], "on or off")],
)
def test_a_bad_flag_is_one_line(saved, flags, cause):
    result = run("estimate", saved, "--layers", 1, *flags)
    assert result.exit_code == 1 and cause in result.output and result.output.count("\n") == 1


def test_install_without_a_login_says_how_to_give_one():
    result = run("install", "localhost:1", OPEN_WEBUI_API_KEY="")
    assert result.exit_code == 1 and "OPEN_WEBUI_PASSWORD" in result.output and "switch API keys on" in result.output


def estimated(tmp_path, shape, *flags, **reply):
    (path := tmp_path / "show.json").write_text(json.dumps(hollow.show(SHAPES[shape]) | reply))
    return json.loads(run("estimate", path, *flags, "--json").output)


def test_a_file_is_priced_for_the_newest_ollama_and_the_batch_that_it_picks(tmp_path):
    flags = ("--ctx", "32k", "--vram", "24GB")
    plain, newest, first = (
        estimated(tmp_path, "llama-8b", *flags, *version)
        for version in ((), ("--ollama-version", "0.40.4"), ("--ollama-version", "0.30.0"))
    )
    assert plain == newest != first and (plain["batch"], plain["cautious"]) == (1024, False)


def test_a_tags_draft_is_priced_as_a_real_gpu_logged_it(tmp_path):
    flags = ("--layers", 66, "--ctx", 200704, "--batch", 512, "--kv-cache-type", "q4_0")
    drafting = estimated(tmp_path, "qwen3.8-27b-mtp", *flags, parameters="draft_num_predict              4")
    assert drafting["kv_bytes"] // MIB == 5060
    assert drafting["gpu_bytes"] - estimated(tmp_path, "qwen3.8-27b-mtp", *flags)["gpu_bytes"] > 1800 * MIB


def test_a_tags_main_gpu_is_that_card_alone(tmp_path):
    found = estimated(tmp_path, "llama-8b", "--vram", "8GB", "--vram", "8GB", parameters="main_gpu  1")
    assert found["tensor_split"] == [0, 33]


@pytest.mark.parametrize(
    "reply", [{"modelfile": f"DRAFT /blobs/sha256-{'0' * 64}"}, {"parameters": "draft_num_predict 4"}]
)
def test_a_draft_that_cannot_be_seen_makes_the_answer_cautious(tmp_path, reply):
    found = estimated(tmp_path, "gemma4-12b", "--layers", 99, **reply)
    assert found["cautious"] and "not counted" in found["notes"][0]


def test_explain_needs_no_quotes():
    assert json.loads(run("explain", "CUDA", "error:", "out", "of", "memory", "--json").output)["kind"] == "gpu_memory"


def test_version():
    assert run("--version").output == f"gpu-scaler {version('gpu-scaler')}\n"


@pytest.mark.skipif(sys.platform == "win32", reason="ruff does not run under Wine")
def test_doctor_takes_a_reformatted_function_for_the_same():
    def warns(content):
        row = {"is_active": True, "is_global": True, "content": content}
        return any("differs" in finding.text for finding in checks.function_findings(row, "URL"))

    ours = FUNCTION_FILE.read_text(encoding="utf-8")
    command = [sys.executable, "-m", "ruff", "format", "--isolated", "--line-length", "40", "-"]
    reformatted = subprocess.check_output(command, input=ours, encoding="utf-8", timeout=60)
    assert reformatted.split() != ours.split() and not warns(reformatted)
    assert warns(ours.replace("default=90", "default=80")) and warns(ours[:5000])
