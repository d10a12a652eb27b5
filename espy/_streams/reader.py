"""Reading a streamed reply from whichever task needs it, and ending the actions that last as long as it."""

from __future__ import annotations

import contextvars
import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import NamedTuple, TypeAlias

import anyio

from espy._concurrency import Loop, Waiter, in_loop, on_cancel
from espy._concurrency.interrupts import protected
from espy._engine.action import ActionRun
from espy._engine.run import current_action
from espy._engine.turn_lock import Drain
from espy._streams.edits import OutsideEdits
from espy._values.messages import Message
from espy.errors import ActionCancelledError

Source: TypeAlias = Callable[[Drain], AsyncGenerator[str | Message, None]]
"""Starts a model call. It is given a function that has the stream read to its end."""

_WATCH_INTERVAL = 0.05  # Seconds.


class _Closed(ActionCancelledError):
    """The action's error when its stream is closed on purpose. The reader is not told of it."""


class _Owner(NamedTuple):
    """An action that returned the stream, and what others have done to its buffer since."""

    action: ActionRun
    edits: OutsideEdits

    async def end(self, text: str, error: Exception | None) -> None:
        self.action.core.conversation.edit_mark(self.action, self.edits.apply)
        if error is not None:
            await self.action.fail(error)
            return
        try:
            await self.action.succeed(text)
        except BaseException as later:
            await self.action.fail(later)
            raise


class StreamReader:
    """The state behind a `Stream`.

    The engine holds this, and only the user holds the `Stream`, so espy can tell when that is dropped.
    """

    def __init__(self, source: Source) -> None:
        self.message: Message | None = None
        self.done = False
        self._source = source(self.drain)
        self._steps = self._read()
        self._pieces: list[str] = []
        self._pieces_given = 0
        self._text = ""
        self._pieces_in_text = 0
        self._callbacks: list[Callable[[Message], object]] = []
        self._owners: list[_Owner] = []  # Innermost first.
        self._deadline = math.inf
        self._limited = False  # Whether an owner has a timeout or a signal.
        self._is_draining = False
        self._watched = False  # Whether a task on another event loop is watching this one's.
        self._error: Exception | None = None
        self._reported = False  # Whether the error has been raised to anyone.
        self._stop_reason: Exception | None = None
        self._loop: Loop | None = None  # Set at the first read.
        self._scope: anyio.CancelScope | None = None  # Set while some task is reading.
        self._waiters: list[Waiter] = []
        self._context = contextvars.copy_context()
        self._holder = current_action()  # This action must not end while the stream is open.
        if self._holder is not None:
            self._holder.streams[self] = None

    # For the user

    @property
    def text(self) -> str:
        self._text += "".join(self._pieces[self._pieces_in_text :])
        self._pieces_in_text = len(self._pieces)
        return self._text

    def then(self, callback: Callable[[Message], object]) -> None:
        if self.message is None:
            self._callbacks.append(callback)
        else:
            callback(self.message)

    async def next(self) -> str:
        while self._pieces_given == len(self._pieces):
            if self.done and self._scope is None:
                if self._error is None:
                    raise StopAsyncIteration
                self._reported = True
                raise self._error
            await self._pull()
        self._pieces_given += 1
        return self._pieces[self._pieces_given - 1]

    async def aclose(self, *, quietly: bool = False) -> None:
        self._reported |= quietly
        if not self.done:
            with anyio.CancelScope(shield=self._scope is None):
                await self.stop(_Closed("The stream was closed before its end."))
        self._pieces_given = len(self._pieces)
        if self._error is not None and not self._reported:
            self._reported = True
            raise self._error

    def abandon(self) -> None:
        """Finish a dropped stream. The garbage collector would close its nested generators all at once."""
        if self._loop is not None:
            self.drain()

    # For the engine

    def extend(self, action: ActionRun) -> None:
        """Make an action that returns this stream keep its turn until it ends, and apply its limits."""
        self._owners.append(_Owner(action, OutsideEdits(action.agent.messages, action)))
        if self._holder is action:
            del action.streams[self]
            self._holder = action.outer
            if self._holder is not None:
                self._holder.streams[self] = None
        signal = action.limits.signal
        self._deadline = min(self._deadline, action.limits.deadline)
        self._limited |= self._deadline < math.inf or signal is not None
        if signal is not None:
            action.cleanups.append(on_cancel(signal, self._interrupt))
        assert action.lock is not None
        action.lock.hold_for_stream(self.drain)

    def drain(self) -> bool:
        """Read to the end in a task of the stream's own, so that cancelling whoever asked cannot harm it.

        Returns whether that is sure to happen. It is not if the stream is on another event loop, which may
        have stopped for good.
        """
        if self.done:
            return True
        here = Loop() if in_loop() else None
        loop = self._loop or here
        if loop is not None and not self._is_draining:
            self._is_draining = True
            loop.spawn(self._read_ahead, self._context.copy())
        if here is not None and loop is not None and here.is_same_as(loop):
            return True
        if here is not None and not self._watched:
            self._watched = True
            here.spawn(self._end_if_loop_closes, self._context.copy())
        return False

    async def _read_ahead(self) -> None:
        with suppress(Exception):  # Whatever goes wrong is kept for the reader.
            await self._pull_to_end()

    async def _end_if_loop_closes(self) -> None:
        """A closed loop will never end the stream, which would keep its turn and its budget for ever."""
        try:
            while not self.done:
                if self._loop is not None and self._loop.closed and self._scope is None:
                    self._loop = Loop()
                    self._scope_class = type(anyio.CancelScope())
                    with suppress(Exception):
                        await self.stop(ActionCancelledError("The stream's event loop was closed."))
                    return
                await anyio.sleep(_WATCH_INTERVAL)
        finally:
            self._watched = False

    async def finish(self) -> None:
        """Read to the end for the action that opened the stream. An error that nobody has seen fails it."""
        await self._pull_to_end()
        if self._error is not None and not self._reported and self._error is not self._stop_reason:
            self._reported = True
            raise self._error

    async def stop(self, reason: Exception) -> None:
        self._stop_reason = self._stop_reason or reason
        if self._scope is not None:
            self._scope.cancel()
        await self._pull_to_end()

    def _interrupt(self) -> None:
        if self._scope is not None:
            self._scope.cancel()
        self.drain()

    # Reading

    async def _pull_to_end(self) -> None:
        while not self.done or self._scope is not None:
            await self._pull()

    @protected
    async def _pull(self) -> None:
        """Read one more piece, or wait for the task that is doing so."""
        if self._scope is not None:
            waiter = Waiter()
            self._waiters.append(waiter)
            await waiter.wait()
            return
        if self._limited and self._stop_reason is None:
            self._stop_reason = self._limit_reached()
        started = self._loop is not None
        if not started:
            self._loop = Loop()
            # Each piece needs a scope, and finding the backend's class is a third of a scope's cost.
            self._scope_class = type(anyio.CancelScope())
        self._scope = self._scope_class(deadline=self._deadline)
        try:
            with self._scope:
                if self._stop_reason is None:
                    await anext(self._steps, None)
                elif started:
                    await self._steps.aclose()
                else:
                    await self._end(self._stop_reason)
        finally:
            self._scope = None
            while self._waiters:
                self._waiters.pop().wake()

    async def _read(self) -> AsyncGenerator[None, None]:
        """Take one piece at each step.

        An event loop closes its open generators as it ends. This is one, so that the action then ends too.
        """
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
        """End each owner. If one fails, those around it fail with its error."""
        interruption = None
        for owner in self._owners:
            try:
                await owner.end(self.text, error)
            except Exception as later:
                error = later
            except BaseException as later:
                interruption = later
                error = self._why_interrupted()
        self._error = None if isinstance(error, _Closed) else error
        self.done = True
        if self._holder is not None and self._error is None:
            self._holder.streams.pop(self, None)
        if interruption is not None:
            raise interruption

    def _limit_reached(self) -> Exception | None:
        errors = (owner.action.limits.error() for owner in self._owners)
        return next(filter(None, errors), None)

    def _why_interrupted(self) -> Exception:
        cancelled = ActionCancelledError("The stream was stopped, because the task reading it was cancelled.")
        return self._stop_reason or self._limit_reached() or cancelled
