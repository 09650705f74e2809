"""The same seeded pressure against four ways of coping, on real Open WebUI and real Ollama."""

import random
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise

from bench.chart import draw
from bench.tables import print_table
from rig import hollow, oracles
from rig.card import GIB, MIB
from rig.shapes import Shape
from rig.webui import OpenWebUI
from vram_estimator import Settings, fit, profile_from_show

SHAPE = Shape("llama", 32, 1024, 4096, 16, 8, 128, 32000, 8192)
LAYERS, TOTAL, LIMIT = 33, 8 * GIB, 0.9
DRIVER, SCRATCH = 300 * MIB, 150 * MIB
TICK_SECONDS, COOLDOWN_SECONDS, QUIET_TICKS = 1.0, 6, 15


@dataclass
class Moment:
    at: float
    phase: str
    other: int
    whole: bool
    layers: int
    used: int
    seconds: float


def script(seed, model_bytes):
    """(phase, what other programs hold), for each message."""
    rng = random.Random(seed)

    def to(percent):
        """With the whole model loaded too, the card would be this full."""
        return int(TOTAL * percent / 100) - model_bytes

    quiet = [("quiet", to(60))] * QUIET_TICKS
    game = [("game", to(rng.uniform(98.5, 99.5)))] * 14
    peak = to(rng.uniform(98.5, 101))
    bursts = [("images", size) for _ in range(5) for size in [peak] * rng.randint(1, 2) + [to(70)] * rng.randint(1, 3)]
    wavering = [("wavering", to(90 + (-1) ** n * rng.uniform(0.8, 1))) for n in range(20)]
    return quiet[:4] + game + quiet + bursts + quiet + wavering + quiet


class Plain:
    """Open WebUI's defaults. The next two set num_gpu as a simple filter would."""

    def __init__(self, ollama):
        self.ollama, self.count = ollama, -1

    def before(self):
        return self.count

    def failed(self):
        pass


class FixedStep(Plain):
    def failed(self):
        self.count = max(0, (LAYERS if self.count < 0 else self.count) - 3)


class FreshEstimate(Plain):
    def before(self):
        budget = int(LIMIT * TOTAL) - self.ollama.card.get("other") - DRIVER
        settings = Settings(context=8192, ollama_version=self.ollama.version, under_ollama=True, batch=None)
        return fit(profile_from_show(hollow.show(SHAPE)), settings, [max(0, budget)]).layers


def replay(webui, ollama, strategy, steps):
    ollama.unload()
    ollama.mark()
    moments, started = [], time.monotonic()
    for phase, other in steps:
        at = time.monotonic()
        ollama.card.set(other=other)
        options = {"num_ctx": 8192, "num_predict": 4, "temperature": 0, "num_gpu": strategy.before()}
        body = {
            "model": "model:latest",
            "messages": [{"role": "user", "content": "Hi"}],
            "stream": True,
            "options": options,
        }
        whole = '"finish_reason":"length"' in webui.http.post("/api/chat/completions", json=body).text.replace(" ", "")
        if not whole:
            strategy.failed()
        moments.append(
            Moment(at - started, phase, other, whole, ollama.layers * whole, ollama.card.used, time.monotonic() - at)
        )
        time.sleep(max(0, at + TICK_SECONDS - time.monotonic()))
    return moments


def hindsight(moments, sizes):
    """For each message, the most layers that stayed under the limit through the last cool-down, by measured sizes."""
    ends = [later.at for later in moments[1:]] + [float("inf")]
    counts = []
    for index, now in enumerate(moments):
        worst = max(
            m.other for m, end in zip(moments[: index + 1], ends, strict=False) if end > now.at - COOLDOWN_SECONDS
        )
        counts.append(max(n for n, size in enumerate(sizes) if not n or size + worst <= LIMIT * TOTAL))
    return counts


def time_to_recover(moments):
    """From a quiet spell's start until a reply comes wholly from the GPU, or the spell ends."""
    spells = [index for index, (a, b) in enumerate(pairwise(moments), 1) if a.phase != "quiet" == b.phase]
    times = [
        next((m.at + m.seconds - moments[i].at for m in moments[i : i + QUIET_TICKS] if m.layers == LAYERS), None)
        for i in spells
    ]
    return "never" if None in times else f"{statistics.mean(times):.1f} s"


def run(folder, arguments):
    hollow.install("model", folder / "models", SHAPE)
    with (
        oracles.hollow_ollama(folder, total=TOTAL) as ollama,
        OpenWebUI(folder / "webui", ollama.url, ollama.card) as webui,
    ):
        ollama.card.set(runtime=DRIVER)
        sizes = [oracles.ollama_load(ollama, "model", {"num_ctx": 8192, "num_gpu": n})[0] for n in range(LAYERS + 1)]
        ollama.card.set(scratch=SCRATCH)
        steps, rows = script(arguments.seed, sizes[-1]), []
        strategies = {"No filter": Plain, "Fixed step": FixedStep, "Fresh estimate": FreshEstimate, "GPU Scaler": Plain}
        for name, strategy in strategies.items():
            if name == "GPU Scaler":
                webui.prepare(ollama.url, cooldown_seconds=COOLDOWN_SECONDS)
            moments = replay(webui, ollama, strategy(ollama), steps)
            share = statistics.mean(m.layers for m in moments) / LAYERS
            whole = f"{sum(m.whole for m in moments)} of {len(moments)}"
            rows.append((name, whole, ollama.crashes, len(ollama.loads) - 1, time_to_recover(moments), f"{share:.1%}"))
    best = hindsight(moments, sizes)
    changes = sum(a != b for a, b in pairwise(best))
    rows.append(
        (
            "Hindsight",
            f"{len(best)} of {len(best)}",
            0,
            changes,
            f"{COOLDOWN_SECONDS} s",
            f"{statistics.mean(best) / LAYERS:.1%}",
        )
    )
    print_table(("", "Whole replies", "Crashes", "Reloads", "Time to recover", "Layers on the GPU"), rows)
    reloads, layers = rows[-2][3] / changes, sum(m.layers for m in moments) / sum(best)
    print(f"\nGPU Scaler against hindsight: {reloads:.2f} of the reloads, {layers:.1%} of the layers.")
    if arguments.chart:
        arguments.chart.write_text(draw(moments, best, TOTAL, LIMIT, LAYERS))
