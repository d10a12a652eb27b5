"""Reading an Excel file, with openpyxl. A sheet is its name and its tables, with cells as they were typed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any, BinaryIO

import attrs
import openpyxl  # type: ignore[import-untyped]
from lxml import etree  # type: ignore[import-untyped]
from openpyxl.utils import range_boundaries  # type: ignore[import-untyped]

from espy.documents import drawings, markdown
from espy.documents.cells import as_typed
from espy.documents.grid import Line, tables_in
from espy.documents.package import Package, Part, child, children, name_of
from espy.documents.page import Page


@attrs.define
class _Extras:
    """What openpyxl does not tell of a sheet that it reads row by row."""

    merged: list[str] = attrs.field(factory=list)
    has_unsaved_formulas: bool = False


def read(file: BinaryIO) -> Iterator[Page]:
    package = Package(file)
    book = package.main_part()
    entries = list(children(child(book.read(), "sheets")))
    parts = {entry.get("name"): book.linked(entry) for entry in entries}
    if len({part.name for part in parts.values() if part}) < len(entries):
        raise ValueError("a sheet is missing, or is listed twice")
    with closing(_open(file, values=True)) as values:
        formulas = None
        for title, part in parts.items():
            assert part is not None
            texts: list[str] = []
            if hasattr(values[title], "iter_rows"):  # A chart may be a sheet of its own.
                extras = _extras_of(part)
                if extras.has_unsaved_formulas:
                    formulas = formulas or _open(file, values=False)
                lines = _lines_of(values[title], formulas[title] if formulas else None, package.allowance)
                _fill_merged_cells(lines, extras.merged, package.allowance)
                texts += map(markdown.table, tables_in([lines[number] for number in sorted(lines)]))
            texts += [
                text for each in part.related("drawing") for text in drawings.texts_of(each.read(), each)
            ]
            texts += _comment_marks(part)
            if any(texts):
                yield Page("\n\n".join([markdown.heading(title), *filter(None, texts)]))


def _open(file: BinaryIO, *, values: bool) -> Any:
    return openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False, rich_text=True)


def _extras_of(sheet: Part) -> _Extras:
    extras = _Extras()
    with sheet.package.zip.open(sheet.name) as stream:
        for _, element in etree.iterparse(
            stream, tag=("{*}c", "{*}row", "{*}mergeCell"), resolve_entities=False
        ):
            if name_of(element) == "mergeCell":
                extras.merged.append(element.get("ref"))
            elif child(element, "f") is not None and not element.findtext("{*}v"):
                extras.has_unsaved_formulas = True
            element.clear()
            while element.getprevious() is not None:
                del element.getparent()[0]
    return extras


def _lines_of(values: Any, formulas: Any, allowance: markdown.Allowance) -> dict[int, Line]:
    lines = {}
    count = 0
    written = _rows_of(formulas) if formulas is not None else iter(())
    for number, row in enumerate(_rows_of(values), 1):
        count += len(row) or 1
        markdown.check_cells(count)
        texts = [allowance.take(as_typed(cell)) for cell in row]
        for column, cell in enumerate(next(written, ())):
            # A formula whose saved result is empty text has the type "str". One with no result has none.
            if cell.data_type == "f" and not texts[column] and row[column].data_type == "n":
                texts[column] = allowance.take(str(getattr(cell.value, "text", cell.value)))
        cells = markdown.row_of(texts)
        if cells:
            numeric = frozenset(column for column in cells if row[column].data_type in ("n", "d"))
            lines[number] = Line(number, cells, numeric, all(row[column].font.b for column in cells))
    return lines


def _rows_of(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs state too small a size, which would hide cells.
    yield from sheet.iter_rows()


def _fill_merged_cells(lines: dict[int, Line], merged: list[str], allowance: markdown.Allowance) -> None:
    """A cell that spans rows is repeated in each of them that has something else in it."""
    last = max(lines, default=0)
    count = 0
    for area in merged:
        left, top, _, bottom = range_boundaries(area)
        text = lines[top].cells.get(left - 1) if top in lines and left else None
        if text:
            rows = range(top + 1, min(bottom, last) + 1)
            count += len(rows)
            markdown.check_cells(count)
            for line in filter(None, map(lines.get, rows)):
                line.cells[left - 1] = allowance.take(text)


def _comment_marks(sheet: Part) -> list[str]:
    cells = [
        each.get("ref", "") for part in sheet.related("comments") for each in part.read().iter("{*}comment")
    ]
    return [markdown.mark(f"comments on {', '.join(cells)}")] if cells else []
