"""What the pages promise. The folders' order is checked by `lint-imports`."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILTER = ROOT / "filters/gpu_scaler"


def test_every_file_that_the_pages_name_exists():
    pages = [ROOT / "docs/architecture.md", ROOT / "tests/README.md", *ROOT.glob("filters/**/README.md")]
    text = "".join(page.read_text("utf-8") for page in pages)
    named, folders = re.findall(r"`([\w/]+\.py)`", text), (FILTER, ROOT / "estimator/vram_estimator", ROOT)
    assert len(named) > 30
    assert [name for name in named if not any((folder / name).exists() for folder in folders)] == []


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    folders = ("docs", "estimator", "filters", "tests")
    pages = [*ROOT.glob("*.md"), *(page for folder in folders for page in ROOT.glob(f"{folder}/**/*.md"))]
    links = [
        (page.parent / path if path else page, anchor)
        for page in pages
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    ]
    broken = [(file, anchor) for file, anchor in links if not file.exists() or (anchor and anchor not in anchors(file))]
    assert len(links) > 50 and broken == []
