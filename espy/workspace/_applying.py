"""Writing a snapshot's changes into the user's folder. Each file changes in one step, or not at all."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from espy.workspace._errors import MAX_FILE_BYTES, WorkspaceError, listed
from espy.workspace._git import ObjectReader, blob_id
from espy.workspace._opening import OpenStore
from espy.workspace._patterns import DRAFT
from espy.workspace._reading import contents_of
from espy.workspace._snapshots import in_git
from espy.workspace._store import locked
from espy.workspace._tree import FOLDER, Entry, Tree, git_mode, parents_of

Changes = Mapping[str, Entry | None]


def apply(opened: OpenStore, root: Path, snapshot: str) -> list[str]:
    """Returns the paths of the files and links that the snapshot has changed."""
    tree = opened.snapshots.load(snapshot)
    base = tree.base
    changes = opened.snapshots.visible_changes(snapshot)
    with locked(root), opened.store.repository.reader() as objects:
        escaping = _escaping_links(Tree(base, changes), root, objects)
        if escaping:
            raise WorkspaceError(
                f"Nothing was written, since these links would lead outside {root}: {listed(escaping)}. "
                "Remove them from the agent's files first."
            )
        found = {path: _entry_at(root, path) for path in sorted(changes)}
        conflicts = [path for path in found if _conflicts(root, path, found[path], base.entries, changes)]
        if conflicts:
            raise WorkspaceError(
                f"Nothing was written, since these have also changed in {root}: {listed(conflicts)}. "
                "Undo those changes, or merge the agent's patch yourself."
            )
        todo = {path: entry for path, entry in found.items() if entry != changes[path]}
        in_the_way = [each for path in todo for each in _in_the_way(root, path, found[path], changes)]
        if in_the_way:
            raise WorkspaceError(
                f"Nothing was written, since a file is to take the place of the folder that holds these in "
                f"{root}: {listed(in_the_way)}. Move them, or delete them."
            )
        try:
            _write(root, todo, tree.changes, objects)
        except OSError as error:
            raise WorkspaceError(
                f"The changes were only partly written to {root}, with each file either old or new: "
                f"{error.strerror}, at {error.filename2 or error.filename or root}. Put that right, and "
                "apply them again."
            ) from error
    return [path for path in found if {changes[path], base.entries.get(path)} - {None, FOLDER}]


def _escaping_links(tree: Tree, root: Path, objects: ObjectReader) -> list[str]:
    """The links that the changes make lead outside the folder."""

    def escapes(files: Tree, path: str) -> bool:
        with suppress(OSError):  # A loop leads nowhere.
            real = files.resolve(path, str(root), objects.read)
            if real is None:
                return True
            # It may go on through a link that the snapshot has left out.
            unknown = [each for each in (*parents_of(real), real) if each not in tree.base.entries]
            return any((root / each).is_symlink() and tree.get(each) is None for each in unknown)
        return False

    before = Tree(tree.base)
    links = [path for path, entry in tree.items() if entry.is_link and escapes(tree, path)]
    return [path for path in links if path in tree.changes or not escapes(before, path)]


def _entry_at(root: Path, path: str) -> Entry | None:
    """What the folder has there now. Nothing counts that lies behind a link."""
    if any((root / parent).is_symlink() for parent in parents_of(path)):
        return None
    try:
        status = (root / path).lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    is_file = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
    if not is_file or status.st_size > MAX_FILE_BYTES:
        return Entry(git_mode(status.st_mode))
    data = contents_of(root / path, status)
    return Entry(git_mode(status.st_mode), blob_id(data), len(data))


def _conflicts(
    root: Path, path: str, found: Entry | None, base: Mapping[str, Entry], changes: Changes
) -> bool:
    old = in_git(base.get(path))
    new = changes[path]
    if found == new:
        return False
    # A file and a folder cannot swap in one step, so a kill may have come between the two.
    is_half_done = found is None and FOLDER in (old, new)
    if found != old and not is_half_done:
        return True
    if new is None:
        return False
    unchanged = [parent for parent in parents_of(path) if parent not in changes]
    return any(_entry_at(root, parent) not in (None, FOLDER) for parent in unchanged)


def _in_the_way(root: Path, path: str, found: Entry | None, changes: Changes) -> list[str]:
    """What the agent never saw, in a folder that it has replaced with a file."""
    if found != FOLDER or changes[path] is None:
        return []
    return sorted({f"{path}/{name}" for name in os.listdir(root / path)} - changes.keys())


def _write(root: Path, found: Changes, changes: Changes, objects: ObjectReader) -> None:
    for path, old in sorted(found.items(), reverse=True):
        new = changes[path]
        if old == FOLDER:
            _remove_if_empty(root / path)
        elif old is not None and new in (None, FOLDER):
            (root / path).unlink()
    for path in sorted(found):
        new = changes[path]
        if new == FOLDER:
            (root / path).mkdir(parents=True, exist_ok=True)
        elif new is not None:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            _replace(root / path, new, objects.read(new.blob))


def _remove_if_empty(folder: Path) -> None:
    """What the agent never saw, such as an ignored file, keeps its folder."""
    try:
        folder.rmdir()
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise


def _replace(file: Path, entry: Entry, data: bytes) -> None:
    draft = file.with_name(DRAFT)
    draft.unlink(missing_ok=True)  # A kill may have left it.
    try:
        if entry.is_link:
            os.symlink(data, os.fsencode(draft))
        else:
            _write_draft(
                draft, data, entry.mode, file.lstat() if file.is_file() and not file.is_symlink() else None
            )
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _write_draft(draft: Path, data: bytes, mode: int, old: os.stat_result | None) -> None:
    """Where the system can, the file gets its name only once it is whole."""
    can_run = bool(mode & stat.S_IXUSR)
    permissions = 0o600 if old else stat.S_IMODE(mode) | 0o600
    try:
        descriptor = os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, permissions)
    except (AttributeError, OSError):
        descriptor = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, permissions)
    with open(descriptor, "wb") as file:
        file.write(data)
        file.flush()
        if old is not None:
            with suppress(PermissionError):
                os.fchown(descriptor, old.st_uid, old.st_gid)
            kept = old.st_mode & 0o777
            if can_run != bool(kept & stat.S_IXUSR):
                kept = kept | (kept & 0o444) >> 2 if can_run else kept & 0o666
            os.fchmod(descriptor, kept)
        os.fsync(descriptor)
        if not draft.exists():
            # Only with a descriptor for a folder does Python ask the system to follow this link.
            os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor, follow_symlinks=True)
