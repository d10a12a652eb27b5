"""Working copies: putting a snapshot on the disk for a command, and finding what the command changed.

On an overlay, the base lies on the disk once, and a copy holds only the changes. There, a character device
stands for a path that is gone, and a folder that is marked opaque hides the base's folder of that name.
"""

from __future__ import annotations

import os
import posixpath
import stat
import tempfile
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from espy.workspace._errors import MAX_FILES, Quota
from espy.workspace._git import Import
from espy.workspace._reading import Stamp, contents_of, mode_of, stamp_of
from espy.workspace._store import Store, remove_folder
from espy.workspace._tree import FOLDER, Base, Entry, Tree, parents_of

# A file's time is this plus its age, in seconds. Times then keep their order, and a new write is newer.
_EPOCH = 1_000_000_000
_MOST_IDLE_BASES = 2


def _write_out(store: Store, entries: Iterable[tuple[str, Entry]], folder: Path) -> dict[str, Stamp]:
    stamps = {}
    with store.repository.reader() as objects:
        for path, entry in entries:
            target = folder / path
            if entry.is_folder:
                target.mkdir(exist_ok=True)
                continue
            if entry.is_link:
                os.symlink(objects.read(entry.blob), os.fsencode(target))
            else:
                with open(target, "xb") as file:
                    file.write(objects.read(entry.blob))
                target.chmod(stat.S_IMODE(entry.mode))
            os.utime(target, (_EPOCH + entry.age,) * 2, follow_symlinks=False)
            stamps[path] = stamp_of(target.lstat())
    return stamps


class BasesOnDisk:
    """The readings of folders that overlays lie on. Nothing writes to them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._folders: dict[str, Path] = {}  # The one that was used last comes last.
        self._users: Counter[str] = Counter()

    @contextmanager
    def using(self, base: Base) -> Iterator[Path]:
        with self._lock:
            folder = self._folders.pop(base.id, None) or self._write(base)
            self._folders[base.id] = folder
            self._users[base.id] += 1
            idle = [id for id in self._folders if not self._users[id]]
            for id in idle[:-_MOST_IDLE_BASES]:
                remove_folder(self._folders.pop(id))
                del self._users[id]
        try:
            yield folder
        finally:
            with self._lock:
                self._users[base.id] -= 1

    def _write(self, base: Base) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._store.work))
        try:
            _write_out(self._store, Tree(base).items(), folder)
        except BaseException:
            remove_folder(folder)
            raise
        return folder


class WorkingCopy:
    """A snapshot's files in `folder`: all of them, or for an overlay only its changes."""

    def __init__(self, store: Store, tree: Tree, folder: Path, *, is_overlay: bool) -> None:
        self._tree = tree
        self._folder = folder
        self._is_overlay = is_overlay
        folder.mkdir()
        if not is_overlay:
            self._stamps = _write_out(store, tree.items(), folder)
            return
        # Of a folder that is gone, only the folder itself is marked.
        changes = {
            path: each for path, each in tree.changes.items() if tree.get(posixpath.dirname(path)) == FOLDER
        }
        entries = {parent: FOLDER for path in changes for parent in parents_of(path)}
        entries |= {path: entry for path, entry in changes.items() if entry is not None}
        self._stamps = _write_out(store, sorted(entries.items()), folder)
        for path in changes.keys() - entries.keys():
            os.mknod(folder / path, stat.S_IFCHR, 0)

    def read_back(self, blobs: Import, skipped: Collection[str]) -> Tree:
        """The files as a command has left them, without the paths in `skipped`."""
        tree = Tree(self._tree.base)
        written = {}
        for path, status in self._walk(tree, skipped):
            if self._stamps.get(path) == stamp_of(status):
                tree.put(path, self._tree.get(path))
            else:
                written[path] = status
        newest = self._tree.newest_age()
        times = sorted({status.st_mtime_ns for status in written.values()})
        ages = {time: newest + rank for rank, time in enumerate(times, 1)}
        for path, status in written.items():
            is_link = stat.S_ISLNK(status.st_mode)
            if not (is_link or status.st_mode & stat.S_IRUSR):
                (self._folder / path).chmod(stat.S_IRUSR)
            data = contents_of(self._folder / path, status)
            age = int(status.st_mtime) - _EPOCH  # A file that was only moved or opened has kept its time.
            age = age if -MAX_FILES <= age <= newest else ages[status.st_mtime_ns]
            tree.put(path, Entry(mode_of(status), blobs.add_blob(data), len(data), age))
        return tree

    def _walk(self, tree: Tree, skipped: Collection[str]) -> list[tuple[str, os.stat_result]]:
        """The files and links on the disk. Folders and removals go straight into `tree`."""
        found = []
        quota = Quota()
        todo = [("", not self._is_overlay)]
        while todo:
            folder, is_whole = todo.pop()
            (self._folder / folder).chmod(stat.S_IRWXU)
            is_whole = is_whole or _is_opaque(self._folder / folder)
            # Python's caches would take more room than all else, and it makes them again.
            names = set(os.listdir(self._folder / folder)) - {"__pycache__"}
            paths = {posixpath.join(folder, name) for name in names}.difference(skipped)
            for path in set(tree.children(folder)) - paths if is_whole else ():
                tree.put(path, None)
            for path in paths:
                status = (self._folder / path).lstat()
                is_file = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
                quota.add(path, status.st_size if is_file else 0)
                if is_file:
                    found.append((path, status))
                elif stat.S_ISDIR(status.st_mode):
                    tree.put(path, FOLDER)
                    todo.append((path, is_whole))
                else:  # It marks a removal, or is a pipe or a socket, which no snapshot can hold.
                    tree.put(path, None)
        return found


def _is_opaque(folder: Path) -> bool:
    with suppress(OSError):
        return os.getxattr(folder, "user.overlay.opaque") == b"y"
    return False
