"""A snapshot as the file tools see it, and the changes that they make to it."""

from __future__ import annotations

import errno
import os
import posixpath
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from espy import ToolError
from espy.toolkits.file_tools import FileTools, Status, check_writable, is_document, text_of_document
from espy.toolkits.limits import Limits
from espy.workspace._commands import Settings
from espy.workspace._errors import LONGEST_PATH, MAX_DEPTH
from espy.workspace._git import ObjectReader
from espy.workspace._opening import OpenStore
from espy.workspace._patterns import matches
from espy.workspace._tree import FOLDER, Entry, parents_of

OUTPUT = ".espy-output"
"""The name under which a model can read the whole of the latest output that was cut."""
_LONGEST_NAME = 255


def _os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class View:
    """One snapshot's files.

    Attributes:
        snapshot: Its id, which each write changes.
        output: The blob that is read as `OUTPUT`, if there is one.
    """

    def __init__(self, opened: OpenStore, settings: Settings, snapshot: str, objects: ObjectReader) -> None:
        self._opened = opened
        self._settings = settings
        self._objects = objects
        self._tree = opened.snapshots.load(snapshot)
        self.snapshot = snapshot
        self.output: str | None = None
        self.tools = FileTools(self, Limits(), hidden=True)

    # What the tools that only read need

    def resolve(self, path: str) -> str | None:
        return self._tree.resolve(path, str(self._settings.root), self._objects.read)

    def status(self, path: str) -> Status:
        entry = self._entry(path)
        return Status(entry.mode, entry.size)

    def names(self, path: str) -> list[str]:
        if not self._entry(path).is_folder:
            raise _os_error(errno.ENOTDIR)
        return [posixpath.basename(child) for child in self._tree.children(path)]

    def read_bytes(self, path: str) -> bytes:
        entry = self._entry(path)
        if entry.is_folder:
            raise _os_error(errno.EISDIR)
        data = self._objects.read(entry.blob)
        return data.replace(b"\0", b" ") if entry.blob == self.output else data

    def read_document(self, path: str) -> str:
        with self._opened.store.scratch() as folder:
            file = folder / posixpath.basename(path)
            file.write_bytes(self.read_bytes(path))
            return text_of_document(file)

    def _entry(self, path: str) -> Entry:
        entry = Entry(stat.S_IFREG, self.output) if path == OUTPUT and self.output else self._tree.get(path)
        if entry is None:
            raise _os_error(errno.ENOENT)
        return entry

    # Changes

    def write_file(self, path: str, content: str) -> str:
        """A model never sees a file's line ends or its encoding, so a file that it replaces keeps both."""
        with self.tools.locate(path) as real:
            exists = self._tree.get(real) is not None
            data = content.encode()
            with suppress(ToolError, FileNotFoundError):
                old, encoding = self.tools.decode(real)
                mark = "\ufeff" * old.startswith("\ufeff")
                data = (mark + _with_line_ends(content.removeprefix(mark), old)).encode(encoding)
            check_writable(path, data, replaces_document=exists and is_document(real))
            self.write(real, data)
        done = f"{'Replaced' if exists else 'Created'} {path} ({len(data):,} bytes)."
        if real in self._opened.snapshots.hidden(self.snapshot):
            return f"{done} That path is ignored, as by .gitignore, so the user will not get this file."
        return done

    def edit_file(self, path: str, old: str, new: str) -> str:
        if not old:
            raise ToolError("`old` is empty. Give the text to replace, or use write_file.")
        with self.tools.locate(path) as real:
            text, encoding = self.tools.decode(real)
            start, end = _only_match(text, old, path)
            like = text[start:end] if "\n" in text[start:end] else text
            data = (text[:start] + _with_line_ends(new, like) + text[end:]).encode(encoding)
            check_writable(path, data, replaces_document=False)
            self.write(real, data)
        return f"Edited {path} at line {text.count(chr(10), 0, start) + 1}."

    def write(self, path: str, data: bytes) -> None:
        """Write at a resolved path."""
        tree = self._tree
        parts = [os.fsencode(part) for part in path.split("/")]
        if (
            max(map(len, parts)) > _LONGEST_NAME
            or len(parts) > MAX_DEPTH
            or sum(map(len, parts)) > LONGEST_PATH
        ):
            raise _os_error(errno.ENAMETOOLONG)
        is_shared = not self._settings.skipped().isdisjoint([path, *parents_of(path)])
        if is_shared or b"__pycache__" in parts or matches(path, self._settings.read_only):
            raise ToolError(f"{path} is read-only, so it was not changed.")
        if any(tree.get(parent) not in (None, FOLDER) for parent in parents_of(path)):
            raise _os_error(errno.ENOTDIR)
        old = tree.get(path)
        if old == FOLDER:
            raise _os_error(errno.EISDIR)
        with self._opened.store.importing() as blobs:
            blob = blobs.add_blob(data)
            if old is None or old.blob != blob:
                mode = old.mode if old else stat.S_IFREG | 0o644
                tree.put(path, Entry(mode, blob, len(data), tree.newest_age() + 1))
                checkout = self._opened.checkout_of(self._settings.root)
                self.snapshot = self._opened.snapshots.save(tree, blobs, checkout)


@contextmanager
def view_of(opened: OpenStore, settings: Settings, snapshot: str) -> Iterator[View]:
    with opened.store.repository.reader() as objects:
        yield View(opened, settings, snapshot, objects)


def _with_line_ends(text: str, like: str) -> str:
    """`text`, with CRLF at the end of each line if most of the lines of `like` have that."""
    return re.sub(r"\r?\n", "\r\n", text) if 2 * like.count("\r\n") > like.count("\n") else text


def _only_match(text: str, old: str, path: str) -> tuple[int, int]:
    """Where `old` is in `text`, whichever line ends each of them has."""
    plain = text.replace("\r\n", "\n")
    old = old.replace("\r\n", "\n")
    start = plain.find(old)
    if start < 0:
        raise ToolError(f"`old` is not in {path}. Read the file, and give its text exactly, with its spaces.")
    if plain.find(old, start + 1) >= 0:
        count = max(plain.count(old), 2)
        raise ToolError(
            f"`old` is in {path} {count:,} times. Give more of the text around it, so that it is unique."
        )
    return _before_joining(text, start), _before_joining(text, start + len(old))


def _before_joining(text: str, index: int) -> int:
    """The index in `text` of what is at `index` once each CRLF has become one character."""
    for found in re.finditer("\r\n", text):
        if found.start() >= index:
            break
        index += 1
    return index
