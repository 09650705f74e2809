"""Two workers on SQLite, and two replicas on Redis, act as one."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle

import httpx
import pytest

from rig.card import MIB
from rig.marks import slow
from rig.ollama import SMOL
from rig.process import wait_for
from rig.redis import Redis
from rig.webui import OpenWebUI, leases_in

OPTIONS = {"num_ctx": 8192, "num_predict": 2}


class Cluster:
    def __init__(self, webuis, redis):
        self.webuis, self.redis, self._next = webuis, redis, cycle(webuis)

    def ask(self, number, tokens=2, on_first_line=None):
        """In turn a streamed chat, a whole one, and one that runs no hooks, each on a new connection."""
        webui = next(self._next)
        path, stream = [("/api/chat/completions", True), ("/api/chat/completions", False), ("/ollama/api/chat", True)][
            number % 3
        ]
        body = {"model": SMOL, "messages": [{"role": "user", "content": f"Tell me story {number}."}], "stream": stream}
        body["options"] = OPTIONS | {"num_predict": tokens, "temperature": 0}
        request = {"json": body, "headers": webui.http.headers, "timeout": 120, "trust_env": False}
        with httpx.stream("POST", webui.url + path, **request) as response:
            lines = response.iter_lines()
            text = next(lines)
            if on_first_line:
                on_first_line()
            return bool(re.search(rf'"eval_count": ?{tokens}\b', text + "".join(lines)))

    def leases(self):
        return leases_in((self.redis or self.webuis[0]).stored())

    def steps(self):
        return [line for webui in self.webuis for line in webui.said("INFO")]


@pytest.fixture(scope="module", params=["SQLite", slow("Redis")])
def running(request, ollama_server, webui_server, tmp_path_factory):
    data = webui_server.copy_data(tmp_path_factory.mktemp("data"))

    def webui(**settings):
        return stack.enter_context(
            OpenWebUI(tmp_path_factory.mktemp("worker"), ollama_server.url, ollama_server.card, data=data, **settings)
        )

    with ExitStack() as stack:
        if request.param == "Redis":
            redis = stack.enter_context(Redis(tmp_path_factory.mktemp("redis")))
            with ThreadPoolExecutor() as pool:
                replicas = list(pool.map(lambda _: webui(REDIS_URL=redis.address), range(2)))
            yield Cluster(replicas, redis)
        else:
            yield Cluster([webui(workers=2)], None)


@pytest.fixture
def cluster(running, ollama):
    if running.redis:
        running.redis.forget()
    for webui in running.webuis:
        webui.prepare(ollama.url)
    # Each worker loads the function when it first lists the models, as it does when anybody opens the page.
    with ThreadPoolExecutor(8) as pool:
        for webui in running.webuis:
            listing = {"headers": webui.http.headers, "trust_env": False, "timeout": 60}
            list(pool.map(lambda url, listing=listing: httpx.get(url, **listing), [f"{webui.url}/api/models"] * 24))
    assert running.ask(0)
    wait_for(lambda: not running.leases())
    ollama.mark()
    return running


def test_steady_pressure_causes_one_reload(cluster, ollama):
    ollama.card.set(scratch=32 * MIB)
    ollama.card.fill()
    with ThreadPoolExecutor(5) as pool:
        assert all(pool.map(cluster.ask, range(50)))
    assert (len(ollama.loads), ollama.crashes, len(cluster.steps())) == (1, 0, 1)
    assert bool(cluster.webuis[0].stored()) != bool(cluster.redis)


def test_ten_failures_at_once_are_one_step(cluster, ollama):
    (runner,) = ollama.card.holders()
    os.kill(runner, signal.SIGSTOP)
    with ThreadPoolExecutor(10) as pool:
        replies = pool.map(cluster.ask, range(10))
        # A worker sends one for the slot and a spare, and the others stand in its queue.
        wait_for(lambda: cluster.leases() >= 2)
        time.sleep(1)
        ollama.card.set(scratch=32 * MIB)
        ollama.card.fill()
        os.kill(runner, signal.SIGCONT)
        assert all(replies)
    assert len(cluster.steps()) == 1
    (count,) = (count for count in ollama.loads if count >= 0)
    # Before 0.30, Ollama's own reserve leaves no room for a layer.
    assert count == ollama.loads[-1] and count < (31 if ollama.runs_llama_server else 1)


@pytest.mark.slow
def test_losing_a_worker_or_redis_loses_no_reply(cluster, ollama):
    ollama.card.set(scratch=32 * MIB)
    if cluster.redis:
        assert cluster.ask(2, 30, on_first_line=lambda: (cluster.redis.stop(), ollama.card.fill()))
        assert ollama.crashes == 1
        assert any("the state in Redis is unusable" in line for webui in cluster.webuis for line in webui.said())
        cluster.redis.start()
    else:
        worker = int(re.findall(r"Started server process \[(\d+)\]", cluster.webuis[0].log)[-1])
        os.kill(worker, signal.SIGKILL)
        ollama.card.fill()
    assert all(map(cluster.ask, range(3)))
    if cluster.redis:
        # A worker tries its store again after a rest, and Redis has come back empty.
        wait_for(lambda: cluster.ask(0) and cluster.redis.stored(), 60, "the state to be shared again")
    wait_for(lambda: not cluster.leases())
