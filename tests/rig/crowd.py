"""Clients of one paced 12 GiB card, each known only by its user agent. Times are those of life."""

import asyncio
import json
import time
from contextlib import contextmanager
from dataclasses import dataclass

import aiohttp

from rig import hollow
from rig.card import GIB, MIB, Card
from rig.ollama import Ollama


@contextmanager
def paced_ollama(folder, models, pace, store=None, **settings):
    card, store = Card(folder / "card", 12 * GIB), store or folder / "models"
    card.set(runtime=300 * MIB, other=300 * MIB, scratch=32 * MIB, pace=pace)
    for name in models:
        hollow.install_talkative(name, store)
    # Repacking weights for the CPU is real work, which the faster clock would count several times over.
    with Ollama(
        folder / "ollama", hollow=True, models=store, card=card, LLAMA_ARG_REPACK="false", **settings
    ) as ollama:
        yield ollama


@dataclass
class Asked:
    client: str
    sent_at: float
    first_at: float | None = None
    ended_at: float | None = None
    text: str = ""
    tokens: int = 0
    error: str = ""

    @property
    def is_whole(self):
        return self.tokens > 0 and not self.error


class Crowd:
    def __init__(self, url, headers=None):
        self._url, self._headers, self.asked = url, headers or {}, []

    async def __aenter__(self):
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
        return self

    async def __aexit__(self, *_):
        await self._http.close()

    async def ask(self, client, model, tokens, prompt="Hi", stream=True, headers=None):
        self.asked.append(asked := Asked(client, time.monotonic()))
        body = {"model": f"{model}:latest", "messages": [{"role": "user", "content": prompt}], "stream": stream}
        headers = {"User-Agent": client} | self._headers | (headers or {})
        try:
            await self._read(asked, body, tokens, headers)
        except (aiohttp.ClientError, ValueError) as error:
            asked.error = repr(error)
        asked.ended_at = time.monotonic()
        return asked

    async def _read(self, asked, body, tokens, headers):
        body |= {"options": {"num_predict": tokens}}
        async with self._http.post(f"{self._url}/api/chat", json=body, headers=headers) as response:
            async for line in response.content:
                said = json.loads(line)
                asked.first_at = asked.first_at or time.monotonic()
                asked.text += said.get("message", {}).get("content", "")
                asked.tokens, asked.error = (
                    said.get("eval_count", 0),
                    str(said.get("error") or said.get("detail") or ""),
                )

    def start(self, *what, **more):
        return asyncio.ensure_future(self.ask(*what, **more))

    def ended(self, client, start=0, end=float("inf")):
        return sum(each.client == client and start < (each.ended_at or 0) <= end for each in self.asked)

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
