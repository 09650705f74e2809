"""The two functions that are installed, as Open WebUI's API and its Import take them.

A file can be only one kind of function, so the one that starts the filter with Open WebUI is a second.
"""

from typing import Any

FUNCTION_ID, STARTER_ID = "gpu_scaler", "gpu_scaler_start"
STARTER_SINCE = (0, 10)
_STARTER_SOURCE = '''"""
title: GPU Scaler start-up
description: Starts GPU Scaler's watcher with Open WebUI, instead of with the first chat.
"""

from types import SimpleNamespace

from open_webui.models.functions import Functions
from open_webui.utils.plugin import get_function_module_from_cache

START = "gpu_scaler_start_v1"


class Event:
    async def event(self, __event_name__, __app__):
        if __event_name__ != "system.startup.completed":
            return
        for row in await Functions.get_functions_by_type("filter", True):
            if START in row.content:
                instance, *_ = await get_function_module_from_cache(SimpleNamespace(app=__app__), row.id)
                await getattr(instance, START)()
'''
STARTER = {
    "id": STARTER_ID,
    "name": "GPU Scaler start-up",
    "content": _STARTER_SOURCE,
    "meta": {"description": "Starts GPU Scaler with Open WebUI."},
}


def function_form(content: str, is_for_import: bool = False) -> dict[str, Any]:
    """Import can neither switch a function on nor make it Global."""
    steps = "Switch it on, and make it Global in its ... menu. " if is_for_import else ""
    meta = {"description": f"{steps}Keeps Ollama answering when the GPU fills up."}
    return {"id": FUNCTION_ID, "name": "GPU Scaler", "content": content, "meta": meta}
