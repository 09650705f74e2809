"""The filter's own calls reach whatever Open WebUI reaches, and read what Ollama writes."""

import asyncio
import ssl

import pytest
import trustme
from aiohttp import web

from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.ollama.wire import description_from
from gpu_scaler.service.runtime import Runtime
from gpu_scaler.store import MemoryBackend
from rig import hollow
from rig.process import free_port
from rig.scripted import MODEL, ScriptedOllama, ThreadedServer
from rig.shapes import SHAPES


@pytest.fixture(autouse=True)
def no_proxy_settings(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


async def ask(url, call=lambda client: client.version(), **host):
    runtime = await Runtime.start(MemoryBackend(), **host)
    async with runtime.http:
        return await call(runtime.server(AdminValves(), url, {"Authorization": "Bearer key"}).client)


def serving(handler, tls=None):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    return ThreadedServer(app, tls)


async def says_version(request):
    return web.json_response({"version": str(request.url)})


async def test_a_certificate_that_the_system_trusts_is_trusted(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with serving(says_version, tls) as server:
        with pytest.raises(UpstreamError, match="CERTIFICATE_VERIFY_FAILED"):
            await ask(server.url)
        assert await ask(server.url, verify=False)
        # OpenSSL's own default paths, which is how a system's store is found.
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        assert await ask(server.url) == f"{server.url}/api/version"


@pytest.mark.parametrize("status", [307, 308])
async def test_a_redirect_is_followed_and_the_key_stays_with_its_server(status):
    async def redirect(request):
        return web.Response(status=status, headers={"Location": ollama.url + request.path})

    with ScriptedOllama() as ollama, serving(redirect) as front:
        assert await ask(front.url, lambda client: client.show(MODEL)) == ollama.show
    assert ollama.keys == {None}


@pytest.mark.parametrize("scheme", ["socks", "socks4", "socks5"])
async def test_all_proxy_is_ignored(monkeypatch, scheme):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{free_port()}")
    with ScriptedOllama() as ollama:
        assert await ask(ollama.url) == ollama.version


async def test_http_proxy_is_used_except_for_no_proxy(monkeypatch):
    with ScriptedOllama() as ollama, serving(says_version) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert await ask(ollama.url) == f"{ollama.url}/api/version"
        monkeypatch.setenv("NO_PROXY", "localhost, 127.0.0.1")
        assert await ask(ollama.url) == ollama.version


async def test_a_load_is_given_as_long_as_open_webui_would_wait(monkeypatch):
    limits, timeout = [], asyncio.timeout
    monkeypatch.setattr(asyncio, "timeout", lambda seconds: limits.append(seconds) or timeout(seconds))
    with ScriptedOllama() as ollama:
        for host in ({}, {"load_seconds": 900}):
            await ask(ollama.url, lambda client: client.load(MODEL, {}), **host)
    assert limits == [None, 900]


def test_a_modelfiles_options_are_read_as_go_prints_them():
    rows = {"num_ctx": "1.024e+06", "use_mmap": "false", "num_gpu": "2e+01", "num_batch": "0.5", "stop": '"1"'}
    parameters = "\n".join(f"{name:30} {value}" for name, value in rows.items())
    description = description_from(hollow.show(SHAPES["llama-1b"]) | {"parameters": parameters})
    assert (description.options, description.ceiling) == ({"num_ctx": 1_024_000, "use_mmap": False}, 20)
    assert description.options["use_mmap"] is False
