"""The routes of Ollama that load a model, and what the filter does on each.

/v1/audio/transcriptions is not among them. It takes a form, and Open WebUI sends that with a client of its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpu_scaler.core.settings.names import LONGEST_MODEL_NAME
from gpu_scaler.core.state.observation import Leeway


@dataclass(frozen=True)
class Route:
    path: str
    # The field that holds what the model is asked. A request without it only loads or unloads the model.
    input_field: str
    # Whether the request itself can carry a placement. For the others, see service/compatible.py.
    takes_options: bool = True
    embeds: bool = False
    # Whether a streamed reply that broke off can be continued.
    can_continue: bool = False
    # False if Ollama answers it with one object, whatever is asked.
    streams: bool = True
    # Whether Open WebUI 0.12 offers it under /ollama. Another function can still send it through Open WebUI's sender.
    is_in_open_webui: bool = True

    @property
    def leeway(self) -> Leeway:
        """An embedding depends on where its text is cut."""
        if self.embeds or not self.takes_options:
            return Leeway.NONE
        return Leeway.ANY if self.can_continue else Leeway.LONGER

    def wants_a_reply(self, payload: Mapping[str, Any]) -> bool:
        name = payload.get("model")
        is_a_name = isinstance(name, str) and len(name) <= LONGEST_MODEL_NAME
        is_local = is_a_name and not str(name).lower().endswith(("-cloud", ":cloud"))
        return is_local and bool(payload.get(self.input_field))


@dataclass(frozen=True)
class Attempt:
    route: Route
    payload: Mapping[str, Any]
    surely_continues: bool = False
    # Its num_predict is the filter's own, and stops it at the end of a shortened context.
    is_capped: bool = False


CHAT = Route("/api/chat", "messages", can_continue=True)
GENERATE = Route("/api/generate", "prompt")
EMBED = Route("/api/embed", "input", embeds=True, streams=False)
OPENAI_CHAT = Route("/v1/chat/completions", "messages", takes_options=False)
OPENAI_COMPLETIONS = Route("/v1/completions", "prompt", takes_options=False)
OPENAI_RESPONSES = Route("/v1/responses", "input", takes_options=False)
ANTHROPIC_MESSAGES = Route("/v1/messages", "messages", takes_options=False)
# Only `serve` has it.
COUNT_TOKENS = Route("/v1/messages/count_tokens", "messages", takes_options=False, streams=False)
ROUTES = (
    CHAT,
    GENERATE,
    EMBED,
    Route("/api/embeddings", "prompt", embeds=True, streams=False),
    Route("/v1/embeddings", "input", takes_options=False, embeds=True, streams=False),
    OPENAI_CHAT,
    OPENAI_COMPLETIONS,
    OPENAI_RESPONSES,
    ANTHROPIC_MESSAGES,
    Route("/v1/responses/compact", "input", takes_options=False, streams=False, is_in_open_webui=False),
    Route("/v1/systemone", "questions", takes_options=False, streams=False, is_in_open_webui=False),
)


def protected_route(url: str) -> Route | None:
    return next((route for route in ROUTES if url.endswith(route.path)), None)
