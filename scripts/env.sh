# Sourced by the other scripts: makes .venv on first use, or when pyproject.toml changes, and enters it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if ! cmp -s pyproject.toml .venv/pyproject.toml; then
    echo "Setting up .venv" >&2
    "${PYTHON:-python3}" -m venv .venv
    bin=.venv/bin && [ -d "$bin" ] || bin=.venv/Scripts
    "$bin/python" -m pip install --quiet uv
    "$bin/python" -m uv pip install --quiet --python "$bin/python" --editable '.[dev]'
    cp pyproject.toml .venv/
fi
export PATH="$PWD/.venv/bin:$PWD/.venv/Scripts:$PATH"
export PYTHONPATH="$PWD/tests"
