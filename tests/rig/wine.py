"""Windows Python under Wine, with the simulated card behind an nvml.dll. It needs Debian's wine and mingw-w64."""

import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from rig import install
from rig.serve import Serve

ROOT = Path(__file__).parents[2]
COMPILER = "x86_64-w64-mingw32-gcc"
# Later builds need parts of Windows that Wine 8 lacks.
_PACKAGES = ("pydantic==2.7.1", "numpy<2")
_PLUGINS = ("pytest-asyncio", "pytest-timeout", "pytest-xdist")
_FOR_TESTS = ("redis", *_PLUGINS, "filelock", "hypothesis", "python-socketio[client]")
# Under Wine 8, Python does not start unless all three of its streams are pipes.
_THROUGH_PIPES = ["bash", "-c", 'set -o pipefail; { true | wine "$@" 2>&1 >&3 | cat >&2; } 3>&1 | cat', "wine"]
# Wine 8 lacks the call by which psutil asks for a program's path. This one does not read its memory either.
_WITH_PATHS = """
import ctypes, psutil
def exe(process):
    kernel, path = ctypes.windll.kernel32, ctypes.create_unicode_buffer(1024)
    handle = kernel.OpenProcess(0x1000, 0, process.pid)
    kernel.QueryFullProcessImageNameW(handle, 0, path, ctypes.byref(ctypes.c_ulong(len(path))))
    kernel.CloseHandle(handle)
    return path.value
psutil.Process.exe = exe
"""


def in_windows(path):
    return "Z:" + str(path).replace("/", "\\")


@cache
def python():
    folder = install.conda("python-for-windows", "python 3.11.*", "win-64")

    def build(_):
        needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        uv = [sys.executable, "-m", "uv", "--quiet", "--no-config", "pip", "install", "--python-version", "3.11"]
        uv += ["--python-platform", "windows", "--target", folder / "Lib/site-packages"]
        subprocess.run([*uv, "--only-binary", ":all:", *needed, *_PACKAGES, *_FOR_TESTS], check=True)
        # For its version number. The source comes first on the path.
        subprocess.run([*uv, "--no-deps", ROOT], check=True)

    install.once("packages-for-windows", build)
    return folder / "python.exe"


def _so_far(pipe):
    os.set_blocking(pipe.fileno(), False)
    return (pipe.read() or b"").decode(errors="replace").replace("\r\n", "\n")


class Wine:
    """A Windows of its own. Leaving it ends all of its programs."""

    def __init__(self, folder):
        self.drive_c = folder / "drive_c"
        source = ";".join(in_windows(ROOT / name) for name in ("filters", "estimator"))
        self.env = {"WINEPREFIX": str(folder), "WINEDEBUG": "-all", "PYTHONPATH": source, "PATH": os.environ["PATH"]}
        self.env |= {"HOME": str(folder), "WINEDLLOVERRIDES": "mscoree,mshtml=;winedbg.exe=", "LANG": "C.UTF-8"}
        self.nvml = self.drive_c / "windows/system32/nvml.dll"

    def __enter__(self):
        # Wine's own programs would otherwise start with a test's, and keep its pipes open.
        self.drive_c.parent.mkdir(exist_ok=True)
        quietly = {"env": self.env, "check": True, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(["wineserver", "--persistent"], **quietly)
        subprocess.run(["wineboot", "--init"], **quietly, timeout=200)
        subprocess.run([COMPILER, "-O2", "-shared", "-o", self.nvml, install.VGPU / "nvml.c"], check=True)
        return self

    def __exit__(self, *_):
        subprocess.run(["wineserver", "--kill"], env=self.env, check=False)
        shutil.rmtree(self.drive_c, ignore_errors=True)

    @contextmanager
    def with_counters(self, overrides):
        """Gives the variables under which a program gets the stand-in for DXGI and the performance counters."""
        source, libraries = install.VGPU / "windows.c", [self.nvml.with_name(f"{name}.dll") for name in ("dxgi", "pdh")]
        subprocess.run([COMPILER, "-DCHECK_LAYOUT", "-fsyntax-only", source], check=True)
        wines_own = [library.read_bytes() for library in libraries]
        try:
            for library in libraries:
                subprocess.run([COMPILER, "-O2", "-shared", "-o", library, source], check=True)
            yield {"WINEDLLOVERRIDES": f"{self.env['WINEDLLOVERRIDES']};dxgi,pdh=n;{overrides}"}
        finally:
            for library, content in zip(libraries, wines_own, strict=True):
                library.write_bytes(content)

    def start(self, *words, env=(), **options):
        """Any Windows program."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"pipesize": 1 << 20}
        variables = {name: str(value) for name, value in (self.env | dict(env)).items()}
        return subprocess.Popen(["wine", *words], env=variables, **pipes, **options)

    def run(self, *words, seconds=100, **options):
        """A program that it leaves running keeps its pipes open, so they are not read to their end."""
        with self.start(*words, **options) as program:
            try:
                program.wait(seconds)
            finally:
                program.kill()
            return subprocess.CompletedProcess(
                words, program.returncode, *map(_so_far, (program.stdout, program.stderr))
            )

    def gpu_scaler(self, *words, **options):
        return self.run(python(), "-m", "gpu_scaler", *words, **options)


class WindowsServe(Serve):
    def __init__(self, wine, folder, ollama_url, card=None, **settings):
        super().__init__(folder, ollama_url, **settings)
        self.after(_WITH_PATHS)
        self.wine, self.command = wine, [*_THROUGH_PIPES, python(), *self.command[1:]]
        self.env |= wine.env | {"WIN_PD_OVERRIDE_LOCAL_APPDATA": in_windows(folder)}
        self.env |= {"VGPU_DIR": in_windows(card.folder)} if card else {}

    def terminate(self):
        self.http.post("/gpu-scaler/v1/stop", json={}, headers={"Authorization": f"Bearer {self.key}"})

    def run(self, *words):
        return self.wine.gpu_scaler(*words, env={"WIN_PD_OVERRIDE_LOCAL_APPDATA": in_windows(self.folder)})

    @property
    def key(self):
        return (self.folder / "gpu-scaler/key").read_text()
