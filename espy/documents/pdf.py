"""Reading a PDF's text layer, with PDFium. Its bookmarks are its headings."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from contextlib import closing
from typing import Any, BinaryIO

import pypdfium2  # type: ignore[import-untyped]

from espy.documents import markdown
from espy.documents.page import Page, UnreadableError

MAX_PAGES = 20_000
_PAGES_AT_ONCE = 100  # PDFium keeps all that it has parsed until the file is closed.
_PASSWORD_ERRORS = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
_WORD = re.compile(r"\w+")

_pdfium = threading.Lock()  # PDFium is not thread-safe, even across files.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pdfium.acquire, after_in_parent=_pdfium.release, after_in_child=_pdfium.release
    )


def read(file: BinaryIO) -> Iterator[Page]:
    with _pdfium, closing(_open(file)) as document:
        count = len(document)
        if count > MAX_PAGES:
            raise UnreadableError(f"it has {count:,} pages, over the limit of {MAX_PAGES:,}. Split it")
        bookmarks = _bookmarks_of(document)
    has_text = False
    for start in range(0, count, _PAGES_AT_ONCE):
        places = range(start, min(start + _PAGES_AT_ONCE, count))
        with _pdfium, closing(_open(file)) as document:
            texts = [_text_of(document, place) for place in places]
        for place, text in zip(places, texts, strict=True):
            has_text = has_text or bool(text)
            yield Page(_with_headings(text, bookmarks.get(place, [])), place + 1)
    if not has_text:
        raise UnreadableError("it has no text layer, as a scan has none. Run OCR on it first")


def _open(file: BinaryIO) -> Any:
    try:
        return pypdfium2.PdfDocument(file)
    except pypdfium2.PdfiumError as error:
        if error.err_code in _PASSWORD_ERRORS:
            raise UnreadableError("it needs a password. Save a copy without one") from None
        raise


def _text_of(document: Any, place: int) -> str:
    with closing(document[place]) as page, closing(page.get_textpage()) as layer:
        text = layer.get_text_bounded()
    # PDFium joins a word that was split at the end of a line, and leaves this mark for the hyphen.
    return markdown.literal("\n".join(text.replace("\x02", "").splitlines()).strip())


def _bookmarks_of(document: Any) -> dict[int, list[tuple[str, int]]]:
    """The title and level of each bookmark, by the place of its page."""
    found: dict[int, list[tuple[str, int]]] = {}
    for bookmark in document.get_toc():
        target = bookmark.get_dest()
        place = target and target.get_index()
        title = bookmark.get_title()
        if place is not None and title.strip():
            found.setdefault(place, []).append((title, bookmark.level + 1))
    return found


def _with_headings(text: str, bookmarks: list[tuple[str, int]]) -> str:
    """Mark each bookmark's line as a heading. One whose line is not found goes before the remaining text."""
    done = []
    lines = text.split("\n")
    for title, level in bookmarks:
        place = next((n for n, line in enumerate(lines) if _is_title(line, title)), None)
        if place is None:
            done.append(markdown.heading(title, level))
        else:
            done += ["\n".join(lines[:place]), markdown.heading(lines[place], level)]
            lines = lines[place + 1 :]
    return "\n\n".join(filter(None, [*done, "\n".join(lines)]))


def _is_title(line: str, title: str) -> bool:
    """Whether the line is the title, perhaps after a section number."""
    words = _WORD.findall(line.casefold())
    wanted = _WORD.findall(title.casefold())
    return bool(wanted) and words[-len(wanted) :] == wanted and all(map(str.isdigit, words[: -len(wanted)]))
