"""Reading a streamed reply, from whichever task needs it, and ending the actions that last as long."""

from __future__ import annotations

import contextvars
import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, TypeAlias

import anyio

from espy._concurrency import Loop, Waiter
from espy._engine.context import current_action
from espy._values.messages import Message
from espy.errors import ActionCancelledError

if TYPE_CHECKING:
    from espy._engine.action import ActionRun

Source: TypeAlias = Callable[[Callable[[], None]], AsyncGenerator[str | Message, None]]


class _Closed(ActionCancelledError):
    """The action's error when its stream is closed on purpose, which is no news to the reader."""


class Reading:
    """The state behind a `Stream`. The engine holds this, and only the user holds the stream."""

    def __init__(self, source: Source) -> None:
        self._source = source(self.hurry)
        self._reader = self._read()
        self._pieces: list[str] = []
        self._given = 0
        self._joined = ("", 0)
        self.message: Message | None = None
        self._callbacks: list[Callable[[Message], object]] = []
        self._owners: list[ActionRun] = []  # The actions that last until it ends, innermost first.
        self._deadline = math.inf
        self._limited = self.done = self._hurried = self._reported = False
        self._error: Exception | None = None
        self._stop_reason: Exception | None = None
        self._loop: Loop | None = None  # Where it is being read, once it is.
        self._scope: anyio.CancelScope | None = None  # Set while some task is reading.
        self._waiters: list[Waiter] = []
        self._context = contextvars.copy_context()
        self._holder = current_action()
        if self._holder is not None:
            self._holder.streams[self] = None

    @property
    def text(self) -> str:
        text, count = self._joined
        self._joined = (text + "".join(self._pieces[count:]), len(self._pieces))
        return self._joined[0]

    def then(self, callback: Callable[[Message], object]) -> None:
        if self.message is None:
            self._callbacks.append(callback)
        else:
            callback(self.message)

    async def next(self) -> str:
        while self._given == len(self._pieces):
            if self.done and self._scope is None:
                if self._error is None:
                    raise StopAsyncIteration
                self._reported = True
                raise self._error
            await self._pull()
        self._given += 1
        return self._pieces[self._given - 1]

    async def aclose(self, *, quietly: bool = False) -> None:
        self._reported |= quietly
        if not self.done:
            with anyio.CancelScope(shield=self._scope is None):
                await self.stop(_Closed("The stream was closed before its end."))
        self._given = len(self._pieces)
        if self._error is not None and not self._reported:
            self._reported = True
            raise self._error

    def abandon(self) -> None:
        """Left to the collector, its nested generators would all be closed at once, and collide."""
        if self._loop is not None:
            self.hurry()

    async def _pull(self) -> None:
        """Read one more piece, or wait for the task that is doing so."""
        if self._scope is not None:
            self._waiters.append(waiter := Waiter())
            return await waiter.wait()
        if self._limited and self._stop_reason is None:
            self._stop_reason = self._limit_reached()
        if not (started := self._loop is not None):
            # Finding the backend's own class is a third of the cost of a scope, and each piece needs one.
            self._loop, self._scope_class = Loop(), type(anyio.CancelScope())
        self._scope = self._scope_class(deadline=self._deadline)
        try:
            with self._scope:
                if self._stop_reason is None:
                    await anext(self._reader, None)
                elif started:
                    await self._reader.aclose()
                else:
                    await self._end(self._stop_reason)
        finally:
            self._scope = None
            while self._waiters:
                self._waiters.pop().wake()

    async def _read(self) -> AsyncGenerator[None, None]:
        """A generator, so that an event loop that ends with the stream open still ends its action."""
        try:
            async with aclosing(self._source):
                async for item in self._source:
                    if isinstance(item, str):
                        self._pieces.append(item)
                        yield
                    else:
                        for callback in self._callbacks:
                            self._context.run(callback, item)
                        self.message = item
        except Exception as error:
            await self._end(error)
        except BaseException:
            await self._end(self._why_interrupted())
            raise
        else:
            await self._end(None)

    async def _end(self, error: Exception | None) -> None:
        interruption = None
        for owner in self._owners:
            try:
                await owner.end_with_stream(self.text, error)
            except Exception as later:
                error = later
            except BaseException as later:
                interruption, error = later, self._why_interrupted()
        self._error, self.done = None if isinstance(error, _Closed) else error, True
        if self._holder is not None and self._error is None:
            self._holder.streams.pop(self, None)
        if interruption is not None:
            raise interruption

    def _limit_reached(self) -> Exception | None:
        return next((error for owner in self._owners if (error := owner.limits.error())), None)

    def _why_interrupted(self) -> Exception:
        gone = ActionCancelledError("The stream was stopped, because the task reading it was cancelled.")
        return self._stop_reason or self._limit_reached() or gone

    async def stop(self, reason: Exception) -> None:
        self._stop_reason = self._stop_reason or reason
        if self._scope is not None:
            self._scope.cancel()
        await self._drain()

    async def _drain(self) -> None:
        while not self.done or self._scope is not None:
            await self._pull()

    async def finish(self) -> None:
        """Read to the end for the action that opened it, which must not succeed over an unheard error."""
        await self._drain()
        if self._error is not None and not self._reported and self._error is not self._stop_reason:
            self._reported = True
            raise self._error

    def hurry(self) -> None:
        """Read to the end in a task of the stream's own, so that cancelling whoever asked cannot harm it."""

        async def read_ahead() -> None:
            with suppress(Exception):  # Whatever goes wrong is kept for the reader.
                await self._drain()

        if not (self.done or self._hurried):
            self._hurried = True
            (self._loop or Loop()).spawn(read_ahead, self._context.copy())

    def extend(self, owner: ActionRun) -> None:
        """Make the action that returns this stream last until it ends, with its limits."""
        self._owners.append(owner)
        if self._holder is owner:
            del owner.streams[self]
            self._holder = owner.outer
            if self._holder is not None:
                self._holder.streams[self] = None
        self._deadline = min(self._deadline, owner.limits.deadline)
        self._limited |= self._deadline < math.inf or owner.limits.signal is not None
        if (signal := owner.limits.signal) is not None:
            loop = Loop()
            owner.cleanups.append(signal._subscribe(lambda: loop.call(self._interrupt)))

    def _interrupt(self) -> None:
        if self._scope is not None:
            self._scope.cancel()
        self.hurry()
