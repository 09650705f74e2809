"""Says which hosts have a newer release than the one that the rig installs, and fails if any has."""

import re
import subprocess
import sys
import tempfile

from rig import install


def _printed(*command):
    # Outside the checkout, where Go looks for no module of ours.
    return subprocess.run(
        command, cwd=tempfile.gettempdir(), capture_output=True, text=True, timeout=120, check=True
    ).stdout


def _on_pip(name):
    return _printed(sys.executable, "-m", "pip", "index", "versions", "--ignore-requires-python", name)


def _listings():
    """(a host, the rig's version, what its registry lists), through the registries that pip and Go are set to use."""
    yield "Ollama", install.BUILT_OLLAMA, _printed(install.go(), "list", "-m", "-versions", install.OLLAMA_MODULE)
    yield "Open WebUI", install.OPEN_WEBUI, _on_pip("open-webui")
    yield "llama-cpp-python", install.LLAMA_CPP_PYTHON, _on_pip("llama-cpp-python")


def _numbers(version):
    return tuple(map(int, version.split(".")))


def report(listings):
    """The exit status. Release candidates do not count."""
    is_behind = False
    for name, ours, listed in listings:
        if not (releases := re.findall(r"(?<![\w.-])v?(\d+(?:\.\d+)+)(?![\w.-])", listed)):
            print(f"{name}: its registry lists no release")
            return 2
        newest = max(ours, *releases, key=_numbers)
        is_behind |= newest != ours
        print(f"{name}: the rig has {ours}, " + ("which is the newest" if newest == ours else f"and {newest} is out"))
    return int(is_behind)


if __name__ == "__main__":
    try:
        sys.exit(report(_listings()))
    except subprocess.SubprocessError as error:
        print(f"A registry could not be asked: {getattr(error, 'stderr', None) or error}", file=sys.stderr)
        sys.exit(2)
