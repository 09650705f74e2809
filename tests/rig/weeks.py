"""A week of history that is as full as it can be, written as format 1 has it."""

import json
import random

MODELS, KINDS = ("qwen3:14b", "qwen3-coder:30b", "nomic-embed-text:latest"), ("crash", "hand-over", "load", "decision")


def _hour(number, rng, share):
    def snapshot(at):
        card = {"index": "0", "total_mib": 24576, "generator_mib": rng.randrange(4000), "unnamed_mib": 300}
        card |= {"models_mib": {name: rng.randrange(4000) for name in MODELS}}
        card |= {"programs_mib": {"Fox Hunt": rng.randrange(8000)}}
        return {"at": at, "cards": [card], "on_gpu": {name: rng.randrange(101) for name in MODELS}}

    def entry(index, at):
        text = f"GPU memory is {rng.randrange(90, 101)}% full: running {rng.randrange(41)} of 41 layers on the GPU"
        return {"at": at, "kind": KINDS[index % 4], "model": rng.choice(MODELS), "text": text, "times": 1}

    def times(most):
        return [round(3600 * (number + (index + 0.5) / (most * share)), 1) for index in range(round(most * share))]

    rates = [
        {"model": MODELS[n % 2], "layers": n // 2, "total_layers": 41, "replies": 1, "tokens": 300, "seconds": 9}
        for n in range(round(64 * share))
    ]
    entries = [entry(*each) for each in enumerate(times(200))]
    return {
        "format": 1,
        "number": number,
        "snapshots": list(map(snapshot, times(240))),
        "entries": entries,
        "rates": rates,
    }


def full_weeks(server_keys, now, share=1):
    """(key, text) for each hour but the present one. An hour has this share of all that it can hold."""
    rng, present = random.Random(1), int(now // 3600)
    for number in range(present - 167, present):
        text = json.dumps(_hour(number, rng, share), separators=(",", ":"))
        yield from ((f"history {key} {number % 168}", text) for key in server_keys)
