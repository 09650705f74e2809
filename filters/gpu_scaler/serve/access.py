"""Who may do more than Ollama itself allows: change settings, give orders, and read the history.

That takes the key, or a program on this machine. A web page in the user's browser also connects from this machine, so:

- A request that names an Origin is a page's, and is refused even with the key, which a browser may have remembered.
  Only our own page is let in, and only to what it shows and presses.
- A page can have its own name resolve to loopback, and then sends no Origin. So without the key, the Host must be
  one that nobody can register.
- A proxy on this machine speaks for somebody elsewhere, and says so in its headers.
"""

import base64
import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

_OWN_DOMAINS = (".localhost", ".internal")
_FORWARDING = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Via")


def _address(text: str | None) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        address = ipaddress.ip_address(text or "")
        return getattr(address, "ipv4_mapped", None) or address
    return None


def is_loopback(host: str | None) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _names_no_web_site(host_header: str) -> bool:
    with suppress(ValueError):
        host = urlsplit(f"//{host_header}").hostname or ""
        return _address(host) is not None or f".{host}".endswith(_OWN_DOMAINS)
    return False


def has_key(request: web.BaseRequest, key: str) -> bool:
    """As a bearer token, or as the password that a browser asks for."""
    scheme, _, given = request.headers.get("Authorization", "").strip().partition(" ")
    offered = given.strip().encode(errors="replace")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            offered = base64.b64decode(offered).partition(b":")[2].strip()
    return hmac.compare_digest(offered, key.encode())


def is_from_a_page(request: web.BaseRequest) -> bool:
    """Following a link is no such thing, since the page that had the link sees nothing of the answer."""
    headers = request.headers
    is_embedded = headers.get("Sec-Fetch-Site", "none") != "none" and headers.get("Sec-Fetch-Dest") != "document"
    return "Origin" in headers or is_embedded


def is_from_our_page(request: web.BaseRequest) -> bool:
    """A browser says so itself, except over plain HTTP to another machine."""
    headers = request.headers
    if "Sec-Fetch-Site" in headers:
        return (headers["Sec-Fetch-Site"], headers.get("Sec-Fetch-Dest")) == ("same-origin", "empty")
    return headers.get("Origin") == f"http://{headers.get('Host')}"


def is_from_this_machine(request: web.BaseRequest) -> bool:
    is_forwarded = any(name in request.headers for name in _FORWARDING)
    return is_loopback(request.remote) and _names_no_web_site(request.headers.get("Host", "")) and not is_forwarded
