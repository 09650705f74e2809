"""Real Ollama on the simulated card, and what its log says it did."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx

from rig import install
from rig.card import Card
from rig.process import Server, wait_for
from vram_estimator.engines import LLAMA_SERVER_SINCE
from vram_estimator.settings import parse_version

SMOL = "smol:latest"
# The same with no Go template. From 0.30 on, llama-server then applies the one in the GGUF file.
SMOL_OWN_TEMPLATE = "smol:own-template"
# A prompt that is read again gives slightly other numbers. In the reply to this one, no two tokens come near a tie.
DICTATION = (
    "Repeat this text: The quick brown fox jumps over the lazy dog, and then it runs home through the dark green "
    "forest to find its mother, who is waiting with a warm dinner of fish and berries by the old stone wall."
)


class Ollama(Server):
    def __init__(self, folder, version=None, hollow=False, models=None, card=None, **settings):
        """Ollama reads a card's size once, as it starts, so set it before."""
        super().__init__(folder)
        self.version = version or install.ollama_version()
        self.runs_llama_server = parse_version(self.version) >= LLAMA_SERVER_SINCE
        self.card = card or Card(folder / "card")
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
            self.env |= {"VGPU_HOLLOW": 1} | ({"LD_PRELOAD": install.zeros()} if self.runs_llama_server else {})
        self.http = httpx.Client(base_url=self.url, timeout=180, trust_env=False)
        self._mark = 0

    def ready(self):
        return super().ready() and self.http.get("/api/version").is_success

    def stop(self):
        """A killed runner counts as alive until the system reaps it, so strike it from the ledger."""
        runners = self.runners() if self.process else []
        super().stop()
        for pid in runners:
            for entry in self.card.folder.glob(f"gpu*.pid{pid}"):
                entry.unlink()

    def with_smol(self):
        # Ollama 0.40 does not list a model whose manifest is a link.
        shutil.copytree(smol_store() / "manifests", self.models / "manifests", dirs_exist_ok=True)
        shutil.copytree(smol_store() / "blobs", self.models / "blobs", dirs_exist_ok=True, copy_function=os.symlink)
        if self.runs_llama_server:
            (usual,) = self.models.glob("manifests/*/*/smol/latest")
            manifest = json.loads(usual.read_text())
            manifest["layers"] = [layer for layer in manifest["layers"] if not layer["mediaType"].endswith(".template")]
            usual.with_name(SMOL_OWN_TEMPLATE.partition(":")[2]).write_text(json.dumps(manifest))
        return self

    def mark(self):
        """Count from here."""
        self._mark = len(self.log)

    @property
    def recent_log(self):
        return self.log[self._mark :]

    @property
    def launches(self):
        """From 0.30 on: the numeric flags of each llama-server that was started."""
        commands = re.findall(r'msg="starting llama-server" cmd="(.*)"', self.recent_log)
        return [{flag: int(n) for flag, n in re.findall(r" (-[\w-]+) (\d+)(?= |$)", line)} for line in commands]

    @property
    def loads(self):
        """The `num_gpu` of each load, where -1 is none."""
        if self.runs_llama_server:
            return [int(flags.get("-ngl", -1)) for flags in self.launches]
        return [int(n) for n in re.findall(r'msg="loading model".* requested=(-?\d+)', self.recent_log)]

    @property
    def crashes(self):
        return len(re.findall(r"^(?:CUDA error|vgpu: allocating)", self.recent_log, re.M))

    @property
    def layers(self):
        """How many layers the latest load put on the GPU."""
        if self.runs_llama_server:
            return int(next(iter(re.findall(r"offloaded (\d+)/\d+ layers", self._latest_launch)[::-1]), 0))
        placed = re.findall(r"Operation:commit.* GPULayers:(\d*)", self.log)[-1]
        return int(placed or 0)

    @property
    def experts_in_ram(self):
        """From 0.30 on: whether the latest load left the experts of some blocks in RAM."""
        return bool(re.search(r"\( *[1-9]\d* overflowing|tensor overrides to CPU", self._latest_launch))

    @property
    def _latest_launch(self):
        return self.log.rpartition('msg="starting llama-server"')[2]

    def runners(self):
        tasks = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        pids = []
        for task in tasks:
            with contextlib.suppress(OSError):
                pids += map(int, task.read_text().split())
        return pids

    def resident(self):
        return {model["name"]: model for model in self.http.get("/api/ps").json()["models"]}

    def is_whole(self, name):
        row = self.resident().get(f"{name}:latest")
        return bool(row) and row["size_vram"] == row["size"]

    def unload(self):
        def is_empty():
            # A model that is still loading is listed only later.
            for name in (names := self.resident()):
                self.http.post("/api/generate", json={"model": name, "keep_alive": 0})
            return not names and not self.card.held

        try:
            wait_for(is_empty, what="Ollama to unload")
        except httpx.TransportError:
            if not self._died_listing_models():
                raise
            self.restart()
            wait_for(is_empty, what="Ollama's runners to end")

    def _died_listing_models(self):
        """Before 0.32.4, /api/ps reads without a lock, and very rarely meets a load or an unload."""
        return bool(re.search(r"fatal error: concurrent map .*\n\n(?:.+\n)*.*PsHandler", self.recent_log))


def smol_store():
    """A model store that holds SmolLM2-135M-Instruct."""

    def build(models):
        with (
            tempfile.TemporaryDirectory() as folder,
            Ollama(Path(folder), install.PACKAGED_OLLAMA, models=models) as server,
        ):
            modelfile = Path(folder) / "Modelfile"
            modelfile.write_text(f"FROM {install.smollm_weights()}\nPARAMETER num_thread 1\n")
            command = [server.command[0], "create", SMOL, "-f", modelfile]
            subprocess.run(command, env={"OLLAMA_HOST": server.url, "HOME": folder}, check=True, capture_output=True)

    return install.once("smollm2-store", build)
