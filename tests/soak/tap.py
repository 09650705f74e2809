"""A proxy before real Ollama that writes down what it sent, to compare with what the client got."""

import asyncio
import json
import re
from collections import defaultdict

import aiohttp
from aiohttp import web

from rig.scripted import ThreadedServer


class Tap(ThreadedServer):
    def __init__(self, target):
        super().__init__(web.Application())
        self.app.router.add_route("*", "/{path:.*}", self._relay)
        self.target, self.open_streams = target, 0
        # The number in the question -> for each attempt, [the text to go on from, the text that Ollama sent].
        self.attempts = defaultdict(list)

    def _attempt(self, body):
        asked = json.loads(body or "{}")
        numbers = re.findall(r"story (\d+)", body.decode())
        if not numbers or asked.get("_debug_render_only"):
            return ["", ""]
        so_far = asked["prompt"].rpartition("<|im_start|>assistant\n")[2] if asked.get("raw") else ""
        self.attempts[int(numbers[-1])].append(attempt := [so_far, ""])
        return attempt

    async def _relay(self, request):
        """Hung up on between two lines, Ollama can keep its slot for ever. So a stopped reply is read to its end."""
        return await asyncio.shield(self._read_out(request, await request.read()))

    async def _read_out(self, request, body):
        attempt, response = self._attempt(body), web.StreamResponse()
        self.open_streams += 1
        try:
            async with aiohttp.request(request.method, self.target + request.path, data=body) as upstream:
                try:
                    response.set_status(upstream.status)
                    response.content_type = upstream.content_type
                    await response.prepare(request)
                    if not request.path.endswith(("chat", "generate")):
                        await response.write(await upstream.read())
                    async for line in upstream.content:
                        sent = json.loads(line)
                        attempt[1] += sent.get("response") or sent.get("message", {}).get("content", "")
                        await response.write(line)
                finally:
                    await upstream.read()
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:
                request.transport.close()
        finally:
            self.open_streams -= 1
        return response

    def expected(self, number):
        """The whole reply, or None if some attempt went on from a text that no earlier one had sent."""
        sent = [""]
        for so_far, text in self.attempts[number]:
            if not any(earlier.startswith(so_far) for earlier in sent):
                return None
            sent.append(so_far + text)
        return sent[-1]
