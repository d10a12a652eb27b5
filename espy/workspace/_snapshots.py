"""Snapshots as git commits.

A reading of the folder is a commit with no parent. A snapshot is a child of one, and its tree has the changes
that a patch shows. Its message lists all its changes as JSON, since a git tree can hold no empty folder, mode
or age, and should hold no ignored file. The store's `espy.json` names the format and its version.

A reading's message has:
    folders: Its folders.
    modes: Any modes that git cannot hold.
    ages: The files' ages, in the order of their paths.

A snapshot's message has:
    base: The reading's id.
    changes: For each path, a mode, a blob, a size and a place in the order of writing; or null.
    hidden: The paths that the patch leaves out.
"""

from __future__ import annotations

import functools
import json
import os
import posixpath
import re
import stat
from collections.abc import Mapping
from typing import Any

from espy.workspace._git import Import
from espy.workspace._patterns import Checkout, ignored, is_left_out
from espy.workspace._store import Store
from espy.workspace._tree import FOLDER, Base, Entry, Tree, parents_of


class Snapshots:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._repository = store.repository
        # Forks ask for the same few again and again.
        self._base = functools.lru_cache(4)(self._read_base)
        self._description = functools.lru_cache(64)(self._read_description)
        self._ignored = functools.lru_cache(8)(self._ask_what_is_ignored)

    def is_reading(self, id: str) -> bool:
        """Whether it is a reading of the folder, with no change."""
        return "base" not in self._description(id)

    def load(self, id: str) -> Tree:
        if self.is_reading(id):
            return Tree(self._base(id))
        described = self._description(id)
        changes = {path: entry and Entry(*entry) for path, entry in described["changes"].items()}
        return Tree(self._base(described["base"]), changes)

    def _read_description(self, id: str) -> dict[str, Any]:
        with self._repository.reader() as objects:
            described: dict[str, Any] = json.loads(objects.read(id).partition(b"\n\n")[2])
        return described

    def _read_base(self, id: str) -> Base:
        described = self._description(id)
        modes = described.get("modes", {})
        files = {}
        for line in self._repository.run("ls-tree", "-r", "-l", "-z", id).split(b"\0")[:-1]:
            about, _, name = line.partition(b"\t")
            mode, _, blob, size = about.decode().split()
            path = os.fsdecode(name)
            files[path] = Entry(modes.get(path, int(mode, 8)), blob, int(size) if size.isdigit() else 0)
        for path, age in zip(sorted(files), described.get("ages", ()), strict=False):
            files[path] = files[path]._replace(age=age)
        return Base(id, dict.fromkeys(described["folders"], FOLDER) | files)

    def save_base(self, entries: Mapping[str, Entry], blobs: Import) -> str:
        folders = sorted(path for path, entry in entries.items() if entry.is_folder)
        files = {path: entry for path, entry in entries.items() if not entry.is_folder}
        modes = {path: entry.mode for path, entry in files.items() if entry.mode != entry.as_in_git().mode}
        described = {"folders": folders, "modes": modes, "ages": [files[path].age for path in sorted(files)]}
        return blobs.commit(None, files, json.dumps(described, sort_keys=True).encode())

    def save(self, tree: Tree, blobs: Import, checkout: Checkout) -> str:
        """The id of a snapshot of `tree`. With no changes, that is its base's.

        Args:
            blobs: It has each blob of the tree that the store may lack.
        """
        if not tree.changes:
            return tree.base.id
        if any(posixpath.basename(path) == ".gitignore" for path in tree.changes):
            blobs.finish()  # Its new rules must be read back.
        hidden = _without_losses(tree, self._hidden(tree, checkout))
        files = {}
        for path, entry in tree.changes.items():
            if path not in hidden:
                files[path] = None if entry is None or entry.is_folder else entry
        # A folder that is new, or that was a file, is made by the files in it.
        files = {path: entry for path, entry in files.items() if entry or path in tree.base.entries}
        described = {"base": tree.base.id, "changes": tree.changes, "hidden": sorted(hidden)}
        return blobs.commit(tree.base.id, files, json.dumps(described, sort_keys=True).encode())

    def _hidden(self, tree: Tree, checkout: Checkout) -> set[str]:
        """The new paths that a patch leaves out, by the snapshot's own `.gitignore` files."""
        new = {path: entry for path, entry in tree.changes.items() if entry and path not in tree.base.entries}
        hidden = {path for path in new if any(map(is_left_out, path.split("/")))}
        asked = {path: new[path].is_folder for path in new.keys() - hidden}
        files = {posixpath.join(parent, ".gitignore") for path in asked for parent in ("", *parents_of(path))}
        rules = {path: entry.blob for path in files if (entry := tree.get(path)) and stat.S_ISREG(entry.mode)}
        if not asked or not (rules or checkout.excludes.is_file() or checkout.top != checkout.root):
            return hidden
        return hidden | self._ignored(frozenset(asked.items()), frozenset(rules.items()), checkout)

    def _ask_what_is_ignored(
        self, asked: frozenset[tuple[str, bool]], rules: frozenset[tuple[str, str]], checkout: Checkout
    ) -> set[str]:
        """`asked` says of each path whether it is a folder, and `rules` gives each `.gitignore`'s blob."""
        with self._store.scratch() as top, self._repository.reader() as objects:
            inside = checkout.root.relative_to(checkout.top)
            folder = top / inside
            folder.mkdir(parents=True, exist_ok=True)
            for above in (parent / ".gitignore" for parent in inside.parents):
                if (checkout.top / above).is_file():
                    (top / above).write_bytes((checkout.top / above).read_bytes())
            for path, blob in rules:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(objects.read(blob))
            for path, is_folder in asked:
                if is_folder:  # Git looks on the disk to see whether `build/` names it.
                    (folder / path).mkdir(parents=True, exist_ok=True)
            return ignored(self._repository, top, dict(asked), checkout.excludes, folder)

    def hidden(self, id: str) -> set[str]:
        """The changed paths that a patch leaves out."""
        return set(self._description(id).get("hidden", ()))

    def visible_changes(self, id: str) -> dict[str, Entry | None]:
        """The changes that a patch shows, with the folders that were made or removed."""
        tree = self.load(id)
        changes = {path: in_git(tree.changes[path]) for path in tree.changes.keys() - self.hidden(id)}
        return {
            path: entry for path, entry in changes.items() if entry != in_git(tree.base.entries.get(path))
        }

    def patch(self, id: str, prefix: str) -> str:
        """What the snapshot has changed, for `git apply`. Each path has `prefix` before it."""
        if self.is_reading(id):
            return ""
        sections = self._sections(id, prefix)
        if not all(map(_is_utf8, sections)):  # As text, a file in another encoding would not survive.
            with self._store.scratch() as folder:
                (folder / "attributes").write_text("* -diff\n")
                binary = self._sections(id, prefix, "-c", f"core.attributesFile={folder / 'attributes'}")
            sections = [
                text if _is_utf8(text) else other for text, other in zip(sections, binary, strict=True)
            ]
        return b"".join(sections).decode(errors="replace")

    def _sections(self, id: str, prefix: str, *options: str) -> list[bytes]:
        form = (
            "--patch",
            "--binary",
            "--no-commit-id",
            f"--src-prefix=a/{prefix}",
            f"--dst-prefix=b/{prefix}",
        )
        patch = self._repository.run(*options, "diff-tree", *form, id)
        return re.split(rb"(?m)^(?=diff --git )", patch)


def in_git(entry: Entry | None) -> Entry | None:
    return entry and entry.as_in_git()


def _without_losses(tree: Tree, hidden: set[str]) -> set[str]:
    """The paths to hide, so that a file which was moved to a hidden path is not merely deleted.

    As after `git mv`, it stays in view at an ignored path. If it went where nothing is ever written, such as
    `.env`, its old path is kept instead. A moved file is known by its content or by its name.
    """
    gone = {
        path: old for path, new in tree.changes.items() if not new and (old := tree.base.entries[path]).blob
    }
    by_content = {old.blob: path for path, old in gone.items() if old.size}
    by_name = {posixpath.basename(path): path for path in gone}
    result = set(hidden)
    for path in hidden if gone else ():
        entry = tree.changes[path]
        assert entry is not None
        source = entry.blob and (by_content.get(entry.blob) or by_name.get(posixpath.basename(path)))
        if source and not any(map(is_left_out, path.split("/"))):
            result.difference_update([path, *parents_of(path)])
        elif (
            source
            and entry.blob in by_content
            and all(tree.get(each) == FOLDER for each in parents_of(source))
        ):
            result.add(source)
    return result


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeError:
        return False
    return True
