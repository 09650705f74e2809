"""What Ollama is sent and what it answers, as far as the filter reads it. Other fields are ignored."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from gpu_scaler.answers import Count, Several
from gpu_scaler.core.memory.model import Description, Resident, layer_ceiling, runner_options, whole_number
from gpu_scaler.core.settings.names import model_key
from gpu_scaler.core.steps.events import Timing
from vram_estimator.profile import profile_from_show

_MAX_FILES = 8


class RequestBody(BaseModel):
    """A request for a completion. It is forwarded as it came, but for the changes in service/outgoing.py."""

    model: str
    options: dict[str, Any] | None = None
    keep_alive: Any = None
    tools: Any = None


class ErrorReply(BaseModel):
    error: Any = None


class VersionReply(BaseModel):
    version: str


class ListedModel(BaseModel):
    """A line of /api/tags or /api/ps."""

    name: str | None = None
    model: str = ""
    digest: str = ""
    size: Count | None = None
    size_vram: Count | None = None
    context_length: Count | None = None
    expires_at: datetime | None = None

    @property
    def key(self) -> str:
        return model_key(self.name or self.model)

    def as_resident(self) -> Resident:
        expires_at = self.expires_at.timestamp() if self.expires_at else 0.0
        return Resident(
            self.key, self.digest, self.size or 0, self.size_vram or 0, self.context_length or 0, expires_at
        )


def as_listed(row: Resident) -> dict[str, Any]:
    sizes = {"size": row.size_bytes, "size_vram": row.vram_bytes, "context_length": row.context}
    return {"name": row.name, "digest": row.digest, **sizes}


class ModelList(BaseModel):
    models: Several[ListedModel] | None


class _ShownDetails(BaseModel):
    format: str | None = None


class _ShownThinking(BaseModel):
    values: Several[bool | str] | None = None


class ShowReply(BaseModel):
    """Without the header and the tensors, which the estimator reads."""

    remote_host: str | None = None
    details: _ShownDetails | None = None
    parameters: str | None = None
    template: str | None = None
    modelfile: str | None = None
    renderer: str | None = None
    thinking: _ShownThinking | None = None
    capabilities: Several[str] | None = None
    system: str | None = None
    messages: Any = None

    @property
    def modelfile_parameters(self) -> dict[str, str]:
        return dict(re.findall(r"^(\w+) +(\S+)$", self.parameters or "", re.M))


def description_from(reply: Mapping[str, Any]) -> Description:
    shown = ShowReply.model_validate(reply)
    if shown.remote_host or (shown.details and shown.details.format == "safetensors"):
        return Description(foreign=True)
    template, modelfile = shown.template or "", shown.modelfile or ""
    files = re.findall(r"^(?:FROM|ADAPTER|DRAFT) .*sha256-(\w{16})\w{48}$", modelfile, re.M)
    renderer = shown.renderer or "".join(re.findall(r"^RENDERER (\S+)", modelfile, re.M))
    return Description(
        profile=profile_from_show(reply),
        options=runner_options(shown.modelfile_parameters),
        ceiling=layer_ceiling(shown.modelfile_parameters),
        reply_limit=whole_number(shown.modelfile_parameters.get("num_predict")),
        may_close_turn="messages" in template.lower() or bool(renderer),
        uses_own_template="{%" in template,
        thinking_settings=tuple(shown.thinking.values or ()) if shown.thinking else (),
        can_think="thinking" in (shown.capabilities or ()),
        names_its_efforts=renderer not in ("", "harmony"),
        preamble_bytes=len(f"{shown.system or ''}{shown.messages or ''}".encode(errors="replace")),
        files=" ".join(files[:_MAX_FILES]),
    )


class CalledFunction(BaseModel):
    index: Count = 0
    name: str = ""
    arguments: Any = None


class ToolCall(BaseModel):
    id: str = ""
    function: CalledFunction = CalledFunction()


class _ReplyMessage(BaseModel):
    content: str | None = None
    thinking: str | None = None
    tool_calls: Several[ToolCall] | None = None


class ReplyLine(BaseModel):
    """A line of a streamed reply, or a whole reply. /api/chat has a `message`, and /api/generate a `response`."""

    message: _ReplyMessage | None = None
    response: str | None = None
    thinking: str | None = None
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: Count | None = None
    prompt_eval_cached_count: Count | None = None
    eval_count: Count | None = None
    prompt_eval_duration: Count | None = None
    eval_duration: Count | None = None
    logprobs: Any = None
    error: Any = None
    status: Any = None

    @property
    def text(self) -> str:
        return (self.message.content if self.message else self.response) or ""

    @property
    def thought(self) -> str:
        return (self.message.thinking if self.message else self.thinking) or ""

    @property
    def timing(self) -> Timing | None:
        if not (self.eval_count and self.eval_duration):
            return None
        prompt_seconds = (self.prompt_eval_duration or 0) / 1e9
        return Timing(prompt_seconds, self.eval_duration / 1e9, self.eval_count, self.prompt_eval_count or 0)

    @property
    def calls(self) -> list[ToolCall]:
        return list(self.message.tool_calls or ()) if self.message else []


class RenderedPrompt(BaseModel):
    rendered_template: str = ""
    image_count: Count = 0


class RenderReply(BaseModel):
    """The answer to a chat with `_debug_render_only`. An Ollama too old to know that flag gives no prompt."""

    prompt: RenderedPrompt | None = Field(default=None, alias="_debug_info")
