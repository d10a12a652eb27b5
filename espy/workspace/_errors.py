"""A workspace's error, and the limits that it names."""

from __future__ import annotations

import os
from collections.abc import Sequence

from espy import EspyError

MAX_FILES = 200_000
MAX_BYTES = 2**30
MAX_FILE_BYTES = 128 * 2**20
MAX_DEPTH = 100
LONGEST_PATH = 2000  # In bytes.


class WorkspaceError(EspyError):
    """A workspace cannot do what it was asked to. The message says why, and what to do."""


class OverLimitError(WorkspaceError):
    pass


class MissingSnapshotError(WorkspaceError):
    pass


class Quota:
    """Counts files as they are found, and stops at the first that passes a limit."""

    def __init__(self) -> None:
        self._files = 0
        self._bytes = 0

    def add(self, path: str, size: int) -> None:
        self._files += 1
        self._bytes += size
        if size > MAX_FILE_BYTES:
            raise OverLimitError(
                f"{path!r:.200} is over the limit of {MAX_FILE_BYTES >> 20} MiB for one file."
            )
        if self._bytes > MAX_BYTES:
            raise OverLimitError(
                f"At {path!r:.200}, the files pass the limit of {MAX_BYTES >> 30} GiB in all."
            )
        if self._files > MAX_FILES:
            raise OverLimitError(f"At {path!r:.200}, there are more than {MAX_FILES:,} files and folders.")
        if path.count("/") >= MAX_DEPTH:
            raise OverLimitError(f"{path!r:.200} is more than {MAX_DEPTH} folders deep.")
        if len(os.fsencode(path)) > LONGEST_PATH:
            raise OverLimitError(f"The path {path!r:.200} is longer than {LONGEST_PATH:,} bytes.")


def listed(paths: Sequence[str]) -> str:
    """The first few paths, as text that any request or terminal can carry."""
    names = ", ".join(path if path.isprintable() else ascii(path) for path in paths[:20])
    return names if len(paths) <= 20 else f"{names} and {len(paths) - 20:,} more"
