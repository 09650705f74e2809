"""Plays a trace through real Open WebUI to real Ollama. Nobody waits here, so there is no cool-down either."""

from dataclasses import replace

from differential.players import Turn
from differential.traces import Accident, trace_for
from differential.verdict import harms
from rig import hollow
from rig.ollama import Ollama
from rig.page import Page
from rig.shapes import SHAPES


def real_trace(seed, **choices):
    """Without what cannot be staged: accidents, a header that lies, and the long quiet end."""
    trace = trace_for(seed, length=(length := 8), **choices)
    messages = (replace(m, model=replace(m.model, error=0), accident=Accident.NONE) for m in trace.messages[:length])
    # With no filter and no reading, a count that is far too high could hang Ollama.
    safe = (replace(m, model=replace(m.model, num_gpu=None)) if m.model.num_gpu else m for m in messages)
    return replace(trace, messages=tuple(safe))


def _name(model):
    return f"{model.name.removesuffix(':latest')}-{model.shape}"


def _turn(page, server, message):
    model, before = message.model, set(server.resident())
    server.card.set(other=min(message.other_bytes, server.card.get("total") - server.card.held))
    server.mark()
    options = {"num_ctx": model.context} | ({} if model.num_gpu is None else {"num_gpu": model.num_gpu})
    reply = page.chat(name := f"{_name(model)}:latest", **hollow.SHORT_REPLY, **hollow.QUICK_LOAD, **options).ask("Hi")
    after = server.resident()
    listed_bytes = after[name]["size_vram"] if name in after else 0
    failures = server.crashes or int(not reply.whole)
    return Turn(reply.whole, server.layers, listed_bytes, len(server.loads), len(before - set(after)), failures, False)


def _play(trace, webui, card, folder, models, is_filtered):
    card.reset(trace.total_bytes)
    card.set(runtime=trace.driver_bytes, scratch=trace.scratch_bytes)
    settings = {"OLLAMA_NUM_PARALLEL": trace.slots, "OLLAMA_KEEP_ALIVE": "1h", "OLLAMA_KV_CACHE_TYPE": trace.cache_type}
    if trace.cache_type != "f16":
        settings["OLLAMA_FLASH_ATTENTION"] = 1
    with Ollama(folder, hollow=True, models=models, card=card, **settings) as server:
        webui.prepare(server.url, cooldown_seconds=0, gpu_sources="" if trace.has_sensor else f"{server.url} = none")
        if not is_filtered:
            webui.toggle()
        turns, layers = [], {}
        with Page(webui) as page:
            for message in trace.messages:
                turn = _turn(page, server, message)
                # The log tells only of the latest load, which may have been another model's.
                layers[message.model] = turn.layers if turn.loads else layers.get(message.model, 0)
                turns.append(replace(turn, layers=layers[message.model]))
        return turns


def compare(trace, webui, card, folder, models):
    """The turns with no filter, those with it, and the harms."""
    for model in trace.models:
        hollow.install(_name(model), models, SHAPES[model.shape])
    # Whom Ollama evicts depends on its timing too, so a harm counts if it is seen twice.
    for _ in range(2):
        plain, filtered = (_play(trace, webui, card, folder, models, is_filtered) for is_filtered in (False, True))
        if not (found := harms(trace, plain, filtered)):
            break
    return plain, filtered, found
