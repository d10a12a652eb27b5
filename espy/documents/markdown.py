"""Writing headings, tables and plain text as Markdown."""

from __future__ import annotations

import re
from collections.abc import Sequence

from espy.documents.page import UnreadableError

MAX_CELLS = 5_000_000

_STRUCTURE = re.compile(r"^(?= {0,3}(?:#{1,6}[ \t]|```|~~~|===|---))", re.MULTILINE)


def heading(title: str, level: int = 1) -> str:
    return f"{'#' * min(level, 6)} {' '.join(title.split())}"


def literal(text: str) -> str:
    """Indent each line that would be read as a heading or as the start of code, such as "# of seats"."""
    return _STRUCTURE.sub("    ", text)


def table(rows: Sequence[Sequence[str]]) -> str:
    """The rows as a table, without its empty rows and columns.

    The first row is the header, unless it has only one cell, as a title has. That goes above the table.
    """
    filled = [{column: cell for column, cell in enumerate(row) if cell.strip()} for row in rows]
    filled = [row for row in filled if row]
    columns = sorted({column for row in filled for column in row})
    check_cells(len(filled) * len(columns))
    # In a table of two columns, a row with only its second cell is a header with a blank corner.
    headers = (n for n, row in enumerate(filled) if len(row) > 1 or (len(columns) == 2 and columns[1] in row))
    first = next(headers, 0)
    titles = [literal(cell.strip()) for row in filled[:first] for cell in row.values()]
    columns = sorted({column for row in filled[first:] for column in row})
    lines = [_line([row.get(column, "") for column in columns]) for row in filled[first:]]
    if lines:
        lines.insert(1, _line(["---"] * len(columns)))
    return "\n\n".join([*titles, "\n".join(lines)])


def check_cells(count: int) -> None:
    if count > MAX_CELLS:
        raise UnreadableError(f"it has a table of over {MAX_CELLS:,} cells, which is the limit. Split it")


def _line(cells: Sequence[str]) -> str:
    texts = (" ".join(cell.split()).replace("|", "\\|") for cell in cells)
    return f"| {' | '.join(texts)} |"
