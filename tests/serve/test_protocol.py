"""The function and `serve` may be of different releases."""

import asyncio
import json
import threading
from pathlib import Path

import pytest
from aiohttp import web
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.steps.commands import Order, parse_order
from gpu_scaler.faults import recent_faults
from gpu_scaler.page.report import Report
from gpu_scaler.serve.settings import tenant_kinds
from gpu_scaler.service import protocol
from gpu_scaler.service.deferring import share_settings
from gpu_scaler.service.orders import obey
from gpu_scaler.service.placer import Origin
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.store import MemoryBackend
from rig.process import wait_for
from rig.scripted import MODEL, ScriptedOllama

RECORDED = json.loads((Path(__file__).parents[1] / "data/protocol-1.json").read_text())
SHAPES = vars(protocol) | {"Order": Order, "Report": Report}


def is_within(earlier, later):
    if isinstance(earlier, dict):
        return all(name in later and is_within(value, later[name]) for name, value in earlier.items())
    return all(map(is_within, earlier, later)) if isinstance(earlier, list) else earlier == later


@pytest.mark.parametrize("name", RECORDED)
def test_a_message_of_version_1_is_read_and_written_whole(name):
    message = TypeAdapter(SHAPES[name]).validate_python(RECORDED[name] | {"from a later release": 1})
    assert is_within(RECORDED[name], to_jsonable_python(message))


def test_tenants_keep_the_names_that_they_travel_under():
    assert {"comfyui", "automatic1111", "llamarouter", "llamaswap"} <= tenant_kinds().keys()


async def test_a_serve_that_speaks_only_a_later_version_gets_requests_as_they_came(card):
    async def sign(_, response):
        response.headers["X-GPU-Scaler"] = "2, 3"

    async def unknown(_):
        return web.Response(status=404)

    later, valves = ScriptedOllama(card), AdminValves()
    later.app.on_response_prepare.append(sign)
    later.app.router.add_post("/gpu-scaler/{rest:.*}", unknown)
    payload = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "options": {"num_gpu": 999}}
    with later:
        runtime = await Runtime.start(MemoryBackend())
        job = runtime.job(valves, server := runtime.server(valves, later.url, {}), payload, Origin(conversation="a"))
        assert await job.begin() and job.placer.placed_payload() is payload and job.placement is None
        job.end()
        assert "did not take the order" in (await obey(parse_order("gpu-scaler release"), valves, [server])).refusal
        assert any("Update both" in text for _, text, _ in recent_faults.values())
        await runtime.http.aclose()


@pytest.mark.parametrize("is_the_first_stopped", [False, True])
async def test_whoever_asks_while_the_valves_are_on_their_way_waits_for_them(card, is_the_first_stopped):
    """A request that was told "not taken" got no forecast, and took a full card to have room."""
    arrivals, may_answer, valves = [], threading.Event(), AdminValves()

    async def sign(_, response):
        response.headers["X-GPU-Scaler"] = "1"

    async def take_slowly(request):
        arrivals.append(await request.json())
        await asyncio.to_thread(may_answer.wait, 10)
        return web.json_response({})

    serve = ScriptedOllama(card)
    serve.app.on_response_prepare.append(sign)
    serve.app.router.add_post(protocol.SETTINGS, take_slowly)
    with serve:
        runtime = await Runtime.start(MemoryBackend())
        server = runtime.server(valves, serve.url, {})
        assert await server.client.is_serve()
        first = asyncio.create_task(share_settings(server, valves))
        await asyncio.to_thread(wait_for, lambda: arrivals, 10)
        if is_the_first_stopped:
            first.cancel()
        second = asyncio.create_task(share_settings(server, valves))
        await asyncio.sleep(0)
        may_answer.set()
        assert await second and len(arrivals) == 1
        assert first.cancelled() if is_the_first_stopped else await first
        await runtime.http.aclose()
