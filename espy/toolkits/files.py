"""Tools for the text files and documents under one folder."""

from __future__ import annotations

import errno
import functools
import os
from pathlib import Path
from typing import Any

from espy import Tool, ToolError, tool
from espy.storage import write_atomically
from espy.toolkits.file_tools import (
    MAX_FILE_BYTES,
    FileTools,
    Status,
    check_writable,
    is_document,
    text_of_document,
)
from espy.toolkits.limits import MAX_CHARS, TIMEOUT, Limits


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
        self._reader = FileTools(_RealFolder(self._root), Limits(timeout, max_chars), hidden=hidden)
        readers = (self._reader.list_directory, self._reader.read_file, self._reader.search_files)
        self.tools: list[Tool[..., Any]] = [tool(each, repeatable=True) for each in readers]
        if write:
            self.tools.append(tool(self._write, name="write_file"))

    def _write(self, path: str, content: str) -> str:
        """Create a text file, or replace all of its content.

        Args:
            path: The file, relative to the top folder. Missing folders are made.
            content: The whole text of the file.
        """
        data = content.encode()
        with self._reader.locate(path) as real:
            file = self._root / real
            exists = file.exists()
            if exists and not (file.is_file() and os.access(file, os.W_OK)):
                raise ToolError(f"{path} is a folder or is read-only. Choose another path.")
            check_writable(path, data, replaces_document=exists and is_document(real))
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, data)
        return f"{'Replaced' if exists else 'Created'} {path} ({len(data):,} bytes)."


class _RealFolder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def resolve(self, path: str) -> str | None:
        real = Path(os.path.realpath(self._root / path))
        if not real.is_relative_to(self._root):
            return None
        # At a loop of links, realpath stops following them and only tidies the rest.
        if any(part.is_symlink() for part in (real, *real.parents)):
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        return "/".join(real.relative_to(self._root).parts)

    def status(self, path: str) -> Status:
        found = os.lstat(self._root / path)
        return Status(found.st_mode, found.st_size)

    def names(self, path: str) -> list[str]:
        return os.listdir(self._root / path)

    def read_bytes(self, path: str) -> bytes:
        with open(self._root / path, "rb") as file:
            return file.read(MAX_FILE_BYTES)

    def read_document(self, path: str) -> str:
        found = os.stat(self._root / path)
        return _text_of_document(self._root / path, found.st_mtime_ns, found.st_size)


@functools.lru_cache(maxsize=1)  # A model reads a long document in many calls.
def _text_of_document(file: Path, modified: int, size: int) -> str:
    """`modified` and `size` are only there to tell the cache that the file has changed."""
    return text_of_document(file)
