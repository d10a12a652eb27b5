"""What SQLite and PostgreSQL have in common: the schema, a pool of connections, and transactions.

All of it blocks, and runs in threads, because psycopg's async side works on neither trio nor Windows.

Ids are UTF-8 bytes, and values are JSON under zlib. A row of each table holds:
    espy_conversations: An id, the number of its log, its usage, its state, its paused calls, the steers that
        wait, any flow that was cut short, and when it was written.
    espy_messages: One message, as `Message.to_dict()` gives it, at a place in a log. Its `labels` are what a
        chat page shows with it.
    espy_spans: A run of one log's messages. A conversation's spans, in order, are its buffer.
    espy_leases: A place in a conversation's queue, a running call's share of a budget, or a served run with
        its reply so far.
    espy_spending: What a budget has spent in one period.
"""

from __future__ import annotations

import json
import os
import secrets
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import anyio
import anyio.lowlevel

from espy import StorageError, run_together
from espy.storage import check_format

T = TypeVar("T")
VERSION = 2
LONGEST_ID = 1000  # Bytes. PostgreSQL cannot index a much longer one.
BUSY_SECONDS = 30  # How long a transaction waits for another one's lock.

_SCHEMA = (
    "CREATE TABLE espy_schema (format TEXT NOT NULL, version INTEGER NOT NULL)",
    f"INSERT INTO espy_schema VALUES ('espy-conversations', {VERSION})",
    """CREATE TABLE espy_conversations (
        id {bytes} PRIMARY KEY, log BIGINT NOT NULL, revision BIGINT NOT NULL, state {bytes} NOT NULL,
        pending {bytes})""",
    "CREATE INDEX espy_conversations_pending ON espy_conversations (id) WHERE pending IS NOT NULL",
    """CREATE TABLE espy_messages (
        log BIGINT, place INTEGER, body {bytes} NOT NULL, PRIMARY KEY (log, place))""",
    """CREATE TABLE espy_spans (
        reader BIGINT, place INTEGER, log BIGINT NOT NULL, start INTEGER NOT NULL, stop INTEGER NOT NULL,
        PRIMARY KEY (reader, place))""",
    "CREATE INDEX espy_spans_log ON espy_spans (log)",
    """CREATE TABLE espy_leases (
        name {bytes}, place BIGINT, token BIGINT NOT NULL, owner BIGINT, expires DOUBLE PRECISION NOT NULL,
        terms {bytes}, PRIMARY KEY (name, place))""",
    """CREATE TABLE espy_spending (
        name {bytes}, period TEXT, spent {bytes} NOT NULL, PRIMARY KEY (name, period))""",
)

_threads: anyio.lowlevel.RunVar[anyio.CapacityLimiter] = anyio.lowlevel.RunVar("espy.database_threads")
_inherited: list[object] = []  # A parent process's connections, which a child must neither use nor close.


class Connection(Protocol):
    """One connection. SQL has `?` for a value, `{bytes}` for that column type and `{now}` for the time."""

    def run(self, sql: str, *values: Any) -> list[Any]: ...
    def run_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...
    def close(self) -> None: ...

    def begin(self, names: Sequence[bytes], *, durable: bool) -> None:
        """Start a transaction that has these names to itself. Unless `durable`, a power cut may undo it."""

    def lock(self, names: Sequence[bytes]) -> None:
        """Take more names for the running transaction."""

    def has_schema(self) -> bool: ...

    def owner(self) -> int | None:
        """A number by which others can tell that this process lives, if there is a way to tell."""

    def is_dead(self, owner: int) -> bool: ...


class Database:
    """Runs functions on pooled connections. A subclass says how to connect.

    Attributes:
        name: What errors call it. It holds no password.
        path: The file, if it is one.
        identity: The `owner` of this process's connections.
    """

    name: str
    path: str | None = None
    errors: tuple[type[Exception], ...]
    most_connections: int

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self.pid = os.getpid()
        self.identity = new_number()
        self._room = threading.BoundedSemaphore(self.most_connections)
        self._idle: list[Connection] = []
        weakref.finalize(self, _close_all, self._idle, self.pid)

    def connect(self) -> Connection:
        raise NotImplementedError

    def read(self, work: Callable[[Connection], T]) -> T:
        """Run `work` outside any transaction."""
        return self.write((), work)

    def write(self, names: Sequence[bytes], work: Callable[[Connection], T], *, durable: bool = True) -> T:
        """Run `work` in a transaction that has `names` to itself."""
        if self.pid != os.getpid():
            self._start()
        with self._room:
            try:
                return self._transact(names, work, durable)
            except self.errors as error:
                reason = " ".join(str(error).split())
        # This is raised outside the handler, since the driver's error holds the connection and its password.
        raise StorageError(f"The conversations in {self.name} cannot be used: {reason}", path=self.path)

    def _transact(self, names: Sequence[bytes], work: Callable[[Connection], T], durable: bool) -> T:
        connection = self._take()
        try:
            if names:
                connection.begin(names, durable=durable)
            result = work(connection)
            if names:
                connection.run("COMMIT")
        except self.errors:
            connection.close()
            raise
        except BaseException:
            if names:
                connection.run("ROLLBACK")
            self._idle.append(connection)
            raise
        self._idle.append(connection)
        return result

    def erase_deleted(self) -> None:
        """Take what has been deleted out of the database's files, where espy can."""

    def is_usable(self, connection: Connection) -> bool:
        """Whether an idle connection is still open."""
        return True

    def _take(self) -> Connection:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                break
            if self.is_usable(connection):
                return connection
            connection.close()
        connection = self.connect()
        try:
            self._check_schema(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _check_schema(self, connection: Connection) -> None:
        if not connection.has_schema():
            connection.begin([b"schema"], durable=True)
            if not connection.has_schema():  # Another process may have come first.
                for statement in _SCHEMA:
                    connection.run(statement)
            connection.run("COMMIT")
        rows = connection.run("SELECT format, version FROM espy_schema")
        header = {"format": rows[0][0], "version": rows[0][1]} if rows else None
        check_format(header, "conversations", VERSION, self.name, path=self.path)
        if rows[0][1] < VERSION:
            # Its rows need no change. But an older espy would drop each conversation's state as it wrote.
            connection.begin([b"schema"], durable=True)
            connection.run("UPDATE espy_schema SET version = ? WHERE version < ?", VERSION, VERSION)
            connection.run("COMMIT")

    def close(self) -> None:
        """Close the idle connections. The next use opens new ones."""
        _close_all(self._idle, self.pid)


def _close_all(connections: list[Connection], pid: int) -> None:
    if pid != os.getpid():
        _inherited.extend(connections)
        return
    while connections:
        connections.pop().close()


async def in_thread(work: Callable[[], T]) -> T:
    """Run `work` to its end, even in a cancelled task. It takes none of the application's own threads."""
    limiter = _threads.get(None)
    if limiter is None:
        limiter = anyio.CapacityLimiter(16)
        _threads.set(limiter)
    results: list[T] = []

    async def run() -> None:
        with anyio.CancelScope(shield=True):
            results.append(await anyio.to_thread.run_sync(work, limiter=limiter))

    # asyncio's own cancellation passes through a shield, but not into a task of a task group.
    with anyio.CancelScope(shield=True):
        await run_together([run])
    return results[0]


def new_number() -> int:
    """A number that nothing else has, and that fits a BIGINT."""
    return secrets.randbits(63)


def as_bytes(text: str) -> bytes:
    """Text as it is stored. A text column would refuse NUL and lone surrogates."""
    return text.encode(errors="surrogatepass")


def key_of(name: str) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"An id or a budget's name is a str, not {type(name).__name__}.")
    key = as_bytes(name)
    if not 0 < len(key) <= LONGEST_ID:
        raise ValueError(f"An id or a budget's name takes 1 to {LONGEST_ID:,} bytes, not {len(key):,}.")
    return key


def range_of(prefix: bytes) -> tuple[bytes, bytes]:
    """The bounds of the keys that start with `prefix`. No text has the byte 255 in UTF-8."""
    return prefix, prefix + b"\xff"


def as_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def pack(value: Any) -> bytes:
    return zlib.compress(as_bytes(json.dumps(value, ensure_ascii=False, separators=(",", ":"))))


def unpack(data: bytes) -> Any:
    try:
        return json.loads(as_text(zlib.decompress(data)))
    except zlib.error as error:
        raise ValueError(error) from None
