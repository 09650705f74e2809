"""What the service's HTTP client and local sensor reach in a trace: the Ollamas in memory, their cards, an exporter."""

import json
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

import httpx

from differential.ollama import OllamaError
from gpu_scaler.core.memory.cards import Card

EXPORTER = "http://nas:9835/metrics"


@dataclass
class _Response:
    status_code: int
    # The whole body, or its first piece.
    first: bytes
    rest: object = None
    headers = httpx.Headers()

    @property
    def is_success(self):
        return self.status_code == 200

    @property
    def is_server_error(self):
        return self.status_code >= 500

    async def aiter_bytes(self):
        yield self.first
        if self.rest:
            async for piece in self.rest:
                yield piece


def _line(data):
    return json.dumps(data).encode() + b"\n"


async def _chat_lines(ollama, body, ask):
    has_begun = False
    try:
        async with aclosing(ollama.chat(body, ask)) as words:
            async for word in words:
                has_begun = True
                yield _line({"message": {"role": "assistant", "content": word}, "done": False})
    except ConnectionError:
        raise httpx.ReadError("connection reset") from None
    except OllamaError as error:
        if not has_begun:
            raise
        yield _line({"error": str(error)})
    else:
        counts = {"prompt_eval_count": ask.prompt_tokens, "eval_count": ask.tokens}
        counts["eval_duration"] = int(1e9 * ask.tokens * ask.token_seconds)
        yield _line({"message": {"role": "assistant", "content": ""}, "done": True, "done_reason": "stop"} | counts)


class Network:
    def __init__(self, home, version):
        self._home, self._version = home, version

    def _answer(self, ollama, path, body):
        if path == "show":
            return {"tensors": True, "shape": ollama.models[body["model"]].shape}
        if path in ("ps", "tags"):
            return getattr(ollama, path)()
        if path == "version":
            return {"version": self._version}
        if body.get("keep_alive") == 0:
            ollama.evicted[body["model"]] += body["model"] in ollama.runners
            ollama.unload(body["model"])
            return {}
        if body.get("_debug_render_only"):
            return {"_debug_info": {"rendered_template": "".join(each["content"] for each in body["messages"])}}
        return None

    async def _respond(self, url, body):
        if url == EXPORTER:
            (card,) = self._home.nas_cards
            figures = {"total": card.total, "free": card.free}
            page = "".join(f'nvidia_smi_memory_{name}_bytes{{uuid="nas"}} {size}\n' for name, size in figures.items())
            page += 'nvidia_smi_gpu_info{uuid="nas",driver_model_current="WDDM"} 1\n' * card.spills
            return _Response(200, page.encode())
        server, _, path = url.partition("/api/")
        ollama = self._home.ollamas[server]
        if body and body["model"] not in ollama.models:
            return _Response(404, _line({"error": "model not found"}))
        if (answer := self._answer(ollama, path, body)) is not None:
            return _Response(200, _line(answer))
        try:
            if "messages" not in body:
                await ollama.load(body)
                return _Response(200, b"{}")
            lines = _chat_lines(ollama, body, self._home.asks[body["messages"][0]["content"].split()[0]])
            return _Response(200, await anext(lines), lines)
        except OllamaError as error:
            return _Response(500, _line({"error": str(error)}))

    @asynccontextmanager
    async def stream(self, _, url, json=None, headers=None):
        response = await self._respond(url, json)
        try:
            yield response
        finally:
            if response.rest:
                await response.rest.aclose()

    def read(self):
        cards = enumerate(self._home.cards)
        return [Card(f"GPU-{n}", str(n), "GPU", card.total, card.free, card.spills, card.spills) for n, card in cards]

    def programs(self, _):
        return {}

    def close(self):
        pass
