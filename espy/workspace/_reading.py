"""Reading the user's folder into the store."""

from __future__ import annotations

import os
import posixpath
import stat
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from espy.workspace._errors import OverLimitError, Quota, WorkspaceError
from espy.workspace._patterns import Checkout, ignored, is_left_out
from espy.workspace._snapshots import Snapshots
from espy.workspace._store import Store
from espy.workspace._tree import FOLDER, Entry, parents_of

_SETTLED_NANOSECONDS = 2 * 10**9  # A file that is newer than this could change again and keep its stamp.
Stamp = tuple[int, ...]


def stamp_of(status: os.stat_result) -> Stamp:
    """What changes whenever a file does."""
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def contents_of(path: Path, status: os.stat_result) -> bytes:
    """A file's bytes, or a link's target. A link is never followed."""
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(os.fsencode(path))
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        return file.read()


def mode_of(status: os.stat_result) -> int:
    return stat.S_IFLNK if stat.S_ISLNK(status.st_mode) else stat.S_IFREG | (status.st_mode & 0o777)


class FolderReader:
    """Reads one folder. After the first time, it opens only the files that have changed."""

    def __init__(self, checkout: Checkout, store: Store, snapshots: Snapshots) -> None:
        self._checkout = checkout
        self._root = checkout.root
        self._store = store
        self._snapshots = snapshots
        self._lock = threading.Lock()
        self._known: dict[str, tuple[Stamp, Entry]] = {}
        self._latest: tuple[dict[str, Entry], str] | None = None

    def read(self, skipped: Collection[str]) -> str:
        """The id of a snapshot of the folder as it is now, without the paths in `skipped`."""
        with self._lock, self._store.importing() as blobs:
            settled = time.time_ns() - _SETTLED_NANOSECONDS
            entries = {}
            known = {}
            found = self._find(skipped)
            times = {status.st_mtime_ns for status in found.values() if not stat.S_ISDIR(status.st_mode)}
            ages = {time: -rank for rank, time in enumerate(sorted(times, reverse=True))}
            for path, status in found.items():
                stamp, entry = self._known.get(path, ((), FOLDER))
                if stat.S_ISDIR(status.st_mode):
                    entry = FOLDER
                elif stamp != stamp_of(status):
                    try:
                        data = contents_of(self._root / path, status)
                    except FileNotFoundError:
                        continue
                    except PermissionError:
                        raise _unreadable(path) from None
                    entry = Entry(mode_of(status) | stat.S_IRUSR * stat.S_ISREG(status.st_mode))
                    entry = entry._replace(blob=blobs.add_blob(data), size=len(data))
                entries[path] = entry if entry.is_folder else entry._replace(age=ages[status.st_mtime_ns])
                if status.st_ctime_ns < settled:
                    known[path] = (stamp_of(status), entry)
            if self._latest is None or self._latest[0] != entries:
                self._latest = (entries, self._snapshots.save_base(entries, blobs))
            self._known = known
            return self._latest[1]

    def _find(self, skipped: Collection[str]) -> dict[str, os.stat_result]:
        """All that is to be read. It goes a level at a time, so that it enters no ignored folder."""
        found: dict[str, os.stat_result] = {}
        quota = Quota()
        tracked = self._tracked_though_ignored()
        _, top, excludes, _ = self._checkout
        folders = [""]
        while folders:
            level = {path: status for folder in folders for path, status in self._list(folder).items()}
            left_out = ignored(self._store.repository, top, level, excludes, self._root) - tracked
            left_out.update(skipped)
            folders = []
            for path in level.keys() - left_out:
                status = found[path] = level[path]
                is_folder = stat.S_ISDIR(status.st_mode)
                folders += [path] * is_folder
                try:
                    quota.add(path, 0 if is_folder else status.st_size)
                except OverLimitError as error:
                    raise WorkspaceError(
                        f"{self._root} is too large for a workspace. {error} Name what is not needed in "
                        ".gitignore. To let commands still read it, pass it as shared=."
                    ) from None
        return found

    def _tracked_though_ignored(self) -> set[str]:
        """The files that were added with `git add --force`, and the folders that lead to them."""
        question = ("ls-files", "-z", "--cached", "--ignored", "--exclude-standard")
        paths = self._store.repository.ask_users(self._root, *question).split("\0")[:-1]
        return {each for path in paths for each in (path, *parents_of(path))}

    def _list(self, folder: str) -> dict[str, os.stat_result]:
        listed = {}
        try:
            with os.scandir(self._root / folder) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        is_storable = stat.S_IFMT(status.st_mode) in (
                            stat.S_IFREG,
                            stat.S_IFDIR,
                            stat.S_IFLNK,
                        )
                        if is_storable and not is_left_out(entry.name):
                            listed[posixpath.join(folder, entry.name)] = status
        except PermissionError:
            raise _unreadable(folder) from None
        except FileNotFoundError:
            if not folder:
                raise WorkspaceError(f"The workspace's folder {self._root} is gone.") from None
        return listed


def _unreadable(path: str) -> WorkspaceError:
    return WorkspaceError(f"You may not read {path!r:.200} in the workspace's folder. Name it in .gitignore.")
