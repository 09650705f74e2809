"""The command, when the address that it was given answers nonsense, or never stops."""

import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from gpu_scaler.answers import MAX_ANSWER_BYTES
from gpu_scaler.cli.app import app
from rig import hollow
from rig.scripted import MODEL, NONSENSE, Babbler, ScriptedOllama
from rig.serve import COMMAND
from rig.shapes import SHAPES

LOGINS = {"key": {"OPEN_WEBUI_API_KEY": "key"}, "password": {"OPEN_WEBUI_EMAIL": "a@b.c", "OPEN_WEBUI_PASSWORD": "pw"}}


def run(*arguments, **env):
    return CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)


@pytest.mark.parametrize(("kind", "login"), [*((kind, "key") for kind in NONSENSE), ("null", "password")])
def test_the_game_always_starts_and_sees_no_secret(kind, login):
    program = "import os; print([*os.environ.keys() & {'OPEN_WEBUI_API_KEY', 'OPEN_WEBUI_PASSWORD'}])"
    with Babbler(NONSENSE[kind]) as server:
        command = [*COMMAND, "run", "--url", server.url, "--", sys.executable, "-c", program]
        done = subprocess.run(command, env=os.environ | LOGINS[login], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "[]\n")
    assert "does not answer like Open WebUI" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("kind", NONSENSE)
@pytest.mark.parametrize(
    "words",
    [
        "install URL",
        "uninstall URL",
        "doctor URL",
        "status URL",
        "release --url URL",
        "doctor --ollama URL --gpu-source none",
        "estimate m --ollama URL --vram 8GB",
        "estimate hf.co/a/b --vram 8GB",
        "estimate ollama.com/library/m --vram 8GB",
    ],
)
def test_every_command_ends_with_an_error_of_its_own(kind, words):
    with Babbler(NONSENSE[kind]) as server:
        hubs = dict.fromkeys(("HF_ENDPOINT", "GPU_SCALER_REGISTRY"), server.url)
        result = run(*words.replace("URL", server.url).split(), **hubs, **LOGINS["key"])
    assert result.exit_code == 1 and result.output.strip() and server.sent_bytes < 8 * MAX_ANSWER_BYTES


def test_the_endless_body_of_a_redirect_is_not_read():
    with Babbler(None, 302, {"Location": "/elsewhere"}) as server:
        assert "redirects to /elsewhere" in run("install", server.url, **LOGINS["key"]).output
    assert server.sent_bytes < MAX_ANSWER_BYTES


@pytest.mark.parametrize("place", ["shape", "llama.block_count", "llama.context_length", "general.parameter_count"])
def test_a_size_that_no_float_holds(place, tmp_path):
    show = hollow.show(SHAPES["llama-1b"])
    if place == "shape":
        show["tensors"][0]["shape"] = [10**400]
    else:
        show = {"model_info": show["model_info"] | {"general.parameter_count": 10**9, place: 10**400}}
    (saved := tmp_path / "show.json").write_text(json.dumps(show))
    result = run("estimate", saved, "--vram", "8GB")
    assert result.exit_code == 1 and len(result.output) < 400


def test_a_saved_reply_that_is_nested_too_deeply(tmp_path):
    (saved := tmp_path / "show.json").write_text('{"model_info": ' + NONSENSE["deep"] + "}")
    assert run("estimate", saved, "--vram", "8GB").exit_code == 1


@pytest.mark.parametrize(("version", "is_named"), [("0.40.4", False), ("0.24.0", False), ("0.99.0", True)])
def test_doctor_names_an_ollama_that_is_newer_than_what_was_measured(version, is_named):
    with ScriptedOllama(version=version) as server:
        said = run("doctor", "--ollama", server.url, "--gpu-source", "8GB").output
    assert f"Ollama {version} answers" in said and ("newer than" in said) == is_named


def test_an_installed_model_is_priced_from_its_tensors_and_a_guess_says_so():
    def estimated(server):
        return json.loads(run("estimate", MODEL, "--ollama", server.url, "--layers", 99, "--json").output)

    with ScriptedOllama(shape="qwen3-30b-a3b", version="0.40.4") as server:
        priced, parameters = estimated(server), 30_500_000_000
        server.show = {"model_info": server.show["model_info"] | {"general.parameter_count": parameters}}
        guessed = estimated(server)
    assert (priced["cautious"], priced["notes"]) == (False, [])
    assert guessed["cautious"] and "a guess" in guessed["notes"][0]
