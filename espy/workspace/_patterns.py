"""Which paths are left out of a reading or a patch, and which are read-only."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from espy.workspace._git import Repository

DRAFT = ".espy-draft"
"""The name under which `apply` has a new file, for the moment before that takes its place."""
_LEFT_OUT = frozenset(
    {".git", ".env", ".envrc", ".venv", "node_modules", DRAFT}
    | {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}
)


_TEMPLATES = frozenset({".env.example", ".env.sample", ".env.template"})


class Checkout(NamedTuple):
    """Where a workspace's folder lies in the user's repository. With no repository, it is the top itself.

    Attributes:
        top: The outermost folder whose `.gitignore` holds for it.
        excludes: The file in which the repository's owner lists more to ignore.
        prefix: Its path from the repository's top, with a closing `/`. Git takes a patch's paths from there.
    """

    root: Path
    top: Path
    excludes: Path
    prefix: str = ""


def checkout_of(repository: Repository, root: Path) -> Checkout:
    said = repository.ask_users(root, "rev-parse", "--show-prefix", "--git-path", "info/exclude")
    if said.count("\n") != 2:
        return Checkout(root, root, root / ".git" / "info" / "exclude")
    prefix, excludes, _ = said.split("\n")
    top = root.parents[prefix.count("/") - 1] if prefix else root
    if prefix and ignored(repository, top, [prefix[:-1]], root / excludes):
        # The repository disowns the whole folder, so its rules were not written for these files.
        return Checkout(root, root, Path(os.devnull), prefix)
    return Checkout(root, top, root / excludes, prefix)


def is_left_out(name: str) -> bool:
    """Whether a file or folder of this name is left out, whatever `.gitignore` says."""
    name = name.lower()
    return name in _LEFT_OUT or (name.startswith(".env.") and name not in _TEMPLATES)


def ignored(
    repository: Repository, top: Path, paths: Iterable[str], excludes: Path, folder: Path | None = None
) -> set[str]:
    """Those of `paths` that the `.gitignore` files under `top` name, or that the file `excludes` does.

    The paths start from `folder`, which is by default `top`.
    """
    asked = b"".join(b"./%b\0" % os.fsencode(path) for path in paths)  # A leading colon would mean more.
    if not asked:
        return set()
    more = excludes if excludes.is_file() else os.devnull
    options = ("-c", f"core.excludesFile={more}", f"--work-tree={top}")
    named = repository.run(
        *options, "check-ignore", "--no-index", "-z", "--stdin", stdin=asked, cwd=folder or top, ok=1
    )
    return {os.fsdecode(each[2:]) for each in named.split(b"\0") if each}


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern names the path or a folder that it is in. One with no `/` holds at any depth."""
    parts = path.split("/")
    for pattern in patterns:
        wanted = [part for part in pattern.split("/") if part not in ("", ".")]
        if _starts_with(parts, wanted if "/" in pattern.rstrip("/") else ["**", *wanted]):
            return True
    return False


def _starts_with(parts: Sequence[str], wanted: Sequence[str]) -> bool:
    if not wanted:
        return True
    if wanted[0] == "**":
        return any(_starts_with(parts[skipped:], wanted[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatch.fnmatchcase(parts[0], wanted[0]) and _starts_with(parts[1:], wanted[1:])
