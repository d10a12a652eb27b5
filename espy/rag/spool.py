"""Lists that move to a temporary file as they grow, so that a long document takes little memory."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Generic, TypeVar

from espy import StorageError

T = TypeVar("T")

_IN_MEMORY = 2**19


class Spool(Generic[T]):
    """Values that are appended, and then read in order any number of times."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115  The next line closes it.
        self._count = 0
        weakref.finalize(self, _discard, self._file)

    def append(self, value: T) -> None:
        try:
            pickle.dump(value, self._file)
            self._file.flush()
        except OSError as error:
            folder = tempfile.tempdir or "the temporary folder"
            raise StorageError(
                f"A long document is prepared in {folder}, which failed: {error.strerror}. The index was "
                "left unchanged. Free some space there, or name another folder in TMPDIR.",
                path=tempfile.tempdir,
            ) from error
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing tries the failed write again.
        file.close()
