"""Waking and cancelling tasks from any thread, on asyncio or trio."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import anyio
import sniffio

_background: set[object] = set()  # asyncio keeps only weak references to its tasks.


class Loop:
    """The running event loop, as something that other threads can hand work to."""

    __slots__ = ("_native", "_trio", "thread")

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._native: Any = anyio.lowlevel.current_token().native_token
        self._trio = hasattr(self._native, "run_sync_soon")

    def call(self, fn: Callable[[], object]) -> None:
        """Call `fn` in the loop's thread: at once if that is this one. Nothing happens if it has closed."""
        with suppress(RuntimeError):
            if threading.get_ident() == self.thread:
                fn()
            elif self._trio:
                self._native.run_sync_soon(fn)
            else:
                self._native.call_soon_threadsafe(fn)

    def spawn(
        self, fn: Callable[[], Coroutine[Any, Any, None]], context: contextvars.Context | None = None
    ) -> None:
        """Run `fn`, which must not raise, in a task that its starter's cancellation doesn't reach."""

        def start() -> None:
            if self._trio:
                import trio

                trio.lowlevel.spawn_system_task(fn, context=context)
            else:
                task = self._native.create_task(
                    fn(), context=contextvars.Context() if context is None else context
                )
                _background.add(task)
                task.add_done_callback(_background.discard)

        self.call(start)


def in_loop() -> bool:
    """Whether this thread is running an event loop."""
    import asyncio

    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    with suppress(sniffio.AsyncLibraryNotFoundError):
        return sniffio.current_async_library() == "trio"
    return False


class Waiter:
    """Something that one task waits for and any thread may set."""

    __slots__ = ("_event", "_loop")

    def __init__(self) -> None:
        self._loop, self._event = Loop(), anyio.Event()

    def wake(self) -> None:
        self._loop.call(self._event.set)

    async def wait(self) -> None:
        await self._event.wait()


class Signal:
    """Cancels the actions that were given it as `cancel=`, which then raise `ActionCancelledError`."""

    def __init__(self) -> None:
        self._cancelled = False
        self._callbacks: dict[Callable[[], None], None] = {}

    @property
    def cancelled(self) -> bool:
        """Whether `cancel` has been called. It stays so."""
        return self._cancelled

    def cancel(self) -> None:
        """Cancel, from any thread or a signal handler."""
        self._cancelled = True
        for callback in self._callbacks.copy():
            callback()

    def _subscribe(self, callback: Callable[[], None]) -> Callable[[], object]:
        # No lock, or a signal handler could deadlock; so a callback may be called twice.
        self._callbacks[callback] = None
        if self._cancelled:
            callback()
        return lambda: self._callbacks.pop(callback, None)


ABANDONED: contextvars.ContextVar[Signal | None] = contextvars.ContextVar("espy.abandoned", default=None)
"""Inside a sync tool, what is cancelled once its caller has stopped waiting for its thread."""
