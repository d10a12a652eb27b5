"""Tools for the text files and documents under one folder."""

from __future__ import annotations

import codecs
import fnmatch
import functools
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unicodedata import normalize

from espy import MissingExtraError, Tool, ToolError, tool
from espy.documents import SUFFIXES, DocumentError, read_document
from espy.storage import write_atomically
from espy.toolkits.limits import MAX_CHARS, TIMEOUT, Limits, shorten

MAX_FILE_BYTES = 32 * 2**20
_NOT_SEARCHED = {".git", ".venv", "__pycache__", "node_modules"}
# HTML is read as its source, which is what a model that edits it needs.
_DOCUMENTS = frozenset(SUFFIXES) - {".html", ".htm"}


class Files:
    """`list_directory`, `read_file` and `search_files` for the text files under `root`.

    With the `docs` extra they read PDF, Word, PowerPoint and Excel files too. No path leads outside `root`,
    through `..` or a link. Any other binary file, or text over 32 MiB, is refused.

    Args:
        root: The folder.
        write: Add `write_file`, which creates or replaces a file in one step.
        hidden: Allow names that start with a dot, which is where keys tend to be (`.env`, `.ssh`).
        timeout: The seconds after which a search returns what it has.
        max_chars: The length at which a result is cut.

    Attributes:
        tools: The tools.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        write: bool = False,
        hidden: bool = False,
        timeout: float = TIMEOUT,
        max_chars: int = MAX_CHARS,
    ) -> None:
        self._root = Path(os.path.realpath(os.path.expanduser(root)))
        if not self._root.is_dir():
            raise ValueError(f"Files needs an existing folder, and {os.fspath(root)!r} is not one.")
        self._hidden = hidden
        self._limits = Limits(timeout, max_chars)
        self.tools: list[Tool[..., Any]] = [
            tool(self._list, name="list_directory", repeatable=True),
            tool(self._read, name="read_file", repeatable=True),
            tool(self._search, name="search_files", repeatable=True),
        ]
        if write:
            self.tools.append(tool(self._write, name="write_file"))

    def _list(self, path: str = ".") -> str:
        """List the files and folders in a folder.

        Args:
            path: The folder, relative to the top one, which is ".".
        """
        with self._locate(path) as folder:
            lines = []
            length = 0
            for entry in self._entries(folder):
                lines.append(
                    f"{entry.name}/" if entry.is_dir() else f"{entry.name} ({entry.stat().st_size:,} bytes)"
                )
                length = length + len(lines[-1]) + 1
                if length > self._limits.max_chars + 1:
                    advice = "Use search_files with a glob to find a name."
                    return self._limits.cut(_printable("\n".join(lines)), advice, partial=True)
        return _printable("\n".join(lines)) or "The folder is empty."

    def _read(self, path: str, line: int = 1, offset: int = 0) -> str:
        """Read a text file.

        Args:
            path: The file, relative to the top folder.
            line: The line to start at.
            offset: Characters to skip from there, to go on after a cut.
        """
        with self._locate(path) as file:
            text = _read_text(file)
        if line > 1:
            lines = text.removesuffix("\n").count("\n") + 1
            if line > lines:
                raise ToolError(f"{path} has only {lines:,} lines.")
            text = text.split("\n", line - 1)[-1]
        if not text:
            return "The file is empty."
        if not 0 <= offset < len(text):
            raise ToolError(f"offset must be from 0 to {len(text) - 1}.")
        onward = f"{f'line={line}, ' if line > 1 else ''}offset={offset + self._limits.max_chars}"
        return self._limits.cut(text[offset:], f"To go on, read it with {onward}.")

    def _search(self, text: str = "", path: str = ".", glob: str = "*") -> str:
        """Find the lines that contain some text, in any case. With no text, find files by name.

        Args:
            text: The exact word or phrase; not a regular expression.
            path: The folder or file to search.
            glob: Only files whose name fits this, such as "*.md".
        """
        deadline = time.monotonic() + self._limits.timeout
        pattern = re.compile(re.escape(normalize("NFKC", text)), re.IGNORECASE)
        hits: list[str] = []
        length = 0
        skipped = []
        notes = []
        with self._locate(path) as start:
            start.stat()
            for file in self._walk(start):
                if time.monotonic() > deadline:
                    notes.append(f"[Stopped after {self._limits.timeout:g} s. Search a smaller folder.]")
                    break
                name = _printable(file.relative_to(self._root).as_posix())
                if not _fits(name, glob) or file.is_dir() or _is_lock_file(file):
                    continue
                try:
                    for hit in _matching_lines(name, _read_text(file), pattern) if text else [name]:
                        hits.append(hit)
                        length = length + len(hit) + 1
                        if length > self._limits.max_chars + 1:
                            return self._limits.cut("\n".join(hits), "Narrow the search.", partial=True)
                except (ToolError, OSError):
                    skipped.append(name)
        if skipped:
            names = shorten(", ".join(skipped[:20]), 200)
            notes.append(f"[Skipped {len(skipped):,} that could not be read as text: {names}]")
        return "\n".join([*(hits or ["No matches."]), *notes])

    def _write(self, path: str, content: str) -> str:
        """Create a text file, or replace all of its content.

        Args:
            path: The file, relative to the top folder. Missing folders are made.
            content: The whole text of the file.
        """
        data = content.encode()
        with self._locate(path) as file:
            if len(data) > MAX_FILE_BYTES:
                raise ToolError(f"The content is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
            exists = file.exists()
            if exists and not (file.is_file() and os.access(file, os.W_OK)):
                raise ToolError(f"{path} is a folder or is read-only. Choose another path.")
            if exists and file.suffix.lower() in _DOCUMENTS:
                raise ToolError(
                    f"{path} is a document, and plain text would destroy it. Choose another path."
                )
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, data)
        return f"{'Replaced' if exists else 'Created'} {path} ({len(data):,} bytes)."

    @contextmanager
    def _locate(self, path: str) -> Iterator[Path]:
        """The real place of `path`. Errors in the block name `path`, not where the root lies."""
        shown = shorten(path, 200)
        if "\0" in path or len(path) > 4096:
            raise ToolError(f"{shown!r} is not a valid path.")
        try:
            # At a loop of links, realpath stops following them and only tidies the rest.
            real = Path(os.path.realpath(self._root / path))
            refusal = self._refusal(real)
            if refusal:
                raise ToolError(f"Refused: {shown} {refusal}.")
            if any(part.is_symlink() for part in (real, *real.parents)):
                raise ToolError(f"Refused: {shown} leads through a loop of links.")
            yield real
        except FileNotFoundError:
            raise ToolError(f"{shown} does not exist. Use list_directory to see what does.") from None
        except OSError as error:
            raise ToolError(f"Cannot use {shown}: {error.strerror}.") from None

    def _refusal(self, real: Path) -> str | None:
        if not real.is_relative_to(self._root):
            return "is outside the folder that you may use. Give a path relative to it, or '.' for the folder"
        if not self._hidden and any(part.startswith(".") for part in real.relative_to(self._root).parts):
            return "is hidden, and the user has not allowed hidden files"
        return None

    def _entries(self, folder: Path) -> Iterator[Path]:
        for name in sorted(os.listdir(folder)):
            entry = folder / name
            if (self._hidden or not name.startswith(".")) and os.path.exists(entry):
                real = Path(os.path.realpath(entry)) if entry.is_symlink() else None
                if real is None or not self._refusal(real):
                    yield entry

    def _walk(self, start: Path) -> Iterator[Path]:
        """Everything under `start`, nearest first. Links to folders are not entered: they can form loops."""
        if not start.is_dir():
            yield start
            return
        folders = [start]
        for folder in folders:
            if os.access(folder, os.R_OK):
                for entry in self._entries(folder):
                    if entry.is_dir() and not entry.is_symlink() and entry.name not in _NOT_SEARCHED:
                        folders.append(entry)
                    yield entry


def _read_text(file: Path) -> str:
    status = file.stat()
    if stat.S_ISDIR(status.st_mode):
        raise ToolError(f"{file.name} is a folder. Use list_directory.")
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
        raise ToolError(f"{file.name} is not a regular file.")
    if file.suffix.lower() in _DOCUMENTS:
        return _text_of_document(file, status.st_mtime_ns, status.st_size)
    if status.st_size > MAX_FILE_BYTES:
        raise ToolError(
            f"{file.name} is {status.st_size:,} bytes, over the limit of {MAX_FILE_BYTES >> 20} MiB."
        )
    with file.open("rb") as stream:
        encoding = "utf-16" if stream.read(2) in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig"
    try:
        with file.open(encoding=encoding) as stream:
            text = stream.read(MAX_FILE_BYTES)
        if "\0" not in text:
            return text
    except UnicodeError:
        pass
    raise ToolError(
        f"{file.name} is binary, or text in an old encoding. Only UTF-8 and UTF-16 text can be read."
    )


@functools.lru_cache(maxsize=1)  # A model reads a long document in many calls.
def _text_of_document(file: Path, modified: int, size: int) -> str:
    """`modified` and `size` are only there to tell the cache that the file has changed."""
    try:
        return "\n\n".join(
            f"[Page {page.number}]\n{page.text}" if page.number else page.text for page in read_document(file)
        )
    except DocumentError as error:
        raise ToolError(f"Cannot read {file.name}: {error.reason}.") from None
    except MissingExtraError as error:
        raise ToolError(f"Cannot read {file.name}. {error}") from None


def _is_lock_file(file: Path) -> bool:
    """Whether it is the file that Office keeps beside a document that is open."""
    return file.name.startswith("~$") and file.suffix.lower() in _DOCUMENTS


def _matching_lines(name: str, text: str, pattern: re.Pattern[str]) -> Iterator[str]:
    text = normalize("NFKC", text)  # So that a no-break space or a separate accent still matches.
    number = 1
    end = 0
    while match := pattern.search(text, end):
        number += text.count("\n", end, match.start())
        start = text.rfind("\n", 0, match.start()) + 1
        end = text.find("\n", match.start()) + 1 or len(text)
        begin = max(start, match.start() - 100)
        yield f"{name}:{number}: {'…' * (begin > start)}{shorten(text[begin : min(end, begin + 1000)], 240)}"
        number += 1


def _fits(name: str, glob: str) -> bool:
    pattern = (glob or "*").lower().removeprefix("./").replace("**/", "*")
    return any(fnmatch.fnmatchcase(each.lower(), pattern) for each in (name, name.rpartition("/")[2]))


def _printable(names: str) -> str:
    """A file name that is not UTF-8 holds surrogates, which no request could carry."""
    return names.encode(errors="replace").decode()
