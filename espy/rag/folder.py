"""Finding the documents in a folder, and reading one as pages."""

from __future__ import annotations

import hashlib
import json
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import attrs

from espy.documents import MAX_DOCUMENT_BYTES, SUFFIXES, DocumentError, Page, read_document

MAX_BYTES = 32 * 2**20
TEXT_SUFFIXES = (".md", ".markdown", ".txt", ".rst")
ALL_SUFFIXES = (*TEXT_SUFFIXES, *SUFFIXES)
# Documents of the kinds that espy cannot read. `add_folder` names them, so that nobody takes them as indexed.
UNREAD_SUFFIXES: tuple[str, ...] = (".doc", ".ppt", ".xls", ".odt", ".odp", ".ods", ".rtf", ".epub")
UNREAD_SUFFIXES += (".docm", ".pptm", ".ppsx", ".xlsb", ".xhtml", ".mht", ".mhtml", ".pages", ".numbers")
# It is part of a document's digest. Raise it when a reader's text changes, so that indexes read files again.
_READERS = 2
_MARKDOWN = (*TEXT_SUFFIXES, ".mdx")  # In other text, such as code, a line that starts with # is no heading.
_LEFT_OUT = (".", "~$")  # Hidden files, and the lock files that Office keeps beside an open document.


@attrs.frozen
class Content:
    """A document's pages, which may not have been read yet, and a digest that changes when they do."""

    digest: str
    pages: Iterable[Page]
    markdown: bool = True


def files_in(folder: Path, endings: tuple[str, ...]) -> list[Path]:
    """List the folder's files that have these lower-case endings, at any depth and in order.

    Hidden files, lock files and linked folders are skipped.
    """

    def refuse(error: OSError) -> None:
        raise error  # A folder that went unread would look as if its files had been deleted.

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names = [name for name in names if not name.startswith(_LEFT_OUT) and name.lower().endswith(endings)]
        found += [Path(parent, name) for name in names]
    return sorted(found)


def content_of_text(text: str, *, markdown: bool = True) -> Content:
    text = tidy(text).strip()
    return Content(hashlib.sha256(text.encode()).hexdigest(), [Page(text)], markdown)


def content_of_file(file: Path, encoding: str | None, folder: Path | None = None) -> Content:
    """Open a file, which must be inside `folder` if that is given. A document is not parsed yet."""
    if not file.is_file():
        raise DocumentError(str(file), "it is not a regular file")
    if folder is not None and not file.resolve().is_relative_to(folder.resolve()):
        raise DocumentError(
            str(file), "it is a link to a file outside the folder. Copy that in, or use add_file"
        )
    if file.suffix.lower() in UNREAD_SUFFIXES:
        raise DocumentError(str(file), "espy cannot read this kind. Save it as PDF, .docx, .pptx or .xlsx")
    if file.suffix.lower() not in SUFFIXES:
        return content_of_plain_file(file, encoding)
    digest = ""
    if file.stat().st_size <= MAX_DOCUMENT_BYTES:  # A larger one is about to be refused.
        with file.open("rb") as stream:
            digest = f"{hashlib.file_digest(stream, 'sha256').hexdigest()} {encoding} {_READERS}"
    pages = read_document(file, encoding=encoding)
    return Content(digest, (Page(tidy(page.text), page.number) for page in pages))


def content_of_plain_file(file: Path, encoding: str | None) -> Content:
    size = file.stat().st_size
    if size > MAX_BYTES:
        raise DocumentError(
            str(file), f"it is {size:,} bytes, over the limit of {MAX_BYTES >> 20} MiB. Split it"
        )
    data = file.read_bytes()
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise DocumentError(
            str(file),
            f"byte {error.start:,} is not {error.encoding}. Save it as UTF-8, or name its encoding, as in "
            'encoding="cp1252"',
        ) from None
    if "\0" in text:
        raise DocumentError(str(file), "it is not text: it has a NUL character")
    return content_of_text(text, markdown=file.suffix.lower() in _MARKDOWN)


def tidy(text: str) -> str:
    """The text with one spelling of each accent and line ending, and no trailing spaces."""
    lines = unicodedata.normalize("NFC", storable(text)).lstrip("\ufeff").splitlines()
    return "\n".join(line.rstrip() for line in lines)


def storable(text: str) -> str:
    """Clean text of what cannot be stored.

    SQLite and embedders refuse a lone surrogate, as in a file name that isn't UTF-8. SQLite also refuses NUL.
    """
    return text.encode(errors="backslashreplace").decode().replace("\0", " ")
