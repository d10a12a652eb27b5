"""Reading HTML, with Beautiful Soup and markdownify. Nothing that a page links to is fetched."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

import bs4

# Beautiful Soup loads this by name, so a missing one would look like a damaged file.
import lxml  # type: ignore[import-untyped]  # noqa: F401
import markdownify

from espy.documents import markdown
from espy.documents.page import Page, UnreadableError

_UNSEEN = ["head", "script", "style", "template", "nav", "svg"]
_HEADINGS = [f"h{level}" for level in range(1, 7)]
_CELLS = ["td", "th"]
# Links and emphasis are left out, since their marks would only stand between the words.
_KEPT = [*_HEADINGS, "p", "div", "section", "article", "br", "pre", "blockquote", "img", "table", "caption"]
_KEPT += ["ul", "ol", "li", "dl", "dt", "dd", "figcaption", "del", "s"]


def read(file: BinaryIO, encoding: str | None) -> Iterator[Page]:
    # With no hint, Beautiful Soup would guess at the encoding of a page that declares none.
    data = file.read()
    data, marked = bs4.dammit.EncodingDetector.strip_byte_order_mark(data)
    declared = bs4.dammit.EncodingDetector.find_declared_encoding(data, is_html=True)
    try:
        text = data.decode(encoding or marked or declared or "utf-8")
    except UnicodeDecodeError as error:
        raise UnreadableError(
            f"byte {error.start:,} is not {error.encoding}. Save it as UTF-8, or name its encoding, as in "
            'encoding="cp1252"'
        ) from None
    if "\0" in text:
        raise UnreadableError("it is not text: it has a NUL character")
    yield Page(as_markdown(text))


def as_markdown(html: str) -> str:
    # The doctype keeps Beautiful Soup from warning that a fragment looks like a file name, or like XML.
    soup = bs4.BeautifulSoup(f"<!doctype html>{html}", "lxml")
    title = soup.head.title.get_text() if soup.head and soup.head.title and not soup.h1 else ""
    for tag in soup.find_all(_UNSEEN):
        tag.extract()
    for table in soup.find_all("table"):
        if table.find(["table", *_HEADINGS]):  # It lays out the page, so its cells are read one by one.
            for tag in [
                table,
                *(cell for cell in table.find_all(_CELLS) if cell.find_parent("table") is table),
            ]:
                tag.name = "div"
    text = _Converter(
        convert=_KEPT, heading_style=markdownify.ATX, escape_asterisks=False, escape_underscores=False
    ).convert_soup(soup)
    text = text.strip("\n")
    return f"{markdown.heading(title)}\n\n{text}" if title.strip() else text


class _Converter(markdownify.MarkdownConverter):
    def convert_p(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        return f"\n\n{markdown.literal(text.strip())}\n\n"

    def convert_img(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        return str(el.get("alt") or "")

    def convert_table(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        caption = el.caption.get_text() if el.caption else ""
        return f"\n\n{markdown.literal(caption.strip())}\n\n{markdown.table(self._rows_of(el))}\n\n"

    def _rows_of(self, table: bs4.Tag) -> list[list[str]]:
        """A cell that spans rows is repeated in each, so that every row is whole and no column shifts."""
        lines = table.find_all("tr")
        rows: list[dict[int, str]] = [{} for _ in lines]
        count = 0
        for number, line in enumerate(lines):
            column = 0
            for cell in line.find_all(_CELLS):
                while column in rows[number]:
                    column += 1
                text = self.convert_soup(cell)
                width = _span(cell, "colspan")
                spanned = rows[number : number + _span(cell, "rowspan")]
                count += width * len(spanned)
                markdown.check_cells(count)
                for row in spanned:
                    row.update(dict.fromkeys(range(column, column + width), ""))
                    row[column] = text
        return [[row.get(column, "") for column in range(max(row, default=-1) + 1)] for row in rows]


def _span(cell: bs4.Tag, attribute: str) -> int:
    text = str(cell.get(attribute, "")).strip()[:4]
    return max(int(text), 1) if text.isdecimal() else 1
