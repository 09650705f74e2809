"""Reaching a server as Open WebUI's own HTTP client does, since only that is known to work.

That client trusts the system's certificates and follows redirects. It takes a proxy from HTTP_PROXY, HTTPS_PROXY
and NO_PROXY, and ignores ALL_PROXY. By default, httpx differs in all three.
"""

import logging
import ssl
import sys
import urllib.request
from contextvars import ContextVar
from typing import Any

import httpx

from gpu_scaler.addresses import is_this_machine

# Windows takes 2 s to refuse a connection, so a program that is not running would pass for one that is busy. One on
# this machine that listens takes a connection at once, or after 250 ms under the name localhost.
_IS_SLOW_TO_REFUSE, _CONNECTING_HERE_SECONDS = sys.platform == "win32", 0.4
_CALLING = "gpu_scaler_calling"
# A piece of a body is unpacked before its size can be checked. Packed once with gzip, it grows a thousandfold at most.
_ACCEPTED = {"Accept-Encoding": "gzip"}


def _calling() -> ContextVar[bool]:
    """While it is set, httpx logs nothing. It would log every call with its whole address, password included.

    Every version of the function shares it and its log filter for good, since jobs outlive an update.
    """
    logger = logging.getLogger("httpx")
    calling: ContextVar[bool] = ContextVar(_CALLING, default=False)
    if vars(logger).setdefault(_CALLING, calling) is calling:
        logger.addFilter(lambda _: not calling.get())
    return getattr(logger, _CALLING)  # type: ignore[no-any-return]


def _proxy_for(url: httpx.URL, obeys_all_proxy: bool = False) -> str | None:
    proxies = urllib.request.getproxies_environment()
    if urllib.request.proxy_bypass_environment(url.netloc.decode(), proxies):  # type: ignore[attr-defined]
        return None
    proxy = proxies.get(url.scheme) or (proxies.get("all", "") if obeys_all_proxy else "")
    return proxy if proxy.startswith(("http://", "https://")) else None


def _certificates(verify: bool | ssl.SSLContext) -> bool | ssl.SSLContext:
    """The system's as well as httpx's own. This reads them, and so blocks."""
    if verify is not True:
        return verify or httpx.create_ssl_context(verify=False)
    context = httpx.create_ssl_context(trust_env=False)
    context.load_default_certs()
    return context


class _ByProxy(httpx.AsyncBaseTransport):
    """Sends each request directly, or through the proxy that the environment names for its address."""

    def __init__(self, verify: bool | ssl.SSLContext) -> None:
        self._verify = _certificates(verify)
        self._transports: dict[str | None, httpx.AsyncHTTPTransport] = {}
        self._proxies: dict[tuple[str, bytes], str | None] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        origin = request.url.scheme, request.url.netloc
        if origin not in self._proxies:
            self._proxies[origin] = _proxy_for(request.url)
        proxy = self._proxies[origin]
        if proxy not in self._transports:
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=8)
            self._transports[proxy] = httpx.AsyncHTTPTransport(verify=self._verify, proxy=proxy, limits=limits)
        if _IS_SLOW_TO_REFUSE and not proxy and is_this_machine(str(request.url)):
            request.extensions["timeout"] = {"connect": _CONNECTING_HERE_SECONDS}
        try:
            return await self._transports[proxy].handle_async_request(request)
        except httpx.ConnectTimeout:
            raise httpx.ConnectError("nothing takes the connection") from None
        except httpx.LocalProtocolError:
            # Its own words quote the header.
            raise httpx.LocalProtocolError("a key or a header holds characters that HTTP does not allow") from None

    async def aclose(self) -> None:
        transports, self._transports = self._transports, {}
        for transport in transports.values():
            await transport.aclose()


class _Client(httpx.AsyncClient):
    def __init__(self, connections: _ByProxy, **options: Any) -> None:
        super().__init__(transport=connections, **options)
        self.connections = connections


def async_client(verify: bool | ssl.SSLContext = True) -> httpx.AsyncClient:
    """With no time limit of its own. Making one blocks."""
    calling = _calling()

    async def before(request: httpx.Request) -> None:
        calling.set(True)
        # A key is often pasted with a space after it.
        request.headers = httpx.Headers([(name, value.strip()) for name, value in request.headers.raw])

    async def after(response: httpx.Response) -> None:
        calling.set(False)
        if response.has_redirect_location:
            await _take_body(response).aclose()
        _check_compression(response)

    return _Client(
        _ByProxy(verify),
        headers=_ACCEPTED,
        timeout=None,
        follow_redirects=True,
        trust_env=False,
        event_hooks={"request": [before], "response": [after]},
    )


async def close_connections(client: httpx.AsyncClient) -> None:
    """The client stays usable, for a request that comes late."""
    if isinstance(client, _Client):
        await client.connections.aclose()


def blocking_client(url: str, **options: Any) -> httpx.Client:
    """For the command, which talks to one server."""

    def after(response: httpx.Response) -> None:
        if response.has_redirect_location:
            _take_body(response).close()
        _check_compression(response)

    proxy, hooks = _proxy_for(httpx.URL(url), obeys_all_proxy=True), {"response": [after]}
    client = httpx.Client(
        base_url=url, verify=_certificates(True), proxy=proxy, trust_env=False, event_hooks=hooks, **options
    )
    client.headers.update(_ACCEPTED)
    return client


def _check_compression(response: httpx.Response) -> None:
    if response.headers.get("Content-Encoding", "gzip").lower() not in ("gzip", "identity"):
        raise httpx.DecodingError("the answer is compressed in a way that was not asked for")


def _take_body(redirect: httpx.Response) -> Any:
    """httpx would read it to its end before it follows the redirect, however long it is."""
    body, redirect.stream = redirect.stream, httpx.ByteStream(b"")
    return body
