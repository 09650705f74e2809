"""What `gpu-scaler serve` costs, beside no proxy and beside bastion-broker."""

import asyncio
import json
import time

import aiohttp
import psutil

from bench.overhead import compared, take_turns
from bench.tables import print_table
from rig.card import GIB, MIB, Card
from rig.crowd import Crowd, paced_ollama
from rig.ollama import DICTATION, SMOL, Ollama
from rig.peers import Bastion
from rig.scripted import LATER, MODEL, ScriptedOllama
from rig.serve import Serve

_CLIENTS, _TOKENS_PER_SECOND, _IDLE_SECONDS = 32, 50, 30
_BURST = 600
NAMES = ("gpu-scaler serve", "bastion-broker")


def _chat(model, text, **options):
    return {"model": model, "messages": [{"role": "user", "content": text}], "options": options}


def _milliseconds_for_one_token(server):
    started = time.perf_counter()
    lines = server.http.post("/api/chat", json=_chat(SMOL, "Hi", num_predict=1, temperature=0)).text.splitlines()
    assert json.loads(lines[-1])["eval_count"] == 1
    return 1000 * (time.perf_counter() - started)


async def _tokens_per_second(url):
    """Of all clients together, from the first token that any of them gets to the last. And the whole replies."""

    async def reply(session):
        async with session.post(f"{url}/api/chat", json=_chat(MODEL, "count 1 99")) as response:
            first, started = await response.content.readline(), time.perf_counter()
            lines = (first + await response.content.read()).splitlines()
        return len(lines) - 1, started, json.loads(lines[-1]).get("done")

    async with aiohttp.ClientSession() as session:
        tokens, starts, ends = zip(*await asyncio.gather(*(reply(session) for _ in range(_CLIENTS))), strict=True)
    return sum(tokens) / (time.perf_counter() - min(starts)), sum(map(bool, ends))


def _whole_replies_rate(server):
    rate, whole = asyncio.run(_tokens_per_second(server.url))
    assert whole == _CLIENTS
    return rate


def _in_turns(rounds, servers, measure, times):
    chosen = []
    return take_turns(rounds, servers, chosen.append, lambda: [measure(chosen[-1]) for _ in range(times)])


def _idle_percent(servers):
    def seconds():
        return [sum(psutil.Process(server.process.pid).cpu_times()[:4]) for server in servers]

    time.sleep(6)
    before = seconds()
    time.sleep(_IDLE_SECONDS)
    return [f"{100 * (now - then) / _IDLE_SECONDS:.2f}%" for now, then in zip(seconds(), before, strict=True)]


def _survives_a_squeeze(server, ollama):
    ollama.card.set(other=0)
    ollama.unload()
    with server.http.stream("POST", "/api/chat", json=_chat(SMOL, DICTATION, num_predict=40)) as response:
        for number, line in enumerate(response.iter_lines()):
            last = json.loads(line)
            if number == 4:
                ollama.card.fill()
    return "whole" if last.get("done") and "error" not in last else "lost"


def _ratio(these, those, unit):
    return "{1}: {2}".format(*compared("", unit, these, those))


async def _seconds_for_a_burst(url, tokens):
    async with Crowd(url) as crowd:
        started = time.monotonic()
        answers = await asyncio.gather(*(crowd.ask("tagger", "llama-1b", tokens) for _ in range(_BURST)))
    assert all(each.is_whole for each in answers)
    return time.monotonic() - started


def _bursts(folder):
    """Ollama alone is let hold them all."""
    with (
        paced_ollama(folder, ["llama-1b"], 1, OLLAMA_MAX_QUEUE=2 * _BURST) as ollama,
        Serve(folder / "serve", ollama.url, ollama.card) as serve,
    ):
        for tokens in (1, 3):

            def seconds(server, tokens=tokens):
                return asyncio.run(_seconds_for_a_burst(server.url, tokens))

            none, ours = _in_turns(4, (ollama, serve), seconds, 2)
            yield f"{_BURST} requests at once, each for {tokens} of its tokens", _ratio(ours, none, "s"), ""


def run(folder, arguments):
    card, rows = Card(folder / "card", 8 * GIB), []
    card.set(scratch=32 * MIB)
    with (
        Ollama(folder / "ollama", card=card, OLLAMA_KEEP_ALIVE="1h").with_smol() as ollama,
        Serve(folder / "serve", ollama.url, card) as serve,
        Bastion(folder / "bastion", ollama) as bastion,
    ):
        rows.append(("CPU with no model, of one core", *_idle_percent((serve, bastion))))
        none, *proxied = _in_turns(40, (ollama, serve, bastion), _milliseconds_for_one_token, 6)
        rows.append(("One token", *(_ratio(each, none, "ms") for each in proxied)))
        rows.append(("CPU with an idle model", *_idle_percent((serve, bastion))))
        rows.append(
            ("Memory", *(f"{psutil.Process(s.process.pid).memory_info().rss / 1e6:.0f} MB" for s in (serve, bastion)))
        )
        rows.append(("A squeezed reply", *(_survives_a_squeeze(each, ollama) for each in (serve, bastion))))
    card.reset(8 * GIB)
    with ScriptedOllama(card, version=LATER) as scripted, Serve(folder / "serve", scripted.url, card) as serve:
        scripted.token_seconds = 1 / _TOKENS_PER_SECOND
        none, ours = _in_turns(6, (scripted, serve), _whole_replies_rate, 2)
        # It answers one at a time, so one round takes long enough. It soon takes the scripted server for unhealthy.
        with Bastion(folder / "bastion", scripted) as bastion:
            theirs = "{:.1f} tokens/s, with {} whole replies".format(*asyncio.run(_tokens_per_second(bastion.url)))
        rows.append((f"{_CLIENTS} clients", _ratio(ours, none, "tokens/s"), theirs))
    rows += _bursts(folder / "burst")
    print_table(("Measure", *NAMES), rows)
