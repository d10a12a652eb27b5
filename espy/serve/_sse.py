"""Server-sent events."""

from __future__ import annotations

from contextlib import suppress

import anyio
from starlette.types import Receive, Send

KEEP_ALIVE_SECONDS = 15.0
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx holds the pieces back.
]


class Outbox:
    """Events on their way to a client. Adding one never waits, so no slow client can hold up a run.

    Attributes:
        has_begun: Whether the response has begun, or is about to.
    """

    def __init__(self) -> None:
        self.has_begun = False
        self._waiting: list[str] = []
        self._news = anyio.Event()
        self._is_closed = False
        self._has_client = True

    def add(self, data: str) -> None:
        self.has_begun = True
        if self._has_client:
            self._waiting.append(f"data: {data}\n\n")
            self._news.set()

    def close(self) -> None:
        self._is_closed = True
        self._news.set()

    async def deliver(self, receive: Receive, send: Send) -> None:
        """Send the events until it is closed or the client hangs up. With no event, it sends nothing."""
        async with anyio.create_task_group() as group:
            group.start_soon(cancel_at_hangup, receive, group.cancel_scope)
            with suppress(OSError):  # Some servers report a hang-up this way.
                await self._send_all(send)
            group.cancel_scope.cancel()
        self._has_client = False
        self._waiting.clear()

    async def _send_all(self, send: Send) -> None:
        while not self.has_begun:
            if self._is_closed:
                return
            await self._news.wait()
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        is_last = False
        while not is_last:
            # A vote or a slow tool says nothing for a long time, and proxies close a silent connection.
            with anyio.move_on_after(KEEP_ALIVE_SECONDS):
                await self._news.wait()
            self._news = anyio.Event()
            is_last = self._is_closed
            text = "".join(self._waiting) or ": working\n\n"
            self._waiting.clear()
            body = text.encode(errors="replace")  # UTF-8 cannot hold a lone surrogate.
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})


async def cancel_at_hangup(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
