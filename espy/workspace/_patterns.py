"""Which paths are left out of a reading or a patch, and which are read-only."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from espy.workspace._git import Repository

DRAFT = ".espy-draft"
"""The name under which `apply` has a new file, for the moment before that takes its place."""
_LEFT_OUT = frozenset(
    {".git", ".env", ".envrc", ".venv", "node_modules", DRAFT}
    | {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}
)


def is_left_out(name: str) -> bool:
    """Whether a file or folder of this name is left out, whatever `.gitignore` says."""
    name = name.lower()
    return name in _LEFT_OUT or name.startswith(".env.")


def ignored(repository: Repository, folder: Path, paths: Iterable[str], excludes: Path) -> set[str]:
    """Those of `paths` that the `.gitignore` files under `folder` name, or that the file `excludes` does."""
    asked = b"".join(b"./%b\0" % os.fsencode(path) for path in paths)  # A leading colon would mean more.
    if not asked:
        return set()
    options = ("-c", f"core.excludesFile={excludes if excludes.is_file() else os.devnull}", "--work-tree=.")
    named = repository.run(
        *options, "check-ignore", "--no-index", "-z", "--stdin", stdin=asked, cwd=folder, ok=1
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
