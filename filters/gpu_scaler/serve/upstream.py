"""Passing a client's request to Ollama, and the answer back, with nothing changed and nothing kept."""

import json
import time
from collections.abc import Mapping
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from gpu_scaler.core.errors import BAD_GATEWAY
from gpu_scaler.core.settings.names import server_key
from gpu_scaler.ollama.client import PROTOCOL_HEADER
from gpu_scaler.ollama.dialects.dialect import error_in_the_protocol_of
from gpu_scaler.serve.access import has_key, is_loopback

# On all that it sends, so that a request that comes back to it is seen to.
VIA = "1.1 gpu-scaler"
# These are about one connection, and do not pass a proxy.
_OWN_HEADERS = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "expect", PROTOCOL_HEADER.lower()}
# Ollama answers under this path only to loopback, from which every request of ours comes.
_LOOPBACK_ONLY = "/api/codex"
_CONNECTING_SECONDS, _ACCEPTED_SECONDS, _MOST_ACCEPTED = 10, 60, 256


def error_response(path: str, status: int, text: str) -> web.Response:
    body = error_in_the_protocol_of(path, status, text)
    return web.Response(status=status, text=json.dumps(body), content_type="application/json")


def passing_headers(headers: Mapping[str, str], *but_for: str) -> CIMultiDict[str]:
    left_out = {*_OWN_HEADERS, *but_for}
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in left_out)


class Upstream:
    def __init__(self, url: str, key: str, most_connections: int) -> None:
        self.url, self._key = url, key
        self._base = str(URL(url).with_user(None)).rstrip("/")
        self._login = aiohttp.BasicAuth.from_url(URL(url))
        self._accepted_at: dict[tuple[str | None, ...], float] = {}
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=most_connections),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECTING_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    @property
    def down(self) -> str:
        return f"Ollama at {server_key(self.url)} does not answer. Start it, and ask again"

    def headers_of(self, request: web.BaseRequest, *but_for: str) -> CIMultiDict[str]:
        """Host and Origin stay as they are, since Ollama goes by them to keep web pages out.

        No page that has rebound a name to this machine has the key, so with that any name will do.
        """
        headers = passing_headers(request.headers, *but_for)
        if has_key(request, self._key):
            del headers["Authorization"]
            headers.popall("Host", None)
        headers.add("Via", VIA)
        if self._login:
            headers["Authorization"] = self._login.encode()
        return headers

    async def send(self, method: str, target: str, headers: Mapping[str, str], body: Any) -> aiohttp.ClientResponse:
        url = URL(self._base + target, encoded=True)
        return await self.session.request(method, url, headers=headers, data=body, allow_redirects=False)

    async def accepts(self, request: web.BaseRequest) -> bool:
        """Whether Ollama would let this client in. Placing a request loads and unloads models before Ollama sees it."""
        client = tuple(request.headers.get(name) for name in ("Host", "Origin", "Authorization"))
        if time.monotonic() - self._accepted_at.get(client, -_ACCEPTED_SECONDS) < _ACCEPTED_SECONDS:
            return True
        try:
            headers = self.headers_of(request, "content-length", "content-encoding")
            async with await self.send("GET", "/api/version", headers, None) as answer:
                await answer.read()
        except (aiohttp.ClientError, TimeoutError):
            return False
        if is_accepted := answer.status == web.HTTPOk.status_code:
            earlier = list(self._accepted_at.items())[1 - _MOST_ACCEPTED :]
            self._accepted_at = dict(earlier) | {client: time.monotonic()}
        return is_accepted

    async def pass_on(self, request: web.BaseRequest, body: bytes | None = None) -> web.StreamResponse:
        """`body` is the request's, if that has been read already."""
        if _LOOPBACK_ONLY in (path := request.path).lower() and not is_loopback(request.remote):
            return error_response(path, 403, "Ollama offers this only on its own machine")
        content = (request.content if request.can_read_body else None) if body is None else body
        try:
            answer = await self.send(request.method, request.rel_url.raw_path_qs, self.headers_of(request), content)
        except (aiohttp.ClientError, TimeoutError):
            return error_response(path, BAD_GATEWAY, self.down)
        return await relay(request, answer)


async def relay(request: web.BaseRequest, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=passing_headers(answer.headers))
    async with answer:
        try:
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
            await response.write_eof()
        except (aiohttp.ClientError, ConnectionError):
            # An orderly end would pass half an answer off as a whole one.
            if request.transport:
                request.transport.close()
    return response
