"""The soak: seeded load and seeded trouble on the real stack, with every reply checked."""

import contextlib
import itertools
import json
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from gpu_scaler.cli.making_room import Orders
from gpu_scaler.cli.webui import FUNCTION_FILE
from gpu_scaler.core.state.holds import LEASE_SECONDS, OF_A_REQUEST
from gpu_scaler.core.steps.preempt import LEAD_SECONDS
from rig.card import GIB, MIB, Card
from rig.ollama import SMOL, Ollama
from rig.page import Page
from rig.process import wait_for
from rig.programs import ComfyUI, Game
from rig.scripted import MODEL, Exporter, ScriptedOllama, counted
from rig.webui import OpenWebUI
from soak.clients import WAYS, ask
from soak.tap import Tap

MAX_DEPTH, MAX_REAL_DEPTH, ROUND_SECONDS, RETRIES, YIELDS = 25, 3, 30, 3, 4
# name -> (a line of the function, what it is changed to)
PLANTS = {
    "repeat": ("self._held, self._held_calls, self._earlier_calls,", "_, self._held_calls, self._earlier_calls,"),
    "leak": ("ledger.holds.pop(owner, None)):", "ledger.holds.get(owner)):"),
}
# Open WebUI's own database refuses a write after 5 s of waiting, which 25 chats on a busy machine can reach.
PATIENT = {"DATABASE_SQLITE_PRAGMA_BUSY_TIMEOUT": 120_000}
# Stop can cancel a query of Open WebUI's, after which writes on that connection fail at once, in SQLAlchemy's words.
HOST_LOCKED = "(sqlite3.OperationalError) database is locked"
PROBE = """
import asyncio
class Pipe:
    async def pipe(self, body):
        return str(len(asyncio.all_tasks()))
"""
PREFIXES = ["", "You are a careful assistant. " * 4, "Answer in plain words. " * 25]


class Soak:
    ways = WAYS

    def __init__(self, folder, seed, stack, plant=None):
        self.rng, self.trouble_rng = random.Random(seed), random.Random(f"trouble {seed}")
        self.real = stack.enter_context(Ollama(folder / "ollama", card=Card(folder / "card", 8 * GIB)).with_smol())
        self.card = Card(folder / "scripted-card", 4 * GIB)
        self.scripted = stack.enter_context(ScriptedOllama(self.card, version=self.real.version))
        self.tap = stack.enter_context(Tap(self.real.url))
        self.webui = stack.enter_context(OpenWebUI(folder / "webui", self.tap.url, self.real.card, **PATIENT))
        self.real.card.set(runtime=300 * MIB, scratch=32 * MIB)
        self.card.set(scratch=32 * MIB)
        self.scripted.token_seconds = 0.01
        self.scripted.add("embedder", "nomic-embed")
        self.connect(folder, stack, cooldown_seconds=5, max_retries=RETRIES)
        if plant:
            source = FUNCTION_FILE.read_text()
            assert PLANTS[plant][0] in source
            self.webui.admin.install(source.replace(*PLANTS[plant]))
        self.webui.add_function("probe", PROBE)
        self.webui.toggle(function_id="probe")
        self.webui.models()
        self.generator = stack.enter_context(ComfyUI(self.card, 2560 * MIB))
        self.webui.use_generator(self.generator)
        self.page = Page(self.webui)
        stack.callback(lambda: self.page.__exit__())
        self.counts, self.problems, self.running = Counter(), [], {}
        self.numbers, self.outages, self.memory_mib = itertools.count(1), [], [[]]
        self._baseline, self._restarted_at = None, 0

    def connect(self, folder, stack, **valves):
        sources = f"{self.scripted.url} = {stack.enter_context(Exporter(self.card)).url}"
        valves |= {"gpu_sources": sources, "image_server": self.scripted.url}
        self.webui.prepare(self.tap.url, self.scripted.url, **valves)

    def ask(self, way, real, *request):
        return ask(way, self.webui, self.page, *request)

    def stored(self):
        return self.webui.stored().items()

    def is_excused(self, way, real, start, text):
        """A request that meets a stopped server never had a reply to lose."""
        return self._overlaps("Open WebUI", start) or (real and not text and self._overlaps("Ollama", start))

    def restart_in(self, number):
        """The name and the server that this round restarts, if any."""
        if number % 16 == 3:
            return "Open WebUI", self.webui
        return ("Ollama", self.real) if number % 4 == 1 else None

    def summary(self):
        return f"Open WebUI's memory at rest, in MiB, between restarts: {' '.join(map(str, self.memory_mib))}"

    def _overlaps(self, what, start):
        return any(name == what and end >= start for name, end in self.outages)

    def request(self, number, real, way, messages, conversation, length, stop):
        model, start = SMOL if real else MODEL, time.time()
        options = {"num_ctx": 8192} | ({"num_predict": 10} if real else {})
        text, whole, error = self.ask(way, real, model, messages, options, conversation, stop)
        expected = self.tap.expected(number) if real else counted(number * 100, number * 100 + length)
        attempts = len(self.tap.attempts.pop(number, ())) if real else self.scripted.attempts.pop(number * 100, 0)
        cut = stop or self.is_excused(way, real, start, text)
        if whole and expected is not None and text.strip() == expected.strip():
            self.counts["whole (real)" if real else "whole (scripted)"] += 1
            self.counts["after a retry"] += attempts > 1
        elif cut and not whole and (real or expected.startswith(text)):
            self.counts["stopped" if stop else "cut by a restart"] += 1
        elif HOST_LOCKED in error and not attempts:
            self.counts["refused by Open WebUI's database"] += 1
        else:
            self.problems.append(f"request {number} ({way}, {model}) got {text!r} {error!r} for {expected!r}")
        if attempts > 2 * RETRIES + 2 + YIELDS:
            self.problems.append(f"request {number} was sent {attempts} times")

    def embed(self, path):
        start = time.time()
        try:
            answer = self.webui.http.post(path, json={"model": "embedder:latest", "input": "Hi"}).text
        except httpx.HTTPError as error:
            answer = repr(error)
        if "embedding" in answer:
            self.counts["embeddings"] += 1
        elif not (self.is_excused("API", False, start, "") or HOST_LOCKED in answer):
            self.problems.append(f"an embedding on {path} got {answer!r}")

    def launch(self, pool):
        rng, number = self.rng, next(self.numbers)
        if rng.random() < 0.05:
            self.running[pool.submit(self.embed, rng.choice(["/ollama/api/embed", "/ollama/v1/embeddings"]))] = False
            return
        real = rng.random() < 0.1 and sum(self.running.values()) < MAX_REAL_DEPTH
        length, prefix = rng.randint(1, 40), rng.choice(PREFIXES[:2] if real else PREFIXES)
        question = f"Tell me story {number}." if real else f"count {number * 100} {number * 100 + length}"
        padding = "" if real else "padding " * int(rng.expovariate(1 / 300))
        messages = [{"role": "system", "content": prefix}] * bool(prefix) + [
            {"role": "user", "content": padding + question}
        ]
        work = number, real, rng.choice(self.ways), messages, rng.randrange(200), length, rng.random() < 0.05
        self.running[pool.submit(self.request, *work)] = real

    def reap(self):
        for future in [future for future in self.running if future.done()]:
            del self.running[future]
            future.result()

    def squeeze(self):
        for card, whole_model in ((self.card, 1300 * MIB), (self.real.card, 850 * MIB)):
            share = self.trouble_rng.choice([0, 0, 0.5, 1, 1])
            card.set(other=share * (card.get("total") - whole_model * self.trouble_rng.uniform(0.3, 1.1)))

    def release(self):
        """The replies that are running yield, and go on on the CPU."""
        orders = Orders(self.webui.url, self.webui.token)
        for words in ("release --on all", "resume --on all"):
            orders.ask(words)

    def kill_runner(self):
        self.scripted.crash()
        for pid in self.real.card.holders():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def restart(self, name, server):
        self.outages.append(outage := [name, float("inf")])
        if server is self.webui:
            # Its watcher leads, and gets no chance to hand over.
            server.process.kill()
        server.restart()
        if server is self.webui:
            self.page.__exit__()
            self.page, self._baseline, self._restarted_at = Page(self.webui), None, time.time()
            self.memory_mib.append([])
        outage[1] = time.time()

    def trouble(self, calm, last):
        """Runs beside the load until `calm` is set. `last` is this round's one restart, if it has one."""
        calm.wait(3)
        self.release()
        while not calm.wait(self.trouble_rng.uniform(2, 6)):
            troubles = {"runner killed": self.kill_runner, "squeeze": self.squeeze, "release": self.release}
            (name,) = self.trouble_rng.choices(list(troubles), (2, 6, 2))
            troubles[name]()
            self.counts[name] += 1
            if last and self.trouble_rng.random() < 0.5:
                self.restart(*last)
                self.counts[f"{last[0]} restarted"] += 1
                last = None

    def ledgers(self):
        documents = self.stored()
        if any(len(text) > 100_000 for _, text in documents):
            self.problems.append("a stored document has grown past 100 kB")
        return [json.loads(text) for key, text in documents if key.startswith("ledger")]

    def _yields_in_the_history(self):
        hours = (json.loads(text) for key, text in self.stored() if key.startswith("history"))
        return sum(entry["times"] for hour in hours for entry in hour["entries"] if "making way" in entry["text"])

    def _count_in_force(self):
        servers = (server for ledger in self.ledgers() for server in ledger["servers"].values())
        (placement,) = (m["placement"] for each in servers for m in each["models"].values() if m["digest"] == "0" * 64)
        return placement["num_gpu"]

    def check_at_rest(self, pool):
        def leases():
            holds = (hold for ledger in self.ledgers() for hold in ledger["holds"].values())
            return [h for h in holds if h["kind"] in OF_A_REQUEST and h["until"] > self._restarted_at + LEASE_SECONDS]

        try:
            wait_for(lambda: not (leases() or self.scripted.open_streams or self.tap.open_streams), 15)
        except TimeoutError:
            self.problems.append(f"at rest, {len(leases())} leases and {self.scripted.open_streams} streams are open")
        self.scripted.chats.clear()
        self.counts["yields"] = max(self.counts["yields"], self._yields_in_the_history())
        numbers = [next(self.numbers) for _ in range(4)]
        questions = [[{"role": "user", "content": f"count {n * 100} {n * 100 + 20}"}] for n in numbers]
        list(pool.map(lambda n, asked: self.request(n, False, "API", asked, n % 200, 20, False), numbers, questions))
        sent = self.scripted.chats[-1]["options"].get("num_gpu")
        try:
            # The file of a serve is some seconds behind.
            wait_for(lambda: self._count_in_force() == sent, 10)
        except TimeoutError:
            self.problems.append("a request was sent under another placement than the one in force")

        asked = {"model": "probe", "messages": questions[0], "stream": False}
        tasks = int(self.webui.call("/api/chat/completions", asked)["choices"][0]["message"]["content"])
        process = Path(f"/proc/{self.webui.process.pid}")
        # Sockets only: Open WebUI's database pool opens three files for each of its connections as the load rises.
        files = sum(file.is_socket() for file in (process / "fd").iterdir())
        self._baseline = self._baseline or (tasks, files)
        if tasks > self._baseline[0] + 10 or files > self._baseline[1] + 2 * MAX_DEPTH + 10:
            self.problems.append(f"(tasks, sockets) went from {self._baseline} to {(tasks, files)}")
        self.memory_mib[-1].append(int((process / "statm").read_text().split()[1]) * 4096 // MIB)

    def _chat(self):
        number = next(self.numbers)
        asked = [{"role": "user", "content": f"count {number * 100} {number * 100 + 40}"}]
        self.request(number, False, "API", asked, number % 200, 40, False)

    def image(self, pool):
        self._chat()
        chats = [pool.submit(self._chat) for _ in range(3)]
        if not self.webui.draws():
            self.problems.append("an image was lost")
        for chat in chats:
            chat.result()
        self._chat()
        if self.generator.memory.held and self.scripted.runners[MODEL].loaded.layers < 17:
            self.problems.append("a chat gave up layers for an idle generator")
        self.generator.memory.hold(0)
        self.counts["images"] += 1

    def game(self, pool):
        """After a restart, the watcher that watches it has taken over from one that died."""
        # The replies that the dead worker was serving count as running until their leases end.
        time.sleep(max(0, self._restarted_at + max(LEAD_SECONDS, LEASE_SECONDS) + 4 - time.time()))
        self.scripted.crash()
        self._chat()
        game = Game(self.card)
        growing = pool.submit(game.grow_to, 3800 * MIB, 384 * MIB)
        time.sleep(self.trouble_rng.uniform(4, 9))
        self._chat()
        growing.result()
        game.hold(0)
        if game.refusals:
            last_words = "\n".join(self.webui.said()[-8:])
            self.problems.append(f"a game was refused memory {game.refusals} times, after:\n{last_words}")
        self.counts[
            "games after the leader's death" if len(self.memory_mib[-1]) == 1 and self._restarted_at else "games"
        ] += 1

    def share_the_card(self, pool):
        """Between rounds, since a squeeze leaves no room for anybody."""
        self.card.set(other=0)
        self.image(pool)
        self.game(pool)

    def run(self, seconds, show):
        deadline, depth = time.monotonic() + seconds, 10
        with ThreadPoolExecutor(MAX_DEPTH + 1) as pool:
            for number in itertools.count(1):
                if time.monotonic() > deadline or self.problems:
                    return
                calm, ends = threading.Event(), min(deadline, time.monotonic() + ROUND_SECONDS)
                trouble = pool.submit(self.trouble, calm, self.restart_in(number))
                try:
                    while time.monotonic() < ends and not self.problems:
                        depth = max(0, min(MAX_DEPTH, depth + self.rng.choice([-2, -1, 1, 2])))
                        self.reap()
                        while len(self.running) < depth and not self._overlaps("Open WebUI", time.time()):
                            self.launch(pool)
                        show(self)
                        time.sleep(0.2)
                finally:
                    calm.set()
                trouble.result()
                wait_for(lambda: self.reap() or show(self) or not self.running, 300, "the queue to drain")
                self.check_at_rest(pool)
                self.share_the_card(pool)
