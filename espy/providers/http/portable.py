"""A connection through httpcore, for trio and for proxies."""

from __future__ import annotations

import ssl
from typing import Any

import httpcore2
import httpx2
import sniffio

from espy.providers.http.sockets import KEEPALIVE, OPEN_STREAMS, Received, report_sent


class PortableConnection:
    """Sends one request at a time, and connects at its first."""

    def __init__(self, url: httpx2.URL, context: ssl.SSLContext | None, proxy: httpx2.Proxy | None) -> None:
        factory = httpcore2.AsyncConnectionPool(
            ssl_context=context,
            proxy=httpcore2.Proxy(str(proxy.url), auth=proxy.raw_auth) if proxy else None,
            socket_options=KEEPALIVE if context else None,
            network_backend=_Backend(),
        )
        self._inner = factory.create_connection(_target(url).origin)

    async def send(self, request: httpx2.Request) -> Received | None:
        # If the server has hung up on an idle connection, httpcore2 before 2.17 says so here.
        if self._inner.has_expired():
            return None
        sent = httpcore2.Request(
            request.method,
            _target(request.url),
            headers=request.headers.raw,
            content=request.content,
            extensions=request.extensions,
        )
        try:
            response = await self._inner.handle_async_request(sent)
        except httpcore2.ConnectionNotAvailable:  # Later versions raise this before they send anything.
            return None
        return Received(response.status, response.headers, response.stream)

    def is_idle(self) -> bool:
        return self._inner.is_idle()

    async def aclose(self) -> None:
        await self._inner.aclose()


def _target(url: httpx2.URL) -> httpcore2.URL:
    return httpcore2.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path)


class _Backend(httpcore2.AsyncNetworkBackend):
    def __init__(self) -> None:
        on_trio = sniffio.current_async_library() == "trio"
        self._inner: Any = httpcore2.TrioBackend() if on_trio else httpcore2.AnyIOBackend()

    async def connect_tcp(self, *args: Any, **options: Any) -> httpcore2.AsyncNetworkStream:
        return _Stream(await self._inner.connect_tcp(*args, **options))


class _Stream(httpcore2.AsyncNetworkStream):
    """Sends a request's head and body as one, and then reports that it has been sent."""

    def __init__(self, inner: httpcore2.AsyncNetworkStream) -> None:
        self._inner = inner
        self._head = b""
        self.socket = inner.get_extra_info("socket")
        OPEN_STREAMS.add(self)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer.startswith(b"POST "):  # A body is JSON, so only a head begins like this.
            self._head = buffer
            return
        head, self._head = self._head, b""
        await self._inner.write(head + buffer, timeout)
        if head:
            report_sent()

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return await self._inner.read(max_bytes, timeout)

    async def start_tls(self, *args: Any, **options: Any) -> httpcore2.AsyncNetworkStream:
        return _Stream(await self._inner.start_tls(*args, **options))

    async def aclose(self) -> None:
        await self._inner.aclose()

    def get_extra_info(self, info: str) -> Any:
        return self._inner.get_extra_info(info)
