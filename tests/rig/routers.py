"""Programs that start a llama-server for each model, on the simulated card."""

import asyncio
import json

import httpx
from aiohttp import web

from rig import hollow, install
from rig.process import Server
from rig.programs import Holder
from rig.scripted import ThreadedServer


class LlamaRouter(Server):
    """The real one, with hollow models."""

    def __init__(self, folder, card, models, *names, arguments=()):
        super().__init__(folder)
        programs, env = install.llama_cpp(install.USES_LLAMA_SERVER)
        sections = (
            f"[{name}]\nmodel = {hollow.install(name, models)}\nctx-size = 4096\nparallel = 1\n" for name in names
        )
        (presets := folder / "presets.ini").write_text("".join(sections))
        self.command = [programs / "llama-server", "--host", "127.0.0.1", "--port", self.port, "--offline"]
        self.command += ["-dev", "CUDA0", "--no-warmup", "--models-preset", presets, *arguments]
        self.env = env | {"VGPU_DIR": card.folder, "VGPU_HOLLOW": 1, "LD_PRELOAD": install.zeros()}
        self.env |= {"LLAMA_CACHE": folder / "cache"}
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def ready(self):
        return super().ready() and self.http.get("/models").is_success

    def loaded(self):
        return [
            model["id"] for model in self.http.get("/models").json()["data"] if model["status"]["value"] == "loaded"
        ]

    def ask(self, name):
        body = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "temperature": 0}
        return self.http.post("/v1/chat/completions", json=body).is_success


class LlamaSwap(ThreadedServer):
    """A stand-in that follows its source. Its one model takes `size`, or what is free."""

    MODEL = "org/swapped"

    def __init__(self, card, size):
        super().__init__(web.Application())
        self.memory, self._size, self.is_answering = Holder(card), size, False
        # Of /slots: 429 at its limit of requests, and 404 from a server other than llama.cpp's.
        self.slots_status, self.has_events, self.unloads = 200, True, 0
        self.app.router.add_get("/running", self._running)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_get("/api/events", self._events)
        self.app.router.add_post(f"/api/models/unload/{self.MODEL}", self._unload)
        self.app.router.add_get(f"/upstream/{self.MODEL}/{{path}}", self._upstream)

    def __exit__(self, *_):
        super().__exit__()
        self.memory.hold(0)

    def start_model(self):
        card = self.memory.card
        self.memory.hold(self.memory.held or min(self._size, card.get("total") - card.used - (1 << 30)))

    async def _running(self, _):
        return web.json_response({"running": [{"model": self.MODEL, "state": "ready"}] * bool(self.memory.held)})

    async def _models(self, _):
        roles = {
            self.MODEL: {"type": "model", "aliases": ["listed-alias", "alias"]},
            "listed-alias": {"type": "alias", "modelID": self.MODEL},
            "nas/large": {"type": "peer", "peerID": "nas"},
        }
        return web.json_response({"data": [{"id": name, "meta": {"llamaswap": role}} for name, role in roles.items()]})

    async def _events(self, request):
        if not self.has_events:
            return web.Response(status=404)
        flying = [{"model": "another"}, *[{"model": self.MODEL}] * self.is_answering]
        await (response := web.StreamResponse()).prepare(request)
        for kind, data in (("modelStatus", []), ("inflight", {"operation": "snapshot", "requests": flying})):
            await response.write(
                f"event:message\ndata:{json.dumps({'type': kind, 'data': json.dumps(data)})}\n\n".encode()
            )
        await asyncio.Event().wait()

    async def _unload(self, _):
        self.unloads += 1
        assert not self.is_answering, "this would cut the reply off"
        self.memory.hold(0)
        return web.Response(text="OK")

    async def _upstream(self, request):
        self.start_model()
        is_slots = request.match_info["path"] == "slots"
        if is_slots and self.slots_status != 200:
            return web.Response(status=self.slots_status)
        return web.json_response([{"id": 0, "is_processing": self.is_answering}] if is_slots else {"status": "ok"})
