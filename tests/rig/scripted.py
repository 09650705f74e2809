"""A scripted Ollama, for faults that the real one cannot be made to show, and for exact checks at high rates.

Asked "count FIRST LAST", it says those integers, a digit or two to a token, and goes on from a trailing
assistant message. With a card it holds memory there, and crashes as a real runner does. As version 0.30 or later
it plays what the newest Ollama was recorded to answer.
"""

import asyncio
import json
import os
import re
import threading
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from weakref import WeakKeyDictionary

from aiohttp import web

from rig import hollow
from rig.install import BUILT_OLLAMA
from rig.process import free_port
from rig.scripted_loads import ANSWERS, Loaded, computed_load, evicts_others, recorded_fit
from rig.shapes import SHAPES
from vram_estimator.engines import LLAMA_SERVER_SINCE
from vram_estimator.settings import parse_version

MODEL = "counter:latest"
OUT_OF_MEMORY = "an error was encountered while running the model: CUDA error: out of memory"
# The second says a trailing assistant message again, if the model has its own template.
LATER, ECHOING = BUILT_OLLAMA, "0.32.15"
_FOR_EVER_SECONDS = (1 << 63) // 10**9
NONSENSE = {
    "null": "null",
    "another program": '{"status": "ok"}',
    "a list": "[1]",
    "a page": "<html>",
    "deep": "[" * 100_000 + "]" * 100_000,
    "endless": None,
}
# The card knows its holders by process, and several scripted servers may share one.
_held, _ledger = WeakKeyDictionary(), threading.Lock()
NO_RAM = "model requires more system memory (9.5 GiB) than is available (1.0 GiB)"


def counted(first, last):
    return " ".join(map(str, range(first, last + 1)))


@dataclass
class Fault:
    """After `tokens` tokens: an error, or with no text a dropped connection. A `silent` one just ends the reply."""

    text: str = OUT_OF_MEMORY
    tokens: int = 0
    silent: bool = False
    # It is a proxy that drops the connection.
    spares_runner: bool = False
    # Of an error that comes before the first token. A proxy's is a page of HTML.
    status: int = 500

    def as_response(self):
        if self.text.startswith("<html>"):
            return web.Response(text=self.text, content_type="text/html", status=self.status)
        return web.json_response({"error": self.text}, status=self.status)


@dataclass
class Runner:
    """A loaded model."""

    loaded: Loaded
    context: int
    count: int
    batch: int | None
    kept_seconds: float
    used_at: float = 0

    def serves(self, context, count, batch):
        same_batch = batch == self.batch or (batch, self.batch) == (None, 512)
        return context == self.context and same_batch and count in (-1, self.count)

    def listed(self):
        expires_at = datetime.fromtimestamp(self.used_at + self.kept_seconds, UTC).isoformat()
        sizes = {"size": self.loaded.size, "size_vram": self.loaded.size_vram}
        return sizes | {"context_length": self.context, "expires_at": expires_at}


def _seconds(keep_alive):
    number, unit = re.fullmatch(r"(-?\d+)([smh]?)", str(keep_alive)).groups()
    return _FOR_EVER_SECONDS if int(number) < 0 else int(number) * {"m": 60, "h": 3600}.get(unit, 1)


class ThreadedServer:
    """An aiohttp application on loopback, in a thread."""

    host = "127.0.0.1"

    def __init__(self, app, tls=None):
        self.app, self.port, self._tls = app, free_port(), tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self):
        self.loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(self.app, shutdown_timeout=0.1, handler_cancellation=True)
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self._in_loop(self._runner.setup())
        self._in_loop(web.TCPSite(self._runner, self.host, self.port, ssl_context=self._tls).start())
        return self

    def _in_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(20)

    def __exit__(self, *_):
        if self.loop.is_closed():
            return
        self._in_loop(self._runner.cleanup())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


class ScriptedOllama(ThreadedServer):
    def __init__(self, card=None, shape="llama-1b", version="0.24.0"):
        super().__init__(web.Application(client_max_size=1 << 26))
        self.app.router.add_route("*", "/api/{what}", self._handle)
        self.app.router.add_post("/v1/{what}", self._handle)
        self.card, self.version, self._later = card, version, parse_version(version) >= LLAMA_SERVER_SINCE
        self._shapes, self.show = {MODEL: shape}, hollow.show(SHAPES[shape])
        # What its own fit is told to leave free, and whether it is told what other programs hold.
        self.reserve_bytes, self.sees_others, self.has_lost_the_gpu = None, True, False
        self.keep_alive, self.runners = "5m", {}
        # The latest load, and the count that each one asked for.
        self.loaded, self.loads = None, []
        self.faults, self.chats, self.keys = [], [], set()
        self.headers_seen, self.digest_start = set(), 0
        self.token_seconds = self.show_seconds = self.load_seconds = self.listing_seconds = 0
        self.keeps_chats = True
        # A model that starts again, with these words after a few of the same, instead of continuing.
        self.restarts_with = None
        self.tool_call = None
        # As a semaphore, to answer no more at once than Ollama has slots.
        self.slots = nullcontext()
        self.open_streams, self._one_load_at_a_time = 0, asyncio.Lock()
        # By the first number asked for.
        self.attempts = Counter()

    def __exit__(self, *_):
        super().__exit__()
        self.crash()

    def add(self, name, shape):
        """A further model."""
        self._shapes[f"{name}:latest"] = shape

    def _free(self):
        return self.card.get("total") - self.card.used if self.card else 1 << 40

    def _update_ledger(self):
        if self.card:
            held = [runner.loaded.gpu_bytes for runner in self.runners.values()]
            with _ledger:
                _held[self] = sum(size + self.card.get("runtime") for size in held if size)
                on_this_card = (size for server, size in _held.items() if server.card.folder == self.card.folder)
                self.card.set(**{f"pid{os.getpid()}": sum(on_this_card)})

    def _unload(self, name):
        self.runners.pop(name, None)
        self._update_ledger()

    def crash(self):
        self.runners, self.loaded = {}, None
        self._update_ledger()

    def use_own_template(self):
        """The model has no Go template."""
        self.show |= {"template": ANSWERS["show"]["template"]}

    def _fit(self, name, options):
        shape, options = self._shapes[name], options | ({"num_gpu": 0} if self.has_lost_the_gpu else {})
        while self.runners and evicts_others(shape, self.version, options, self._free()):
            self._unload(min(self.runners, key=lambda other: self.runners[other].kept_seconds))
        seen_free = self._free() if self.sees_others else self.card.get("total")
        left_alone = options.get("num_gpu", -1) < 0 and not options.get("num_batch") and self.reserve_bytes is None
        recorded = recorded_fit(shape, options.get("num_ctx", 4096), seen_free) if self._later and left_alone else None
        return recorded or computed_load(shape, self.version, options, seen_free, self.reserve_bytes)

    async def _runner_for(self, name, body):
        """None if the load fails."""
        options = body.get("options") or {}
        wanted = options.get("num_ctx", 4096), options.get("num_gpu", -1), options.get("num_batch")
        async with self._one_load_at_a_time:
            if not (name in self.runners and self.runners[name].serves(*wanted)):
                self._unload(name)
                self.loads.append(wanted[1])
                await asyncio.sleep(self.load_seconds)
                loaded = self._fit(name, options)
                # llama-server also computes as it loads.
                working_bytes = self.card.get("scratch") if self._later and self.card and loaded.gpu_bytes else 0
                if loaded.gpu_bytes + working_bytes > self._free():
                    return None
                self.loaded, self.runners[name] = loaded, Runner(loaded, *wanted, _seconds(self.keep_alive))
                self._update_ledger()
        runner = self.runners[name]
        runner.used_at = time.time()
        if body.get("keep_alive") is not None:
            runner.kept_seconds = _seconds(body["keep_alive"])
        return runner

    def _failed_load(self):
        older = {"error": "llama runner process has terminated: cudaMalloc failed"}
        return web.json_response(ANSWERS["failed load"]["lines"][0] if self._later else older, status=500)

    def _listing(self, what):
        numbered = enumerate(self._shapes, self.digest_start)
        rows = {name: {"name": name, "model": name, "digest": f"{n:064}"} for n, name in numbered}
        if what == "ps":
            return {"models": [rows[name] | runner.listed() for name, runner in self.runners.items()]}
        return {"version": self.version} if what == "version" else {"models": list(rows.values())}

    def _shown(self, name, is_verbose):
        shown = self.show if name == MODEL else hollow.show(SHAPES[self._shapes[name]])
        if is_verbose or parse_version(self.version) < (0, 40):
            return shown
        return {key: value for key, value in shown.items() if key != "tensors"}

    async def _handle(self, request):
        self.keys.add(request.headers.get("Authorization"))
        self.headers_seen.update(request.headers.values())
        what, body = request.match_info["what"], json.loads(await request.read() or "{}")
        if what == "ps" and self.listing_seconds:
            await asyncio.sleep(self.listing_seconds)
        if what in ("ps", "tags", "version"):
            return web.json_response(self._listing(what))
        if (name := body["model"] if ":" in body["model"] else f"{body['model']}:latest") not in self._shapes:
            return web.json_response({"error": f"model '{name}' not found"}, status=404)
        if what == "show":
            await asyncio.sleep(self.show_seconds)
            return web.json_response(self._shown(name, body.get("verbose")))
        if body.get("keep_alive") == 0:
            self._unload(name)
        elif body.get("_debug_render_only"):
            # llama-server leaves a trailing assistant message open.
            rendered = "".join(message["content"] for message in body["messages"])
            return web.json_response({"_debug_info": {"rendered_template": rendered}})
        elif body.get("input"):
            return await self._embed(name, body)
        elif body.get("messages") or body.get("prompt"):
            self.open_streams += 1
            try:
                async with self.slots:
                    return await self._chat(request, name, body)
            finally:
                self.open_streams -= 1
        elif not await self._runner_for(name, body):
            return self._failed_load()
        return web.json_response({"done": True})

    async def _embed(self, name, body):
        runner = await self._runner_for(name, body)
        if runner and not (runner.loaded.size_vram and self.card and self._free() < self.card.get("scratch")):
            return web.json_response({"embeddings": [[1.0, 0.0]]})
        self._unload(name)
        return web.json_response({"error": OUT_OF_MEMORY}, status=500)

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
        if self.version == ECHOING and "template" in self.show and history[-1]["role"] == "assistant" and messages:
            messages[0]["content"] = said + messages[0]["content"]
        if self.tool_call and not any(message["role"] == "tool" for message in history):
            messages.append({"content": "", "tool_calls": [{"function": self.tool_call}]})
        return messages[: body.get("options", {}).get("num_predict")]

    async def _between_tokens(self):
        await asyncio.sleep(self.token_seconds)

    def _durations(self, tokens):
        return {}

    async def _chat(self, request, name, body):
        self.chats += [body] if self.keeps_chats else []
        fault = self.faults.pop(0) if self.faults else None
        if not (runner := await self._runner_for(name, body)):
            return self._failed_load()
        messages, streams = self._messages(body), body.get("stream", True)
        response, end = web.StreamResponse(), {"done": True, "done_reason": "stop", "eval_count": len(messages)}

        async def send(line):
            if not response.prepared:
                await response.prepare(request)
            await response.write(json.dumps({"model": name} | line).encode() + b"\n")

        for index, message in enumerate([*messages, None]):
            await self._between_tokens()
            computes = self.card and runner.loaded.size_vram and index % 4 == 0
            if (computes and self._free() < self.card.get("scratch")) or name not in self.runners:
                fault = Fault(tokens=index)
            if fault and fault.silent and index >= fault.tokens:
                await response.prepare(request)
                return response
            if fault and index >= fault.tokens:
                if self.runners.get(name) is runner and fault.text in ("", OUT_OF_MEMORY) and not fault.spares_runner:
                    self._unload(name)
                if not fault.text:
                    request.transport.close()
                elif response.prepared:
                    await send({"error": fault.text})
                return response if response.prepared else fault.as_response()
            if message and streams:
                await send({"message": {"role": "assistant"} | message, "done": False})
        text = "" if streams else "".join(message["content"] for message in messages)
        last = (
            end
            | self._durations(len(messages))
            | {"message": {"role": "assistant", "content": text}, "prompt_eval_count": 10}
        )
        if not streams:
            return web.json_response({"model": name} | last)
        await send(last)
        return response


class Babbler(ThreadedServer):
    """Gives every request the same `body`, or with None one that never ends. It counts what it got rid of."""

    def __init__(self, body, status=200, headers=None):
        super().__init__(web.Application())
        self.app.router.add_route("*", "/{path:.*}", self._answer)
        self._body, self._status, self._headers, self.sent_bytes = body, status, headers, 0
        self.paths = []

    async def _answer(self, request):
        self.paths.append(request.path)
        if self._body is not None:
            return web.Response(text=self._body, status=self._status, content_type="application/json")
        await (response := web.StreamResponse(status=self._status, headers=self._headers)).prepare(request)
        while True:
            await response.write(piece := b"0" * (1 << 20))
            self.sent_bytes += len(piece)


class Exporter(ThreadedServer):
    """Serves a card's ledger as nvidia_gpu_exporter would, or for an `amd` one node_exporter, or any other `page`."""

    def __init__(self, card=None, amd=False):
        super().__init__(web.Application())
        self.app.router.add_get("/metrics", self._metrics)
        self.card, self.page, self.delay_seconds = card, None, 0
        self._amd, self.scrapes = amd, 0

    async def _metrics(self, _):
        self.scrapes += 1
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
