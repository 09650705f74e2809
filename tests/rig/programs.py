"""Other programs on the simulated card: a game, and stand-ins for ComfyUI and Automatic1111.

No package carries either generator. These answer the routes that Open WebUI and the filter use as their source does,
and take their memory in the ledger.
"""

import asyncio
import base64
import json
import threading
import time
import uuid

import httpx
from aiohttp import web

from rig.card import GIB, MIB
from rig.scripted import ThreadedServer

PICTURE = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
_ledger = threading.Lock()


class Holder:
    """A part of the ledger's `other`."""

    def __init__(self, card):
        self.card, self.held, self.refusals = card, 0, 0

    def hold(self, size):
        """Whether it got the memory. On Windows it always does."""
        with _ledger:
            if not self.card.get("windows") and size - self.held > self.card.get("total") - self.card.used:
                self.refusals += 1
                return False
            self.card.set(other=max(0, self.card.get("other") + size - self.held))
            self.held = size
            return True


class Game(Holder):
    def grow_to(self, size, per_second=256 * MIB, steps_per_second=2):
        started, first = time.monotonic(), self.held
        for step in range(1, -(-(size - first) * steps_per_second // per_second) + 1):
            time.sleep(max(0, started + step / steps_per_second - time.monotonic()))
            self.hold(min(size, first + step * per_second // steps_per_second))


class _Generator(ThreadedServer):
    """It keeps its checkpoint after a job, and needs some more during one."""

    def __init__(self, card, size=7 * GIB, authorization=None):
        @web.middleware
        async def check_login(request, handler):
            is_let_in = authorization is None or request.headers.get("Authorization") == authorization
            return await handler(request) if is_let_in else web.Response(status=401)

        super().__init__(web.Application(middlewares=[check_login]))
        self.memory, self.size, self.job_seconds = Holder(card), size, 0.5
        # How long it reads its checkpoint from the disk before it takes any memory.
        self.reading_seconds = 0
        self.jobs = self.drawn = self.freed = self.running = 0
        self.is_broken, self._one_at_a_time = False, asyncio.Lock()
        self.out_of_memory = "torch.OutOfMemoryError", "Allocation on device"

    def __exit__(self, *_):
        super().__exit__()
        self.memory.hold(0)

    def _routes(self, **answers):
        for path, answer in answers.items():

            async def handle(request, answer=answer):
                found = await answer(request) if asyncio.iscoroutinefunction(answer) else answer()
                return found if isinstance(found, web.StreamResponse) else web.json_response(found)

            self.app.router.add_route("*", path, handle)

    @property
    def _free(self):
        """On Windows, CUDA's figure leaves out other processes."""
        card = self.memory.card
        return max(0, card.get("total") - (self.memory.held if card.get("windows") else card.used))

    async def _draw(self):
        """The error's type and its words, if it fails."""
        self.jobs, self.running = self.jobs + 1, self.running + 1
        try:
            async with self._one_at_a_time:
                if self.is_broken:
                    return "RuntimeError", "mat1 and mat2 shapes cannot be multiplied"
                await asyncio.sleep(self.reading_seconds)
                if not self.memory.hold(self.size + self.size // 14):
                    return self.out_of_memory
                await asyncio.sleep(self.job_seconds)
                self.memory.hold(self.size)
                self.drawn += 1
                return None
        finally:
            self.running -= 1


class ComfyUI(_Generator):
    WORKFLOW = json.dumps({"1": {"class_type": "SaveImage", "inputs": {}}})
    device = "cuda"
    # Its default with NVIDIA: the weights lie outside PyTorch, which counts only a small pool.
    has_dynamic_vram = True
    refuses_workflows = False
    lets_go, asked_to_free, freeing_seconds = True, False, 0.3

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._sockets, self._history, self._tasks = {}, {}, set()
        routes = {
            "/system_stats": self._stats,
            "/queue": lambda: {"queue_running": [[0]] * self.running, "queue_pending": []},
            "/free": self._flag_to_free,
            "/ws": self._socket,
            "/prompt": self._prompt,
            "/history": self._latest_jobs,
            "/history/{id}": lambda: self._history,
            "/view": lambda: web.Response(body=PICTURE, content_type="image/png"),
            "/api/upload/image": lambda: {"name": "given.png"},
        }
        self._routes(**routes)

    def settings(self, key=""):
        common = {"BASE_URL": self.url, "API_KEY": key, "WORKFLOW": self.WORKFLOW, "WORKFLOW_NODES": []}
        named = {f"{use}COMFYUI_{name}": value for name, value in common.items() for use in ("", "IMAGES_EDIT_")}
        return named | {"IMAGE_GENERATION_ENGINE": "comfyui", "IMAGE_EDIT_ENGINE": "comfyui", "ENABLE_IMAGE_EDIT": True}

    def order_in_its_own_page(self):
        httpx.post(f"{self.url}/prompt", json={"client_id": "its page"}, trust_env=False).raise_for_status()

    def _stats(self):
        sizes = {"vram_total": self.memory.card.get("total"), "vram_free": self._free}
        counted = (
            min(self.memory.held, (64 if self.running else 32) * MIB) if self.has_dynamic_vram else self.memory.held
        )
        device = sizes | {"type": self.device, "torch_vram_total": counted, "torch_vram_free": 0}
        return {"system": {"os": "win32" if self.memory.card.get("windows") else "linux"}, "devices": [device]}

    async def _latest_jobs(self, request):
        return dict(list(self._history.items())[-int(request.query.get("max_items", 0)) :])

    def _later(self, work):
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _flag_to_free(self, _):
        async def between_jobs():
            await asyncio.sleep(self.freeing_seconds)
            async with self._one_at_a_time:
                self.freed += self.memory.hold(0)

        self.asked_to_free = True
        if self.lets_go:
            self._later(between_jobs())
        return web.Response()

    async def _socket(self, request):
        self._sockets[request.query["clientId"]] = socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for _ in socket:
            pass
        return socket

    async def _prompt(self, request):
        client, job = (await request.json())["client_id"], uuid.uuid4().hex
        if self.refuses_workflows:
            self.jobs += 1
            error = {"type": "prompt_outputs_failed_validation", "message": "Prompt outputs failed validation"}
            return web.json_response({"error": error, "node_errors": {}}, status=400)

        async def execute():
            error = await self._draw()
            outputs = {} if error else {"1": {"images": [{"filename": "a.png", "subfolder": "", "type": "output"}]}}
            messages = [["execution_start", {"prompt_id": job}]]
            if error:
                details = {"exception_type": error[0], "exception_message": error[1]}
                messages.append(["execution_error", details | {"current_inputs": {"text": ["out of memory"]}}])
            self._history[job] = {"outputs": outputs, "status": {"completed": not error, "messages": messages}}
            if socket := self._sockets.pop(client, None):
                await socket.send_json({"type": "executing", "data": {"node": None, "prompt_id": job}})

        self._later(execute())
        return {"prompt_id": job}


class Automatic1111(_Generator):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._is_unloaded = False
        routes = {
            "options": lambda: {"sd_model_checkpoint": "any"},
            "memory": self._memory,
            "progress": lambda: {"progress": 0, "state": {"job_count": self.running, "job": ""}},
            "unload-checkpoint": self._unload,
            "reload-checkpoint": self._reload,
            "txt2img": self._txt2img,
        }
        self._routes(**{f"/sdapi/v1/{name}": answer for name, answer in routes.items()})

    def settings(self, key=""):
        named = {"AUTOMATIC1111_BASE_URL": self.url, "AUTOMATIC1111_API_AUTH": key}
        return named | {"IMAGE_GENERATION_ENGINE": "automatic1111"}

    def _memory(self):
        system = {"total": self.memory.card.get("total"), "free": self._free}
        events = {"oom": self.memory.refusals}
        return {"cuda": {"system": system, "reserved": {"current": self.memory.held}, "events": events}}

    def _unload(self):
        assert not self.running, "this takes no lock, and would wreck the job"
        self.freed, self._is_unloaded = self.freed + self.memory.hold(0), True
        return {}

    def _reload(self):
        self._is_unloaded = not self.memory.hold(self.size)
        return web.json_response({}, status=500 if self._is_unloaded else 200)

    async def _txt2img(self, _):
        if error := ("RuntimeError", "no checkpoint") if self._is_unloaded else await self._draw():
            return web.json_response({"error": error[0], "errors": error[1]}, status=500)
        return {"images": [base64.b64encode(PICTURE).decode()], "info": "{}"}
