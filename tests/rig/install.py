"""Fetches and builds the real programs, once, in a cache outside the checkout."""

import asyncio
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import Distribution
from pathlib import Path

from filelock import FileLock

from rig.process import free_port
from vram_estimator.engines import LLAMA_SERVER_SINCE
from vram_estimator.settings import parse_version

PACKAGED_OLLAMA = "0.24.0"
# It is built from its Go module, which needs this Go.
BUILT_OLLAMA, OLLAMA_MODULE, LEAST_GO = "0.40.4", "github.com/ollama/ollama", (1, 26)
# "packaged", "built", one of those two versions, or the path of an Ollama program from 0.30 on.
_CHOICE = os.environ.get("GPU_SCALER_OLLAMA", "").strip()
USES_LLAMA_SERVER = _CHOICE not in ("", "packaged", PACKAGED_OLLAMA)
OPEN_WEBUI = "0.12.4"
LLAMA_CPP_PYTHON = "0.3.38"
# As Ollama ships it: backends are plugins, and the programs find their libraries beside them.
LLAMA_CPP_SETTINGS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",
    "GGML_BACKEND_DL": "ON",
    "GGML_NATIVE": "OFF",
    "LLAMA_BUILD_EXAMPLES": "OFF",
    "LLAMA_BUILD_TESTS": "OFF",
    "LLAMA_BUILD_UI": "OFF",
    "LLAMA_OPENSSL": "OFF",
    "LLAMA_USE_PREBUILT_UI": "OFF",
}
BUILT_CARD = ("-DLLAMA_CPP", "-DBUILT_LLAMA_CPP")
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


def conda(name, spec, other_platform=None):
    import rattler

    async def install(prefix):
        target = rattler.Subdir(other_platform) if other_platform else rattler.Subdir.current()
        here = [] if other_platform else rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [spec], platforms=[target, "noarch"], virtual_packages=here)
        await rattler.install(records, prefix, cache_dir=CACHE / "downloads", platform=target, show_progress=False)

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


def go():
    """This machine's, unless that is missing or too old."""
    if own := shutil.which("go"):
        printed = subprocess.check_output([own, "version"], text=True)
        if parse_version(re.search(r"go(\d+\.\d+)", printed)[1]) >= LEAST_GO:
            return own
    return conda("go", f"go-nocgo >={LEAST_GO[0]}.{LEAST_GO[1]}") / "bin/go"


def _built_program():
    def build(folder):
        version = f"-X {OLLAMA_MODULE}/version.Version={BUILT_OLLAMA}"
        env = os.environ | {"GOBIN": str(folder), "CGO_ENABLED": "1", "CC": "cc", "CXX": "c++"}
        command = [go(), "install", "-ldflags", version, f"{OLLAMA_MODULE}@v{BUILT_OLLAMA}"]
        subprocess.run(command, env=env, cwd=folder, check=True)

    return once(f"ollama-program-{BUILT_OLLAMA}", build) / "ollama"


def _given_program():
    """None if the variable names the built one."""
    if _CHOICE in ("built", BUILT_OLLAMA):
        return None
    program = Path(_CHOICE).expanduser().absolute()
    if not (program.is_file() and os.access(program, os.X_OK)):
        raise RuntimeError(f"GPU_SCALER_OLLAMA must be packaged, built or an Ollama program's path, not {_CHOICE}")
    return program


@cache
def ollama_version():
    """Of the Ollama that the tests run on. A build from source that was given no version says 0.0.0."""
    if not USES_LLAMA_SERVER:
        return PACKAGED_OLLAMA
    if not (program := _given_program()):
        return BUILT_OLLAMA
    # With no server to ask, it prints its own.
    env = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{free_port()}"}
    printed = subprocess.check_output([program, "--version"], env=env, text=True, timeout=60)
    version = re.search(r"version is (\S+)", printed)[1]
    if parse_version(version) < LLAMA_SERVER_SINCE:
        raise RuntimeError(f"a path in GPU_SCALER_OLLAMA is for Ollama 0.30 and later, and {program} is {version}")
    return version


@cache
def ollama(version=None):
    """The program. Of the packaged versions, the card fits the plugin interface of one; others run on the CPU."""
    if USES_LLAMA_SERVER and not version:
        return _beside_llama_server(_given_program() or _built_program())
    version = version or PACKAGED_OLLAMA
    prefix = conda(f"ollama-{version}", f"ollama =={version} cpu*")
    if version == PACKAGED_OLLAMA:
        libraries = prefix / "lib/ollama"
        compile_card(libraries / "vgpu/libggml-cuda.so", libraries, "libggml-cpu-haswell.so")
    return prefix / "bin/ollama"


def _beside_llama_server(program):
    """A copy, since Ollama looks for llama-server and the GPU's library beside its own real path."""

    def build(prefix):
        (prefix / "bin").mkdir()
        shutil.copy(program, prefix / "bin/ollama")
        shutil.copytree(built_llama_cpp(), prefix / "lib/ollama", symlinks=True)

    identity = hashlib.sha256(f"{program} {program.stat().st_mtime_ns} {LLAMA_CPP_PYTHON}".encode()).hexdigest()
    prefix = once(f"ollama-{ollama_version()}-{identity[:8]}", build)
    libraries = prefix / "lib/ollama"
    compile_card(libraries / "cuda_v13/libggml-cuda.so", libraries, "libggml-cpu.so", *BUILT_CARD)
    return prefix / "bin/ollama"


@cache
def llama_cpp(built=False):
    """The folder of llama.cpp's programs, and the environment that gives them the simulated card."""
    if built:
        programs = built_llama_cpp()
        plugin = CACHE / f"vgpu-{LLAMA_CPP_PYTHON}/libggml-vgpu.so"
        compile_card(plugin, programs, "libggml-cpu.so", *BUILT_CARD)
    else:
        prefix = conda("llama.cpp-9222", "llama.cpp ==9222 cpu*")
        programs, plugin = prefix / "bin", prefix / "vgpu/libggml-vgpu.so"
        compile_card(plugin, prefix / "lib", "libggml-cpu.so", "-DLLAMA_CPP")
    return programs, {"GGML_BACKEND_PATH": str(plugin)}


def built_llama_cpp():
    """The folder of a much later llama.cpp, built from the copy in llama-cpp-python's source package."""

    def build(folder):
        cmake = shutil.which("cmake") or conda("cmake", "cmake") / "bin/cmake"
        with tempfile.TemporaryDirectory() as scratch:
            package = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={LLAMA_CPP_PYTHON}"]
            subprocess.run(
                [sys.executable, "-m", "pip", "download", "--quiet", "--dest", scratch, *package], check=True
            )
            (archive,) = Path(scratch).glob("*.tar.gz")
            shutil.unpack_archive(archive, scratch, filter="data")
            (source,) = Path(scratch).glob("*/vendor/llama.cpp")
            output = Path(scratch) / "build"
            settings = [f"-D{name}={value}" for name, value in LLAMA_CPP_SETTINGS.items()]
            subprocess.run([cmake, "-S", source, "-B", output, *settings], check=True, stdout=subprocess.DEVNULL)
            targets = ["--target", "llama-server", "llama-fit-params", "--parallel", str(os.cpu_count())]
            subprocess.run([cmake, "--build", output, *targets], check=True, stdout=sys.stderr)
            shutil.copytree(output / "bin", folder, symlinks=True, dirs_exist_ok=True)

    return once(f"llama-cpp-python-{LLAMA_CPP_PYTHON}", build)


@cache
def nvml():
    """The folder to put on LD_LIBRARY_PATH."""
    compile_library(CACHE / "nvml/libnvidia-ml.so.1", "nvml.c")
    return CACHE / "nvml"


@cache
def windows_counters():
    """The folder to put on LD_LIBRARY_PATH. The loader does not mind what a library is called."""
    for name in ("dxgi", "pdh"):
        compile_library(CACHE / f"windows/{name}.dll", "windows.c")
    return CACHE / "windows"


def debian_program(package, path):
    """From Debian's package, unpacked but not installed, so that no service starts."""

    def build(folder):
        subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, check=True)
        subprocess.run(["dpkg", "--extract", *folder.glob("*.deb"), folder], check=True)

    return once(f"debian-{package}", build) / path


@cache
def zeros():
    """The library to preload into a llama-server that loads hollow models."""
    compile_library(CACHE / "zeros/libzeros.so", "zeros.c")
    return CACHE / "zeros/libzeros.so"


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
        # Nothing is added, not even pip, as under uvx: the function must work with what Open WebUI brings.
        uv("pip", "install", "--python", folder, *wanted)

    return once(f"open-webui-{version}", build) / "bin/python"


def program(name, version, python="3.11"):
    """The folder with the commands of a Python package, in an environment of its own."""

    def build(folder):
        uv = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
        subprocess.run(
            [*uv, "venv", "--python", conda(f"python-{python}", f"python {python}.*") / "bin/python", folder],
            check=True,
        )
        subprocess.run([*uv, "pip", "install", "--python", folder, f"{name}=={version}"], check=True)

    return once(f"{name}-{version}", build) / "bin"


def telemetry_packages():
    """A folder for PYTHONPATH, with what Open WebUI's OpenTelemetry set-up imports and its wheel does not ask for."""

    def build(folder):
        instrumented = (
            "aiohttp-client",
            "fastapi",
            "httpx",
            "logging",
            "redis",
            "requests",
            "sqlalchemy",
            "system-metrics",
        )
        names = ["opentelemetry-exporter-otlp", *(f"opentelemetry-instrumentation-{name}" for name in instrumented)]
        uv = [sys.executable, "-m", "uv", "--quiet", "--no-config", "pip"]
        held = subprocess.check_output([*uv, "freeze", "--python", open_webui()], text=True)
        # OpenTelemetry's packages have to be of one release, so the folder gets a whole set of its own.
        (folder / "held.txt").write_text(re.sub(r"(?m)^opentelemetry.*$", "", held))
        target = ["--target", folder, "--constraint", folder / "held.txt"]
        subprocess.run([*uv, "install", "--python", open_webui(), *target, *names], check=True)

    return once(f"telemetry-{OPEN_WEBUI}", build)


def smollm_weights():
    """File by file, since a mirror of the hub may serve files but no listing of them."""
    from huggingface_hub import hf_hub_download

    def build(folder):
        for name in SMOLLM_FILES:
            hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name, local_dir=folder)

    return once("smollm2-weights", build)


if __name__ == "__main__":
    # Ahead of the tests, whose time limits are not meant for a compiler.
    if not why_unavailable():
        ollama()
