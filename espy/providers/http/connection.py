"""One HTTP/1.1 connection, through httpcore."""

from __future__ import annotations

import os
import socket
import ssl
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import httpcore2
import httpx2
import sniffio

from espy._concurrency import in_forked_child

# A reply can take minutes to begin, and routers drop a connection that is silent for that long.
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), 60)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE")
    if hasattr(socket, name)
]
_LONG_BODY = 2**16  # Bytes. To copy a longer body behind its head costs more than a second write.
ON_SENT: ContextVar[Callable[[], None] | None] = ContextVar("espy.on_sent", default=None)
"""A function to call once the request that this task is making has been written to the network."""
_open_streams: weakref.WeakSet[_Stream] = weakref.WeakSet()


class Connection:
    """Sends one request at a time, and connects at its first."""

    def __init__(self, url: httpx2.URL, context: ssl.SSLContext | None, proxy: httpx2.Proxy | None) -> None:
        factory = httpcore2.AsyncConnectionPool(
            ssl_context=context,
            proxy=httpcore2.Proxy(str(proxy.url), auth=proxy.raw_auth) if proxy else None,
            socket_options=_KEEPALIVE if context else None,
            network_backend=_Backend(),
        )
        self._inner = factory.create_connection(_target(url).origin)

    async def send(self, request: httpx2.Request) -> httpcore2.Response | None:
        """The response. It is `None`, with nothing sent, if the server has hung up since the last one."""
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
            return await self._inner.handle_async_request(sent)
        except httpcore2.ConnectionNotAvailable:  # Later versions raise this before they send anything.
            return None

    def is_idle(self) -> bool:
        """Whether its last response has ended, and another request may follow."""
        return self._inner.is_idle() and not _has_unread_bytes(self._inner)

    async def aclose(self) -> None:
        await self._inner.aclose()


def _has_unread_bytes(connection: Any) -> bool:
    """Whether more came than the response. httpcore would give that to the next caller as its reply."""
    while hasattr(connection, "_connection"):
        connection = connection._connection  # noqa: SLF001
    parser = getattr(connection, "_h11_state", None)
    return parser is not None and bool(parser.trailing_data[0])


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
        _open_streams.add(self)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer.startswith(b"POST "):  # A body is JSON, so only a head begins like this.
            self._head = buffer
            return
        if not buffer:
            return
        head = self._head
        self._head = b""
        for part in [head + buffer] if len(buffer) < _LONG_BODY else [head, buffer]:
            await self._inner.write(part, timeout)
        on_sent = ON_SENT.get()
        if head and on_sent is not None:
            on_sent()

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return await self._inner.read(max_bytes, timeout)

    async def start_tls(self, *args: Any, **options: Any) -> httpcore2.AsyncNetworkStream:
        return _Stream(await self._inner.start_tls(*args, **options))

    async def aclose(self) -> None:
        await self._inner.aclose()

    def get_extra_info(self, info: str) -> Any:
        return self._inner.get_extra_info(info)


def _disown_sockets() -> None:
    """Let go of a forked process's copies of the sockets, or a server would not see the parent hang up.

    Each descriptor is replaced and not closed, because the object that owns it may close it later.
    """
    with open(os.devnull, "rb") as nothing:
        for stream in _open_streams:
            if stream.socket is not None and stream.socket.fileno() >= 0:
                os.dup2(nothing.fileno(), stream.socket.fileno(), inheritable=False)
    _open_streams.clear()


in_forked_child(_disown_sockets)
