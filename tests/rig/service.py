"""The filter's service without Open WebUI, talking to an Ollama by itself."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.holds import OF_A_PROGRAM, OF_A_REQUEST, holds_of
from gpu_scaler.core.steps.commands import answer_in_words, parse_order
from gpu_scaler.ollama.routes import CHAT
from gpu_scaler.page.report import Report
from gpu_scaler.page.text import report_text
from gpu_scaler.service.orders import obey
from gpu_scaler.service.placer import Origin
from gpu_scaler.service.reply import Reply
from gpu_scaler.service.retry import streamed_reply
from gpu_scaler.service.runtime import Connected, Host, Runtime
from gpu_scaler.service.status import report_on
from gpu_scaler.store import MemoryBackend
from rig.card import MIB
from rig.process import wait_for
from rig.scripted import MODEL

DESKTOP = 300 * MIB


async def until(condition):
    await asyncio.to_thread(wait_for, condition, 10)


async def replies_recorded():
    """A job gives back its hold and its ticket in a task of its own."""
    if endings := [task for task in asyncio.all_tasks() if "_record_end" in repr(task.get_coro())]:
        await asyncio.wait(endings)


@dataclass
class Answer:
    text: str = ""
    whole: bool = False
    error: str = ""
    statuses: list = field(default_factory=list)


class Service:
    """A test may change its valves, its connections and its other tenants, or switch it off."""

    def __init__(self, url, valves):
        self.runtime, self.url, self.valves = None, url, valves
        self.urls, self.tenants, self.is_on = [url], [], True

    async def _settings(self):
        return (self.valves, [Connected(url, {}) for url in self.urls]) if self.is_on else None

    @property
    def host(self):
        return Host(self._settings, lambda *_: asyncio.sleep(0, self.tenants))

    @property
    def server(self):
        return self.runtime.server(self.valves, self.url, {})

    async def state(self):
        return (await self.ledger()).servers[self.server.key]

    async def ledger(self):
        return await self.server.machine.ledger(self.server)

    async def leases(self):
        return len(holds_of(await self.ledger(), *OF_A_REQUEST))

    async def order(self, words):
        servers = [self.runtime.server(self.valves, url, {}) for url in self.urls]
        await self.runtime.watcher.refresh()
        order = parse_order(f"gpu-scaler {words}")
        return answer_in_words(order, await obey(order, self.valves, servers))

    async def ask(self, text="count 1 3", model=MODEL, extra=None, conversation="chat", url=None, **options):
        answer, server = Answer(), self.runtime.server(self.valves, url or self.url, {})

        async def tell(line):
            answer.statuses.append(line)

        payload = {"model": model, "messages": [{"role": "user", "content": text}], "options": options} | (extra or {})
        job = self.runtime.job(self.valves, server, payload, Origin(conversation=conversation, tell=tell))
        try:
            assert await job.begin()
            async for line in streamed_reply(
                job, CHAT, lambda a: server.client.lines(a.route.path, a.payload), Reply()
            ):
                answer.text += json.loads(line)["message"]["content"]
                answer.whole = json.loads(line)["done"]
        except UpstreamError as error:
            answer.error = error.failure.text
        finally:
            job.end()
        await replies_recorded()
        return answer

    async def until_leases(self, count):
        for _ in range(1000):
            if await self.leases() == count:
                return
            await asyncio.sleep(0.01)
        raise TimeoutError(f"waited for {count} leases")

    async def until_held(self, kind):
        """With None, until nothing is promised to any program."""
        for _ in range(200):
            ledger = await self.ledger()
            if holds_of(ledger, kind) if kind else not holds_of(ledger, *OF_A_PROGRAM):
                return
            await asyncio.sleep(0.05)
        raise TimeoutError(f"waited for the hold {kind}")

    def another_worker(self):
        return _worker(self.runtime.store.backend, self.url, self.valves)

    async def report(self):
        return report_text(Report(0, 0, [await report_on(self.server, self.valves)], ""), with_history=False)


@asynccontextmanager
async def _worker(backend, url, valves):
    service = Service(url, valves)
    service.runtime = runtime = await Runtime.start(backend, host=service.host)
    async with runtime.http:
        try:
            yield service
        finally:
            runtime.stop()


def service_for(url, exporter=None, backend=None, **valves):
    sources = f"{url} = {exporter.url if exporter else 'none'}"
    return _worker(backend or MemoryBackend(), url, AdminValves(gpu_sources=sources, **valves))
