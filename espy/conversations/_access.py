"""One process's access to the stored conversations. `Conversations` and the server are both built on it."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio

from espy import Agent
from espy.conversations import _history
from espy.conversations._autosave import Autosave, Contents
from espy.conversations._database import Connection, Database, as_text, in_thread, key_of, range_of, unpack
from espy.conversations._holder import Holder, Recent, reporting_damage
from espy.conversations._leases import Leases, lock_name
from espy.conversations._runs import Runs

T = TypeVar("T")


class Access:
    """A database, with this process's leases on it and its cache of it."""

    def __init__(self, database: Database, lease: float) -> None:
        self.database = database
        self.leases = Leases(database, lease)
        self.recent = Recent()
        self.runs = Runs(self.leases)

    async def query(self, work: Callable[[Connection], T]) -> T:
        await anyio.lowlevel.checkpoint_if_cancelled()  # Otherwise a loop of reads could never be cancelled.
        return await in_thread(functools.partial(self.database.read, work))

    @asynccontextmanager
    async def holding(self, id: str, timeout: float | None) -> AsyncIterator[Holder]:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout is a number of seconds, at least 0, not {timeout!r}.")
        holder = Holder(self.leases, self.recent, id)
        try:
            await holder.wait_for_turn(timeout)
            yield holder
        finally:
            try:
                await in_thread(holder.leave)
            finally:  # An event loop that is closing cancels every task, even one that was about to leave.
                holder.stop_renewing()

    @asynccontextmanager
    async def opening(self, id: str, chat: Agent[Any], timeout: float | None) -> AsyncIterator[Autosave]:
        """Wait for the conversation, put it into `chat`, and keep it stored until the block ends."""
        async with self.holding(id, timeout) as holder:
            autosave = await in_thread(functools.partial(holder.load, chat))
            async with autosave:
                yield autosave

    async def read(self, id: str) -> Contents | None:
        """The conversation as it was last stored, whoever holds it."""
        key = key_of(id)

        def work(sql: Connection) -> Contents | None:
            stored = _history.read_beside_writer(sql, key, self.recent.peek(key))
            if stored is None:
                return None
            self.recent.put(key, stored)
            return stored.contents

        with reporting_damage(self.database, id):
            return await self.query(work)

    async def exists(self, id: str) -> bool:
        key = key_of(id)
        return await self.query(lambda sql: _history.exists(sql, key))

    async def is_held(self, id: str) -> bool:
        name = lock_name(key_of(id))
        return bool(await self.query(lambda sql: self.leases.living_on(sql, name)))

    async def headers(self, prefix: str) -> dict[str, dict[str, Any]]:
        """All but the messages of each conversation whose id starts with `prefix`."""
        start = key_of(prefix)

        def work(sql: Connection) -> dict[str, dict[str, Any]]:
            query = "SELECT id, state FROM espy_conversations WHERE id >= ? AND id < ?"
            return {as_text(key): unpack(state) for key, state in sql.run(query, *range_of(start))}

        return await self.query(work)
