"""Fetches and builds the real programs, once, in a cache outside the checkout."""

import asyncio
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import Distribution
from pathlib import Path

from filelock import FileLock

OLLAMA = "0.24.0"
OPEN_WEBUI = "0.12.4"
CACHE = Path(os.environ.get("GPU_SCALER_CACHE") or Path.home() / ".cache" / "gpu-scaler")
VGPU = Path(__file__).parent / "vgpu"
# They bring in PyTorch, which Open WebUI needs only to embed text by itself.
NEEDS_TORCH = ("accelerate", "sentence-transformers")
SMOLLM_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


def why_unavailable():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the real stack runs on Linux on x86-64 only"
    return None if shutil.which("cc") else "the simulated card needs a C compiler (cc)"


def _alone(name):
    """Tests run in two processes, which may both find something missing."""
    CACHE.mkdir(parents=True, exist_ok=True)
    return FileLock(CACHE / f"{name}.lock")


def once(name, build):
    """The cache's folder `name`, filled by `build` unless an earlier run finished that."""
    folder = CACHE / name
    with _alone(name):
        if not (folder / ".complete").exists():
            print(f"Installing {name} in {CACHE}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            (folder / ".complete").touch()
    return folder


def conda(name, spec):
    import rattler

    async def install(prefix):
        records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, cache_dir=CACHE / "downloads", show_progress=False)

    # In a thread, since the caller may be inside an event loop.
    with ThreadPoolExecutor(1) as thread:
        return once(name, lambda prefix: thread.submit(asyncio.run, install(prefix)).result())


def compile_library(target, source, *flags):
    with _alone("compiler"):
        if target.exists() and target.stat().st_mtime >= max(file.stat().st_mtime for file in VGPU.iterdir()):
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cc", "-O2", "-Wall", "-shared", "-fPIC", "-o", target, VGPU / source, *flags], check=True)


def compile_card(target, libraries, cpu_library, *flags):
    link = [f"-L{libraries}", "-lggml-base", f"-Wl,-rpath,{libraries}"]
    compile_library(target, "backend.c", f'-DCPU_LIBRARY="{cpu_library}"', *link, *flags)


@cache
def ollama(version=OLLAMA):
    """The program. The simulated card fits the plugin interface of one version; others run on the CPU."""
    prefix = conda(f"ollama-{version}", f"ollama =={version} cpu*")
    if version == OLLAMA:
        libraries = prefix / "lib/ollama"
        compile_card(libraries / "vgpu/libggml-cuda.so", libraries, "libggml-cpu-haswell.so")
    return prefix / "bin/ollama"


@cache
def llama_cpp():
    """The folder of llama.cpp's programs, and the environment that gives them the simulated card."""
    prefix = conda("llama.cpp-9222", "llama.cpp ==9222 cpu*")
    plugin = prefix / "vgpu/libggml-vgpu.so"
    compile_card(plugin, prefix / "lib", "libggml-cpu.so", "-DLLAMA_CPP")
    return prefix / "bin", {"GGML_BACKEND_PATH": str(plugin)}


@cache
def nvml():
    """The folder to put on LD_LIBRARY_PATH."""
    compile_library(CACHE / "nvml/libnvidia-ml.so.1", "nvml.c")
    return CACHE / "nvml"


def redis():
    return conda("redis", "redis-server") / "bin/redis-server"


def open_webui(version=OPEN_WEBUI):
    """The Python of an environment that holds Open WebUI, which runs on 3.11 and 3.12 only."""

    def build(folder):
        def uv(*arguments):
            subprocess.run([sys.executable, "-m", "uv", "--quiet", "--no-config", *arguments], check=True)

        uv("venv", "--python", conda("python-3.11", "python 3.11.*") / "bin/python", folder)
        uv("pip", "install", "--python", folder, "--no-deps", f"open-webui=={version}")
        (info,) = folder.glob("lib/*/site-packages/open_webui-*.dist-info")
        wanted = [r for r in Distribution.at(info).requires if "extra ==" not in r and not r.startswith(NEEDS_TORCH)]
        # Offline, Open WebUI skips the function's own requirements, or in 0.6 asks pip whether they are there.
        uv("pip", "install", "--python", folder, *wanted, "nvidia-ml-py", "prometheus-client", "pip")

    return once(f"open-webui-{version}", build) / "bin/python"


def smollm_weights():
    """File by file, since a mirror of the hub may serve files but no listing of them."""
    from huggingface_hub import hf_hub_download

    def build(folder):
        for name in SMOLLM_FILES:
            hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name, local_dir=folder)

    return once("smollm2-weights", build)
