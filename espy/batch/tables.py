"""The rows of a CSV file or of a workbook, as dicts under the names in its header."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from espy.errors import needs_extra

# In a tie the earlier one wins. The comma is last because column names often hold one: "Item;Price, EUR".
_SEPARATORS = ("\t", ";", "|", ",")
_TOP = 20  # How many rows are looked at to find the separator and the header.
_NAME = re.compile(r"(?![\d\s$.,%-]+$)\S.{0,60}(?<![?!.])")


class Row(NamedTuple):
    """A row that has something in it. `where` is such as "line 3"."""

    where: str
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]

    @property
    def could_be_header(self) -> bool:
        """Whether it has several names, and nothing that looks like a number or a sentence."""
        names = self.filled
        return len(set(names)) == len(names) > 1 and all(_NAME.fullmatch(name.rstrip()) for name in names)


def records_of(rows: Iterator[Row], name: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row under the header, with where it is. The titles above the header are skipped."""
    top = list(itertools.islice(rows, _TOP))
    if not top:
        return
    first, *rest = top[_count_titles(top) :]
    header = [cell.strip() for cell in first.cells]
    advice = f"The header ({first.where}) must name every column; if that is a title, remove it."
    twice = [column for column, count in Counter(header).items() if column and count > 1]
    if twice:
        raise ValueError(f"{name}, {first.where} names the column {twice[0]!r:.40} twice. Rename one.")
    width = max(place for place, column in enumerate(header, 1) if column)
    for where, cells in itertools.chain(rest, rows):
        if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"{name}, {where} has {len(cells)} cells, but the header has {len(header)}. {advice} "
                "Text that holds the separator goes in double quotes."
            )
        record = {}
        for place, (column, cell) in enumerate(zip(header, cells, strict=False), 1):
            if column:
                record[column] = cell
            elif cell.strip():
                raise ValueError(
                    f"{name}, {where} has a value in column {place}, which has no name. {advice} "
                    "pandas writes its index so, unless given index=False."
                )
        if width > 1 and all(column == cell.strip() for column, cell in record.items()):
            raise ValueError(f"{name}, {where} repeats the header. Remove that line.")
        yield where, record


def _count_titles(top: list[Row]) -> int:
    """A title fills at most half as many cells as the header, which has rows below it."""
    for place, row in enumerate(top[:-1]):
        fits_all = all(len(below.filled) <= len(row.filled) for below in top[place:])
        if fits_all:
            are_titles = all(2 * len(above.filled) <= len(row.filled) for above in top[:place])
            has_index = place == 1 and not top[0].cells[0].strip() and row.cells[0].strip()
            return place if are_titles and row.could_be_header and not has_index else 0
    return 0


def csv_rows(lines: Iterator[str], name: str, longest_cell: int) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), longest_cell))
    before, first = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))
    if first.lower().startswith("sep=") and len(first.rstrip("\n")) == 5:  # A line for Excel, such as sep=;
        separator = first[4]
        before = before + 1
    else:
        top = [first, *itertools.islice(lines, _TOP)]
        separator = "\t" if name.lower().endswith(".tsv") else _separator(top, f"{name}, line {before + 1}")
        lines = itertools.chain(top, lines)
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=f"{separator} " in first)
    where = f"line {before + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Row(where, cells)
            where = f"line {before + reader.line_num + 1}"
    except csv.Error as error:
        raise ValueError(
            f"{name}, {where} is not valid CSV ({error}). Close each quote, and write a quote inside quotes "
            'as "".'
        ) from None


def _separator(top: list[str], where: str) -> str:
    """The separator of the first line, unless that line is a title above a table with another."""
    first = "".join(top[0].split('"')[::2])
    own = max(_SEPARATORS, key=first.count)
    if own in first and _is_even(_split(top, own)):
        return own
    for separator in _SEPARATORS:
        rows = _split(top, separator)
        titles = _count_titles(rows)
        if titles and _is_even(rows[titles:]):
            return separator
        if own not in first and separator != "," and len(rows) > 2 and _is_even(rows[1:]):
            raise ValueError(
                f"{where} may be a title above a table split by {separator!r}. Remove it; or if the file has "
                "one column, put the line sep=, first."
            )
    return own if own in first else ","


def _split(lines: list[str], separator: str) -> list[Row]:
    """The rows in the top of a file, without a last one that may be cut short."""
    rows = [Row("", cells) for cells in csv.reader(lines, delimiter=separator) if "".join(cells).strip()]
    return rows[:-1] if len(lines) > _TOP else rows


def _is_even(rows: Iterable[Row]) -> bool:
    widths = {len(row.cells) for row in rows}
    return len(widths) == 1 and widths != {1}


def workbook_rows(name: str) -> Iterator[Row]:
    """The rows of the one sheet that holds a table, with each cell as it was typed."""
    with needs_extra("docs", "A workbook of items"):
        from espy.documents import sheets
    try:
        with open(name, "rb") as file:
            filled = [sheet for sheet in sheets.sheets_in(file) if sheet.lines and not sheet.is_hidden]
    except Exception as error:  # The libraries' errors for a damaged file share no narrower base.
        raise ValueError(f"{name} cannot be read as a workbook: {error!s:.200}. Save it as CSV.") from error
    tables = [sheet for sheet in filled if sum(len(line.cells) > 1 for line in sheet.lines) > 1] or filled
    if len(tables) > 1:
        titles = ", ".join(repr(each.title) for each in tables)
        raise ValueError(
            f"{name} has a table in each of the sheets {titles:.200}. "
            "Hide all but the one that has the items, or save that one as CSV."
        )
    for sheet in tables:
        width = 1 + max(max(line.cells) for line in sheet.lines)
        for line in sheet.lines:
            if line.has_bare_formula:
                raise ValueError(
                    f"{name}, row {line.number} has a formula with no saved result. Open the file in a "
                    "spreadsheet program, and save it again."
                )
            yield Row(f"row {line.number}", [line.cells.get(column, "") for column in range(width)])
