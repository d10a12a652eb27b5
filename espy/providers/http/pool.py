"""Keeps connections for reuse, in one pool for each event loop and server. All models share the pools."""

from __future__ import annotations

import asyncio
import contextvars
import sys
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

import anyio
import httpx2
import sniffio

from espy._concurrency import in_forked_child
from espy.providers.failures import is_network_error
from espy.providers.http.connecting import Connector
from espy.providers.http.connection import Connection

MAX_CONNECTIONS = 1000
MAX_ERROR_BYTES = 2**20
IDLE_SECONDS = 30.0
BODY = "espy.body"
"""The response extension that holds the body as it comes off the connection."""
_SWEEP_SECONDS = 1.0
_AT_ONCE = 32  # How many requests of a burst may start in one turn of the event loop.
# By the id of the loop. A pool refers to its loop, so this table must not keep one alive: its loop does.
_pools: weakref.WeakValueDictionary[tuple[int, str], Pool] = weakref.WeakValueDictionary()
_LIFE_OF_A_LOOP = 1e9  # Seconds.
_kept_by_trio: set[Pool] = set()  # A run of trio always ends by closing its generators.
_parents_pools: list[Pool] = []  # In a forked process. Freeing them would wake the parent's event loops.


def _connection_limit() -> int:
    """The most connections to one server: no more than a quarter of the files that the process may open."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_CONNECTIONS if files < 0 else max(1, min(MAX_CONNECTIONS, files // 4))


def _loop() -> Any:
    """An object that identifies the running event loop."""
    if sniffio.current_async_library() == "asyncio":
        return asyncio.get_running_loop()
    import trio

    return trio.lowlevel.current_trio_token()


class _Idle(NamedTuple):
    """An idle connection, with when it was last used and by which model's transport."""

    connection: Connection
    since: float
    user: weakref.ref[Transport]


class Pool:
    """The connections to one server, with the idle ones on a stack.

    httpcore's own pool looks through all its connections on every request, which is slow when there are many.
    """

    def __init__(self, loop: Any, origin: str) -> None:
        self._loop = loop
        self._origin = origin
        self._connector = Connector(origin)
        self._limit = _connection_limit()
        self._slots = anyio.Semaphore(self._limit, fast_acquire=True)
        self._gate = anyio.Semaphore(_AT_ONCE, fast_acquire=True)
        self._releases = 0
        self._open: set[Connection] = set()
        self._idle: deque[_Idle] = deque()
        self._sweeper: object = None
        self._shutdown_hook = self._close_at_shutdown()
        if isinstance(loop, asyncio.AbstractEventLoop):
            # The timer ties the pool to its loop. A program may drop a loop and never close it.
            loop.call_later(_LIFE_OF_A_LOOP, id, self, context=contextvars.Context())
        else:
            _kept_by_trio.add(self)

    @staticmethod
    async def of(origin: str) -> Pool:
        """The running loop's pool for a server."""
        loop = _loop()
        pool = _pools.get((id(loop), origin))
        if pool is None:
            pool = _pools[id(loop), origin] = Pool(loop, origin)
            await anext(pool._shutdown_hook)
        return pool

    async def _close_at_shutdown(self) -> AsyncGenerator[None, None]:
        """Close every connection when the event loop ends.

        Neither asyncio nor trio has a shutdown hook, but both close unfinished generators as they end.
        """
        try:
            yield
        finally:
            _pools.pop((id(self._loop), self._origin), None)
            _kept_by_trio.discard(self)
            self._idle.clear()
            if isinstance(self._sweeper, asyncio.TimerHandle):
                self._sweeper.cancel()
            for connection in list(self._open):
                await self._close(connection)

    async def reserve(self, timeout: float | None) -> None:
        """Wait for room for one more request. The caller must call `release` afterwards.

        The wait fails only if no request at all ends for `timeout` seconds.
        """
        if self._limit - self._slots.value >= _AT_ONCE:
            # A burst starts a few at a time. Early replies then free their connections for later
            # requests, and the loop's other tasks keep running. This never waits for the network.
            async with self._gate:
                await anyio.lowlevel.checkpoint()
        if self._slots.value:
            return self._slots.acquire_nowait()
        releases = -1
        while releases != self._releases:
            releases = self._releases
            with anyio.move_on_after(timeout):
                return await self._slots.acquire()
        raise httpx2.PoolTimeout(
            f"all {self._limit} connections stayed busy; close streams that nobody reads"
        )

    def release(self) -> None:
        self._releases += 1
        self._slots.release()

    async def send(self, request: httpx2.Request, user: Transport) -> httpx2.Response:
        """Send on the most recently used idle connection, or on a new one."""
        if self._idle and time.monotonic() - self._idle[0].since > IDLE_SECONDS:
            await self.close_idle(_is_stale)
        while True:
            connection = self._idle.pop().connection if self._idle else self._connector.make()
            self._open.add(connection)
            try:
                received = await connection.send(request)
            except BaseException:
                await self._close(connection)
                raise
            if received is not None:
                break
            await self._close(connection)  # The server had hung up on it, so try the next.
        body = _Lease(received.stream, self, connection, user)
        response = httpx2.Response(
            received.status, headers=received.headers, stream=body, extensions={BODY: body}
        )
        return response if received.status < 300 else await _read_error(response)

    async def _close(self, connection: Connection) -> None:
        try:
            with anyio.CancelScope(shield=True):
                await connection.aclose()
        finally:  # The shield does not stop asyncio's own `cancel`.
            self._open.discard(connection)

    async def close_idle(self, unwanted: Callable[[_Idle], bool]) -> None:
        """Close the idle connections that `unwanted` picks."""
        kept: deque[_Idle] = deque()
        closing = []
        for each in self._idle:
            if unwanted(each):
                closing.append(each)
            else:
                kept.append(each)
        self._idle = kept
        for each in closing:
            await self._close(each.connection)

    async def take_back(self, connection: Connection, user: Transport) -> None:
        """Keep a connection for the next request, or close it if its response was not read to the end."""
        if not connection.is_idle():
            await self._close(connection)
            return
        self._idle.append(_Idle(connection, time.monotonic(), weakref.ref(user)))
        if self._sweeper is None:
            self._sweep_later()

    def _sweep_later(self) -> None:
        """On asyncio, set a timer that closes stale connections.

        On trio a timer needs a task, and no task may outlive a call. There, the next request closes them.
        """
        self._sweeper = None
        if self._idle and isinstance(self._loop, asyncio.AbstractEventLoop):
            # The timer gets an empty context, because the caller's would keep its agent alive.
            self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._wake, context=contextvars.Context())

    def _wake(self) -> None:
        if any(map(_is_stale, self._idle)):
            task = self._loop.create_task(self.close_idle(_is_stale))
            self._sweeper = task  # The loop holds only a weak reference to a task.
            task.add_done_callback(lambda _: self._sweep_later())
        else:
            self._sweep_later()


def _is_stale(idle: _Idle) -> bool:
    """Whether the connection has been idle too long, or the model that last used it is gone."""
    return idle.user() is None or time.monotonic() - idle.since > IDLE_SECONDS


class _Lease(httpx2.AsyncByteStream):
    """A response body that hands its connection back when closed."""

    def __init__(self, body: Any, pool: Pool, connection: Connection, user: Transport) -> None:
        self._body = body
        self._pool = pool
        self._connection = connection
        self._user: Transport | None = user

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._body.__aiter__()  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        user = self._user
        if user is None:  # It is already closed.
            return
        self._user = None
        try:
            await self._body.aclose()
        finally:
            await self._pool.take_back(self._connection, user)


async def _read_error(response: httpx2.Response) -> httpx2.Response:
    """An error response with only the start of its body, decompressed. The SDKs would read all of it.

    A network failure just ends the body, so that the caller still learns the HTTP status.
    """
    content = bytearray()
    blocks: Any = response.aiter_bytes()
    try:
        async with aclosing(blocks):
            async for block in blocks:
                content += block
                if len(content) >= MAX_ERROR_BYTES:
                    break
    except Exception as error:
        if not is_network_error(error):
            raise
    finally:
        with anyio.CancelScope(shield=True):
            await response.aclose()
    response.headers.pop("content-encoding", None)
    start = bytes(content[:MAX_ERROR_BYTES])
    return httpx2.Response(response.status_code, headers=response.headers, content=start)


class Transport(httpx2.AsyncBaseTransport):
    """Sends through the running loop's pool, so that one SDK client serves every loop and thread."""

    def __init__(self, origin: str) -> None:
        self._origin = origin

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        pool = await Pool.of(self._origin)
        return await pool.send(request, self)

    async def aclose(self) -> None:
        pool = _pools.get((id(_loop()), self._origin))
        if pool:
            await pool.close_idle(lambda idle: idle.user() in (self, None))


def _start_afresh() -> None:
    """A forked process makes its own pools."""
    _parents_pools.extend(_pools.values())
    _pools.clear()


in_forked_child(_start_afresh)
