"""A turn: one message being answered by one model, as `inlet` saw it."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpu_scaler.domain.names import is_alias_of
from gpu_scaler.domain.valves import AdminValves, PersonalValves
from gpu_scaler.faults import failing_open
from gpu_scaler.openwebui.host import Emitter, personal_valves, save_error

_MAX_CHATS = 2000
_TITLE_PATIENCE_SECONDS = 5.0


def conversation_of(user_id: object, chat_id: object) -> str:
    """An API client names no chat, so all that one user sends that way is one conversation."""
    return f"{user_id} {chat_id or ''}"


@dataclass
class ChatOptions:
    """The runner options of a chat, for its background tasks, which come without them."""

    base_model: str
    options: Mapping[str, Any]
    sent: bool = False


@dataclass(kw_only=True)
class ChatTurn:
    valves: AdminValves
    intent: ChatOptions
    function_id: str
    user_id: str
    chat_id: str = ""
    message_id: str = ""
    emit: Emitter | None = None
    # A report that an admin asked for, to be given in place of the model's reply.
    report: str = field(default="", repr=False)

    @property
    def conversation(self) -> str:
        return conversation_of(self.user_id, self.chat_id)

    async def tell(self, line: str) -> None:
        with failing_open("cannot show a status line"):
            if self.emit and PersonalValves(**await personal_valves(self.function_id, self.user_id)).show_status:
                await asyncio.shield(self.emit({"type": "status", "data": {"description": line, "done": True}}))

    async def show_error(self, text: str) -> None:
        with failing_open("cannot show an error"):
            if self.emit:
                await asyncio.shield(self.emit({"type": "chat:message:error", "data": {"error": {"content": text}}}))
                await save_error(self.chat_id, self.message_id, text)


class RecentChats:
    """The latest of each conversation, per model."""

    def __init__(self) -> None:
        self._latest: dict[str, dict[str, ChatOptions]] = {}

    def add(self, conversation: str, intent: ChatOptions) -> None:
        self._latest[conversation] = self._latest.pop(conversation, {}) | {intent.base_model: intent}
        if len(self._latest) > _MAX_CHATS:
            del self._latest[next(iter(self._latest))]

    def find(self, conversation: str, model: str) -> ChatOptions | None:
        recent_chats = self._latest.get(conversation, {}).values()
        return next((intent for intent in recent_chats if is_alias_of(intent.base_model, model)), None)

    async def wait_for_chat(self, conversation: str) -> None:
        """A new chat's title is asked for before `inlet` has run for the chat."""
        deadline = time.monotonic() + _TITLE_PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if any(intent.sent for intent in self._latest.get(conversation, {}).values()):
                return
            await asyncio.sleep(0.02)
