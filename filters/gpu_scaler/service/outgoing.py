"""What a request carries to Ollama: what is remembered of its conversation, and what its placement changes."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpu_scaler.core.memory.context import guess_tokens, ladder, next_rung, rung_for, token_ratio
from gpu_scaler.core.memory.model import Description, layer_ceiling, runner_options, whole_number
from gpu_scaler.core.state.keep_alive import keep_alive_to_send
from gpu_scaler.core.state.ledger import ConversationState, Lesson, Placement
from gpu_scaler.core.state.observation import Observation, Request, Role
from gpu_scaler.ollama.wire import RequestBody
from gpu_scaler.store import Store

_QUICKLY_COUNTED_TOKENS = 4000


class Conversation:
    def __init__(self, store: Store, server_key: str, request: Request, is_chat: bool, message_number: int) -> None:
        """`is_chat` is False for an API client that names no chat, whose next prompt is unrelated to this one."""
        self._store, self._is_chat, self._message_number = store, is_chat, message_number
        self._key = f"conversation {request.conversation} {server_key} {request.model}"
        self._stored = ConversationState()
        self._guessed_tokens = 0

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
        return replace(request, lesson=self._stored.lesson)

    async def with_rung(self, request: Request, payload: Mapping[str, Any], description: Description) -> Request:
        """Unchanged where somebody has set a context."""
        if "num_ctx" in request.options or "num_ctx" in description.options or not description.profile:
            return request
        if request.role is Role.CHAT:
            self._guessed_tokens = await asyncio.to_thread(guess_tokens, payload)
        reply_limit = whole_number((RequestBody.model_validate(payload).options or {}).get("num_predict"))
        rungs = ladder(description.profile.trained_context)
        rung = rung_for(self._guessed_tokens * self._stored.token_ratio, reply_limit, rungs)
        return replace(request, rung=max(rung, self._stored.context))

    async def remember(self, request: Request, lesson: Lesson | None, counted_tokens: int | None) -> None:
        def change(stored: ConversationState) -> None:
            stored.lesson = lesson or stored.lesson
            if self._guessed_tokens and counted_tokens:
                stored.context = request.rung if self._is_chat else 0
                stored.token_ratio = round(token_ratio(counted_tokens, self._guessed_tokens), 2)

        if lesson or self._guessed_tokens:
            await self._store.update(self._key, ConversationState, change)


async def with_prompt_tokens(request: Request, payload: Mapping[str, Any]) -> Request:
    """A closer guess than the payload's length gives."""
    is_quick = request.prompt_tokens < _QUICKLY_COUNTED_TOKENS
    tokens = guess_tokens(payload) if is_quick else await asyncio.to_thread(guess_tokens, payload)
    return replace(request, prompt_tokens=tokens)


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


def rung_above(request: Request, placement: Placement, description: Description) -> int:
    """The context that the filter would grow to. 0 if it does not choose the context, or that is at its longest."""
    profile = description.profile
    return next_rung(placement.context, profile.trained_context) if request.rung and profile else 0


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
    if request.role is Role.CHAT and "truncate" not in payload and rung_above(request, placement, description):
        # The guess at the prompt's length can be low. Ollama then says so instead of cutting the prompt.
        changes["truncate"] = False
    return {**payload, **changes} if changes else payload
