"""The count that the estimator chooses for a budget, beside the most that loads and the engines' own choices."""

import random
import re
from collections import Counter
from typing import NamedTuple

from bench.accuracy import ROOMY_CARD, profile_of
from bench.loads import LLAMA_SERVER
from bench.tables import print_table
from rig import hollow, oracles
from rig.card import GIB, MIB, Card
from vram_estimator import Settings, estimate, fit

MODELS = ("llama-8b", "llama-3b", "qwen2-7b", "phi3-4b", "qwen3-8b", "qwen3-14b", "gemma3-12b", "gpt-oss-20b")
# What llama-server's own fit keeps free.
FIT_TARGET = GIB


class Fits(NamedTuple):
    ours: int
    loaded_as_chosen: bool
    spare_bytes: int
    most: int
    own: str
    own_spare_bytes: int

    def cells(self):
        return f"{self.ours} ({self.spare_bytes // MIB})", self.most, f"{self.own} ({self.own_spare_bytes // MIB})"


def most_that_fit(chosen, total, takes, budget):
    """Measured on a card with room to spare."""
    while chosen < total and takes(chosen + 1) <= budget:
        chosen += 1
    return chosen


def chosen_for(server, name, context, budget):
    settings = Settings(context=context, ollama_version=server.version, under_ollama=True)
    return fit(profile_of(name), settings, [budget]).layers


def on_ollama(server, name, context, budget):
    def load(layers, free):
        server.card.set(other=ROOMY_CARD - free)
        held = oracles.ollama_load(server, name, {"num_ctx": context, "num_batch": 512, "num_gpu": layers})
        return (server.layers, budget - held[0]) if held else (None, 0)

    chosen = chosen_for(server, name, context, budget)
    loaded, spare = load(chosen, budget)
    most = most_that_fit(chosen, profile_of(name).total_layers, lambda n: budget - load(n, ROOMY_CARD)[1], budget)
    own, own_spare = load(-1, budget)
    star = "*" if server.runs_llama_server and server.experts_in_ram else ""
    return Fits(chosen, loaded == chosen, spare, most, f"{own}{star}", own_spare)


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
    most = most_that_fit(chosen, profile.total_layers, lambda n: takes("-ngl", n), budget)
    shown = f"{profile.total_layers if own < 0 else own}{'*' if overrides else ''}"
    return Fits(chosen, spare >= 0, spare, most, shown, own_spare)


def cases(folder, seed):
    rng = random.Random(seed)
    for name in MODELS:
        weights = hollow.install(name, folder / "models")
        for context in (4096, 8192, 16384):
            whole = estimate(profile_of(name), Settings(context=context, ollama_version=LLAMA_SERVER), -1).gpu_bytes
            yield weights, name, context, (int(whole * rng.uniform(0.45, 0.95)) + GIB // 2) // MIB * MIB


def run(folder, arguments):
    rows, results, card = [], [], Card(folder / "llama-card")
    with oracles.hollow_ollama(folder, total=ROOMY_CARD) as server:
        for weights, name, context, budget in cases(folder, arguments.seed):
            results.append(under_ollama := on_ollama(server, name, context, budget))
            if server.runs_llama_server:
                beside = (chosen_for(server, name, context, budget - FIT_TARGET),)
            else:
                results.append(alone := on_llama_server(card, weights, name, context, budget))
                beside = alone.cells()
            rows.append((name, context, budget // MIB, *under_ollama.cells(), *beside))
    head = "Model", "Context", "Budget", f"Ours on {server.version}", "Most", "Ollama's"
    if server.runs_llama_server:
        print_table((*head, "Ours, keeping 1 GiB free"), rows)
    else:
        print_table((*head, "Ours on b9222", "Most", "llama-fit-params'"), rows)
    print("\nLayers, with the MiB left over in brackets. * also leaves experts in RAM.")
    print(f"Loaded as chosen: {sum(result.loaded_as_chosen for result in results)} of {len(results)}.")
    print("Layers short of the most that fit:", dict(Counter(result.most - result.ours for result in results)))
