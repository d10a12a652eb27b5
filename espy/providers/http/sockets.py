"""Opens connections to a server, with the right TLS, proxy and socket options."""

from __future__ import annotations

import os
import socket
import ssl
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import httpcore2
import httpx2
import sniffio

from espy._concurrency import in_forked_child
from espy._proxies import THIS_COMPUTER, proxy_for
from espy._values.usage import Usage
from espy.errors import ProviderError
from espy.providers.http.chunks import Joiner

Connection = httpcore2.AsyncConnectionInterface

# A reply can take minutes to begin, and routers drop a connection that is silent for that long.
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), 60)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE")
    if hasattr(socket, name)
]
ON_SENT: ContextVar[Callable[[], None] | None] = ContextVar("espy.on_sent", default=None)
"""A function to call once the request that this task is making has been written to the network."""
_streams: weakref.WeakSet[_Stream] = weakref.WeakSet()


def connector(origin: str) -> Callable[[httpcore2.Origin], Connection]:
    """A function that makes connections to one server. Each one connects at its first request."""
    url = httpx2.URL(origin)
    secure = url.scheme == "https"
    return httpcore2.AsyncConnectionPool(
        ssl_context=_ssl_context(secure),
        proxy=_proxy(url),
        socket_options=_KEEPALIVE if secure else None,
        network_backend=_Backend(),
    ).create_connection


@cache
def _ssl_context(secure: bool) -> ssl.SSLContext:
    # Loading certificates takes tens of milliseconds, so plain http gets a context that has none.
    return httpx2.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _proxy(url: httpx2.URL) -> httpcore2.Proxy | None:
    if url.host in THIS_COMPUTER:
        return None
    try:
        proxy = proxy_for(url.scheme, url.host, url.port)
    except ValueError as error:
        raise ProviderError(str(error), code="connection_error", usage=Usage()) from None
    if proxy is None:
        return None
    parsed = httpx2.Proxy(proxy)
    return httpcore2.Proxy(str(parsed.url), auth=parsed.raw_auth)


class _Backend(httpcore2.AsyncNetworkBackend):
    def __init__(self) -> None:
        on_trio = sniffio.current_async_library() == "trio"
        self._inner: Any = httpcore2.TrioBackend() if on_trio else httpcore2.AnyIOBackend()

    async def connect_tcp(self, *args: Any, **options: Any) -> httpcore2.AsyncNetworkStream:
        return _Stream(await self._inner.connect_tcp(*args, **options))


class _Stream(httpcore2.AsyncNetworkStream):
    """Sends a request's head with its body, which saves a packet, and joins the chunks of its reply."""

    def __init__(self, inner: httpcore2.AsyncNetworkStream) -> None:
        self._inner = inner
        self._head = b""
        self._joiner: Joiner | None = None
        self.socket = inner.get_extra_info("socket")
        _streams.add(self)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        # Hold a request's head until its body follows. A body is JSON, so it never begins with "POST ".
        if buffer.startswith(b"POST "):
            self._head = buffer
            self._joiner = Joiner()
        elif buffer:
            on_sent = ON_SENT.get() if self._head else None
            data = self._head + buffer
            self._head = b""
            await self._inner.write(data, timeout)
            if on_sent is not None:
                on_sent()

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        data = await self._inner.read(max_bytes, timeout)
        return self._joiner.join(data) if self._joiner else data

    async def start_tls(self, *args: Any, **options: Any) -> httpcore2.AsyncNetworkStream:
        return _Stream(await self._inner.start_tls(*args, **options))

    async def aclose(self) -> None:
        await self._inner.aclose()

    def get_extra_info(self, info: str) -> Any:
        return self._inner.get_extra_info(info)


def _disown_all() -> None:
    """Let go of a forked process's copies of the sockets, or a server would not see the parent hang up.

    Each descriptor is replaced and not closed, because the object that owns it may close it later.
    """
    with open(os.devnull, "rb") as nothing:
        for stream in _streams:
            if stream.socket is not None and stream.socket.fileno() >= 0:
                os.dup2(nothing.fileno(), stream.socket.fileno(), inheritable=False)
    _streams.clear()


in_forked_child(_disown_all)
