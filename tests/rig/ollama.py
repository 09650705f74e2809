"""Real Ollama on the simulated card, and what its log says it did."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx

from rig import install
from rig.card import Card
from rig.process import Server, wait_for

SMOL = "smol:latest"


class Ollama(Server):
    def __init__(self, folder, version=install.OLLAMA, hollow=False, models=None, **settings):
        super().__init__(folder)
        self.card = Card(folder / "card")
        self.models = models or folder / "models"
        self.command = [install.ollama(version), "serve"]
        self.env = {
            "VGPU_DIR": self.card.folder,
            "OLLAMA_HOST": self.url,
            "OLLAMA_MODELS": self.models,
            "OLLAMA_NO_CLOUD": 1,
            "OLLAMA_NOPRUNE": 1,
        } | settings
        if hollow:
            self.env["VGPU_HOLLOW"] = 1
        self.http = httpx.Client(base_url=self.url, timeout=180, trust_env=False)
        self._mark = 0

    def ready(self):
        return super().ready() and self.http.get("/api/version").is_success

    def with_smol(self):
        shutil.copytree(smol_store(), self.models, dirs_exist_ok=True, copy_function=lambda a, b: Path(b).symlink_to(a))
        return self

    def mark(self):
        """Count from here."""
        self._mark = len(self.log)

    @property
    def recent_log(self):
        return self.log[self._mark :]

    @property
    def loads(self):
        """The `num_gpu` of each load, where -1 is none."""
        return [int(n) for n in re.findall(r'msg="loading model".* requested=(-?\d+)', self.recent_log)]

    @property
    def crashes(self):
        return len(re.findall(r"^(?:CUDA error|vgpu: allocating)", self.recent_log, re.M))

    @property
    def layers(self):
        """How many layers the latest load put on the GPU."""
        placed = re.findall(r"Operation:commit.* GPULayers:(\d*)", self.log)[-1]
        return int(placed or 0)

    def runners(self):
        tasks = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [int(pid) for task in tasks for pid in task.read_text().split()]

    def resident(self):
        return {model["name"]: model for model in self.http.get("/api/ps").json()["models"]}

    def unload(self):
        for name in self.resident():
            self.http.post("/api/generate", json={"model": name, "keep_alive": 0})
        wait_for(lambda: not self.resident() and not self.card.held, what="Ollama to unload")


def smol_store():
    """A model store that holds SmolLM2-135M-Instruct."""

    def build(models):
        with tempfile.TemporaryDirectory() as folder, Ollama(Path(folder), models=models) as server:
            modelfile = Path(folder) / "Modelfile"
            modelfile.write_text(f"FROM {install.smollm_weights()}\nPARAMETER num_thread 1\n")
            command = [server.command[0], "create", SMOL, "-f", modelfile]
            subprocess.run(command, env={"OLLAMA_HOST": server.url, "HOME": folder}, check=True, capture_output=True)

    return install.once("smollm2-store", build)
