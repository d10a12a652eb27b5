"""`read_document`: the reader for each kind of file, and the limits that they share."""

from __future__ import annotations

import os
import stat
import zipfile
from collections.abc import Callable, Iterator
from typing import BinaryIO

from espy.documents.markdown import Allowance
from espy.documents.page import DocumentError, Page, UnreadableError
from espy.errors import needs_extra

_KINDS = {
    ".pdf": "PDF",
    ".docx": "Word",
    ".pptx": "PowerPoint",
    ".xlsx": "Excel",
    ".xlsm": "Excel",
    ".html": "HTML",
    ".htm": "HTML",
}
SUFFIXES = tuple(_KINDS)

MAX_DOCUMENT_BYTES = 256 * 2**20
MAX_MARKUP_BYTES = 64 * 2**20  # Parsed XML or HTML takes many times its size in memory. Pictures take none.
_OLE = b"\xd0\xcf\x11\xe0"  # How the old Office formats begin, and the new ones when they are encrypted.


def read_document(path: str | os.PathLike[str], *, encoding: str | None = None) -> Iterator[Page]:
    """Read a file that ends in one of `SUFFIXES`, a page at a time. It blocks, and needs the `docs` extra.

    Args:
        encoding: The encoding of an HTML file, in place of the one that it declares.

    Raises:
        DocumentError: It has a password, is a PDF with no text layer, is damaged or is past a limit.
    """
    name = os.path.expanduser(path)
    kind = _KINDS.get(os.path.splitext(name)[1].lower())
    if kind is None:
        raise DocumentError(name, f"its name does not end in one of {', '.join(SUFFIXES)}")
    status = os.stat(name)
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
        raise DocumentError(name, "it is not a regular file")
    read = _reader_of(kind, encoding)
    with open(name, "rb") as file:
        try:
            _check_size("it is", status.st_size, MAX_MARKUP_BYTES if kind == "HTML" else MAX_DOCUMENT_BYTES)
            if kind not in ("PDF", "HTML"):
                _check_package(file)
            allowance = Allowance()
            for page in read(file):
                allowance.use(len(page.text))
                yield Page(page.text.replace("\u00a0", " "), page.number)  # A no-break space is only layout.
        except UnreadableError as error:
            raise DocumentError(name, str(error)) from None
        except MemoryError:
            raise DocumentError(name, "there is not enough memory to read it. Split it") from None
        except RecursionError:
            raise DocumentError(name, "its parts are nested too deeply") from None
        except Exception as error:  # The libraries' errors for a damaged file share no narrower base.
            reason = f"it is damaged, or is not really in {kind} format ({error!s:.120})"
            raise DocumentError(name, reason) from error


def _reader_of(kind: str, encoding: str | None) -> Callable[[BinaryIO], Iterator[Page]]:
    """Import only the library that this kind of file needs."""
    with needs_extra("docs", f"Reading {kind}"):
        if kind == "PDF":
            from espy.documents import pdf

            pdf.check_installed()
            return pdf.read
        if kind == "Word":
            from espy.documents import word

            return word.read
        if kind == "PowerPoint":
            from espy.documents import slides

            return slides.read
        if kind == "Excel":
            from espy.documents import sheets

            return sheets.read
        from espy.documents import html

        return lambda file: html.read(file, encoding)


def _check_package(file: BinaryIO) -> None:
    """Refuse an Office file that is encrypted, or that would unpack to too much."""
    if file.read(len(_OLE)) == _OLE:
        raise UnreadableError(
            "it needs a password, or is in an old Office format. Save it in the new format, without one"
        )
    with zipfile.ZipFile(file) as package:
        parts = package.infolist()
        _check_size("it unpacks to", sum(part.file_size for part in parts), MAX_DOCUMENT_BYTES)
        markup = sum(part.file_size for part in parts if part.filename.lower().endswith((".xml", ".rels")))
        _check_size("its XML unpacks to", markup, MAX_MARKUP_BYTES)
        # This reads in small pieces, so it finds a part that is larger than it claims without unpacking it.
        damaged = package.testzip()
        if damaged is not None:
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
    file.seek(0)


def _check_size(subject: str, size: int, limit: int) -> None:
    if size > limit:
        raise UnreadableError(f"{subject} {size:,} bytes, over the limit of {limit >> 20} MiB. Split it")
