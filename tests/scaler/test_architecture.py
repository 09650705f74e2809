"""What docs/architecture.md promises. The folders' order is checked by `lint-imports`."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILTER = ROOT / "filters/gpu_scaler"


def test_every_file_that_the_page_names_exists():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    folders = (FILTER, ROOT / "estimator/vram_estimator", ROOT)
    assert len(named) > 30
    assert [name for name in named if not any((folder / name).exists() for folder in folders)] == []
