"""What is read from an index's file and written to it. Each method is one transaction, in a thread."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from espy import StorageError
from espy.rag import schema
from espy.rag.chunking import Chunk, in_context
from espy.rag.database import MEMORY, Database
from espy.rag.folder import storable
from espy.rag.keywords import match_expression, searchable
from espy.rag.metadata import Filter, tags_of
from espy.rag.passage import Passage
from espy.rag.schema import one
from espy.rag.scope import NOTHING, Scope, Scopes
from espy.rag.spool import Spool
from espy.storage import check_format

if TYPE_CHECKING:
    from espy.rag.vectors import Matrix

_LABELS = {1: "'{}', NULL", 2: "metadata, NULL", 3: "metadata, folder"}  # A source's, in each version.
_LONGEST_STRUCTURE = 1000  # Bytes. A level takes at least two.
_WORD_MATCHES = 500  # How many of the best matches by words are fused with the vectors.


@attrs.frozen
class Document:
    """A source, ready to be stored.

    Attributes:
        digest: It changes whenever the chunks would.
        metadata: As JSON.
        chunks: It is `None` if the file has these chunks already, and only the metadata is new.
        replaces: Whether the file has an earlier text from this source.
        folder: The folder that `add_folder` found it in, as `Store.name_of` gives that.
        takes_over: Whether it may replace a source from another folder.
    """

    source: str
    digest: str
    metadata: str
    chunks: Spool[Chunk] | None
    replaces: bool
    folder: str | None = None
    takes_over: bool = True


@attrs.frozen
class Held:
    """What the file has from a source."""

    digest: str
    metadata: str
    folder: str | None
    chunks: int


@attrs.frozen
class Origin:
    """Where a source came from. `folder` is `None` unless `add_folder` recorded one."""

    folder: str | None
    metadata: str

    def is_foreign_to(self, own: Origin) -> bool:
        """Where no folder was recorded, only other metadata shows that the source is someone else's."""
        if self.folder is None:
            return self.metadata not in ("{}", own.metadata)
        return self.folder != own.folder


def from_another_folder(source: str) -> ValueError:
    return ValueError(
        f"The index has {source} from another folder, or with other metadata. To keep both, give this folder "
        "its own prefix=. To put it in the other's place, pass replace=True."
    )


def fingerprint(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


class Store:
    """An index's file, opened with the embedder of this name, or with none."""

    def __init__(self, path: str, embedder: str | None, *, create: bool) -> None:
        self.path = path
        self._embedder = embedder
        self._matrix: Matrix | None = None
        if embedder is not None:
            from espy.rag import vectors

            self._matrix = vectors.Matrix()
        self._scopes = Scopes()
        # SQLite would treat a file of one byte as empty, and overwrite it.
        if os.path.isfile(path) and os.path.getsize(path) == 1:
            check_format(None, "index", schema.VERSION, path, path=path)
        # The check is no method, since that cycle would keep the vectors in memory after the index has gone.
        self.database = Database(path, functools.partial(_check_file, path, embedder), create=create)

    def close(self) -> None:
        self.database.close()
        self._matrix = None

    async def sources(self) -> list[str]:
        sql = "SELECT name FROM sources ORDER BY name"
        return await self.database.read(lambda db: [name for (name,) in db.execute(sql)])

    def name_of(self, folder: Path) -> str:
        """A folder's path from the index's own, so that the two can be moved together."""
        return storable(os.path.relpath(folder.resolve(), self._home()))

    def _home(self) -> Path:
        return Path(os.sep) if self.path == MEMORY else Path(self.database.absolute_path).resolve().parent

    async def origins(self) -> dict[str, Origin]:
        def look_up(db: sqlite3.Connection) -> dict[str, Origin]:
            rows = db.execute(f"SELECT name, {_LABELS[schema.version_of(db, self.path)]} FROM sources")
            return {name: Origin(folder, metadata) for name, metadata, folder in rows}

        return await self.database.read(look_up)

    async def held(self, source: str) -> Held | None:
        """Look a source up before it is added. That is refused if the file's embedder is missing."""

        def look_up(db: sqlite3.Connection) -> Held | None:
            _check_embedder(db, self.path, self._embedder)
            labels = _LABELS[schema.version_of(db, self.path)]
            count = "SELECT count(*) FROM chunks WHERE source = name"
            row = db.execute(f"SELECT digest, {labels}, ({count}) FROM sources WHERE name = ?", (source,))
            return next((Held(*fields) for fields in row.fetchall()), None)

        return await self.database.read(look_up)

    async def embedded(self, sources: Sequence[str]) -> dict[bytes, int]:
        """The ids of these sources' chunks, by the fingerprint of the text that was embedded."""

        def look_up(db: sqlite3.Connection) -> dict[bytes, int]:
            heading = "heading" if schema.version_of(db, self.path) > 1 else "'[]'"
            sql = f"SELECT id, text, {heading} FROM chunks WHERE source = ?"
            return {
                fingerprint(in_context(text, tuple(json.loads(titles)))): id
                for source in sources
                for id, text, titles in db.execute(sql, (source,))
            }

        return await self.database.read(look_up)

    async def vectors(self, ids: Sequence[int | None]) -> list[bytes | None]:
        sql = "SELECT vector FROM vectors WHERE id = ?"
        return await self.database.read(lambda db: [one(db, sql, id) for id in ids])

    async def replace(self, documents: Sequence[Document], vectors: Iterable[bytes]) -> None:
        """Store documents in place of their sources. `vectors` has one for each chunk, or is empty."""
        await self.database.write(lambda db: self._replace(db, documents, vectors))

    async def remove(self, sources: Sequence[str]) -> int:
        def remove(db: sqlite3.Connection) -> int:
            present = [each for each in sources if one(db, "SELECT 1 FROM sources WHERE name = ?", each)]
            if not present:
                return 0
            schema.migrate(db, self.path)
            removed = sum(_delete(db, source) for source in present)
            _erase_deleted_words(db)
            return removed

        removed = await self.database.write(remove) if sources else 0
        if removed:
            await self.database.erase_deleted()
        return removed

    async def search(self, query: str, vector: bytes | None, count: int, where: Filter) -> list[Passage]:
        """The best `count` of the chunks that `where` lets through. They have no scores yet."""
        return await self.database.read(lambda db: self._search(db, query, vector, min(count, 2**31), where))

    def _replace(
        self, db: sqlite3.Connection, documents: Sequence[Document], vectors: Iterable[bytes]
    ) -> None:
        schema.migrate(db, self.path)
        unused = iter(vectors)
        checked_size = None
        for document in documents:
            if not document.takes_over:
                _check_origin(db, document)
            if document.chunks is None:
                self._check_unchanged(db, document)
                _label(db, document)
                continue
            _delete(db, document.source)
            db.execute("INSERT INTO sources (name, digest) VALUES (?, ?)", (document.source, document.digest))
            for chunk in document.chunks:
                fields = (document.source, chunk.text, json.dumps(chunk.heading), chunk.page)
                id = db.execute("INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?)", fields).lastrowid
                words = searchable(in_context(chunk.text, chunk.heading))
                db.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (id, words))
                if self._embedder is None:
                    continue
                vector = next(unused)
                if len(vector) != checked_size:
                    checked_size = len(vector)
                    sql = "UPDATE embedder SET dimensions = ? WHERE dimensions IS NULL"
                    db.execute(sql, (checked_size // 4,))
                    self._check_size(db, checked_size)
                db.execute("INSERT INTO vectors VALUES (?, ?)", (id, vector))
            _label(db, document)

    def _check_unchanged(self, db: sqlite3.Connection, document: Document) -> None:
        """One text's metadata must not be put on another text, which might be another tenant's."""
        if one(db, "SELECT digest FROM sources WHERE name = ?", document.source) != document.digest:
            raise StorageError(
                f"{self.path} was left unchanged, because another writer changed {document.source} in the "
                "meantime. Add it again.",
                path=self.path,
            )

    def _search(
        self, db: sqlite3.Connection, query: str, vector: bytes | None, count: int, where: Filter
    ) -> list[Passage]:
        is_old = schema.version_of(db, self.path) == 1
        version = (db, one(db, "PRAGMA data_version"), db.total_changes)
        scope = None
        if where:
            scope = NOTHING if is_old else self._scopes.of(db, version, where)
        if scope is NOTHING:
            return []
        matrix = self._matrix
        if vector is None or matrix is None:
            ids = [id for id, _ in _by_words(db, query, scope, count)]
        else:
            from espy.rag.fusion import fused

            self._check_size(db, len(vector))
            similarities = matrix.compare(db, version, vector, scope)
            words = _by_words(db, query, scope, max(count, _WORD_MATCHES))
            ids = fused(words, similarities, len(matrix), count)
        context = "'{}', '[]', NULL" if is_old else "metadata, heading, page"
        sql = f"SELECT text, source, {context} FROM chunks JOIN sources ON name = source WHERE id = ?"
        return [
            Passage(text, source, metadata=json.loads(metadata), heading=json.loads(heading), page=page)
            for id in ids
            for text, source, metadata, heading, page in db.execute(sql, (id,))
        ]

    def _check_size(self, db: sqlite3.Connection, size: int) -> None:
        stored = one(db, "SELECT dimensions FROM embedder")
        if stored not in (None, size // 4):
            raise StorageError(
                f"{self.path} holds vectors of {stored} numbers, but the embedder gave one of {size // 4}. "
                "It was left unchanged. Use the embedder that made it, or add the documents to a new file.",
                path=self.path,
            )


def _check_file(path: str, embedder: str | None, db: sqlite3.Connection) -> None:
    schema.create_if_blank(db, embedder)
    schema.version_of(db, path)
    if embedder is not None:
        _check_embedder(db, path, embedder)


def _check_embedder(db: sqlite3.Connection, path: str, embedder: str | None) -> None:
    stored = one(db, "SELECT name FROM embedder")
    if stored != embedder:
        raise StorageError(
            f"{path} was made with {stored or 'no embedder'} but opened with {embedder or 'none'}. "
            "It was left unchanged. Open it as it was made, or start a new file.",
            path=path,
        )


def _by_words(db: sqlite3.Connection, query: str, scope: Scope | None, count: int) -> list[tuple[int, float]]:
    """The ids and BM25 scores of the best matches, best first."""
    values = {"words": match_expression(query), "count": count}
    if not values["words"]:
        return []
    sql = "SELECT rowid, -bm25(words) AS score FROM words WHERE words MATCH :words"
    if scope is not None:
        # FTS5 skips what is outside the range, and testing the mask is far cheaper than scoring a chunk.
        sql += " AND rowid BETWEEN :first AND :last AND substr(:mask, rowid - :first + 2, 1) = x'01'"
        values |= scope._asdict()
    return db.execute(f"{sql} ORDER BY score DESC, rowid LIMIT :count", values).fetchall()


def _check_origin(db: sqlite3.Connection, document: Document) -> None:
    """`add_folder` has looked before it began, but another writer may have come since."""
    rows = db.execute("SELECT folder, metadata FROM sources WHERE name = ?", (document.source,)).fetchall()
    own = Origin(document.folder, document.metadata)
    if any(Origin(*row).is_foreign_to(own) for row in rows):
        raise from_another_folder(document.source)


def _label(db: sqlite3.Connection, document: Document) -> None:
    fields = (document.metadata, document.folder, document.source)
    db.execute("UPDATE sources SET metadata = ?, folder = ? WHERE name = ?", fields)
    span = db.execute("SELECT min(id), max(id) FROM chunks WHERE source = ?", (document.source,)).fetchone()
    if span[0] is None:
        return
    db.execute("DELETE FROM tags WHERE first = ?", span[:1])
    tags = tags_of(json.loads(document.metadata), "metadata")
    rows = sorted((key, value, *span) for key, values in tags for value in values)
    db.executemany("INSERT INTO tags VALUES (?, ?, ?, ?)", rows)


def _erase_deleted_words(db: sqlite3.Connection) -> None:
    """FTS5 only notes a deletion. The words themselves stay until all its segments are merged."""
    # In SQLite 3.40, each `optimize` adds a level to the structure record, and the table is corrupt once
    # that has 2,000. `rebuild` takes longer, but starts the record afresh.
    structure = one(db, "SELECT length(block) FROM words_data WHERE id = 10")
    command = "optimize" if structure < _LONGEST_STRUCTURE else "rebuild"
    db.execute("INSERT INTO words (words) VALUES (?)", (command,))


def _delete(db: sqlite3.Connection, source: str) -> int:
    ids = db.execute("SELECT id FROM chunks WHERE source = ? ORDER BY id", (source,)).fetchall()
    db.executemany("DELETE FROM tags WHERE first = ?", ids[:1])
    for table in ("words", "vectors", "chunks"):
        db.executemany(f"DELETE FROM {table} WHERE rowid = ?", ids)
    return db.execute("DELETE FROM sources WHERE name = ?", (source,)).rowcount
