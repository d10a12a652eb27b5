"""An HTTP/1.1 connection for the usual case: asyncio, and no proxy. httptools parses the responses.

httpcore serves the other cases. Its parser is in Python, and takes a third of the CPU time of a call.
"""

from __future__ import annotations

import ssl
from collections.abc import AsyncIterator, Callable

import anyio
import httpx2
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from espy.providers.http.asyncio_socket import AsyncioSocket
from espy.providers.http.parsing import ResponseParser
from espy.providers.http.sockets import KEEPALIVE, OPEN_STREAMS, Received, report_sent


class ConnectError(OSError):
    """No connection could be made, so nothing was sent. `failures.broken` knows it by its name."""


class DirectConnection:
    """Sends one request at a time. It connects at its first, with TLS if it has a `context`.

    It calls `on_unreadable` if a response is not valid HTTP.
    """

    _stream: ByteStream  # The socket itself, or TLS over it.

    def __init__(
        self, url: httpx2.URL, context: ssl.SSLContext | None, on_unreadable: Callable[[], None]
    ) -> None:
        self._host = url.raw_host
        self._port = url.port or (443 if context else 80)
        self._context = context
        self._socket: AsyncioSocket | None = None
        self._reply = ResponseParser(on_unreadable)
        self._is_last_request = False

    async def send(self, request: httpx2.Request) -> Received | None:
        head = _head_of(request)
        timeouts = request.extensions["timeout"]
        if self._socket is None:
            await self._connect(timeouts["connect"])
        elif not self._socket.is_quiet():
            return None
        assert self._socket is not None
        await anyio.lowlevel.checkpoint_if_cancelled()

        reply = self._reply
        reply.expect()
        self._is_last_request = b"\r\nconnection: close" in head.lower()
        self._socket.timeout = timeouts["read"]
        await self._stream.send(head + request.content)
        report_sent()
        while not reply.status:
            await self._read()
        return Received(reply.status, reply.headers, self._body())

    async def _connect(self, timeout: float | None) -> None:
        try:
            with anyio.fail_after(timeout):
                self._socket = await AsyncioSocket.connect(self._host, self._port)
                OPEN_STREAMS.add(self._socket)
                self._stream = self._socket
                if self._context is not None:
                    await self._start_tls(self._socket)
        except (OSError, anyio.BrokenResourceError, anyio.EndOfStream) as error:
            raise ConnectError("it did not answer") from error

    async def _start_tls(self, plain: AsyncioSocket) -> None:
        for option in KEEPALIVE:
            plain.socket.setsockopt(*option)
        self._stream = await TLSStream.wrap(
            plain, hostname=self._host.decode(), ssl_context=self._context, standard_compatible=False
        )

    async def _body(self) -> AsyncIterator[bytes]:
        reply = self._reply
        while reply.pieces or not reply.is_complete:
            if reply.pieces:
                block = b"".join(reply.pieces)
                reply.pieces.clear()
                yield block
            else:
                await self._read()

    async def _read(self) -> None:
        """Parse the next block. What came before a fault in the last one has been delivered by now."""
        if self._reply.fault:
            raise ConnectionError(self._reply.fault)
        try:
            self._reply.feed(await self._stream.receive())
        except anyio.EndOfStream:
            self._reply.hang_up()

    def is_idle(self) -> bool:
        if self._socket is None or self._socket.is_sending or self._is_last_request:
            return False
        return self._reply.allows_another

    async def aclose(self) -> None:
        self._reply.fault = "the connection is closed"
        if self._socket is not None:
            await self._socket.aclose()


def _head_of(request: httpx2.Request) -> bytes:
    start = b"%b %b HTTP/1.1" % (request.method.encode(), request.url.raw_path)
    lines = [start, *map(b": ".join, request.headers.raw)]
    head = b"\r\n".join(lines)
    # A line break inside a header would start another header.
    if head.count(b"\r") + head.count(b"\n") > 2 * (len(lines) - 1):
        raise ConnectionError("a header of the request has an illegal line break")
    return head + b"\r\n\r\n"
