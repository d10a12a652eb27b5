"""The index's SQLite file. Every method blocks, is one transaction, and may be called from any thread."""

from __future__ import annotations

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import attrs

from espy import StorageError
from espy.rag.keywords import TOKENIZER, match_expression, searchable
from espy.rag.passage import Passage
from espy.storage import check_format

if TYPE_CHECKING:
    from espy.rag.vectors import Matrix

VERSION = 1
APPLICATION_ID = int.from_bytes(b"espy")
BUSY_SECONDS = 30
_CANDIDATES = 50  # How far down each ranking is read.
# A place in a ranking is worth 1 / (_DAMPING + place). With the customary 60, any chunk that both rankings
# list would beat the one chunk that holds a rare name, which vectors often miss.
_DAMPING = 5
_SCHEMA = (
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
    "CREATE TABLE embedder (name TEXT, dimensions INTEGER)",
    "CREATE TABLE sources (name TEXT PRIMARY KEY, digest TEXT NOT NULL)",
    "CREATE TABLE chunks (id INTEGER PRIMARY KEY AUTOINCREMENT, source TEXT NOT NULL, text TEXT NOT NULL)",
    "CREATE INDEX chunks_by_source ON chunks (source)",
    "CREATE TABLE vectors (id INTEGER PRIMARY KEY, vector BLOB NOT NULL)",
    f'CREATE VIRTUAL TABLE words USING fts5 (text, tokenize = "{TOKENIZER}")',
)


@attrs.frozen
class Document:
    """A source, ready to be stored. Its `digest` changes whenever its chunks would."""

    source: str
    digest: str
    chunks: list[str]


class Store:
    """An open index file.

    Attributes:
        embedder: The name of the embedder that the file was made with, if any.
    """

    def __init__(self, path: str, embedder: str | None, matrix: Matrix | None) -> None:
        self.path = path
        self._matrix = matrix
        self._lock = threading.Lock()
        # SQLite would treat a file of one byte as empty, and overwrite it.
        if os.path.isfile(path) and os.path.getsize(path) == 1:
            check_format(None, "index", VERSION, path, path=path)
        with self._explained():
            self._db = sqlite3.connect(path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        self._close = weakref.finalize(self, self._db.close)
        self._close.atexit = False  # Do not close it at exit, when a daemon thread may still be using it.
        try:
            with self._transaction() as db:
                blank = _is_blank(db)
            with self._transaction(write=blank) as db:
                if _is_blank(db):  # Check again, as another process may have just created the tables.
                    for statement in _SCHEMA:
                        db.execute(statement)
                    db.execute("INSERT INTO embedder VALUES (?, NULL)", (embedder,))
                ours = _one(db, "PRAGMA application_id") == APPLICATION_ID
                header = {"format": "espy-index", "version": _one(db, "PRAGMA user_version")}
                check_format(header if ours else None, "index", VERSION, path, path=path)
                self.embedder = _one(db, "SELECT name FROM embedder")
            if embedder not in (None, self.embedder):
                raise self.mismatch(embedder)
        except BaseException:
            self.close()
            raise

    def mismatch(self, embedder: object) -> StorageError:
        return StorageError(
            f"{self.path} was made with {self.embedder or 'no embedder'} but opened with "
            f"{embedder or 'none'}. It was left unchanged. Open it as it was made, or start a new file.",
            path=self.path,
        )

    def close(self) -> None:
        with self._lock:
            self._close()
            self._matrix = None

    def sources(self) -> list[str]:
        with self._transaction() as db:
            return [name for (name,) in db.execute("SELECT name FROM sources ORDER BY name")]

    def holds(self, document: Document) -> bool:
        with self._transaction() as db:
            return _one(db, "SELECT digest FROM sources WHERE name = ?", document.source) == document.digest

    def replace(self, documents: Sequence[Document], vectors: Sequence[bytes]) -> None:
        """Store documents in place of their sources. `vectors` has one for each chunk, or is empty."""
        with self._transaction(write=True) as db:
            for size in set(map(len, vectors)):
                db.execute("UPDATE embedder SET dimensions = ? WHERE dimensions IS NULL", (size // 4,))
                self._check_size(db, size)
            ids = []
            for document in documents:
                _delete(db, document.source)
                db.execute("INSERT INTO sources VALUES (?, ?)", (document.source, document.digest))
                for text in document.chunks:
                    row = db.execute("INSERT INTO chunks VALUES (NULL, ?, ?)", (document.source, text))
                    ids.append(row.lastrowid)
                    db.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (ids[-1], searchable(text)))
            db.executemany("INSERT INTO vectors VALUES (?, ?)", zip(ids, vectors, strict=bool(vectors)))

    def remove(self, sources: Sequence[str]) -> int:
        with self._transaction(write=True) as db:
            return sum(_delete(db, source) for source in sources)

    def search(self, query: str, vector: bytes | None, k: int) -> list[Passage]:
        """The best `k` chunks, by reciprocal rank fusion of the keyword and vector rankings."""
        expression = match_expression(query)
        depth = min(max(k, _CANDIDATES), 2**31)
        with self._transaction() as db:
            sql = "SELECT rowid FROM words WHERE words MATCH ? ORDER BY bm25(words), rowid LIMIT ?"
            rankings = [[id for (id,) in db.execute(sql, (expression, depth))] if expression else []]
            if vector is not None and self._matrix is not None:
                self._check_size(db, len(vector))
                rankings.append(self._matrix.nearest(db, vector, depth))
            scores: dict[int, float] = {}
            for ranking in rankings:
                for place, id in enumerate(ranking):
                    scores[id] = scores.get(id, 0) + _DAMPING / (_DAMPING + place) / len(rankings)
            return [
                Passage(text, source, scores[id])
                for id in sorted(scores, key=scores.__getitem__, reverse=True)[:k]
                for text, source in db.execute("SELECT text, source FROM chunks WHERE id = ?", (id,))
            ]

    def _check_size(self, db: sqlite3.Connection, size: int) -> None:
        stored = _one(db, "SELECT dimensions FROM embedder")
        if stored not in (None, size // 4):
            raise StorageError(
                f"{self.path} holds vectors of {stored} numbers, but the embedder gave one of {size // 4}. "
                "It was left unchanged. Use the embedder that made it, or add the documents to a new file.",
                path=self.path,
            )

    @contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained():
            if not self._close.alive:
                raise ValueError(f"The index {self.path} is closed. Open it again with Index(...).")
            with self._db:
                self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield self._db

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            advice = {
                sqlite3.SQLITE_NOTADB: "It is not an espy index; name another file.",
                sqlite3.SQLITE_BUSY: "Another process is using it; try again when that is done.",
                sqlite3.SQLITE_CANTOPEN: "Name a file in a folder that exists and that you may write to.",
                sqlite3.SQLITE_READONLY: "Check that you may write to it and to its folder.",
                sqlite3.SQLITE_FULL: "Free some space and try again.",
                sqlite3.SQLITE_IOERR: "Check the disk and its free space.",
            }.get(
                getattr(error, "sqlite_errorcode", 0) & 0xFF,
                "It seems damaged; add the documents to a new file.",
            )
            raise StorageError(
                f"{self.path} was left unchanged: {error}. {advice}", path=self.path
            ) from error


def _one(db: sqlite3.Connection, sql: str, *values: object) -> object:
    row = db.execute(sql, values).fetchone()
    return row[0] if row else None


def _is_blank(db: sqlite3.Connection) -> bool:
    return not (_one(db, "SELECT count(*) FROM sqlite_master") or _one(db, "PRAGMA application_id"))


def _delete(db: sqlite3.Connection, source: str) -> int:
    ids = db.execute("SELECT id FROM chunks WHERE source = ?", (source,)).fetchall()
    for table in ("words", "vectors", "chunks"):
        db.executemany(f"DELETE FROM {table} WHERE rowid = ?", ids)
    return db.execute("DELETE FROM sources WHERE name = ?", (source,)).rowcount
