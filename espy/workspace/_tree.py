"""The files of a snapshot, in memory: one reading of the folder, and the changes on top of it.

A path is relative, with `/` between its parts, and the top folder is `""`. A change costs the same however
large the folder is.
"""

from __future__ import annotations

import errno
import os
import posixpath
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

_MOST_LINKS = 40


class Entry(NamedTuple):
    """A file, a folder or a link.

    Attributes:
        blob: Git's id for its bytes, or for a link's target.
        age: Its place in the order in which the files were written, which is what `make` goes by. In a
            reading of the folder it is 0 for the newest, and below that for the others.
    """

    mode: int
    blob: str = ""
    size: int = 0
    age: int = 0

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    def as_in_git(self) -> Entry:
        """Git keeps no age, and of a mode only whether the file may be run."""
        return Entry(git_mode(self.mode), self.blob, self.size)


FOLDER = Entry(stat.S_IFDIR)


def git_mode(mode: int) -> int:
    if not stat.S_ISREG(mode):
        return stat.S_IFMT(mode)
    return stat.S_IFREG | (0o755 if mode & stat.S_IXUSR else 0o644)


def parents_of(path: str) -> list[str]:
    """The folders that lead to `path`, the outermost first, without the top one."""
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


class Base:
    """One reading of the folder. `id` is its commit's."""

    def __init__(self, id: str, entries: Mapping[str, Entry]) -> None:
        self.id = id
        self.entries = entries
        self.children: dict[str, list[str]] = {}
        for path in entries:
            self.children.setdefault(posixpath.dirname(path), []).append(path)


class Tree:
    """A base with changes.

    Attributes:
        changes: Each path whose entry is not the base's. `None` says that it is gone.
    """

    def __init__(self, base: Base, changes: Mapping[str, Entry | None] | None = None) -> None:
        self.base = base
        self.changes = dict(changes or {})
        self._changed_children: defaultdict[str, set[str]] = defaultdict(set)
        for path in self.changes:
            self._changed_children[posixpath.dirname(path)].add(path)

    def get(self, path: str) -> Entry | None:
        return self.changes.get(path, self.base.entries.get(path)) if path else FOLDER

    def children(self, folder: str) -> list[str]:
        paths = {*self.base.children.get(folder, ()), *self._changed_children.get(folder, ())}
        return [path for path in paths if self.get(path) is not None]

    def items(self) -> Iterator[tuple[str, Entry]]:
        """Every path with its entry. A folder comes before what it holds."""
        for path in sorted({*self.base.entries, *self.changes}):
            entry = self.get(path)
            if entry is not None:
                yield path, entry

    def newest_age(self) -> int:
        return max([0, *(entry.age for entry in self.changes.values() if entry)])

    def put(self, path: str, entry: Entry | None) -> None:
        """Set or remove a path. Missing folders are made, and whatever is in the way goes."""
        if entry is None or not entry.is_folder:
            for child in self.children(path):
                self.put(child, None)
        if entry is not None:
            for parent in parents_of(path):
                self._set(parent, FOLDER)
        self._set(path, entry)

    def _set(self, path: str, entry: Entry | None) -> None:
        if entry == self.base.entries.get(path):
            self.changes.pop(path, None)
        else:
            self.changes[path] = entry
            self._changed_children[posixpath.dirname(path)].add(path)

    def resolve(self, path: str, root: str, read: Callable[[str], bytes]) -> str | None:
        """The path with its links and `..` followed, or `None` if it leads outside.

        Args:
            root: Where the files are taken to lie, which matters for an absolute path.
            read: Gives the bytes of a blob.
        """
        top = root.strip("/").split("/")
        reached = [] if path.startswith("/") else top.copy()
        todo = path.split("/")[::-1]
        links = 0
        while todo:
            part = todo.pop()
            if part == "..":
                reached = reached[:-1]
            elif part not in ("", "."):
                reached.append(part)
            if reached[: len(top)] != top[: len(reached)]:
                return None
            entry = self.get("/".join(reached[len(top) :]))
            if entry is not None and entry.is_link:
                links += 1
                if links > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                target = os.fsdecode(read(entry.blob))
                reached = [] if target.startswith("/") else reached[:-1]
                todo += target.split("/")[::-1]
        return "/".join(reached[len(top) :]) if len(reached) >= len(top) else None
