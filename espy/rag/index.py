"""`Index`: documents in one SQLite file, searched by their words and by their meaning."""

from __future__ import annotations

import codecs
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import attrs
from anyio.from_thread import check_cancelled
from anyio.to_thread import run_sync

from espy import ContextOverflowError, EmbeddingModel, MissingExtraError
from espy._warnings import warn
from espy.documents import DocumentError
from espy.rag import folder as files
from espy.rag.chunking import Chunk, chunks_of, in_context
from espy.rag.database import MEMORY
from espy.rag.folder import ALL_SUFFIXES, MAX_BYTES, UNREAD_SUFFIXES, Content, storable
from espy.rag.metadata import Metadata, stored, tags_of
from espy.rag.passage import Passage, check_count
from espy.rag.reranking import CANDIDATES, Reranker, reranked
from espy.rag.spool import Spool
from espy.rag.store import Document, Origin, Store, fingerprint, from_another_folder

_BATCH = 128  # The number of chunks in one call of the embedder.
_LONGEST_QUERY = 3000  # In characters. In any script, this many fit into an embedding model's 8,192 tokens.
_SHORTEST_QUERY = 100
_DAMPING = 5  # A passage's score is _DAMPING / (_DAMPING + the number of passages before it).


class Embedder(Protocol):
    """What an `Index` needs of an embedder. The file records its `name`, or failing that its class's."""

    async def embed(self, texts: list[str], /) -> Sequence[Sequence[float]]:
        """One vector for each text, in order."""


@attrs.frozen
class _Prepared:
    """A source's number of chunks, and what to write; that is `None` if the file has it all already."""

    chunks: int
    document: Document | None
    is_changed: bool = True  # It is not, if only its folder is to be recorded.


class Index:
    """Documents, cut into chunks and kept in one SQLite file, which is made if it is missing.

    Tasks, threads and processes may share the file. Its work is done in threads, off the event loop. In a
    forked child, or after pickling, it opens the same file again.

    Args:
        path: The file, or `":memory:"` for an index that is never saved.
        embedder: An `EmbeddingModel`, its spec, or an `Embedder`. Without one, search is by keyword only.
        chunk_size: The most characters in a chunk, with a table's repeated header.
        overlap: The most characters that a chunk repeats from the one before; by default 15% of its size.
        reranker: A function of `(query, texts)`, sync or async, that gives a score for each text. A search
            orders its best candidates by that, highest first.

    Raises:
        StorageError: The file is not an index, is of a newer format, or was made with another embedder.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        embedder: Embedder | str | None = None,
        *,
        chunk_size: int = 1000,
        overlap: int | None = None,
        reranker: Reranker | None = None,
    ) -> None:
        self.chunk_size = check_count("chunk_size", chunk_size)
        self.overlap = chunk_size * 15 // 100 if overlap is None else check_count("overlap", overlap, least=0)
        if self.overlap > chunk_size // 2:
            raise ValueError(f"overlap can be at most half of chunk_size, {chunk_size // 2}; not {overlap}.")
        path = os.path.expanduser(path)
        if not path:
            raise ValueError('An Index needs the path of its file, or ":memory:".')
        if not (reranker is None or callable(reranker)):
            raise TypeError(f"A reranker is a function of (query, texts), not {reranker!r:.60}.")
        self._reranker = reranker
        self._embedder = EmbeddingModel(embedder) if isinstance(embedder, str) else embedder
        self._store = Store(path, _name_of(self._embedder), create=True)
        self._store.database.open()

    async def add(self, text: str, source: str | None = None, *, metadata: Metadata | None = None) -> int:
        """Store a document in place of any other from `source`, all at once or not at all.

        Returns its number of chunks. If the source already has this text, nothing is embedded.

        Args:
            text: Plain text or Markdown.
            source: Its name, for the model to cite; by default one made from the text and the metadata.
            metadata: What `where` selects it by. Values are text, numbers, bools, `None` or lists of those.
        """
        if not isinstance(text, str):
            raise TypeError(
                f"add takes a document's text, not {type(text).__name__}. See also add_file and add_folder."
            )
        if len(text) > MAX_BYTES:
            raise ValueError(f"The text has {len(text):,} characters; the limit is {MAX_BYTES:,}. Split it.")
        labels = stored(metadata)
        content = await run_sync(files.content_of_text, text)
        if source is None:
            # Two tenants may add the same text, and neither must replace the other's.
            mark = fingerprint(content.digest + labels).hex() if metadata else content.digest
            source = f"text-{mark[:12]}"
        return await self._add(content, _source(source), labels)

    async def add_file(
        self,
        path: str | os.PathLike[str],
        source: str | None = None,
        *,
        metadata: Metadata | None = None,
        encoding: str | None = None,
    ) -> int:
        """`add` for a text file, or with the `docs` extra for a PDF, Word, PowerPoint, Excel or HTML file.

        Args:
            source: Its name; by default the path as it is given.
            encoding: A text file's encoding; by default UTF-8, UTF-16 or UTF-32.

        Raises:
            DocumentError: The file cannot be read. The error says why, and the index is as it was.
        """
        name = _source(Path(path).as_posix() if source is None else source)
        labels = stored(metadata)
        _check_encoding(encoding)
        file = Path(os.path.expanduser(path))
        await run_sync(file.stat)  # A missing file raises the usual error.
        return await self._add(await run_sync(files.content_of_file, file, encoding), name, labels)

    async def add_folder(
        self,
        folder: str | os.PathLike[str],
        *,
        suffixes: Iterable[str] | None = None,
        prefix: str | None = None,
        metadata: Metadata | None = None,
        encoding: str | None = None,
        prune: bool = False,
        replace: bool = False,
        progress: Callable[[int, int, str], object] | None = None,
    ) -> list[str]:
        """Add the new and changed files of a folder and its subfolders, and return their sources.

        Hidden files and Office's lock files are left out. One that cannot be read is skipped with a warning,
        and its source stays as it was. After an interruption, calling it again goes on from where it stopped.

        Args:
            suffixes: The endings of the files to read; by default those of text files and of documents.
            prefix: What comes before a file's relative path in its source; by default `"FOLDER/"`.
            metadata: The metadata of each file, as for `add`.
            encoding: The text files' encoding; by default UTF-8, UTF-16 or UTF-32.
            prune: Also remove each source that has this prefix and one of these suffixes, but no file now.
                Those that another folder added stay.
            replace: Take over the sources with this prefix that another folder added.
            progress: Called as `progress(done, total, source)` once each file is dealt with.

        Raises:
            ValueError: A file has the same source as one from another folder. Nothing was added.
        """
        root = Path(os.path.abspath(os.path.expanduser(folder)))
        prefix = storable(f"{root.name}/" if prefix is None else prefix)
        unread = UNREAD_SUFFIXES if suffixes is None else ()
        suffixes = ALL_SUFFIXES if suffixes is None else suffixes
        suffixes = tuple(each.lower() for each in ([suffixes] if isinstance(suffixes, str) else suffixes))
        labels = stored(metadata)
        _check_encoding(encoding)
        paths = await run_sync(files.files_in, root, suffixes + unread)
        if not paths:
            warn(f"{root} has no {' or '.join(suffixes)} file; see suffixes=.")
        sources = [prefix + storable(file.relative_to(root).as_posix()) for file in paths]
        origin = Origin(self._store.name_of(root), labels)
        origins = {} if replace else await self._store.origins()
        foreign = {source for source, each in origins.items() if each.is_foreign_to(origin)}
        taken = foreign.intersection(sources)
        if taken:
            raise from_another_folder(min(taken))
        added: list[str] = []
        batch: list[Document] = []
        reported = 0
        for done, (file, source) in enumerate(zip(paths, sources, strict=True), 1):
            try:
                content = await run_sync(files.content_of_file, file, encoding, root)
                prepared = await self._prepare(content, source, labels, origin.folder)
            except (OSError, DocumentError, MissingExtraError) as error:
                reason = error.reason if isinstance(error, DocumentError) else str(error).rstrip(".")
                warn(f"Skipped {source}: {reason}.")
            else:
                if prepared.document is not None:
                    batch.append(attrs.evolve(prepared.document, takes_over=replace))
                if prepared.is_changed:
                    added.append(source)
            # Small files share a request and a transaction.
            if (
                not batch
                or done == len(paths)
                or sum(len(each.chunks or ()) or 1 for each in batch) >= _BATCH
            ):
                await self._write(batch)
                for number in range(reported, done):
                    if progress is not None:
                        progress(number + 1, len(paths), sources[number])
                batch = []
                reported = done
        if prune:
            ours = {s for s in await self.sources() if s.startswith(prefix) and s.lower().endswith(suffixes)}
            await self._store.remove(sorted(ours - set(sources) - foreign))
        return added

    async def remove(self, source: str, *others: str) -> bool:
        """Remove documents, and say whether there was any. The file is rewritten, with no trace of them."""
        return bool(await self._store.remove([_source(each) for each in (source, *others)]))

    async def sources(self) -> list[str]:
        """The names of its documents, sorted."""
        return await self._store.sources()

    async def search(self, query: str, k: int = 4, *, where: Metadata | None = None) -> list[Passage]:
        """The `k` chunks that best match `query`, best first. A query is plain text, with no operators.

        Args:
            where: Search only the documents that have, for every key, this value or one of this list.
        """
        if not isinstance(query, str):
            raise TypeError(f"A query is text, not {type(query).__name__}.")
        check_count("k", k)
        wanted = tags_of({} if where is None else where, "where")
        query = storable(_start_and_end(query, _LONGEST_QUERY)).strip()
        if not query:
            return []
        vectors = await self._embed_query(query)
        count = k if self._reranker is None else max(k, CANDIDATES)
        passages = await self._store.search(query, vectors[0] if vectors else None, count, wanted)
        if self._reranker is not None and passages:
            passages = await reranked(self._reranker, query, passages)
        return [attrs.evolve(each, score=_DAMPING / (_DAMPING + n)) for n, each in enumerate(passages[:k])]

    def close(self) -> None:
        """Close the file and free the vectors now. This is optional: every change is already saved."""
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Index({self._store.path!r}, {self._embedder!r})"

    def __getstate__(self) -> dict[str, Any]:
        if self._store.path == MEMORY:
            raise TypeError(
                'An Index in ":memory:" cannot be pickled, as no other process can open it. Give it a file.'
            )
        return {**vars(self), "_store": self._store.database.absolute_path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The file is opened at its first use. An error while unpickling would hang a process pool.
        self._store = Store(state["_store"], _name_of(self._embedder), create=False)

    async def _add(self, content: Content, source: str, metadata: str) -> int:
        prepared = await self._prepare(content, source, metadata)
        await self._write([prepared.document] if prepared.document else [])
        return prepared.chunks

    async def _prepare(
        self, content: Content, source: str, metadata: str, folder: str | None = None
    ) -> _Prepared:
        """Read and cut the whole document, if it has changed. So nothing is paid for one that is damaged."""
        digest = f"{content.digest} {self.chunk_size} {self.overlap}"
        held = await self._store.held(source)
        document = functools.partial(
            Document, source, digest, metadata, replaces=held is not None, folder=folder
        )
        if held is not None and held.digest == digest:
            is_changed = held.metadata != metadata
            needs_labels = is_changed or folder not in (None, held.folder)
            return _Prepared(held.chunks, document(None) if needs_labels else None, is_changed)
        chunks = await run_sync(self._cut, content, abandon_on_cancel=True)
        return _Prepared(len(chunks), document(chunks))

    def _cut(self, content: Content) -> Spool[Chunk]:
        chunks: Spool[Chunk] = Spool()
        for chunk in chunks_of(content.pages, self.chunk_size, self.overlap, markdown=content.markdown):
            check_cancelled()
            chunks.append(chunk)
        return chunks

    async def _write(self, documents: list[Document]) -> None:
        if documents:
            await self._store.replace(
                documents, [] if self._embedder is None else await self._vectors(documents)
            )

    async def _vectors(self, documents: list[Document]) -> Spool[bytes]:
        """A vector for each chunk. One that an edit has left as it was keeps the vector that it has."""
        edited = [each.source for each in documents if each.replaces and each.chunks]
        earlier = await self._store.embedded(edited) if edited else {}
        texts = (in_context(chunk.text, chunk.heading) for each in documents for chunk in each.chunks or ())
        vectors: Spool[bytes] = Spool()
        while batch := list(itertools.islice(texts, _BATCH)):
            ids = [earlier.get(fingerprint(text)) for text in batch]
            kept = await self._store.vectors(ids) if any(ids) else [None] * len(batch)
            fresh = iter(await self._embed([text for text, old in zip(batch, kept, strict=True) if not old]))
            for old in kept:
                vectors.append(old or next(fresh))
        return vectors

    async def _embed_query(self, query: str) -> list[bytes]:
        """A user's long prompt must not fail the search, so a small embedder is given less of it."""
        while True:
            try:
                return await self._embed([query])
            except ContextOverflowError:
                if len(query) < _SHORTEST_QUERY:
                    raise
                query = _start_and_end(query, len(query) // 2)

    async def _embed(self, texts: list[str]) -> list[bytes]:
        if self._embedder is None or not texts:
            return []
        from espy.rag.vectors import packed

        return packed(await self._embedder.embed(texts), len(texts))


def _start_and_end(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}\n{text[-most // 2 :]}"


def _name_of(embedder: Embedder | None) -> str | None:
    if embedder is None:
        return None
    if not callable(getattr(embedder, "embed", None)):
        raise TypeError(
            f"An embedder has an async embed(texts), as EmbeddingModel does; {embedder!r:.60} hasn't."
        )
    name = getattr(embedder, "name", None)
    dimensions = getattr(embedder, "dimensions", None)
    return f"{name or type(embedder).__name__}{f' ({dimensions} dimensions)' if dimensions else ''}"


def _source(source: str) -> str:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"A source is a name, such as a path or a URL; not {source!r:.60}.")
    name = storable(os.fspath(source))
    if not name:
        raise ValueError("A source cannot be empty. Give the document a name.")
    return name


def _check_encoding(encoding: str | None) -> None:
    if encoding:
        codecs.lookup(encoding)  # A misspelt name must not make every file look damaged.
