"""Whether Open WebUI's memory grows with the filter, beside a second one with no filter that gets the same requests."""

import asyncio
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from bench.tables import print_table
from rig.card import GIB, MIB, Card
from rig.scripted import MODEL, ScriptedOllama
from rig.webui import OpenWebUI

_READINGS, _AT_ONCE, _CHAT_SHARE = 5, 4, 10


def _resident_mib(webui):
    return int(Path(f"/proc/{webui.process.pid}/statm").read_text().split()[1]) * 4096 / MIB


async def _send(webui, numbers):
    """Every tenth is a new conversation by way of `inlet`. The others take the quicker route under /ollama."""

    async def client(session, share):
        for number in share:
            body = {"model": MODEL, "messages": [{"role": "user", "content": "count 1 3"}], "stream": True}
            is_chat = number % _CHAT_SHARE == 0
            path, extra = (
                ("/api/chat/completions", {"chat_id": f"local:{number}"}) if is_chat else ("/ollama/api/chat", {})
            )
            async with session.post(path, json=body | extra) as response:
                assert b"eval_count" in await response.read()

    async with aiohttp.ClientSession(webui.url, headers={"Authorization": f"Bearer {webui.token}"}) as session:
        await asyncio.gather(*(client(session, numbers[n::_AT_ONCE]) for n in range(_AT_ONCE)))


async def _send_to_all(webuis, numbers):
    await asyncio.gather(*(_send(webui, numbers) for webui in webuis))


def run(folder, arguments):
    with ExitStack() as stack:
        webuis, servers, rows = [], [], []
        for name in ("plain", "filtered"):
            card = Card(folder / name / "card", 4 * GIB)
            servers.append(ollama := stack.enter_context(ScriptedOllama(card)))
            webuis.append(stack.enter_context(OpenWebUI(folder / name, ollama.url, card)))
            webuis[-1].prepare(ollama.url) if name == "filtered" else webuis[-1].connect(ollama.url)
        for start in range(0, arguments.requests, batch := arguments.requests // _READINGS):
            asyncio.run(_send_to_all(webuis, range(start, start + batch)))
            plain, filtered = map(_resident_mib, webuis)
            rows.append((start + batch, f"{plain:.1f} MiB", f"{filtered:.1f} MiB", f"{filtered / plain:.3f}"))
            for server in servers:
                server.chats.clear()
    print_table(("Requests", "No filter", "GPU Scaler", "Ratio"), rows)
