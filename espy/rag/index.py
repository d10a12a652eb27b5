"""`Index`: documents in one SQLite file, searched by their words and by their meaning."""

from __future__ import annotations

import hashlib
import os
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol, Self

from anyio.to_thread import run_sync

from espy import EmbeddingModel
from espy.rag.chunking import chunks_of
from espy.rag.folder import MAX_BYTES, files_in, read
from espy.rag.passage import Passage, check_count
from espy.rag.store import Document, Store

_BATCH = 128  # The number of chunks in one call of the embedder.
_LONGEST_QUERY = 3000  # In characters. In any script, this many fit into an embedding model's 8,192 tokens.


class Embedder(Protocol):
    """What an `Index` needs of an embedder. The file records its `name`, or failing that its class's."""

    async def embed(self, texts: list[str], /) -> Sequence[Sequence[float]]:
        """One vector for each text, in order."""


class Index:
    """Documents, cut into chunks and kept in one SQLite file, which is made if it is missing.

    Tasks, threads and processes may share the file. Its work is done in threads, off the event loop.

    Args:
        path: The file, or `":memory:"` for an index that is never saved.
        embedder: An `EmbeddingModel`, its spec, or an `Embedder`. Without one, search is by keyword only.
        chunk_size: The most characters in a chunk.
        overlap: The most characters that a chunk repeats from the one before; by default 15% of its size.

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
    ) -> None:
        self.chunk_size = check_count("chunk_size", chunk_size)
        self.overlap = chunk_size * 15 // 100 if overlap is None else check_count("overlap", overlap, least=0)
        if self.overlap > chunk_size // 2:
            raise ValueError(f"overlap can be at most half of chunk_size, {chunk_size // 2}; not {overlap}.")
        path = os.path.expanduser(path)
        if not path:
            raise ValueError('An Index needs the path of its file, or ":memory:".')
        self._embedder = EmbeddingModel(embedder) if isinstance(embedder, str) else embedder
        name = matrix = None
        if self._embedder is not None:
            name = _name_of(self._embedder)
            from espy.rag.vectors import Matrix

            matrix = Matrix()
        self._store = Store(path, name, matrix)

    async def add(self, text: str, source: str | None = None) -> int:
        """Store a document in place of any other from `source`, all at once or not at all.

        Returns its number of chunks. If the source already has this text, nothing is embedded or written.

        Args:
            source: Its name, for the model to cite; by default one made from the text.
        """
        if not isinstance(text, str):
            raise TypeError(f"add takes a document's text, not {type(text).__name__}. See also add_folder.")
        if len(text) > MAX_BYTES:
            raise ValueError(f"The text has {len(text):,} characters; the limit is {MAX_BYTES:,}. Split it.")
        document, held = await run_sync(self._prepare, text, source)
        await self._write([] if held else [document])
        return len(document.chunks)

    async def add_folder(
        self,
        folder: str | os.PathLike[str],
        *,
        suffixes: Iterable[str] = (".md", ".markdown", ".txt", ".rst"),
        prefix: str | None = None,
        encoding: str | None = None,
        prune: bool = False,
        progress: Callable[[int, int, str], object] | None = None,
    ) -> list[str]:
        """Add the new and changed files of a folder and its subfolders, and return their sources.

        Hidden files are left out. One that cannot be read is skipped with a warning, and its source stays
        as it was. After an interruption, calling it again goes on from where it stopped.

        Args:
            suffixes: The endings of the files to read.
            prefix: What comes before a file's relative path in its source; by default `"FOLDER/"`.
            encoding: The files' encoding; by default UTF-8, UTF-16 or UTF-32.
            prune: Also remove each source that has this prefix and one of these suffixes, but no file now.
            progress: Called as `progress(done, total, source)` once each file is dealt with.
        """
        root = Path(os.path.abspath(os.path.expanduser(folder)))
        prefix = _storable(f"{root.name}/" if prefix is None else prefix)
        suffixes = tuple(each.lower() for each in ([suffixes] if isinstance(suffixes, str) else suffixes))
        files = await run_sync(files_in, root, suffixes)
        if not files:
            warnings.warn(f"{root} has no {' or '.join(suffixes)} file; see suffixes=.", stacklevel=2)
        sources = [prefix + _storable(file.relative_to(root).as_posix()) for file in files]
        added: list[str] = []
        batch: list[Document] = []
        reported = 0
        for done, (file, source) in enumerate(zip(files, sources, strict=True), 1):
            try:
                text = await run_sync(read, file, root, encoding)
            except (OSError, ValueError) as error:
                warnings.warn(f"Skipped {source}: {error}.", stacklevel=2)
            else:
                document, held = await run_sync(self._prepare, text, source)
                batch += [] if held else [document]
            # Small files share a request and a transaction.
            if not batch or done == len(files) or sum(len(each.chunks) or 1 for each in batch) >= _BATCH:
                await self._write(batch)
                added += [each.source for each in batch]
                for number in range(reported, done):
                    if progress is not None:
                        progress(number + 1, len(files), sources[number])
                batch = []
                reported = done
        if prune:
            ours = {s for s in await self.sources() if s.startswith(prefix) and s.lower().endswith(suffixes)}
            await run_sync(self._store.remove, sorted(ours - set(sources)))
        return added

    async def remove(self, source: str) -> bool:
        """Remove a document, and say whether there was one."""
        return bool(await run_sync(self._store.remove, [_source(source)]))

    async def sources(self) -> list[str]:
        """The names of its documents, sorted."""
        return await run_sync(self._store.sources)

    async def search(self, query: str, k: int = 4) -> list[Passage]:
        """The `k` chunks that best match `query`, best first. A query is plain text, with no operators."""
        if not isinstance(query, str):
            raise TypeError(f"A query is text, not {type(query).__name__}.")
        check_count("k", k)
        if len(query) > _LONGEST_QUERY:
            query = f"{query[: _LONGEST_QUERY // 2]}\n{query[-_LONGEST_QUERY // 2 :]}"
        query = _storable(query).strip()
        if not query:
            return []
        vectors = await self._embed([query])
        return await run_sync(self._store.search, query, vectors[0] if vectors else None, k)

    def close(self) -> None:
        """Close the file and free the vectors now. This is optional: every change is already saved."""
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Index({self._store.path!r}, {self._embedder!r})"

    def _prepare(self, text: str, source: str | None) -> tuple[Document, bool]:
        """The document, and whether the file has it already."""
        if self._embedder is None and self._store.embedder is not None:
            raise self._store.mismatch(None)
        lines = unicodedata.normalize("NFC", _storable(text)).lstrip("\ufeff").splitlines()
        text = "\n".join(line.rstrip() for line in lines).strip()
        digest = hashlib.sha256(text.encode()).hexdigest()
        document = Document(
            f"text-{digest[:12]}" if source is None else _source(source),
            f"{digest} {self.chunk_size} {self.overlap}",
            list(chunks_of(text, self.chunk_size, self.overlap)),
        )
        return document, self._store.holds(document)

    async def _write(self, documents: list[Document]) -> None:
        if documents:
            vectors = await self._embed([chunk for document in documents for chunk in document.chunks])
            await run_sync(self._store.replace, documents, vectors)

    async def _embed(self, texts: list[str]) -> list[bytes]:
        if self._embedder is None:
            return []
        from espy.rag.vectors import packed

        vectors: list[bytes] = []
        for start in range(0, len(texts), _BATCH):
            batch = texts[start : start + _BATCH]
            vectors += packed(await self._embedder.embed(batch), len(batch))
        return vectors


def _name_of(embedder: Embedder) -> str:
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
    name = _storable(os.fspath(source))
    if not name:
        raise ValueError("A source cannot be empty. Give the document a name.")
    return name


def _storable(text: str) -> str:
    """Clean text of what cannot be stored.

    SQLite and embedders refuse a lone surrogate, as in a file name that isn't UTF-8. SQLite also refuses NUL.
    """
    return text.encode(errors="backslashreplace").decode().replace("\0", " ")
