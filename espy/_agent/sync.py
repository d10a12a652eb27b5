"""Running an action from sync code."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import anyio
import sniffio

from espy._concurrency import ABANDONED, LOOP_ENDS_SOON, Signal, in_forked_child, in_loop, on_cancel
from espy._concurrency.limits import Limits
from espy._engine.turn_lock import BLOCKED_THREADS
from espy._warnings import UsersLine

T = TypeVar("T")

_this_thread = threading.local()
in_forked_child(lambda: setattr(_this_thread, "came_through_fork", True))


def run_blocking(action: Callable[[], Coroutine[Any, Any, T]]) -> T:
    async def fn() -> T:
        with Limits("ask_sync", None, ABANDONED.get()):
            return await action()

    async def on_own_loop() -> T:
        LOOP_ENDS_SOON.set(True)
        return await fn()

    with UsersLine():
        if in_loop():
            return _beside_the_loop(on_own_loop)
        try:
            anyio.from_thread.check_cancelled()
        except RuntimeError:
            pass
        else:  # A sync tool's thread: go back to the loop that it came from.
            if getattr(_this_thread, "came_through_fork", False):  # That loop is in another process.
                return _beside_the_loop(on_own_loop)
            return anyio.from_thread.run(fn)
        return anyio.run(on_own_loop)


def _beside_the_loop(fn: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run `fn` on another thread's loop. In a notebook, this thread's loop is already running."""
    outcome: Future[T] = Future()
    interrupt = Signal()
    blocked = (*BLOCKED_THREADS.get(), threading.get_ident())

    async def main() -> None:
        with anyio.CancelScope() as scope:
            on_cancel(interrupt, scope.cancel)
            results.append(await fn())

    def work() -> None:
        BLOCKED_THREADS.set(blocked)
        sniffio.current_async_library_cvar.set(None)
        try:
            anyio.run(main)
            outcome.set_result(results[0])
        except BaseException as error:
            outcome.set_exception(error)

    results: list[T] = []
    threading.Thread(target=contextvars.copy_context().run, args=(work,), name="espy.ask_sync").start()
    try:
        return outcome.result()
    finally:  # After Ctrl-C, the action must have rolled back before the caller goes on.
        interrupt.cancel()
        wait([outcome])
