"""Plays a trace through real Open WebUI to real Ollama. Nobody waits here, so there is no cool-down either."""

from collections import Counter
from dataclasses import replace

from differential import ollama, traces
from differential.footprint import Footprint
from differential.players import REPLY_TOKENS, Ask, Played
from differential.verdict import harms
from rig import hollow
from rig.ollama import Ollama
from rig.page import Page
from rig.shapes import SHAPES


def real_trace(seed, **choices):
    """One card and one message at a time, without what cannot be staged: accidents, and a header that lies."""
    trace = traces.trace_for(seed, length=(length := 8), **choices)

    def staged(scene):
        model = scene.messages[0].model
        # With no filter and no reading, a count that is far too high could hang Ollama.
        model = replace(model, error=0, num_gpu=None if model.num_gpu else model.num_gpu)
        return replace(scene, is_ordered=False, messages=(traces.Message(model, scene.messages[0].conversation),))

    scenes = tuple(map(staged, trace.scenes[:length]))
    return replace(trace, layout=traces.Layout.ONE_CARD, has_a_pin=False, scenes=scenes)


def _name(model):
    return f"{model.name.removesuffix(':latest')}-{model.shape}"


def _seconds_in_life(version, model, layout, loads):
    """The loads and the layers are real, and are priced as the Ollama in memory prices its own."""
    footprint = Footprint(version, model.shape, model.context)
    token_seconds = ollama.Runner(layout, (), 0, 0, footprint).token_seconds
    return loads * (ollama.LOAD_SECONDS + ollama.disk_seconds(footprint)) + REPLY_TOKENS * token_seconds


def _scene(page, server, scene, layers):
    model = scene.messages[0].model
    card, wanted = server.card, scene.desktop_bytes + scene.game_bytes
    card.set(other=wanted if card.get("windows") else min(wanted, card.get("total") - card.held))
    server.mark()
    options = {"num_ctx": model.context} | ({} if model.num_gpu is None else {"num_gpu": model.num_gpu})
    reply = page.chat(name := f"{_name(model)}:latest", **hollow.SHORT_REPLY, **hollow.QUICK_LOAD, **options).ask("Hi")
    after = server.resident()
    # The log tells only of the latest load, which may have been another model's.
    layers[model] = server.layers if server.loads else layers.get(model, 0)
    layout = ollama.Layout(layers[model], (after[name]["size_vram"] if name in after else 0,), 0, 0)
    seconds = _seconds_in_life(server.http.get("/api/version").json()["version"], model, layout, len(server.loads))
    counts = Counter(loads=len(server.loads), seconds=seconds, crashes=server.crashes, spills=bool(card.spilled))
    return Played([Ask(is_whole=reply.whole, layout=layout, spilled=card.spilled)], counts=counts)


def _play(trace, webui, card, folder, models, is_filtered):
    card.reset(trace.cards_bytes[0])
    card.set(runtime=trace.driver_bytes, scratch=trace.scratch_bytes, windows=trace.spills)
    settings = {"OLLAMA_NUM_PARALLEL": trace.slots, "OLLAMA_KEEP_ALIVE": "1h", "OLLAMA_KV_CACHE_TYPE": trace.cache_type}
    if trace.cache_type != "f16":
        settings["OLLAMA_FLASH_ATTENTION"] = 1
    with Ollama(folder, hollow=True, models=models, card=card, **settings) as server:
        webui.prepare(server.url, cooldown_seconds=0, gpu_sources="" if trace.has_sensor else f"{server.url} = none")
        if not is_filtered:
            webui.toggle()
        with Page(webui) as page:
            layers = {}
            return [_scene(page, server, scene, layers) for scene in trace.scenes]


def compare(trace, webui, card, folder, models):
    """The scenes with no filter, those with it, and the harms. A rough trace lacks the quiet end that some need."""
    for model in trace.models:
        hollow.install(_name(model), models, SHAPES[model.shape])
    # Whom Ollama evicts depends on its timing too, so a harm counts if it is seen twice.
    for _ in range(2):
        plain, filtered = (_play(trace, webui, card, folder, models, is_filtered) for is_filtered in (False, True))
        found = [harm for harm in harms(trace, plain, filtered) if harm not in ("does not settle", "stays slow")]
        if not found:
            break
    return plain, filtered, found
