"""Open WebUI's settings, as the filter's background work needs them."""

import base64
from collections.abc import Sequence
from functools import partial
from typing import Any

import httpx

from gpu_scaler.core.valves import AdminValves
from gpu_scaler.openwebui.host import active_filter, auth_headers, connections, image_settings, is_switched_on, meter
from gpu_scaler.openwebui.wrapper import CONTRACT
from gpu_scaler.service.runtime import Connected, Host
from gpu_scaler.tenants.automatic1111 import Automatic1111
from gpu_scaler.tenants.comfyui import ComfyUI
from gpu_scaler.tenants.generator import Generator


async def connected_servers(request: Any = None, user: Any = None) -> list[Connected]:
    enabled = [each for each in await connections() if each.is_enabled]
    return [Connected(each.url, await auth_headers(each, request, user)) for each in enabled]


async def _valves_and_servers() -> tuple[AdminValves, Sequence[Connected]] | None:
    found = await active_filter(CONTRACT)
    start = getattr(found[0], "gpu_scaler_start_v1", None) if found else None
    # Each version of the function has modules of its own. Starting another version stops this one.
    if start and start.__globals__.get("OPEN_WEBUI") is not OPEN_WEBUI:
        await start()
        return None
    return (AdminValves.from_saved(found[1]), await connected_servers()) if found else None


def _comfyui(http: httpx.AsyncClient, url: str, key: str) -> Generator | None:
    return ComfyUI(http, url, f"Bearer {key}" if key else "") if url else None


def generator_for(http: httpx.AsyncClient, settings: Any, edits: bool) -> Generator | None:
    """None for a service in the cloud."""
    if edits:
        is_comfyui = getattr(settings, "IMAGE_EDIT_ENGINE", "") == "comfyui"
        return (
            _comfyui(http, settings.IMAGES_EDIT_COMFYUI_BASE_URL, settings.IMAGES_EDIT_COMFYUI_API_KEY)
            if is_comfyui
            else None
        )
    if settings.IMAGE_GENERATION_ENGINE == "comfyui":
        return _comfyui(http, settings.COMFYUI_BASE_URL, settings.COMFYUI_API_KEY)
    if settings.IMAGE_GENERATION_ENGINE in ("automatic1111", "") and settings.AUTOMATIC1111_BASE_URL:
        login = base64.b64encode((settings.AUTOMATIC1111_API_AUTH or "").encode()).decode()
        return Automatic1111(http, settings.AUTOMATIC1111_BASE_URL, f"Basic {login}" if login else "")
    return None


async def _generators(http: httpx.AsyncClient) -> Sequence[Generator]:
    settings = await image_settings()
    in_use = {False: settings.ENABLE_IMAGE_GENERATION, True: getattr(settings, "ENABLE_IMAGE_EDIT", False)}
    found = (generator_for(http, settings, edits) for edits, is_on in in_use.items() if is_on)
    return list({generator.key: generator for generator in found if generator}.values())


OPEN_WEBUI = Host(partial(is_switched_on, CONTRACT), _valves_and_servers, _generators, meter)
