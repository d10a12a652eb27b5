"""One command on one snapshot."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import attrs

from espy.workspace import _process
from espy.workspace._copies import WorkingCopy
from espy.workspace._errors import OverLimitError, listed
from espy.workspace._opening import OpenStore
from espy.workspace._patterns import matches
from espy.workspace._sandbox import dependencies_of, environment, overlay
from espy.workspace._tree import FOLDER, Tree, parents_of

Sandbox: TypeAlias = Literal["bubblewrap"] | Callable[[Path, Path, str], Sequence[str | Path]] | None


@attrs.frozen(kw_only=True)
class Settings:
    """The arguments of `Workspace`, checked."""

    root: Path
    store: Path
    read_only: tuple[str, ...]
    shared: tuple[Path, ...]
    env: Mapping[str, str] = attrs.field(repr=False)
    network: bool
    sandbox: Sandbox
    timeout: float

    def describe(self) -> list[object]:
        """What a replayed step depends on, as JSON values. The variables' values may be keys."""
        return [str(self.root), self.read_only, list(map(str, self.shared)), sorted(self.env), self.network]

    def mounted(self) -> list[Path]:
        """What a command may read besides its files and the system's."""
        return [*dependencies_of(self.root), *self.shared]

    def skipped(self) -> set[str]:
        """The paths in the folder that are no part of any snapshot."""
        paths = [*self.mounted(), self.store]
        return {path.relative_to(self.root).as_posix() for path in paths if self.root in path.parents}


class Ran(NamedTuple):
    status: int
    output: str
    snapshot: str


def run_command(
    opened: OpenStore, settings: Settings, snapshot: str, command: str, cancelled: threading.Event
) -> Ran:
    before = opened.snapshots.load(snapshot)
    is_overlay = settings.sandbox == "bubblewrap" and opened.bubblewrap.has_overlays
    with ExitStack() as stack:
        base = stack.enter_context(opened.bases.using(before.base)) if is_overlay else None
        scratch = stack.enter_context(opened.store.scratch())
        copy = WorkingCopy(opened.store, before, scratch / "files", is_overlay=is_overlay)
        (scratch / "temp").mkdir()
        home = "/tmp" if settings.sandbox is not None else str(scratch / "temp")
        outcome = _process.run(
            _program(opened, settings, before, command, scratch, base),
            cwd=scratch / "files",
            env=environment(settings.root, settings.env, home),
            timeout=settings.timeout,
            cancelled=cancelled,
            watched=scratch,
            present=0 if is_overlay else sum(entry.size for entry in before.base.entries.values()),
        )
        status = outcome.status
        remarks = [f"The command was stopped: {outcome.stopped}."] if outcome.stopped else []
        if outcome.is_discarded:
            remarks.append("Its changes to the files were not kept.")
        else:
            try:
                snapshot, undone = _keep_changes(opened, settings, copy, before, snapshot)
                remarks += [f"Its changes to these read-only paths were undone: {listed(undone)}"] * bool(
                    undone
                )
            except OverLimitError as error:
                status = status or _process.KILLED
                remarks.append(f"Its changes to the files were not kept. {error}")
    output = outcome.output.decode(errors="replace")
    if remarks:
        output += "\n" if output and not output.endswith("\n") else ""
        output += f"[{' '.join(remarks)}]\n"
    return Ran(status, output, snapshot)


def _program(
    opened: OpenStore, settings: Settings, tree: Tree, command: str, scratch: Path, base: Path | None
) -> list[str]:
    root = settings.root
    files = scratch / "files"
    if callable(settings.sandbox):
        program = settings.sandbox(files, root, command)
        if isinstance(program, str) or not program:
            raise TypeError(
                f"A sandbox function gives a list of a program and its arguments, not {program!r:.80}."
            )
        return [os.fspath(word) for word in program]
    mounted = [path for path in settings.mounted() if _has_mount_point(tree, root, path)]
    if settings.sandbox is None:
        for path in mounted:
            if root in path.parents:
                (files / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
                (files / path.relative_to(root)).symlink_to(path)
        return ["/bin/sh", "-c", command]
    mount = (
        ["--bind", str(files), str(root)] if base is None else overlay(base, files, scratch / "work", root)
    )
    temp = scratch / "temp"
    return opened.bubblewrap.command_line(command, root, mount, mounted, temp, network=settings.network)


def _has_mount_point(tree: Tree, root: Path, path: Path) -> bool:
    """A link on the way would lead the mount elsewhere, and it is made before the sandbox is closed."""
    if root not in path.parents:
        return True
    inside = path.relative_to(root).as_posix()
    return tree.get(inside) is None and all(
        tree.get(parent) in (None, FOLDER) for parent in parents_of(inside)
    )


def _keep_changes(
    opened: OpenStore, settings: Settings, copy: WorkingCopy, before: Tree, snapshot: str
) -> tuple[str, list[str]]:
    """The snapshot after the command, and the read-only paths whose changes were undone."""
    with opened.store.importing() as blobs:
        skipped = {path for path in settings.skipped() if before.get(path) is None}
        after = copy.read_back(blobs, skipped)
        for path in sorted({parent for each in skipped for parent in parents_of(each)}, reverse=True):
            if before.get(path) is None and after.get(path) == FOLDER and not after.children(path):
                after.put(path, None)  # It was made only to lead to a mount.
        undone = []
        for path in sorted({*before.changes, *after.changes}):
            old = before.get(path)
            new = after.get(path)
            if old != new and matches(path, settings.read_only):
                undone += [path] * ((old and old.as_in_git()) != (new and new.as_in_git()))
                after.put(path, old)
        if after.changes != before.changes:
            snapshot = opened.snapshots.save(after, blobs, opened.checkout_of(settings.root))
    return snapshot, undone
