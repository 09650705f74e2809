"""The benchmarks and the soak start with the path that their scripts give them, which is narrower than pytest's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from bench.accuracy import recorded_loads
from rig import install, newer
from vram_estimator.settings import NEWEST_OLLAMA


@pytest.mark.skipif(sys.platform != "linux", reason="the rig needs Linux")
@pytest.mark.parametrize("name", ["bench", "soak"])
def test_the_command_starts(name):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    shown = subprocess.check_output([sys.executable, "-m", name, "--help"], env=env, text=True, timeout=60)
    assert shown.startswith(f"usage: scripts/{name}")


@pytest.mark.parametrize(
    ("listed", "status", "words"),
    [
        ("example.org/ollama v0.9.0 v0.40.4 v0.41.0-rc1", 0, "which is the newest"),
        ("example.org/ollama v0.40.4 v0.40.10 v0.5.0", 1, "and 0.40.10 is out"),
        ("name (0.41.0)\nAvailable versions: 0.41.0, 0.40.4, 0.42.0.dev1", 1, "and 0.41.0 is out"),
        ("example.org/ollama", 2, "lists no release"),
    ],
)
def test_a_newer_release_is_named(listed, status, words, capsys):
    assert newer.report([("Ollama", "0.40.4", listed)]) == status and words in capsys.readouterr().out


def test_the_estimator_is_measured_on_the_ollama_that_the_rig_builds():
    assert {load["version"] for load in recorded_loads()} >= {NEWEST_OLLAMA} == {install.BUILT_OLLAMA}
