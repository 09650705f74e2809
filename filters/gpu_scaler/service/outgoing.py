"""What a request carries to Ollama: what is remembered of its conversation, and what its placement changes."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpu_scaler.core.memory.context import token_ratio
from gpu_scaler.core.memory.model import Description, layer_ceiling, runner_options
from gpu_scaler.core.state.keep_alive import keep_alive_to_send
from gpu_scaler.core.state.ledger import ConversationState, Lesson, Placement
from gpu_scaler.core.state.observation import Observation, Request, Role
from gpu_scaler.ollama.wire import RequestBody
from gpu_scaler.store import Store

# A shorter prompt is mostly its template, and says little of how its conversation is counted.
_LEAST_TELLING_TOKENS = 512


class Conversation:
    def __init__(self, store: Store, server_key: str, request: Request, is_chat: bool, message_number: int) -> None:
        """`is_chat` is False for an API client that names no chat, whose next prompt is unrelated to this one."""
        self._store, self._is_chat, self._message_number = store, is_chat, message_number
        self._key = f"conversation {request.conversation} {server_key} {request.model}"
        self._stored = ConversationState()

    async def recall(self) -> None:
        self._stored = await self._store.read(self._key, ConversationState)
        # After Regenerate, an edit or the start of another temporary chat, the message with the line is out of sight.
        if 0 < self._message_number <= self._stored.told_at_message:
            await self.note_told("")

    @property
    def told(self) -> str:
        return self._stored.told

    async def note_told(self, slowness: str) -> None:
        def change(stored: ConversationState) -> None:
            stored.told, stored.told_at_message = slowness, self._message_number

        if slowness != self.told:
            change(self._stored)
            await self._store.update(self._key, ConversationState, change)

    def with_lesson(self, request: Request) -> Request:
        return request if request.lesson is self._stored.lesson else replace(request, lesson=self._stored.lesson)

    @property
    def context(self) -> int:
        return self._stored.context

    @property
    def token_ratio(self) -> float:
        return self._stored.token_ratio

    @property
    def is_counted(self) -> bool:
        return self._stored.is_counted

    async def remember(self, request: Request, lesson: Lesson | None, guessed_tokens: int, counted_tokens: int) -> None:
        """The tokens are 0 unless the whole prompt was counted."""
        is_telling = min(guessed_tokens, counted_tokens) >= _LEAST_TELLING_TOKENS
        ratio = round(token_ratio(counted_tokens, guessed_tokens), 1) if is_telling else self.token_ratio
        context = request.rung if self._is_chat and request.role is Role.CHAT and request.rung else self.context

        def change(stored: ConversationState) -> None:
            stored.lesson, stored.context, stored.token_ratio = lesson or stored.lesson, context, ratio
            stored.is_counted |= is_telling

        if lesson or (context, ratio) != (self.context, self.token_ratio) or (is_telling and not self.is_counted):
            await self._store.update(self._key, ConversationState, change)


def _placed_options(given: Mapping[str, Any], placement: Placement, description: Description) -> dict[str, Any]:
    options, modelfile, own = dict(given), description.options, runner_options(given)
    if modelfile | own != placement.options:
        options = {name: value for name, value in given.items() if name not in own}
        options |= {name: value for name, value in placement.options.items() if modelfile.get(name) != value}
    if placement.held_batch:
        options["num_batch"] = placement.held_batch
    if placement.num_gpu is not None:
        options["num_gpu"] = placement.num_gpu
    elif description.ceiling is not None:
        # Only -1 overrules the Modelfile's count.
        options["num_gpu"] = -1
    elif layer_ceiling(given) is not None:
        del options["num_gpu"]
    return options


def placed_payload(
    payload: Mapping[str, Any],
    request: Request,
    placement: Placement,
    observation: Observation,
    usual_keep_alive: int | None,
) -> Mapping[str, Any]:
    """It is the same object if the placement changes nothing."""
    body, description = RequestBody.model_validate(payload), observation.model.description
    changes: dict[str, Any] = {}
    given = body.options or {}
    if (options := _placed_options(given, placement, description)) != given:
        changes["options"] = options
    asked = usual_keep_alive if body.keep_alive is None else body.keep_alive
    residents = observation.listings.get(request.server, ())
    keep_alive = keep_alive_to_send(asked, request.model, residents, request.valves.pins, time.time())
    if keep_alive != body.keep_alive:
        changes["keep_alive"] = keep_alive
    return {**payload, **changes} if changes else payload
