"""Starts the real stack with the function installed, and shows chats, an image and games sharing a card."""

import argparse
import contextlib
import json
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import install
from rig.card import GIB, MIB, Card
from rig.ollama import SMOL, Ollama
from rig.page import Page
from rig.process import wait_for
from rig.programs import ComfyUI, Game
from rig.serve import STEAM, Serve, playing
from rig.webui import ADMIN, OpenWebUI

COOLDOWN_SECONDS = 10


def tell(reply, ollama):
    reply.wait()
    for status in reply.statuses:
        print(f"   [{status}]")
    print(f"   {' '.join(reply.text.split())} ...")
    used = 100 * ollama.card.used / ollama.card.get("total")
    print(
        f"   {ollama.layers} of 31 layers on the GPU, card {used:.0f}% full, {ollama.crashes} crashes so far\n",
        flush=True,
    )
    if not reply.whole:
        sys.exit(f"The reply was lost: {reply.error}")


def show(page, ollama):
    chat = page.chat(SMOL, max_tokens=24, temperature=0)
    print("1. The card is quiet, so the filter does nothing.", flush=True)
    tell(chat.send("Tell me a story about a fox."), ollama)
    print("2. A game fills the card in mid-reply. Ollama crashes, and the reply goes on.", flush=True)
    reply = chat.send("Now one about an owl.").wait_for_words()
    ollama.card.fill()
    tell(reply, ollama)
    print(f"3. The game quits. After the cool-down ({COOLDOWN_SECONDS} s here) the model returns.", flush=True)
    ollama.card.set(other=0)
    time.sleep(COOLDOWN_SECONDS + 1)
    tell(chat.send("And one about a bear."), ollama)


def show_sharing(page, ollama, webui):
    def say_what_is_there():
        wait_for(lambda: bool(ollama.resident()) == bool(ollama.card.held))
        print(
            f"   Ollama holds {ollama.card.held // MIB} MiB, and others {ollama.card.get('other') // MIB} MiB.",
            flush=True,
        )

    print(
        "4. Somebody asks for an image, and a stand-in for ComfyUI needs 2.5 GiB. The idle model makes way.", flush=True
    )
    with ComfyUI(ollama.card, 2560 * MIB) as generator:
        webui.use_generator(generator)
        if not webui.draws():
            sys.exit("The image was lost.")
        say_what_is_there()
        print("\n5. The next message gets the card back from the idle generator.", flush=True)
        tell(page.chat(SMOL, max_tokens=24, temperature=0).send("Describe a fox."), ollama)
        webui.use_generator(None)
    print("6. A game grows to 2.8 GiB. The idle model leaves before the card is full.", flush=True)
    game = Game(ollama.card)
    game.grow_to(2867 * MIB)
    say_what_is_there()
    if game.refusals:
        sys.exit("The game was refused memory.")
    print("\n7. The game quits. After the cool-down the model is back, before anybody asks.", flush=True)
    game.hold(0)
    wait_for(ollama.resident, 60, "the model to come back")
    say_what_is_there()


def show_serve(folder, ollama):
    def ask_directly(squeezes=False):
        body = {
            "model": "smol",
            "prompt": "Tell me a story about a hare.",
            "options": {"num_predict": 24, "temperature": 0},
        }
        with serve.http.stream("POST", "/api/generate", json=body) as response:
            lines = []
            for line in response.iter_lines():
                lines.append(json.loads(line))
                if squeezes and len(lines) == 4:
                    ollama.card.fill()
        if not lines[-1].get("done"):
            sys.exit(f"The reply was lost: {lines[-1]}")
        print(f"   {' '.join(''.join(line['response'] for line in lines).split())} ...")
        print(f"   {ollama.layers} of 31 layers on the GPU, {ollama.crashes} crashes so far\n", flush=True)

    with Serve(folder / "home", ollama.url, ollama.card, cooldown_seconds=COOLDOWN_SECONDS) as serve:
        print(
            "\n8. gpu-scaler serve stands in for Ollama. A client calls it directly, and the card fills in mid-reply."
        )
        ask_directly(squeezes=True)
        ollama.card.set(other=0)
        ollama.unload()
        print("9. The card is free again, and the client asks once more.", flush=True)
        ask_directly()
        show_turns(serve, ollama)


def show_turns(serve, ollama):
    def ask(client, tokens):
        body = {"model": "smol", "messages": [{"role": "user", "content": "Tell me a long story about a hare."}]}
        body["options"] = {"num_predict": tokens, "temperature": 0}
        with serve.http.stream("POST", "/api/chat", json=body, headers={"User-Agent": client}) as response:
            for line in response.iter_lines():
                heard.append(said := json.loads(line))
        if not said.get("done"):
            sys.exit(f"The reply was lost: {said}")

    heard = []
    with ThreadPoolExecutor(12) as threads:
        print(f"10. A tagger sends 12 requests, and then a person asks. The page is {serve.url}/gpu-scaler", flush=True)
        batch = [threads.submit(ask, "tagger", 24) for _ in range(12)]
        wait_for(lambda: any(each.done() for each in batch))
        ask("voice", 8)
        if (left := sum(not each.done() for each in batch)) < 6:
            sys.exit("The person waited behind the batch.")
        print(f"   The person has their answer, with {left} of the tagger's requests still to come.\n", flush=True)
        for each in batch:
            each.result()

        print("11. A game starts from a Steam library in mid-reply, and takes 2.8 GiB at once.", flush=True)
        heard.clear()
        crashes, reply = ollama.crashes, threads.submit(ask, "writer", 200)
        wait_for(lambda: heard)
        with playing(serve.folder / STEAM / "Fox Hunt/foxhunt", ollama.card) as game:
            wait_for(lambda: game.hold(2867 * MIB), 10, "the game's memory")
            if reply.done():
                sys.exit("The game waited for the reply.")
            print(f"   The reply has yielded after {len(heard)} tokens, and the game has its memory.", flush=True)
            reply.result()
        words = "".join(said["message"]["content"] for said in heard).split()
        print(f"   It went on beside the game to {len(heard) - 1} tokens, with {ollama.crashes - crashes} crashes:")
        print(f"   ... {' '.join(words[-20:])}\n", flush=True)


def main():
    parser = argparse.ArgumentParser("scripts/demo", description=__doc__)
    parser.add_argument("--exit", action="store_true", help="stop after the demonstration")
    stays = not parser.parse_args().exit and sys.stdin.isatty()
    if reason := install.why_unavailable():
        sys.exit(f"Cannot run the demo: {reason}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Starting Ollama and Open WebUI on a simulated 3 GiB card.", flush=True)
    with contextlib.suppress(KeyboardInterrupt, EOFError), contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        card = Card(folder / "card", 3 * GIB)
        card.set(runtime=300 * MIB, scratch=32 * MIB)
        ollama = stack.enter_context(Ollama(folder / "ollama", card=card, OLLAMA_CONTEXT_LENGTH=8192).with_smol())
        webui = stack.enter_context(OpenWebUI(folder / "webui", ollama.url, ollama.card))
        webui.prepare(ollama.url, cooldown_seconds=COOLDOWN_SECONDS)
        print(f"Chat at {webui.url} as {ADMIN['email']} with the password {ADMIN['password']}\n")
        with Page(webui) as page:
            show(page, ollama)
            show_sharing(page, ollama, webui)
        # Only one of the two may look after an Ollama.
        webui.toggle()
        show_serve(folder, ollama)
        webui.toggle()
        while stays:
            playing = ollama.card.get("other")
            input(f"Chat at {webui.url}. Enter {'quits' if playing else 'starts'} the game, and Ctrl+C ends the demo. ")
            ollama.card.set(other=0 if playing else 3 * GIB - 850 * MIB)


if __name__ == "__main__":
    main()
