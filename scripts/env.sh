# Sourced by the other scripts: makes .venv on first use, or when the dependencies change, and enters it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if ! cat pyproject.toml constraints.txt | cmp -s - .venv/installed-from; then
    echo "Setting up .venv" >&2
    "${PYTHON:-python3}" -m venv .venv
    bin=.venv/bin && [ -d "$bin" ] || bin=.venv/Scripts
    "$bin/python" -m pip install --quiet --constraint constraints.txt uv
    "$bin/python" -m uv pip install --quiet --python "$bin/python" --constraint constraints.txt --editable '.[dev]'
    cat pyproject.toml constraints.txt >.venv/installed-from
fi
export PATH="$PWD/.venv/bin:$PWD/.venv/Scripts:$PATH"
export PYTHONPATH="$PWD/tests"
