"""Waiting for a locked SQLite file, and surviving a fork. The cache, the index and the store share this."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol, TypeVar

import anyio

T = TypeVar("T")
_PAUSE = 0.01  # Seconds between two tries.


class StillBusyError(sqlite3.OperationalError):
    """Raise this for a statement that reports a locked file in its result, as a checkpoint does."""

    sqlite_errorcode = sqlite3.SQLITE_BUSY


def code_of(error: BaseException) -> int:
    """SQLite's primary result code for an error, or 0 if it has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_busy(error: BaseException) -> bool:
    """Whether another connection had the file locked."""
    return code_of(error) == sqlite3.SQLITE_BUSY


def retry_while_busy(work: Callable[[], T], deadline: float) -> T:
    """Return `work()`. While the file is locked, try again until `deadline`, by `time.monotonic`.

    SQLite's own timeout is not enough. It cannot be cancelled, and some statements do not wait at all.
    """
    while True:
        try:
            return work()
        except sqlite3.OperationalError as error:
            if not is_busy(error) or time.monotonic() >= deadline:
                raise
        time.sleep(_PAUSE)


async def retry_in_event_loop(work: Callable[[], T], deadline: float) -> T:
    """The same, for `work` that never blocks and so needs no thread."""
    while True:
        try:
            return work()
        except sqlite3.OperationalError as error:
            if not is_busy(error) or time.monotonic() >= deadline:
                raise
        await anyio.sleep(_PAUSE)


class Reconnecting(Protocol):
    """Something that opens its file again whenever it finds its connection closed."""

    def disconnected(self) -> AbstractContextManager[None]:
        """Wait for any running transaction, close the connection, and allow no other until the block ends."""


_files: weakref.WeakSet[Reconnecting] = weakref.WeakSet()
_forking = threading.Lock()
_during_fork = ExitStack()


def disconnect_for_forks(file: Reconnecting) -> None:
    """SQLite's locks do not survive a fork, so a child that inherited a connection could damage the file."""
    with _forking:
        _files.add(file)


def _before_fork() -> None:
    _during_fork.enter_context(_forking)
    for file in list(_files):
        _during_fork.enter_context(file.disconnected())


def _after_fork() -> None:
    _during_fork.pop_all().close()  # Another thread may use the stack as soon as the lock is free.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
