"""Going on with a reply to /api/generate, which `ollama run` uses. Only a chat can be continued, so it poses as one."""

import json
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from pydantic import BaseModel

from gpu_scaler.core.errors import Failure, UpstreamError
from gpu_scaler.faults import failing_open
from gpu_scaler.ollama.routes import CHAT, GENERATE, Attempt
from gpu_scaler.ollama.wire import RenderReply
from gpu_scaler.service.job import Job
from gpu_scaler.service.reply import CANNOT_CONTINUE, Reply, encode_line
from gpu_scaler.service.retry import SendStreamed, streamed_reply

# With any of these, the prompt is not what a chat of one message would make of it.
_SHAPING_FIELDS = ("suffix", "template", "context")
_PROMPT_FIELDS = ("prompt", "system", "images", "raw", *_SHAPING_FIELDS)
_PICTURE = re.compile(r"\[img-\d+\]")


class _Tokens(BaseModel):
    context: list[int]
    response: str = ""
    thinking: str = ""


def _without_the_prompt(payload: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in payload.items() if name not in ("messages", *_PROMPT_FIELDS)}


class Completion:
    def __init__(self, job: Job, send: SendStreamed, reply: Reply) -> None:
        self._job, self._send, self._reply = job, send, reply
        self._prompt = {name: job.payload[name] for name in _PROMPT_FIELDS if name in job.payload}
        system = [{"role": "system", "content": text}] if (text := self._prompt.get("system")) else []
        asked = {"role": "user", "content": self._prompt["prompt"], "images": self._prompt.get("images")}
        self._messages = [*system, asked]
        rest = {name: value for name, value in job.payload.items() if name not in self._prompt}
        job.payload = rest | {"messages": self._messages}

    async def lines(self, failure: Failure | None) -> AsyncGenerator[bytes, None]:
        async with aclosing(streamed_reply(self._job, CHAT, self._lines_of, self._reply, failure)) as lines:
            async for line in lines:
                yield await self._as_a_completion(line) if self._reply.earlier_tokens else line

    async def _as_a_completion(self, line: bytes) -> bytes:
        data = json.loads(line)
        message = data.pop("message", {})
        thought = {"thinking": message["thinking"]} if message.get("thinking") else {}
        if data.get("done") and not self._prompt.get("raw"):
            with failing_open("cannot give a continued reply its context"):
                data["context"] = await self._context()
        return encode_line({"response": message.get("content", ""), **thought, **data})

    async def _context(self) -> list[int]:
        """The tokens of the prompt and the reply, which a client sends with its next prompt.

        Ollama gives tokens only with a reply to a prompt that is not raw. So it gets that text under a template that
        adds nothing, and with an empty context, which keeps a Modelfile's messages out.
        """
        placed = _without_the_prompt(self._job.placer.placed_payload())
        text = _PICTURE.sub("", await self._rendered(placed)) + self._reply.content
        options = {**(placed.get("options") or {}), "num_predict": 1}
        body = placed | {"prompt": text, "template": "{{ .Prompt }}", "context": [], "options": options}
        client = self._job.server.client
        answer = await client.ask_for(_Tokens, GENERATE.path, body | {"stream": False}, client.load_seconds)
        # The model ends its turn there, unless the reply had been stopped at its length.
        return answer.context[:-1] if answer.response or answer.thinking else answer.context

    async def _lines_of(self, attempt: Attempt) -> AsyncGenerator[bytes, None]:
        rest = _without_the_prompt(attempt.payload)
        if attempt.payload.get("messages") is self._messages:
            attempt = Attempt(GENERATE, rest | self._prompt)
        elif any(self._prompt.get(name) for name in ("raw", *_SHAPING_FIELDS)):
            so_far = {"prompt": await self._rendered(rest) + self._reply.whole_words, "raw": True}
            attempt = Attempt(GENERATE, rest | so_far | {"images": self._prompt.get("images")})
        async with aclosing(self._send(attempt)) as lines:
            async for line in lines:
                yield line

    async def _rendered(self, rest: Mapping[str, Any]) -> str:
        if self._prompt.get("raw"):
            return str(self._prompt["prompt"])
        client, body = self._job.server.client, {**rest, **self._prompt, "stream": False, "_debug_render_only": True}
        if not (rendered := (await client.ask_for(RenderReply, GENERATE.path, body, client.load_seconds)).prompt):
            raise UpstreamError(CANNOT_CONTINUE)
        return rendered.rendered_template
