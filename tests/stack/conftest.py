"""One real Ollama and one real Open WebUI for all these tests, put back in order before each."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from rig import hollow, install
from rig.card import GIB, MIB, Card
from rig.ollama import SMOL, Ollama
from rig.page import Page
from rig.scripted import LATER, ScriptedOllama
from rig.serve import Serve
from rig.webui import OpenWebUI


@pytest.fixture(scope="session")
def ollama_server(real_stack, tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")).with_smol() as server:
        yield server


@pytest.fixture(scope="session")
def webui_server(ollama_server, tmp_path_factory):
    with OpenWebUI(tmp_path_factory.mktemp("webui"), ollama_server.url, ollama_server.card) as server:
        yield server


@pytest.fixture
def ollama(ollama_server):
    ollama_server.card.reset()
    ollama_server.unload()
    ollama_server.mark()
    return ollama_server


@pytest.fixture
def webui(webui_server, ollama):
    webui_server.prepare(ollama.url)
    return webui_server


@pytest.fixture
def page(webui):
    with Page(webui) as opened:
        yield opened


@pytest.fixture
def smol(page):
    """Starts a chat with SmolLM2."""
    return lambda **params: page.chat(SMOL, **{"num_ctx": 8192, "max_tokens": 6, "temperature": 0} | params)


@pytest.fixture(scope="session")
def smol_bytes(ollama_server):
    """What SmolLM2 takes of the card with all its layers, at the context that `smol` asks for."""
    ollama_server.card.reset()
    ollama_server.unload()
    ollama_server.http.post("/api/generate", json={"model": SMOL, "options": {"num_ctx": 8192}})
    return ollama_server.card.held


@pytest.fixture
def later_ollama(real_stack):
    if not install.USES_LLAMA_SERVER:
        pytest.skip("this needs Ollama 0.30 or later: set GPU_SCALER_OLLAMA=built")


@pytest.fixture
def scripted(webui, ollama):
    """Takes the real Ollama's place, on the same card."""
    with ScriptedOllama(ollama.card) as server:
        webui.connect(server.url)
        yield server


@pytest.fixture
def hollow_ollama(webui, ollama, tmp_path, hollow_models):
    """Starts a second real Ollama on the same card, for full-size models that say nothing."""
    servers = []

    def start(*names, total=2 * GIB, **settings):
        ollama.card.set(total=total)
        for name in names:
            hollow.install(name, hollow_models)
        servers.append(Ollama(tmp_path, hollow=True, models=hollow_models, card=ollama.card, **settings))
        webui.connect(servers[-1].start().url)
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def household(hollow_ollama):
    """Starts Ollama on a 12 GiB card with a driver's context and a desktop."""

    def start(*names, total=12 * GIB, **settings):
        server = hollow_ollama(*names, total=total, **settings)
        server.card.set(runtime=300 * MIB, other=300 * MIB, scratch=32 * MIB)
        return server

    return start


@pytest.fixture
def serve(ollama, tmp_path):
    with Serve(tmp_path / "home", ollama.url, ollama.card) as server:
        yield server
        assert not re.search("Traceback|cannot", server.log)


@pytest.fixture
def deferring(webui, tmp_path):
    """Connects Open WebUI to scripted Ollamas, each on a card of its own and behind a serve."""
    with ExitStack() as stack:

        def start(count=1):
            for number in range(count):
                card = Card(tmp_path / f"card {number}", 4 * GIB)
                card.set(runtime=300 * MIB, scratch=32 * MIB)
                scripted = stack.enter_context(ScriptedOllama(card, version=LATER))
                yield stack.enter_context(Serve(tmp_path / f"home {number}", scripted.url, card)), scripted

        def connect(count=1):
            pairs = list(start(count))
            webui.connect(*(serve.url for serve, _ in pairs))
            return pairs

        yield connect


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads


@pytest.fixture
def short_titles(webui):
    """A hollow model would write a title of 1000 tokens, which takes minutes on the CPU."""
    names = []

    def limit(name):
        names.append(name)
        webui.call("/api/v1/models/create", {"id": name, "name": name, "meta": {}, "params": hollow.SHORT_REPLY})
        webui.models()

    yield limit
    for name in names:
        webui.call("/api/v1/models/model/delete", {"id": name})
