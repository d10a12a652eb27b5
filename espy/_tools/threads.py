"""Running a sync tool in a thread, which cannot be stopped and must not be ended half way."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import anyio
import anyio.lowlevel

from espy._concurrency import ABANDONED, Signal, in_forked_child

MAX_THREADS = 100

_limiters: anyio.lowlevel.RunVar[anyio.CapacityLimiter] = anyio.lowlevel.RunVar("espy.threads")
_watchers: set[threading.Thread] = set()
in_forked_child(_watchers.clear)


async def run_in_thread(work: Callable[[], Any]) -> Any:
    """Return `work()`. A cancellation does not wait for it, but the end of the program does."""
    abandoned = Signal()
    running = threading.Lock()

    def run() -> list[Any]:  # The result is in a list, since trio won't let a thread return a coroutine.
        ABANDONED.set(abandoned)
        with running:
            return [None if abandoned.cancelled else work()]

    try:
        [result] = await anyio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=_limiter())
    except BaseException:
        abandoned.cancel()
        if running.locked():
            _delay_exit_for(running)
        raise
    return result


def _delay_exit_for(running: threading.Lock) -> None:
    """Python waits for no daemon thread, and the event loops' workers are daemons. This thread is not."""

    def watch() -> None:
        with running:
            _watchers.discard(watcher)

    watcher = threading.Thread(target=watch, name="espy.tool", daemon=False)
    _watchers.add(watcher)
    watcher.start()


def wait_for_abandoned_tools(timeout: float | None = None) -> bool:
    """Wait for the tools whose callers have stopped waiting. Returns whether all of them have ended."""
    for watcher in _watchers.copy():
        watcher.join(timeout)
    return not _watchers


def _limiter() -> anyio.CapacityLimiter:
    """The limit on threads for sync tools.

    A tool that holds a thread may be waiting for another thread. So the limit is not anyio's own, and it
    doesn't apply inside a sync tool.
    """
    if ABANDONED.get() is not None:
        return anyio.CapacityLimiter(1)
    limiter = _limiters.get(None)
    if limiter is None:
        limiter = anyio.CapacityLimiter(MAX_THREADS)
        _limiters.set(limiter)
    return limiter
