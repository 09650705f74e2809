"""What docs/architecture.md promises. The folders' order is checked by `lint-imports`."""

import re
from pathlib import Path

from radon.complexity import cc_visit
from radon.visitors import Function

ROOT = Path(__file__).parents[2]
FILTER = ROOT / "filters/gpu_scaler"
SOURCES = [*FILTER.rglob("*.py"), *(ROOT / "estimator").rglob("*.py"), ROOT / "scripts/bundle.py"]
MOST_BRANCHES = 12


def test_no_function_has_too_many_branches():
    blocks = [block for path in SOURCES for block in cc_visit(path.read_text("utf-8")) if isinstance(block, Function)]
    assert len(blocks) > 500
    assert [(block.name, block.complexity) for block in blocks if block.complexity > MOST_BRANCHES] == []


def test_every_file_that_the_page_names_exists():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    folders = (FILTER, ROOT / "estimator/vram_estimator", ROOT)
    assert len(named) > 30
    assert [name for name in named if not any((folder / name).exists() for folder in folders)] == []
