"""A scripted Ollama, for faults that the real one cannot be made to show, and for exact checks at high rates.

Asked "count FIRST LAST", it says those integers, a digit or two to a token, and goes on from a trailing
assistant message. With a card it holds memory there, and crashes as a real runner does. As version 0.30 or later
it plays what Ollama 0.32.15 was recorded to answer.
"""

import asyncio
import json
import os
import re
import threading
from collections import Counter
from dataclasses import dataclass

from aiohttp import web

from rig import hollow
from rig.process import free_port
from rig.scripted_loads import ANSWERS, computed_load, recorded_fit
from rig.shapes import SHAPES
from vram_estimator import profile_from_show
from vram_estimator.settings import LLAMA_SERVER_SINCE, parse_version

MODEL = "counter:latest"
OUT_OF_MEMORY = "an error was encountered while running the model: CUDA error: out of memory"
LATER = ANSWERS["version"]
NO_RAM = "model requires more system memory (9.5 GiB) than is available (1.0 GiB)"


def counted(first, last):
    return " ".join(map(str, range(first, last + 1)))


@dataclass
class Fault:
    """After `tokens` tokens: an error, or with no text a dropped connection. A `silent` one just ends the reply."""

    text: str = OUT_OF_MEMORY
    tokens: int = 0
    silent: bool = False


class ThreadedServer:
    """An aiohttp application on loopback, in a thread."""

    def __init__(self, app, tls=None):
        self.app, self.port, self._tls = app, free_port(), tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self):
        self.loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(self.app, shutdown_timeout=0.1, handler_cancellation=True)
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self._in_loop(self._runner.setup())
        self._in_loop(web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self._tls).start())
        return self

    def _in_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(20)

    def __exit__(self, *_):
        self._in_loop(self._runner.cleanup())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


class ScriptedOllama(ThreadedServer):
    def __init__(self, card=None, shape="llama-1b", version="0.24.0"):
        super().__init__(web.Application(client_max_size=1 << 26))
        self.app.router.add_route("*", "/api/{what}", self._handle)
        self.card, self.version, self.show = card, version, hollow.show(SHAPES[shape])
        self._profile = profile_from_show(self.show)
        self._shape, self._later = shape, parse_version(version) >= LLAMA_SERVER_SINCE
        # What its own fit is told to leave free, and whether it is told what other programs hold.
        self.reserve_bytes, self.sees_others = None, True
        self.loaded = None
        self.faults, self.chats, self.loads, self.keys = [], [], [], set()
        self.token_seconds = self.show_seconds = 0
        # A model that starts again, with these words after a few of the same, instead of continuing.
        self.restarts_with = None
        self.tool_call = None
        self.open_streams, self._loaded = 0, None
        # By the first number asked for.
        self.attempts = Counter()

    def _free(self):
        return self.card.get("total") - self.card.used if self.card else 1 << 40

    def _hold(self, size):
        if self.card:
            self.card.set(**{f"pid{os.getpid()}": size and size + self.card.get("runtime")})

    def crash(self):
        self._loaded = self.loaded = None
        self._hold(0)

    def use_own_template(self):
        """The model has no Go template, so that from 0.30 on a trailing assistant message comes back first."""
        self.show |= {"template": ANSWERS["show"]["template"]}

    def _reuses(self, context, count, batch):
        if not self._loaded or self._loaded["context_length"] != context:
            return False
        same_batch = batch == self._loaded["num_batch"] or (batch, self._loaded["num_batch"]) == (None, 512)
        return same_batch and count in (-1, self._loaded["num_gpu"])

    def _load(self, options):
        context, count, batch = options.get("num_ctx", 4096), options.get("num_gpu", -1), options.get("num_batch")
        if self._reuses(context, count, batch):
            return True
        self.crash()
        self.loads.append(count)
        seen_free = self._free() if self.sees_others else self.card.get("total")
        as_recorded = self._later and count < 0 and not batch and self.reserve_bytes is None
        loaded = recorded_fit(self._shape, context, seen_free) if as_recorded else None
        loaded = loaded or computed_load(self._profile, self.version, options, seen_free, self.reserve_bytes)
        # llama-server also computes as it loads.
        working_bytes = self.card.get("scratch") if self._later and self.card and loaded.gpu_bytes else 0
        if loaded.gpu_bytes + working_bytes > self._free():
            return False
        self._hold(loaded.gpu_bytes)
        self.loaded, listed = loaded, {"size": loaded.size, "size_vram": loaded.size_vram, "context_length": context}
        self._loaded = listed | {"num_gpu": count, "num_batch": batch}
        return True

    def _failed_load(self):
        older = {"error": "llama runner process has terminated: cudaMalloc failed"}
        return web.json_response(ANSWERS["failed load"]["lines"][0] if self._later else older, status=500)

    async def _handle(self, request):
        self.keys.add(request.headers.get("Authorization"))
        what, listed = request.match_info["what"], {"name": MODEL, "model": MODEL, "digest": "0" * 64}
        body = json.loads(await request.read() or "{}")
        if what == "show":
            await asyncio.sleep(self.show_seconds)
        elif body.get("keep_alive") == 0:
            self.crash()
        elif body.get("_debug_render_only"):
            # llama-server leaves a trailing assistant message open.
            rendered = "".join(message["content"] for message in body["messages"])
            return web.json_response({"_debug_info": {"rendered_template": rendered}})
        elif what in ("chat", "generate") and (body.get("messages") or body.get("prompt")):
            self.open_streams += 1
            try:
                return await self._chat(request, body)
            finally:
                self.open_streams -= 1
        elif what == "generate" and not self._load(body.get("options") or {}):
            return self._failed_load()
        loaded = [listed | self._loaded] if self._loaded else []
        replies = {"version": {"version": self.version}, "tags": {"models": [listed]}, "ps": {"models": loaded}}
        return web.json_response((replies | {"show": self.show}).get(what, {"done": True}))

    def _messages(self, body):
        history = body.get("messages") or [{"role": "user", "content": body["prompt"]}]
        asked = next(message["content"] for message in reversed(history) if message["role"] == "user")
        first, last = map(int, found.groups()) if (found := re.search(r"count (\d+) (\d+)", asked)) else (1, 3)
        self.attempts[first] += 1
        text = counted(first, last)
        if history[-1]["role"] == "assistant":
            said = history[-1]["content"]
            assert text.startswith(said), "asked to continue something that was never said"
            text = text[len(said) :] if self.restarts_with is None else text[:30] + self.restarts_with
        messages = [{"content": token} for token in re.findall(r" ?[^ ]{1,2}", text)]
        if self._later and "template" in self.show and history[-1]["role"] == "assistant" and messages:
            messages[0]["content"] = said + messages[0]["content"]
        if self.tool_call and not any(message["role"] == "tool" for message in history):
            messages.append({"content": "", "tool_calls": [{"function": self.tool_call}]})
        return messages[: body.get("options", {}).get("num_predict")]

    async def _chat(self, request, body):
        self.chats.append(body)
        fault = self.faults.pop(0) if self.faults else None
        if not self._load(body.get("options") or {}):
            return self._failed_load()
        runner, messages, streams = self._loaded, self._messages(body), body.get("stream", True)
        response, end = web.StreamResponse(), {"done": True, "done_reason": "stop", "eval_count": len(messages)}

        async def send(line):
            if not response.prepared:
                await response.prepare(request)
            await response.write(json.dumps({"model": MODEL} | line).encode() + b"\n")

        for index, message in enumerate([*messages, None]):
            await asyncio.sleep(self.token_seconds)
            starved = self.card and runner["size_vram"] and index % 4 == 0 and self._free() < self.card.get("scratch")
            if starved or (self._loaded is None and runner):
                fault = Fault(tokens=index)
            if fault and fault.silent and index >= fault.tokens:
                await response.prepare(request)
                return response
            if fault and index >= fault.tokens:
                if self._loaded is runner and fault.text in ("", OUT_OF_MEMORY):
                    self.crash()
                if not fault.text:
                    request.transport.close()
                elif response.prepared:
                    await send({"error": fault.text})
                return response if response.prepared else web.json_response({"error": fault.text}, status=500)
            if message and streams:
                await send({"message": {"role": "assistant"} | message, "done": False})
        text = "" if streams else "".join(message["content"] for message in messages)
        last = end | {"message": {"role": "assistant", "content": text}, "prompt_eval_count": 10}
        if not streams:
            return web.json_response({"model": MODEL} | last)
        await send(last)
        return response


class Exporter(ThreadedServer):
    """Serves a card's ledger as nvidia_gpu_exporter would, or for an `amd` one node_exporter, or any other `page`."""

    def __init__(self, card=None, amd=False):
        super().__init__(web.Application())
        self.app.router.add_get("/metrics", self._metrics)
        self.card, self.page, self.delay_seconds = card, None, 0
        self._amd = amd

    async def _metrics(self, _):
        await asyncio.sleep(self.delay_seconds)
        if self.page is not None:
            return web.Response(text=self.page)
        total, used = self.card.get("total"), self.card.used
        if self._amd:
            figures = {"size": total, "used": used}
            return web.Response(
                text="".join(f'node_drm_memory_vram_{k}_bytes{{card="card0"}} {v}\n' for k, v in figures.items())
            )
        figures = {"total": total, "used": used, "free": total - used}
        return web.Response(
            text="".join(f'nvidia_smi_memory_{k}_bytes{{uuid="0"}} {v:e}\n' for k, v in figures.items())
        )
