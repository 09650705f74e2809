"""Chromium, as Debian has it."""

import os
import shutil
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


@contextmanager
def chromium(*flags):
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=CHROMIUM, args=[*QUIET, *flags])) as browser,
    ):
        yield browser


def picture(page, name, **options):
    if folder := os.environ.get("GPU_SCALER_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png", animations="disabled", **options)
