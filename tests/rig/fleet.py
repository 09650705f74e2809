"""Several scripted servers, and the filter's service in front of them, without Open WebUI."""

import asyncio
import json
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass

from aiohttp import web

from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.settings.names import server_key
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.observation import Role
from gpu_scaler.core.steps.commands import answer_in_words, parse_order
from gpu_scaler.ollama.routes import CHAT
from gpu_scaler.service.orders import obey
from gpu_scaler.service.placer import Origin
from gpu_scaler.service.reply import Reply
from gpu_scaler.service.retry import streamed_reply
from gpu_scaler.service.router import Fleet
from gpu_scaler.service.runtime import Connected, Host, Runtime
from gpu_scaler.store import MemoryBackend
from rig.card import GIB, MIB, Card
from rig.scripted import LATER, MODEL, Exporter, ScriptedOllama
from rig.service import Answer, replies_recorded


class PacedOllama(ScriptedOllama):
    """It answers one request at a time, reads only the part of a prompt that it has not kept, and can fall asleep."""

    def __init__(self, card, shape="llama-1b"):
        super().__init__(card, shape, LATER)
        self.message_seconds, self.is_asleep, self.looks = 0, False, 0
        self.is_unwell, self.paths = False, []
        self.tokens_written, self.holds_at_token = 0, None
        self._slot, self._kept, self._reading_seconds = asyncio.Lock(), None, 0

    async def _wake_up(self):
        while self.is_asleep:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def _handle(self, request):
        self.looks += request.match_info["what"] == "ps"
        self.paths.append(request.path)
        if self.is_unwell:
            raise web.HTTPBadGateway
        await self._wake_up()
        return await super()._handle(request)

    async def _between_tokens(self):
        while self.tokens_written == self.holds_at_token:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        await self._wake_up()
        self.tokens_written += 1
        await super()._between_tokens()

    async def _chat(self, request, name, body):
        async with self._slot:
            runner = await self._runner_for(name, body)
            is_kept = self._kept == (prompt := (id(runner), len(self.loads), body["messages"][0]))
            self._kept, self._reading_seconds = prompt, self.message_seconds * (1 if is_kept else len(body["messages"]))
            await asyncio.sleep(self._reading_seconds)
            self._writing_since = time.monotonic()
            return await super()._chat(request, name, body)

    def _durations(self, tokens):
        writing_seconds = time.monotonic() - self._writing_since
        return {"prompt_eval_duration": int(self._reading_seconds * 1e9), "eval_duration": int(writing_seconds * 1e9)}


@contextmanager
def paced_servers(folder, count, total=4 * GIB, shape="llama-1b"):
    """Each has a card and an exporter of its own."""
    with ExitStack() as stack:
        servers = []
        for number in range(count):
            card = Card(folder / f"card{number}", total)
            card.set(scratch=32 * MIB)
            servers.append(server := stack.enter_context(PacedOllama(card, shape)))
            server.exporter = stack.enter_context(Exporter(card))
        yield servers


@dataclass
class TimedAnswer(Answer):
    first_token_seconds: float = 0
    url: str = ""


class FleetService:
    def __init__(self, runtime, urls, valves):
        self.runtime, self.valves, self._urls = runtime, valves, {server_key(url): url for url in urls}

    async def _server_for(self, key):
        return self.runtime.server(self.valves, self._urls[key], {})

    @staticmethod
    def key_of(server):
        return server_key(server.url)

    async def order(self, words):
        await self.runtime.watcher.refresh()
        servers = [await self._server_for(key) for key in self._urls]
        order = parse_order(f"gpu-scaler {words}")
        return answer_in_words(order, await obey(order, self.valves, servers))

    async def ask(self, text="count 1 3", conversation="chat", model=MODEL, earlier=(), role=Role.CHAT):
        answer, started = TimedAnswer(), time.perf_counter()

        async def tell(line):
            answer.statuses.append(line)

        payload = {"model": model, "messages": [*earlier, {"role": "user", "content": text}]}
        origin = Origin(conversation=conversation, tell=tell, role=role, prompt_tokens=len(json.dumps(payload)) // 4)
        fleet = Fleet(model, dict.fromkeys(self._urls, model), self._server_for, lambda _: None)
        job = self.runtime.job(self.valves, await self._server_for(next(iter(self._urls))), payload, origin, fleet)
        try:
            assert await job.begin()
            lines = streamed_reply(job, CHAT, lambda a: job.server.client.lines(a.route.path, a.payload), Reply())
            async for line in lines:
                answer.first_token_seconds = answer.first_token_seconds or time.perf_counter() - started
                answer.text += json.loads(line)["message"]["content"]
                answer.whole = json.loads(line)["done"]
        except UpstreamError as error:
            answer.error = error.failure.text
        finally:
            job.end()
        answer.url = job.server.client.url
        await replies_recorded()
        return answer


@asynccontextmanager
async def fleet_service(servers, has_sensors=True, backend=None, **settings):
    sources = ";".join(f"{each.url} = {each.exporter.url if has_sensors else 'none'}" for each in servers)
    valves, urls = AdminValves(gpu_sources=sources, **settings), [server.url for server in servers]
    found = valves, [Connected(url, {}) for url in urls]
    host = Host(lambda: asyncio.sleep(0, found), lambda *_: asyncio.sleep(0, []))
    runtime = await Runtime.start(backend or MemoryBackend(), host=host)
    async with runtime.http:
        try:
            yield FleetService(runtime, urls, valves)
        finally:
            runtime.stop()
