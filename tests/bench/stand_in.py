"""Loads on real Ollama, from which the differential test's Ollama takes its sizes, and by which it is checked."""

import json
import random

from bench.tables import print_table
from differential.footprint import CONTEXTS, EMBEDDER, RECORD, recorded_loads
from differential.ollama import errors_against_the_record
from rig import hollow, install
from rig.card import GIB, MIB, Card
from rig.ollama import Ollama
from rig.shapes import SHAPES

_CARD_BYTES, _SECOND_CARD_BYTES = 24 * GIB, 8 * GIB


def _load(server, cards, shape, free_bytes, **options):
    for card, free in zip(cards, free_bytes, strict=True):
        card.set(other=card.get("total") - free)
    server.mark()
    path = "/api/embed" if shape == EMBEDDER else "/api/generate"
    body = {"model": shape, "options": options | hollow.QUICK_LOAD}
    server.http.post(path, json=body).raise_for_status()
    row = server.resident()[f"{shape}:latest"]
    asked = {"version": server.version, "shape": shape, "free_bytes": free_bytes, "options": options}
    found = {"layers": server.layers, "experts_in_ram": server.experts_in_ram, "held": [card.held for card in cards]}
    server.unload()
    return asked | found | {key: row[key] for key in ("size", "size_vram")}


def _on_one_card(server, card, shape, context, rng):
    whole = SHAPES[shape].blocks + 1
    batches = (512, 1024) if server.runs_llama_server and context > 4096 else (512,)
    for batch in (context,) if shape == EMBEDDER else batches:
        for count in (0, 2, whole - 1, whole):
            sized = _load(server, [card], shape, [_CARD_BYTES], num_ctx=context, num_batch=batch, num_gpu=count)
            yield sized | {"use": "size"}
    count = rng.randrange(3, whole - 1)
    yield _load(server, [card], shape, [_CARD_BYTES], num_ctx=context, num_gpu=count) | {"use": "check"}
    for low, high in ((0.3, 0.8), (0.8, 1.3)):
        free = (int(sized["size_vram"] * rng.uniform(low, high)) + GIB) // MIB * MIB
        yield _load(server, [card], shape, [free], num_ctx=context) | {"use": "check"}
    # Just more than the whole model and the engine's reserve.
    free = (sized["held"][0] // MIB + (1024 if server.runs_llama_server else 457) + 64) * MIB
    yield _load(server, [card], shape, [free], num_ctx=context) | {"use": "check"}


def _measured(folder, seed):
    rng, cards = random.Random(f"stand-in {seed}"), [Card(folder / "card", _CARD_BYTES)]
    for shape in CONTEXTS:
        hollow.install(shape, folder / "models")
    with Ollama(folder, hollow=True, models=folder / "models", card=cards[0]) as server:
        for shape, contexts in CONTEXTS.items():
            for context in contexts:
                yield from _on_one_card(server, cards[0], shape, context, rng)
    cards.append(Card(folder / "card", _SECOND_CARD_BYTES, index=1))
    for card in cards:
        card.set(other=0)
    with Ollama(folder, hollow=True, models=folder / "models", card=cards[0]) as server:
        for shape in ("llama-8b", "qwen3-14b"):
            for free_gib in ((11.5, 3.5), (11.5, 0.1), (5, 4), (3, 7)):
                free = [int(gib * GIB) for gib in free_gib]
                yield _load(server, cards, shape, free, num_ctx=4096) | {"use": "check"}


def run(folder, arguments):
    if arguments.record:
        measured = list(_measured(folder, arguments.seed))
        kept = [load for load in recorded_loads() if load["version"] != install.ollama_version()]
        RECORD.write_text("".join(json.dumps(load) + "\n" for load in kept + measured))
        recorded_loads.cache_clear()
    errors = errors_against_the_record()
    same, near = (sum(abs(layers) <= most for layers, _ in errors) for most in (0, 1))
    worst = max(abs(share) for layers, share in errors if not layers)
    print_table(
        ("Loads", "Same layers", "Within one", "Worst error in bytes"), [(len(errors), same, near, f"{worst:.1%}")]
    )
