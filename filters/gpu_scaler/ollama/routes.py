"""The routes of Ollama that load a model, and what the filter does on each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Route:
    path: str
    # The field that holds what the model is asked. A request without it only loads or unloads the model.
    input_field: str
    # Whether the filter places and retries the requests that Open WebUI sends there.
    is_protected: bool = False
    # Whether a streamed reply that broke off can be continued.
    can_continue: bool = False

    def wants_a_reply(self, payload: Mapping[str, Any]) -> bool:
        runs_in_the_cloud = str(payload.get("model")).lower().endswith(("-cloud", ":cloud"))
        return bool(payload.get(self.input_field)) and not runs_in_the_cloud


CHAT = Route("/api/chat", "messages", is_protected=True, can_continue=True)
GENERATE = Route("/api/generate", "prompt", is_protected=True)
EMBED = Route("/api/embed", "input")
ROUTES = (CHAT, GENERATE, EMBED)


def protected_route(url: str) -> Route | None:
    return next((route for route in ROUTES if route.is_protected and url.endswith(route.path)), None)
