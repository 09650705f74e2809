"""The benchmarks and the soak start with the path that their scripts give them, which is narrower than pytest's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the rig needs Linux")
@pytest.mark.parametrize("name", ["bench", "soak"])
def test_the_command_starts(name):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    shown = subprocess.check_output([sys.executable, "-m", name, "--help"], env=env, text=True, timeout=60)
    assert shown.startswith(f"usage: scripts/{name}")
