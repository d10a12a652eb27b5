"""The tables of an index's file, version by version."""

from __future__ import annotations

import sqlite3
from typing import Any

from espy.rag.keywords import TOKENIZER
from espy.storage import check_format

VERSION = 3
APPLICATION_ID = int.from_bytes(b"espy")
_VERSION_1 = (
    f"PRAGMA application_id = {APPLICATION_ID}",
    "CREATE TABLE embedder (name TEXT, dimensions INTEGER)",
    "CREATE TABLE sources (name TEXT PRIMARY KEY, digest TEXT NOT NULL)",
    "CREATE TABLE chunks (id INTEGER PRIMARY KEY AUTOINCREMENT, source TEXT NOT NULL, text TEXT NOT NULL)",
    "CREATE INDEX chunks_by_source ON chunks (source)",
    "CREATE TABLE vectors (id INTEGER PRIMARY KEY, vector BLOB NOT NULL)",
    f'CREATE VIRTUAL TABLE words USING fts5 (text, tokenize = "{TOKENIZER}")',
)
# Metadata and headings are JSON. `tags` has a row for each of a document's metadata values, with the ids of
# the document's first and last chunk.
_VERSION_2 = (
    "ALTER TABLE sources ADD COLUMN metadata TEXT NOT NULL DEFAULT '{}'",
    "ALTER TABLE chunks ADD COLUMN heading TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE chunks ADD COLUMN page INTEGER",
    "CREATE TABLE tags (key TEXT, value TEXT, first INTEGER, last INTEGER, PRIMARY KEY (key, value, first)) "
    "WITHOUT ROWID",
    "CREATE INDEX tags_by_chunk ON tags (first)",
)
# `folder` is where `add_folder` found a source, relative to the folder that the index is in.
_VERSION_3 = ("ALTER TABLE sources ADD COLUMN folder TEXT", "PRAGMA user_version = 3")


def create_if_blank(db: sqlite3.Connection, embedder: str | None) -> None:
    if not _is_blank(db):
        return
    with db:
        db.execute("BEGIN EXCLUSIVE")
        if _is_blank(db):  # Check again, as another process may have just created the tables.
            for statement in (*_VERSION_1, *_VERSION_2, *_VERSION_3):
                db.execute(statement)
            db.execute("INSERT INTO embedder VALUES (?, NULL)", (embedder,))


def version_of(db: sqlite3.Connection, path: str) -> int:
    """The file's version, or a `StorageError` if this espy cannot read it."""
    ours = one(db, "PRAGMA application_id") == APPLICATION_ID
    version: int = one(db, "PRAGMA user_version")
    header = {"format": "espy-index", "version": version}
    check_format(header if ours else None, "index", VERSION, path, path=path)
    return version


def migrate(db: sqlite3.Connection, path: str) -> None:
    """Bring an older file up to date, inside the transaction of its first change. No row is rewritten."""
    for step in (_VERSION_2, _VERSION_3)[version_of(db, path) - 1 :]:
        for statement in step:
            db.execute(statement)


def one(db: sqlite3.Connection, sql: str, *values: object) -> Any:
    row = db.execute(sql, values).fetchone()
    return row[0] if row else None


def _is_blank(db: sqlite3.Connection) -> bool:
    return not (one(db, "SELECT count(*) FROM sqlite_master") or one(db, "PRAGMA application_id"))
