"""A busy day: people and background work overlap on one 12 GiB card. It runs at the pace of life."""

import asyncio
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median, quantiles

from bench.tables import print_table
from rig import hollow, install
from rig.card import GIB
from rig.crowd import Crowd, paced_ollama
from rig.peers import Bastion, GpuBroker
from rig.programs import ComfyUI
from rig.serve import STEAM, Serve, playing

WAYS = ALONE, BASTION, GPU_BROKER, OURS = ("Ollama alone", "bastion-broker", "gpu-broker", "gpu-scaler serve")
CHAT, CODE, VOICE, COMPLETION = MODELS = ("qwen3-14b", "qwen3-8b", "llama-3b", "llama-1b")
PEOPLE, BACKGROUND = ("ann", "bob", "voice", "autocomplete"), ("agent-1", "agent-2", "tagger")
PEOPLES_SECONDS, GAME_SECONDS, IMAGE_SECONDS = 360, 60, 20
_TAGS, _TAGS_AT_ONCE, _AGENT_TURNS = 150, 8, 12


class OnV1(Crowd):
    """gpu-broker speaks nothing else."""

    async def _read(self, asked, body, tokens, headers):
        body |= {"model": body["model"].partition(":")[0], "max_tokens": tokens, "temperature": 0}
        async with self._http.post(f"{self._url}/v1/chat/completions", json=body, headers=headers) as response:
            asked.error = "" if response.ok else f"status {response.status}: {await response.text()}"
            async for line in response.content:
                if b'"choices"' in line:
                    asked.first_at = asked.first_at or time.monotonic()
                    said = json.loads(line.removeprefix(b"data: "))
                    asked.tokens += any(choice.get("finish_reason") for choice in said["choices"])


class Day:
    def __init__(self, seed, way, crowd, generator, game_path):
        self._seed, self._way, self._crowd, self._generator, self._game_path = seed, way, crowd, generator, game_path
        self.game_has_failed = self.image_has_failed = False
        self.game = (0, 0)

    def _rng(self, client):
        return random.Random(f"busy day {self._seed} {client}")

    def _ask(self, client, model, tokens, prompt, **more):
        """The peers are told who is who, as their manuals ask. `serve` is told nothing."""
        tier = "interactive" if client in PEOPLE else "background" if client == "tagger" else "agent"
        labels = {BASTION: {"X-Broker-Priority": tier}, GPU_BROKER: {"X-Requester": client}}.get(self._way)
        return self._crowd.start(client, model, tokens, prompt, headers=labels, **more)

    async def _now_and_then(self, client, model, pause, prompt, reply, burst=(1, 1)):
        """People come at times that do not depend on how they were served, so every way gets the same requests."""
        rng, at, asked = self._rng(client), 0, []
        while (at := at + (seconds := rng.uniform(*pause))) < PEOPLES_SECONDS:
            await asyncio.sleep(seconds)
            for _ in range(rng.randint(*burst)):
                text = hollow.text_of(rng.randint(*prompt), rng.random())
                asked.append(self._ask(client, model, rng.randint(*reply), text))
                await asyncio.sleep(rng.uniform(1, 2))
        await asyncio.gather(*asked)

    async def _agent(self, client):
        rng = self._rng(client)
        prompt = hollow.text_of(rng.randint(1000, 1500), rng.random())
        await asyncio.sleep(rng.uniform(0, 40))
        for _ in range(_AGENT_TURNS):
            prompt += hollow.text_of(rng.randint(80, 200), rng.random())
            await self._ask(client, CODE, rng.randint(100, 300), prompt)
            await asyncio.sleep(rng.uniform(0.2, 2))

    async def _tagger(self):
        rng = self._rng("tagger")
        await asyncio.sleep(rng.uniform(0, 60))
        texts = iter([hollow.text_of(rng.randint(200, 600), rng.random()) for _ in range(_TAGS)])

        async def worker():
            for text in texts:
                await self._ask("tagger", VOICE, 30, text, stream=False)

        await asyncio.gather(*(worker() for _ in range(_TAGS_AT_ONCE)))

    async def _image(self):
        """It is ordered in ComfyUI's own page."""
        generator = self._generator
        await asyncio.sleep(self._rng("image").uniform(70, 120))
        await asyncio.to_thread(generator.order_in_its_own_page)
        await asyncio.sleep(generator.reading_seconds + IMAGE_SECONDS + 1)
        self.image_has_failed = not generator.drawn
        # Its user closes it.
        generator.memory.hold(0)

    async def _game(self):
        """Nobody announces it. It takes its memory at once, 3 s after its start."""
        await asyncio.sleep(self._rng("game").uniform(180, 240))
        with playing(self._game_path, self._generator.memory.card) as game:
            started = time.monotonic()
            await asyncio.sleep(3)
            self.game_has_failed = not game.hold(8 * GIB)
            await asyncio.sleep(GAME_SECONDS - 3)
        self.game = (started, time.monotonic())

    async def play(self):
        chats = (self._now_and_then(name, CHAT, (50, 110), (100, 1200), (150, 400)) for name in ("ann", "bob"))
        voice = self._now_and_then("voice", VOICE, (30, 70), (300, 600), (15, 40))
        completions = self._now_and_then("autocomplete", COMPLETION, (40, 80), (400, 1200), (10, 20), burst=(2, 5))
        agents = map(self._agent, BACKGROUND[:2])
        await asyncio.gather(*chats, voice, completions, *agents, self._tagger(), self._image(), self._game())

    def background_seconds(self):
        """Of the three together, each from its first request to its last answer. And the game's part of that."""
        spans = [[each for each in self._crowd.asked if each.client == client] for client in BACKGROUND]
        spans = [(own[0].sent_at, max(each.ended_at for each in own)) for own in spans]
        in_the_game = (max(0, min(end, self.game[1]) - max(start, self.game[0])) for start, end in spans)
        return sum(end - start for start, end in spans), sum(in_the_game)


def _played(way, folder, seed, others):
    with ExitStack() as stack:
        ollama = stack.enter_context(paced_ollama(folder, MODELS, 1))
        generator = stack.enter_context(ComfyUI(ollama.card))
        generator.reading_seconds, generator.job_seconds = 3, IMAGE_SECONDS
        front = {
            ALONE: lambda: None,
            BASTION: lambda: Bastion(folder / "front", ollama, 12),
            GPU_BROKER: lambda: GpuBroker(folder / "front", ollama, generator.url, BACKGROUND),
            # It sees the games of the other ways too.
            OURS: lambda: Serve(
                folder / "front", ollama.url, ollama.card, tenants=f"comfyui={generator.url}", not_games=others
            ),
        }[way]()
        url = (stack.enter_context(front) if front else ollama).url

        async def play():
            crowd = OnV1(url, {"Authorization": f"Bearer {front.TOKEN}"}) if way == GPU_BROKER else Crowd(url)
            async with crowd:
                await (day := Day(seed, way, crowd, generator, folder / "front" / STEAM / "Fox Hunt/fox")).play()
            return day, crowd.asked

        return *asyncio.run(play()), len(ollama.loads)


def _row(way, day, asked, loads):
    people = [each for each in asked if each.client in PEOPLE]
    waits = [(each.first_at or each.ended_at) - each.sent_at for each in people]
    shown = (
        f"{each.client} at {each.sent_at - asked[0].sent_at:.0f}: {wait:.1f}"
        for each, wait in zip(people, waits, strict=True)
    )
    print(way, *shown, *{each.error[:200] for each in asked if each.error}, sep=", ", file=sys.stderr, flush=True)
    count = sum(not each.is_whole for each in asked)
    failed = [f"{count} requests"] * bool(count)
    failed += ["the image"] * day.image_has_failed + ["the game"] * day.game_has_failed
    slowest, (seconds, games) = quantiles(waits, n=20, method="inclusive")[-1], day.background_seconds()
    return (
        way,
        ", ".join(failed) or "none",
        f"{median(waits):.1f} s",
        f"{slowest:.1f} s",
        f"{seconds:.0f} s",
        f"{games:.0f} s",
        loads,
    )


def run(folder, arguments):
    if not install.USES_LLAMA_SERVER:
        print("This part is for Ollama 0.30 and later. Set GPU_SCALER_OLLAMA=built.")
        return
    ways = [way for way in WAYS if way in (arguments.ways or WAYS)]
    others = ";".join(f"way-{number}" for number in range(WAYS.index(OURS)))

    def row(way):
        return _row(way, *_played(way, folder / f"way-{WAYS.index(way)}", arguments.seed, others))

    with ThreadPoolExecutor(len(ways)) as threads:
        rows = list(threads.map(row, ways))
    heads = (
        "",
        "Failed",
        "People's first word, median",
        "95th percentile",
        "Background work",
        "Of that, in the game",
        "Loads",
    )
    print_table(heads, rows)
