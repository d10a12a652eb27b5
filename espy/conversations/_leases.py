"""Rows that last only while their process does: a place in a queue, a share of a budget, or a run."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from espy.conversations._database import Connection, Database, new_number
from espy.errors import StorageError


class Row(NamedTuple):
    token: int
    owner: int | None
    expired: bool
    terms: bytes | None


class Leases:
    """One process's leases. A thread renews them, so they outlast a blocked event loop."""

    def __init__(self, database: Database, seconds: float) -> None:
        self.database = database
        self._seconds = seconds
        self._start()

    def _start(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._live: dict[int, bytes] = {}  # The name that each token is a lease on.
        self._renewer: threading.Thread | None = None

    def add(self, sql: Connection, name: bytes, token: int, terms: bytes | None = None) -> None:
        """Put a lease behind the others on `name`, which the transaction must have locked."""
        if self._pid != os.getpid():
            self._start()
        with self._lock:
            self._live[token] = name
            if self._renewer is None:
                self._renewer = threading.Thread(target=self._keep_renewing, name="espy.leases", daemon=True)
                self._renewer.start()
        [(place,)] = sql.run("SELECT coalesce(max(place), 0) + 1 FROM espy_leases WHERE name = ?", name)
        insert = "INSERT INTO espy_leases VALUES (?, ?, ?, ?, {now} + ?, ?)"
        sql.run(insert, name, place, token, sql.owner(), self._seconds, terms)

    def remove(self, sql: Connection, name: bytes, token: int) -> None:
        sql.run("DELETE FROM espy_leases WHERE name = ? AND token = ?", name, token)

    def forget(self, token: int) -> None:
        """Stop renewing a lease. If its row is still there, it then counts as dead."""
        with self._lock:
            self._live.pop(token, None)

    def on(self, sql: Connection, name: bytes) -> list[Row]:
        """The leases on `name`, oldest first."""
        query = "SELECT token, owner, expires < {now}, terms FROM espy_leases WHERE name = ? ORDER BY place"
        return [Row(*row) for row in sql.run(query, name)]

    def living_on(self, sql: Connection, name: bytes) -> list[Row]:
        return [row for row in self.on(sql, name) if not self.is_dead(sql, row)]

    def set_terms(self, rows: list[tuple[bytes, bytes, int]]) -> None:
        """Change some of its own leases. Each row is the new terms, a name and a token."""
        self._update_own("UPDATE espy_leases SET terms = ? WHERE name = ? AND token = ?", rows)

    def is_dead(self, sql: Connection, row: Row) -> bool:
        if row.token in self._live and self._pid == os.getpid():
            return False
        if row.expired or row.owner == self.database.identity:
            return True
        return row.owner is not None and sql.is_dead(row.owner)

    def _keep_renewing(self) -> None:
        while True:
            time.sleep(self._seconds / 4)
            with self._lock:
                live = [(self._seconds, name, token) for token, name in self._live.items()]
                if not live:
                    self._renewer = None
                    return
            with suppress(StorageError):  # A holder learns of a lost lease at its next write.
                self._update_own(
                    "UPDATE espy_leases SET expires = {now} + ? WHERE name = ? AND token = ?", live
                )

    def _update_own(self, update: str, rows: Sequence[Sequence[object]]) -> None:
        """These updates take one lock, since two that met the rows in different orders would deadlock."""
        own_name = b"renew %d" % self.database.identity
        self.database.write([own_name], lambda sql: sql.run_many(update, rows), durable=False)


class Ticket:
    """A place in the queue for one conversation. The first in the queue holds it.

    Attributes:
        lock: Held during each use of the database. asyncio can cancel a task whose thread is still at work,
            and that work must end before the next begins.
    """

    def __init__(self, leases: Leases, key: bytes) -> None:
        self.name = lock_name(key)
        self.lock = threading.Lock()
        self._leases = leases
        self._token = new_number()
        self._joined = False
        self._left = False

    def count_ahead(self) -> int:
        """Join the queue if need be, and say how many are ahead."""
        database = self._leases.database
        with self.lock:
            ahead = database.read(self._look) if self._joined else None
            if ahead is None:
                ahead = database.write([self.name], self._move_up, durable=False)
            return ahead

    def _look(self, sql: Connection) -> int | None:
        """How many are ahead, or `None` if the queue needs mending. Waiting must not take the write lock."""
        rows = self._leases.on(sql, self.name)
        tokens = [row.token for row in rows]
        if self._token not in tokens or self._leases.is_dead(sql, rows[0]):
            return None
        return tokens.index(self._token)

    def _move_up(self, sql: Connection) -> int:
        if self._left:
            return 0
        ahead = 0
        for row in self._leases.on(sql, self.name):
            if row.token == self._token:
                return ahead
            if self._leases.is_dead(sql, row):
                self._leases.remove(sql, self.name, row.token)
            else:
                ahead += 1
        self._joined = True
        self._leases.add(sql, self.name, self._token)
        return ahead

    def is_first(self, sql: Connection) -> bool:
        query = "SELECT token FROM espy_leases WHERE name = ? ORDER BY place LIMIT 1"
        return sql.run(query, self.name) == [(self._token,)]

    def leave(self) -> None:
        """Give up the place. If the database is away, the lease ends by itself."""
        with self.lock:
            self._left = True
            try:
                if self._joined:
                    with suppress(StorageError):
                        self._leases.database.write([self.name], self._remove, durable=False)
            finally:
                self._leases.forget(self._token)

    def stop_renewing(self) -> None:
        """Let the place lapse, without waiting for the database."""
        self._left = True
        self._leases.forget(self._token)

    def _remove(self, sql: Connection) -> None:
        self._leases.remove(sql, self.name, self._token)


def lock_name(key: bytes) -> bytes:
    """The name that a transaction locks in order to change the conversation with this id."""
    return b"conversation " + key
