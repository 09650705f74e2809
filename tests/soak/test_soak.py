import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.usefixtures("real_stack"), pytest.mark.timeout(400)]


def soak(*arguments):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    return subprocess.run([sys.executable, "-m", "soak", *arguments], env=env, capture_output=True, text=True)


def test_a_short_soak_passes():
    done = soak("--seconds", "25", "--seed", "1")
    assert done.returncode == 0 and "after a retry" in done.stdout, done.stdout + done.stderr
    assert re.search(r"[1-9]\d* yields", done.stdout), done.stdout


@pytest.mark.slow
def test_a_short_soak_through_serve_passes():
    done = soak("--seconds", "45", "--seed", "1", "--serve")
    assert done.returncode == 0 and "serve restarted" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
def test_it_catches_a_word_said_twice():
    done = soak("--seconds", "120", "--seed", "1", "--plant", "repeat")
    assert done.returncode == 1 and "FAILED with seed 1" in done.stdout and " got " in done.stdout, done.stdout
