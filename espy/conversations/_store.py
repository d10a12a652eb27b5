"""`Conversations`: opening, branching and listing the conversations in a database."""

from __future__ import annotations

import functools
import math
import os
import random
import re
import threading
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Literal, TypeVar

import anyio

from espy import ActionTimeoutError, Agent, Budget, StorageError, ToolCall
from espy.conversations import _history
from espy.conversations._autosave import DAMAGE, Autosave, Contents, describe_damage, fork_for_caller
from espy.conversations._database import Connection, Database, as_bytes, as_text, in_thread, unpack
from espy.conversations._history import Stored
from espy.conversations._leases import Leases, Ticket, lock_name
from espy.conversations._shared_budget import SharedBudget, wait_for_settlements
from espy.conversations._spending import PERIODS, Spending
from espy.conversations._sqlite import SQLite

A = TypeVar("A", bound=Agent[Any])
T = TypeVar("T")
LONGEST_ID = 1000  # Bytes. PostgreSQL cannot index a much longer one.
_CACHE_BYTES = 8_000_000  # As stored. They take several times that in memory.
_CACHE_ENTRIES = 256
_jitter = random.Random()


class Conversations:
    """Conversations that outlast their process. Any number of tasks, processes and machines may share them.

    Making one touches no database. A database that cannot be used raises `StorageError` at each use.

    Args:
        database: A SQLite file, which is made if need be, or a `postgresql://` URL (extra `postgres`).
        lease: The seconds after which a holder that is frozen or cut off loses its conversation.
    """

    def __init__(self, database: str | os.PathLike[str], *, lease: float = 15.0) -> None:
        if not 0 < lease < math.inf:
            raise ValueError(f"lease is a number of seconds above 0, not {lease!r}.")
        self._database = _database_at(os.fspath(database))
        self._leases = Leases(self._database, lease)
        self._recent = _Recent()
        self._budgets: weakref.WeakValueDictionary[object, Budget] = weakref.WeakValueDictionary()

    def __repr__(self) -> str:
        return f"Conversations({self._database.name!r})"

    @asynccontextmanager
    async def open(self, id: str, agent: A, *, timeout: float | None = 60.0) -> AsyncIterator[A]:
        """Wait for this conversation, and give a fork of `agent` that holds it until the block ends.

        It is stored as each action ends, before and after each tool that isn't `repeatable`, and as the block
        ends. A new conversation starts with `agent`'s messages. The fork has its own copy of `data`.

        Raises:
            ActionTimeoutError: Others held it for all of `timeout` seconds.
            StorageError: The database cannot be used, or this holder has lost the conversation.
        """
        if not isinstance(agent, Agent):
            raise TypeError(f"open takes an id and then an Agent, not {type(agent).__name__}.")
        async with self._holding(id, timeout) as holder:
            chat = fork_for_caller(agent)
            autosave = await in_thread(functools.partial(holder.load, chat))
            async with autosave:
                yield chat

    async def branch(self, id: str, new_id: str, *, timeout: float | None = 60.0) -> None:
        """Start `new_id` from `id` as it was last stored. No message is copied, and no approval is either.

        Raises:
            ValueError: There is no conversation `id`, or there already is a `new_id`.
        """
        key = _key_of(id)
        new_key = _key_of(new_id)

        def check(sql: Connection) -> None:
            if not _history.exists(sql, key):
                raise ValueError(f"There is no conversation {id!r:.80} to branch from.")
            if _history.exists(sql, new_key):
                raise ValueError(f"The conversation {new_id!r:.80} already exists. Delete it first.")

        def work(sql: Connection) -> None:
            check(sql)
            _history.branch(sql, key, new_key)

        await self._read(check)  # A wrong call should not first wait for its turn.
        async with self._holding(new_id, timeout) as holder:
            await in_thread(lambda: holder.change(work, lock_name(key)))

    async def delete(self, id: str, *, timeout: float | None = 60.0) -> None:
        """Wait for this conversation as `open` does, and delete it if it exists. Its branches stay whole."""
        key = _key_of(id)
        async with self._holding(id, timeout) as holder:
            await in_thread(functools.partial(self._delete, holder, key))
        await in_thread(self._database.erase_deleted)  # Only now has its id left the queue.

    def _delete(self, holder: _Holder, key: bytes) -> None:
        holder.change(lambda sql: _history.delete(sql, key))
        self._recent.take(key)

    async def ids(self) -> list[str]:
        """The id of every conversation, sorted."""
        rows = await self._read(lambda sql: sql.run("SELECT id FROM espy_conversations ORDER BY id"))
        return [as_text(key) for (key,) in rows]

    async def pending(self) -> dict[str, list[ToolCall]]:
        """The calls that await approval, under the id of each conversation that has any."""
        query = "SELECT id, pending FROM espy_conversations WHERE pending IS NOT NULL ORDER BY id"
        rows = await self._read(lambda sql: sql.run(query))
        return {as_text(key): [ToolCall(**call) for call in unpack(calls)] for key, calls in rows}

    def budget(self, name: str, per: Literal["hour", "day", "month"] | None = None, **limits: Any) -> Budget:
        """A `Budget` whose spending is kept in the database, so that it holds across processes.

        Args:
            name: Whose budget it is. Budgets with the same `name` and `per` share their spending.
            per: Start again at each hour, day or month of the calendar, in UTC.
            **limits: Those of `Budget`. They are not stored, so they may change at any time.
        """
        if per not in PERIODS:
            raise ValueError(f'per is "hour", "day", "month" or None, not {per!r:.40}.')
        budget = SharedBudget(Spending(self._leases, _key_of(name), per), in_thread, **limits)
        # An agent and its sub-agent that each ask for this budget must get one object, or they pay twice.
        return self._budgets.setdefault((name, per, repr(budget)), budget)

    def close(self) -> None:
        """Close its connections, once no conversation is open. This is optional, and it stays usable."""
        wait_for_settlements()
        self._database.close()

    async def _read(self, work: Callable[[Connection], T]) -> T:
        return await in_thread(functools.partial(self._database.read, work))

    @asynccontextmanager
    async def _holding(self, id: str, timeout: float | None) -> AsyncIterator[_Holder]:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout is a number of seconds, at least 0, not {timeout!r}.")
        holder = _Holder(self._leases, self._recent, id)
        try:
            await holder.wait_for_turn(timeout)
            yield holder
        finally:
            try:
                await in_thread(holder.leave)
            finally:  # An event loop that is closing cancels every task, even one that was about to leave.
                holder.stop_renewing()


class _Holder:
    """One turn at one conversation. Every write first checks that the turn is still this holder's."""

    def __init__(self, leases: Leases, recent: _Recent, id: str) -> None:
        self._database = leases.database
        self._recent = recent
        self._key = _key_of(id)
        self._ticket = Ticket(leases, self._key)
        self._about = f"The conversation {id!r:.80} in {self._database.name}"
        self._stored: Stored | None = None
        self._writes_begun = 0
        self._latest_write = 0

    async def wait_for_turn(self, timeout: float | None) -> None:
        began = anyio.current_time()
        deadline = math.inf if timeout is None else began + timeout
        while True:
            await anyio.lowlevel.checkpoint_if_cancelled()
            ahead = await in_thread(self._ticket.count_ahead)
            if not ahead:
                return
            now = anyio.current_time()
            if now >= deadline:
                text = f"{self._about} was still open elsewhere after the timeout of {timeout} s."
                raise ActionTimeoutError(text, timeout=timeout)
            # Look less often the longer the wait has been, and the further back in the queue this is.
            pause = min(0.002 + (now - began) / 20, 0.05) * min(ahead, 10) * _jitter.uniform(0.5, 1)
            await anyio.sleep(min(pause, deadline - now))

    def load(self, chat: Agent[Any]) -> Autosave:
        """Put the conversation into `chat`, and return what will keep it stored."""
        with self._ticket.lock:
            known = self._recent.take(self._key)
            try:
                self._stored = self._database.read(lambda sql: _history.read(sql, self._key, known))
                return Autosave(chat, self._stored.contents if self._stored else None, self._store)
            except StorageError:
                raise
            except DAMAGE as error:
                text = f"{self._about} is damaged: {describe_damage(error)}. It was left unchanged."
                raise StorageError(text, path=self._database.path) from error

    async def _store(self, contents: Contents) -> None:
        self._writes_begun += 1
        await in_thread(functools.partial(self._write, contents, self._writes_begun))

    def _write(self, contents: Contents, number: int) -> None:
        with self._ticket.lock:
            # Two tools may end at once. Their threads run in any order, and the later state must stay.
            if number < self._latest_write:
                return
            self._stored = self._transact(lambda sql: _history.write(sql, self._key, contents, self._stored))
            self._latest_write = number

    def change(self, work: Callable[[Connection], object], *other_names: bytes) -> None:
        with self._ticket.lock:
            self._transact(work, *other_names)

    def _transact(self, work: Callable[[Connection], T], *other_names: bytes) -> T:
        def checked(sql: Connection) -> T:
            if not self._ticket.is_first(sql):
                raise StorageError(
                    f"{self._about} went to another holder while this process was frozen or cut off, so "
                    "nothing was written. Open it again.",
                    path=self._database.path,
                )
            return work(sql)

        return self._database.write([self._ticket.name, *other_names], checked)

    def stop_renewing(self) -> None:
        self._ticket.stop_renewing()

    def leave(self) -> None:
        if self._stored is not None:
            self._recent.put(self._key, self._stored)
        self._ticket.leave()
        wait_for_settlements()


class _Recent:
    """The conversations that were open last, so that a long one is not read again at every turn."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[bytes, Stored] = {}

    def take(self, key: bytes) -> Stored | None:
        with self._lock:
            return self._entries.pop(key, None)

    def put(self, key: bytes, stored: Stored) -> None:
        with self._lock:
            self._entries[key] = stored
            size = sum(each.size for each in self._entries.values())
            while size > _CACHE_BYTES or len(self._entries) > _CACHE_ENTRIES:
                size -= self._entries.pop(next(iter(self._entries))).size


def _database_at(address: str) -> Database:
    if address.startswith(("postgresql://", "postgres://")):
        from espy.conversations._postgres import PostgreSQL

        return PostgreSQL(address)
    # Such an address is not quoted, since it may hold a password.
    if address in ("", ":memory:") or re.search(r"://|\b(host|dbname|password) *=", address):
        raise ValueError("Conversations takes the path of a SQLite file, or a URL that starts postgresql://.")
    return SQLite(address)


def _key_of(name: str) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"An id or a budget's name is a str, not {type(name).__name__}.")
    key = as_bytes(name)
    if not 0 < len(key) <= LONGEST_ID:
        raise ValueError(f"An id or a budget's name takes 1 to {LONGEST_ID:,} bytes, not {len(key):,}.")
    return key
