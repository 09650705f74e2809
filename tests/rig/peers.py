"""Other programs that queue before Ollama, each set up as its own manual or its set-up command would."""

import json
import os
import sys

import httpx

from rig import install
from rig.card import GIB, MIB
from rig.process import Server

# gpu-broker changes models by stopping Ollama's unit and starting it again. This only unloads, which is quicker.
_SYSTEMCTL = """#!{python}
import json, sys, urllib.request as web
if "is-active" in sys.argv:
    print("active")
elif "stop" in sys.argv:
    for row in json.load(web.urlopen("{url}/api/ps"))["models"]:
        web.urlopen("{url}/api/generate", json.dumps({{"model": row["name"], "keep_alive": 0}}).encode())
"""


def _sizes(ollama):
    return {
        row["name"]: row.get("size", 0) for row in httpx.get(f"{ollama.url}/api/tags", trust_env=False).json()["models"]
    }


class Bastion(Server):
    def __init__(self, folder, ollama, card_gib=24):
        super().__init__(folder)
        # It takes a model whose size is not listed, as the scripted one, for 10 GB.
        models = {name: {"vram_gb": round(size / GIB, 1)} for name, size in _sizes(ollama).items() if size}
        gpu = {"total_vram_gb": card_gib, "headroom_gb": 1}
        # Its own default is to read a model in whole, which a hollow one cannot bear.
        settings = {
            "ollama": {"port": ollama.port},
            "gpu": gpu,
            "models": models,
            "request_overrides": {"use_mmap": True},
        }
        (file := folder / "broker.yaml").write_text(json.dumps(settings))
        program = install.program("bastion-broker", "0.6.0") / "bastion"
        self.command = [program, "--config", file, "--host", "127.0.0.1", "--port", self.port, "--log-level", "WARNING"]
        self.http = httpx.Client(base_url=self.url, timeout=180, trust_env=False)


class GpuBroker(Server):
    TOKEN = "a-token-for-the-benchmark-only-0123456789"

    def __init__(self, folder, ollama, comfy_url, background):
        super().__init__(folder)
        served = {"kind": "llm", "runner": "llm_unit", "unit": "ollama", "endpoint": ollama.url, "caps": ["chat"]}
        served |= {"quality": 50, "status": "ready", "health_path": "/api/version"}
        models = {
            name.partition(":")[0]: served
            | {"served_name": name, "vram_mib": min(11_600, int(size / MIB * 1.15) + 1024)}
            for name, size in _sizes(ollama).items()
        }
        defaults = {"resident": next(iter(models)), "idle_restore_s": 120, "background_requesters": list(background)}
        defaults |= {"session_idle_s": 900, "session_yield_s": 120, "session_max_s": 14_400}
        defaults |= {"vram_total_mib": ollama.card.get("total") // MIB, "vram_reserve_mib": 600}
        (folder / "catalog.yaml").write_text(json.dumps({"defaults": defaults, "models": models}))
        settings = {
            "catalog": f"{folder}/catalog.yaml",
            "db": f"{folder}/broker.db",
            "events_jsonl": f"{folder}/events.jsonl",
            "gpu_stream": False,
            "server": {"host": "127.0.0.1", "port": self.port},
            "comfy": {"url": comfy_url, "unit": None},
            "driver": {"kind": "systemd", "models_root": f"{folder}/models"},
            "inputs": {"staging_dir": f"{folder}/inputs"},
        }
        (folder / "config.yaml").write_text(json.dumps(settings))
        (folder / "systemctl").write_text(_SYSTEMCTL.format(python=sys.executable, url=ollama.url))
        (folder / "systemctl").chmod(0o755)
        self.command = [
            install.program("gpu-broker", "0.5.0", "3.12") / "gpu-broker",
            "-c",
            folder / "config.yaml",
            "serve",
        ]
        self.env = {"BROKER_TOKEN": self.TOKEN, "PATH": f"{folder}:{os.environ['PATH']}"}
