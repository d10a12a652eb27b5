"""Listing, reading and searching files for a model, in a real folder or in a workspace's snapshot."""

from __future__ import annotations

import codecs
import errno
import fnmatch
import posixpath
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Protocol
from unicodedata import normalize

from espy import MissingExtraError, ToolError
from espy.documents import SUFFIXES, DocumentError, read_document
from espy.toolkits.limits import Limits, shorten

MAX_FILE_BYTES = 32 * 2**20
_NOT_SEARCHED = {".git", ".venv", "__pycache__", "node_modules"}
# HTML is read as its source, which is what a model that edits it needs.
_DOCUMENTS = frozenset(SUFFIXES) - {".html", ".htm"}


class Status(NamedTuple):
    """The `st_mode` and the bytes of a file, a folder or a link."""

    mode: int
    size: int


class Folder(Protocol):
    """Some files. A path is relative to the top, which is `""`. Errors are those of the file system."""

    def resolve(self, path: str) -> str | None:
        """The path with its links and `..` followed, or `None` if it leads outside."""

    def status(self, path: str) -> Status:
        """What is at this path. A link is not followed."""

    def names(self, path: str) -> list[str]: ...
    def read_bytes(self, path: str) -> bytes: ...
    def read_document(self, path: str) -> str: ...


class FileTools:
    """The tools that only read. Their docstrings are what a model is shown.

    Args:
        hidden: Whether names may start with a dot.
    """

    def __init__(self, folder: Folder, limits: Limits, *, hidden: bool) -> None:
        self._folder = folder
        self._limits = limits
        self._hidden = hidden

    def list_directory(self, path: str = ".") -> str:
        """List the files and folders in a folder.

        Args:
            path: The folder, relative to the top one, which is ".".
        """
        with self.locate(path) as folder:
            lines = []
            length = 0
            for entry in self._entries(folder):
                lines.append(
                    f"{entry.name}/" if entry.is_folder else f"{entry.name} ({entry.status.size:,} bytes)"
                )
                length = length + len(lines[-1]) + 1
                if length > self._limits.max_chars + 1:
                    advice = "Use search_files with a glob to find a name."
                    return self._limits.cut(_printable("\n".join(lines)), advice, partial=True)
        return _printable("\n".join(lines)) or "The folder is empty."

    def read_file(self, path: str, line: int = 1, offset: int = 0) -> str:
        """Read a text file.

        Args:
            path: The file, relative to the top folder.
            line: The line to start at.
            offset: Characters to skip from there, to go on after a cut.
        """
        with self.locate(path) as file:
            text = self._read_text(file)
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

    def search_files(self, text: str = "", path: str = ".", glob: str = "*") -> str:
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
        with self.locate(path) as start:
            for file in self._walk(start):
                if time.monotonic() > deadline:
                    notes.append(f"[Stopped after {self._limits.timeout:g} s. Search a smaller folder.]")
                    break
                name = _printable(file.path)
                if not _fits(name, glob) or file.is_folder or _is_lock_file(file.name):
                    continue
                try:
                    for hit in _matching_lines(name, self._read_text(file.real), pattern) if text else [name]:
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

    @contextmanager
    def locate(self, path: str) -> Iterator[str]:
        """The resolved path. Errors in the block name `path`, and not where the folder lies."""
        shown = shorten(path, 200)
        if "\0" in path or len(path) > 4096:
            raise ToolError(f"{shown!r} is not a valid path.")
        try:
            real = self._folder.resolve(path)
            if real is None:
                advice = "Give a path relative to it, or '.' for the folder."
                raise ToolError(f"Refused: {shown} is outside the folder that you may use. {advice}")
            if self._is_hidden(real):
                raise ToolError(f"Refused: {shown} is hidden, and the user has not allowed hidden files.")
            yield real
        except FileNotFoundError:
            raise ToolError(f"{shown} does not exist. Use list_directory to see what does.") from None
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise ToolError(f"Refused: {shown} leads through a loop of links.") from None
            raise ToolError(f"Cannot use {shown}: {error.strerror}.") from None

    def _is_hidden(self, path: str) -> bool:
        return not self._hidden and any(part.startswith(".") for part in path.split("/"))

    def _entries(self, folder: str) -> Iterator[_Entry]:
        """What a model may see in a folder. A link stands for its target, if the model may see that."""
        for name in sorted(self._folder.names(folder)):
            path = posixpath.join(folder, name)
            with suppress(OSError):
                is_link = stat.S_ISLNK(self._folder.status(path).mode)
                real = self._folder.resolve(path) if is_link else path
                if real is not None and not (self._is_hidden(name) or self._is_hidden(real)):
                    yield _Entry(path, real, self._folder.status(real))

    def _walk(self, start: str) -> Iterator[_Entry]:
        """Everything under `start`, nearest first. Links to folders are not entered: they can form loops."""
        top = _Entry(start, start, self._folder.status(start))
        if not top.is_folder:
            yield top
            return
        folders = [start]
        for folder in folders:
            with suppress(PermissionError):
                for entry in self._entries(folder):
                    if entry.is_folder and entry.real == entry.path and entry.name not in _NOT_SEARCHED:
                        folders.append(entry.path)
                    yield entry

    def _read_text(self, path: str) -> str:
        if is_document(path) and stat.S_ISREG(self._folder.status(path).mode):
            return self._folder.read_document(path)
        text, _ = self.decode(path)
        return text.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff")

    def decode(self, path: str) -> tuple[str, str]:
        """A text file's exact characters, with any byte order mark, and its encoding."""
        name = posixpath.basename(path) or "."
        status = self._folder.status(path)
        if stat.S_ISDIR(status.mode):
            raise ToolError(f"{name} is a folder. Use list_directory.")
        if not stat.S_ISREG(status.mode):  # Opening a pipe would wait for ever.
            raise ToolError(f"{name} is not a regular file.")
        if status.size > MAX_FILE_BYTES:
            raise ToolError(f"{name} is {status.size:,} bytes, over the limit of {MAX_FILE_BYTES >> 20} MiB.")
        data = self._folder.read_bytes(path)
        encoding = {codecs.BOM_LE: "utf-16-le", codecs.BOM_BE: "utf-16-be"}.get(data[:2], "utf-8")
        with suppress(UnicodeError):
            text = data.decode(encoding)
            if "\0" not in text:
                return text, encoding
        raise ToolError(
            f"{name} is binary, or text in an old encoding. Only UTF-8 and UTF-16 text can be read."
        )


class _Entry(NamedTuple):
    path: str
    real: str
    status: Status

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.mode)


def is_document(path: str) -> bool:
    return PurePosixPath(path).suffix.lower() in _DOCUMENTS


def check_writable(path: str, data: bytes, *, replaces_document: bool) -> None:
    if len(data) > MAX_FILE_BYTES:
        raise ToolError(f"The content is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
    if replaces_document:
        raise ToolError(f"{path} is a document, and plain text would destroy it. Choose another path.")


def text_of_document(file: Path) -> str:
    try:
        return "\n\n".join(
            f"[Page {page.number}]\n{page.text}" if page.number else page.text for page in read_document(file)
        )
    except DocumentError as error:
        raise ToolError(f"Cannot read {file.name}: {error.reason}.") from None
    except MissingExtraError as error:
        raise ToolError(f"Cannot read {file.name}. {error}") from None


def _is_lock_file(name: str) -> bool:
    """Whether it is the file that Office keeps beside a document that is open."""
    return name.startswith("~$") and is_document(name)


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
