"""The event function that `install` adds beside the filter. A file can be only one kind of function."""

STARTER_ID = "gpu_scaler_start"
STARTER_SINCE = (0, 10)
STARTER_SOURCE = '''"""
title: GPU Scaler start-up
description: Starts GPU Scaler's keeper with Open WebUI, instead of with the first chat.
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
