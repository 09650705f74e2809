"""What the status costs Open WebUI when ten servers have a full week of history each, beside what a chat costs."""

import json
import sqlite3
import statistics
import threading
import time
from contextlib import ExitStack, closing
from functools import partial

import httpx
import psutil

from bench.tables import print_table
from gpu_scaler.core.settings.names import server_key
from rig.card import GIB, Card
from rig.page import Page
from rig.scripted import MODEL, ScriptedOllama
from rig.webui import OpenWebUI
from rig.weeks import full_weeks

SERVERS, ROUNDS = 10, 5


def _cost_of(webui, ask):
    """Meanwhile a route that only the event loop answers is asked again and again, and the memory is read."""
    process, has_ended, waits = psutil.Process(webui.process.pid), threading.Event(), []
    sizes = [process.memory_info().rss]

    def watch():
        with httpx.Client(base_url=webui.url, trust_env=False, timeout=60) as http:
            while not has_ended.wait(0.005):
                asked_at = time.monotonic()
                http.get("/health")
                waits.append(time.monotonic() - asked_at)
                sizes.append(process.memory_info().rss)

    (watching := threading.Thread(target=watch)).start()
    started = time.monotonic()
    reply = ask()
    seconds = time.monotonic() - started
    has_ended.set()
    watching.join()
    assert not reply or (reply.text and not reply.error and "could not be read" not in reply.text)
    kilobytes = len(json.dumps(reply.saved)) / 1e3 if reply else 0
    return 1000 * max(waits), seconds, (max(sizes) - sizes[0]) / 1e6, kilobytes


def run(folder, _):
    with ExitStack() as stack:
        urls = [stack.enter_context(ScriptedOllama(Card(folder / str(n), 8 * GIB))).url for n in range(SERVERS)]
        webui = stack.enter_context(OpenWebUI(folder / "webui", urls[0]))
        webui.prepare(*urls)
        page = stack.enter_context(Page(webui))
        page.chat(MODEL).ask()
        with closing(sqlite3.connect(webui.state_file)) as database, database:
            rows = ((*row, time.time()) for row in full_weeks(list(map(server_key, urls)), time.time()))
            database.executemany("INSERT OR REPLACE INTO documents VALUES (?, ?, ?)", rows)
        words = {"A chat": "count 1 300", "The status": "gpu-scaler status", "With --since 7d": "gpu-scaler status 7d"}
        costs = {name: [] for name in (*words, "Chats, for as long as that", "Nothing, for as long")}

        def chats(seconds):
            until = time.monotonic() + seconds
            while (reply := page.chat(MODEL).ask(words["A chat"])) and time.monotonic() < until:
                pass
            return reply

        for _ in range(ROUNDS):
            for name, text in words.items():
                costs[name].append(_cost_of(webui, lambda text=text: page.chat(MODEL).ask(text)))
            status_seconds = costs["The status"][-1][1]
            costs["Chats, for as long as that"].append(_cost_of(webui, partial(chats, status_seconds)))
            costs["Nothing, for as long"].append(_cost_of(webui, partial(time.sleep, status_seconds)))
    rows = []
    for name, rounds in costs.items():
        waits, seconds, megabytes, kilobytes = zip(*rounds, strict=True)
        longest = f"{statistics.median(waits):.0f} ms ({min(waits):.0f} to {max(waits):.0f})"
        rows.append(
            (
                name,
                longest,
                f"{statistics.median(seconds):.1f} s",
                f"{max(megabytes):.0f} MB",
                f"{max(kilobytes):.0f} kB",
            )
        )
    print_table(("", "Longest wait for the event loop", "Takes", "More memory, at most", "In the chat"), rows)
