"""What the real engines allocate for hollow models on the simulated card."""

import os
import re
import socket
import subprocess
from json import dumps

import httpx

from rig import install
from rig.card import GIB, MIB, Card
from rig.ollama import Ollama
from rig.process import Server, wait_for

# The Ollama version that stands for each build of llama-server. The later one takes long to build.
BUILDS = {"0.30.0": False} | ({install.BUILT_OLLAMA: True} if install.USES_LLAMA_SERVER else {})


def hollow_ollama(folder, flash=None, kv="f16", parallel=1, total=256 * GIB, **settings):
    settings |= {"OLLAMA_KV_CACHE_TYPE": kv, "OLLAMA_NUM_PARALLEL": parallel}
    if flash is not None:
        settings["OLLAMA_FLASH_ATTENTION"] = int(flash)
    server = Ollama(folder / "ollama", hollow=True, models=folder / "models", **settings)
    server.card.reset(total)
    return server


def ollama_load(server, model, options, cards=None):
    """Bytes held per card, or None if the load fails. It hangs up once all is allocated: reading holes is slow."""
    return ollama_load_and_listing(server, model, options, cards)[0]


def ollama_load_and_listing(server, model, options, cards=None):
    """Also the model's line of /api/ps."""
    server.mark()
    body = dumps({"model": model, "options": options}).encode()
    path = "embed" if model.startswith(("bert", "nomic")) or "embed" in model else "generate"
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(b"POST /api/%s HTTP/1.1\r\nHost: localhost\r\n" % path.encode())
        client.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        ended = r'msg="loaded runners"|\| [45]\d\d \|.*/api/(generate|embed)'
        wait_for(lambda: re.search(ended, server.recent_log), 60, "the load")
        held = [card.held for card in cards or [server.card]]
        failed = re.search(r"Load failed|error loading llama server|vgpu: allocating|\| [45]\d\d \|", server.recent_log)
        listing = server.resident().get(f"{model}:latest") if server.runs_llama_server else None
    server.unload()
    return None if failed else held, listing


def fit_params(card, *arguments, built=False):
    programs, env = install.llama_cpp(built)
    devices = ",".join(f"CUDA{i}" for i, _ in enumerate(card.folder.glob("gpu*.total")))
    command = [programs / "llama-fit-params", "-dev", devices, *map(str, arguments)]
    env = os.environ | env | {"VGPU_DIR": str(card.folder), "VGPU_HOLLOW": "1"}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, check=True).stdout


def llama_server_load(card, *arguments, built=False):
    """Weights, cache and compute buffer in bytes, for each card. The program rounds them down to MiB."""
    printed = fit_params(card, *arguments, "--fit-print", "on", built=built)
    rows = re.findall(r"^CUDA\d (\d+) (\d+) (\d+)", printed, re.M)
    return [[int(figure) * MIB for figure in row] for row in rows]


class LlamaServer(Server):
    def __init__(self, folder, *arguments, hollow=True, total=256 * GIB, built=False):
        super().__init__(folder)
        programs, env = install.llama_cpp(built)
        self.card = Card(folder / "card", total)
        self.command = [programs / "llama-server", "--host", "127.0.0.1", "--port", self.port, "--offline"]
        self.command += ["-dev", "CUDA0", *arguments]
        self.env = (
            env | {"VGPU_DIR": self.card.folder} | ({"VGPU_HOLLOW": 1, "LD_PRELOAD": install.zeros()} if hollow else {})
        )

    def ready(self):
        return super().ready() and httpx.get(f"{self.url}/health", trust_env=False).is_success
