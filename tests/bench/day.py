"""A household's day on the real stack, under four ways of sharing the card.

Time runs ten times faster than life: the keep-alive is 30 s and the cool-down 12 s. A break unloads everything.
"""

import contextlib
import json
import re
import sys
import threading
import time
from collections import Counter

from bench.household import CHAT_MODEL, CODING_MODEL, EMBEDDER, TITLE_MODEL, day_for, least_loads
from bench.tables import print_table
from gpu_scaler.cli.making_room import Orders
from rig import hollow
from rig.card import GIB, MIB, Card
from rig.ollama import Ollama
from rig.page import Page
from rig.programs import ComfyUI, Game
from rig.webui import OpenWebUI

WAYS = ("No filter", "keep_alive=0", "Unload at 90%", "GPU Scaler")
KEEP_SECONDS, COOLDOWN_SECONDS, THRESHOLD = 30, 12, 0.9
GAME_BYTES, GAME_BYTES_PER_SECOND, IMAGE_BYTES = 8 * GIB, 512 * MIB, 7 * GIB
PARTIES = ("chat", "documents", "coding", "images", "games")


class Household:
    def __init__(self, webui, ollama, page, generator, weights, is_filtered):
        self.webui, self.ollama, self.page, self.generator = webui, ollama, page, generator
        self.weights, self.orders = weights, Orders(webui.url, webui.token) if is_filtered else None
        self.jobs, self.failed, self.tokens, self.waited_seconds = Counter(), Counter(), Counter(), 0
        self._chat = self._document = None
        self._game = Game(ollama.card)

    def _is_whole(self, model):
        """By Ollama's log, since the model may be gone by now."""
        launches = re.split(r'msg="starting (?:llama-server|runner)"', self.ollama.log)
        latest = next(launch for launch in reversed(launches) if self.weights[model].name in launch.partition("\n")[0])
        layers, total = [("0", ""), *re.findall(r"offloaded (\d+)/(\d+) layers", latest)][-1]
        return layers == total

    def _reply(self, chat, **extra):
        reply = chat.ask("Where is the key?", **extra)
        if reply.whole:
            self.tokens[self._is_whole(CHAT_MODEL)] += reply.usage["eval_count"]
        return reply

    def new_chat(self):
        self._chat = self.page.chat(f"{CHAT_MODEL}:latest", **hollow.SHORT_REPLY)
        return "chat", self._reply(self._chat, tasks=["title_generation"]).whole

    def message(self):
        return "chat", self._reply(self._chat).whole

    def upload(self):
        files = {"file": ("notes.txt", f"The key is under the blue pot. {time.time()}".encode(), "text/plain")}
        stored = self.webui.http.post("/api/v1/files/?process_in_background=false", files=files).json()
        self._document = {"type": "file", "id": stored["id"], "name": "notes.txt"}
        return "documents", self.webui.call(f"/api/v1/files/{stored['id']}")["data"]["status"] == "completed"

    def question(self):
        reply = self._reply(self._chat, files=[self._document])
        return "documents", reply.whole and "blue pot" in json.dumps(reply.saved.get("sources"))

    def code(self):
        asked = {"model": f"{CODING_MODEL}:latest", "messages": [{"role": "user", "content": "Mend this."}]}
        response = self.webui.http.post("/ollama/v1/chat/completions", json=asked | hollow.SHORT_REPLY)
        if response.is_success:
            self.tokens[self._is_whole(CODING_MODEL)] += response.json()["usage"]["completion_tokens"]
        return "coding", response.is_success

    def image(self):
        return "images", self.webui.draws()

    def game(self):
        self._game.grow_to(GAME_BYTES, GAME_BYTES_PER_SECOND)
        return "games", self._game.held == GAME_BYTES and not self._game.refusals

    def launched_game(self):
        """It takes its memory all at once. With the filter, its launcher sends what `gpu-scaler run` does."""
        if self.orders:
            self.orders.send("release --vram 9GB")
        return "games", self._game.hold(GAME_BYTES)

    def end_of_game(self):
        self._game.hold(0)
        self._game.refusals = 0
        if self.orders:
            self.orders.send("resume")

    def take_a_break(self):
        self.generator.memory.hold(0)
        self.ollama.unload()

    def play(self, step):
        time.sleep(step.pause_seconds)
        loads, started = len(self.ollama.loads), time.monotonic()
        if done := (self.take_a_break if step.what == "break" else getattr(self, step.what.replace(" ", "_")))():
            party, has_worked = done
            self.jobs[party] += 1
            self.failed[party] += not has_worked
            self.waited_seconds += (
                time.monotonic() - started if len(self.ollama.loads) > loads and party != "games" else 0
            )


@contextlib.contextmanager
def _unloading_at_a_threshold(ollama):
    """Ollama lets a model finish its requests before it unloads it."""

    def watch():
        while not stop.wait(0.25):
            for name in ollama.resident() if ollama.card.used > THRESHOLD * ollama.card.get("total") else ():
                ollama.http.post("/api/generate", json={"model": name, "keep_alive": 0})

    stop, thread = threading.Event(), threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _set_up(webui, ollama, generator, way):
    webui.prepare(ollama.url, cooldown_seconds=COOLDOWN_SECONDS)
    if way != "GPU Scaler":
        webui.toggle()
    webui.use_generator(generator)
    embedding = {"RAG_EMBEDDING_ENGINE": "ollama", "RAG_EMBEDDING_MODEL": EMBEDDER}
    webui.call("/api/v1/retrieval/embedding/update", embedding | {"ollama_config": {"url": ollama.url, "key": ""}})


def _row(way, folder, webui, card, weights, day):
    card.set(total=12 * GIB, runtime=300 * MIB, other=300 * MIB, scratch=32 * MIB)
    keep_alive = 0 if way == "keep_alive=0" else f"{KEEP_SECONDS}s"
    with (
        Ollama(
            folder / str(WAYS.index(way)),
            hollow=True,
            models=folder / "models",
            card=card,
            OLLAMA_KEEP_ALIVE=keep_alive,
        ) as ollama,
        ComfyUI(card, IMAGE_BYTES) as generator,
        _unloading_at_a_threshold(ollama) if way == "Unload at 90%" else contextlib.nullcontext(),
    ):
        _set_up(webui, ollama, generator, way)
        with Page(webui) as page:
            household = Household(webui, ollama, page, generator, weights, way == "GPU Scaler")
            for step in day:
                household.play(step)
    failed = ", ".join(f"{party} {household.failed[party]}" for party in PARTIES if household.failed[party])
    jobs = f"{household.failed.total()} of {household.jobs.total()}" + (f" ({failed})" if failed else "")
    whole = household.tokens[True] / household.tokens.total()
    row = way, jobs, len(ollama.loads), f"{household.waited_seconds:.0f} s", f"{whole:.0%}"
    print(*row, sep="; ", file=sys.stderr, flush=True)
    return row


def run(folder, arguments):
    day, card = day_for(arguments.seed), Card(folder / "card")
    weights = {
        name: hollow.install(name, folder / "models") for name in (CHAT_MODEL, CODING_MODEL, TITLE_MODEL, EMBEDDER)
    }
    with OpenWebUI(folder / "webui", "http://127.0.0.1:1", card) as webui:
        tasks = {"TASK_MODEL": (name := f"{TITLE_MODEL}:latest"), "ENABLE_RETRIEVAL_QUERY_GENERATION": False}
        webui.call("/api/v1/tasks/config/update", webui.call("/api/v1/tasks/config") | tasks)
        webui.call("/api/v1/models/create", {"id": name, "name": name, "meta": {}, "params": hollow.SHORT_REPLY})
        rows = [_row(way, folder, webui, card, weights, day) for way in arguments.ways or WAYS]
    print_table(("", "Failed jobs", "Loads", "Waiting for loads", "Tokens made wholly on the GPU"), rows)
    print(f"\nThe day allows no fewer than {least_loads(day)} loads.")
