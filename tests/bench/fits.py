"""The count that the estimator chooses for a budget, beside the most that loads and the engines' own choices."""

import random
import re
from collections import Counter

from bench.accuracy import profile_of
from bench.loads import LLAMA_SERVER
from bench.tables import print_table
from rig import hollow, install, oracles
from rig.card import GIB, MIB, Card
from vram_estimator import Settings, estimate, fit

MODELS = ("llama-8b", "llama-3b", "qwen2-7b", "phi3-4b", "qwen3-8b", "qwen3-14b", "gemma3-12b", "gpt-oss-20b")


def most_that_fit(chosen, total, takes, budget):
    """Measured on a card with room to spare."""
    while chosen < total and takes(chosen + 1) <= budget:
        chosen += 1
    return chosen


def on_ollama(server, name, context, budget):
    def load(layers, size):
        server.card.set(total=size)
        held = oracles.ollama_load(server, name, {"num_ctx": context, "num_gpu": layers})
        return (server.layers, budget - held[0]) if held else (None, 0)

    profile = profile_of(name)
    chosen = fit(profile, Settings(context=context, ollama_version=install.OLLAMA), [budget]).layers
    loaded, spare = load(chosen, budget)
    best = most_that_fit(chosen, profile.total_layers, lambda n: budget - load(n, 256 * GIB)[1], budget)
    return chosen, loaded == chosen, spare, best, *load(-1, budget)


def on_llama_server(card, weights, name, context, budget):
    def takes(*flags):
        return sum(oracles.llama_server_load(card, "-m", weights, "-c", context, "-fa", "on", *flags)[0])

    card.set(total=budget)
    profile = profile_of(name)
    chosen = fit(profile, Settings(context=context, flash_attention=True, ollama_version=LLAMA_SERVER), [budget]).layers
    spare = budget - takes("-ngl", chosen)
    printed = oracles.fit_params(card, "-m", weights, "-c", context, "-fa", "on")
    own = int(re.search(r"-ngl (-?\d+)", printed)[1])
    overrides = re.search(r'-ot "(.*)"', printed)
    own_spare = budget - takes("-ngl", own, *(("-ot", overrides[1]) if overrides else ()))
    best = most_that_fit(chosen, profile.total_layers, lambda n: takes("-ngl", n), budget)
    return (
        chosen,
        spare >= 0,
        spare,
        best,
        f"{profile.total_layers if own < 0 else own}{'*' * bool(overrides)}",
        own_spare,
    )


def run(folder, arguments):
    rng, rows, results = random.Random(arguments.seed), [], []
    card = Card(folder / "llama-card")
    with oracles.hollow_ollama(folder) as server:
        for name in MODELS:
            weights = hollow.install(name, folder / "models")
            for context in (4096, 8192, 16384):
                whole = estimate(profile_of(name), Settings(context=context), -1).gpu_bytes
                budget = (int(whole * rng.uniform(0.45, 0.95)) + GIB // 2) // MIB * MIB
                both = on_ollama(server, name, context, budget), on_llama_server(card, weights, name, context, budget)
                cells = [
                    (f"{ours} ({spare // MIB})", best, f"{own} ({own_spare // MIB})")
                    for ours, _, spare, best, own, own_spare in both
                ]
                rows.append((name, context, budget // MIB, *cells[0], *cells[1]))
                results += both
    head = (
        "Model",
        "Context",
        "Budget",
        "Ours on 0.24",
        "Most",
        "Ollama's",
        "Ours on llama-server",
        "Most",
        "llama-fit-params'",
    )
    print_table(head, rows)
    print("\nLayers, with the MiB left over in brackets. * also leaves experts in RAM.")
    print(f"Loaded as chosen: {sum(result[1] for result in results)} of {len(results)}.")
    print("Layers short of the most that fit:", dict(Counter(result[3] - result[0] for result in results)))
