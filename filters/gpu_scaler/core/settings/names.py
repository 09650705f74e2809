"""One spelling for each server and model, however people write them."""

import re
from functools import lru_cache
from urllib.parse import quote, urlsplit

from vram_estimator.units import InputError

# Ollama allows 350 characters for a name's host, and 80 for each of its other three parts.
LONGEST_MODEL_NAME = 600
_LIBRARY = ("registry.ollama.ai/", "library/")
# user:password before an @. In "a:11434,me:secret@b", what follows the first colon is a port and the next entry.
_LOGIN = re.compile(r"(?<![^\s,;>=/])[^\s/,;>=:]+:(?!\d{1,5}[,;>=][^\s@]*:)[^\s/@]*(?=@)")


def model_key(name: str) -> str:
    name = name.strip().lower()
    for prefix in _LIBRARY:
        name = name.removeprefix(prefix)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def is_alias_of(alias: str, name: str) -> bool:
    """Open WebUI puts a connection's prefix and a dot before the names of its models."""
    alias, name = model_key(alias), model_key(name)
    return alias == name or alias.endswith(f".{name}")


def with_logins_escaped(addresses: str) -> str:
    """So that a list can be cut at its separators, although a password may hold them."""
    return _LOGIN.sub(lambda login: quote(login[0], safe=":%@"), addresses)


def quoted(address: str) -> str:
    """For an error. A password can hold anything, so what looks as if it has one is not repeated at all."""
    may_hold_a_secret = re.search(r"[@?#]|:(?!//|\d{0,5}(/|\s|$))", address)
    return "the address" if may_hold_a_secret else repr(address[:80])


def web_address(text: str) -> str:
    """With a scheme, and without spaces or a trailing slash."""
    text = text.strip().rstrip("/")
    address = text if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(address)
        is_well_formed = parts.hostname and parts.port != 0 and " " not in address
        # A slash in a password would put the rest of that into the path.
        valid = parts.scheme in ("http", "https") and is_well_formed and not re.search("[^/]@", parts.path)
    except ValueError:
        valid = False
    if not valid:
        raise InputError(f"{quoted(text)} is not a web address like http://localhost:11434")
    return address


@lru_cache(maxsize=1024)
def server_key(url: str) -> str:
    """Without any user name or password, so that it may be stored and logged."""
    parts = urlsplit(web_address(url))
    host = "localhost" if parts.hostname in ("127.0.0.1", "::1", "0.0.0.0") else parts.hostname or ""
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}:{port}{parts.path}"


def keys_meant_by(address: str) -> tuple[str, ...]:
    """People leave out Ollama's usual port."""
    parts = urlsplit(web_address(address))
    with_usual_port = parts._replace(netloc=f"{parts.netloc}:11434").geturl()
    return (server_key(address),) if parts.port else (server_key(with_usual_port), server_key(address))
