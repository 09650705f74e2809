"""The function and `serve` may be of different releases."""

import json
from pathlib import Path

import pytest
from aiohttp import web
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from gpu_scaler.core.orders import Order, parse_order
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.faults import recent_faults
from gpu_scaler.page.report import Report
from gpu_scaler.serve.settings import tenant_kinds
from gpu_scaler.service import protocol
from gpu_scaler.service.job import Origin
from gpu_scaler.service.orders import obey
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.store import MemoryBackend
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
        assert await job.begin() and job.placed_payload() is payload and job.placement is None
        job.end()
        assert "did not take the order" in await obey(
            parse_order("gpu-scaler release"), valves, [server], runtime.store
        )
        assert any("Update both" in text for _, text, _ in recent_faults.values())
        await runtime.http.aclose()
