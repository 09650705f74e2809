"""Who is asking, as far as Open WebUI knows."""

from dataclasses import replace
from typing import Any

from gpu_scaler.core.queue.clients import Caller, name_for
from gpu_scaler.core.settings.priorities import PRIORITY_HEADER, Priority, parse_priority
from gpu_scaler.core.settings.valves import AdminValves

# Somebody is waiting for any other task, such as a search query or a suggestion as they type.
_UNAWAITED_TASKS = ("title_generation", "tags_generation", "follow_up_generation", "emoji_generation")


def caller_for(
    valves: AdminValves, model: str, user: Any, request: Any, task: str = "", is_a_chat: bool = False
) -> Caller:
    """A user's chats, their tasks and their programs are different clients. Raises InputError for a bad header."""
    headers = getattr(request, "headers", None) or {}
    agent, is_unawaited = headers.get("user-agent", ""), task in _UNAWAITED_TASKS
    kind = "task" if is_unawaited else "chat" if is_a_chat or task else agent
    caller = Caller(
        name_for(getattr(user, "id", ""), kind),
        Priority.TASK if is_unawaited else Priority.PERSON,
        is_a_chat or bool(task),
    )
    if text := headers.get(PRIORITY_HEADER):
        wanted = parse_priority(text)
        caller = caller.stated(wanted if wanted is Priority.BATCH or getattr(user, "role", "") == "admin" else None)
    return caller.under(valves.typed.priorities, model, [str(getattr(user, "email", "")), agent])


def indexer_for(valves: AdminValves, model: str, user: Any, is_for_a_chat: bool) -> Caller:
    """A chat waits for its question's embedding."""
    caller = caller_for(valves, model, user, None, is_a_chat=is_for_a_chat)
    return caller if is_for_a_chat or caller.is_stated else replace(caller, priority=Priority.TASK)
