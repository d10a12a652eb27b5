"""Running, waking and cancelling tasks from any thread, on asyncio or trio."""

from __future__ import annotations

import contextvars
import functools
import itertools
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

import anyio
import sniffio

from espy._warnings import UsersLine

LOCK = threading.RLock()
"""Guards turns, budgets and meters. With `ask_sync`, the event loops of several threads share them."""


def in_forked_child(reset: Callable[[], object]) -> None:
    """Call `reset` in each process that `fork` makes, to let go of what belongs to its parent."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


if hasattr(os, "register_at_fork"):  # No other thread may be in the middle of the accounts at a fork.
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)

next_number = itertools.count(1).__next__
"""A number that is higher than every earlier one. It tells which of two things came first."""

_process_id = os.urandom(4).hex()


def process_id() -> str:
    """A name for this process. Unlike a pid, it is not used again, on this machine or another."""
    return _process_id


def _take_new_process_id() -> None:
    global _process_id
    _process_id = os.urandom(4).hex()


in_forked_child(_take_new_process_id)

LOOP_ENDS_SOON: contextvars.ContextVar[bool] = contextvars.ContextVar("espy.loop_ends_soon", default=False)
"""Whether the event loop was started for one `ask_sync`, and will be closed after it."""

_background: set[object] = set()  # asyncio keeps only weak references to its tasks.


class Loop:
    """The running event loop, as something that other threads can hand work to."""

    __slots__ = ("_native", "_trio", "thread")

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._native: Any = anyio.lowlevel.current_token().native_token
        self._trio = hasattr(self._native, "run_sync_soon")

    @property
    def closed(self) -> bool:
        """Whether it has been closed. Only asyncio lets a loop close while work is left on it."""
        return not self._trio and bool(self._native.is_closed())

    def is_same_as(self, other: Loop) -> bool:
        return self._native is other._native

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
            elif not self.closed:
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
        self._loop = Loop()
        self._event = anyio.Event()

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


def on_cancel(signal: Signal, callback: Callable[[], object]) -> Callable[[], object]:
    """Call `callback` on this event loop when `signal` is cancelled. Returns a function that unsubscribes.

    The callback may be called twice. A lock would prevent that, but could deadlock a signal handler.
    """
    on_loop = functools.partial(Loop().call, callback)
    callbacks = signal._callbacks
    callbacks[on_loop] = None
    if signal.cancelled:
        on_loop()
    return lambda: callbacks.pop(on_loop, None)


ABANDONED: contextvars.ContextVar[Signal | None] = contextvars.ContextVar("espy.abandoned", default=None)
"""Inside a sync tool, the signal that is cancelled when its caller stops waiting for its thread."""
in_forked_child(lambda: ABANDONED.set(None))


async def run_together(jobs: Iterable[Callable[[], Awaitable[object]]]) -> None:
    """Run each job in a task of its own, and return when all have ended. It is for writing flows.

    The first error cancels the other jobs, and is raised as itself and not in an `ExceptionGroup`. That
    includes `SystemExit` and `KeyboardInterrupt`, which in a bare asyncio task would hang the process.
    """
    try:
        async with anyio.create_task_group() as group:
            with UsersLine():
                for job in jobs:
                    group.start_soon(as_task, job)
    except BaseExceptionGroup as errors:
        first = first_of(errors.subgroup((SystemExit, KeyboardInterrupt)) or errors)
    else:
        return
    raise first


async def as_task(job: Callable[[], Awaitable[object]]) -> None:
    """Run a child task so that an exit reaches its parent, in a group for `first_of` to open.

    A bare exit would break out of asyncio's loop and leave the worker threads running for ever.
    """
    try:
        await job()
    except (SystemExit, KeyboardInterrupt) as stop:
        raise BaseExceptionGroup("exit", [stop]) from None


def first_of(error: BaseException) -> BaseException:
    """The first error in a group, however deep."""
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
