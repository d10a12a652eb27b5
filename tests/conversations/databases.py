"""Empty databases of both kinds, for the tests and the benchmarks."""

import os
import secrets
import sqlite3
from contextlib import closing, contextmanager

KINDS = ("sqlite", "postgres")
NO_POSTGRES = "needs a URL in ESPY_TEST_POSTGRES (.ci/postgres starts a server) and the `postgres` extra"


def has_postgres():
    try:
        import psycopg  # noqa: F401
    except ImportError:
        return False
    return bool(os.environ.get("ESPY_TEST_POSTGRES"))


@contextmanager
def empty_database(kind, folder):
    """The address of a new file, or of a new schema on the tests' server."""
    if kind == "sqlite":
        yield str(folder / "chat.db")
        return
    url = os.environ["ESPY_TEST_POSTGRES"]
    schema = f"test_{secrets.token_hex(6)}"
    query(url, f"CREATE SCHEMA {schema}")
    try:
        yield f"{url}{'&' if '?' in url else '?'}options=-csearch_path%3D{schema}"
    finally:
        query(url, f"DROP SCHEMA {schema} CASCADE")


def query(address, sql):
    if not address.startswith("postgres"):
        with closing(sqlite3.connect(address, isolation_level=None)) as connection:
            return connection.execute(sql).fetchall()
    import psycopg

    with psycopg.connect(address, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else []


def count_messages(address):
    return query(address, "SELECT count(*) FROM espy_messages")[0][0]


def size_on_disk(address):
    """The bytes of all its tables and indexes."""
    if not address.startswith("postgres"):
        return query(address, "PRAGMA page_count")[0][0] * query(address, "PRAGMA page_size")[0][0]
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    return int(query(address, f"SELECT sum(pg_total_relation_size(tablename::text)) FROM ({tables}) t")[0][0])
