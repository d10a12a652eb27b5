"""The SQLite file behind a cache: one table of keys and JSON values, which any process may share."""

from __future__ import annotations

import json
import os
import sqlite3
import time
from typing import Any

import anyio

from espy._concurrency import LOCK
from espy._warnings import warn
from espy.errors import StorageError
from espy.storage import check_format

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"espC")  # SQLite keeps it in the file's header.
_LOCK_WAIT = 10.0  # Seconds.
_POLL = 0.005

# Connections that came through a fork. Closing one in the child would harm the parent's, so they are kept.
_inherited: list[sqlite3.Connection] = []


class CacheFile:
    """An open cache. Once it is closed, it has no entries and keeps none."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._absolute_path = os.path.abspath(path)
        self._closed = False
        try:
            self._connect()
            try:
                self._prepare()
            except BaseException:
                self.close()
                raise
        except sqlite3.Error as error:
            raise self._cannot_open(error) from error

    def _connect(self) -> None:
        # Without a timeout SQLite never blocks the event loop. A locked file is tried again instead.
        self._db = sqlite3.connect(
            self._absolute_path, timeout=0, isolation_level=None, check_same_thread=False
        )
        self._process = os.getpid()

    def _prepare(self) -> None:
        deadline = time.monotonic() + _LOCK_WAIT
        while True:
            try:
                self._create_or_check()
                return
            except sqlite3.OperationalError as error:
                self._db.rollback()
                if not _is_locked(error) or time.monotonic() > deadline:
                    raise
            time.sleep(_POLL)

    def _create_or_check(self) -> None:
        db = self._db
        if self._is_blank():
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("BEGIN IMMEDIATE")
            if self._is_blank():  # Another process may have made it meanwhile.
                db.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, value TEXT NOT NULL)")
                db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {VERSION}")
            db.execute("COMMIT")
        is_cache = self._pragma("application_id") == _APPLICATION_ID
        header = {"format": "espy-cache" if is_cache else None, "version": self._pragma("user_version")}
        check_format(header, "cache", VERSION, self.path, path=self.path)
        db.execute("PRAGMA synchronous = NORMAL")  # A power cut may lose the last entries, but not the file.

    def _is_blank(self) -> bool:
        # SQLite takes a file of one byte for an empty database.
        if os.path.getsize(self._absolute_path) == 1:
            raise sqlite3.DatabaseError("file is not a database")
        has_tables = self._db.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
        return not (has_tables or self._pragma("application_id") or self._pragma("user_version"))

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])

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

    async def _execute(self, statement: str, *values: str) -> Any:
        deadline = time.monotonic() + _LOCK_WAIT
        while not self._closed:
            try:
                with LOCK:
                    self._reconnect_after_fork()
                    return self._db.execute(statement, values).fetchone()
            except sqlite3.OperationalError as error:
                if not _is_locked(error) or time.monotonic() > deadline:
                    raise
            await anyio.sleep(_POLL)
        return None

    def _reconnect_after_fork(self) -> None:
        if self._process != os.getpid():
            _inherited.append(self._db)
            self._connect()

    def close(self) -> None:
        with LOCK:
            self._closed = True
            if self._process == os.getpid():
                self._db.close()
            else:
                _inherited.append(self._db)


def _is_locked(error: sqlite3.OperationalError) -> bool:
    return error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
