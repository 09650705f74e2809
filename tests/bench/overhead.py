"""What the filter costs when it has nothing to do."""

import json
import random
import sqlite3
import statistics
import time
from contextlib import closing

from bench.tables import print_table
from gpu_scaler.cli.functions import FUNCTION_ID
from gpu_scaler.cli.webui import FUNCTION_FILE
from gpu_scaler.core.state.ledger import ConversationState
from rig.ollama import SMOL, Ollama
from rig.scripted import MODEL, ScriptedOllama
from rig.webui import OpenWebUI

IDLE_ID = "does_nothing"
IDLE_FILTER = "class Filter:\n    async def inlet(self, body):\n        return body\n"
# It does nothing either, but Open WebUI reads as much of it from the database for each message as of ours.
LOOKALIKE_ID = "looks_like_ours"
LOOKALIKE_FILTER = """from pydantic import BaseModel

class Filter:
    class Valves(BaseModel):
        priority: int = 0

    valves = Valves()

    async def inlet(self, body):
        return body

    async def outlet(self, body):
        return body
""".ljust(FUNCTION_FILE.stat().st_size, "#")


def timed(webui, model, text, tokens, chat="local:bench"):
    """Seconds for the whole request, and tokens per second once they flow."""
    body = {"model": model, "messages": [{"role": "user", "content": text}], "stream": True, "chat_id": chat}
    body["options"] = {"num_predict": tokens, "temperature": 0}
    started, times = time.perf_counter(), []
    with webui.http.stream("POST", "/api/chat/completions", json=body) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                times.append(time.perf_counter())
                last = line
    assert json.loads(last[6:])["usage"]["eval_count"] == tokens
    return time.perf_counter() - started, len(times) / (times[-1] - times[0])


def take_turns(rounds, conditions, switch, work):
    """Each condition's figure for every round. Turns are short and shuffled, because a machine's speed drifts."""
    order, figures = random.Random(1), {condition: [] for condition in conditions}
    for _ in range(rounds):
        for condition in order.sample(conditions, len(conditions)):
            switch(condition)
            # The first request after a switch warms up.
            figures[condition].append(statistics.median(work()[1:]))
    return figures.values()


def compared(name, unit, these, those):
    """The median of the rounds' ratios, with its 95% bootstrap interval."""
    ratios, draw = [this / that for this, that in zip(these, those, strict=True)], random.Random(1)
    cuts = statistics.quantiles((statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(2000)), n=40)
    medians = f"{statistics.median(these):.1f} against {statistics.median(those):.1f} {unit}"
    return name, medians, f"{statistics.median(ratios):.3f} ({cuts[0]:.3f} to {cuts[-1]:.3f})"


def run(folder, arguments):
    with (
        Ollama(folder / "ollama").with_smol() as ollama,
        ScriptedOllama() as scripted,
        OpenWebUI(folder / "webui", ollama.url, ollama.card) as webui,
    ):
        webui.prepare(ollama.url, scripted.url, gpu_sources=f"{scripted.url} = none")
        for function_id, source in ((IDLE_ID, IDLE_FILTER), (LOOKALIKE_ID, LOOKALIKE_FILTER)):
            webui.add_function(function_id, source)
            webui.toggle("/global", function_id)

        def activate(only):
            for row in webui.call("/api/v1/functions/"):
                if row["is_active"] != (row["id"] == only):
                    webui.toggle(function_id=row["id"])

        def one_token():
            return [1000 * timed(webui, SMOL, "Hi", 1)[0] for _ in range(4)]

        on, idle, lookalike, off = take_turns(80, (FUNCTION_ID, IDLE_ID, LOOKALIKE_ID, None), activate, one_token)
        rows = [
            compared("One-token reply, on against off", "ms", on, off),
            compared("A filter that does nothing, against off", "ms", idle, off),
            compared("On against the filter that does nothing", "ms", on, idle),
            compared("A look-alike against the filter that does nothing", "ms", lookalike, idle),
            compared("On against the look-alike", "ms", on, lookalike),
        ]

        def streaming(name, rounds, *request):
            rates = take_turns(
                rounds, (FUNCTION_ID, None), activate, lambda: [timed(webui, *request)[1] for _ in range(2)]
            )
            return compared(name, "tokens/s", *rates)

        rows.append(streaming("Streaming from real Ollama", 50, SMOL, "Tell me a long story.", 40))
        scripted.token_seconds = 0.002
        rows.append(streaming("Streaming from a scripted one", 10, MODEL, "count 1 999", 500))

        def store(count):
            text = ConversationState(context=4096).model_dump_json()
            with closing(sqlite3.connect(webui.state_file)) as database, database:
                database.execute("DELETE FROM documents WHERE key LIKE 'conversation%'")
                stored = [(f"conversation {n:016x}", text, time.time()) for n in range(count)]
                database.executemany("INSERT INTO documents VALUES (?, ?, ?)", stored)

        activate(FUNCTION_ID)
        webui.set_valves(grow_context=True, gpu_sources=f"{scripted.url} = none")
        scripted.token_seconds = 0
        costs = take_turns(
            15, (10_000, 1000), store, lambda: [1000 * timed(webui, MODEL, "Hi", 1, f"local:{n}")[0] for n in range(11)]
        )
        rows.append(compared("10,000 stored conversations against 1,000", "ms", *costs))
    print_table(("Measure", "Median", "Ratio (95% interval)"), rows)
