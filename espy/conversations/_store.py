"""`Conversations`: opening, branching and listing the conversations in a database."""

from __future__ import annotations

import functools
import math
import os
import re
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from operator import attrgetter
from typing import Any, Literal, TypeVar

import attrs

from espy import Agent, Budget, MessageStack, ToolCall, Usage
from espy.conversations import _history
from espy.conversations._access import Access
from espy.conversations._autosave import fork_for_caller, labelled_copy, thawed
from espy.conversations._database import Connection, Database, as_text, in_thread, key_of, unpack
from espy.conversations._holder import Holder
from espy.conversations._leases import lock_name
from espy.conversations._shared_budget import SharedBudget, wait_for_settlements
from espy.conversations._spending import PERIODS, Spending
from espy.conversations._sqlite import SQLite

A = TypeVar("A", bound=Agent[Any])


@attrs.frozen
class StoredConversation:
    """A copy of a conversation. Its attributes are those of an agent that has opened it."""

    messages: MessageStack
    pending: list[ToolCall]
    state: dict[str, Any]
    usage: Usage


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
        self._access = Access(self._database, lease)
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
        chat = fork_for_caller(agent)
        async with self._access.opening(id, chat, timeout):
            yield chat

    async def read(self, id: str) -> StoredConversation | None:
        """The conversation as it was last stored, or `None` if there is none. It waits for no holder.

        The result has `messages`, `pending`, `state` and `usage`. Changing them changes nothing stored.
        """
        contents = await self._access.read(id)
        if contents is None:
            return None
        messages = MessageStack(labelled_copy(each, {}) for each in contents.messages)  # Others share these.
        return StoredConversation(messages, contents.pending(), thawed(contents.state), contents.usage)

    async def branch(self, id: str, new_id: str, *, timeout: float | None = 60.0) -> None:
        """Start `new_id` from `id` as it was last stored. No message is copied, and no approval is either.

        Raises:
            ValueError: There is no conversation `id`, or there already is a `new_id`.
        """
        key = key_of(id)
        new_key = key_of(new_id)

        def check(sql: Connection) -> None:
            if not _history.exists(sql, key):
                raise ValueError(f"There is no conversation {id!r:.80} to branch from.")
            if _history.exists(sql, new_key):
                raise ValueError(f"The conversation {new_id!r:.80} already exists. Delete it first.")

        def work(sql: Connection) -> None:
            check(sql)
            _history.branch(sql, key, new_key)

        await self._access.query(check)  # A wrong call should not first wait for its turn.
        async with self._access.holding(new_id, timeout) as holder:
            await in_thread(lambda: holder.change(work, lock_name(key)))

    async def delete(self, id: str, *, timeout: float | None = 60.0) -> None:
        """Wait for this conversation as `open` does, and delete it if it exists. Its branches stay whole."""
        key = key_of(id)
        async with self._access.holding(id, timeout) as holder:
            await self._access.runs.clear_dead(id)  # A run that was killed has left its text.
            await in_thread(functools.partial(self._delete, holder, key))
        await in_thread(self._database.erase_deleted)  # Only now has its id left the queue.

    def _delete(self, holder: Holder, key: bytes) -> None:
        holder.change(lambda sql: _history.delete(sql, key))
        self._access.recent.take(key)

    async def ids(self) -> list[str]:
        """The id of every conversation, sorted."""
        rows = await self._access.query(lambda sql: sql.run("SELECT id FROM espy_conversations ORDER BY id"))
        return [as_text(key) for (key,) in rows]

    async def pending(self) -> dict[str, list[ToolCall]]:
        """The calls that await approval, under the id of each conversation that has any."""
        query = "SELECT id, pending FROM espy_conversations WHERE pending IS NOT NULL ORDER BY id"
        rows = await self._access.query(lambda sql: sql.run(query))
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
        budget = SharedBudget(Spending(self._access.leases, key_of(name), per), in_thread, **limits)
        # An agent and its sub-agent that each ask for this budget must get one object, or they pay twice.
        return self._budgets.setdefault((name, per, repr(budget)), budget)

    def close(self) -> None:
        """Close its connections, once no conversation is open. This is optional, and it stays usable."""
        wait_for_settlements()
        self._database.close()


access_of: Callable[[Conversations], Access] = attrgetter("_access")
"""What the server needs of a store beyond its public methods."""


def _database_at(address: str) -> Database:
    if address.startswith(("postgresql://", "postgres://")):
        from espy.conversations._postgres import PostgreSQL

        return PostgreSQL(address)
    # Such an address is not quoted, since it may hold a password.
    if address in ("", ":memory:") or re.search(r"://|\b(host|dbname|password) *=", address):
        raise ValueError("Conversations takes the path of a SQLite file, or a URL that starts postgresql://.")
    return SQLite(address)
