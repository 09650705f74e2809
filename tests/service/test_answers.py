"""Servers that answer nonsense, or never stop. tests/cli has the same for the command."""

import json

import pytest

from gpu_scaler.answers import MAX_ANSWER_BYTES
from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.memory.cards import SensorError
from gpu_scaler.ollama.client import OllamaClient
from gpu_scaler.sensors.exporter import fetch_page
from gpu_scaler.tenants.automatic1111 import Automatic1111
from gpu_scaler.tenants.comfyui import ComfyUI
from gpu_scaler.transport import async_client
from rig.scripted import NONSENSE, Babbler, ScriptedOllama


@pytest.fixture
async def http():
    async with async_client() as client:
        yield client


async def whole_stream(client):
    return [line async for line in client.lines("/api/chat", {})]


@pytest.mark.parametrize("kind", NONSENSE)
async def test_nonsense_is_one_clear_error(http, kind):
    with Babbler(NONSENSE[kind]) as server:
        with pytest.raises(UpstreamError, match="Ollama's answer to /api/version"):
            await OllamaClient(http, server.url).version()
        for generator in (ComfyUI, Automatic1111):
            with pytest.raises(ConnectionError, match="its answer to /"):
                await generator(http, server.url, "").holdings()


async def test_a_size_that_no_float_holds_is_refused(http):
    listing = json.dumps({"models": [{"name": "m", "size": 10**400}]})
    with Babbler(listing) as server, pytest.raises(UpstreamError, match=r"no usable 'models\.0\.size'"):
        await OllamaClient(http, server.url).residents()


@pytest.mark.parametrize("status", [200, 500])
@pytest.mark.parametrize("ask", [lambda client: client.show("m"), whole_stream], ids=["show", "a stream"])
async def test_an_endless_answer_is_cut_off(http, ask, status):
    with Babbler(None, status) as server, pytest.raises(UpstreamError, match="over the limit of 32 MiB"):
        await ask(OllamaClient(http, server.url))
    assert server.sent_bytes < 2 * MAX_ANSWER_BYTES


async def test_an_endless_page_of_metrics_is_cut_off(http):
    with Babbler(None) as server, pytest.raises(SensorError, match="over the limit"):
        await fetch_page(http, server.url)


async def test_the_endless_body_of_a_redirect_is_not_read(http):
    with ScriptedOllama() as ollama, Babbler(None, 307, {"Location": f"{ollama.url}/api/version"}) as server:
        assert await OllamaClient(http, server.url).version() == ollama.version
    assert server.sent_bytes < MAX_ANSWER_BYTES


@pytest.mark.parametrize(("count", "words"), [(100_000, "no usable 'models'"), (4_000_000, "items")])
async def test_a_small_answer_of_very_many_items_is_refused_at_once(http, count, words):
    with Babbler(json.dumps({"models": [0] * count})) as server, pytest.raises(UpstreamError, match=words):
        await OllamaClient(http, server.url).residents()


async def test_a_body_that_is_packed_twice_is_not_unpacked(http):
    with (
        Babbler(None, 200, {"Content-Encoding": "gzip, gzip"}) as server,
        pytest.raises(UpstreamError, match="compressed"),
    ):
        await OllamaClient(http, server.url).version()


async def test_a_key_works_with_a_space_after_it_and_is_never_quoted(http):
    with ScriptedOllama() as ollama:
        await OllamaClient(http, ollama.url, {"Authorization": "Bearer hunter2 "}).version()
        assert ollama.keys == {"Bearer hunter2"}
        with pytest.raises(UpstreamError, match="a key or a header") as caught:
            await OllamaClient(http, ollama.url, {"Authorization": "Bearer hunter2\nx"}).version()
    assert "hunter2" not in str(caught.value)
