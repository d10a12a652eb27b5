"""The SQLite file behind a cache: one table of keys and JSON values, which any process may share.

A value is a message as `Message.to_dict()` gives it, or the `value` and `usage` of an embedding request.
The file's `user_version` is the format's version.
"""

from __future__ import annotations

import functools
import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from espy._sqlite import disconnect_for_forks, retry_in_event_loop, retry_while_busy
from espy._warnings import warn
from espy.errors import StorageError
from espy.storage import check_format

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"espC")  # SQLite keeps it in the file's header.
_LOCK_WAIT = 10.0  # Seconds.


class CacheFile:
    """An open cache. Once it is closed, it has no entries and keeps none."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._absolute_path = os.path.abspath(path)
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._closed = False
        disconnect_for_forks(self)
        try:
            retry_while_busy(functools.partial(self._run, "SELECT 1"), time.monotonic() + _LOCK_WAIT)
        except sqlite3.Error as error:
            raise self._cannot_open(error) from error

    def _connect(self) -> sqlite3.Connection:
        # Without a timeout SQLite never blocks the event loop. A locked file is tried again instead.
        db = sqlite3.connect(self._absolute_path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            self._create_or_check(db)
        except BaseException:
            db.close()
            raise
        return db

    def _create_or_check(self, db: sqlite3.Connection) -> None:
        if self._is_blank(db):
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("BEGIN IMMEDIATE")
            if self._is_blank(db):  # Another process may have made it meanwhile.
                db.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, value TEXT NOT NULL)")
                db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {VERSION}")
            db.execute("COMMIT")
        is_cache = _pragma(db, "application_id") == _APPLICATION_ID
        header = {"format": "espy-cache" if is_cache else None, "version": _pragma(db, "user_version")}
        check_format(header, "cache", VERSION, self.path, path=self.path)
        db.execute("PRAGMA synchronous = NORMAL")  # A power cut may lose the last entries, but not the file.

    def _is_blank(self, db: sqlite3.Connection) -> bool:
        # SQLite takes a file of one byte for an empty database.
        if os.path.getsize(self._absolute_path) == 1:
            raise sqlite3.DatabaseError("file is not a database")
        has_tables = db.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
        return not (has_tables or _pragma(db, "application_id") or _pragma(db, "user_version"))

    def _cannot_open(self, error: sqlite3.Error) -> StorageError:
        if isinstance(error, sqlite3.OperationalError):
            return StorageError(f"The cache {self.path} cannot be opened: {error}.", path=self.path)
        problem = f"{self.path} is not an espy cache, or is damaged: {error}."
        return StorageError(f"{problem} It was left unchanged; name another file.", path=self.path)

    def damaged(self, error: Exception) -> StorageError:
        problem = f"The cache {self.path} cannot be read: {error!s:.200}."
        return StorageError(f"{problem} It was left unchanged; mend or move it.", path=self.path)

    async def get(self, key: str) -> Any:
        """The value under `key`, or `None`."""
        try:
            row = await self._execute("SELECT value FROM entries WHERE key = ?", key)
            return None if row is None else json.loads(row[0])
        except (sqlite3.Error, ValueError, RecursionError) as error:
            raise self.damaged(error) from error

    async def put(self, key: str, value: Any, *, replace: bool = False) -> None:
        """Keep `value`. Unless `replace` is set, a value that another process stored first stays.

        A failure is only a warning, since the value is paid for.
        """
        statement = f"INSERT OR {'REPLACE' if replace else 'IGNORE'} INTO entries VALUES (?, ?)"
        try:
            await self._execute(statement, key, json.dumps(value))
        except (sqlite3.Error, TypeError, ValueError) as error:
            warn(f"The cache {self.path} could not keep a reply: {error}.")

    async def put_durably(self, key: str, value: Any) -> None:
        """Return once `value` would survive a power cut, or raise `StorageError`."""
        try:
            await self._execute("PRAGMA synchronous = FULL")
            await self._execute("INSERT OR REPLACE INTO entries VALUES (?, ?)", key, json.dumps(value))
            await self._execute("PRAGMA synchronous = NORMAL")
        except sqlite3.Error as error:
            problem = f"The cache {self.path} could not be written: {error}."
            raise StorageError(problem, path=self.path) from error

    async def _execute(self, statement: str, *values: str) -> Any:
        run = functools.partial(self._run, statement, *values)
        return await retry_in_event_loop(run, time.monotonic() + _LOCK_WAIT)

    def _run(self, statement: str, *values: str) -> Any:
        with self._lock:
            if self._closed:
                return None
            self._db = self._db or self._connect()
            return self._db.execute(statement, values).fetchone()

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        with self._lock:
            if self._db is not None:
                self._db.close()
                self._db = None
            yield

    def close(self) -> None:
        with self.disconnected():
            self._closed = True


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])
