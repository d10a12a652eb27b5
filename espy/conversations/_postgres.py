"""The store's PostgreSQL side, for many machines."""

from __future__ import annotations

import hashlib
import os
import selectors
from collections.abc import Iterable, Sequence
from typing import Any

from espy.conversations._database import BUSY_SECONDS, Database
from espy.errors import needs_extra

with needs_extra("postgres", "Keeping conversations in PostgreSQL"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

# Without these, a server that stops answering would block a thread for many minutes. The URL may change them.
_PATIENCE = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
_BAD_URL = (
    "The PostgreSQL URL cannot be read. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any "
    "special character in the password percent-encoded, such as %40 for @."
)


class PostgreSQL(Database):
    errors = (psycopg.Error,)
    most_connections = 8

    def __init__(self, url: str) -> None:
        self._settings = {**_PATIENCE, **_read_url(url)}
        host = self._settings.get("host") or os.environ.get("PGHOST", "localhost")
        port = self._settings.get("port") or os.environ.get("PGPORT", "5432")
        self.name = f"postgresql://{host}:{port}/{self._settings.get('dbname', '')}"
        super().__init__()

    def connect(self) -> _Connection:
        # A pooler such as pgbouncer may run each transaction on another session, so nothing is prepared.
        session = psycopg.connect(autocommit=True, prepare_threshold=None, **self._settings)
        try:
            return _Connection(session, self.identity)
        except BaseException:
            session.close()
            raise

    def is_usable(self, connection: Any) -> bool:
        """An idle connection has something to read only when the server has closed it."""
        with selectors.DefaultSelector() as selector:
            selector.register(connection.fileno(), selectors.EVENT_READ)
            return not selector.select(0)


def _read_url(url: str) -> dict[str, Any]:
    """The URL's settings. A wrong URL is never quoted, since any part of it may be the password."""
    try:
        settings = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        settings = None
    if settings is None or any("@" in str(settings.get(part)) for part in ("host", "port", "dbname")):
        raise ValueError(_BAD_URL)
    return settings


class _Connection:
    """A connection that shares a lock on its process's number. The server frees it when the process dies."""

    def __init__(self, session: psycopg.Connection[Any], identity: int) -> None:
        self._session = session
        self.fileno = session.fileno
        self.close = session.close
        # Behind a pooler, a session's lock would outlive its process. Only a lease's end shows a death there.
        is_direct = self.run("SELECT pg_backend_pid()") == [(session.info.backend_pid,)]
        self._identity = identity if is_direct else None
        if is_direct:
            self.run("SELECT pg_advisory_lock_shared(?)", identity)

    def run(self, sql: str, *values: Any) -> list[Any]:
        cursor = self._session.execute(_in_dialect(sql), values or None)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def run_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        rows = list(rows)
        if rows:
            self._session.cursor().executemany(_in_dialect(sql), rows)

    def begin(self, names: Sequence[bytes], *, durable: bool) -> None:
        statements = [
            "BEGIN ISOLATION LEVEL READ COMMITTED",
            f"SET LOCAL lock_timeout = '{BUSY_SECONDS}s'",
            "SET LOCAL idle_in_transaction_session_timeout = '10s'",  # A frozen process must not keep a lock.
        ]
        if not durable:
            statements.append("SET LOCAL synchronous_commit = off")
        self.run("; ".join([*statements, _locking(names)]))

    def lock(self, names: Sequence[bytes]) -> None:
        self.run(_locking(names))

    def has_schema(self) -> bool:
        sql = "SELECT 1 FROM pg_tables WHERE tablename = 'espy_schema' AND schemaname = current_schema()"
        return bool(self.run(sql))

    def owner(self) -> int | None:
        return self._identity

    def is_dead(self, owner: int) -> bool:
        return self.run("SELECT pg_try_advisory_xact_lock(?)", owner) == [(True,)]


def _in_dialect(sql: str) -> bytes:
    now = "extract(epoch FROM clock_timestamp())::float8"
    return sql.format(bytes="BYTEA", now=now).replace("?", "%s").encode()


def _locking(names: Sequence[bytes]) -> str:
    """SQL that locks these names. Every transaction takes them in the same order, so none can deadlock."""
    keys = {int.from_bytes(hashlib.blake2b(name, digest_size=7).digest()) for name in names}
    return "; ".join(f"SELECT pg_advisory_xact_lock({key})" for key in sorted(keys))
