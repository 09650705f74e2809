import json
import socket

import pytest
from typer.testing import CliRunner

from gpu_scaler.cli import machine
from gpu_scaler.cli.app import app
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
    monkeypatch.setattr(machine.LocalSensor, "read", lambda self: [])
    monkeypatch.setattr(machine.platform, "system", lambda: system)
    monkeypatch.setattr(machine.platform, "machine", lambda: "arm64")
    monkeypatch.setattr(machine, "ram_bytes", lambda: 16 * GIB)
    found = json.loads(run("estimate", saved, "--json").output)
    assert found["layers"] == layers and words in found["notes"][0] and found["ram_bytes"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--vram", "8"], "needs a unit"), (["--ctx", "big"], "--ctx"), (["--flash-attention", "maybe"], "on or off")],
)
def test_a_bad_flag_is_one_line(saved, flags, cause):
    result = run("estimate", saved, "--layers", 1, *flags)
    assert result.exit_code == 1 and cause in result.output and result.output.count("\n") == 1


def test_install_without_a_key_says_where_to_get_one():
    result = run("install", "localhost:1", OPEN_WEBUI_API_KEY="")
    assert result.exit_code == 1 and "Settings > Account" in result.output
