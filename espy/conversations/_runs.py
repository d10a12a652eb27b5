"""The runs that are going on, so that any process can show how far one has come, and stop it.

A run is a lease whose terms are its progress. It is stopped by deleting that lease. One thread writes the
progress of all of a process's runs, and looks for the leases that have gone.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import attrs

from espy import Signal, StorageError
from espy.conversations._database import (
    Connection,
    as_text,
    in_thread,
    key_of,
    new_number,
    pack,
    range_of,
    unpack,
)
from espy.conversations._leases import Leases

TICK_SECONDS = 0.3
_PREFIX = b"run "


@attrs.define
class _Run:
    name: bytes
    describe: Callable[[], Any]
    stop: Signal
    written: Any


class Runs:
    """The runs of all processes, on all conversations."""

    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._database = leases.database
        self._lock = threading.Lock()
        self._own: dict[int, _Run] = {}  # By token.
        self._watcher: threading.Thread | None = None

    @asynccontextmanager
    async def running(self, id: str, describe: Callable[[], Any], stop: Signal) -> AsyncIterator[None]:
        """Be a run on this conversation until the block ends.

        Args:
            describe: Gives the progress as new JSON values. Another thread calls it.
            stop: It is cancelled if the run is to stop.
        """
        token = new_number()
        run = _Run(_name_of(id), describe, stop, describe())
        try:
            await in_thread(functools.partial(self._begin, token, run))
            yield
        finally:
            with self._lock:
                self._own.pop(token, None)
            self._leases.forget(token)
            with suppress(StorageError):  # If the database is away, the lease ends by itself.
                await in_thread(functools.partial(self._remove, run.name, token))

    async def notice_stops(self, id: str) -> None:
        """Learn now, and not at the next tick, which of this process's runs on a conversation are to stop."""
        name = _name_of(id)
        with self._lock:
            runs = {token: run for token, run in self._own.items() if run.name == name}
        await in_thread(functools.partial(self._notice_stops, runs, name))

    async def progress(self, id: str) -> list[Any]:
        """The progress of each run on this conversation, oldest first."""
        name = _name_of(id)
        return await in_thread(lambda: self._database.read(lambda sql: self._progress(sql, name)))

    async def by_conversation(self, prefix: str) -> dict[str, list[Any]]:
        """`progress`, for each conversation that has a run and whose id starts with `prefix`."""
        start = _name_of(prefix)

        def work(sql: Connection) -> dict[str, list[Any]]:
            query = "SELECT DISTINCT name FROM espy_leases WHERE name >= ? AND name < ?"
            found = {name: self._progress(sql, name) for (name,) in sql.run(query, *range_of(start))}
            return {as_text(name.removeprefix(_PREFIX)): runs for name, runs in found.items() if runs}

        return await in_thread(lambda: self._database.read(work))

    async def stop(self, id: str) -> bool:
        """Have each run on this conversation stop, and say whether there was any."""
        return await in_thread(functools.partial(self._stop, _name_of(id)))

    async def clear_dead(self, id: str) -> None:
        """Delete the leases of this conversation's runs whose processes have died."""
        name = _name_of(id)
        await in_thread(lambda: self._database.write([name], lambda sql: self._clear_dead(sql, name)))

    def _clear_dead(self, sql: Connection, name: bytes) -> None:
        for row in self._leases.on(sql, name):
            if self._leases.is_dead(sql, row):
                self._leases.remove(sql, name, row.token)

    def _progress(self, sql: Connection, name: bytes) -> list[Any]:
        return [unpack(row.terms) for row in self._leases.living_on(sql, name) if row.terms]

    def _begin(self, token: int, run: _Run) -> None:
        def add(sql: Connection) -> None:
            self._clear_dead(sql, run.name)
            self._leases.add(sql, run.name, token, pack(run.written))

        self._database.write([run.name], add, durable=False)
        with self._lock:
            self._own[token] = run
            if self._watcher is None or not self._watcher.is_alive():  # A forked process has lost it.
                self._watcher = threading.Thread(target=self._keep_watching, name="espy.runs", daemon=True)
                self._watcher.start()

    def _remove(self, name: bytes, token: int) -> None:
        self._database.write([name], lambda sql: self._leases.remove(sql, name, token), durable=False)

    def _stop(self, name: bytes) -> bool:
        living = self._database.read(lambda sql: self._leases.living_on(sql, name))
        # The newest goes first, or it could get its turn as the one before it stops.
        for row in reversed(living):
            run = self._own.get(row.token)
            if run is not None:
                run.stop.cancel()
            self._remove(name, row.token)
        return bool(living)

    def _keep_watching(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            with self._lock:
                runs = dict(self._own)
                if not runs:
                    self._watcher = None
                    return
            with suppress(StorageError):  # A run learns of that at its own next write.
                self._notice_stops(runs, _PREFIX)
                self._write_progress(runs)

    def _notice_stops(self, runs: dict[int, _Run], prefix: bytes) -> None:
        """Stop those of `runs` that have no lease. All of their names start with `prefix`."""
        query = "SELECT token FROM espy_leases WHERE name >= ? AND name < ?"
        rows = self._database.read(lambda sql: sql.run(query, *range_of(prefix)))
        tokens = {token for (token,) in rows}
        for token in reversed(runs):
            if token not in tokens:
                runs[token].stop.cancel()

    def _write_progress(self, runs: dict[int, _Run]) -> None:
        now = {token: run.describe() for token, run in runs.items()}
        changed = [token for token, run in runs.items() if now[token] != run.written]
        if changed:
            self._leases.set_terms([(pack(now[token]), runs[token].name, token) for token in changed])
        for token in changed:
            runs[token].written = now[token]


def _name_of(id: str) -> bytes:
    return _PREFIX + key_of(id)
