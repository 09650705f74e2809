"""What the contributors' pages promise. The folders' order is checked by `lint-imports`."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILTER = ROOT / "filters/gpu_scaler"


def test_every_file_that_the_pages_name_exists():
    text = "".join(
        (ROOT / f"docs/{page}.md").read_text("utf-8") for page in ("architecture", "ollama", "tenants", "testing")
    )
    named, folders = re.findall(r"`([\w/]+\.py)`", text), (FILTER, ROOT / "estimator/vram_estimator", ROOT)
    assert len(named) > 30
    assert [name for name in named if not any((folder / name).exists() for folder in folders)] == []
