"""A game that is started through `gpu-scaler run`."""

import os
import subprocess
import sys
from pathlib import Path

COMMAND = Path(sys.executable).with_name("gpu-scaler")
# Takes its memory all at once, and keeps it until its input ends.
GREEDY_GAME = """
import os, pathlib, sys
from rig.card import Card
from rig.programs import Game
assert "OPEN_WEBUI_API_KEY" not in os.environ
card = Card.__new__(Card)
card.folder, card.prefix = pathlib.Path(sys.argv[1]), "gpu0."
game = Game(card)
print(game.hold(int(sys.argv[2])), flush=True)
sys.stdin.read()
game.hold(0)
sys.exit(7)
"""


def environment(webui):
    tests = str(Path(__file__).parents[1])
    paths = os.pathsep.join([tests, os.environ.get("PYTHONPATH", "")])
    return os.environ | {"OPEN_WEBUI_URL": webui.url, "OPEN_WEBUI_API_KEY": webui.token, "PYTHONPATH": paths}


def start_game(webui, card, size, *flags):
    command = [COMMAND, "run", *flags, "--", sys.executable, "-c", GREEDY_GAME, card.folder, str(size)]
    return subprocess.Popen(command, env=environment(webui), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
