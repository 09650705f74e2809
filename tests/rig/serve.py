"""`gpu-scaler serve` with a home folder of its own, and games that nobody announces."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx

from rig import install
from rig.process import Server
from rig.programs import Game

COMMAND = [sys.executable, "-m", "gpu_scaler"]
STEAM = ".steam/steam/steamapps/common"


class Serve(Server):
    def __init__(self, folder, ollama_url, card=None, host="127.0.0.1", **settings):
        """Its NVML sees `card`. `settings` go into its environment."""
        super().__init__(folder)
        self.command = [*COMMAND, "serve", "--ollama", ollama_url, "--listen", f"{host}:{self.port}"]
        # Tests in another process start games too, under a folder that is named after that process.
        others = {f"popen-gw{n}" for n in range(16)} - {f"popen-{os.environ.get('PYTEST_XDIST_WORKER')}"}
        settings = {"not_games": ";".join(others)} | settings
        self.env = {f"GPU_SCALER_{name.upper()}": value for name, value in settings.items()}
        self.env |= {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ}
        if card:
            self.env |= {"LD_LIBRARY_PATH": install.nvml(), "VGPU_DIR": card.folder}
        self.http = httpx.Client(base_url=self.url, timeout=180, trust_env=False)
        self._boot = 0

    def after(self, program):
        """Has it run this first, in its own process."""
        self.command[1:3] = ["-c", f"{program}\nimport gpu_scaler.__main__"]
        return self

    def in_a_hurry(self, menu_seconds=600):
        """A game has 5 s to start in place of 45, and is level after 2 in place of 10."""
        times = f"needs._STARTING_SECONDS, needs._LEVEL_SECONDS, needs._MENU_SECONDS = 5, 2, {menu_seconds}"
        return self.after(f"from gpu_scaler.serve import needs; {times}")

    def start(self):
        self._boot = len(self.log) if self.log_file.exists() else 0
        return super().start()

    def ready(self):
        return "Its status page is" in self.log[self._boot :]

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)

    def run(self, *words, **options):
        """Another command, by the user that it runs as."""
        env = {"HOME": str(self.folder), "PATH": os.environ["PATH"], "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        return subprocess.run([*COMMAND, *words], env=env, capture_output=True, text=True, timeout=100, **options)

    @property
    def key(self):
        return (self.folder / ".config/gpu-scaler/key").read_text()

    def report(self, seconds=3600):
        return self.http.post("/gpu-scaler/v1/report", json={"seconds": seconds}).raise_for_status().json()

    @property
    def state_folder(self):
        return self.folder / ".local/state/gpu-scaler"

    @property
    def promises(self):
        return [promise["text"] for promise in self.report(0)["servers"][0]["promises"]]

    @property
    def most_memory_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) >> 10

    @property
    def memory_mib(self):
        with open(f"/proc/{self.process.pid}/statm") as figures:  # noqa: PTH123
            return int(figures.read().split()[1]) * 4096 >> 20


def installed(path):
    """A program that only sleeps, for as many seconds as it is told."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path if path.exists() else shutil.copy(shutil.which("sleep"), path)


@contextmanager
def playing(path, card):
    """A process from that path. Its memory is taken through the `Game` that this gives, and is freed when it ends."""
    game = Game(card)
    with subprocess.Popen([installed(path), "3600"]) as process:
        try:
            game.pid = process.pid
            yield game
        finally:
            game.hold(0)
            process.kill()
