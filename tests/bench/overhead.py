"""What the filter costs when it has nothing to do."""

import json
import sqlite3
import statistics
import time
from contextlib import closing

from bench.tables import print_table
from gpu_scaler.state import ConversationState
from rig.ollama import SMOL, Ollama
from rig.scripted import MODEL, ScriptedOllama
from rig.webui import OpenWebUI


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


def side_by_side(rounds, switch, work):
    """Medians of two conditions that take turns, so that the machine's moods fall on both."""
    samples = ([], [])
    for number in range(2 * rounds):
        samples[number % 2].extend(work()[1:])
        switch(number % 2 == 0)
    return [statistics.median(values) for values in samples]


def run(folder, arguments):
    with (
        Ollama(folder / "ollama").with_smol() as ollama,
        ScriptedOllama() as scripted,
        OpenWebUI(folder / "webui", ollama.url, ollama.card) as webui,
    ):
        webui.prepare(ollama.url, scripted.url, gpu_sources=f"{scripted.url} = none")

        def on_and_off(name, unit, rounds, times, part, *request):
            on, off = side_by_side(
                rounds, lambda _: webui.toggle(), lambda: [timed(webui, *request)[part] for _ in range(times)]
            )
            scale = 1 if part else 1000
            return name, f"{scale * on:.1f} against {scale * off:.1f} {unit}", f"{on / off:.3f}"

        rows = [
            on_and_off("One-token reply, on against off", "ms", 10, 7, 0, SMOL, "Hi", 1),
            on_and_off("Streaming from real Ollama", "tokens/s", 6, 2, 1, SMOL, "Tell me a long story.", 40),
        ]
        scripted.token_seconds = 0.002
        rows.append(on_and_off("Streaming from a scripted one", "tokens/s", 5, 2, 1, MODEL, "count 1 999", 500))

        def store(many):
            text = ConversationState(context=4096).model_dump_json()
            with closing(sqlite3.connect(webui.state_file)) as database, database:
                database.execute("DELETE FROM documents WHERE key LIKE 'conversation%'")
                stored = [(f"conversation {n:016x}", text, time.time()) for n in range(10_000 if many else 1000)]
                database.executemany("INSERT INTO documents VALUES (?, ?, ?)", stored)

        webui.set_valves(grow_context=True, gpu_sources=f"{scripted.url} = none")
        scripted.token_seconds = 0
        store(False)
        few, many = side_by_side(5, store, lambda: [timed(webui, MODEL, "Hi", 1, f"local:{n}")[0] for n in range(21)])
        rows.append(
            (
                "10,000 stored conversations against 1,000",
                f"{1000 * many:.1f} against {1000 * few:.1f} ms",
                f"{many / few:.3f}",
            )
        )
        webui.admin.install("class Filter:\n    async def inlet(self, body):\n        return body\n")
        rows.insert(1, on_and_off("The same for a filter that does nothing", "ms", 10, 7, 0, SMOL, "Hi", 1))
    print_table(("Measure", "Median", "Ratio"), rows)
