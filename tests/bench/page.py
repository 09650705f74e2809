"""How soon the page of `serve` shows a batch, an image and a game, in Chromium beside real Ollama."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from bench.tables import print_table
from rig.browser import chromium, picture
from rig.card import GIB
from rig.crowd import paced_ollama
from rig.process import wait_for
from rig.programs import ComfyUI
from rig.serve import STEAM, Serve, playing

CHAT, SMALL, ROUNDS = "llama-8b", "llama-1b", 5


def run(folder, _):
    lags = {"A batch waits": [], "An image holds memory": [], "A game holds memory": []}
    with (
        paced_ollama(folder, (CHAT, SMALL), 1) as ollama,
        ComfyUI(ollama.card, 2 * GIB) as generator,
        Serve(folder / "home", ollama.url, ollama.card, tenants=f"comfyui = {generator.url}") as serve,
        ThreadPoolExecutor(16) as threads,
        chromium() as browser,
    ):

        def ask(client, model, tokens):
            body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "options": {"num_predict": tokens}}
            return threads.submit(serve.http.post, "/api/chat", json=body, headers={"User-Agent": client})

        def follow(what, part, text):
            started = time.monotonic()
            wait_for(lambda: text in tab.inner_text(part), what=what)
            lags[what].append(time.monotonic() - started)

        (tab := browser.new_page(viewport={"width": 1000, "height": 470})).goto(f"{serve.url}/gpu-scaler")
        for number in range(ROUNDS):
            wait_for(lambda: not serve.promises)
            batch = [ask("tagger", SMALL, 100) for _ in range(12)]
            follow("A batch waits", "#waiting", "tagger")
            for each in batch:
                each.result().raise_for_status()
            generator.order_in_its_own_page()
            wait_for(lambda: generator.memory.held)
            follow("An image holds memory", "#cards .legend", "the image generator")
            wait_for(lambda: not generator.running)
            with playing(serve.folder / STEAM / "Fox Hunt/foxhunt", ollama.card) as game:
                wait_for(lambda: not (ollama.card.held or generator.memory.held), what="room for the game")
                game.hold(6 * GIB + GIB // 2)
                follow("A game holds memory", "#cards .legend", "Fox Hunt")
                if number == ROUNDS - 1:
                    _take_the_readmes_picture(tab, ask)
    rows = [(what, f"{statistics.median(each):.1f}", f"{max(each):.1f}") for what, each in lags.items()]
    print_table(("Seconds until the page shows it", "Median", "Longest"), rows)


def _take_the_readmes_picture(tab, ask):
    # By then the game is seen to be level.
    time.sleep(13)
    replies = [ask("voice", SMALL, 1500), *(ask("tagger", SMALL, 5) for _ in range(12))]
    wait_for(lambda: SMALL in tab.inner_text("#cards") and "voice" in tab.inner_text("#answered"))
    time.sleep(1)
    picture(tab, "page")
    for each in replies:
        each.result()
