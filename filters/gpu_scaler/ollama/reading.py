"""Reading a request as Ollama does. One that only Ollama could read would slip past every hold."""

import json
import re
from itertools import islice
from typing import Any

# Go's parser takes half of a surrogate pair for the replacement character. Python's keeps it, and cannot write it out.
_ESCAPE = re.compile(r"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f]\w\w))", re.I)
_HALF = re.compile(r"\\ud[89a-f]", re.I)
# A string, or a mark that comes before a further value.
_ITEM = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[{\[,]', re.S)


def has_more_items(body: bytes, most: int) -> bool:
    """Each item becomes an object, which takes many times the bytes that it came in."""
    return len(body) > most and next(islice(_ITEM.finditer(body), most, None), None) is not None


def _with_whole_characters(text: str) -> str:
    return _ESCAPE.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text) if _HALF.search(text) else text


def _in_small_letters(value: Any) -> Any:
    return {name.casefold(): each for name, each in value.items()} if isinstance(value, dict) else value


def read_request(body: bytes | str) -> dict[str, Any]:
    """Ollama reads keys in any letter case, and ignores what follows the first value. Raises ValueError."""
    text = _with_whole_characters(body if isinstance(body, str) else body.decode(errors="replace"))
    payload = _in_small_letters(json.JSONDecoder().raw_decode(text.lstrip())[0])
    if not isinstance(payload, dict):
        raise ValueError("the request is no JSON object")
    if isinstance(messages := payload.get("messages"), list):
        payload["messages"] = list(map(_in_small_letters, messages))
    return payload
