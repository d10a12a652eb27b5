"""Connections: one pool for each event loop and server, shared by every model."""

from __future__ import annotations

import asyncio
import contextvars
import sys
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import anyio
import httpcore2
import httpx2
import sniffio

from espy.providers.http.sockets import Connection, connector

MAX_CONNECTIONS = 1000
MAX_ERROR_BYTES = 2**20
IDLE_SECONDS = 30.0
BODY = "espy.body"
"""The response extension that holds the body as it comes off the connection."""
_SWEEP_SECONDS = 1.0
_AT_ONCE = 32
_pools: dict[tuple[Any, str], Pool] = {}


def _connection_limit() -> int:
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_CONNECTIONS if files < 0 else max(1, min(MAX_CONNECTIONS, files // 4))


def _loop() -> Any:
    if sniffio.current_async_library() == "asyncio":
        return asyncio.get_running_loop()
    import trio

    return trio.lowlevel.current_trio_token()


class _Idle(NamedTuple):
    connection: Connection
    since: float
    user: weakref.ref[Transport]


class Pool:
    """A stack of connections, because httpcore's own pool rescans them all on every request."""

    def __init__(self, loop: Any, origin: str) -> None:
        self._loop, self._origin = loop, origin
        self._connect = connector(origin)
        self._limit = _connection_limit()
        self._slots = anyio.Semaphore(self._limit, fast_acquire=True)
        self._gate = anyio.Semaphore(_AT_ONCE, fast_acquire=True)
        self._releases = 0
        self._open: set[Connection] = set()
        self._idle: deque[_Idle] = deque()
        self._sweeper: object = None
        self._life = self._live()

    @staticmethod
    async def of(origin: str) -> Pool:
        """The running loop's pool for a server."""
        loop = _loop()
        pool = _pools.get((loop, origin))
        if pool is None:
            for key in _pools.copy():
                if isinstance(key[0], asyncio.AbstractEventLoop) and key[0].is_closed():
                    _pools.pop(key, None)
            pool = _pools[loop, origin] = Pool(loop, origin)
            await anext(pool._life)
        return pool

    async def _live(self) -> AsyncGenerator[None, None]:
        # Both asyncio and trio close unfinished generators as they shut down; they offer no other hook.
        try:
            yield
        finally:
            _pools.pop((self._loop, self._origin), None)
            self._idle.clear()
            if isinstance(self._sweeper, asyncio.TimerHandle):
                self._sweeper.cancel()
            for connection in list(self._open):
                await self._close(connection)

    async def reserve(self, patience: float | None) -> None:
        """Wait for room for one more request, for as long as the queue moves. Pair with `release`."""
        if self._limit - self._slots.value >= _AT_ONCE:
            # A burst starts a few at a time. Early replies then free their connections for later
            # requests, and the loop's other tasks keep running. It costs no waiting on the network.
            async with self._gate:
                await anyio.lowlevel.checkpoint()
        if self._slots.value:
            return self._slots.acquire_nowait()
        releases = -1
        while releases != self._releases:
            releases = self._releases
            with anyio.move_on_after(patience):
                return await self._slots.acquire()
        raise httpx2.PoolTimeout(
            f"all {self._limit} connections stayed busy; close streams that nobody reads"
        )

    def release(self) -> None:
        self._releases += 1
        self._slots.release()

    async def send(self, request: httpx2.Request, user: Transport) -> httpx2.Response:
        if self._idle and time.monotonic() - self._idle[0].since > IDLE_SECONDS:
            await self.close_idle(_is_stale)
        url = request.url
        target = httpcore2.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path)
        sent = httpcore2.Request(
            request.method,
            target,
            headers=request.headers.raw,
            content=request.content,
            extensions=request.extensions,
        )
        while self._idle:
            connection = self._idle.pop().connection
            # If the server has hung up in the meantime, httpcore2 before 2.17 says so here.
            if connection.has_expired():
                await self._close(connection)
                continue
            # Later versions raise this before they send anything.
            with suppress(httpcore2.ConnectionNotAvailable):
                return await self._send_on(connection, sent, user)
        connection = self._connect(target.origin)
        self._open.add(connection)
        return await self._send_on(connection, sent, user)

    async def _send_on(
        self, connection: Connection, request: httpcore2.Request, user: Transport
    ) -> httpx2.Response:
        try:
            response = await connection.handle_async_request(request)
        except BaseException:
            await self._close(connection)
            raise
        body = (_Lease if response.status < 300 else _ErrorLease)(response.stream, self, connection, user)
        return httpx2.Response(
            response.status, headers=response.headers, stream=body, extensions={BODY: body}
        )

    async def _close(self, connection: Connection) -> None:
        with anyio.CancelScope(shield=True):
            await connection.aclose()
        self._open.discard(connection)

    async def close_idle(self, unwanted: Callable[[_Idle], bool]) -> None:
        """Close the idle connections that `unwanted` picks."""
        idle, self._idle = self._idle, deque()
        closing: list[_Idle] = []
        for each in idle:
            (closing if unwanted(each) else self._idle).append(each)
        for each in closing:
            await self._close(each.connection)

    def _keep(self, connection: Connection, user: Transport) -> None:
        self._idle.append(_Idle(connection, time.monotonic(), weakref.ref(user)))
        if self._sweeper is None:
            self._sweep_later()

    def _sweep_later(self) -> None:
        # Trio has no timer but a task, and none may outlive a call. There the next request sweeps.
        self._sweeper = None
        if self._idle and isinstance(self._loop, asyncio.AbstractEventLoop):
            # A fresh context, or the timer would keep the caller's agent alive.
            self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._wake, context=contextvars.Context())

    def _wake(self) -> None:
        if any(map(_is_stale, self._idle)):
            self._sweeper = task = self._loop.create_task(self.close_idle(_is_stale))
            task.add_done_callback(lambda _: self._sweep_later())
        else:
            self._sweep_later()


def _is_stale(idle: _Idle) -> bool:
    return idle.user() is None or time.monotonic() - idle.since > IDLE_SECONDS


class _Lease(httpx2.AsyncByteStream):
    """A response body that hands its connection back when closed."""

    def __init__(self, body: Any, pool: Pool, connection: Connection, user: Transport) -> None:
        self._body, self._pool, self._connection = body, pool, connection
        self._user: Transport | None = user

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._body.__aiter__()  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        user, self._user = self._user, None
        if user is None:
            return
        try:
            await self._body.aclose()
        finally:
            if self._connection.is_idle():
                self._pool._keep(self._connection, user)
            else:
                await self._pool._close(self._connection)


class _ErrorLease(_Lease):
    """The SDKs read an error's whole body, so it is cut here. If it breaks off, the status still stands."""

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        try:
            with suppress(httpcore2.NetworkError, httpcore2.ProtocolError, httpcore2.TimeoutException):
                async with aclosing(self._body.__aiter__()) as blocks:
                    async for block in blocks:
                        yield block
                        if (size := size + len(block)) > MAX_ERROR_BYTES:
                            return
        finally:
            await self.aclose()


class Transport(httpx2.AsyncBaseTransport):
    """Sends through the running loop's pool, so that one SDK client serves every loop and thread."""

    def __init__(self, origin: str) -> None:
        self._origin = origin

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await (await Pool.of(self._origin)).send(request, self)

    async def aclose(self) -> None:
        if pool := _pools.get((_loop(), self._origin)):
            await pool.close_idle(lambda idle: idle.user() in (self, None))
