"""Reading an Excel file, with openpyxl. A sheet is its name and its tables, with cells as they were typed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any, BinaryIO, NamedTuple

import attrs
import openpyxl  # type: ignore[import-untyped]
from lxml import etree  # type: ignore[import-untyped]
from openpyxl.cell.rich_text import CellRichText  # type: ignore[import-untyped]
from openpyxl.utils import coordinate_to_tuple, range_boundaries  # type: ignore[import-untyped]

from espy.documents import drawings, markdown
from espy.documents.cells import as_typed, rich_text
from espy.documents.grid import Line, tables_in
from espy.documents.numerals import whole_number
from espy.documents.package import Package, Part, attribute, child, children, count_elements, name_of
from espy.documents.page import Page, UnreadableError

# These are Excel's own limits.
MAX_ROWS = 2**20
MAX_COLUMNS = 2**14
MAX_STYLE_ELEMENTS = 500_000  # Its 65,490 formats take several elements each.


@attrs.define
class _Extras:
    """What openpyxl does not tell of a sheet that it reads row by row.

    Attributes:
        styled: The text of each cell that holds runs in several styles, by its row and column.
    """

    merged: list[str] = attrs.field(factory=list)
    styled: dict[tuple[int, int], str] = attrs.field(factory=dict)
    has_unsaved_formulas: bool = False


class Sheet(NamedTuple):
    title: str
    lines: list[Line]
    is_hidden: bool
    part: Part


def read(file: BinaryIO) -> Iterator[Page]:
    for title, lines, _, part in sheets_in(file):
        texts = list(map(markdown.table, tables_in(lines))) if lines else []
        texts += [text for each in part.related("drawing") for text in drawings.texts_of(each.read(), each)]
        texts += _comment_marks(part)
        if any(texts):
            yield Page("\n\n".join([markdown.heading(title), *filter(None, texts)]))


def sheets_in(file: BinaryIO) -> Iterator[Sheet]:
    package = Package(file)
    book = package.main_part()
    workbook = book.read()
    entries = list(children(child(workbook, "sheets")))
    parts = {entry.get("name"): book.linked(entry) for entry in entries}
    if len({part.name for part in parts.values() if part}) < len(entries):
        raise ValueError("a sheet is missing, or is listed twice")
    if any(
        count_elements(package.zip.read(each.name)) > MAX_STYLE_ELEMENTS for each in book.related("styles")
    ):
        raise UnreadableError("it has more cell formats than Excel allows")
    # A program that writes formulas may give each the result 0, and ask Excel to work them all out.
    is_uncalculated = attribute(child(workbook, "calcPr"), "fullCalcOnLoad") in ("1", "true")
    all_extras = {title: _extras_of(part, is_uncalculated) for title, part in parts.items() if part}
    with closing(_open(file, values=True)) as values:
        formulas = None
        for title, part in parts.items():
            assert part is not None
            lines: dict[int, Line] = {}
            if hasattr(values[title], "iter_rows"):  # A chart may be a sheet of its own.
                extras = all_extras[title]
                if extras.has_unsaved_formulas:
                    formulas = formulas or _open(file, values=False)
                written = formulas[title] if formulas else None
                lines = _lines_of(values[title], written, is_uncalculated, package.allowance)
                for (row, column), text in extras.styled.items():
                    if text.strip():
                        lines[row].cells[column - 1] = text
                _fill_merged_cells(lines, extras.merged, package.allowance)
            is_hidden = getattr(values[title], "sheet_state", "visible") != "visible"
            yield Sheet(title, [lines[number] for number in sorted(lines)], is_hidden, part)


def _open(file: BinaryIO, *, values: bool) -> Any:
    return openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False, rich_text=True)


def _extras_of(sheet: Part, is_uncalculated: bool) -> _Extras:
    """This also refuses a sheet that is larger than Excel allows, before openpyxl builds any of it."""
    extras = _Extras()
    no_results = (None, "", "0") if is_uncalculated else (None, "")
    rows = columns = 0
    tags = ("{*}c", "{*}row", "{*}mergeCell")
    with sheet.package.zip.open(sheet.name) as stream:
        for _, element in etree.iterparse(stream, tag=tags, resolve_entities=False):
            if name_of(element) == "c":
                columns += 1
                if child(element, "is", "r") is not None:
                    place = coordinate_to_tuple(element.get("r")) if element.get("r") else (rows + 1, columns)
                    extras.styled[place] = rich_text(CellRichText.from_tree(child(element, "is")))
                if child(element, "f") is not None and element.findtext("{*}v") in no_results:
                    extras.has_unsaved_formulas = True
            elif name_of(element) == "row":
                rows = max(rows + 1, whole_number(element.get("r"), 0))
                columns = 0
            else:
                extras.merged.append(element.get("ref"))
            if rows > MAX_ROWS or columns > MAX_COLUMNS:
                raise UnreadableError("it has a sheet with more rows or columns than Excel allows")
            element.clear()
            while element.getprevious() is not None:
                del element.getparent()[0]
    return extras


def _lines_of(
    values: Any, formulas: Any, is_uncalculated: bool, allowance: markdown.Allowance
) -> dict[int, Line]:
    lines = {}
    count = 0
    written = _rows_of(formulas) if formulas is not None else iter(())
    for number, row in enumerate(_rows_of(values), 1):
        count += len(row) or 1
        markdown.check_cells(count)
        texts = [allowance.take(as_typed(cell)) for cell in row]
        has_bare_formula = False
        for column, cell in enumerate(next(written, ())):
            # A formula whose saved result is empty text has the type "str". One with no result has none.
            has_result = texts[column] and not (is_uncalculated and row[column].value == 0)
            if cell.data_type == "f" and not has_result and row[column].data_type == "n":
                texts[column] = allowance.take(str(getattr(cell.value, "text", cell.value)))
                has_bare_formula = True
        cells = markdown.row_of(texts)
        if cells:
            numeric = frozenset(column for column in cells if row[column].data_type in ("n", "d"))
            is_bold = all(row[column].font.b for column in cells)
            lines[number] = Line(number, cells, numeric, is_bold, has_bare_formula)
    return lines


def _rows_of(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs state too small a size, which would hide cells.
    yield from sheet.iter_rows()


def _fill_merged_cells(lines: dict[int, Line], merged: list[str], allowance: markdown.Allowance) -> None:
    """A merged cell is repeated in each of its rows and columns, where the row has something else in it."""
    widths: dict[int, dict[int, int]] = {}  # By row, and then by column.
    last = max(lines, default=0)
    count = 0
    for area in merged:
        left, top, right, bottom = range_boundaries(area)
        text = lines[top].cells.get(left - 1) if top in lines and left else None
        if text:
            rows = range(top, min(bottom, last) + 1)
            count += len(rows) * (right - left + 1)
            markdown.check_cells(count)
            for line in filter(None, map(lines.get, rows)):
                line.cells[left - 1] = allowance.take(text)
                widths.setdefault(line.number, {})[left - 1] = right - left + 1
    for number, of_row in widths.items():
        markdown.spread(lines[number].cells, of_row, allowance)


def _comment_marks(sheet: Part) -> list[str]:
    cells = [
        each.get("ref", "") for part in sheet.related("comments") for each in part.read().iter("{*}comment")
    ]
    return [markdown.mark(f"comments on {', '.join(cells)}")] if cells else []
