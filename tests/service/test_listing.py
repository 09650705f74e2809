"""When Ollama is asked for its models, whose those are, and when the card is left to sleep."""

import asyncio
import socket
import time
from contextlib import ExitStack

import httpx
import pytest
from aiohttp import web

from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.transport import async_client
from rig.card import GIB, MIB, Card
from rig.scripted import LATER, MODEL, Exporter, ScriptedOllama
from rig.service import service_for, until


class Fragile(ScriptedOllama):
    """It counts the lists that are asked of it around the moments at which a model is put in or taken out."""

    def __init__(self, card, version):
        super().__init__(card, version=version)
        self.load_seconds, self.lists, self.close_calls = 0.8, 0, 0
        self._leaving, self._loads_on_their_way, self._tasks = asyncio.Lock(), 0, set()

    def _listing(self, what):
        if what == "ps":
            for name, runner in list(self.runners.items()):
                overdue_seconds = time.time() - runner.used_at - runner.kept_seconds
                self.close_calls += -0.05 < overdue_seconds < 0.5
                if overdue_seconds > 0:
                    self._unload(name)
            self.lists += 1
            self.close_calls += self._leaving.locked() or self._loads_on_their_way
        return super()._listing(what)

    async def _runner_for(self, name, body):
        is_a_load = name not in self.runners
        # A question that was on its way when the load began comes long before its end.
        timer = self.loop.call_later(0.3, setattr, self, "_loads_on_their_way", is_a_load)
        try:
            return await super()._runner_for(name, body)
        finally:
            timer.cancel()
            self._loads_on_their_way = 0

    async def _leave(self, name):
        async with self._leaving:
            await asyncio.sleep(0.3)
            self._unload(name)

    async def _handle(self, request):
        """As in Ollama, an unload is answered at once, but only when the one before it is done."""
        if request.can_read_body and (body := await request.json()).get("keep_alive") == 0:
            async with self._leaving:
                if body["model"] in self.runners:
                    self._tasks.add(asyncio.create_task(self._leave(body["model"])))
            return web.json_response({"done": True})
        return await super()._handle(request)


@pytest.mark.parametrize("version", ["0.24.0", "0.32.3", "0.32.4"])
async def test_an_ollama_that_lists_unsafely_is_not_asked_as_a_model_comes_or_goes(tmp_path, version):
    card = Card(tmp_path, 8 * GIB)
    with Fragile(card, version) as ollama, Exporter(card) as exporter:
        ollama.add("other", "llama-1b")
        async with service_for(ollama.url, exporter) as service:
            answers = await asyncio.gather(service.ask(), service.ask(model="other:latest"), service.ask())
            assert all(answer.whole for answer in answers)
            await service.order("release")
            assert not ollama.runners
            await service.order("resume")
            await service.ask(extra={"keep_alive": "2s"})
            for _ in range(30):
                await service.server.machine.look(service.server, MODEL)
                await asyncio.sleep(0.08)
    assert ollama.lists > 20 and not ollama.runners
    assert (ollama.close_calls > 0) == (version == "0.32.4")


@pytest.mark.parametrize("are_one", [True, False])
async def test_two_addresses_with_one_port_and_the_same_models_are_one_ollama_only_if_they_are(tmp_path, are_one):
    card = Card(tmp_path, 16 * GIB)
    first, second = (ScriptedOllama(card, version=LATER) for _ in range(2))
    first.host, second.host, second.port = "127.0.0.2", "127.0.0.3", first.port
    urls = [f"http://127.0.0.{number}:{first.port}" for number in (2, 3)]
    with first, Exporter(card) as exporter, ExitStack() as stack:
        if are_one:
            first._in_loop(web.TCPSite(first._runner, second.host, first.port).start())
        else:
            stack.enter_context(second)
        async with service_for(urls[0]) as service:
            sources = ";".join(f"{url} = {exporter.url}" for url in urls)
            service.urls, service.valves = urls, AdminValves(gpu_sources=sources)
            for url in urls:
                await service.ask(url=url)
            seen = await service.server.machine.look(service.server)
    assert [len(rows) for rows in seen.listings.values()] == [1, 0 if are_one else 1]


@pytest.mark.parametrize("whose", ["ours", "another client's"])
async def test_a_model_on_the_cpu_lets_a_calm_card_sleep(tmp_path, whose):
    card = Card(tmp_path, 2 * GIB)
    card.set(other=300 * MIB)
    with ScriptedOllama(card, "llama-8b", LATER) as ollama, Exporter(card) as exporter:
        async with service_for(ollama.url, exporter) as service:
            if whose == "ours":
                await service.ask(num_gpu=0)
            else:
                await service.server.client.load(MODEL, {"num_gpu": 0})
                await service.runtime.watcher.refresh()
            await asyncio.sleep(3)
            scrapes = exporter.scrapes
            await asyncio.sleep(3)
            assert exporter.scrapes == scrapes > 0 and ollama.runners


async def test_a_model_that_a_game_pushed_onto_the_cpu_is_still_watched(start):
    ollama, service = await start(cooldown_seconds=1)
    ollama.card.fill()
    await service.server.client.load(MODEL, {})
    await service.runtime.watcher.refresh()
    await asyncio.sleep(3)
    ollama.card.set(other=0)
    await until(lambda: ollama.loaded.layers == 17)


async def test_a_port_that_windows_is_slow_to_refuse_counts_as_closed(monkeypatch):
    """Linux answers a listener whose queue is full with the same silence."""
    monkeypatch.setattr("gpu_scaler.transport._IS_SLOW_TO_REFUSE", True)
    with socket.create_server(("127.0.0.1", 0), backlog=0) as deaf, socket.create_connection(deaf.getsockname()):
        async with async_client() as http, asyncio.timeout(10):
            with pytest.raises(httpx.ConnectError):
                await http.get(f"http://127.0.0.1:{deaf.getsockname()[1]}")
