"""Starts the real stack with the function installed, and shows a squeeze being survived."""

import argparse
import contextlib
import signal
import sys
import tempfile
import time
from pathlib import Path

from rig import install
from rig.card import GIB, MIB, Card
from rig.ollama import SMOL, Ollama
from rig.page import Page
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
        while stays:
            playing = ollama.card.get("other")
            input(f"Chat at {webui.url}. Enter {'quits' if playing else 'starts'} the game, and Ctrl+C ends the demo. ")
            ollama.card.set(other=0 if playing else 3 * GIB - 850 * MIB)


if __name__ == "__main__":
    main()
