"""Finding and reading the documents in a folder."""

from __future__ import annotations

import json
import os
from pathlib import Path

MAX_BYTES = 32 * 2**20


def files_in(folder: Path, endings: tuple[str, ...]) -> list[Path]:
    """List the folder's files that have these lower-case endings, at any depth and in order.

    Hidden files and linked folders are skipped.
    """

    def refuse(error: OSError) -> None:
        raise error  # A folder that went unread would look as if its files had been deleted.

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if name[0] != "." and name.lower().endswith(endings)]
    return sorted(found)


def read(file: Path, folder: Path, encoding: str | None) -> str:
    """A file's text, or an `OSError` or `ValueError` that says why there is none."""
    if not file.is_file():
        raise ValueError("it is not a regular file")
    if not file.resolve().is_relative_to(folder.resolve()):
        raise ValueError("it is a link to a file outside the folder. Copy that in, or use Index.add")
    size = file.stat().st_size
    if size > MAX_BYTES:
        raise ValueError(f"it is {size:,} bytes, over the limit of {MAX_BYTES >> 20} MiB. Split it")
    data = file.read_bytes()
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"byte {error.start:,} is not {error.encoding}. Save it as UTF-8, or name its encoding, as in "
            'encoding="cp1252"'
        ) from None
    if "\0" in text:
        raise ValueError("it is not text: it has a NUL character")
    return text
