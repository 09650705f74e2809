"""Plays a trace to the Ollamas in memory: with no filter, and through the real service with its watcher running."""

import asyncio
import json
import random
from collections import Counter
from contextlib import ExitStack, aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from unittest.mock import patch

from differential import clock
from differential.network import EXPORTER, Network
from differential.ollama import WORDS, Card, Ollama, OllamaError
from differential.traces import PIN, TITLES, Layout
from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.queue.clients import Caller
from gpu_scaler.core.settings.priorities import Priority
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.observation import Role
from gpu_scaler.core.steps.commands import parse_order
from gpu_scaler.faults import recent_faults
from gpu_scaler.ollama.routes import CHAT
from gpu_scaler.ollama.wire import description_from
from gpu_scaler.service.orders import obey
from gpu_scaler.service.placer import Origin
from gpu_scaler.service.reply import Reply
from gpu_scaler.service.retry import begun_or_failed, streamed_reply
from gpu_scaler.service.router import Fleet
from gpu_scaler.service.runtime import Connected, Host, Runtime
from gpu_scaler.store import MemoryBackend
from rig import hollow
from rig.card import MIB
from rig.shapes import SHAPES
from vram_estimator.pricing import Pricing

DESKTOP, SECOND, NAS = "http://localhost:11434", "http://localhost:11435", "http://nas:11434"
_STEP_SECONDS, _AMPLE_BYTES = 0.5, 2560 * MIB
# What the filter does just after a reply belongs to the same scene.
_AFTERMATH_SECONDS = 0.1
# How long each conversation is.
_SHARES_OF_THE_CONTEXT, REPLY_TOKENS = {"a": 0.6, "b": 0.05, "c": 0.1, "d": 0.05, "long": 0.8}, 300


@dataclass
class Ask:
    """One request, and how it went."""

    accident: str = ""
    extra_bytes: int = 0
    conversation: str = ""
    prompt_tokens: int = 200
    tokens: int = 20
    is_whole: bool = False
    # Of its last attempt.
    layout: object = None
    token_seconds: float = 0
    # What was over the brim meanwhile.
    spilled: int = 0
    # How much longer its prompt and its tokens would have taken in life.
    seconds: float = 0

    def take_accident(self):
        accident, self.accident = self.accident, ""
        return accident

    @property
    def layers(self):
        return self.layout.layers if self.is_whole else 0


@dataclass
class Played:
    """How one scene went."""

    chats: list[Ask] = field(default_factory=list)
    titles: list[Ask] = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)
    # As the game moved: by model, what it held of the game's card, and whether it had been asked since it was loaded.
    held: Counter = field(default_factory=Counter)
    unasked: frozenset = frozenset()


class NoFilter:
    def __init__(self, trace):
        self.trace, self.asks, self._counts = trace, {}, Counter()
        self._rng, self._is_ordered, self._waiting_chats = random.Random(trace.seed), False, 0
        cards, models, layout = [Card(size, trace.spills) for size in trace.cards_bytes], trace.models, trace.layout
        self.cards, self.nas_cards = (cards[:1], cards[1:]) if layout is Layout.TWO_MACHINES else (cards, [])
        on_the_desktop = models[::2] if layout is Layout.TWO_OLLAMAS_ON_A_CARD else models
        self.ollamas = {DESKTOP: Ollama(trace, self.cards, [*on_the_desktop, TITLES, PIN])}
        if layout is Layout.TWO_OLLAMAS_ON_A_CARD:
            self.ollamas[SECOND] = Ollama(trace, self.cards, models[1::2])
        if layout is Layout.TWO_MACHINES:
            self.ollamas[NAS] = Ollama(trace, self.nas_cards, [*models, TITLES])
        for ollama in self.ollamas.values():
            ollama.on_load = self._count_load

    def _count_load(self, seconds):
        self._counts["seconds"] += seconds * bool(self._waiting_chats)

    def _servers_with(self, model):
        return [url for url, ollama in self.ollamas.items() if model.name in ollama.models]

    async def _send(self, ask, payload, model, conversation, role):
        ollama = self.ollamas[self._rng.choice(self._servers_with(model))]
        with suppress(OllamaError, ConnectionError):
            ask.is_whole = [word async for word in ollama.chat(payload, ask)] == list(WORDS)

    async def _order(self, words):
        pass

    async def _ask(self, ask, model, conversation, role):
        self.asks[name := str(len(self.asks))] = ask
        options = {"num_ctx": model.context} | ({} if model.num_gpu is None else {"num_gpu": model.num_gpu})
        text = f"{name} {'1' * ask.prompt_tokens}"
        payload = {"model": model.name, "messages": [{"role": "user", "content": text}], "options": options}
        is_awaited, started = role is Role.CHAT, asyncio.get_running_loop().time()
        self._waiting_chats += is_awaited
        await self._send(ask, payload, model, conversation, role)
        self._waiting_chats -= is_awaited
        self._counts["seconds"] += is_awaited * (asyncio.get_running_loop().time() - started + ask.seconds)

    async def _message(self, message, played, delay_seconds):
        """The delay keeps the order of messages that overlap the same in both runs."""
        await asyncio.sleep(delay_seconds)
        prompt_tokens = int(_SHARES_OF_THE_CONTEXT[message.conversation] * message.model.context)
        chat = Ask(message.accident, message.extra_bytes, message.conversation, prompt_tokens, REPLY_TOKENS)
        played.chats.append(chat)
        if message.titled_by == message.model:
            played.titles.append(title := Ask())
            leading = self._ask(title, message.model, message.conversation, Role.LEADING_TASK)
            await asyncio.gather(leading, self._ask(chat, message.model, message.conversation, Role.CHAT))
            return
        await self._ask(chat, message.model, message.conversation, Role.CHAT)
        if message.titled_by:
            played.titles.append(title := Ask())
            await self._ask(title, message.titled_by, message.conversation, Role.LONE_TASK)

    def _take(self, program, size_bytes):
        """A program that is refused memory takes what there is."""
        card = self.cards[0]
        is_refused = card.refuses(size_bytes - card.held[program])
        card.held[program] = card.held[program] + card.free if is_refused else size_bytes
        return is_refused

    async def _move(self, program, size_bytes, bytes_per_second):
        """Whether it was refused memory. Where much is free, even a slow one takes most of that at once."""
        card, step_bytes, is_refused = self.cards[0], int(bytes_per_second * _STEP_SECONDS), False
        while step_bytes:
            wanted_bytes = card.held[program] + max(step_bytes, card.free - _AMPLE_BYTES)
            if wanted_bytes >= size_bytes or is_refused:
                break
            is_refused = self._take(program, wanted_bytes)
            await asyncio.sleep(_STEP_SECONDS)
        return self._take(program, size_bytes) or is_refused

    async def _play_the_game(self, scene):
        if scene.is_ordered and scene.game_bytes and not self._is_ordered:
            self._is_ordered = True
            await self._order("release --owner game --for 1d --from here")
        is_refused = await self._move("game", scene.game_bytes, scene.bytes_per_second)
        kind = "ordered" if self._is_ordered else "growing" if scene.bytes_per_second else "sudden"
        self._counts[f"{kind} game refused"] += is_refused
        if self._is_ordered and not scene.game_bytes:
            self._is_ordered = False
            await self._order("resume --owner game")

    async def _pause(self, seconds):
        loop = asyncio.get_running_loop()
        loop.may_nap = lambda: not any(ollama.requests for ollama in self.ollamas.values())
        await asyncio.sleep(awake_seconds := min(seconds, 1))
        loop.naps_until = loop.time() + seconds - awake_seconds
        await asyncio.sleep(seconds - awake_seconds)

    async def _scene(self, scene):
        played = Played(counts=self._counts)
        self._counts["desktop refused"] += await self._move("desktop", scene.desktop_bytes, scene.bytes_per_second)
        runners = [item for ollama in self.ollamas.values() for item in ollama.runners.items()]
        played.held = +Counter({name: self.cards[0].held[runner] for name, runner in runners})
        played.unasked = frozenset(name for name, runner in runners if not runner.cached)
        await self._play_the_game(scene)
        await self._pause(scene.pause_seconds)
        self._counts["spills while idle"] += bool(self.cards[0].spilled)
        await asyncio.gather(*(self._message(each, played, 0.3 * n) for n, each in enumerate(scene.messages)))
        await asyncio.sleep(_AFTERMATH_SECONDS)
        self._counts["spills"] += sum(bool(ask.spilled) for ask in played.chats)
        for ollama in self.ollamas.values():
            played.counts += ollama.counts
            played.counts["pin evicted"] += bool(ollama.evicted[PIN.name]) and PIN.name not in ollama.runners
            ollama.counts, ollama.evicted = Counter(), Counter()
        self._counts = Counter()
        return played

    async def _scenes(self):
        self._take("desktop", self.trace.scenes[0].desktop_bytes)
        return [await self._scene(scene) for scene in self.trace.scenes]

    def play(self):
        return clock.run(self._scenes())


@cache
def _description_of(shape):
    return description_from(hollow.show(SHAPES[shape]))


_pricings = {}


def _shared_pricing(profile, settings):
    if (key := (id(profile), settings)) not in _pricings:
        _pricings[key] = Pricing(profile, settings)
    return _pricings[key]


class WithFilter(NoFilter):
    # Takes the status lines, if anybody reads them.
    _tell = None

    def __init__(self, trace, **valves):
        super().__init__(trace)
        sources = {DESKTOP: "local", SECOND: "local", NAS: EXPORTER}
        stated = ";".join(f"{url} = {sources[url] if trace.has_sensor else 'none'}" for url in self.ollamas)
        self._valves = AdminValves(gpu_sources=stated, pinned_models=PIN.name * trace.has_a_pin, **valves)
        self._network = Network(self, trace.version)

    async def _server_for(self, url):
        return self._runtime.server(self._valves, url, {})

    async def _send(self, ask, payload, model, conversation, role):
        urls, reply = self._servers_with(model), Reply()

        async def make_job():
            fleet = Fleet(model.name, dict.fromkeys(urls, model.name), self._server_for, lambda _: None)
            rough_tokens, server = len(json.dumps(payload)) // 4, await self._server_for(urls[0])
            origin = Origin(conversation=conversation, role=role, leeway=CHAT.leeway, prompt_tokens=rough_tokens)
            caller = Caller(
                f"{conversation} {role}", Priority.PERSON if role is Role.CHAT else Priority.TASK, is_known=True
            )
            origin = replace(origin, tell=self._tell, caller=caller)
            return self._runtime.job(self._valves, server, payload, origin, fleet if len(urls) > 1 else None)

        job, failure = await begun_or_failed(make_job)
        lines = streamed_reply(job, CHAT, lambda a: job.server.client.lines(a.route.path, a.payload), reply, failure)
        with suppress(UpstreamError):
            async with aclosing(lines):
                async for _ in lines:
                    pass
            ask.is_whole = reply.content == "".join(WORDS)

    async def _order(self, words):
        servers = [await self._server_for(url) for url in self.ollamas]
        await obey(parse_order(f"gpu-scaler {words}"), self._valves, servers)

    async def _scenes(self):
        settings = self._valves, [Connected(url, {}) for url in self.ollamas]
        host = Host(lambda: asyncio.sleep(0, settings), lambda *_: asyncio.sleep(0, []))
        self._runtime = Runtime(MemoryBackend(), self._network, host=host)
        await self._runtime.watcher.refresh()
        recent_faults.clear()
        try:
            played = await super()._scenes()
        finally:
            self._runtime.stop()
        played[-1].counts["faults"] += sum(", line " in text for _, text, _ in recent_faults.values())
        return played

    def play(self):
        """Most of the time would go into reading and pricing the same few models again and again."""
        with ExitStack() as stack:
            for name, stand_in in {
                "gpu_scaler.ollama.catalog.description_from": lambda shown: _description_of(shown["shape"]),
                "gpu_scaler.service.runtime.LocalSensor": lambda: self._network,
                "gpu_scaler.core.memory.model.Pricing": _shared_pricing,
                "gpu_scaler.core.state.calibration.Pricing": _shared_pricing,
                "vram_estimator.listing.Pricing": _shared_pricing,
            }.items():
                stack.enter_context(patch(name, stand_in))
            stack.enter_context(patch("gpu_scaler.sensors.sampler.RestingSensor.close", lambda _: None))
            # No decision goes by the history, so it is enough that some traces keep one.
            if self.trace.seed % 10 > 1:
                stack.enter_context(patch("gpu_scaler.service.journal.Journal.see", lambda *_: None))
            return super().play()
