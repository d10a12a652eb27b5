"""A TCP connection on asyncio that stays ready to read.

anyio's own stream stops and restarts reading for each block, and needs a cancel scope for each timeout.
With a reply that comes a word at a time, that costs more than all the rest.
"""

from __future__ import annotations

import asyncio
import contextvars
import math
import socket
from collections import deque
from typing import Self, cast

import aiohappyeyeballs
import anyio
from anyio.abc import ByteStream

_NEXT_ADDRESS_SECONDS = 0.25  # How long one of a host's addresses is tried alone.
_MOST_UNREAD_BYTES = 2**16


class AsyncioSocket(asyncio.Protocol, ByteStream):
    """Keeps the blocks that the event loop hands it, until `receive` takes them.

    Attributes:
        timeout: The seconds that `receive` waits before it raises `TimeoutError`.
    """

    _transport: asyncio.Transport

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.timeout = math.inf
        self._loop = asyncio.get_running_loop()
        # The loop's callbacks get this empty context, because the caller's would keep its agent alive.
        self._context = contextvars.Context()
        self._blocks: deque[bytes] = deque()
        self._unread = 0
        self._is_lost = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[bool] | None = None  # Its result says whether the wait timed out.
        self._deadline = math.inf  # When the latest wait times out.
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    @classmethod
    async def connect(cls, host: bytes, port: int) -> Self:
        connected = await _connected_socket(host, port)
        loop = asyncio.get_running_loop()
        transport, stream = await loop.create_connection(lambda: cls(connected), sock=connected)
        # The loop keeps the context in which reading began, so begin again in the empty one.
        transport.pause_reading()
        stream.resume_reading()
        return stream

    def resume_reading(self) -> None:
        self._context.run(self._transport.resume_reading)

    # What the event loop calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._blocks.append(data)
        self._unread += len(data)
        if self._unread > _MOST_UNREAD_BYTES:
            self._transport.pause_reading()
        self._wake()

    def resume_writing(self) -> None:
        self._wake()  # A long upload has ended, so the wait for the reply gets a whole timeout.

    def eof_received(self) -> bool:
        self.connection_lost(None)
        return True  # This leaves the closing to `aclose`, which on Python 3.11 may fail if it comes second.

    def connection_lost(self, error: Exception | None) -> None:
        self._is_lost = True
        self._error = error
        self._wake()

    def _wake(self, timed_out: bool = False) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(timed_out)

    # One timer serves many waits. It is moved to a later deadline only when it rings.

    def _set_timer(self) -> None:
        self._cancel_timer()
        self._timer_at = self._deadline
        self._timer = self._loop.call_at(self._deadline, self._ring, context=self._context)

    def _cancel_timer(self) -> None:
        self._timer_at = math.inf
        if self._timer is not None:
            self._timer.cancel()

    def _ring(self) -> None:
        if self._deadline > self._timer_at:
            self._set_timer()
        else:
            self._cancel_timer()
            self._wake(timed_out=True)

    # What its user calls

    def is_quiet(self) -> bool:
        """Whether it is open, with nothing to read."""
        if self._is_lost or self._blocks:
            return False
        try:  # The loop has not seen a hang-up yet if it was busy.
            self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    async def receive(self, max_bytes: int = 0) -> bytes:
        """The next block, whatever its size."""
        while not self._blocks:
            if self._is_lost:
                raise self._error or anyio.EndOfStream
            await self._wait()
        block = self._blocks.popleft()
        was_full = self._unread > _MOST_UNREAD_BYTES
        self._unread -= len(block)
        if was_full and self._unread <= _MOST_UNREAD_BYTES:
            self.resume_reading()
        return block

    async def _wait(self) -> None:
        self._waiter = self._loop.create_future()
        self._deadline = self._loop.time() + self.timeout
        if self._deadline < self._timer_at:
            self._set_timer()
        timed_out = await self._waiter
        if timed_out:
            raise TimeoutError

    async def send(self, item: bytes) -> None:
        """Start to send, and return at once. `receive` reports a failure."""
        if not self._transport.is_closing():
            self._transport.write(item)

    @property
    def is_sending(self) -> bool:
        return self._transport.get_write_buffer_size() > 0

    async def send_eof(self) -> None:
        self._transport.write_eof()

    async def aclose(self) -> None:
        self._cancel_timer()
        self._transport.abort()
        await asyncio.sleep(0)  # The loop closes the socket in its next turn.


async def _connected_socket(host: bytes, port: int) -> socket.socket:
    """A socket to the first of the host's addresses that answers."""
    try:  # An IP address needs no look-up, which would take a thread.
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        addresses = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    task = asyncio.current_task()
    assert task is not None
    cancellations = task.cancelling()
    # asyncio can race the addresses itself, but may leak a socket if it is cancelled meanwhile.
    connected = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
    if task.cancelling() > cancellations:  # It swallows one that comes while it stops the slower attempts.
        connected.close()
        await anyio.lowlevel.checkpoint_if_cancelled()  # A cancel scope must get its own exception.
        raise asyncio.CancelledError
    return connected
