"""The connection to an index's SQLite file, which tasks, threads and processes share."""

from __future__ import annotations

import functools
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar

from espy import StorageError, run_together
from espy._sqlite import code_of, disconnect_for_forks, is_busy, retry_while_busy

T = TypeVar("T")

MEMORY = ":memory:"
BUSY_SECONDS = 30
_SLICE = 0.1  # The longest wait for a lock, in seconds, before a look at whether the caller still wants it.
_ADVICE = {
    sqlite3.SQLITE_NOTADB: "It is not an espy index; name another file.",
    sqlite3.SQLITE_BUSY: "Another process is using it; try again when that is done.",
    sqlite3.SQLITE_CANTOPEN: "Name a file in a folder that exists and that you may write to.",
    sqlite3.SQLITE_READONLY: "Check that you may write to it and to its folder.",
    sqlite3.SQLITE_FULL: "Free some space and try again.",
    sqlite3.SQLITE_IOERR: "Check the disk and its free space.",
}
_QUEUES: RunVar[weakref.WeakKeyDictionary[Database, anyio.CapacityLimiter]] = RunVar("espy.rag.queues")


class BusyError(StorageError):
    """Another connection kept the file locked for as long as the caller would wait."""


class Database:
    """Runs functions on the file, each as one transaction. A function may be run again if the file was busy.

    Args:
        check: It runs first on each new connection, and raises if the file is not to be used.
        create: Whether a file that is missing may be made.
    """

    def __init__(self, path: str, check: Callable[[sqlite3.Connection], None], *, create: bool) -> None:
        self.path = path
        self.absolute_path = path if path == MEMORY else os.path.abspath(path)
        self.lock = threading.Lock()
        self._check = check
        self._create = create
        self._connection: sqlite3.Connection | None = None
        self._closed = False
        disconnect_for_forks(self)

    def open(self) -> None:
        """Connect and check the file now. If it is locked, leave that to the first use, which can wait."""
        try:
            self._transact(lambda db: None, False, time.monotonic(), lambda: None)
        except BusyError:
            return

    async def erase_deleted(self) -> None:
        """Rewrite the file. `secure_delete` blanks a row, but not the copies that moving it has left."""

        def vacuum(db: sqlite3.Connection) -> None:
            db.commit()  # It cannot run inside a transaction.
            db.execute("VACUUM")

        await self.write(vacuum)

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._in_thread(work, write=False)

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """If the caller is cancelled before the commit, nothing is written."""
        results: list[T] = []

        async def write() -> None:
            results.append(await self._in_thread(work, write=True))

        # The thread cannot see asyncio's own cancellation. A task group turns that into one that it can.
        await run_together([write])
        return results[0]

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self._disconnect()

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        with self.lock:
            if self.path != MEMORY:  # That one lives in its connection, and has no file to damage.
                self._disconnect()
            yield

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._close_connection()
            self._connection = None

    async def _in_thread(self, work: Callable[[sqlite3.Connection], T], *, write: bool) -> T:
        left = threading.Event()

        def stop_if_cancelled() -> None:
            if left.is_set():  # asyncio's own cancellation leaves a thread running, and doesn't tell anyio.
                raise InterruptedError
            anyio.from_thread.check_cancelled()

        deadline = time.monotonic() + BUSY_SECONDS
        transact = functools.partial(self._transact, work, write, deadline, stop_if_cancelled)
        try:
            return await anyio.to_thread.run_sync(
                transact, abandon_on_cancel=not write, limiter=self._queue()
            )
        finally:
            left.set()

    def _queue(self) -> anyio.CapacityLimiter:
        """Where this event loop's tasks wait, so that a locked file takes no threads from other work."""
        queues = _QUEUES.get(None)
        if queues is None:
            queues = weakref.WeakKeyDictionary()
            _QUEUES.set(queues)
        if self not in queues:
            queues[self] = anyio.CapacityLimiter(1)
        return queues[self]

    def _transact(
        self,
        work: Callable[[sqlite3.Connection], T],
        write: bool,
        deadline: float,
        stop_if_cancelled: Callable[[], None],
    ) -> T:
        def attempt() -> T:
            stop_if_cancelled()
            while not self.lock.acquire(timeout=_SLICE):
                stop_if_cancelled()
            try:
                db = self._connection or self._connect()
                with db:
                    # A writer takes the whole lock first, so that it never has to wait in the middle.
                    db.execute("BEGIN EXCLUSIVE" if write else "BEGIN")
                    result = work(db)
                    stop_if_cancelled()
                return result
            finally:
                self.lock.release()

        try:
            return retry_while_busy(attempt, deadline)
        except sqlite3.Error as error:
            advice = _ADVICE.get(code_of(error), "It seems damaged; add the documents to a new file.")
            text = f"{self.path} was left unchanged: {error}. {advice}"
            raise (BusyError if is_busy(error) else StorageError)(text, path=self.path) from error

    def _connect(self) -> sqlite3.Connection:
        if self._closed:
            raise ValueError(f"The index {self.path} is closed. Open it again with Index(...).")
        address = self.path
        if address != MEMORY:
            address = f"{Path(self.absolute_path).as_uri()}?mode={'rwc' if self._create else 'rw'}"
            if not (self._create or os.path.exists(self.absolute_path)):
                raise StorageError(
                    f"The index {self.absolute_path} is not there. A process that is handed an Index must "
                    "be able to reach its file.",
                    path=self.path,
                )
        db = sqlite3.connect(address, _SLICE, isolation_level=None, check_same_thread=False, uri=True)
        try:
            db.execute("PRAGMA secure_delete = ON")
            self._check(db)
        except BaseException:
            db.close()
            raise
        self._connection = db
        self._create = False
        self._close_connection = weakref.finalize(self, db.close)
        self._close_connection.atexit = False  # At exit, a daemon thread may still be using it.
        return db
