"""Cutting a document into overlapping chunks that keep their headings and their table's header."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from espy.documents import Page

_LONGEST_HEADING = 200  # Each chunk under a heading repeats it.
# Where a chunk may end, best first: before a heading, or after a paragraph, sentence, line or word.
_BREAKS = tuple(
    re.compile(f"(?s:.*)(?:{pattern})")
    for pattern in (r"\n\n(?=#{1,6} )", r"\n\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\n", r"\s")
)
_SPACE = re.compile(r"\s")
# Fenced code is matched too, so that a comment in it is not taken for a heading. A longer row of tildes
# is more often an underline than a fence.
_HEADING = re.compile(
    r"""
    ^[ ]{0,3} (?P<fence>`{3,}+(?!.*`)|~~~(?!~)) (?s:.*?) (?:^[ ]{0,3}(?P=fence)[`~]*$|\Z)
    | ^[ ]{0,3} (?P<marks>\#{1,6}) [ \t\xa0]++ (?P<title>.+)
    | (?:\A|(?<=\n\n)) (?:={3,}\n)? (?P<underlined>[^\s|>*-].*+) \n (?P<line>={3,}|-{3,}) $
    """,
    re.MULTILINE | re.VERBOSE,
)
_CLOSING_MARKS = re.compile(r"\s#+$")
_TABLE = re.compile(
    r"^(?P<header>(?=.*\|).++\n(?=.*\|)(?=.*-)[ \t|:-]++\n)(?:(?=.*\|).++\n?)*+",
    re.MULTILINE,
)


class Chunk(NamedTuple):
    text: str
    heading: tuple[str, ...] = ()
    page: int | None = None


class _Table(NamedTuple):
    """Where a table, and its rows after the header, lie in a text."""

    start: int
    body: int
    end: int


def chunks_of(pages: Iterable[Page], size: int, overlap: int, *, markdown: bool) -> Iterator[Chunk]:
    """Chunks of at most `size` characters. None reaches over two pages, or over two sections of Markdown."""
    above: dict[int, str] = {}  # The headings in force, by level. They hold from one page to the next.
    for page in pages:
        for section in _sections(page.text, above) if markdown else [page.text]:
            heading = tuple(above.values())
            for text in _pieces(section, size, overlap):
                if text:
                    yield Chunk(text, heading, page.number)


def shows_heading(text: str, heading: tuple[str, ...]) -> bool:
    """Whether a chunk's own text has every heading above it, as the start of a document does."""
    own = (_title_of(found) for found in _HEADING.finditer(text) if not found["fence"])
    return not heading or set(own).issuperset(heading)


def in_context(text: str, heading: tuple[str, ...]) -> str:
    """A chunk as it is searched: after the headings above it."""
    return text if shows_heading(text, heading) else f"{' > '.join(heading)}\n\n{text}"


def _sections(text: str, above: dict[int, str]) -> Iterator[str]:
    """Cut the text before each heading. While a section is being used, `above` holds its headings."""
    start = 0
    body = 0
    for found in _HEADING.finditer(text):
        if found["fence"]:
            continue
        level = len(found["marks"] or "") or (1 if found["line"][0] == "=" else 2)
        # A heading with no text of its own stays with the one after it.
        if text[body : found.start()].strip():
            yield text[start : found.start()]
            start = found.start()
        body = found.end()
        for ended in [each for each in above if each >= level]:
            del above[ended]
        above[level] = _title_of(found)
    yield text[start:]


def _title_of(found: re.Match[str]) -> str:
    title = (found["title"] or found["underlined"])[:_LONGEST_HEADING]
    return _CLOSING_MARKS.sub("", title).strip()


def _pieces(text: str, size: int, overlap: int) -> Iterator[str]:
    """A piece starts up to `overlap` before the last one's end. In a table it repeats the header instead."""
    tables = [_Table(found.start(), found.end("header"), found.end()) for found in _TABLE.finditer(text)]
    start = 0
    while True:
        header = _header_for(start, text, tables, size)
        limit = start + size - len(header)
        if limit >= len(text):
            yield (header + text[start:]).strip()
            return
        end = _end_of_row(text, _table_at(limit, tables), start, limit)
        if end is None:
            earliest = start + max((limit - start) // 2, 0 if header else overlap)
            breaks = (pattern.match(text, earliest, limit) for pattern in _BREAKS)
            end = next((found.end() for found in breaks if found), limit)
        yield (header + text[start:end]).strip()
        if header or _table_at(end, tables):
            start = end
            continue
        space = _SPACE.search(text, end - overlap - 1, end - 1)
        start = space.end() if space else end - overlap
        table = _table_at(start, tables)
        if table:
            start = table.end


def _table_at(place: int, tables: list[_Table]) -> _Table | None:
    number = bisect.bisect_right(tables, place, key=lambda table: table.start)
    return tables[number - 1] if number and place < tables[number - 1].end else None


def _header_for(start: int, text: str, tables: list[_Table], size: int) -> str:
    """The header to repeat before a piece that starts here. One that would crowd out the rows is left out."""
    table = _table_at(start, tables)
    if table is None or start < table.body or table.body - table.start > size * 3 // 4:
        return ""
    return text[table.start : table.body]


def _end_of_row(text: str, table: _Table | None, start: int, limit: int) -> int | None:
    """Where to end a piece whose limit falls in `table`: after its last whole row, or else before it."""
    if table is None:
        return None
    newline = text.rfind("\n", max(start, table.body), limit + 1)
    if newline >= 0:
        return newline + 1
    return table.start if table.start > start else None
