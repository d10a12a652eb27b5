"""What every connection to a server needs, whichever way it is made."""

from __future__ import annotations

import os
import socket
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import httpx2

from espy._concurrency import in_forked_child

# A reply can take minutes to begin, and routers drop a connection that is silent for that long.
KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), 60)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE")
    if hasattr(socket, name)
]
ON_SENT: ContextVar[Callable[[], None] | None] = ContextVar("espy.on_sent", default=None)
"""A function to call once the request that this task is making has been written to the network."""
OPEN_STREAMS: weakref.WeakSet[Any] = weakref.WeakSet()
"""The objects whose `.socket` a forked process must let go of."""


class Received(NamedTuple):
    """A response. Its body is an async iterable of bytes, with an `aclose` method."""

    status: int
    headers: list[tuple[bytes, bytes]]
    body: Any


class Connection(Protocol):
    """What a pool needs of a connection."""

    async def send(self, request: httpx2.Request) -> Received | None:
        """The response. It is `None`, with nothing sent, if the server has hung up since the last one."""

    def is_idle(self) -> bool:
        """Whether its last response has ended, and another request may follow."""

    async def aclose(self) -> None: ...


def report_sent() -> None:
    on_sent = ON_SENT.get()
    if on_sent is not None:
        on_sent()


def _disown_all() -> None:
    """Let go of a forked process's copies of the sockets, or a server would not see the parent hang up.

    Each descriptor is replaced and not closed, because the object that owns it may close it later.
    """
    with open(os.devnull, "rb") as nothing:
        for stream in OPEN_STREAMS:
            if stream.socket is not None and stream.socket.fileno() >= 0:
                os.dup2(nothing.fileno(), stream.socket.fileno(), inheritable=False)
    OPEN_STREAMS.clear()


in_forked_child(_disown_all)
