"""Open WebUI's settings, as the filter's background work needs them."""

import base64
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import httpx

from gpu_scaler.core.settings.typed_values import LAST_GOOD, last_good_in
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.openwebui.host import (
    active_filters_changed_at,
    auth_headers,
    base_id_of,
    connections,
    filter_with,
    image_settings,
    meter,
    openai_connection,
    openai_models,
    saved_valves,
)
from gpu_scaler.openwebui.wrapper import CONTRACT
from gpu_scaler.service.machine import Server
from gpu_scaler.service.runtime import Connected, Host, Runtime
from gpu_scaler.tenants.automatic1111 import Automatic1111
from gpu_scaler.tenants.comfyui import ComfyUI
from gpu_scaler.tenants.llama_cpp import LlamaRouter, LlamaSwap
from gpu_scaler.tenants.tenant import Tenant


class SavedValves(AdminValves):
    # Open WebUI replaces all the valves at once, so only this process knows what a mistyped one was just before.
    _latest: ClassVar[dict[str, Any]] = {}

    def __init__(self, **given: Any) -> None:
        given[LAST_GOOD] = SavedValves._latest | last_good_in(given)
        super().__init__(**given)
        SavedValves._latest = self.changed


async def servers_for(runtime: Runtime, valves: AdminValves, request: Any = None, user: Any = None) -> list[Server]:
    return [runtime.server(valves, each.url, each.headers) for each in await connected_servers(request, user)]


async def connected_servers(request: Any = None, user: Any = None) -> list[Connected]:
    enabled = [each for each in await connections() if each.is_enabled]
    return [Connected(each.url, await auth_headers(each, request, user)) for each in enabled]


class _OwnRow:
    """Finding the function means reading the whole code of every filter, so that is done only after a change."""

    def __init__(self) -> None:
        self._id, self._read_at = "", -math.inf
        self._rows: dict[str, int] = {}

    async def valves_and_servers(self) -> tuple[AdminValves, Sequence[Connected]] | None:
        now, rows = time.time(), await active_filters_changed_at()
        # A row's time is in whole seconds, so a change just after the last reading may not show in it.
        if rows != self._rows or any(abs(changed_at - self._read_at) < 2 for changed_at in rows.values()):
            self._id, self._rows, self._read_at = await _id_of_this_version(), rows, now
        return (SavedValves.from_saved(await saved_valves(self._id)), await connected_servers()) if self._id else None


async def _id_of_this_version() -> str:
    """Empty if it is switched off, deleted or replaced."""
    function_id, instance = await filter_with(CONTRACT) or ("", None)
    start = getattr(instance, "gpu_scaler_start_v1", None)
    # Each version of the function has modules of its own. Starting another version stops this one.
    if start and start.__globals__.get("OPEN_WEBUI") is not OPEN_WEBUI:
        await start()
        return ""
    return function_id


def _bearer(key: str | None) -> str:
    return f"Bearer {key}" if key else ""


def generator_for(http: httpx.AsyncClient, valves: AdminValves, settings: Any, edits: bool) -> Tenant | None:
    """None for a service in the cloud."""
    generator: Tenant
    engine = getattr(settings, "IMAGE_EDIT_ENGINE", None) if edits else settings.IMAGE_GENERATION_ENGINE
    prefix = "IMAGES_EDIT_" if edits else ""
    if engine == "comfyui" and (url := getattr(settings, f"{prefix}COMFYUI_BASE_URL")):
        generator = ComfyUI(http, url, _bearer(getattr(settings, f"{prefix}COMFYUI_API_KEY")))
    elif engine in ("automatic1111", "") and not edits and settings.AUTOMATIC1111_BASE_URL:
        login = base64.b64encode((settings.AUTOMATIC1111_API_AUTH or "").encode()).decode()
        generator = Automatic1111(http, settings.AUTOMATIC1111_BASE_URL, f"Basic {login}" if login else "")
    else:
        return None
    generator.beside = valves.typed.image_server
    return generator


def _swapper_kind(model: Mapping[str, Any]) -> type[Tenant] | None:
    """By what Open WebUI has listed, or by the provider that the admin chose. No server is probed."""
    listed = model.get("openai") or {}
    is_a_router = model.get("provider") == "llama.cpp" or (listed.get("owned_by") == "llamacpp" and "status" in listed)
    return LlamaSwap if listed.get("owned_by") == "llama-swap" else LlamaRouter if is_a_router else None


async def _swapper_of(http: httpx.AsyncClient, model: Mapping[str, Any]) -> tuple[Tenant, str] | None:
    """With the model's name there."""
    if not (
        (kind := _swapper_kind(model)) and (connection := await openai_connection(model)) and connection.is_enabled
    ):
        return None
    url = connection.url.rstrip("/").removesuffix("/v1")
    return kind(http, url, _bearer(connection.key)), model["id"].removeprefix(connection.prefix)


async def swapper_for(http: httpx.AsyncClient, model_id: str) -> tuple[Tenant, str] | None:
    """The tenant that serves this model of Open WebUI's, if any does."""
    swapped = {model["id"]: model for model in openai_models() if _swapper_kind(model)}
    model = swapped.get(await base_id_of(model_id)) if swapped else None
    return await _swapper_of(http, model) if model else None


async def _tenants(http: httpx.AsyncClient, valves: AdminValves) -> Sequence[Tenant]:
    settings = await image_settings()
    in_use = {False: settings.ENABLE_IMAGE_GENERATION, True: getattr(settings, "ENABLE_IMAGE_EDIT", False)}
    found = [generator_for(http, valves, settings, edits) for edits, is_on in in_use.items() if is_on]
    for model in {model["urlIdx"]: model for model in openai_models() if _swapper_kind(model)}.values():
        found.append(swapper[0] if (swapper := await _swapper_of(http, model)) else None)
    return list({tenant.key: tenant for tenant in found if tenant}.values())


OPEN_WEBUI = Host(_OwnRow().valves_and_servers, _tenants, meter)
