"""What is remembered of one conversation with one model: its lesson, its context, and what it was told."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpu_scaler.core.context import guess_tokens, ladder, rung_for, token_ratio
from gpu_scaler.core.ledger import ConversationState, Lesson
from gpu_scaler.core.model import Description, whole_number
from gpu_scaler.core.observation import Request, Role
from gpu_scaler.ollama.wire import RequestBody
from gpu_scaler.store import Store


class Conversation:
    def __init__(self, store: Store, server_key: str, request: Request, is_chat: bool) -> None:
        """`is_chat` is False for an API client that names no chat, whose next prompt is unrelated to this one."""
        self._store, self._is_chat = store, is_chat
        self._key = f"conversation {request.conversation} {server_key} {request.model}"
        self._stored = ConversationState()
        self._guessed_tokens = 0

    async def recall(self) -> None:
        self._stored = await self._store.read(self._key, ConversationState)

    @property
    def told(self) -> str:
        return self._stored.told

    async def note_told(self, slowness: str) -> None:
        def change(stored: ConversationState) -> None:
            stored.told = slowness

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
