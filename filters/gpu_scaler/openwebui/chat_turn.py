"""A chat turn: one message being answered by one model, as `inlet` saw it."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gpu_scaler.core.settings.names import is_alias_of
from gpu_scaler.core.settings.valves import AdminValves, PersonalValves
from gpu_scaler.faults import failing_open
from gpu_scaler.openwebui.host import Emitter, has_a_saved_error, personal_valves, save_error
from gpu_scaler.service.placer import Origin

_MAX_CHATS = 2000
_TITLE_PATIENCE_SECONDS, _PLACING_PATIENCE_SECONDS = 5.0, 30.0


def conversation_of(user_id: object, chat_id: object) -> str:
    """An API client names no chat, so all that one user sends that way is one conversation."""
    return f"{user_id} {chat_id or ''}"


@dataclass
class ChatOptions:
    """The runner options of a chat, for its background tasks, which come without them."""

    base_model: str
    options: Mapping[str, Any]
    # Whether the chat itself has gone to Ollama.
    sent: bool = False
    # The filter answers the message itself.
    needs_no_model: bool = False
    # Whether it has its place on the card.
    placed: bool = False


@dataclass(kw_only=True)
class ChatTurn:
    valves: AdminValves
    chat_options: ChatOptions
    function_id: str
    user_id: str
    chat_id: str = ""
    message_id: str = ""
    message_number: int = 0
    emit: Emitter | None = None
    # A report that an admin asked for, to be given in place of the model's reply.
    report: str = field(default="", repr=False)
    _warnings: list[str] = field(default_factory=list)
    _line: str = ""

    @property
    def conversation(self) -> str:
        return conversation_of(self.user_id, self.chat_id)

    @property
    def origin(self) -> Origin:
        return Origin(
            conversation=self.conversation,
            is_chat=bool(self.chat_id),
            tell=self.tell if self.emit else None,
            warn=self.add_warning if self.emit else None,
            message_number=self.message_number,
        )

    async def _show_status(self) -> None:
        """Open WebUI shows only the latest line, so that has all that still holds."""
        text = ". ".join(filter(None, (*reversed(self._warnings), self._line)))
        if self.emit:
            await asyncio.shield(self.emit({"type": "status", "data": {"description": text, "done": True}}))

    async def tell(self, line: str) -> None:
        with failing_open("cannot show a status line"):
            is_news = self.emit and line != self._line
            if is_news and PersonalValves(**await personal_valves(self.function_id, self.user_id)).show_status:
                self._line = line
                await self._show_status()

    async def add_warning(self, line: str) -> None:
        """Once for a message, and also to a user who hides status lines."""
        with failing_open("cannot show a warning"):
            if line not in self._warnings:
                self._warnings.append(line)
                await self._show_status()

    async def warn(self, line: str) -> None:
        """With a toast."""
        with failing_open("cannot show a warning"):
            if self.emit and line not in self._warnings:
                await self.add_warning(line)
                await asyncio.shield(self.emit({"type": "notification", "data": {"type": "warning", "content": line}}))

    async def repeat_warnings(self) -> None:
        """As the reply begins. By then Open WebUI has said what it has to of sources and images."""
        with failing_open("cannot show a warning"):
            if self._warnings:
                await self._show_status()

    async def show_error(self, text: str) -> None:
        with failing_open("cannot show an error"):
            if self.emit:
                await asyncio.shield(self.emit({"type": "chat:message:error", "data": {"error": {"content": text}}}))
                await save_error(self.chat_id, self.message_id, {"content": text})

    async def clear_error(self) -> None:
        """Open WebUI leaves a message's error in place when the user presses Continue.

        No event takes it back: the page takes one with no error for a failure too. So the page reads the chat again,
        once the reply has been saved.
        """
        with failing_open("cannot take an error back"):
            if self.emit and await has_a_saved_error(self.chat_id, self.message_id):
                await save_error(self.chat_id, self.message_id, None)
                reload = partial(self.emit, {"type": "chat:reload", "data": {}})
                if answering := asyncio.current_task():
                    answering.add_done_callback(lambda _: asyncio.ensure_future(reload()))

    async def show_page(self, html: str) -> None:
        if self.emit:
            await asyncio.shield(self.emit({"type": "embeds", "data": {"embeds": [html], "replace": True}}))

    async def show_in_place_of_a_reply(self, text: str) -> None:
        if self.emit:
            await asyncio.shield(self.emit({"type": "replace", "data": {"content": text}}))


class RecentChats:
    """The latest options of each conversation, per model."""

    def __init__(self) -> None:
        self._latest: dict[str, dict[str, ChatOptions]] = {}

    def add(self, conversation: str, options: ChatOptions) -> None:
        earlier = {model: each for model, each in self._latest.pop(conversation, {}).items() if not each.needs_no_model}
        self._latest[conversation] = earlier | {options.base_model: options}
        if len(self._latest) > _MAX_CHATS:
            del self._latest[next(iter(self._latest))]

    def find(self, conversation: str, model: str) -> ChatOptions | None:
        return next((options for options in self._of(conversation) if is_alias_of(options.base_model, model)), None)

    def needs_no_model(self, conversation: str) -> bool:
        return any(options.needs_no_model for options in self._of(conversation))

    async def wait_for_chat(self, conversation: str) -> None:
        """A new chat's title is asked for before `inlet` has run for the chat."""
        await _until(lambda: any(chat.sent for chat in self._of(conversation)), _TITLE_PATIENCE_SECONDS)

    async def wait_for_placement(self, conversation: str) -> None:
        """A small model that is loaded ahead of the chat's own would be pushed out by it, and be loaded again."""
        await _until(
            lambda: all(chat.placed for chat in self._of(conversation) if chat.sent), _PLACING_PATIENCE_SECONDS
        )

    def _of(self, conversation: str) -> Iterable[ChatOptions]:
        return self._latest.get(conversation, {}).values()


async def _until(is_true: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if is_true():
            return
        await asyncio.sleep(0.02)
