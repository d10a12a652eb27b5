"""The store's SQLite side: one file, shared by the processes of one machine."""

from __future__ import annotations

import glob
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from espy._sqlite import StillBusyError, disconnect_for_forks, retry_while_busy
from espy.conversations._database import BUSY_SECONDS, Database
from espy.errors import StorageError

# Closing a file drops all of a process's locks on it, so no thread may connect while another creates it.
_creating = threading.Lock()


class SQLite(Database):
    errors = (sqlite3.Error, OSError)
    most_connections = 1  # SQLite has one writer anyway, and threads queue better than its busy wait does.

    def __init__(self, path: str) -> None:
        self.name = os.path.realpath(os.path.expanduser(path))
        self.path = self.name
        self._shown_alive: int | None = None
        super().__init__()
        disconnect_for_forks(self)

    def show_alive(self) -> int:
        """Lock a file beside the database. The lock ends when this process does, which others can see."""
        if self._shown_alive != self.identity:
            for path in glob.glob(f"{glob.escape(self.name)}-holder-*[0-9]"):
                _clear_if_dead(path)
            alive = filelock.FileLock(f"{self.name}-holder-{self.identity}", thread_local=False)
            alive.acquire(BUSY_SECONDS)
            self._let_go = weakref.finalize(self, _let_go, alive, os.getpid())
            self._shown_alive = self.identity
        return self.identity

    def close(self) -> None:
        with self.disconnected():
            if self._shown_alive is not None:
                self._shown_alive = None
                self._let_go()

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        with self._room:
            super().close()
            yield

    def erase_deleted(self) -> None:
        """`secure_delete` blanks a row, but not the copies that moving it has left, nor those in the log."""
        self.read(lambda sql: sql.run("VACUUM"))
        deadline = time.monotonic() + BUSY_SECONDS
        try:
            retry_while_busy(self._empty_log, deadline)
        except StillBusyError:
            raise StorageError(
                f"The conversation is deleted, but its text is still in {self.name}-wal, because "
                "another program keeps reading the file. Delete it again when that has ended.",
                path=self.path,
            ) from None

    def _empty_log(self) -> None:
        """This waits for readers and writers, but not for another process that is doing the same."""
        [(was_busy, *_)] = self.read(lambda sql: sql.run("PRAGMA wal_checkpoint(TRUNCATE)"))
        if was_busy:
            raise StillBusyError

    def connect(self) -> _Connection:
        file = Path(self.name)
        file.parent.mkdir(parents=True, exist_ok=True)
        with _creating, suppress(FileExistsError):
            file.touch(0o600, exist_ok=False)
        connection = _Connection(self)
        try:
            connection.set_up()
        except BaseException:
            connection.close()
            raise
        return connection


class _Connection:
    def __init__(self, database: SQLite) -> None:
        self._path = database.name
        self._database = weakref.proxy(database)  # Or its finalizer would keep it alive.
        self._sqlite = sqlite3.connect(
            self._path, BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )

    def set_up(self) -> None:
        tables = {name for (name,) in self.run("SELECT name FROM sqlite_master")}
        if tables and "espy_schema" not in tables:
            raise StorageError(
                f"{self._path} is a database of another kind. It was left unchanged; name another file.",
                path=self._path,
            )
        if not tables:  # When two processes do this at once, SQLite refuses one of them and does not wait.
            retry_while_busy(lambda: self.run("PRAGMA journal_mode = WAL"), time.monotonic() + BUSY_SECONDS)
        self.run("PRAGMA secure_delete = ON")
        self.run("PRAGMA wal_autocheckpoint = 64")  # By default the log beside the file grows to 4 MB.
        self.run("PRAGMA journal_size_limit = 262144")

    def run(self, sql: str, *values: Any) -> list[Any]:
        sql = sql.format(bytes="BLOB", now="((julianday('now') - 2440587.5) * 86400)")
        return self._sqlite.execute(sql, values).fetchall()

    def run_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        for row in rows:
            self.run(sql, *row)

    def begin(self, names: Sequence[bytes], *, durable: bool) -> None:
        self.run("PRAGMA synchronous = FULL" if durable else "PRAGMA synchronous = NORMAL")
        self.run("BEGIN IMMEDIATE")

    def lock(self, names: Sequence[bytes]) -> None:
        """A transaction already has the whole file to itself."""

    def has_schema(self) -> bool:
        return bool(self.run("SELECT 1 FROM sqlite_master WHERE name = 'espy_schema'"))

    def owner(self) -> int:
        identity: int = self._database.show_alive()
        return identity

    def is_dead(self, owner: int) -> bool:
        return _clear_if_dead(f"{self._path}-holder-{owner}")

    def close(self) -> None:
        self._sqlite.close()


def _let_go(alive: filelock.BaseFileLock, pid: int) -> None:
    if pid == os.getpid():
        with suppress(OSError):
            os.unlink(alive.lock_file)
        alive.release()


def _clear_if_dead(path: str) -> bool:
    """Delete a holder's file if no process has it locked, and say whether that was so."""
    try:
        with filelock.FileLock(path, blocking=False), suppress(OSError):
            os.unlink(path)
    except (filelock.Timeout, PermissionError):
        return False
    return True
