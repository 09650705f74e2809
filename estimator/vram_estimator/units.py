"""Sizes and token counts, as people type and read them."""

import re

MIB = 1 << 20
GIB = 1 << 30
_QUANTITY = re.compile(r"\s*(\d{1,3}(?:[,_]\d{3})+|\d{1,15}(?:\.\d{1,9})?)\s*(?:([kmgt])i?)?(b?)\s*", re.I)


class InputError(ValueError):
    """A model header or a setting that cannot be used. The message names the cause."""


def _may_mark_thousands(number: str, prefix: str | None) -> bool:
    """Much of the world writes 8.192 for 8192. Nobody means thousands of gigabytes, though."""
    return bool(re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", number)) and (prefix or "").lower() not in ("g", "t")


def _quantity(text: str) -> tuple[int, bool] | None:
    """The value, and whether it came with a unit."""
    match = _QUANTITY.fullmatch(text) if len(text) <= 64 else None
    if not match:
        return None
    number, prefix, byte = match.groups()
    if _may_mark_thousands(number, prefix):
        raise InputError(
            f"{text.strip()!r} is ambiguous: write {number.replace('.', '')} with no dot, or use fewer decimals"
        )
    scale = 1024 ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
    return int(float(re.sub("[,_]", "", number)) * scale), bool(prefix or byte)


def parse_size(text: str) -> int:
    """Bytes. `8GB` is 8 GiB, as it is on a card's box."""
    size, has_unit = _quantity(text) or (-1, False)
    if size < 0 or size > 1 << 50:
        raise InputError(f"{text[:40]!r} is not a size; write it like 8GB, 7.5 GiB or 8192 MiB")
    if 0 < size < MIB and not has_unit:
        raise InputError(f"{text.strip()!r} needs a unit, such as {text.strip()}GB or {text.strip()}MB")
    return size


def parse_tokens(text: str) -> int:
    """A token count. `32k` is 32768."""
    tokens, has_unit = _quantity(text) or (0, False)
    is_a_fraction = not has_unit and bool(re.search(r"\.0*[1-9]", text[:64]))
    if not 0 < tokens <= 1 << 24 or is_a_fraction or "b" in text.lower():
        raise InputError(f"{text[:40]!r} is not a token count from 1 to 16M; write it like 8192 or 32k")
    return tokens


def format_size(size_bytes: int) -> str:
    return f"{size_bytes / GIB:.1f} GiB" if size_bytes >= GIB else f"{size_bytes / MIB:.0f} MiB"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
