"""One turn at one conversation: waiting for it, loading it and writing it."""

from __future__ import annotations

import functools
import math
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import anyio

from espy import ActionTimeoutError, Agent, StorageError
from espy.conversations import _history
from espy.conversations._autosave import DAMAGE, Autosave, Contents, describe_damage
from espy.conversations._database import Connection, Database, in_thread, key_of
from espy.conversations._history import Stored
from espy.conversations._leases import Leases, Ticket
from espy.conversations._shared_budget import wait_for_settlements

T = TypeVar("T")
_CACHE_BYTES = 8_000_000  # As stored. They take several times that in memory.
_CACHE_ENTRIES = 256
_jitter = random.Random()


@contextmanager
def reporting_damage(database: Database, id: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except DAMAGE as error:
        text = f"{_about(database, id)} is damaged: {describe_damage(error)}. It was left unchanged."
        raise StorageError(text, path=database.path) from error


def _about(database: Database, id: str) -> str:
    return f"The conversation {id!r:.80} in {database.name}"


class Holder:
    """One turn at one conversation. Every write first checks that the turn is still this holder's."""

    def __init__(self, leases: Leases, recent: Recent, id: str) -> None:
        self._database = leases.database
        self._recent = recent
        self._key = key_of(id)
        self._ticket = Ticket(leases, self._key)
        self._id = id
        self._about = _about(self._database, id)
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
        with self._ticket.lock, reporting_damage(self._database, self._id):
            known = self._recent.take(self._key)
            self._stored = self._database.read(lambda sql: _history.read(sql, self._key, known))
            return Autosave(chat, self._stored.contents if self._stored else None, self._store)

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


class Recent:
    """The conversations that were open last, so that a long one is not read again at every turn."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[bytes, Stored] = {}

    def peek(self, key: bytes) -> Stored | None:
        return self._entries.get(key)

    def take(self, key: bytes) -> Stored | None:
        with self._lock:
            return self._entries.pop(key, None)

    def put(self, key: bytes, stored: Stored) -> None:
        with self._lock:
            self._entries[key] = stored
            size = sum(each.size for each in self._entries.values())
            while size > _CACHE_BYTES or len(self._entries) > _CACHE_ENTRIES:
                size -= self._entries.pop(next(iter(self._entries))).size
