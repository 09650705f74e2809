"""Orders in a chat's history. A model that is shown them and their answers imitates those, and nothing is done."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gpu_scaler.core.steps.commands import is_for_the_filter
from gpu_scaler.faults import failing_open

Message = Mapping[str, Any]
_ATTACHED_FILES = re.compile(r"\A<attached_files>.*?</attached_files>", re.S)


def _text_of(message: Message) -> str:
    """With a picture attached, it is a list of parts."""
    match message.get("content"):
        case str(text):
            return text
        case list(parts):
            return "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
    return ""


def order_in(message: Message) -> str:
    """Empty for a message that is none. For a model that calls tools, a list of the files comes first."""
    words = _ATTACHED_FILES.sub("", _text_of(message)) if message.get("role") == "user" else ""
    return words if is_for_the_filter(words) else ""


def _are_about_orders(messages: Sequence[Message]) -> list[bool]:
    """For each message, whether it is an order or the answer to one."""
    marks, follows_an_order = [], False
    for message in messages:
        if message.get("role") == "user":
            follows_an_order = bool(order_in(message))
        marks.append(follows_an_order and message.get("role") != "system")
    return marks


def has_an_order(messages: Sequence[Message]) -> bool:
    return any(map(order_in, messages))


def ends_with_an_order(messages: Sequence[Message]) -> bool:
    """Or with the answer to one."""
    return bool(messages) and _are_about_orders(messages)[-1]


def without_orders(messages: Sequence[Message]) -> list[Message]:
    return [each for each, is_about_one in zip(messages, _are_about_orders(messages), strict=True) if not is_about_one]


def prompts_of_a_task(prompts: Sequence[Message], metadata: Mapping[str, Any], user: Any) -> Sequence[Message]:
    """Open WebUI writes the history into the prompt of a title, of tags or of a search, as lines of "ROLE: text"."""
    with failing_open("cannot take the orders out of a task"):
        history = (metadata.get("task_body") or {}).get("messages") or []
        if getattr(user, "role", "") == "admin" and has_an_order(history):
            return _without_lines_from(history, prompts)
    return prompts


def _without_lines_from(history: Sequence[Message], prompts: Sequence[Message]) -> list[Message]:
    quoted = (each for each, is_about_one in zip(history, _are_about_orders(history), strict=True) if is_about_one)
    lines = sorted({f"{str(each.get('role')).upper()}: {_text_of(each)}" for each in quoted if _text_of(each)}, key=len)
    pattern = re.compile(rf"^(?:{'|'.join(map(re.escape, reversed(lines)))})$\n?", re.M)
    return [{**each, "content": pattern.sub("", _text_of(each))} for each in prompts]
