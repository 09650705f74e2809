"""Seeded traffic to scripted servers of unequal speed, under four ways of choosing among them."""

import asyncio
import itertools
import random
import time
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial
from statistics import median, quantiles

import httpx

from bench.tables import print_table
from rig.card import GIB
from rig.fleet import fleet_service, paced_servers
from rig.scripted import MODEL

# Everything runs at five times life. Each server's seconds for a load and for a token; a card holds one model.
_SPEEDS = ((1.6, 0.012), (1.0, 0.004), (2.4, 0.020), (1.2, 0.007))
_MESSAGE_TOKENS = 2
_MODELS = {MODEL: 6, "coder:latest": 3, "other:latest": 1}
_USERS, _CHATS_PER_USER, _MEAN_PAUSE_SECONDS = 8, 4, 4


def _traffic(seed):
    """For each user their chats, each a model and its messages as (the pause before, the reply's length)."""
    rng = random.Random(f"fleet {seed}")

    def chat():
        (model,) = rng.choices(list(_MODELS), list(_MODELS.values()))
        pauses = (rng.expovariate(1 / _MEAN_PAUSE_SECONDS) for _ in range(rng.randint(3, 10)))
        return model, [(pause, rng.randint(20, 90)) for pause in pauses]

    return [[chat() for _ in range(_CHATS_PER_USER)] for _ in range(_USERS)]


class _Balancer:
    def __init__(self, http, servers, name, seed):
        self._http, self._open, urls = http, Counter(), [server.url for server in servers]
        turns, rng = itertools.cycle(urls), random.Random(seed)
        self._pick = {
            "Random": lambda: rng.choice(urls),
            "Round robin": lambda: next(turns),
            "Least connections": lambda: min([next(turns) for _ in range(len(urls) + 1)], key=self._open.__getitem__),
        }[name]

    async def first_token_seconds(self, text, conversation, model, earlier):
        url, started, waited = self._pick(), time.perf_counter(), 0
        self._open[url] += 1
        body = {"model": model, "messages": [*earlier, {"role": "user", "content": text}]}
        async with self._http.stream("POST", f"{url}/api/chat", json=body) as response:
            async for _ in response.aiter_lines():
                waited = waited or time.perf_counter() - started
        self._open[url] -= 1
        return waited


async def _ours(service, *asked):
    answer = await service.ask(*asked)
    assert answer.whole, answer.error
    return answer.first_token_seconds


async def _user(number, chats, ask):
    waits = []
    for index, (model, messages) in enumerate(chats):
        earlier = [{"role": "system", "content": (conversation := f"chat {number} {index}")}]
        for pause, length in messages:
            await asyncio.sleep(pause)
            waits.append(await ask(text := f"count 1 {length}", conversation, model, earlier))
            earlier = [*earlier, {"role": "user", "content": text}, {"role": "assistant", "content": "word " * length}]
    return waits


async def _played(folder, name, seed, has_sensors=True):
    async with AsyncExitStack() as stack:
        servers = stack.enter_context(
            paced_servers(folder / f"{name} {has_sensors}", len(_SPEEDS), 8 * GIB, "llama-8b")
        )
        for server, (load_seconds, token_seconds) in zip(servers, _SPEEDS, strict=True):
            server.load_seconds, server.token_seconds = load_seconds, token_seconds
            server.message_seconds = _MESSAGE_TOKENS * token_seconds
            for model in list(_MODELS)[1:]:
                server.add(model.removesuffix(":latest"), "qwen3-8b")
        if name == "GPU Scaler":
            ask = partial(_ours, await stack.enter_async_context(fleet_service(servers, has_sensors)))
        else:
            http = await stack.enter_async_context(httpx.AsyncClient(timeout=120, trust_env=False))
            ask = _Balancer(http, servers, name, seed).first_token_seconds
        users = (_user(number, chats, ask) for number, chats in enumerate(_traffic(seed)))
        waits = list(itertools.chain(*await asyncio.gather(*users)))
        figures = median(waits), quantiles(waits, n=20)[-1]
        return (
            name if has_sensors else f"{name}, no sensors",
            len(waits),
            sum(len(each.loads) for each in servers),
            figures,
        )


async def _choosing_ratio(folder, rounds=40, messages=10):
    """The two fleets take short turns, each with its watcher running."""
    async with AsyncExitStack() as stack:
        servers = stack.enter_context(paced_servers(folder / "many", 55))
        services = [await stack.enter_async_context(fleet_service(some)) for some in (servers[:5], servers[5:])]
        times = [[], []]
        for turn in range(2 * rounds):
            waits = [await _ours(services[turn % 2], "count 1 1", f"chat {turn} {n // 5}") for n in range(messages)]
            times[turn % 2].append(median(waits))
        ratio = median(many / few for few, many in zip(*times, strict=True))
        return f"{median(times[0]) * 1e3:.1f} ms", f"{median(times[1]) * 1e3:.1f} ms", f"{ratio:.2f}"


async def _all_ways(folder, seed):
    """They mostly sleep, so they run side by side."""
    names = ("Random", "Round robin", "Least connections", "GPU Scaler")
    plays = [*(_played(folder, name, seed) for name in names), _played(folder, names[-1], seed, has_sensors=False)]
    return await asyncio.gather(*plays)


def run(folder, arguments):
    results = asyncio.run(_all_ways(folder, arguments.seed))
    by_chance = results[0][-1]
    rows = [
        (*counts, *(f"{ours:.2f} s ({ours / theirs:.2f})" for ours, theirs in zip(figures, by_chance, strict=True)))
        for *counts, figures in results
    ]
    print_table(("Choice", "Messages", "Loads", "First token: median", "95th percentile"), rows)
    print_table(("First token among 5 servers", "Among 50", "Ratio"), [asyncio.run(_choosing_ratio(folder))])
