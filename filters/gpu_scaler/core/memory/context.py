"""How long a prompt is, and the contexts that may be chosen for it."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

RUNGS = tuple(4096 << step for step in range(9))
# More than this at the start would only take room from other models.
_LARGEST_START = 32768
REPLY_TOKENS = 1024
_MESSAGE_TOKENS = 8
_IMAGE_TOKENS = 1024
_MOST_ROUGH_TOKENS, _PART_CHARACTERS = 32_000, 1 << 16
_LATIN_WORDS = re.compile(r"[A-Za-z]+ ?|  +")
# What a template may add to a prompt and to each message, and a picture may come to.
_MOST_FRAME_TOKENS, _MOST_MESSAGE_TOKENS, _MOST_IMAGE_TOKENS = 512, 32, 16_384


def pictures_in(payload: Mapping[str, Any]) -> int:
    messages = payload.get("messages") or [payload]
    parts = (message.get("images") for message in messages if isinstance(message, Mapping))
    return sum(len(images) for images in parts if isinstance(images, list))


class PromptSize(NamedTuple):
    # On the high side: Latin letters and indents go about 3.5 to a token, and any other character may be one by itself.
    guessed_tokens: int = 0
    # No tokenizer makes more than a token of a byte.
    most_tokens: int = 0


def size_of(payload: Mapping[str, Any]) -> PromptSize:
    """For a request to /api/chat or /api/generate."""
    messages = payload.get("messages") or [{"content": payload.get("prompt")}]
    texts = [str(message.get(part) or "") for message in messages for part in ("content", "thinking", "tool_calls")]
    texts += [str(payload.get(part) or "") for part in ("system", "suffix", "template")]
    texts.append(json.dumps(payload.get("tools") or ""))
    characters, others, size_bytes = sum(map(len, texts)), 0, 0
    # Python's other threads stand still during one search, so a long text is searched in parts.
    for part in (
        text[start : start + _PART_CHARACTERS] for text in texts for start in range(0, len(text), _PART_CHARACTERS)
    ):
        others, size_bytes = others + len(_LATIN_WORDS.sub("", part)), size_bytes + len(part.encode(errors="replace"))
    pictures, earlier_tokens = pictures_in(payload), len(payload.get("context") or ())
    frame_tokens = _MESSAGE_TOKENS * len(messages) + _IMAGE_TOKENS * pictures
    most_frame_tokens = _MOST_FRAME_TOKENS + _MOST_MESSAGE_TOKENS * len(messages) + _MOST_IMAGE_TOKENS * pictures
    return PromptSize(
        int((characters - others) / 3.5) + others + frame_tokens + earlier_tokens,
        size_bytes + most_frame_tokens + earlier_tokens,
    )


def rough_tokens(payload_bytes: int) -> int:
    """A first guess from a request's length, which pictures swell."""
    return min(_MOST_ROUGH_TOKENS, payload_bytes // 4)


def token_ratio(counted: int, guessed: int) -> float:
    """Bounded, since some engines count only the part of a prompt that was not cached."""
    return min(4.0, max(0.5, counted / max(1, guessed)))


def ladder(trained_context: int) -> list[int]:
    top = trained_context or RUNGS[-1]
    return [*(rung for rung in RUNGS if rung < top), top]


def next_rung(context: int, trained_context: int) -> int:
    """0 at the top of the ladder."""
    return next((rung for rung in ladder(trained_context) if rung > context), 0)


def rung_for(prompt_tokens: float, reply_limit: int | None, rungs: list[int]) -> int:
    reply = reply_limit if reply_limit and 0 < reply_limit < 4 * REPLY_TOKENS else REPLY_TOKENS
    return next((rung for rung in rungs if rung >= 1.05 * prompt_tokens + reply), rungs[-1])


def choose_context(rungs: list[int], required: int, largest: int, fits_wholly: Callable[[int], bool]) -> int:
    """The longest context from `required` to `largest` that keeps the model on the GPU, or else `required`."""
    longer = [rung for rung in rungs if required < rung <= min(largest or _LARGEST_START, _LARGEST_START)]
    return next((rung for rung in reversed(longer) if fits_wholly(rung)), required)
