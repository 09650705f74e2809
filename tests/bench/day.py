"""A household's day on the real stack and the paced card, under several ways of sharing it."""

import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles

from bench import household
from bench.household import CHAT_MODEL, CODING_MODEL, EMBEDDER, TITLE_MODEL
from bench.tables import print_table
from gpu_scaler.cli.making_room import Orders
from rig import hollow, install
from rig.card import GIB, MIB, Card, SpillMeter
from rig.ollama import Ollama
from rig.page import Page
from rig.process import wait_for
from rig.programs import ComfyUI, Game
from rig.webui import OpenWebUI

WAYS = NO_FILTER, NO_KEEP_ALIVE, OURS, HINDSIGHT, NO_SENSOR = (
    "No filter",
    "keep_alive=0",
    "GPU Scaler",
    "Hindsight",
    "GPU Scaler with no sensor",
)
_FILTERED = OURS, NO_SENSOR
_USUAL_WAYS, _WAYS_ON_WINDOWS = WAYS[:-1], (NO_FILTER, NO_SENSOR, OURS)
# The clock runs this many times faster than life. Programs take their memory by the real one.
PACE = 5
KEEP_SECONDS, COOLDOWN_SECONDS = 300, 120
GAME_BYTES, GAME_BYTES_PER_SECOND, IMAGE_BYTES, STREAM_BYTES = 8 * GIB, 512 * MIB, 7 * GIB, 300 * MIB


class Household:
    def __init__(self, webui, ollama, page, generator, orders):
        self.webui, self.ollama, self.page, self.generator, self.orders = webui, ollama, page, generator, orders
        self.jobs, self.failed, self.waits, self.threads = Counter(), Counter(), [], ThreadPoolExecutor(2)
        self._game, self._code = Game(ollama.card), []
        self.chat = self._document = None

    def _count(self, party, has_worked, since=None):
        self.jobs[party] += 1
        self.failed[party] += not has_worked
        if since:
            self.waits.append((party, PACE * (time.monotonic() - since)))

    def prepare_for(self, need):
        """Just before a job that needs this model, or that is an image or a game."""

    def _reply(self, party, step, is_right=lambda _: True, **extra):
        started = time.monotonic()
        self.prepare_for(CHAT_MODEL)
        self.chat.params["max_tokens"] = step.reply_tokens
        reply = self.chat.send(hollow.text_of(step.prompt_tokens, step.pause_seconds), **extra)
        wait_for(lambda: reply.ended, 600, "the reply")
        self._count(party, reply.whole and reply.usage["eval_count"] >= step.reply_tokens and is_right(reply), started)
        reply.wait()

    def new_chat(self, step):
        self.chat = self.page.chat(f"{CHAT_MODEL}:latest")
        self._reply("chat", step, tasks=["title_generation"])

    def message(self, step):
        self._reply("chat", step)

    def upload(self, _):
        files = {"file": ("notes.txt", f"The key is under the blue pot. {time.time()}".encode(), "text/plain")}
        started = time.monotonic()
        stored = self.webui.http.post("/api/v1/files/?process_in_background=false", files=files).json()
        self._document = {"type": "file", "id": stored["id"], "name": "notes.txt"}
        status = self.webui.call(f"/api/v1/files/{stored['id']}")["data"]["status"]
        self._count("documents", status == "completed", started)

    def question(self, step):
        def cites_it(reply):
            return "blue pot" in json.dumps(reply.wait().saved.get("sources"))

        self._reply("documents", step, cites_it, files=[self._document])

    def _ask_for_code(self, step, path, settings):
        self._code.append({"role": "user", "content": hollow.text_of(step.prompt_tokens, step.pause_seconds)})
        started, tokens = time.monotonic(), sum(len(message["content"]) for message in self._code)
        self.prepare_for(CODING_MODEL)
        asked = {"model": f"{CODING_MODEL}:latest", "messages": self._code, "stream": True} | settings(tokens)
        response = self.webui.http.post(path, json=asked)
        self._count("coding", response.is_success and '"length"' in response.text, started)
        self._code.append({"role": "assistant", "content": hollow.text_of(step.reply_tokens, step.pause_seconds)})

    def context_for_code(self, tokens):
        """By aider's rule."""
        return int(1.25 * tokens) + 8192

    def code_as_aider(self, step):
        def settings(tokens):
            return {"options": {"num_ctx": self.context_for_code(tokens), "num_predict": step.reply_tokens}}

        self._ask_for_code(step, "/ollama/api/chat", settings)

    def code_on_v1(self, step):
        settings = {"max_tokens": step.reply_tokens, "temperature": 0, "presence_penalty": 1}
        self._ask_for_code(step, "/ollama/v1/chat/completions", lambda _: settings)

    def image(self, _):
        started = time.monotonic()
        self.prepare_for("image")
        self._count("images", self.webui.draws(), started)

    def message_during_an_image(self, step):
        self.drawing = self.threads.submit(self.image, step)
        time.sleep(step.pause_seconds / PACE)
        self.message(step)
        self.drawing.result()

    def recording(self, _):
        """Three video streams start a second apart."""
        (recorder := Game(self.ollama.card)).grow_to(3 * STREAM_BYTES, STREAM_BYTES, 1)
        time.sleep(2)
        self._count("recordings", not recorder.refusals)
        recorder.hold(0)

    def game(self, _):
        self.prepare_for("game")
        self._game.grow_to(GAME_BYTES, GAME_BYTES_PER_SECOND)
        self._count("games", not self._game.refusals)

    def launched_game(self, _):
        """It takes its memory all at once. With a filter, its launcher sends what `gpu-scaler run` does."""
        self.prepare_for("game")
        if self.orders:
            self.orders.send("release --vram 9GB")
        self._count("games", self._game.hold(GAME_BYTES))

    def end_of_game(self, _):
        self._game.hold(0)
        self._game.refusals = 0
        if self.orders:
            self.orders.send("resume")

    def take_a_break(self, _):
        self.generator.memory.hold(0)
        self.ollama.unload()

    def play(self, day):
        for step, following in zip(day, [*day[1:], None], strict=True):
            if not step.what.startswith("code"):
                self._code = []
            time.sleep(0 if step.what == "message_during_an_image" else step.pause_seconds / PACE)
            getattr(self, step.what)(step)
            self.after(step, following)

    def after(self, step, following):
        """With no filter, nobody knows what follows."""


class Hindsight(Household):
    """It knows the day. Small models run on the CPU, Ollama fills the card to the brim, a message waits for an image,
    and each job finds the card cleared. It loads ahead only to bring the chat model back after an image or a game."""

    drawing = _loading = None

    def _unload(self, *models):
        for name in models:
            self.ollama.http.post("/api/generate", json={"model": name, "keep_alive": 0})
        wait_for(lambda: self.ollama.resident().keys().isdisjoint(f"{name}:latest" for name in models))

    def prepare_for(self, need):
        if need == CHAT_MODEL and self.drawing:
            self.drawing.result()
        if self._loading:
            self._loading.result()
        if need != "image":
            self.generator.memory.hold(0)
        self._unload(*({CHAT_MODEL, CODING_MODEL} - {need}))
        if need in ("image", "game"):
            wait_for(lambda: not self.ollama.card.held)
        if need == CHAT_MODEL:
            # Otherwise a title's load could come first.
            self._load_the_chat_model()

    def _load_the_chat_model(self):
        self.ollama.http.post("/api/generate", json={"model": CHAT_MODEL})

    def context_for_code(self, tokens):
        return household.CODING_CONTEXT

    def after(self, step, following):
        if step.what in ("image", "game", "launched_game", "end_of_game") and following.what == "message":
            self.generator.memory.hold(0)
            self._unload(CHAT_MODEL)
            self._loading = self.threads.submit(self._load_the_chat_model)


def _install_models(models, way):
    on_the_cpu = {"num_gpu": 0} if way == HINDSIGHT else {}
    hollow.install_talkative(CHAT_MODEL, models)
    hollow.install_talkative(CODING_MODEL, models, num_ctx=household.CODING_CONTEXT)
    for name in (TITLE_MODEL, EMBEDDER):
        hollow.install_talkative(name, models, **on_the_cpu)


def _set_up(webui, ollama, generator, way):
    if way in _FILTERED:
        webui.admin.install()
        sources = {"gpu_sources": f"{ollama.url} = none"} if way == NO_SENSOR else {}
        webui.set_valves(cooldown_seconds=COOLDOWN_SECONDS / PACE, **sources)
    tasks = {
        "TASK_MODEL": f"{TITLE_MODEL}:latest",
        "TASK_MODEL_PARAMS": {"max_tokens": 12},
        "TITLE_GENERATION_PROMPT_TEMPLATE": hollow.text_of(300),
        "ENABLE_RETRIEVAL_QUERY_GENERATION": False,
    }
    webui.call("/api/v1/tasks/config/update", webui.call("/api/v1/tasks/config") | tasks)
    generator.job_seconds = household.IMAGE_SECONDS / PACE
    webui.use_generator(generator)
    embedding = {"RAG_EMBEDDING_ENGINE": "ollama", "RAG_EMBEDDING_MODEL": EMBEDDER}
    webui.call("/api/v1/retrieval/embedding/update", embedding | {"ollama_config": {"url": ollama.url, "key": ""}})


def _played(way, folder, day, on_windows):
    card = Card(folder / "card", 12 * GIB)
    card.set(runtime=300 * MIB, other=300 * MIB, scratch=32 * MIB, pace=PACE, windows=on_windows)
    _install_models(folder / "models", way)
    settings = {
        "OLLAMA_KEEP_ALIVE": 0 if way == NO_KEEP_ALIVE else f"{KEEP_SECONDS // PACE}s",
        "OLLAMA_CONTEXT_LENGTH": household.CHAT_CONTEXT,
        # Repacking weights for the CPU is real work, which the faster clock would count several times over.
        "LLAMA_ARG_REPACK": "false",
    } | ({"LLAMA_ARG_FIT_TARGET": 384} if way == HINDSIGHT else {})
    # With no NVML, as for a card of AMD's or Intel's.
    counters = {"LD_LIBRARY_PATH": install.windows_counters(), "VGPU_DIR": card.folder} if on_windows else {}
    with (
        Ollama(folder / "ollama", hollow=True, models=folder / "models", card=card, **settings) as ollama,
        OpenWebUI(folder / "webui", ollama.url, None if on_windows else card, **counters) as webui,
        ComfyUI(card, IMAGE_BYTES) as generator,
    ):
        _set_up(webui, ollama, generator, way)
        with Page(webui) as page, SpillMeter(card) as spills:
            orders = Orders(webui.url, webui.token) if way in _FILTERED else None
            home = (Hindsight if way == HINDSIGHT else Household)(webui, ollama, page, generator, orders)
            home.play(day)
    return home, spills


def _row(way, home, spills):
    failed = ", ".join(f"{party} {count}" for party, count in home.failed.items() if count)
    jobs = f"{home.failed.total()} of {home.jobs.total()}" + (f" ({failed})" if failed else "")
    waits = [seconds for _, seconds in home.waits]
    print(way, *(f"{party} {seconds:.0f}" for party, seconds in home.waits), sep=", ", file=sys.stderr, flush=True)
    slowest = quantiles(waits, n=20, method="inclusive")[-1]
    spilled = f"{PACE * spills.seconds:.0f} s, up to {spills.most_bytes / GIB:.1f} GiB"
    return way, jobs, len(home.ollama.loads), f"{sum(waits):.0f} s", f"{slowest:.0f} s", spilled


def run(folder, arguments):
    if not install.USES_LLAMA_SERVER:
        print("This part is for Ollama 0.30 and later. Set GPU_SCALER_OLLAMA=built.")
        return
    day = household.day_for(arguments.seed)
    ways = arguments.ways or (_WAYS_ON_WINDOWS if arguments.windows else _USUAL_WAYS)
    rows = [_row(way, *_played(way, folder / str(WAYS.index(way)), day, arguments.windows)) for way in ways]
    heads = ("", "Failed jobs", "Loads", "Waiting", "95th percentile", *["Spilled"] * arguments.windows)
    print_table(heads, [row[: len(heads)] for row in rows])
